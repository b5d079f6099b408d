//! Tests against real sandboxes. Under root, each also runs in a second process as an ordinary user, and
//! those about users run in a third, as one who has subordinate ids.
//! `scripts/test-runtimes` runs them under OCI runtimes.
#![allow(clippy::unwrap_used)]

/// Lists a module's tests for the harness.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub(crate) const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), || Box::pin($name()))),*];
    };
}

mod blocking;
mod checkpoints;
mod commands;
mod confinement;
mod files;
mod fixture;
mod idleness;
mod images;
mod lifecycle;
mod limits;
mod network;
mod own_init;
mod renames;
mod root_inside;
mod sysfs;
mod users;

use std::process::{Command, ExitCode};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Failed, Trial};

type Test = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const AS_ORDINARY_USER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/as-ordinary-user");
/// Says that the process must have a range of ids.
const HAS_SUBUID: &str = "AX_TEST_HAS_SUBUID";
/// This only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    ax_sandbox::become_launcher_if_asked();
    ax_sandbox::gain_file_access();
    assert!(std::env::var_os(HAS_SUBUID).is_none() || !ax_sandbox::id_map().is_single(), "/etc/subuid is not used");
    if let Some(dir) = std::env::var_os(lifecycle::SERVE_IN) {
        block_on(lifecycle::serve(dir.into()));
    }
    if let Some(dir) = std::env::var_os(blocking::TRACED_IN) {
        block_on(blocking::use_sandboxes(dir.into()));
    }
    let mut trials = Vec::new();
    let modules = [
        if fixture::is_gvisor() { checkpoints::TESTS } else { &[] },
        blocking::TESTS,
        commands::TESTS,
        confinement::TESTS,
        files::TESTS,
        idleness::TESTS,
        images::TESTS,
        lifecycle::TESTS,
        limits::TESTS,
        network::TESTS,
        own_init::TESTS,
        renames::TESTS,
        root_inside::TESTS,
        sysfs::TESTS,
        users::TESTS,
    ];
    for (name, test) in modules.concat() {
        let name = name.trim_start_matches("sandbox::");
        trials.push(Trial::test(name, move || {
            block_on(test());
            Ok(())
        }));
        if rustix::process::geteuid().is_root() {
            trials.push(Trial::test(format!("without_root::{name}"), move || run_without_root("single", name)));
            if name.starts_with("users::") || name.starts_with("root_inside::") {
                trials.push(Trial::test(format!("with_subuid::{name}"), move || run_without_root("subuid", name)));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await.expect("the test hangs") });
}

fn run_without_root(ids: &str, name: &str) -> Result<(), Failed> {
    let mut command = Command::new(AS_ORDINARY_USER);
    command.arg(ids).arg(std::env::current_exe()?).args(["--exact", name]);
    let output = command.envs((ids == "subuid").then_some((HAS_SUBUID, "1"))).output()?;
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if output.status.success() && report.contains(" 1 passed") { Ok(()) } else { Err(report.into()) }
}
