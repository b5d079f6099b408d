//! `ax ssh`: a shell or a command in a run's sandbox, or on a copy of any run's past files.

use anyhow::{Context, Result, bail};
use ax_core::event::Stream;
use ax_core::quantity::Span;
use ax_proto::v1::shell_reply::Reply;
use ax_proto::v1::shell_request::{Open, Request};
use ax_proto::v1::{AttachRequest, SHELL_WINDOW, ShellReply, ShellRequest, attach_request};
use futures::StreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::run::input::{Input, Source};
use crate::client::{Client, milliseconds};
use crate::exit::Code;
use crate::output;
use crate::reference::One;
use crate::terminal::{self, Raw};

#[derive(clap::Args)]
#[command(
    after_help = "In a Sandbox, the command is logged with its output and the files that it leaves, but not its \
    input. In other runs nothing of a session is logged.\n\n\
    Without --at, a Task needs --debug or `debug: true`, and is woken if it sleeps. The command has the run's \
    variables, folder and limits. The SSH protocol is not used.\n\n\
    A conversation can be entered during a turn or between turns. The files that you change there are saved, \
    and the agent sees them. Its sandbox stays while a shell or a forwarded connection is open, and its \
    background processes for ten minutes after the last use. Cancelling a turn ends that sandbox.\n\n\
    Exits with the command's code, or with 125 if ax itself failed or the run stopped first."
)]
pub(super) struct Args {
    #[command(flatten)]
    task: One,
    /// Use a copy of the files as they were after this event, with no network; changes to it are thrown away
    #[arg(long, value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    at: Option<u64>,
    /// Who runs the command [default: the run's user]
    #[arg(long, value_name = "NAME|UID[:GID]", value_parser = crate::profile::user)]
    user: Option<String>,
    /// Kill the command and all that it started after this long, such as 90s, and exit with 124
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// The command and its arguments, after `--` [default: bash, or else sh]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let (task, source) = (self.task.parse()?.get_run(client).await?.pinned(), Source::detect());
        let terminal = (source == Source::Terminal).then(terminal::size);
        let term = std::env::var("TERM").ok().filter(|_| terminal.is_some());
        let open = Open {
            run: Some(task),
            command: self.command,
            env: term.map(|term| ("TERM".into(), term)).into_iter().collect(),
            stdin: source != Source::Nothing,
            terminal,
            at: self.at.unwrap_or_default(),
            user: self.user.unwrap_or_default(),
            timeout_milliseconds: self.timeout.map_or(0, |limit| milliseconds(limit.duration())),
        };
        let mut signals = futures::stream::SelectAll::new();
        for kind in [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit(), SignalKind::terminate()] {
            let (mut caught, request) = (signal(kind)?, Request::Signal(kind.as_raw_value()));
            signals.push(futures::stream::poll_fn(move |cx| caught.poll_recv(cx)).map(move |()| request.clone()));
        }
        let (requests, receiver) = mpsc::channel(2);
        requests.try_send(ShellRequest { request: Some(Request::Open(open)) })?;
        let replies = client.stub().await?.shell(ReceiverStream::new(receiver)).await?.into_inner();

        let _raw = terminal.map(|_| Raw::enter()).transpose()?;
        let (mut input, (inputs, mut unsent)) = (Input::open(source)?, mpsc::channel::<AttachRequest>(1));
        let window = Semaphore::new(SHELL_WINDOW);
        let send = async {
            loop {
                let next_input = async {
                    let room = window.acquire().await.ok()?;
                    let input = unsent.recv().await?;
                    if matches!(input.request, Some(attach_request::Request::Stdin(_))) {
                        room.forget();
                    }
                    Some(Request::Input(input))
                };
                let request = tokio::select! { signal = signals.next() => signal, input = next_input => input };
                if requests.send(ShellRequest { request }).await.is_err() {
                    // The stream of replies reports why the request stream closed.
                    return std::future::pending().await;
                }
            }
        };
        tokio::select! {
            code = show(replies, &window) => code,
            never = input.feed(&inputs) => never,
            never = send => never,
        }
    }
}

async fn show(mut replies: Streaming<ShellReply>, window: &Semaphore) -> Result<Code> {
    loop {
        let (stream, bytes) = match replies.message().await?.context("the server ended the shell")?.reply {
            Some(Reply::Stdout(bytes)) => (Stream::Stdout, bytes),
            Some(Reply::Stderr(bytes)) => (Stream::Stderr, bytes),
            Some(Reply::ExitCode(code)) => return Ok(code),
            Some(Reply::StdinTaken(_)) => {
                window.add_permits(1);
                continue;
            }
            None => bail!("the server sent a reply that this version of ax does not know"),
        };
        // The write is on another thread, so that a slow reader holds back neither input nor signals.
        tokio::task::spawn_blocking(move || output::relay(stream, &bytes)).await??;
    }
}
