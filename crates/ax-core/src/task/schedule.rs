//! The decisions of a scheduled Task between its occurrences.

use super::Task;
use crate::Timestamp;
use crate::event::JobEvent::Ended;
use crate::event::TaskEvent::{OccurrenceEnded, OccurrencePlanned, OccurrenceStarted};
use crate::event::{Event, Outcome, Reason};
use crate::job::Action;
use crate::summary::{Phase, Summary};

impl Task {
    /// What the schedule asks for, or None where the Task does what any Task would.
    pub(super) fn next_by_schedule(&self, summary: &Summary, now: Timestamp) -> Option<Action> {
        let (schedule, status) = (summary.spec.schedule.as_ref()?, &summary.status);
        let so_far = status.schedule.as_ref().filter(|_| status.phase == Phase::Suspended && !self.job.cancelled)?;
        if so_far.current.is_none() && self.job.has_children {
            return Some(Action::EndChildren);
        }
        let reason = status.reason.filter(|reason| matches!(reason, Reason::Scheduled | Reason::BudgetExceeded))?;
        let plan_after = |time| match schedule.next_after(time) {
            Some(at) => Event::Task(OccurrencePlanned { at }),
            None => Event::Job(Ended(Outcome::failed(Reason::Unschedulable, "its schedule has no more times"))),
        };
        let event = match so_far.next_at {
            _ if summary.caught_up_by_a_wrong_clock(now) => plan_after(now),
            None => plan_after(so_far.covered_until),
            Some(due) if now < due => return Some(Action::Idle),
            // Nobody has raised its budget in time, and the next occurrence has its own.
            Some(_) if reason == Reason::BudgetExceeded => {
                let spent = summary.spec.profile.budget.exhausted_by(status.budgeted_spend());
                Event::Task(OccurrenceEnded(Outcome::failed(reason, spent.unwrap_or_default())))
            }
            Some(due) => {
                let scheduled_at = schedule.latest_until(now).map_or(due, |latest| latest.max(due));
                Event::Task(OccurrenceStarted { scheduled_at, missed_since: (due < scheduled_at).then_some(due) })
            }
        };
        Some(Action::Log(vec![event]))
    }
}

#[cfg(test)]
mod tests;
