//! A batch runs no command. It goes through its cases, makes a Task for each attempt when its turn comes, has a
//! verifier grade that, and holds the budget of all of them. Clients see it as a Task, and so its log begins as one,
//! until `BatchPlanned`.
//!
//! The result of an attempt is in the logs of its two Tasks, which are found by name. The batch's own log says only how
//! far it has come, and what was spent.

mod accounts;
mod case;
mod results;
mod spread;
mod step;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::accounts::{Accounts, Draw};
pub use self::case::{
    Case, INPUT_FILE, LONGEST_INPUT, LONGEST_RECORD, MOST_ATTEMPTS, NewCase, OwnSandbox, REWARD_FILE, REWARD_FOLDER,
    Slot, Template, check_line, check_size, head, input_file, superseded_name,
};
pub use self::results::{Row, Tally, Totals, mean_and_error};
pub use self::spread::{Candidate, Window, choose_worker};
pub use self::step::{Grade, Rules, Step, score};
use crate::Timestamp;
use crate::event::BatchEvent::{AttemptEnded, BatchPlanned};
use crate::event::JobEvent::Ended;
use crate::event::{Event, Outcome, Plan, Reason};
use crate::job::{self, Action, Interrupt, Job};
pub use crate::summary::BATCH_LABEL as LABEL;
use crate::summary::{Phase, Summary};

/// What a batch's log says beyond its [`Summary`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Batch {
    pub job: Job,
    /// How many of its Tasks run at once.
    pub parallel: u32,
    pub cases: u64,
    pub plan: Option<Plan>,
    pub accounts: Accounts,
    /// No slot from this one on has ended.
    next: u64,
    /// The slots before `next` that have not ended.
    open: BTreeSet<u64>,
}

/// Why a batch is no longer starting attempts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Every attempt has ended.
    Finished,
    Interrupted(Interrupt),
}

impl Batch {
    pub(crate) fn apply(&mut self, event: &Event) {
        self.job.apply(event);
        if let Event::Imported = event {
            self.accounts = Accounts::default();
        }
        let Event::Batch(event) = event else { return };
        self.accounts.apply(event);
        match event {
            BatchPlanned { cases, parallel, plan } => {
                (self.cases, self.parallel, self.plan) = (*cases, *parallel, plan.as_deref().cloned());
                (self.next, self.open) = (0, BTreeSet::new());
                (self.job.has_children, self.job.cancelled, self.job.posts) = (true, false, 0);
            }
            // An imported log may name any slot, and must not make the state huge.
            AttemptEnded { slot, .. } if *slot < MOST_ATTEMPTS => {
                self.open.extend(self.next..*slot);
                self.open.remove(slot);
                self.next = self.next.max(slot + 1);
            }
            _ => {}
        }
    }

    pub fn attempts(&self) -> u32 {
        self.plan.as_ref().map_or(1, |plan| plan.attempts.max(1))
    }

    /// Which of its case's attempts a slot is, from 1.
    pub fn number_in(&self, slot: u64) -> u32 {
        u32::try_from(slot % u64::from(self.attempts())).unwrap_or_default() + 1
    }

    pub fn round(&self) -> u32 {
        self.plan.as_ref().map_or(0, |plan| plan.round)
    }

    /// The slots that have not ended, in order. Each case has one slot for each of its attempts.
    pub fn open_slots(&self) -> impl Iterator<Item = u64> + Send + use<> {
        let end = self.cases.saturating_mul(self.attempts().into());
        self.open.clone().into_iter().chain(self.next..end)
    }

    pub fn has_ended(&self, slot: u64) -> bool {
        slot < self.next && !self.open.contains(&slot)
    }

    /// What to do while it starts no attempt. Its Tasks recover by themselves, so after a crash it simply starts again.
    pub fn next(&self, summary: &Summary, now: Timestamp) -> Action {
        self.job.next(summary, now, || vec![Event::Interrupted])
    }

    pub fn is_out_of_budget(&self) -> bool {
        matches!(self.job.over_budget, Some(Event::Waiting { .. }))
    }

    /// Whether to stop at once. A batch that has only used up its budget first grades the attempts that can still end.
    pub(crate) fn must_stop(&self, summary: &Summary) -> bool {
        let is_asked = self.job.cancelled || summary.spec.suspend || summary.status.phase == Phase::Terminating;
        is_asked || (self.job.must_stop(summary) && !self.is_out_of_budget())
    }

    /// The event that follows `stop`. There is none if the batch has been planned anew meanwhile.
    pub fn stopped(&self, summary: &Summary, stop: Stop) -> Option<Event> {
        (summary.status.phase == Phase::Running).then(|| match stop {
            Stop::Finished => Event::Job(Ended(self.outcome(summary))),
            Stop::Interrupted(Interrupt::DeadlineExceeded) => Event::Job(Ended(job::deadline_exceeded(summary))),
            Stop::Interrupted(Interrupt::Drained | Interrupt::Lost) if !self.job.cancelled => Event::Interrupted,
            Stop::Interrupted(_) => self.job.stopped_as_asked(summary),
        })
    }

    fn outcome(&self, summary: &Summary) -> Outcome {
        let progress = summary.status.progress.unwrap_or_default();
        let what = match &self.plan {
            _ if progress.failed == 0 => return Outcome::default(),
            Some(plan) if plan.verifier.is_some() => "attempts have no score",
            Some(plan) if plan.attempts > 1 => "attempts failed",
            _ => "cases failed",
        };
        Outcome::failed(Reason::Error, format!("{} of {} {what}", progress.failed, progress.attempts))
    }
}

impl Summary {
    /// Whether the run is an attempt of a batch, or a verifier.
    pub fn is_case(&self) -> bool {
        self.draws_on.is_some() && self.parent.is_none() && self.stage.is_none()
    }

    /// Whether the run is a case that an earlier version created before its turn.
    pub fn is_held(&self) -> bool {
        self.status.reason == Some(Reason::Batched)
    }

    pub fn is_verifier(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.verifies.is_some())
    }
}
