//! Any server answers any request.

use std::io::Read;
use std::process::Command;

use ax_scripted::{Answer, Hold, ModelServer, Provider, Site};
use rustix::process::Signal;
use serde_json::json;

use super::{Node, Stores, start};
use crate::manifests::{apply, manifest, task};
use crate::rig::{Rig, finish, until};

pub(super) fn curl(arguments: &[&str]) -> String {
    let done = Command::new("curl").args(["-s", "--noproxy", "*"]).args(arguments).output().unwrap();
    String::from_utf8_lossy(&done.stdout).trim_end().into()
}

fn routed(node: &Node, path: &str) -> String {
    curl(&["-H", "ate-target-actor: default/web", &format!("http://{}{path}", node.address())])
}

#[test]
fn a_task_suspended_on_one_worker_wakes_on_another_with_its_files() {
    let stores = Stores::new();
    let api = stores.node("api", "api").started();
    let gateway = manifest("Gateway", "in", json!({"listeners": [{"name": "http", "port": 8080}]}));
    let script = "echo started >> starts; exec python3 -m http.server 8080";
    let web = |suspend| task("web", script, json!({"debug": true, "gateway": {"name": "in"}, "suspend": suspend}));
    apply(&api, &[], &[gateway, web(false), task("unwanted", "true", json!({}))]);
    api.ax(&["delete", "unwanted"]);
    assert_eq!(api.status("web")["phase"], "Pending");

    let mut first = stores.node("first", "worker").started();
    assert_eq!(routed(&api, "/starts"), "started");
    let (target, url) = ("ate-target-actor: default/web", format!("http://{}/starts", api.address()));
    assert_eq!(curl(&["-H", target, "-H", "Connection: close, Ate-Target-Actor", &url]), "started");
    assert!(routed(&first, "/starts").contains("only a worker"));
    assert_eq!(curl(&[&format!("http://{}/readyz", first.address())]), "ok");
    let second = stores.node("second", "both").started();
    until(|| (api.workers()[1]["load"]["tasks"] == 1).then_some(()));
    assert_eq!(api.status("web")["worker"], "first");
    let table = second.ax(&["get", "workers"]);
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(rows[1..], [["api", "api", "Ready"], ["first", "worker", "Ready"], ["second", "both", "Ready"]]);

    assert_eq!(api.run_with_input(&["ssh", "web", "--", "sh", "-c", "cat > note; exit 7"], "by shell").code, 7);
    second.ax(&["cp", "web:note", "note"]);
    assert_eq!(std::fs::read_to_string(second.work().join("note")).unwrap(), "by shell");
    apply(&second, &[], &[web(true)]);
    until(|| (api.status("web")["phase"] == "Suspended").then_some(()));
    assert_eq!((routed(&second, "/starts"), stores.holder("web")), ("started\nstarted".into(), "first".into()));

    api.ax(&["suspend", "web"]);
    first.signal(Signal::TERM);
    assert_eq!(first.end(), Some(0));
    assert_eq!((routed(&api, "/note"), stores.holder("web")), ("by shell".into(), "second".into()));

    // A drain hands a running Task over, with what it wrote last.
    let (mut second, _third) = (second, stores.node("third", "worker").started());
    api.ax(&["ssh", "web", "--", "sh", "-c", "echo late > note"]);
    second.signal(Signal::TERM);
    assert_eq!(second.end(), Some(0));
    until(|| (stores.holder("web") == "third").then_some(()));
    assert_eq!(routed(&api, "/note"), "late");
    assert_eq!(api.workers().len(), 2);
}

