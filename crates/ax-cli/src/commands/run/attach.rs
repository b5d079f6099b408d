//! Connects this process's standard streams to a Task's, until the Task ends or is suspended.

use std::time::Duration;

use anyhow::Result;
use ax_core::egress::{Verdict, tells_of_no_network};
use ax_core::event::JobEvent::Started;
use ax_core::event::TaskEvent::ReplayDiverged;
use ax_core::event::{Event, Stream};
use ax_proto::v1::attach_request::Request;
use ax_proto::v1::{AttachRequest, FollowRequest, Ref};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;

use super::input::{Input, Source};
use crate::client::{Client, Document, Reconnector, StreamError, Stub, Update};
use crate::output::{self, note};
use crate::terminal::Raw;
use crate::text;
use crate::view::preparation::PreparationView;
use crate::view::{approval, cause};

/// How long a Task may be pending before the user is told why.
const EXPLAIN_AFTER: Duration = Duration::from_secs(1);

pub(super) enum AttachEnd {
    Settled(Box<Document>),
    /// This process got a signal to end. The Task keeps running.
    Signalled(i32),
}

pub(super) async fn attach(client: &Client, task: &Ref, source: Source) -> Result<AttachEnd> {
    let mut input = Input::open(source)?;
    let mut screen = Screen::new(client, task, source);
    let follow = async {
        let mut reconnector = Reconnector::new(client);
        loop {
            let (requests, receiver) = mpsc::channel(2);
            let open = FollowRequest { run: Some(task.clone()), after: screen.seq, ..Default::default() };
            requests.try_send(AttachRequest { request: Some(Request::Open(open)) })?;
            let stub = reconnector.stub().await?;
            let shown = tokio::select! {
                shown = screen.show(stub, receiver) => shown,
                never = input.feed(&requests) => never,
            };
            match shown {
                Ok(task) => {
                    // A sandbox without network rules has no gateway to report a refused connection.
                    if screen.wanted_network && !task.run()?.spec.profile.has_network() {
                        screen.notice("the sandbox has no network; add --allow HOST for each host that it needs");
                    }
                    return Ok(AttachEnd::Settled(task.into()));
                }
                Err(StreamError::Fatal(error)) => return Err(error),
                Err(StreamError::Call(status)) => {
                    screen.raw = None;
                    reconnector.recover(status).await?;
                }
            }
        }
    };
    if source != Source::Terminal {
        return follow.await;
    }
    // These signals are caught, because they would end the process with the terminal still raw.
    let kinds = [SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
    let (mut terminate, mut hangup, mut quit) = (signal(kinds[0])?, signal(kinds[1])?, signal(kinds[2])?);
    let kind = tokio::select! {
        end = follow => return end,
        _ = terminate.recv() => kinds[0],
        _ = hangup.recv() => kinds[1],
        _ = quit.recv() => kinds[2],
    };
    Ok(AttachEnd::Signalled(kind.as_raw_value()))
}

struct Screen<'a> {
    client: &'a Client,
    task: &'a Ref,
    source: Source,
    seq: u64,
    running: bool,
    /// The terminal is raw only while the command runs. Before that, Ctrl-C has to cancel the Task.
    raw: Option<Raw>,
    explain_at: Option<Instant>,
    preparation: PreparationView<'a>,
    /// The command has printed what programs print when a name does not resolve.
    wanted_network: bool,
}

impl<'a> Screen<'a> {
    fn new(client: &'a Client, task: &'a Ref, source: Source) -> Self {
        let (explain_at, preparation) = (Some(Instant::now() + EXPLAIN_AFTER), PreparationView::new(client));
        Self { client, task, source, seq: 0, running: false, raw: None, explain_at, preparation, wanted_network: false }
    }

