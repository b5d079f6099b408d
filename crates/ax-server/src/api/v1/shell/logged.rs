//! `ax ssh` into a Sandbox, where the command and its output are logged like any other.

use std::sync::Arc;

use ax_core::event::{Command, CommandEnd, Stream};
use ax_core::id::Seq;
use ax_engine::error::Error;
use ax_engine::run::Run;
use ax_engine::sandboxes::{self, CommandFollower, Control, Exec, Update};
use ax_host::FileStore;
use ax_proto::v1::attach_request::Request as Input;
use ax_proto::v1::shell_reply::Reply;
use ax_proto::v1::shell_request::{Open, Request as Part};
use ax_proto::v1::{SHELL_WINDOW, ShellReply, ShellRequest};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::LOGIN;
use crate::api::v1::{limit, new_call_id, size};
use crate::error::Result;
use crate::replies::Outbox;

/// Hangs up on the command if it is still running when its client goes away.
struct Attached {
    run: Arc<Run>,
    id: String,
    has_ended: bool,
}

impl Attached {
    async fn control(&self, action: Control) -> Result<(), Error> {
        sandboxes::control(&self.run, &self.id, new_call_id(), action).await
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        if self.has_ended {
            return;
        }
        let (run, id) = (self.run.clone(), self.id.clone());
        tokio::spawn(async move {
            sandboxes::control(&run, &id, new_call_id(), Control::Signal(Signal::HUP.as_raw())).await
        });
    }
}

pub(super) async fn serve(
    run: Arc<Run>,
    files: Arc<FileStore>,
    open: Open,
    mut requests: Streaming<ShellRequest>,
    outbox: Outbox<ShellReply>,
) -> Result<()> {
    let (id, argv) =
        (new_call_id(), if open.command.is_empty() { LOGIN.map(String::from).into() } else { open.command });
    let command = Command {
        id: id.clone(),
        argv,
        user: open.user,
        timeout: limit(open.timeout_milliseconds).map(Into::into),
        ..Command::default()
    };
    let (env, terminal) = (open.env.into_iter().collect(), open.terminal.map(size));
    sandboxes::exec(&run, Exec { command, env, input: Vec::new(), keeps_input_open: open.stdin, terminal }).await?;
    let mut attached = Attached { run, id, has_ended: false };
    let mut follower = CommandFollower::new(&attached.run, files, &attached.id, Seq(0)).await?;
    let send = |reply| outbox.send(ShellReply { reply: Some(reply) });
    let note =
        |text: String| send(Reply::Stderr(format!("{text}{}", if terminal.is_some() { "\r\n" } else { "\n" }).into()));
    let (queue, mut queued) = mpsc::channel(SHELL_WINDOW + 1);
    let relaying = async {
        loop {
            match follower.next().await?.1 {
                Update::Started(..) => {}
                Update::Output(Stream::Stdout, bytes) => send(Reply::Stdout(bytes)).await?,
                Update::Output(Stream::Stderr, bytes) => send(Reply::Stderr(bytes)).await?,
                Update::Dropped(bytes) => note(format!("{bytes} bytes of output were past the disk limit")).await?,
                Update::Finished(result) => return Result::<_>::Ok(result),
            }
        }
    };
    let writing = async {
        while let Some((data, close)) = queued.recv().await {
            // The command is free to close its input.
            if attached.control(Control::Input { data, close }).await.is_ok() && !close {
                send(Reply::StdinTaken(true)).await?;
            }
        }
        Result::<()>::Ok(())
    };
    let listening = async {
        while let Some(ShellRequest { request }) = requests.message().await? {
            match request {
                Some(Part::Signal(signal)) => attached.control(Control::Signal(signal)).await?,
                Some(Part::Input(input)) => match input.request {
                    Some(Input::Stdin(bytes)) => drop(queue.send((bytes, false)).await),
                    Some(Input::CloseStdin(_)) if terminal.is_none() => drop(queue.send((Vec::new(), true)).await),
                    Some(Input::Resize(terminal)) => {
                        let (rows, cols) = size(terminal);
                        attached.control(Control::Resize { rows, cols }).await?;
                    }
                    _ => {}
                },
                Some(Part::Open(_)) | None => {}
            }
        }
        let _ = queue.send((Vec::new(), terminal.is_none())).await;
        Result::<()>::Ok(())
    };
    let result = tokio::select! {
        result = relaying => result?,
        Err(error) = writing => return Err(error),
        Err(error) = listening => return Err(error),
    };
    attached.has_ended = true;
    let name = &attached.run.name;
    if result.end == CommandEnd::Interrupted {
        return Err(Error::Conflict(format!("{name}: the command was cut off: {}", result.message)).into());
    } else if !result.unsaved.is_empty() {
        return Err(Error::Conflict(format!("{name}: {}", result.unsaved)).into());
    } else if !result.message.is_empty() {
        note(result.message).await?;
    }
    send(Reply::ExitCode(result.exit_code)).await
}
