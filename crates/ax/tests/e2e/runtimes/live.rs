//! Sandboxes whose processes are forked and suspended. Each test is a function of `live.py`.

use serde_json::json;

use crate::egress::web::Web;
use crate::manifests::apply;
use crate::rig::{Rig, repository};
use crate::runner::python;

fn scenario(rig: &Rig, arguments: &[&str]) {
    let (folder, protos) = (rig.server_folder(), repository("proto"));
    let places = [folder.to_str().unwrap(), protos.to_str().unwrap(), &rig.config_flag()];
    python(rig, "../runtimes/live.py", &[&places[..], arguments].concat());
}

fn create(rig: &Rig, runtime: &str) {
    let spec = json!({"sandbox": {"runtime": runtime}});
    apply(
        rig,
        &[],
        &[json!({"apiVersion": "ax.io/v1alpha1", "kind": "Sandbox", "metadata": {"name": "box"}, "spec": spec})],
    );
}

#[test]
fn a_live_fork_of_a_native_sandbox_is_refused_with_the_way_out() {
    let rig = Rig::new();
    create(&rig, "native");
    scenario(&rig, &["refused"]);
}

#[test]
#[ignore = "needs runsc"]
fn live_forks_go_on_each_on_its_own_while_their_source_runs_on() {
    let Web { rig, a, .. } = &Web::new();
    rig.ax(&["create", "sandbox", "box", "--runtime", "gvisor", "--allow", a]);
    scenario(rig, &["forks", a]);
}

#[test]
#[ignore = "needs runsc"]
fn memory_is_stored_for_as_long_as_a_fork_or_a_wake_needs_it() {
    let rig = Rig::on_sqlite();
    create(&rig, "gvisor");
    scenario(&rig, &["stored"]);
}

#[test]
#[ignore = "needs runsc"]
fn a_suspension_keeps_commands_and_a_failed_checkpoint_says_so() {
    let rig = Rig::new();
    create(&rig, "gvisor");
    scenario(&rig, &["suspended"]);
}
