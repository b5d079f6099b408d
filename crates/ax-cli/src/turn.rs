//! Follows a conversation's turn to where it stops, for the commands that start or continue one.

use anyhow::Result;
use ax_core::budget::Spend;
use ax_core::conversation::wants_input;
use ax_core::event::ConversationEvent::{ToolFinished, TurnEnded};
use ax_core::event::{Event, Outcome};
use ax_core::summary::{PendingApproval, Status};
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{DecideRequest, DecideResponse, Ref};

use crate::client::{Client, Follower, Update};
use crate::exit::{self, Code};
use crate::mount_advice;
use crate::output::note;
use crate::text;
use crate::view::transcript::{Style, Transcript};
use crate::view::{approval, cause};

/// The point at which following a turn stopped.
pub(crate) enum TurnStop {
    Ended(Outcome),
    Asks(PendingApproval),
    /// The turn waits for something other than an approval.
    Suspended(Box<Status>),
}

pub(crate) struct Turn<'a> {
    client: &'a Client,
    conversation: Ref,
    /// The last event that was shown.
    seq: u64,
    /// A turn that ends before this event is an earlier turn that is only being replayed.
    first_seq: u64,
    transcript: Transcript,
    /// What the events shown so far have cost.
    spend: Spend,
    pub(crate) changed_files: bool,
}

impl<'a> Turn<'a> {
    pub(crate) fn new(client: &'a Client, conversation: Ref, after: u64, first_seq: u64) -> Self {
        let (transcript, spend) = (Transcript::new(Style::Live), Spend::default());
        Self { client, conversation, seq: after, first_seq, transcript, spend, changed_files: false }
    }

    pub(crate) fn conversation(&self) -> &Ref {
        &self.conversation
    }

    pub(crate) async fn follow(&mut self) -> Result<TurnStop> {
        let stop = self.show().await;
        self.transcript.end_line()?;
        stop
    }

    async fn show(&mut self) -> Result<TurnStop> {
        let mut follower =
            Follower::new(self.client, self.conversation.clone(), self.seq, Until::Settled).with_deltas();
        loop {
            match follower.next().await? {
                Update::Delta(delta) => self.transcript.delta(&delta)?,
                Update::Gap => self.transcript.gap(),
                Update::Event { entry, .. } => {
                    self.seq = entry.seq.0;
                    self.transcript.event(&entry)?;
                    self.changed_files |= entry.event.files().is_some();
                    self.spend += match &entry.event {
                        Event::Charged { spend, .. } => *spend,
                        own => Spend::of(own).unwrap_or_default(),
                    };
                    if let Event::Preparing { reference, message, .. } = &entry.event {
                        note!("[ax: {}; see `{}`]", text::line(message), self.client.hint(&["logs", "-f", reference]));
                    }
                    if let Event::Conversation(ToolFinished { exit_code: Some(127), output, .. }) = &entry.event {
                        self.advise(output).await?;
                    }
                    if let Event::Conversation(TurnEnded(outcome)) = entry.event
                        && self.seq >= self.first_seq
                    {
                        return Ok(TurnStop::Ended(outcome));
                    }
                }
                Update::End(conversation) => {
                    let mut status = conversation.run()?.status;
                    return Ok(match status.pending_approval.take() {
                        Some(asked) => {
                            let longest = approval::MAX_BODY_BYTES;
                            let action =
                                approval::in_full(self.client, &conversation.pinned(), &asked, longest).await?;
                            TurnStop::Asks(PendingApproval { action, ..asked })
                        }
                        None if status.phase.is_ended() => {
                            TurnStop::Ended(Outcome { reason: status.reason, message: status.message, code: 0 })
                        }
                        None => TurnStop::Suspended(status.into()),
                    });
                }
            }
        }
    }

    /// If a tool's shell did not find a program, tells the user which mount would provide it.
    async fn advise(&self, output: &str) -> Result<()> {
        if let Some(program) = mount_advice::named_in(output).filter(|_| self.client.is_local()) {
            let profile = self.client.get(&self.conversation).await?.run()?.spec.profile;
            if let Some(advice) = mount_advice::advice(program, &profile) {
                note!("  [{advice} to a new conversation]");
            }
        }
        Ok(())
    }

    /// Tells the user where the turn stopped, and what they can do about it.
    pub(crate) fn report(&self, stop: &TurnStop) -> Code {
        let name = &self.conversation.name;
        let code = match stop {
            TurnStop::Ended(Outcome { reason: None, .. }) => exit::DONE,
            TurnStop::Ended(Outcome { reason, message, .. }) => {
                note!("Error: {}", text::prose(&cause(*reason, message)));
                exit::FAILED
            }
            TurnStop::Asks(question) if wants_input(&question.id) => {
                show_question(question);
                note!("Answer with: {} --input TEXT", self.client.hint(&["exec", "--conversation", name]));
                exit::AWAITING_APPROVAL
            }
            TurnStop::Asks(approval) => {
                show_question(approval);
                let hint = |verb| self.client.hint(&[verb, &format!("conversation/{name}"), "--id", &approval.id]);
                note!("Waiting for approval. Answer with one of:\n  {}\n  {}", hint("approve"), hint("deny"));
                exit::AWAITING_APPROVAL
            }
            TurnStop::Suspended(status) => {
                note!("Error: {}", text::prose(&cause(status.reason, &status.message)));
                note!(
                    "The turn is kept. Go on with: {}",
                    self.client.hint(&["exec", "--conversation", name, "--resume"])
                );
                exit::FAILED
            }
        };
        if self.spend.tokens() > 0 {
            let Spend { usage, cost_usd, cost_is_partial, .. } = self.spend;
            let more = if cost_is_partial { " and calls with no price" } else { "" };
            let cost = cost_usd.map(|cost| format!(", ${cost:.4}{more}")).unwrap_or_default();
            note!("Tokens: {} in, {} out{cost}", usage.prompt_tokens, usage.completion_tokens);
        }
        note!("seq={}", self.seq);
        code
    }
}

pub(crate) fn show_question(approval: &PendingApproval) {
    if wants_input(&approval.id) {
        note!("The agent asks:\n{}", text::prose(&approval.action).trim_end());
        return;
    }
    note!("Approval needed:\n{}", text::exact(&approval.action).trim_end_matches('\n'));
    // The start of a long command may have left the screen.
    if let lines @ 11.. = approval.action.lines().count() {
        note!("That is {lines} lines.");
    }
}

pub(crate) enum Verdict {
    Yes,
    /// Yes to this tool, for the rest of the conversation.
    Always,
    /// A refusal with its reason, which may be empty.
    No(String),
    /// The reply to an agent that asked for text.
    Answer(String),
}

/// Answers the approval `id`. The request carries the id and the time of the `seen` question, so it is safe to repeat
/// and cannot answer a later question.
pub(crate) async fn decide(
    client: &Client,
    run: &Ref,
    id: &str,
    seen: Option<&PendingApproval>,
    verdict: Verdict,
) -> Result<DecideResponse> {
    let requested_at = seen.map(|seen| seen.requested_at.to_string()).unwrap_or_default();
    let (run, credentials) = (Some(run.clone()), client.credentials());
    let (approved, always, comment) = match verdict {
        Verdict::Yes => (true, false, String::new()),
        Verdict::Always => (true, true, String::new()),
        Verdict::No(comment) => (false, false, comment),
        Verdict::Answer(words) => (true, false, words),
    };
    let request = DecideRequest { run, id: id.into(), approved, always, comment, credentials, requested_at };
    client.call(async |ax| ax.decide(request.clone()).await).await
}
