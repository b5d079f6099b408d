//! Follows a conversation's turn to where it stops, for the commands that start or continue one.

use anyhow::Result;
use ax_core::budget::Spend;
use ax_core::conversation::wants_input;
use ax_core::event::{Event, Outcome};
use ax_core::summary::{PendingApproval, Status};
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{DecideRequest, DecideResponse, Ref};

use crate::client::{Client, Follower, Update};
use crate::exit::{self, Code};
use crate::missing;
use crate::output::note;
use crate::text;
use crate::view::transcript::{Style, Transcript};
use crate::view::{approval, cause};

/// Where a turn stopped.
pub(crate) enum Halt {
    Ended(Outcome),
    Asks(PendingApproval),
    /// It waits for something other than an approval.
    Suspended(Box<Status>),
}

pub(crate) struct Turn<'a> {
    client: &'a Client,
    conversation: Ref,
    /// The last event that was shown.
    seq: u64,
    /// A turn that ends before this event is an earlier one, which is only replayed.
    own_from: u64,
    transcript: Transcript,
    /// Of the events that were shown, like the next field.
    spend: Spend,
    pub(crate) changed_files: bool,
}

impl<'a> Turn<'a> {
    pub(crate) fn new(client: &'a Client, conversation: Ref, after: u64, own_from: u64) -> Self {
        let (transcript, spend) = (Transcript::new(Style::Live), Spend::default());
        Self { client, conversation, seq: after, own_from, transcript, spend, changed_files: false }
    }

    pub(crate) fn conversation(&self) -> &Ref {
        &self.conversation
    }

    pub(crate) async fn follow(&mut self) -> Result<Halt> {
        let halt = self.show().await;
        self.transcript.end_line()?;
        halt
    }

    async fn show(&mut self) -> Result<Halt> {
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
                    if let Event::Preparing { step, message, .. } = &entry.event {
                        note!("[ax: {}; see `{}`]", text::line(message), self.client.hint(&["logs", "-f", step]));
                    }
                    if let Event::ToolFinished { exit_code: Some(127), output, .. } = &entry.event {
                        self.advise(output).await?;
                    }
                    if let Event::TurnEnded(outcome) = entry.event
                        && self.seq >= self.own_from
                    {
                        return Ok(Halt::Ended(outcome));
                    }
                }
                Update::End(conversation) => {
                    let mut status = conversation.run()?.status;
                    return Ok(match status.pending_approval.take() {
                        Some(asked) => {
                            let longest = approval::BODY_IN_A_QUESTION;
                            let action =
                                approval::in_full(self.client, &conversation.pinned(), &asked, longest).await?;
                            Halt::Asks(PendingApproval { action, ..asked })
                        }
                        None if status.phase.is_ended() => {
                            Halt::Ended(Outcome { reason: status.reason, message: status.message, code: 0 })
                        }
                        None => Halt::Suspended(status.into()),
                    });
                }
            }
        }
    }

    /// Says how the agent could have had the program that its shell did not find.
    async fn advise(&self, output: &str) -> Result<()> {
        if let Some(program) = missing::named_in(output).filter(|_| self.client.is_local()) {
            let profile = self.client.get(&self.conversation).await?.run()?.spec.profile;
            if let Some(advice) = missing::advice(program, &profile) {
                note!("  [{advice} to a new conversation]");
            }
        }
        Ok(())
    }

    /// Tells the user where the turn stopped, and what they can do about it.
    pub(crate) fn report(&self, halt: &Halt) -> Code {
        let name = &self.conversation.name;
        let code = match halt {
            Halt::Ended(Outcome { reason: None, .. }) => exit::DONE,
            Halt::Ended(Outcome { reason, message, .. }) => {
                note!("Error: {}", text::prose(&cause(*reason, message)));
                exit::FAILED
            }
            Halt::Asks(question) if wants_input(&question.id) => {
                show_question(question);
                note!("Answer with: {} --input TEXT", self.client.hint(&["exec", "--conversation", name]));
                exit::AWAITING_APPROVAL
            }
            Halt::Asks(approval) => {
                show_question(approval);
                let hint = |verb| self.client.hint(&[verb, &format!("conversation/{name}"), "--id", &approval.id]);
                note!("Waiting for approval. Answer with one of:\n  {}\n  {}", hint("approve"), hint("deny"));
                exit::AWAITING_APPROVAL
            }
            Halt::Suspended(status) => {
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
    /// With the reason, which may be empty.
    No(String),
    /// Words, for an agent that asked for them.
    Answer(String),
}

/// The id, and the time of the question that was `seen`, make the request safe to repeat and keep it from answering a
/// later question.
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
