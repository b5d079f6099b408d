//! A durable step that is a command in the conversation's sandbox.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::Step;
use ax_core::id::Seq;
use ax_proto::v1::StepRequest;
use ax_proto::v1::step_reply::Reply;
use ax_proto::v1::step_request::{Begin, Command, Record, Request as Part};
use ax_sandbox::{Output, Process, Stdio};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use super::Stream;
use crate::driver::end_turn;
use crate::error::{Error, Result};
use crate::run::{Run, now};
use crate::sandbox::RunSandbox;
use crate::timers::sleep_until;

/// How much is kept of each of the two streams. However JSON escapes it, a result stays within one message.
const KEPT_BYTES: usize = 1 << 20;
/// Of a command that did not end by itself.
const QUOTED_BYTES: usize = 4096;

impl Stream {
    pub(super) async fn command(&mut self, command: Command) -> Result<Reply> {
        if command.argv.is_empty() {
            return Err(Error::Invalid("a command has at least one word".into()));
        }
        let step = |part| StepRequest { request: Some(part), block: false };
        let begin = |idempotent| step(Part::Begin(Begin { name: command.name.clone(), idempotent }));
        let replayed = self.answer(begin(true), None).await?;
        if !matches!(replayed, Reply::Run(_)) {
            return Ok(replayed);
        }

        let run = self.run.clone();
        let _workspace = run.workspace.lock().await;
        // The driver is what stops the sandbox again.
        let sandbox = match run.ensure_sandbox().await.inspect(|_| run.kick())? {
            Ok(sandbox) => sandbox,
            Err(outcome) => {
                end_turn(&run, self.turn, outcome.clone()).await?;
                return Err(Error::Conflict(format!("{}: {}", run.name, outcome.message)));
            }
        };
        // With no network and no other process, rolling the files back undoes all that the command can do.
        let repeatable =
            command.idempotent || (sandbox.network.is_none() && sandbox.sandbox.process_count().await? == 0);
        let begun = self.answer(begin(repeatable), None).await?;
        if !matches!(begun, Reply::Run(_)) {
            return Ok(begun);
        }

        let mut rollback = Rollback(Some(&run));
        // In a task of its own: it takes the log's lock, and must not be left holding a place in its queue.
        let over = AbortOnDropHandle::new(tokio::spawn(turn_over(run.clone(), self.turn)));
        let outcome = tokio::select! {
            outcome = execute(&sandbox, &command) => outcome,
            _ = over => return Err(Error::Conflict(format!("{}: the turn was stopped", run.name))),
        };
        let files = sandbox.snapshot(&run).await;
        let result = match (outcome, &files) {
            (_, Err(error)) => json!({"error": format!("its changes could not be saved, and were undone: {error}")}),
            (Err(error), _) => json!({ "error": error }),
            (Ok(value), _) => json!({ "value": value }),
        };
        let (saved, result) = (files.is_ok(), serde_json::to_vec(&result)?);
        let record = Record { name: command.name.clone(), result: result.clone() };
        self.answer(step(Part::Record(record)), files.ok()).await?;
        rollback.0.take_if(|_| saved);
        Ok(Reply::Result(result))
    }
}

/// Discards the sandbox of a command whose result was not recorded, as a crash would.
struct Rollback<'a>(Option<&'a Run>);

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if let Some(run) = self.0
            && let Some(sandbox) = run.sandbox.lock().take()
        {
            run.server.drivers.spawn(async move { sandbox.discard().await });
        }
    }
}

/// Returns once the turn is to end. The driver cannot end it while a command holds the workspace.
async fn turn_over(run: Arc<Run>, turn: Seq) -> Result<()> {
    let mut changes = run.changes();
    loop {
        let log = run.lock_turn(turn).await?.filter(|log| !log.is_terminating());
        let until = match log.map(|log| log.conversation.next(now(), true)) {
            None | Some(Step::End(_)) => return Ok(()),
            Some(Step::Idle { until }) => until,
            Some(_) => None,
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(until) => {}
        }
    }
}

async fn execute(sandbox: &RunSandbox, command: &Command) -> Result<Value, String> {
    let stdio = Stdio::Pipes { stdin: !command.stdin.is_empty(), merge_stderr: false };
    let spawned = sandbox.sandbox.spawn(sandbox.command(command.argv.clone(), stdio)).await;
    let Process { stdin, stdout, stderr, handle } = spawned.map_err(|error| format!("it did not start: {error}"))?;
    let (mut stdout, mut stderr) = (Capture::new(Some(stdout)), Capture::new(stderr));
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A command need not read its input.
            let _ = stdin.write_all(&command.stdin).await;
        }
    };
    let pipes = async {
        tokio::join!(feed, stdout.read(), stderr.read());
        std::future::pending().await
    };
    let limit = Duration::from_millis(command.timeout_milliseconds);
    let exit = tokio::select! {
        exit = handle.wait() => exit.map_err(|error| format!("it was cut off: {error}")),
        never = pipes => never,
        () = tokio::time::sleep(limit), if !limit.is_zero() => {
            handle.kill_all();
            let _ = handle.wait().await;
            Err(format!("it was killed after its timeout of {limit:?}"))
        }
    };
    let ((stdout, cut_out), (stderr, cut_err)) = (stdout.finish(), stderr.finish());
    let exit = exit.map_err(|why| match format!("{stdout}{stderr}").trim_end() {
        "" => why,
        all => format!(
            "{why}, and had written: {}",
            &all[all.ceil_char_boundary(all.len().saturating_sub(QUOTED_BYTES))..]
        ),
    });
    Ok(json!({"exitCode": exit?, "stdout": stdout, "stderr": stderr, "truncated": cut_out || cut_err}))
}

/// The end of what a stream gave.
struct Capture {
    pipe: Option<Output>,
    kept: Vec<u8>,
}

impl Capture {
    fn new(pipe: Option<Output>) -> Self {
        Self { pipe, kept: Vec::new() }
    }

    async fn read(&mut self) {
        let (Some(pipe), mut buffer) = (&mut self.pipe, vec![0; 64 << 10]) else { return };
        while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
            if self.kept.len() > 4 * KEPT_BYTES {
                self.kept.drain(..self.kept.len() - KEPT_BYTES);
            }
            self.kept.extend_from_slice(&buffer[..count]);
        }
    }

    /// The text, and whether its start is missing.
    fn finish(mut self) -> (String, bool) {
        if let Some(mut pipe) = self.pipe {
            self.kept.extend(pipe.drain());
            // A background process that still has the pipe would die of writing to a closed one.
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        let start = self.kept.len().saturating_sub(KEPT_BYTES);
        (String::from_utf8_lossy(&self.kept[start..]).into(), start > 0)
    }
}