    /// Shows the updates of one connection, and returns the Task once it is settled.
    async fn show(&mut self, mut stub: Stub, requests: mpsc::Receiver<AttachRequest>) -> Result<Document, StreamError> {
        let mut updates = stub.attach(ReceiverStream::new(requests)).await?.into_inner();
        self.set_running(self.running)?;
        loop {
            let explain_at = self.explain_at;
            let message = tokio::select! {
                biased;
                message = updates.message() => message,
                error = self.preparation.follow() => return Err(error.into()),
                Some(()) = async { sleep_until(explain_at?).await; Some(()) } => {
                    self.explain().await?;
                    continue;
                }
            };
            match Update::read(message)? {
                Update::Event { entry, .. } => {
                    self.seq = entry.seq.0;
                    self.event(entry.event).await?;
                }
                Update::Delta(delta) => note!("{}", text::line(String::from_utf8_lossy(&delta.data).trim_end())),
                Update::Gap => {}
                Update::End(task) => return Ok(task),
            }
        }
    }

    async fn event(&mut self, event: Event) -> Result<()> {
        if self.preparation.event(&event).await? {
            self.explain_at = None;
        }
        match event {
            Event::Resumed if !self.running => self.explain_at = Some(Instant::now() + EXPLAIN_AFTER),
            Event::Output { stream, data, .. } => {
                let is_for_people = stream == Stream::Stderr || self.source == Source::Terminal;
                self.wanted_network |= is_for_people && tells_of_no_network(&String::from_utf8_lossy(data.bytes()));
                write(stream, data.bytes().to_vec()).await?;
            }
            Event::OutputDropped { bytes } => self.notice(&crate::view::gap(bytes)),
            Event::Egress { decision, repeats: 0 } if decision.verdict != Verdict::Allowed => {
                self.notice(&decision.to_string())
            }
            Event::Task(ReplayDiverged { difference, .. }) => {
                self.notice(&format!("the replay ends here: {difference}"))
            }
            Event::ApprovalRequested(asked) => {
                let hint = |verb| self.client.hint(&[verb, &format!("task/{}", self.task.name), "--id", &asked.id]);
                self.notice(&format!("approval needed: {}", asked.question));
                self.notice(&format!("answer with `{}` or `{}`", hint("approve"), hint("deny")));
            }
            Event::RequestHeld(held) => {
                let request = approval::request(self.client, self.task, &held, approval::MAX_BODY_BYTES);
                let end = if self.raw.is_some() { "\r" } else { "" };
                text::exact(&request).lines().for_each(|line| note!("{line}{end}"));
            }
            Event::DiskFull => self.notice("the server's disk is full; the Task goes on once there is room"),
            Event::RequestWaiting { waiting: false } => self.notice(approval::CLIENT_GONE),
            Event::Job(Started) => {
                self.explain_at = None;
                self.set_running(true)?;
            }
            Event::Interrupted => {
                self.set_running(false)?;
                note!("[the server stopped while task/{} was at work]", self.task.name);
                self.explain_at = Some(Instant::now() + EXPLAIN_AFTER);
            }
            Event::Waiting { .. } => {
                self.set_running(false)?;
                self.explain_at.get_or_insert(Instant::now() + EXPLAIN_AFTER);
            }
            _ => {}
        }
        Ok(())
    }

    /// Prints a line from ax itself among the command's output.
    fn notice(&self, line: &str) {
        note!("[ax: {}]{}", text::line(line), if self.raw.is_some() { "\r" } else { "" });
    }

    fn set_running(&mut self, running: bool) -> Result<()> {
        self.running = running;
        if !running {
            self.raw = None;
        } else if self.source == Source::Terminal && self.raw.is_none() {
            self.raw = Some(Raw::enter()?);
        }
        Ok(())
    }

    async fn explain(&mut self) -> Result<()> {
        self.explain_at = None;
        let task = self.client.get(self.task).await?;
        let status = task.run()?.status;
        if status.phase == ax_core::summary::Phase::Pending {
            note!("{} is pending: {}", task.reference(), text::line(&cause(status.reason, &status.message)));
        }
        Ok(())
    }
}

/// Writes on another thread, so that a slow reader holds back the command but not its input or Ctrl-C.
async fn write(stream: Stream, bytes: Vec<u8>) -> Result<()> {
    tokio::task::spawn_blocking(move || output::relay(stream, &bytes)).await?
}
