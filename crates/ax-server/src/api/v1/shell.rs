//! `ax ssh`: runs a client's command in a run's sandbox. The command and its output are not logged.

mod logged;

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Stream;
use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_host::{FileStore, Handle, Process, SandboxError, Stdio};
use ax_proto::v1::attach_request::Request as Input;
use ax_proto::v1::shell_reply::Reply;
use ax_proto::v1::shell_request::Request as Part;
use ax_proto::v1::{SHELL_WINDOW, ShellReply, ShellRequest};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{first, run_of, size};
use crate::error::{Result, invalid};
use crate::replies::Outbox;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::ingress::Ingress;
use ax_engine::requests::Requests;

/// An image may have no bash.
const LOGIN: [&str; 3] = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; fi; exec sh"];
/// The exit code that `timeout` gives.
const TIMED_OUT: i32 = 124;

/// Sends SIGHUP to a command whose client has disconnected.
struct HangUp(Option<Handle>);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.iter().for_each(|handle| handle.signal(Signal::HUP.as_raw()));
    }
}

pub(super) async fn serve(
    engine: Arc<Requests>,
    ingress: Arc<Ingress>,
    file_store: Arc<FileStore>,
    caller: Caller,
    mut requests: Streaming<ShellRequest>,
    outbox: Outbox<ShellReply>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(invalid("the first request of a shell is `open`"));
    };
    let record = run_of(&engine, caller, open.run.as_ref()).await?;
    if record.name.kind == Kind::Sandbox && open.at == 0 {
        return logged::serve(engine.runs.open(&record), file_store, open, requests, outbox).await;
    }
    let (name, visit) = (&record.name, ingress.visit(&record, Seq(open.at)).await?);
    ax_engine::actor::note("opened a shell in", name);
    let stdio = match open.terminal.map(size) {
        Some((rows, cols)) => Stdio::Terminal { rows, cols },
        None => Stdio::Pipes { stdin: open.stdin, merge_stderr: false },
    };
    let argv = if open.command.is_empty() { LOGIN.map(String::from).into() } else { open.command };
    let mut command = visit.command(argv, stdio);
    command.env.extend(open.env);
    command.user = open.user;
    let send = |reply| outbox.send(ShellReply { reply: Some(reply) });
    let host = visit.host();
    let started = match host.spawn(command.clone()).await {
        // An image's working folder is no mount, so it may have been removed.
        Err(SandboxError::BadPath { path, .. }) => {
            let _ = host.files().make_folders(&path).await;
            host.spawn(command).await
        }
        started => started,
    };
    let Process { mut stdin, mut output, handle } = match started {
        Ok(process) => process,
        Err(error) => {
            let code = error.exit_code().ok_or_else(|| Error::Conflict(format!("{name}: {error}")))?;
            let end = if open.terminal.is_some() { "\r\n" } else { "\n" };
            send(Reply::Stderr(format!("{error}{end}").into())).await?;
            return send(Reply::ExitCode(code)).await;
        }
    };
    let mut hang_up = HangUp(Some(handle.clone()));

    let (queue, mut queued) = mpsc::channel(SHELL_WINDOW);
    let writing = async {
        while let Some(bytes) = queued.recv().await {
            // The command is free to close its input.
            if let Some(input) = &mut stdin
                && input.write_all(Vec::as_slice(&bytes)).await.is_ok()
            {
                send(Reply::StdinTaken(true)).await?;
            }
        }
        drop(stdin);
        std::future::pending::<Result<()>>().await
    };
    let relaying = async {
        while let Some((stream, bytes)) = output.next().await? {
            send(if stream == Stream::Stderr { Reply::Stderr(bytes) } else { Reply::Stdout(bytes) }).await?;
        }
        Result::<()>::Ok(())
    };
    let waiting = async {
        let timeout = tokio::time::sleep(super::limit(open.timeout_milliseconds).unwrap_or(Duration::MAX));
        let (exit, timed_out) = handle.wait_or_kill(timeout).await;
        let code = exit.map_err(|_| Error::Conflict(format!("{name} has stopped")))?;
        Ok(timed_out.map_or(code, |()| TIMED_OUT))
    };
    let code = tokio::select! {
        ended = futures::future::try_join(relaying, waiting) => ended?.1,
        Err(error) = writing => return Err(error),
        Err(error) = listen(requests, &handle, queue) => return Err(error),
    };
    hang_up.0 = None;
    visit.save_files().await?;
    send(Reply::ExitCode(code)).await
}

async fn listen(mut requests: Streaming<ShellRequest>, handle: &Handle, queue: mpsc::Sender<Vec<u8>>) -> Result<()> {
    let mut queue = Some(queue);
    while let Some(ShellRequest { request }) = requests.message().await? {
        match request {
            Some(Part::Signal(signal)) => handle.signal(signal),
            Some(Part::Input(input)) => match (input.request, &queue) {
                (Some(Input::Stdin(bytes)), Some(queue)) => drop(queue.send(bytes).await),
                (Some(Input::CloseStdin(_)), _) => queue = None,
                (Some(Input::Resize(terminal)), _) => {
                    let (rows, cols) = size(terminal);
                    handle.resize(rows, cols);
                }
                _ => {}
            },
            Some(Part::Open(_)) | None => {}
        }
    }
    Ok(())
}
