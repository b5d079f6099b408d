//! Runs a template's commands in a Sandbox. Their ids say for which set of processes they are, so the log tells whether
//! they have run, and any number of requests can ask for them at once.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Command;
use ax_core::id::Seq;
use ax_core::sandbox::CallKind;
use ax_engine::error::Error;
use ax_engine::run::Run;
use ax_engine::sandboxes::{self, CommandFollower, Exec, Update};

use super::sandbox::Sandbox;
use super::template::Defaults;
use super::{E2b, Result};

const START: &str = "start-";
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) fn is_start(command: &Command) -> bool {
    command.id.starts_with(START)
}

/// Returns once the template's commands have done their work. After a crash, and in a fork, they run again.
pub(super) async fn ensure(e2b: &E2b, sandbox: &Sandbox) -> Result<()> {
    let (run, Defaults { user, folder, setup, start, ready, .. }) = (sandbox.run(e2b), &sandbox.options.defaults);
    if !setup.is_empty() {
        let command = Command { id: "setup".into(), script: setup.clone(), user: "root".into(), ..Command::default() };
        finish(e2b, &run, command).await?;
    }
    if start.is_empty() && ready.is_empty() {
        return Ok(());
    }
    let lost_at = sandboxes::until_started(&run).await?.summary.status.processes_lost_at;
    if lost_at == Seq(0) && run.host().is_some_and(|host| host.is_restored) {
        return Ok(());
    }
    let command = |kind: &str, script: String| Command {
        id: format!("{kind}{}-{lost_at}", run.id.0.simple()),
        argv: vec!["/bin/bash".into(), "-l".into(), "-c".into(), script],
        cwd: if folder.is_empty() { "~".into() } else { folder.clone() },
        user: user.clone(),
        ..Command::default()
    };
    if !start.is_empty() {
        exec(&run, Command { background: true, ..command(START, start.clone()) }).await?;
    }
    if !ready.is_empty() {
        finish(e2b, &run, command("ready-", format!("until ( {ready}\n) >/dev/null 2>&1; do sleep 0.1; done"))).await?;
    }
    Ok(())
}

async fn exec(run: &Arc<Run>, command: Command) -> Result<()> {
    let exec = Exec { command, env: Default::default(), input: Vec::new(), keeps_input_open: false, terminal: None };
    Ok(sandboxes::exec(run, exec).await.map(drop)?)
}

/// Runs a command to its end, unless it has ended before.
async fn finish(e2b: &E2b, run: &Arc<Run>, command: Command) -> Result<()> {
    let id = command.id.clone();
    let earlier = sandboxes::state_of(run, &*run.lock().await?)?.call(&id, CallKind::Command);
    if earlier.is_ok_and(|call| call.is_some_and(|call| call.last.is_some())) {
        return Ok(());
    }
    exec(run, Command { timeout: Some(PATIENCE.into()), ..command }).await?;
    let mut follower = CommandFollower::new(run, e2b.file_store.clone(), &id, Seq(0)).await?;
    loop {
        let Update::Finished(result) = follower.next().await?.1 else { continue };
        if result.exit_code == 0 {
            return Ok(());
        }
        let (name, code, why) = (&run.name, result.exit_code, result.message);
        let message = format!("the template did not get ready (exit code {code}) {why}; `ax logs {name}` shows why");
        return Err(Error::Conflict(message).into());
    }
}
