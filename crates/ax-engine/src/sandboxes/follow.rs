//! Reads one command from a Sandbox's log, so that any client can have it from any point, while it runs and afterwards.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::event::SandboxEvent::{CommandFinished, CommandStarted};
use ax_core::event::{Command, CommandResult, Event, Stream};
use ax_core::id::Seq;
use ax_core::sandbox::CallKind;
use ax_host::FileStore;

use super::{earlier, wake_for};
use crate::error::{Error, Result};
use crate::output;
use crate::run::{Follower, Run, Seen};

pub enum Update {
    Started(Timestamp, Box<Command>),
    Output(Stream, Vec<u8>),
    /// So many bytes of output are gone.
    Dropped(u64),
    /// The last update.
    Finished(Box<CommandResult>),
}

pub struct CommandFollower {
    follower: Follower,
    files: Arc<FileStore>,
    id: String,
    /// Whether the command had its result when this began.
    pub had_finished: bool,
}

impl CommandFollower {
    /// Follows the command `id` from the event after `after`. Its result always comes.
    pub async fn new(run: &Arc<Run>, files: Arc<FileStore>, id: &str, after: Seq) -> Result<Self> {
        let call = earlier(run, &*run.lock().await?, id, CallKind::Command)?;
        let call = call.ok_or_else(|| Error::NotFound(format!("{} has no command {id:?}", run.name)))?;
        if call.last.is_none() && run.host().is_none() {
            // The driver logs the results of commands that no longer run.
            run.kick();
            wake_for(run, id).await?;
        }
        let after = after.0.max(call.first.0 - 1).min(call.last.map_or(u64::MAX, |last| last.0 - 1));
        let follower = Follower::new(&run.runs, run.id, Seq(after)).await?;
        Ok(Self { follower, files, id: id.into(), had_finished: call.last.is_some() })
    }

    pub async fn next(&mut self) -> Result<(Seq, Update)> {
        let is_own = |call: &Option<String>| call.as_ref() == Some(&self.id);
        loop {
            let Seen::Entry(mut entry) = self.follower.next().await? else { continue };
            let is_own_chunk = matches!(&entry.event, Event::OutputStored(chunk) if is_own(&chunk.call));
            if is_own_chunk {
                output::fetch(&self.files, self.follower.record(), &mut entry).await?;
            }
            let update = match entry.event {
                Event::Sandbox(CommandStarted(command)) if command.id == self.id => {
                    Update::Started(entry.time, command)
                }
                Event::Output { stream, call, data } if is_own(&call) => Update::Output(stream, data.bytes().into()),
                Event::OutputDropped { bytes } if is_own_chunk => Update::Dropped(bytes),
                Event::Sandbox(CommandFinished(result)) if result.id == self.id => Update::Finished(result),
                _ => continue,
            };
            return Ok((entry.seq, update));
        }
    }

    /// The seq of the Sandbox's latest `processes_lost` event, or zero.
    pub fn processes_lost_at(&self) -> Seq {
        self.follower.record().summary.status.processes_lost_at
    }
}
