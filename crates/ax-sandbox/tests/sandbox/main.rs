//! Tests against real sandboxes. Under root, each also runs in a second process as an ordinary user.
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

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Failed, Trial};

type Test = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const ORDINARY_USER: u32 = 54_321;
/// This only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    ax_sandbox::become_launcher_if_asked();
    ax_sandbox::gain_file_access();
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
    ];
    for (name, test) in modules.concat() {
        let name = name.trim_start_matches("sandbox::");
        trials.push(Trial::test(name, move || {
            block_on(test());
            Ok(())
        }));
        if rustix::process::geteuid().is_root() {
            trials.push(Trial::test(format!("without_root::{name}"), move || run_without_root(name)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn block_on(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await.expect("the test hangs") });
}

fn run_without_root(name: &str) -> Result<(), Failed> {
    let output =
        Command::new("/proc/self/exe").args(["--exact", name]).uid(ORDINARY_USER).gid(ORDINARY_USER).output()?;
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if output.status.success() && report.contains(" 1 passed") { Ok(()) } else { Err(report.into()) }
}
