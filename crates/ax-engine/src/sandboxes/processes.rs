//! What only a Sandbox's host knows of its running commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Command;
use ax_host::Use;

use super::state_of;
use crate::error::Result;
use crate::ingress::wake;
use crate::run::Run;

pub struct RunningCommand {
    pub command: Command,
    /// The id of its first process, as the Sandbox's own programs see it.
    pub pid: i32,
    /// Its own variables, which a command that was restored from a checkpoint no longer knows.
    pub env: BTreeMap<String, String>,
}

/// The commands that run, oldest first. This wakes a Sandbox that has some in a checkpoint.
pub async fn running_commands(run: &Arc<Run>) -> Result<Vec<RunningCommand>> {
    let running = async || Ok::<_, crate::error::Error>(state_of(run, &*run.lock().await?)?.running.clone());
    if running().await?.is_empty() {
        return Ok(Vec::new());
    }
    let ((host, _in_use), mut found) = (wake(run, Use::Request, Duration::MAX).await?, Vec::new());
    for (_, command) in running().await? {
        let Some(live) = host.commands.running.lock().get(&command.id).cloned() else { continue };
        if let Some(handle) = live.handle.wait().await {
            found.push(RunningCommand { command, pid: handle.pid(), env: live.env.clone() });
        }
    }
    Ok(found)
}
