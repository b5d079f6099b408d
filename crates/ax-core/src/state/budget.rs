//! The events that stop a run at its budget, and that let it go on.

use super::State;
use crate::budget::unpriced;
use crate::event::JobEvent::BudgetExhausted;
use crate::event::{Agent, Event, Reason};
use crate::refusal::Refusal;
use crate::spec::Budget;
use crate::summary::Phase;

impl State {
    /// The events that resume a run which was stopped by a shared budget, and not by its own.
    pub fn resume_for_shared_budget(&self) -> Vec<Event> {
        if self.summary.waits_for_shared_budget() { self.resume().unwrap_or_default() } else { Vec::new() }
    }

    /// The event that stops a run at work, because a budget that it draws on is used up.
    pub fn out_of_budget(&self, message: &str) -> Option<Event> {
        let status = &self.summary.status;
        match self.job() {
            _ if status.phase != Phase::Running => None,
            Some(job) => job.over_budget.is_none().then(|| Event::Job(BudgetExhausted { message: message.into() })),
            None => Some(Event::waiting(Reason::BudgetExceeded, message)),
        }
    }

    /// The events that change the limits which `change` sets, and let the run go on.
    pub fn resume_with(&self, change: &Budget) -> Result<Vec<Event>, Refusal> {
        let model = self.model.as_ref().or_else(|| self.conversation()?.agent().and_then(Agent::settings));
        if let Some(settings) = model.filter(|settings| change.cost_usd.is_some() && settings.prices().is_none()) {
            return Err(Refusal::Invalid(unpriced(&settings.model)));
        }
        let mut spec = self.summary.spec.clone();
        spec.profile.budget = spec.profile.budget.changed(change);
        if self.summary.status.reason == Some(Reason::BudgetExceeded)
            && let Some(what) = spec.profile.budget.exhausted_by(self.summary.status.budgeted_spend())
        {
            return Err(Refusal::Conflict(format!(
                "its budget is used up, with {what}; raise it with `ax resume --budget`"
            )));
        }
        if let Some(problem) = spec.profile.validate().first().filter(|_| *change != Budget::default()) {
            return Err(Refusal::Invalid(problem.to_string()));
        }
        // A run that has ended still holds the budget of its forks.
        let status = &self.summary.status;
        let is_for_forks = status.phase.is_ended() && status.forks_on_budget > 0 && change.limits_calls();
        let mut events = if is_for_forks { Vec::new() } else { self.resume()? };
        if spec != self.summary.spec {
            // This takes the place of the update by which a resume clears `suspend`.
            events.retain(|event| !matches!(event, Event::Updated { .. }));
            (spec.suspend, spec.paused) = (false, false);
            events.insert(0, Event::Updated { tags: self.summary.tags.clone(), spec: Box::new(spec) });
        }
        Ok(events)
    }
}