#[test]
fn work_asked_of_one_server_is_done_by_others_for_the_same_caller() {
    let (stores, site, hold) = (Stores::new(), Site::start(), Hold::new());
    let model = ModelServer::script(vec![
        Answer::bash("echo kept > f"),
        Answer::text("first ").then(Answer::hold(&hold)).then(Answer::text("second")),
    ]);
    let mut nodes = [stores.node("api", "api"), stores.node("a", "worker"), stores.node("b", "worker")];
    nodes.iter_mut().for_each(|node| node.own.env.extend(model.env(Provider::Anthropic)));
    let [api, a, b] = start(nodes);

    let done = api.run_with_input(&["run", "--", "sh", "-c", "tr a-z A-Z; exit 3"], "piped");
    assert_eq!((done.code, done.out.as_str()), (3, "PIPED"), "{}", done.err);

    // Tokens are in no log, so they can only have come from the worker.
    let mut client = api.spawn(&["exec", "--conversation", "c", "--yes", "--input", "go"]);
    hold.wait_until_reached();
    client.stdout.as_mut().unwrap().read_exact(&mut [0; 5]).unwrap();
    hold.release();
    assert_eq!(finish(client).out, " second");
    assert_eq!(api.ax(&["fork", "conversation/c", "--name", "d"]).lines().count(), 1);
    assert!(b.ax(&["diff", "conversation/d"]).contains("+kept"));

    // One server seals a Secret, and another opens it. One setup serves the Tasks of both workers.
    let header = json!({"name": "Authorization", "secretKeyRef": {"name": "s", "key": "token"}});
    let rule = json!({"host": "host.ax.internal", "port": site.port, "headers": [header]});
    let secret = json!({"apiVersion": "ax.io/v1alpha1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"token": "t0ken"}});
    let spec = json!({"workspaces": [{"name": "w"}], "gateway": {"name": "g"}});
    let tasks: Vec<_> = (0..8).map(|number| task(&format!("t{number}"), "grep hello page", spec.clone())).collect();
    apply(&api, &[], &tasks);
    let setup = json!({"commands": [format!("curl -s http://host.ax.internal:{}/ > page", site.port)]});
    let gateway = manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}));
    apply(&api, &[], &[secret, gateway, manifest("Workspace", "w", json!({"setup": setup}))]);
    a.ax(&["wait", "task", "t0", "t1", "t2", "t3", "t4", "t5", "t6", "t7"]);
    assert_eq!(Vec::from_iter(site.visits().iter().map(|visit| visit.headers["authorization"].clone())), ["t0ken"]);
    let published = curl(&[&format!("http://{}/.well-known/spiffe-bundle.pem", api.address())]);
    let inside = api.ax(&["run", "--", "sh", "-c", "curl -s $AX_METADATA_URL/.well-known/spiffe-bundle.pem"]);
    assert!(published.contains("CERTIFICATE") && inside == published, "{inside}");
    assert!(!stores.query("SELECT value FROM ax.settings").contains("PRIVATE KEY"));

    let mount = api.write("granted", "").display().to_string();
    api.ax(&["run", "-d", "--name", "owners", "--mount", &mount, "--", "sh", "-c", "echo up; sleep 1000"]);
    api.until_printed("owners", "up");
    let refusal = api.refused(&["cp", "owners:/workspace", "x", "--server", &api.address()]);
    assert!(refusal.contains("only the server's owner"), "{refusal}");
    let grpcurl = crate::rig::repository(".cache/conda-forge/grpcurl/bin/grpcurl");
    let cancel = ["-plaintext", "-d", r#"{"kind": "task", "name": "owners"}"#, &api.address(), "ax.v1.Ax/Cancel"];
    let refusal = String::from_utf8(Command::new(grpcurl).args(cancel).output().unwrap().stderr).unwrap();
    assert!(refusal.contains("PermissionDenied"), "{refusal}");
    api.ax(&["cancel", "owners"]);
}

