//! Tests with real clients in real sandboxes. The test's own nameserver resolves every name to loopback.
#![allow(clippy::unwrap_used)]

/// Lists a module's tests for the harness.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub(crate) const TESTS: &[crate::Test] = &[$((stringify!($name), || Box::pin($name()))),*];
    };
}

mod fixture;
mod requests;
mod tunnels;

use std::process::ExitCode;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

/// This limit only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(90);

fn main() -> ExitCode {
    ax_sandbox::become_launcher_if_asked();
    ax_sandbox::gain_file_access();
    let trials = [tunnels::TESTS, requests::TESTS].concat().into_iter().map(|(name, test)| {
        Trial::test(name, move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            Ok(runtime.block_on(async { tokio::time::timeout(TIMEOUT, test()).await })?)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
