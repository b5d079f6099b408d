//! A worker on a machine that allows no user namespaces.

use std::process::{Command, Stdio};

use serde_json::json;

use super::{Node, Stores, start};
use crate::manifests::{apply, task};
use crate::rig::until;

fn readiness(node: &Node) -> String {
    let url = format!("http://{}/readyz", node.address());
    let done = Command::new("curl").args(["-s", "--noproxy", "*", "-w", "%{http_code}", &url]).output().unwrap();
    String::from_utf8(done.stdout).unwrap()
}

#[test]
fn a_worker_that_cannot_make_a_sandbox_is_not_ready_and_takes_no_work_until_it_can() {
    // The limit is that of a user namespace which stands for the machine. The server's own counts as one.
    let mut machine = Command::new("unshare").args(["--map-root-user", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let pid = machine.id().to_string();
    until(|| std::fs::read_to_string(format!("/proc/{pid}/comm")).ok().filter(|name| name == "cat\n"));
    let enter = ["nsenter", "--user", "--preserve-credentials", "--target", &pid];
    let allow = |count: u32| {
        let script = format!("echo {count} > /proc/sys/user/max_user_namespaces");
        assert!(Command::new(enter[0]).args(&enter[1..]).args(["sh", "-c", &script]).status().unwrap().success());
    };
    allow(1);
    let stores = Stores::new();
    let mut worker = stores.node("w", "both");
    let as_user = ["unshare", "--map-user=1000", "--map-group=1000"];
    worker.wrapper = enter.into_iter().chain(as_user).map(Into::into).collect();
    let [api, worker] = start([stores.node("api", "api"), worker]);

    let (unready, status) = ("the server cannot make a sandbox; its log says why\n503", |run| api.status(run));
    assert_eq!((readiness(&worker).as_str(), readiness(&api).as_str()), (unready, "ok\n200"));
    let table = api.ax(&["get", "workers"]);
    assert!(table.contains("NotReady") && table.contains("max_user_namespaces"), "{table}");
    assert!(worker.messages().contains("max_user_namespaces"));
    apply(&worker, &[], &[task("first", "true", json!({}))]);
    apply(&api, &[], &[task("second", "true", json!({}))]);
    assert_eq!([&status("first")["phase"], &status("second")["phase"]], ["Pending"; 2]);

    // Had it taken them, they would have failed.
    allow(1000);
    api.ax(&["wait", "first"]);
    api.ax(&["wait", "second"]);
    assert_eq!(readiness(&worker), "ok\n200");

    // A spare process may still serve one sandbox. The first that fails has the worker look again.
    allow(1);
    until(|| (api.run(&["run", "--", "true"]).code != 0).then_some(()));
    until(|| (readiness(&worker) == unready).then_some(()));
    drop(machine.stdin.take());
    machine.wait().unwrap();
}