#[test]
fn the_log_names_a_caller_of_another_server_and_a_quota_covers_all_workers() {
    const TOKEN: &str = "a-token-for-the-test";
    let stores = Stores::new();
    let [api, _a, _b] = start([("api", "api"), ("a", "worker"), ("b", "worker")].map(|(name, role)| {
        let mut config = stores.config(name);
        let roles = json!([{"role": "user", "atespaces": ["default"], "subjects": ["token:ann"]}]);
        config["auth"] = json!({"tokens": [{"name": "ann", "file": "token"}], "roles": roles});
        (config["cluster"]["role"], config["quotas"]) = (role.into(), json!({"default": {"running_tasks": 2}}));
        let node = Node::new(name, &config);
        std::fs::write(node.own.folder.path().join("token"), TOKEN).unwrap();
        node
    }));
    let mut ann = Rig::on_sqlite();
    ann.env.extend([("AX_SERVER", api.address()), ("AX_TOKEN", TOKEN.into())]);
    ann.ax(&["run", "-d", "--name", "hers", "--debug", "--", "sh", "-c", "echo up; sleep 1000"]);
    assert_eq!(ann.ax(&["ssh", "hers", "--", "echo", "in"]), "in");
    assert!(ann.refused(&["ssh", "hers", "-a", "other", "--", "true"]).contains("needs the role"));
    assert!(ann.refused(&["get", "workers"]).contains("viewer in all atespaces"));
    ann.ax(&["cancel", "hers"]);
    for kind in ["created", "cancel_requested"] {
        assert_eq!(ann.events("hers", kind)[0]["by"], "token:ann");
    }

    let names: Vec<_> = (0..12).map(|number| format!("t{number}")).collect();
    apply(&ann, &[], &Vec::from_iter(names.iter().map(|name| task(name, "sleep 0.1", json!({})))));
    names.iter().for_each(|name| _ = ann.ax(&["wait", name]));
    let most = stores.query(
        "SELECT max(running) FROM (
             SELECT sum(CASE body::jsonb->>'type' WHEN 'started' THEN 1 WHEN 'ended' THEN -1 END) OVER (ORDER BY time) running
             FROM ax.events
         ) counts",
    );
    assert_eq!(most, "2");
}

#[test]
#[ignore = "takes minutes; scripts/test-cluster runs it"]
fn the_tests_of_conversations_pass_through_an_api_server() {
    let stores = Stores::new();
    let mut variables = ax_scripted::stores::variables(&stores.postgres, &stores.s3);
    variables.push(("AX_TEST_CLUSTER", stores.config("")["cluster"].to_string()));
    crate::conversations::pytest_with(&[], variables);
}

#[test]
fn a_server_without_the_clusters_key_neither_joins_nor_is_answered() {
    let stores = Stores::new();
    let (_member, stranger) = (stores.node("member", "both").started(), stores.node("stranger", "both"));
    std::fs::write(stranger.own.folder.path().join("key"), "f".repeat(64)).unwrap();
    assert!(stranger.own.refused(&["get"]).contains("do not start on demand"));
    assert!(stranger.refusal().contains("not the key of this database's cluster"));

    let address = stores.query("SELECT body::jsonb->>'address' FROM ax.servers");
    let mut curl = Command::new("curl");
    let done = curl.args(["-ksS", "--noproxy", "*", &format!("https://{address}/healthz")]).output().unwrap();
    // A connection that was accepted and then hung up on has no alert.
    assert!(String::from_utf8_lossy(&done.stderr).contains("certificate required"), "{done:?}");
}

#[test]
fn a_batch_runs_through_an_api_server_and_its_long_output_is_read_there() {
    let stores = Stores::new();
    let [api, _worker] = start([stores.node("api", "api"), stores.node("worker", "worker")]);
    api.write("cases", "0\n1\n");
    let run = |script| api.run(&["run", "--name", "b", "--each", "cases", "--", "sh", "-c", script]).code;
    assert_eq!(run("test $AX_INPUT = 0 || { seq -f %099.0f 350000; echo failed; false; }"), 1);
    assert_eq!(run("echo mended"), 0);
    assert_eq!(["b-1-try1", "b-1"].map(|case| api.ax(&["logs", case, "--tail", "1"])), ["failed", "mended"]);
    api.ax(&["delete", "b"]);
    assert_eq!(api.ax(&["get", "-o", "name"]), "");
}
