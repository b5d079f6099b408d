//! Requests to Tasks, awake or not.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use super::{last_seq, look, until_reason};
use crate::manifests::{apply, manifest};
use crate::rig::{Rig, repository, until};
use crate::runner::python;

/// Starts a server with the Task `web`, and returns its address.
pub(super) fn serve(rig: &Rig, mut spec: Value) -> String {
    let address = rig.serve();
    let listeners = json!([{"name": "http", "port": 8080}, {"name": "rpc", "port": 8081, "protocol": "gRPC"}]);
    (spec["command"], spec["gateway"]) = (json!(["node", "-e", include_str!("service.js")]), json!({"name": "in"}));
    apply(rig, &[], &[manifest("Gateway", "in", json!({"listeners": listeners})), manifest("Task", "web", spec)]);
    address
}

/// The status and the body.
fn get(address: &str, task: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\nHost: shop.test\r\nate-target-actor: default/{task}\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    format!("{} {}", &response[9..12], response.split_once("\r\n\r\n").unwrap().1.trim_end())
}

fn curl(arguments: &[&str]) -> String {
    String::from_utf8(Command::new("curl").args(["-s", "--noproxy", "*"]).args(arguments).output().unwrap().stdout)
        .unwrap()
}

#[test]
fn every_protocol_reaches_a_listener_and_nothing_else_does() {
    let rig = Rig::new();
    let address = serve(&rig, json!({"env": [{"name": "HTTP2", "value": "1"}]}));
    assert_eq!(get(&address, "web", "/healthz?a=b"), "200 1.1 shop.test /healthz?a=b");
    let (url, target) = (format!("http://{address}/x"), "ate-target-actor: default/web");
    for (version, port, inside) in
        [("--http1.1", "8081", "2.0"), ("--http2-prior-knowledge", "http", "1.1"), ("--http2", "http", "1.1")]
    {
        let port = format!("ax-target-port: {port}");
        assert_eq!(curl(&[version, "-H", target, "-H", &port, &url]), format!("{inside} {address} /x"));
    }
    python(&rig, "../time_travel/clients.py", &[&address]);

    assert!(curl(&["-H", target, "-H", "ax-target-port: 8493", &url]).contains("no listener \"8493\""));
    assert!(get(&address, "absent", "/").starts_with("404"));
    rig.ax(&["cancel", "web"]);
    assert_eq!(get(&address, "web", "/"), "503 task/web: it is Failed, and has no sandbox");
}

#[test]
fn a_hundred_requests_wake_an_idle_task_once() {
    let rig = Rig::new();
    let address = serve(&rig, json!({"idle": {"freezeAfter": "200ms", "suspendAfter": "3s"}}));
    until_reason(&rig, "web", "Frozen");
    assert_eq!(get(&address, "web", "/add/frozen"), "200 added");
    assert_eq!(until_reason(&rig, "web", "Idle")["attempts"], 1);
    thread::scope(|scope| {
        for number in 0..100 {
            let address = &address;
            scope.spawn(move || assert_eq!(get(address, "web", &format!("/add/{number}")), "200 added"));
        }
    });
    assert_eq!(until_reason(&rig, "web", "Idle")["attempts"], 2);
    assert_eq!(look(&rig, "web", &last_seq(&rig, "web"), "sort -u added | wc -l"), "101");
}

#[test]
fn two_hundred_suspensions_under_a_stream_of_requests_lose_no_request_and_no_edit() {
    let rig = Rig::new();
    let (address, sent, done) = (serve(&rig, json!({})), AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let request = || {
            while !done.load(Ordering::Relaxed) {
                let path = format!("/add/{}", sent.fetch_add(1, Ordering::Relaxed));
                assert_eq!(get(&address, "web", &path), "200 added");
            }
        };
        let clients = [scope.spawn(request), scope.spawn(request)];
        let suspending = scope.spawn(|| {
            while rig.events("web", "started").len() <= 200 && !clients.iter().any(|client| client.is_finished()) {
                for cycle in 0..20 {
                    rig.ax(&["suspend", "web"]);
                    if cycle % 2 == 0 {
                        rig.ax(&["resume", "web"]);
                    }
                }
            }
            drop(clients);
        });
        let suspended = suspending.join();
        done.store(true, Ordering::Relaxed);
        suspended.unwrap();
    });
    rig.ax(&["suspend", "web"]);
    let added = look(&rig, "web", &last_seq(&rig, "web"), "cat added");
    let numbers: Vec<usize> = added.lines().map(|line| line.parse().unwrap()).collect();
    let sent = sent.into_inner();
    assert_eq!((numbers.len(), BTreeSet::from_iter(numbers)), (sent, (0..sent).collect()));
}

#[test]
fn port_forward_wakes_a_task_and_serves_a_plain_client() {
    let rig = Rig::new();
    serve(&rig, json!({"suspend": true}));
    assert!(rig.refused(&["port-forward", "web", ":9000"]).contains("debug: true"));
    let (mut forward, mut line) = (rig.spawn(&["port-forward", "web"]), String::new());
    BufReader::new(forward.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(rig.status("web")["phase"], "Suspended");
    let url = line.split(' ').next().unwrap();
    for _ in 0..2 {
        assert_eq!(curl(&[&format!("{url}/add/[1-3]")]), "added".repeat(3));
        rig.crash();
    }
    forward.kill().and_then(|()| forward.wait()).unwrap();
}

#[test]
fn a_registry_agent_that_is_a_task_records_steps_and_scales_to_zero() {
    let mut rig = Rig::new();
    rig.configure("registry:\n  remote_agents: [{id: shout, address: task/shouter}]");
    let interpreter = repository(".cache/python/bin/python").canonicalize().unwrap();
    let (venv, sdk) = (repository(".cache/python").canonicalize().unwrap(), repository("sdk/python/src"));
    let mounts = [interpreter.ancestors().nth(2).unwrap(), &venv, &sdk].map(|path| json!({"path": path}));
    let mounts: Vec<_> = mounts.into_iter().filter(|mount| mount["path"] != "/usr").collect();
    let agent =
        "import ax, socket\nax.serve(lambda ctx: ctx.step('name', socket.gethostname) + ' ' + ctx.input.upper())";
    let spec = json!({
        "command": [venv.join("bin/python"), "-c", agent], "mounts": mounts, "env": [{"name": "PYTHONPATH", "value": sdk}],
        "gateway": {"name": "in"}, "idle": {"suspendAfter": "300ms"}, "suspend": true,
    });
    let gateway = manifest("Gateway", "in", json!({"listeners": [{"port": 50051, "protocol": "gRPC"}]}));
    apply(&rig, &[], &[gateway, manifest("Task", "shouter", spec)]);
    for word in ["one", "two"] {
        let said = rig.ax(&["exec", "--conversation", "c", "--agent", "shout", "--input", word]);
        assert!(said.ends_with(&format!("shouter {}", word.to_uppercase())), "{said}");
        until(|| (rig.status("shouter")["reason"] == "Idle").then_some(()));
    }
    assert_eq!(rig.events("conversation/c", "step_finished").len(), 2);
}
