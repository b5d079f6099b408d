//! `ax ssh`: a command beside a run's own, which belongs to its client and leaves nothing in the log.

use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_proto::v1::attach_request::Request as Input;
use ax_proto::v1::shell_reply::Reply;
use ax_proto::v1::shell_request::Request as Part;
use ax_proto::v1::{SHELL_WINDOW, ShellReply, ShellRequest};
use ax_sandbox::{Handle, Process, Stdio};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{first, run_of, size};
use crate::api::Outbox;
use crate::api::guest::Visit;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::requests;
use crate::sandbox::{root, until_exit};
use crate::server::Server;

/// An image may have no bash.
const LOGIN: [&str; 3] = ["sh", "-c", "if command -v bash >/dev/null; then exec bash; fi; exec sh"];

/// Hangs up on a command whose client has gone away.
struct Line(Option<Handle>);

impl Drop for Line {
    fn drop(&mut self) {
        self.0.iter().for_each(|handle| handle.signal(Signal::HUP.as_raw()));
    }
}

pub(super) async fn serve(
    server: &'static Server,
    caller: Caller,
    mut requests: Streaming<ShellRequest>,
    outbox: Outbox<ShellReply>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(Error::Invalid("the first request of a shell is `open`".into()));
    };
    let record = run_of(server, caller, open.run.as_ref()).await?;
    let run = requests::open(server, &record);
    let is_conversation = open.at == 0 && run.name.kind == Kind::Conversation;
    let visit = match open.at {
        0 if is_conversation => Visit::conversation(&run).await?,
        0 => Visit::begin(&run).await?,
        at => Visit::past(&run, &record, Seq(at)).await?,
    };
    crate::auth::actor::note("opened a shell in", &run.name);
    let stdio = match open.terminal.map(size) {
        Some((rows, cols)) => Stdio::Terminal { rows, cols },
        None => Stdio::Pipes { stdin: open.stdin, merge_stderr: false },
    };
    let argv = if open.command.is_empty() { LOGIN.map(String::from).into() } else { open.command };
    let mut command = visit.command(argv, stdio);
    command.env.extend(open.env);
    let send = |reply| outbox.send(ShellReply { reply: Some(reply) });
    let sandbox = &visit.sandbox.sandbox;
    let started = match sandbox.spawn(command.clone()).await {
        // An image's working folder is no mount, so it may have been removed.
        Err(ax_sandbox::Error::BadPath { path, .. }) => {
            let _ = sandbox.in_root(move |top| root::make_folders(top, &path)).await?;
            sandbox.spawn(command).await
        }
        started => started,
    };
    let Process { mut stdin, stdout, stderr, handle } = match started {
        Ok(process) => process,
        Err(error) => {
            let code = error.exit_code().ok_or_else(|| Error::Conflict(format!("{}: {error}", run.name)))?;
            let end = if open.terminal.is_some() { "\r\n" } else { "\n" };
            send(Reply::Stderr(format!("{error}{end}").into())).await?;
            return send(Reply::ExitCode(code)).await;
        }
    };
    let mut line = Line(Some(handle.clone()));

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
    let output = futures::future::try_join3(
        until_exit(&handle, Some(stdout), |bytes| send(Reply::Stdout(bytes))),
        until_exit(&handle, stderr, |bytes| send(Reply::Stderr(bytes))),
        async { handle.wait().await.map_err(|_| Error::Conflict(format!("{} has stopped", run.name))) },
    );
    let code = tokio::select! {
        ended = output => ended?.2,
        Err(error) = writing => return Err(error),
        Err(error) = listen(requests, &handle, queue) => return Err(error),
    };
    line.0 = None;
    // A tool call that is under way saves the files when it ends.
    if is_conversation && let Ok(_workspace) = run.workspace.try_lock() {
        run.save_files(&visit.sandbox).await?;
    }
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
