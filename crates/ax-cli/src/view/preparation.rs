//! Shows, on standard error, the stage of a Workspace's preparation that a run waits for.

use anyhow::Result;
use ax_core::egress::Verdict;
use ax_core::event::ConversationEvent::ModelReplied;
use ax_core::event::JobEvent::Ended;
use ax_core::event::{Entry, Event, Stage};
use ax_proto::v1::Ref;
use ax_proto::v1::follow_request::Until;
use indicatif::ProgressBar;

use super::transcript;
use crate::client::{Client, Follower};
use crate::output::note;
use crate::status::is_missing;
use crate::text;

const MAX_LINE_BYTES: usize = 64 << 10;

pub(crate) struct PreparationView<'a> {
    client: &'a Client,
    shown: Option<FollowedStage<'a>>,
}

struct FollowedStage<'a> {
    run: Ref,
    follower: Follower<'a>,
    seq: u64,
    /// The start of a line whose end has not arrived.
    partial_line: Vec<u8>,
    /// On a terminal, this shows the latest text that a progress meter wrote over that line.
    meter: ProgressBar,
    /// The stage's output is hidden, because it is a listing for ax to parse.
    is_quiet: bool,
}

impl<'a> PreparationView<'a> {
    pub(crate) fn new(client: &'a Client) -> Self {
        Self { client, shown: None }
    }

    /// Handles an event of the waiting run, and returns whether that event began a stage.
    pub(crate) async fn event(&mut self, event: &Event) -> Result<bool> {
        let again = matches!((event, &self.shown), (Event::Preparing { run, .. }, Some(shown)) if shown.run.uid == run.to_string());
        if again || !matches!(event, Event::Preparing { .. } | Event::Prepared(_) | Event::Job(Ended(_))) {
            return Ok(again);
        }
        if let Some(mut shown) = self.shown.take() {
            shown.follower = Follower::new(self.client, shown.run.clone(), shown.seq, Until::Now);
            shown.follow(self.client).await?;
        }
        let Event::Preparing { stage, reference, run, message } = event else { return Ok(false) };
        let (kind, name) = reference.split_once('/').unwrap_or_default();
        let run = Ref { atespace: self.client.atespace(), kind: kind.into(), name: name.into(), uid: run.to_string() };
        let (is_quiet, meter) = (*stage == Stage::Resolve, ProgressBar::new_spinner());
        if is_quiet {
            meter.set_message(text::line(message));
            meter.enable_steady_tick(std::time::Duration::from_millis(100));
        } else {
            note!("[ax: {}]", text::line(message));
        }
        let follower = Follower::new(self.client, run.clone(), 0, Until::Ended);
        self.shown = Some(FollowedStage { run, follower, seq: 0, partial_line: Vec::new(), meter, is_quiet });
        Ok(true)
    }

    /// Shows the stage's events, and returns only on an error. The future may be dropped and created again.
    pub(crate) async fn follow(&mut self) -> anyhow::Error {
        if let Some(shown) = &mut self.shown
            && let Err(error) = shown.follow(self.client).await
        {
            return error;
        }
        self.shown = None;
        std::future::pending().await
    }
}

impl FollowedStage<'_> {
    async fn follow(&mut self, client: &Client) -> Result<()> {
        loop {
            match self.follower.next_event().await {
                Ok(Some((entry, _))) => self.show(client, entry),
                Err(error) if !is_missing(&error) => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        self.print(b"\n");
        Ok(())
    }

    fn show(&mut self, client: &Client, entry: Entry) {
        self.seq = entry.seq.0;
        match entry.event {
            Event::Output { data, call: None, .. } if !self.is_quiet => self.print(data.bytes()),
            Event::Conversation(ModelReplied { messages, .. }) => {
                transcript::public(&messages).for_each(|message| self.say(&transcript::describe(message)));
            }
            Event::Egress { decision, repeats: 0 } if decision.verdict != Verdict::Allowed => {
                self.say(&format!("[ax: {decision}]"));
            }
            Event::ApprovalRequested(asked) => {
                let approve =
                    client.hint(&["approve", &format!("{}/{}", self.run.kind, self.run.name), "--id", &asked.id]);
                self.say(&format!("[ax: approval needed: {}; answer with `{approve}`]", asked.question));
            }
            Event::Waiting { message, .. } => self.say(&format!("[ax: {message}]")),
            Event::Interrupted => self.say("[ax: the server stopped meanwhile]"),
            _ => {}
        }
    }

    fn print(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial_line.extend(piece);
            let line = String::from_utf8_lossy(&self.partial_line).into_owned();
            let last = line.rsplit('\r').map(str::trim_end).find(|part| !part.is_empty()).unwrap_or_default();
            if piece.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                self.partial_line.clear();
                self.meter.set_message("");
                self.say(last);
            } else {
                self.meter.set_message(text::excerpt(last, 100));
            }
        }
    }

    fn say(&self, words: &str) {
        if !words.is_empty() {
            self.meter.suspend(|| note!("  {}", text::prose(words)));
        }
    }
}

impl Drop for FollowedStage<'_> {
    fn drop(&mut self) {
        self.meter.finish_and_clear();
    }
}
