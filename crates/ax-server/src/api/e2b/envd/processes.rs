//! Commands and terminals. E2B knows a command by the pid of its first process.

use std::collections::BTreeMap;
use std::time::Duration;

use ax_core::event::{Command, CommandEnd, CommandResult, Stream};
use ax_core::id::Seq;
use ax_engine::error::Error;
use ax_engine::sandboxes::{self, CommandFollower, Control, Exec, RunningCommand, Update};
use axum::body::Body;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, Result, new_id};
use crate::api::e2b::access::gone;
use crate::api::e2b::connect::{self, Base64, Messages};
use crate::error::invalid;
use crate::replies::Outbox;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StartRequest {
    process: Config,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: String,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
struct Selector {
    pid: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(Base64),
    Pty(Base64),
}

impl From<Input> for Control {
    fn from((Input::Stdin(Base64(data)) | Input::Pty(Base64(data))): Input) -> Self {
        Self::Input { data, close: false }
    }
}

/// Any request about one running command.
#[derive(Deserialize)]
pub(super) struct ProcessRequest {
    process: Selector,
    input: Option<Input>,
    signal: Option<String>,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(ProcessRequest),
    Data { input: Input },
    Keepalive {},
}

fn keep_alive() -> Value {
    json!({"event": {"keepalive": {}}})
}

async fn find(call: &Call, Selector { pid }: &Selector) -> Result<RunningCommand> {
    let found = sandboxes::running_commands(&call.run).await?.into_iter().find(|one| i64::from(one.pid) == *pid);
    Ok(found.ok_or_else(|| Error::NotFound(format!("no command with the pid {pid} is running")))?)
}

async fn follow(call: &Call, command: &Command, after: Seq) -> Result<CommandFollower> {
    Ok(CommandFollower::new(&call.run, call.e2b.file_store.clone(), &command.id, after).await?)
}

/// As in E2B, the command is killed at the call's timeout, and runs on if only the client goes away.
pub(super) fn start(call: Call, timeout: Option<Duration>, request: Result<StartRequest>) -> Response {
    connect::streamed(keep_alive(), move |outbox| async move {
        let StartRequest { process: Config { cmd, args, envs, cwd }, pty, stdin } = request?;
        let folder = &call.sandbox.options.defaults.folder;
        let cwd = match if cwd.is_empty() { folder } else { &cwd } {
            whole if whole.starts_with('/') || whole == "~" || whole.starts_with("~/") => whole.clone(),
            empty if empty.is_empty() => "~".into(),
            relative => format!("~/{relative}"),
        };
        let command = Command {
            id: new_id(),
            argv: [cmd].into_iter().chain(args).collect(),
            cwd,
            user: call.user.clone(),
            timeout: timeout.map(Into::into),
            // The request does not say whether the client waits. A command without a time limit is usually a server.
            background: timeout.is_none(),
            terminal: pty.is_some(),
            ..Command::default()
        };
        let exec = Exec {
            command: command.clone(),
            env: envs,
            input: Vec::new(),
            keeps_input_open: stdin.unwrap_or(true),
            terminal: pty.map(|Terminal { size }| (size.rows, size.cols)),
        };
        let pid = sandboxes::exec(&call.run, exec).await?;
        relay(&call, follow(&call, &command, Seq(0)).await?, pid, command.terminal, &outbox).await
    })
}

/// As in E2B, the client gets the output from now on.
pub(super) fn join(call: Call, timeout: Option<Duration>, request: Result<ProcessRequest>) -> Response {
    connect::streamed(keep_alive(), move |outbox| {
        connect::within(timeout, async move {
            let RunningCommand { command, pid, .. } = find(&call, &request?.process).await?;
            let follower = follow(&call, &command, call.run.last_seq()).await?;
            relay(&call, follower, Some(pid), command.terminal, &outbox).await
        })
    })
}

/// There is no `pid` for a command that could not start.
async fn relay(
    call: &Call,
    mut follower: CommandFollower,
    pid: Option<i32>,
    is_terminal: bool,
    outbox: &Outbox<Value>,
) -> Result<()> {
    if let Some(pid) = pid {
        outbox.send(json!({"event": {"start": {"pid": pid}}})).await?;
    }
    loop {
        let (stream, bytes) = match follower.next().await?.1 {
            Update::Started(..) => continue,
            Update::Output(stream, bytes) => (stream, bytes),
            Update::Dropped(count) => (Stream::Stderr, format!("\n[ax dropped {count} bytes of output]\n").into()),
            Update::Finished(result) => return Ok(outbox.send(json!({"event": {"end": end(call, *result)?}})).await?),
        };
        let field = match stream {
            _ if is_terminal => "pty",
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        };
        outbox.send(json!({"event": {"data": {field: BASE64_STANDARD.encode(bytes)}}})).await?;
    }
}

fn end(call: &Call, CommandResult { end, exit_code, message, unsaved, .. }: CommandResult) -> Result<Value> {
    match end {
        CommandEnd::NotStarted => Err(invalid(message).into()),
        CommandEnd::TimedOut => Err(connect::timed_out("the command")),
        CommandEnd::Interrupted => Err(gone(call.sandbox.id(), &message)),
        CommandEnd::Exited if !unsaved.is_empty() => Err(Error::Conflict(unsaved).into()),
        CommandEnd::Exited => {
            let status = format!("exit status {exit_code}");
            let mut end = json!({"exitCode": exit_code, "exited": true, "status": status});
            if exit_code != 0 {
                end["error"] = if message.is_empty() { status } else { message }.into();
            }
            Ok(end)
        }
    }
}

pub(super) async fn list(call: &Call) -> Result<Value> {
    let described = sandboxes::running_commands(&call.run).await?.into_iter().map(|running| {
        let Command { argv, script, cwd, .. } = running.command;
        let argv = if argv.is_empty() { vec!["bash".into(), "-c".into(), script] } else { argv };
        json!({"pid": running.pid, "config": {"cmd": argv[0], "args": argv[1..], "envs": running.env, "cwd": cwd}})
    });
    Ok(json!({"processes": Value::from_iter(described)}))
}

pub(super) async fn control(call: &Call, method: &str, request: ProcessRequest) -> Result<Value> {
    let RunningCommand { command, .. } = find(call, &request.process).await?;
    let is_kill = request.signal.as_deref() == Some("SIGNAL_SIGKILL");
    let action = match (method, request.input, request.pty, request.signal.as_deref()) {
        ("SendInput", Some(input), ..) => input.into(),
        ("CloseStdin", ..) => Control::Input { data: Vec::new(), close: true },
        ("Update", _, Some(Terminal { size: Size { rows, cols } }), _) => Control::Resize { rows, cols },
        ("SendSignal", ..) if is_kill => Control::Signal(Signal::KILL.as_raw()),
        ("SendSignal", .., Some("SIGNAL_SIGTERM")) => Control::Signal(Signal::TERM.as_raw()),
        _ => return Err(invalid("the request has no input, size or signal that ax knows").into()),
    };
    sandboxes::control(&call.run, &command.id, new_id(), action).await?;
    if is_kill {
        let mut follower = follow(call, &command, call.run.last_seq()).await?;
        while !matches!(follower.next().await?.1, Update::Finished(_)) {}
    }
    Ok(json!({}))
}

pub(super) async fn stream_input(call: Call, body: Body) -> Response {
    let feeding = async {
        let (mut messages, mut command) = (Messages::new(body), None);
        while let Some(event) = messages.next().await? {
            match (event, &command) {
                (InputEvent::Start(request), _) => command = Some(find(&call, &request.process).await?.command.id),
                (InputEvent::Data { input }, Some(id)) => {
                    sandboxes::control(&call.run, id, new_id(), input.into()).await?
                }
                (InputEvent::Data { .. }, None) => return Err(invalid("the first message names the command").into()),
                (InputEvent::Keepalive {}, _) => {}
            }
        }
        Ok(())
    };
    let fed: Result<()> = feeding.await;
    connect::streamed(Value::Null, |outbox| async move {
        fed?;
        Ok(outbox.send(json!({})).await?)
    })
}
