//! Gateways: edits, credentials and approvals.

use std::io::Read;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::web::Web;
use crate::rig::{Done, finish, until};

const SECRET: &str = "s3cret-token";

impl Web {
    pub(super) fn apply(&self, kind: &str, key: &str, content: Value) {
        let manifest = json!({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": "it"}, key: content});
        let done = self.rig.run_with_input(&["apply", "-f", "-"], manifest.to_string());
        assert_eq!(done.code, 0, "{done:?}");
    }

    pub(super) fn apply_rules(&self, hosts: Value) {
        self.apply("Gateway", "spec", json!({"egress": {"allowlist": {"hosts": hosts}}}));
    }

    pub(super) fn script(&self, text: &str) -> String {
        format!("A={} B={}; {text}", self.a, self.b)
    }

    pub(super) fn question(&self, run: &str) -> String {
        until(|| self.rig.status(run)["pendingApproval"]["action"].as_str().map(String::from))
    }

    fn bodies(&self) -> Vec<String> {
        self.site.visits().into_iter().map(|visit| String::from_utf8(visit.body).unwrap()).collect()
    }
}

#[test]
fn an_edit_reaches_a_running_task_and_closes_its_connection() {
    let web = Web::new();
    web.apply_rules(json!([{"host": "a.site.test"}]));
    let script = web.script("curl -sN https://$A/endless; curl -s https://$B/");
    let mut client = web.rig.spawn(&["run", "--gateway", "it", "--", "sh", "-c", &script]);
    client.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    web.apply_rules(json!([{"host": "b.site.test"}]));
    let Done { out, err, .. } = finish(client);
    assert!(out == "hello" && err.contains("closed a.site.test") && err.contains("Gateway \"it\""), "{out}\n{err}");
}

#[test]
fn a_credential_reaches_its_host_and_neither_the_sandbox_nor_the_log() {
    let web = Web::new();
    web.apply("Secret", "stringData", json!({"token": SECRET}));
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "it", "key": "token"}});
    web.apply_rules(json!([{"host": "a.site.test", "headers": [header]}, {"host": "b.site.test"}]));
    let script = web.script("curl -si https://$A/echo https://$B/echo; env; cat /etc/ax/*");
    let out = web.rig.ax(&["run", "--name", "t", "--gateway", "it", "--", "sh", "-c", &script]);
    assert!(out.contains("Bearer ****") && !out.contains(SECRET), "{out}");
    assert!(!web.rig.ax(&["export", "task/t"]).contains(SECRET));
    let sent: Vec<_> = web.site.visits().iter().map(|visit| visit.headers.get("authorization").cloned()).collect();
    assert_eq!(sent, [format!("Bearer {SECRET}").parse().ok(), None]);
}

#[test]
fn a_credential_uri_with_another_namespace_reads_the_gateways_own_atespace() {
    let web = Web::new();
    let theirs = crate::manifests::manifest("Secret", "ax-system/it", json!({"token": "another tenant's"}));
    crate::manifests::apply(&web.rig, &[], &[theirs]);
    let header = json!({"header": "X-Key", "credentialUri": "ate-secret://k8s.io/default/ax-system/it/token"});
    let ports = json!({"numbers": [web.site.port]});
    let rule = json!({"hostnames": ["a.site.test"], "ports": ports, "effects": {"replaceHeaders": [header]}});
    let gateway = crate::manifests::manifest("Gateway", "it", json!({"egress": [{"https": rule}]}));
    let Done { code, err, .. } = web.rig.run_with_input(&["apply", "-f", "-"], gateway.to_string());
    assert!(code == 0 && err.contains("reads no Secret in ax-system") && err.contains("\"default\""), "{err}");

    let script = web.script("curl -s https://$A/");
    let call = ["run", "--timeout", "20s", "--gateway", "it", "--", "sh", "-c", &script];
    let Done { out, err, .. } = web.rig.run(&call);
    assert!(web.site.visits().is_empty(), "{out}\n{err}");
    web.apply("Secret", "stringData", json!({"token": SECRET}));
    web.rig.ax(&call);
    assert!(web.site.visits()[0].headers["x-key"] == SECRET);
}

#[test]
fn methods_and_paths_are_matched_after_normalising() {
    let web = Web::new();
    web.apply_rules(json!([{"host": "a.site.test", "methods": ["GET"], "paths": ["/open/*"]}]));
    let script = web.script(
        "try() { curl -s --path-as-is -o /dev/null -w '%{http_code} ' -X $1 https://$A$2; }
        try GET /shut/../open/a; try GET /open/../shut; try GET /open/%2e%2e/shut; try POST /open/a",
    );
    assert_eq!(web.rig.ax(&["run", "--gateway", "it", "--", "sh", "-c", &script]), "200 403 403 403");
    assert_eq!(web.site.lines(), ["GET /open/a"]);
}

#[test]
fn an_approval_sends_one_request_once_even_if_the_agent_had_given_up() {
    let web = Web::new();
    let Web { rig, site, .. } = &web;
    web.apply_rules(json!([{"host": "a.site.test", "approval": "required"}, {"host": "b.site.test"}]));
    let script = web.script(
        "reach() { until curl -fs https://$B/files/$1; do sleep 0.02; done; }
        curl -s -d 5 https://$A/pay & reach give-up; kill $!; wait; echo gave up; reach again
        for try in 1 2; do curl -s -w ' %{http_code}\\n' -d 5 https://$A/pay; done",
    );
    rig.ax(&["run", "-d", "--name", "t", "--gateway", "it", "--", "sh", "-c", &script]);
    assert_eq!(web.question("task/t"), format!("POST https://{}/pay 5", web.a));
    site.put("give-up", "");
    rig.until_printed("t", "gave up");
    rig.ax(&["approve", "task/t"]);
    assert!(!web.bodies().contains(&"5".into()));
    site.put("again", "");
    web.question("task/t");
    rig.ax(&["deny", "task/t", "--comment", "paid already"]);
    rig.ax(&["wait", "t"]);
    let out = rig.ax(&["logs", "t"]);
    assert!(out.contains("hello 200") && out.ends_with("paid already\n 403"), "{out}");
    assert_eq!(web.bodies().iter().filter(|body| *body == "5").count(), 1);
}

#[test]
fn a_conversation_waits_for_a_requests_approval_despite_yes_and_a_crash() {
    let mut web = Web::new();
    let pay = Answer::bash(&format!("curl -s -d 5 https://{}/pay", web.a));
    let model = ModelServer::script(vec![pay, Answer::text("done")]);
    web.rig.env.extend(model.env(Provider::Anthropic));
    web.apply_rules(json!([{"host": "a.site.test", "approval": "required"}]));
    let Done { code, err, .. } =
        web.rig.run(&["exec", "--conversation", "c", "--yes", "--gateway", "it", "--input", "go"]);
    assert!(code == 3 && err.contains("POST https://a.site.test"), "{err}");
    web.rig.crash();
    assert_eq!(web.rig.ax(&["approve", "conversation/c"]), "done");
    assert_eq!((model.requests()[1].tool_results[0].text.as_str(), web.bodies()), ("hello", vec!["5".into()]));
}
