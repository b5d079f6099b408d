//! Runs some of tests/e2b against servers that its own fixtures cannot make. `scripts/test-e2b` runs all of it.

use std::process::Command;

use crate::rig::{Rig, repository};

/// Runs the tests that pytest's expression `chosen` selects, with the newest SDK, against the server at `address`.
pub(crate) fn pytest(address: &str, chosen: &str) {
    pytest_with(address, chosen, &[]);
}

fn pytest_with(address: &str, chosen: &str, variables: &[(&str, &str)]) {
    let status = Command::new(repository(".cache/e2b/bin/python"))
        .args(["-B", "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", "tests/e2b", "-k"])
        .arg(format!("not asyncio and ({chosen})"))
        .current_dir(repository(""))
        .env("AX", env!("CARGO_BIN_EXE_ax"))
        .env("AX_TEST_SERVER", address)
        .envs(variables.to_vec())
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn e2bs_sdk_works_on_the_server_of_an_ordinary_user() {
    let rig = Rig::for_each_user().pop().unwrap();
    rig.serve();
    let socket = format!("unix:{}", rig.server_folder().join("ax.sock").display());
    pytest(&socket, "a_pause_stops or written_in_any_form or listed_by_their_real_pids or names_no_user");
}

#[test]
#[ignore = "needs runsc"]
fn other_runtimes_keep_the_processes_of_a_pause_and_a_fork_in_a_checkpoint() {
    let mut rig = Rig::new();
    rig.configure("sandbox: {runtime: gvisor}");
    let chosen = "a_pause_stops or at_its_timeout_a_sandbox or forks_have";
    pytest_with(&rig.serve(), chosen, &[("AX_TEST_HAS_CHECKPOINTS", "1")]);
}
