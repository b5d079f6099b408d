//! The local server as a systemd user service.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ax_config::home::Home;
use tokio::process::Command;
use tokio::time::sleep;

use super::local::say_hello;

/// Runs one of systemd's programs. The error has what it printed.
pub(crate) async fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().await;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program} {}` failed: {}", arguments.join(" "), said.trim());
    Ok(())
}

pub(crate) async fn systemctl(arguments: &[&str]) -> Result<()> {
    run("systemctl", &[&["--user"], arguments].concat()).await
}

/// The name of the unit that `ax daemon install` has made for this server.
pub(crate) fn installed_unit(home: &Home) -> Option<String> {
    std::fs::read_to_string(home.service_name()).ok()
}

/// Waits for the server of a unit that has been started. Returns false if the unit stops first.
pub(crate) async fn until_answering(home: &Home, unit: &str) -> bool {
    loop {
        if matches!(say_hello(home, None).await, Ok(Some(server)) if !server.hello.on_demand) {
            return true;
        } else if systemctl(&["is-active", "--quiet", "--", unit]).await.is_err() {
            return false;
        }
        sleep(Duration::from_millis(25)).await;
    }
}

/// Starts the service, and returns whether it answers. Where it does not, as in a session that cannot reach systemd, the
/// caller starts a server on demand, from which the service takes over at its next start.
pub(super) async fn start_if_installed(home: &Home) -> bool {
    let Some(unit) = installed_unit(home) else { return false };
    // A server that has just been stopped still counts as active for a moment, and the first start then does nothing.
    for _ in 0..2 {
        if systemctl(&["start", "--", &unit]).await.is_ok() && until_answering(home, &unit).await {
            return true;
        }
    }
    false
}
