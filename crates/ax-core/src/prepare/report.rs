//! The result of a stage, folded from its log.

use super::{GOAL_NOT_MET, StagePlan};
use crate::egress::Verdict;
use crate::event::ConversationEvent::{ModelReplied, TurnEnded};
use crate::event::JobEvent::{Ended, Started};
use crate::event::{Event, Files, Outcome, Reason, Stage};
use crate::id::SnapshotId;
use crate::message::Content;

const KEPT_BYTES: usize = 64 << 10;
const QUOTED_LINES: usize = 12;
const LONGEST_LINE: usize = 300;
const QUOTED_REFUSALS: usize = 3;

#[derive(Debug, Clone, Default)]
pub struct Report {
    pub files: Files,
    pub given_files: Files,
    /// The files when a build step's sandbox was ready, before its command.
    pub files_at_start: Option<Files>,
    /// The digest of the stage's image.
    pub digest: String,
    outcome: Outcome,
    /// The end of the last attempt's output.
    printed: Vec<u8>,
    /// Why connections or model calls were denied or failed.
    refusals: Vec<String>,
    /// Why the planner gave its goal up, if its last answer says that it did.
    unmet: Option<String>,
}

impl Report {
    pub fn apply(&mut self, event: &Event) {
        if let Some(files) = event.files() {
            self.files.clone_from(files);
        }
        match event {
            Event::Prepared(preparation) if !preparation.bound => self.digest.clone_from(&preparation.image),
            Event::Created(creation) => self.given_files.clone_from(&creation.files),
            Event::Job(Started) => (self.printed, self.refusals, self.files_at_start) = Default::default(),
            Event::SnapshotTaken { files } if self.files_at_start.is_none() => {
                self.files_at_start = Some(files.clone())
            }
            Event::Output { data, call: None, .. } => {
                self.printed.extend(data.bytes());
                self.printed.drain(..self.printed.len().saturating_sub(KEPT_BYTES));
            }
            Event::Egress { decision, repeats: 0 }
                if decision.verdict != Verdict::Allowed && self.refusals.len() < QUOTED_REFUSALS =>
            {
                self.refusals.push(decision.to_string());
            }
            Event::Conversation(ModelReplied { messages, .. }) => {
                let texts = messages.iter().filter_map(|message| match &message.content {
                    Content::Text { text } => Some(text.as_str()),
                    _ => None,
                });
                let answer: String = texts.collect();
                // Models like to make it bold, or a heading.
                let is_markup = |c: char| c.is_whitespace() || "*#_".contains(c);
                let why = answer.trim_start_matches(is_markup).strip_prefix(GOAL_NOT_MET);
                self.unmet = why.map(|why| why.trim_matches(is_markup).chars().take(LONGEST_LINE).collect());
            }
            Event::Waiting { reason: Reason::BudgetExceeded, message, .. } => self.refusals.push(message.clone()),
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => self.outcome = outcome.clone(),
            _ => {}
        }
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.reason.is_some() || self.unmet.is_some()
    }

    pub fn printed(&self) -> String {
        String::from_utf8_lossy(&self.printed).into()
    }

    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    pub fn refusals(&self) -> &[String] {
        &self.refusals
    }

    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        [&self.files, &self.given_files].into_iter().chain(&self.files_at_start).flat_map(Files::values).copied()
    }

    /// The end of the output, to be quoted.
    pub fn last_lines(&self) -> Vec<String> {
        let printed = self.printed();
        // A progress meter writes over its line.
        let shown =
            printed.lines().filter_map(|line| line.rsplit('\r').map(str::trim_end).find(|part| !part.is_empty()));
        let mut lines: Vec<String> =
            shown.rev().take(QUOTED_LINES).map(|line| line.chars().take(LONGEST_LINE).collect()).collect();
        lines.reverse();
        lines
    }

    /// Explains why the stage failed, quoting the last lines of its output.
    pub fn failure(&self, plan: &StagePlan) -> String {
        let how = match (self.outcome.reason, self.outcome.message.as_str()) {
            (Some(Reason::Cancelled), _) => "was cancelled".into(),
            (Some(Reason::DeadlineExceeded), why) => format!("failed: {why}; setup.timeout changes that"),
            (None, _) => format!("failed: the planner says: {}", self.unmet.as_deref().unwrap_or_default()),
            (_, "") => "failed".into(),
            (_, why) => format!("failed: {why}"),
        };
        let (printed, mut lines) = (self.printed(), self.last_lines());
        lines.insert(0, format!("{} {how}", plan.activity));
        lines.extend(self.refusals.iter().cloned());
        if self.refusals.is_empty() && plan.id.stage == Stage::Setup && crate::egress::tells_of_no_network(&printed) {
            lines.push("setup reaches only what its Gateway allows: name one as setup.gateway".into());
        }
        if matches!(plan.id.stage, Stage::Resolve | Stage::Clone) && printed.contains("could not read Username") {
            lines.push("the host wants a credential, or refused one: the setup Gateway adds it with `headers`".into());
        }
        lines.push(format!("see `ax logs {}/{}`", plan.kind, plan.name));
        lines.join("\n  ")
    }
}
