//! What is approved is what was seen: held requests, as the command line shows them.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::web::Web;
use crate::rig::{Done, finish, until};

/// A site at which every request to `a` needs an approval, and gets a credential.
fn guarded() -> Web {
    let web = Web::new();
    let header = json!({"name": "X-Key", "secretKeyRef": {"name": "it", "key": "token"}});
    let hosts = json!([{"host": "a.site.test", "approval": "required", "headers": [header]}, {"host": "b.site.test"}]);
    web.apply("Secret", "stringData", json!({"token": "s3cret-token"}));
    web.apply_rules(hosts);
    web
}

impl Web {
    /// `reach NAME` waits until the test puts that file on the site.
    fn start(&self, flags: &[&str], script: &str) {
        let script =
            self.script(&format!("reach() {{ until curl -fs http://$B/files/$1; do sleep 0.05; done; }}; {script}"));
        self.rig.ax(&[&["run", "-d", "--name", "t"], flags, &["--", "sh", "-c", &script]].concat());
    }

    fn pending(&self, run: &str, id: &str, client_gone: bool) -> Value {
        let is_it = |asked: &Value| asked["id"] == id && (asked["clientGone"] == true) == client_gone;
        until(|| Some(self.rig.status(run)).filter(|status| is_it(&status["pendingApproval"])))
    }

    fn posts(&self) -> Vec<String> {
        self.site.lines().into_iter().filter(|line| line.starts_with("POST")).collect()
    }
}

#[test]
fn all_of_a_held_request_can_be_read_in_any_script_and_its_credential_cannot() {
    let web = guarded();
    let body =
        [format!("नमस्ते สวัสดี {}", "x".repeat(20_000)).as_bytes(), "\n\u{202e}\x1b[2J".as_bytes(), b"\xff the end"]
            .concat();
    web.rig.write("body", &body);
    let script = web.script("curl -s -H 'X-Account: savings' --data-binary @body https://$A/pay");
    let client = web.rig.spawn(&["run", "--name", "t", "--dir", ".", "--gateway", "it", "--", "sh", "-c", &script]);
    until(|| (web.rig.run(&["get", "t"]).code == 0).then_some(()));
    assert!(web.question("t").contains("/pay नमस्ते สวัสดี xxx"));
    let described = web.rig.ax(&["describe", "t"]);
    let whole = format!("  | नमस्ते สวัสดี {}\n  | \\u{{202e}}\\u{{1b}}[2J\\xff the end", "x".repeat(20_000));
    for part in ["  | x-account: savings", "adds credentials: X-Key", &whole] {
        assert!(described.contains(part), "{described}");
    }
    let approved = web.rig.run(&["approve", "t"]);
    assert!(approved.err.contains(&format!("POST https://{}/pay नमस्ते", web.a)), "{approved:?}");
    let Done { err, .. } = finish(client);
    for part in ["ax approve task/t --id request-1", "  | x-account: savings", "`ax describe task/t"] {
        assert!(err.contains(part), "{err}");
    }
    assert_eq!(web.site.visits()[0].body, body);
    assert!(!web.rig.ax(&["export", "task/t"]).contains("s3cret"));
}

#[test]
fn a_request_whose_client_has_gone_says_so_and_its_approval_covers_no_other_headers() {
    let web = guarded();
    web.start(
        &["--gateway", "it"],
        "pay() { exec curl -s -H \"X-Account: $1\" -d 5 https://$A/pay; }
        for round in 1 2; do pay mine & reach leave-$round; kill $!; reach back-$round; done
        (pay theirs); (pay mine)",
    );
    for round in 1..=2 {
        web.pending("t", "request-1", false);
        web.site.put(&format!("leave-{round}"), "");
        web.pending("t", "request-1", true);
        assert!(web.rig.ax(&["describe", "t"]).contains("Its client has gone"));
        if round == 2 {
            assert!(web.rig.run(&["approve", "t"]).err.contains("Its client has gone"));
        }
        web.site.put(&format!("back-{round}"), "");
    }
    web.pending("t", "request-2", false);
    assert!(web.posts().is_empty() && web.rig.ax(&["describe", "t"]).contains("x-account: theirs"));
    assert!(web.rig.refused(&["deny", "t", "--id", "request-1"]).contains("already decided"));
    web.rig.ax(&["deny", "t", "--id", "request-2"]);
    web.rig.ax(&["wait", "t"]);
    let sent = web.site.visits().into_iter().filter_map(|visit| visit.headers.get("x-account").cloned());
    assert_eq!(Vec::from_iter(sent), ["mine"]);
}

#[test]
fn a_task_still_says_that_it_waits_after_a_restart_and_after_a_resume() {
    let web = guarded();
    web.start(&["--gateway", "it"], "reach go; curl -s -d 5 https://$A/pay");
    web.site.put("go", "");
    web.question("t");
    let waits_in_attempt = |attempt: u32| {
        until(|| (web.rig.status("t")["attempts"] == attempt).then_some(()));
        assert_eq!(web.pending("t", "request-1", false)["reason"], "AwaitingApproval");
        assert!(web.rig.ax(&["get", "tasks"]).contains("AwaitingApproval"));
    };
    web.rig.crash();
    waits_in_attempt(2);
    web.rig.ax(&["suspend", "t"]);
    web.pending("t", "request-1", true);
    web.rig.ax(&["resume", "t"]);
    waits_in_attempt(3);
}

#[test]
fn a_conversation_shows_the_whole_request_and_that_a_crash_took_its_client() {
    let mut web = guarded();
    let command = format!("curl -s -H 'X-Account: savings' -d {}end https://{}/pay # ไม่ใช่", "x".repeat(2000), web.a);
    let model = ModelServer::script(vec![Answer::bash(&command), Answer::text("done")]);
    web.rig.ax(&["daemon", "stop"]);
    web.rig.env.extend(model.env(Provider::Anthropic));
    let asked = web.rig.run(&["exec", "--conversation", "c", "--gateway", "it", "--input", "go"]);
    assert!(asked.code == 3 && asked.err.contains("# ไม่ใช่") && asked.err.contains(" --id "), "{asked:?}");
    let Done { err, .. } = web.rig.run(&["approve", "conversation/c"]);
    let request = err.split("Approval needed").last().unwrap();
    assert!(request.contains("x-account: savings") && request.contains("xxxend"), "{err}");
    web.pending("conversation/c", "request-1", false);
    web.rig.crash();
    web.pending("conversation/c", "request-1", true);
}

#[test]
fn under_replay_a_request_that_differs_from_the_one_that_was_sent_needs_an_approval() {
    let web = Web::new();
    web.start(
        &["--recovery", "replay", "--allow", &web.a, "--allow", &web.b],
        "id() { od -An -N8 -tx8 /dev/urandom | tr -d ' '; }
        until curl -fs -d $(id) http://$A/pay; do :; done; curl -s -d 1 http://$A/order-$(id); echo sent
        reach go; curl -s -d 1 http://$A/new",
    );
    web.rig.until_printed("t", "sent");
    web.rig.crash();
    assert!(web.question("t").contains("may have done the same"));
    // The client tries again, with a third body.
    web.rig.ax(&["deny", "t"]);
    for (id, sent) in [("request-2", 2), ("request-3", 3)] {
        web.pending("t", id, false);
        assert_eq!(web.posts().len(), sent);
        web.rig.ax(&["approve", "t"]);
    }
    web.site.put("go", "");
    web.rig.ax(&["wait", "t"]);
    assert_eq!(web.posts()[4..], ["POST /new"]);
}
