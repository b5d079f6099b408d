//! The one path of an approved tool call: confine, log the intent, run, take a snapshot, log the result.

use std::sync::Arc;

use ax_core::conversation::{Script, Tool};
use ax_core::event::{CallOutcome, Event, Outcome, Stream};
use ax_core::id::Seq;
use ax_core::message::Media;
use ax_core::output::Excerpt;
use tokio_util::sync::CancellationToken;

use super::{bash, file_tools, server_tool, skill_tools};
use crate::error::Result;
use crate::mcp::{self, Link};
use crate::output::Recorder;
use crate::run::Run;
use crate::sandbox::{RunSandbox, changed};

/// How a tool ended. What it had to say is in the [`Capture`].
#[derive(Default)]
pub(super) struct Ending {
    pub(super) exit_code: Option<i32>,
    /// Why the call failed, other than by its exit code.
    pub(super) trouble: Option<String>,
    /// It failed in such a way that it may have had its effect.
    pub(super) unknown: bool,
    pub(super) images: Vec<Media>,
}

impl Ending {
    pub(super) fn failed(why: String) -> Self {
        Self { trouble: Some(why), ..Self::default() }
    }
}

async fn execute(
    sandbox: &RunSandbox,
    tool: Tool,
    link: Result<Arc<Link>, String>,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<Ending> {
    match tool {
        Tool::Bash(bash) => bash::execute(sandbox, &bash, capture, stop).await,
        Tool::Read(read) => capture.answer(file_tools::read(sandbox, read).await).await,
        Tool::Write(write) => capture.answer(file_tools::write(sandbox, write).await).await,
        Tool::Edit(edit) => capture.answer(file_tools::edit(sandbox, edit).await).await,
        Tool::Skill(skill) => capture.answer(skill_tools::activate(sandbox, skill).await).await,
        Tool::Script(script) => bash::run(sandbox, skill_tools::command(script), Script::TIMEOUT, capture, stop).await,
        Tool::Server(call) => match link {
            Ok(link) => server_tool::execute(sandbox, &link, &call, capture, stop).await,
            Err(why) => Ok(Ending::failed(format!("Not run: MCP server {:?} is down: {why}", call.tool.server))),
        },
    }
}

pub(super) async fn run(
    run: &Arc<Run>,
    turn: Seq,
    call: String,
    name: String,
    tool: Tool,
    stop: &CancellationToken,
) -> Result<Option<Outcome>> {
    // Before the intent, so that a crash during a server's slow start leaves no outcome in doubt.
    let link = match &tool {
        Tool::Server(call) => {
            stop.run_until_cancelled(mcp::ready(run, turn, &call.tool.server)).await.transpose()?.flatten()
        }
        _ => Some(Err(String::new())),
    };
    let Some(link) = link else { return Ok(None) };
    let _workspace = run.workspace.lock().await;
    let sandbox = match stop.run_until_cancelled(run.ensure_sandbox()).await.transpose()? {
        Some(Ok(sandbox)) => sandbox,
        Some(Err(outcome)) => return Ok(Some(outcome)),
        None => return Ok(None),
    };
    let repeatable = tool.is_repeatable(sandbox.sandbox.process_count().await? == 0);
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    log.append(vec![Event::ToolStarted { call: call.clone(), repeatable }]).await?;
    if let Some(network) = &sandbox.network {
        network.log_repeats().await?;
    }

    let recorder = Recorder::new(run, Some(call.clone()), 0, stop.clone());
    let mut capture = Capture { run, excerpt: Excerpt::default(), held: Vec::new(), recorder };
    let Ending { exit_code, mut trouble, unknown, images } = execute(&sandbox, tool, link, &mut capture, stop).await?;
    capture.recorder.finish().await?;
    let files = match sandbox.snapshot(run).await {
        Ok(files) => Some(files),
        Err(error) => {
            run.discard_sandbox().await;
            trouble = Some(format!("Its changes could not be saved, and were undone: {error}"));
            None
        }
    };
    let trouble = trouble.or(exit_code.filter(|code| *code != 0).map(|code| format!("Exit code {code}.")));
    let text = capture.excerpt.text();
    let (outcome, output) = match trouble {
        Some(trouble) if unknown => (CallOutcome::Unknown, trouble),
        Some(trouble) => (CallOutcome::Failed, format!("{trouble}\n{text}").trim_end().into()),
        None if text.is_empty() => (CallOutcome::Succeeded, "The command succeeded, and printed nothing.".into()),
        None => (CallOutcome::Succeeded, text),
    };
    let log = run.lock().await?;
    let files = files.and_then(|files| changed(&log, files));
    let mut events = Vec::from_iter((!images.is_empty()).then(|| Event::ToolImages { call: call.clone(), images }));
    events.push(Event::ToolFinished { call, name, outcome, output, exit_code, files });
    log.append(events).await?;
    Ok(None)
}

/// Output that the model sees whole is logged once, as the result. Longer output is also logged as it comes.
pub(super) struct Capture<'a> {
    pub(super) run: &'a Arc<Run>,
    excerpt: Excerpt,
    held: Vec<u8>,
    recorder: Recorder,
}

impl Capture<'_> {
    pub(super) async fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.excerpt.push(bytes);
        self.held.extend_from_slice(bytes);
        if !self.excerpt.is_whole() && !self.held.is_empty() {
            self.recorder.record(Stream::Stdout, &std::mem::take(&mut self.held)).await?;
        }
        Ok(())
    }

    /// For a tool whose result, or reason for failing, comes all at once.
    pub(super) async fn answer(&mut self, result: Result<String, String>) -> Result<Ending> {
        match result {
            Ok(text) => self.push(text.as_bytes()).await.map(|()| Ending::default()),
            Err(why) => Ok(Ending::failed(why)),
        }
    }
}
