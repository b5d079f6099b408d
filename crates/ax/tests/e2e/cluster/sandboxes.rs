//! Sandboxes that run on workers.

use std::process::Command;

use rustix::process::Signal;

use super::{Stores, start};
use crate::rig::repository;

#[test]
fn a_sandbox_is_driven_through_any_server_and_goes_on_when_its_worker_leaves() {
    let stores = Stores::new();
    let [api, one, two] =
        start([stores.node("api", "api"), stores.node("one", "worker"), stores.node("two", "worker")]);
    let status = Command::new(repository(".cache/python/bin/python"))
        .arg("-B")
        .arg(repository("crates/ax/tests/e2e/cluster/sandboxes.py"))
        .envs(api.env.clone())
        .env("AX", env!("CARGO_BIN_EXE_ax"))
        .env("PYTHONPATH", repository("sdk/python/src"))
        .current_dir(api.work())
        .status();
    assert!(status.unwrap().success());

    let mut holder = if stores.holder("box") == "one" { one } else { two };
    holder.signal(Signal::TERM);
    assert_eq!(holder.end(), Some(0));
    assert_eq!(api.ax(&["ssh", "sandbox/box", "--", "cat", "f"]), "one\nmore");
    assert!(api.log("sandbox/box").iter().any(|event| event["type"] == "processes_lost"));
}

#[test]
fn e2bs_sdk_drives_sandboxes_through_a_server_that_runs_none() {
    let stores = Stores::new();
    let [api, _one, _two] =
        start([stores.node("api", "api"), stores.node("one", "worker"), stores.node("two", "worker")]);
    let (_, address) = api.env.iter().find(|(name, _)| *name == "AX_SERVER").unwrap();
    let chosen =
        "a_pause_stops or a_watch_sees or a_signed_url or forks_have or websockets or rules_change or streamed";
    crate::e2b::pytest(address, chosen);
}
