//! How far a scheduled Task has come. The fold reads no time zone, because their rules change: the log has each time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Summary;
use crate::budget::Spend;
use crate::event::JobEvent::{Ended, Started};
use crate::event::TaskEvent::{OccurrenceEnded, OccurrencePlanned, OccurrenceStarted};
use crate::event::{Entry, Event, Outcome, Reason};
use crate::id::Seq;
use crate::message::is_default;
use crate::{Timestamp, later};

/// A clock that goes back by less than this has only been adjusted, and was not wrong before.
pub const CLOCK_CORRECTION: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// When the next occurrence is due. A summary has it only once it is logged, and a document whenever there is one.
    #[serde(skip_serializing_if = "is_default")]
    pub next_at: Option<Timestamp>,
    /// How many occurrences have begun.
    pub occurrences: u64,
    pub failures_in_a_row: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub current: Option<Occurrence>,
    /// The latest occurrence that has ended.
    #[serde(skip_serializing_if = "is_default")]
    pub last: Option<Occurrence>,
    /// No time of the schedule up to this one starts another occurrence.
    pub covered_until: Timestamp,
    /// The latest long stretch whose times one occurrence has caught up on.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped: Option<(Timestamp, Timestamp)>,
    /// What was spent before the latest occurrence began, and so does not count against its budget.
    #[serde(skip_serializing_if = "is_default")]
    pub spent_before: Spend,
}

/// One time that a schedule runs its Task's command, with the retries that this takes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Occurrence {
    pub number: u64,
    /// Its `occurrence_started` event.
    pub seq: Seq,
    pub scheduled_at: Timestamp,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// Why it failed, if it did.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

impl ScheduleStatus {
    pub(super) fn new(time: Timestamp) -> Box<Self> {
        Box::new(Self { covered_until: time, ..Self::default() })
    }

    /// A clock that goes back uncovers nothing, so no time runs twice.
    fn cover(&mut self, time: Timestamp) {
        (self.covered_until, self.next_at) = (self.covered_until.max(time), None);
    }

    fn end(&mut self, outcome: &Outcome, exit_code: Option<i32>, time: Timestamp) {
        self.next_at = None;
        let Some(current) = self.current.take() else { return };
        let (reason, message) = (outcome.reason, outcome.message.clone());
        self.failures_in_a_row = if reason.is_some() { self.failures_in_a_row + 1 } else { 0 };
        self.last = Some(Occurrence { finished_at: Some(time), exit_code, reason, message, ..current });
    }
}

impl Summary {
    /// The occurrence that is under way.
    pub fn occurrence(&self) -> Option<&Occurrence> {
        self.status.schedule.as_ref()?.current.as_ref()
    }

    /// The number of the latest occurrence, or 0 for a run that has had none.
    pub fn occurrence_number(&self) -> u64 {
        self.status.schedule.as_ref().map_or(0, |schedule| schedule.occurrences)
    }

    /// The event for a job's work that has come to `outcome`. A schedule goes on after it, unless it was cancelled.
    pub fn ending(&self, outcome: Outcome) -> Event {
        match self.occurrence().is_some() && outcome.reason != Some(Reason::Cancelled) {
            true => Event::Task(OccurrenceEnded(outcome)),
            false => Event::Job(Ended(outcome)),
        }
    }

    /// When the next occurrence is due, whether or not that is logged yet. None if the Task is suspended or has ended.
    pub fn next_occurrence(&self) -> Option<Timestamp> {
        let schedule = self.status.schedule.as_ref().filter(|_| !self.spec.suspend && !self.status.phase.is_ended())?;
        schedule.next_at.or_else(|| self.spec.schedule.as_ref()?.next_after(schedule.covered_until))
    }

    /// Whether `now` is before times that an occurrence has caught up on. The clock must have been far ahead then, and
    /// without a new plan the Task would wait until it really is that late.
    pub fn caught_up_by_a_wrong_clock(&self, now: Timestamp) -> bool {
        let Some((from, to)) = self.status.schedule.as_ref().and_then(|schedule| schedule.skipped) else {
            return false;
        };
        let next = || self.spec.schedule.as_ref()?.next_after(now);
        from <= now && later(now, CLOCK_CORRECTION) < to && next().is_some_and(|next| next < to)
    }

    /// When a wait for `reason` gives way to the next occurrence. One that is not planned yet needs a driver at once.
    pub(super) fn schedule_ends_wait(&self, reason: Reason) -> Option<Timestamp> {
        let schedule = self.status.schedule.as_ref()?;
        matches!(reason, Reason::Scheduled | Reason::BudgetExceeded)
            .then(|| schedule.next_at.unwrap_or(Timestamp::UNIX_EPOCH))
    }

    /// This must be called before the event changes the rest of the summary.
    pub(super) fn note_schedule(&mut self, &Entry { seq, time, ref event, .. }: &Entry) {
        let status = &mut self.status;
        if let Event::Updated { spec, .. } = event
            && spec.schedule.is_some() != status.schedule.is_some()
        {
            status.schedule = spec.schedule.as_ref().map(|_| ScheduleStatus::new(time));
        }
        let spend = status.spend();
        let Some(schedule) = &mut status.schedule else { return };
        match event {
            // Nothing catches up on the times that somebody has chosen to leave out.
            Event::Updated { spec, .. } if spec.schedule != self.spec.schedule => schedule.cover(time),
            Event::Updated { spec, .. } if self.spec.suspend && !spec.suspend => schedule.cover(time),
            Event::Resumed if status.reason == Some(Reason::Imported) => schedule.cover(time),
            // A command that starts late, or again, is the one that catches up.
            Event::Job(Started) if self.memory.is_none() => schedule.cover(time),
            Event::Task(OccurrencePlanned { at }) => {
                if *at <= schedule.covered_until {
                    (schedule.covered_until, schedule.skipped) = (time, None);
                }
                schedule.next_at = Some(*at);
            }
            &Event::Task(OccurrenceStarted { scheduled_at, missed_since }) => {
                if missed_since.is_some() && later(schedule.covered_until, CLOCK_CORRECTION) < scheduled_at {
                    schedule.skipped = Some((schedule.covered_until, scheduled_at));
                }
                schedule.cover(scheduled_at);
                (schedule.occurrences, schedule.spent_before) = (schedule.occurrences + 1, spend);
                let number = schedule.occurrences;
                schedule.current = Some(Occurrence { number, seq, scheduled_at, ..Occurrence::default() });
                (status.started_at, status.finished_at, status.exit_code) = (None, None, None);
            }
            Event::Task(OccurrenceEnded(outcome)) | Event::Job(Ended(outcome)) => {
                schedule.end(outcome, status.exit_code, time);
                (status.finished_at, status.pending_approval) = (Some(time), None);
            }
            // The wait for a person does not use up an occurrence's timeout, nor does a server that is away.
            Event::Interrupted
            | Event::Waiting {
                reason: Reason::TaskSuspended | Reason::BudgetExceeded | Reason::CredentialMissing,
                ..
            } => status.started_at = None,
            _ => {}
        }
    }
}
