//! A durable step that is a command in the conversation's sandbox.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::{Action, StepReply, StepRequest};
use ax_core::event::Stream;
use ax_core::id::Seq;
use ax_host::{Host, Process, Stdio};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_util::task::AbortOnDropHandle;

use super::StepStream;
use crate::clock::{now, sleep_until};
use crate::error::{Error, Result};
use crate::run::Run;
use crate::subagents::end_turn;

/// How much is kept of each of the two streams. However JSON escapes it, a result stays within one message.
const KEPT_BYTES: usize = 1 << 20;
/// How much output is quoted in the error for a command that did not end by itself.
const QUOTED_BYTES: usize = 4096;

pub struct StepCommand {
    pub name: String,
    pub argv: Vec<String>,
    pub stdin: Vec<u8>,
    pub timeout: Option<Duration>,
    /// The agent says that running it twice does no harm.
    pub idempotent: bool,
}

impl StepStream {
    pub async fn command(&mut self, command: StepCommand) -> Result<StepReply> {
        if command.argv.is_empty() {
            return Err(Error::Invalid("a command has at least one word".into()));
        }
        let begin = |idempotent| StepRequest::Begin { name: command.name.clone(), idempotent }.into();
        let replayed = self.answer(begin(true)).await?;
        if replayed != StepReply::Run {
            return Ok(replayed);
        }

        let run = self.run.clone();
        // This future takes the log's lock and is not always polled, so it needs its own task.
        let mut over = AbortOnDropHandle::new(tokio::spawn(until_turn_ends(run.clone(), self.turn)));
        let stopped = || Error::Conflict(format!("{}: the turn was stopped", run.name));
        let workspace = tokio::select! {
            workspace = self.steps.hosts.lock_workspace(&run, None) => workspace,
            _ = &mut over => return Err(stopped()),
        };
        if let Err(Error::Failed(outcome)) = &workspace {
            end_turn(&run, self.turn, outcome.clone()).await?;
        }
        let workspace = workspace.map_err(|error| error.about(&run.name))?;
        let host = &*workspace.host;
        // With no network and no other process, rolling the files back undoes all that the command can do.
        let repeatable = command.idempotent || (!host.has_network() && host.process_count().await? == 0);
        let begun = self.answer(begin(repeatable)).await?;
        if begun != StepReply::Run {
            return Ok(begun);
        }

        let mut rollback = Rollback(Some(&run));
        let outcome = tokio::select! {
            outcome = execute(host, &command) => outcome,
            _ = over => return Err(stopped()),
        };
        let files = run.snapshot_when_room(host).await?;
        let result = match (outcome, &files) {
            (_, Err(error)) => json!({"error": format!("its changes could not be saved, and were undone: {error}")}),
            (Err(error), _) => json!({ "error": error }),
            (Ok(value), _) => json!({ "value": value }),
        };
        let (saved, result) = (files.is_ok(), serde_json::to_vec(&result)?);
        self.answer_with(StepRequest::Record { name: command.name, result: result.clone().into() }.into(), files.ok())
            .await?;
        rollback.0.take_if(|_| saved);
        Ok(StepReply::Result(result.into()))
    }
}

/// Discards the host of a command whose result was not recorded, as a crash would.
struct Rollback<'a>(Option<&'a Run>);

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if let Some(run) = self.0
            && let Some(host) = run.take_host()
        {
            run.runs.node.drivers.spawn(async move { host.discard().await });
        }
    }
}

/// Returns once the turn is to end. The driver cannot end it while a command holds the workspace.
async fn until_turn_ends(run: Arc<Run>, turn: Seq) -> Result<()> {
    let mut changes = run.changes();
    loop {
        let log = run.lock_turn(turn).await?.filter(|log| !log.is_terminating());
        let until = match log.map(|log| log.conversation().next(now(), true)) {
            None | Some(Action::End(_)) => return Ok(()),
            Some(Action::Idle { until }) => until,
            Some(_) => None,
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(until) => {}
        }
    }
}

async fn execute(host: &Host, command: &StepCommand) -> Result<Value, String> {
    let stdio = Stdio::Pipes { stdin: !command.stdin.is_empty(), merge_stderr: false };
    let spawned = host.spawn(host.command(command.argv.clone(), stdio)).await;
    let Process { stdin, mut output, handle } = spawned.map_err(|error| format!("it did not start: {error}"))?;
    let feeding = async {
        if let Some(mut stdin) = stdin {
            // A command need not read its input.
            let _ = stdin.write_all(&command.stdin).await;
        }
        std::future::pending().await
    };
    let mut kept = [Vec::new(), Vec::new()];
    let reading = async {
        while let Ok(Some((stream, bytes))) = output.next().await {
            let kept: &mut Vec<u8> = &mut kept[usize::from(stream == Stream::Stderr)];
            if kept.len() > 4 * KEPT_BYTES {
                kept.drain(..kept.len() - KEPT_BYTES);
            }
            kept.extend(bytes);
        }
    };
    let limit = command.timeout.unwrap_or(Duration::MAX);
    let exit = match tokio::select! {
        (ended, ()) = futures::future::join(handle.wait_or_kill(tokio::time::sleep(limit)), reading) => ended,
        never = feeding => never,
    } {
        (_, Some(())) => Err(format!("it was killed after its timeout of {limit:?}")),
        (exit, None) => exit.map_err(|error| format!("it was cut off: {error}")),
    };
    let truncated = kept.iter().any(|kept| kept.len() > KEPT_BYTES);
    let [stdout, stderr] =
        kept.map(|kept| String::from_utf8_lossy(&kept[kept.len().saturating_sub(KEPT_BYTES)..]).into_owned());
    let exit = exit.map_err(|why| match format!("{stdout}{stderr}").trim_end() {
        "" => why,
        all => format!(
            "{why}, and had written: {}",
            &all[all.ceil_char_boundary(all.len().saturating_sub(QUOTED_BYTES))..]
        ),
    });
    Ok(json!({"exitCode": exit?, "stdout": stdout, "stderr": stderr, "truncated": truncated}))
}
