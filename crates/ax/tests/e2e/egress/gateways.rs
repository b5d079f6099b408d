//! Gateways: edits, credentials and approvals.

use std::fs;
use std::io::Read;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::rig::{Rig, finish, until};

const SECRET: &str = "s3cret-token";

impl Rig {
    fn apply(&self, kind: &str, key: &str, content: Value) {
        let manifest = json!({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": "it"}, key: content});
        fs::write(self.folder.path().join("manifest.yaml"), manifest.to_string()).unwrap();
        self.ax(&["apply", "-f", "../manifest.yaml"]);
    }

    fn apply_rules(&self, hosts: Value) {
        self.apply("Gateway", "spec", json!({"egress": {"allowlist": {"hosts": hosts}}}));
    }

    fn question(&self, run: &str) -> String {
        until(|| {
            let document: Value = serde_json::from_str(&self.ax(&["get", run, "-o", "json"])).unwrap();
            document["status"]["pendingApproval"]["action"].as_str().map(String::from)
        })
    }

    fn bodies(&self) -> Vec<String> {
        self.site.visits().into_iter().map(|visit| String::from_utf8(visit.body).unwrap()).collect()
    }
}

#[test]
fn an_edit_reaches_a_running_task_and_closes_its_connection() {
    let rig = Rig::new();
    rig.apply_rules(json!([{"host": "a.site.test"}]));
    let script = "curl -sN https://$A/endless; curl -s https://$B/";
    let mut client = rig.spawn(&["run", "--gateway", "it", "--", "sh", "-c", script]);
    client.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    rig.apply_rules(json!([{"host": "b.site.test"}]));
    let (_, out, err) = finish(client);
    assert!(out == "hello" && err.contains("closed a.site.test") && err.contains("Gateway \"it\""), "{out}\n{err}");
}

#[test]
fn a_credential_reaches_its_host_and_neither_the_sandbox_nor_the_log() {
    let rig = Rig::new();
    rig.apply("Secret", "stringData", json!({"token": SECRET}));
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "it", "key": "token"}});
    rig.apply_rules(json!([{"host": "a.site.test", "headers": [header]}, {"host": "b.site.test"}]));
    let script = "curl -si https://$A/echo https://$B/echo; env; cat /etc/ax/*";
    let out = rig.ax(&["run", "--name", "t", "--gateway", "it", "--", "sh", "-c", script]);
    assert!(out.contains("Bearer ****") && !out.contains(SECRET) && !rig.ax(&["export", "task/t"]).contains(SECRET));
    let sent: Vec<_> = rig.site.visits().iter().map(|visit| visit.headers.get("authorization").cloned()).collect();
    assert_eq!(sent, [format!("Bearer {SECRET}").parse().ok(), None]);
}

#[test]
fn an_approval_sends_one_request_once_even_if_the_agent_had_given_up() {
    let rig = Rig::new();
    rig.apply_rules(json!([{"host": "a.site.test", "approval": "required"}, {"host": "b.site.test"}]));
    let script = "reach() { until curl -fs https://$B/files/$1; do sleep 0.02; done; }
        curl -s -d 5 https://$A/pay & reach give-up; kill $!; wait; echo gave up; reach again
        for try in 1 2; do curl -s -w ' %{http_code}\\n' -d 5 https://$A/pay; done";
    rig.ax(&["run", "-d", "--name", "t", "--gateway", "it", "--", "sh", "-c", script]);
    assert_eq!(rig.question("task/t"), format!("POST https://a.site.test:{}/pay 5", rig.site.port));
    rig.site.put("give-up", "");
    until(|| rig.ax(&["logs", "t"]).contains("gave up").then_some(()));
    rig.ax(&["approve", "task/t"]);
    assert!(!rig.bodies().contains(&"5".into()));
    rig.site.put("again", "");
    rig.question("task/t");
    rig.ax(&["deny", "task/t", "--comment", "paid already"]);
    rig.ax(&["wait", "t"]);
    let out = rig.ax(&["logs", "t"]);
    assert!(out.contains("hello 200") && out.ends_with("paid already\n 403"), "{out}");
    assert_eq!(rig.bodies().iter().filter(|body| *body == "5").count(), 1);
}

#[test]
fn a_conversation_waits_for_a_requests_approval_despite_yes_and_a_crash() {
    let mut rig = Rig::new();
    let pay = Answer::bash(&format!("curl -s -d 5 https://a.site.test:{}/pay", rig.site.port));
    let model = ModelServer::script(vec![pay, Answer::text("done")]);
    rig.env.extend(model.env(Provider::Anthropic));
    rig.apply_rules(json!([{"host": "a.site.test", "approval": "required"}]));
    let (code, _, err) =
        finish(rig.spawn(&["exec", "--conversation", "c", "--yes", "--gateway", "it", "--input", "go"]));
    assert!(code == 3 && err.contains("POST https://a.site.test"), "{err}");
    rig.crash();
    assert_eq!(rig.ax(&["approve", "conversation/c"]), "done");
    assert_eq!((model.requests()[1].tool_results[0].text.as_str(), rig.bodies()), ("hello", vec!["5".into()]));
}
