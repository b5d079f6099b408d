//! Joins this process's standard streams to a Task's, until the Task is settled.

use std::time::Duration;

use anyhow::Result;
use ax_core::egress::{Verdict, tells_of_no_network};
use ax_core::event::{Event, Stream};
use ax_proto::v1::attach_request::Request;
use ax_proto::v1::{AttachRequest, FollowRequest, Ref};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::input::{Input, Source};
use crate::client::{Client, Document, Link, Stub, Update};
use crate::output::{self, note};
use crate::terminal::Raw;
use crate::text;
use crate::view::step::StepView;
use crate::view::{approval, cause};

/// How long a Task may be pending before the user is told why.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Parting {
    Settled(Box<Document>),
    /// This process was told to end. The Task goes on.
    Signalled(i32),
}

pub(super) async fn attach(client: &Client, task: &Ref, source: Source) -> Result<Parting> {
    let mut input = Input::open(source)?;
    let mut screen = Screen::new(client, task, source);
    let follow = async {
        let mut link = Link::new(client);
        loop {
            let (requests, receiver) = mpsc::channel(2);
            let open = FollowRequest { run: Some(task.clone()), after: screen.seq, ..Default::default() };
            requests.try_send(AttachRequest { request: Some(Request::Open(open)) })?;
            let stub = link.stub().await?;
            let shown = tokio::select! {
                shown = screen.show(stub, receiver) => shown?,
                never = input.feed(&requests) => never,
            };
            match shown {
                Ok(task) => {
                    // Without rules a sandbox has no gateway that could have said so.
                    if screen.wanted_network && !task.run()?.spec.profile.has_network() {
                        screen.aside("the sandbox has no network; add --allow HOST for each host that it needs");
                    }
                    return Ok(Parting::Settled(task.into()));
                }
                Err(status) => {
                    screen.raw = None;
                    link.recover(status).await?;
                }
            }
        }
    };
    if source != Source::Terminal {
        return follow.await;
    }
    // These would otherwise end the process with the terminal still raw.
    let kinds = [SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
    let (mut terminate, mut hangup, mut quit) = (signal(kinds[0])?, signal(kinds[1])?, signal(kinds[2])?);
    let kind = tokio::select! {
        parting = follow => return parting,
        _ = terminate.recv() => kinds[0],
        _ = hangup.recv() => kinds[1],
        _ = quit.recv() => kinds[2],
    };
    Ok(Parting::Signalled(kind.as_raw_value()))
}

struct Screen<'a> {
    client: &'a Client,
    task: &'a Ref,
    source: Source,
    seq: u64,
    running: bool,
    /// Only while the command runs: before that, Ctrl-C has to cancel.
    raw: Option<Raw>,
    explain_at: Option<Instant>,
    step: StepView<'a>,
    /// The command has printed what programs print when a name does not resolve.
    wanted_network: bool,
}

impl<'a> Screen<'a> {
    fn new(client: &'a Client, task: &'a Ref, source: Source) -> Self {
        let (explain_at, step) = (Some(Instant::now() + PATIENCE), StepView::new(client));
        Self { client, task, source, seq: 0, running: false, raw: None, explain_at, step, wanted_network: false }
    }

    /// Shows what comes over one connection. The inner error is what ended that connection.
    async fn show(
        &mut self,
        mut stub: Stub,
        requests: mpsc::Receiver<AttachRequest>,
    ) -> Result<Result<Document, Status>> {
        let mut updates = match stub.attach(ReceiverStream::new(requests)).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Ok(Err(status)),
        };
        self.set_running(self.running)?;
        loop {
            let explain_at = self.explain_at;
            let message = tokio::select! {
                biased;
                message = updates.message() => message,
                error = self.step.follow() => return Err(error),
                Some(()) = async { sleep_until(explain_at?).await; Some(()) } => {
                    self.explain().await?;
                    continue;
                }
            };
            match Update::read(message)? {
                Ok(Update::Event { entry, .. }) => {
                    self.seq = entry.seq.0;
                    self.event(entry.event).await?;
                }
                Ok(Update::Delta(delta)) => note!("{}", text::line(String::from_utf8_lossy(&delta.data).trim_end())),
                Ok(Update::Gap) => {}
                Ok(Update::End(task)) => return Ok(Ok(task)),
                Err(status) => return Ok(Err(status)),
            }
        }
    }

    async fn event(&mut self, event: Event) -> Result<()> {
        if self.step.event(&event).await? {
            self.explain_at = None;
        }
        match event {
            Event::Resumed if !self.running => self.explain_at = Some(Instant::now() + PATIENCE),
            Event::Output { stream, data, .. } => {
                let is_for_people = stream == Stream::Stderr || self.source == Source::Terminal;
                self.wanted_network |= is_for_people && tells_of_no_network(&String::from_utf8_lossy(data.bytes()));
                write(stream, data.bytes().to_vec()).await?;
            }
            Event::OutputDropped { bytes } => self.aside(&crate::view::gap(bytes)),
            Event::Egress { decision, repeats: 0 } if decision.verdict != Verdict::Allowed => {
                self.aside(&decision.to_string())
            }
            Event::ReplayDiverged { difference, .. } => self.aside(&format!("the replay ends here: {difference}")),
            Event::ApprovalRequested(asked) => {
                let hint = |verb| self.client.hint(&[verb, &format!("task/{}", self.task.name), "--id", &asked.id]);
                self.aside(&format!("approval needed: {}", asked.question));
                self.aside(&format!("answer with `{}` or `{}`", hint("approve"), hint("deny")));
            }
            Event::RequestHeld(held) => {
                let request = approval::request(self.client, self.task, &held, approval::BODY_IN_A_QUESTION);
                let end = if self.raw.is_some() { "\r" } else { "" };
                text::exact(&request).lines().for_each(|line| note!("{line}{end}"));
            }
            Event::RequestWaiting { waiting: false } => self.aside(approval::CLIENT_GONE),
            Event::Started => {
                self.explain_at = None;
                self.set_running(true)?;
            }
            Event::Interrupted => {
                self.set_running(false)?;
                note!("[the server stopped while task/{} was at work]", self.task.name);
                self.explain_at = Some(Instant::now() + PATIENCE);
            }
            Event::Waiting { .. } => {
                self.set_running(false)?;
                self.explain_at.get_or_insert(Instant::now() + PATIENCE);
            }
            _ => {}
        }
        Ok(())
    }

    /// A line of ax's own among the command's output.
    fn aside(&self, line: &str) {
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

/// On another thread, so that a slow reader holds back the command but not its input or Ctrl-C.
async fn write(stream: Stream, bytes: Vec<u8>) -> Result<()> {
    tokio::task::spawn_blocking(move || output::relay(stream, &bytes)).await?
}
