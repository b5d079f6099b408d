//! What a run has spent, and which other runs share its budget.

use super::{Status, Summary};
use crate::budget::{Balance, Spend};
use crate::event::BatchEvent::{AccountClosed, AccountDrawn};
use crate::event::ConversationEvent::{Compacted, ModelCalled, ModelCutOff, ModelReplied};
use crate::event::TaskEvent::{ModelAnswered, ModelRequested};
use crate::event::{Event, Reason};
use crate::id::RunId;
use crate::spec::Budget;

impl Spend {
    /// What `event` adds to its run's spending. A call is counted when it starts, and its tokens when it ends.
    pub fn of(event: &Event) -> Option<Self> {
        let call = Self { model_calls: 1, ..Self::default() };
        match event {
            Event::Conversation(ModelCalled) => Some(call),
            Event::Task(ModelRequested { request, .. }) if !request.model.is_empty() => Some(call),
            Event::Conversation(
                ModelReplied { usage, cost_usd, .. }
                | Compacted { usage, cost_usd, .. }
                | ModelCutOff { usage, cost_usd },
            ) => Some(Self { usage: *usage, cost_usd: *cost_usd, ..Self::default() }),
            Event::Task(ModelAnswered(answer)) => {
                Some(Self { usage: answer.usage, cost_usd: answer.cost_usd, ..Self::default() })
            }
            _ => None,
        }
    }
}

impl Status {
    pub fn own_spend(&self) -> Spend {
        Spend {
            usage: self.usage,
            model_calls: self.model_calls,
            cost_usd: self.cost_usd,
            cost_is_partial: self.cost_is_partial,
        }
    }

    /// All that the run has spent, together with the runs that draw on its budget.
    pub fn spend(&self) -> Spend {
        let mut spend = self.own_spend();
        spend += self.children_spend;
        spend
    }

    /// What counts against the run's budget. For a scheduled Task, that is the spending of its latest occurrence.
    pub fn budgeted_spend(&self) -> Spend {
        self.schedule.as_ref().map_or(self.spend(), |schedule| self.spend().since(schedule.spent_before))
    }

    pub(crate) fn charge(&mut self, event: &Event) {
        if let Event::Charged { spend, .. } = event {
            self.children_spend += *spend;
        } else if let Event::Batch(AccountDrawn { added, .. } | AccountClosed { added, .. }) = event {
            self.children_spend += **added;
        } else if let Some(mut spend) = Spend::of(event) {
            spend += self.own_spend();
            (self.usage, self.model_calls, self.cost_usd) = (spend.usage, spend.model_calls, spend.cost_usd);
            self.cost_is_partial = spend.cost_is_partial;
        }
    }
}

impl Summary {
    /// Whether a budget that the run shares has stopped it, and not its own.
    pub fn waits_for_shared_budget(&self) -> bool {
        self.status.reason == Some(Reason::BudgetExceeded) && !self.is_out_of_own_budget()
    }

    pub fn is_out_of_own_budget(&self) -> bool {
        self.spec.profile.budget.exhausted_by(self.status.budgeted_spend()).is_some()
    }

    /// The next run whose budget this one's calls count against: its parent, its batch, or the holder for a fork.
    pub fn budget_above(&self) -> Option<RunId> {
        self.draws_on.or(self.status.shares_budget_with.as_ref().map(|holder| holder.uid))
    }

    /// The batch that this run is an attempt of. The two may be on different servers, so the attempt reports its
    /// spending, and never locks the batch's log together with its own.
    pub fn reports_to(&self) -> Option<RunId> {
        self.draws_on.filter(|_| self.attempt.is_some())
    }

    /// The next run whose log is locked and charged together with this one's.
    pub fn locked_above(&self) -> Option<RunId> {
        self.budget_above().filter(|_| self.reports_to().is_none())
    }

    pub fn balance(&self) -> Balance {
        Balance { budget: self.spec.profile.budget.without_timeout(), spent: self.status.budgeted_spend() }
    }

    /// Whether a change to `budget` gives a fork limits of its own, in place of those that it shares.
    pub fn leaves_shared_budget(&self, budget: &Budget) -> bool {
        self.status.shares_budget_with.is_some()
            && budget.limits_calls()
            && budget.without_timeout() != self.spec.profile.budget.without_timeout()
    }

    /// This must be called before the event changes the spec, because it compares the old budget with the new.
    pub(crate) fn note_sharing(&mut self, event: &Event) {
        match event {
            Event::BudgetShared { holder } => self.status.shares_budget_with.clone_from(holder),
            Event::BudgetLent { .. } => self.status.forks_on_budget += 1,
            Event::BudgetInherited(inherited) => {
                self.spec.profile.budget = self.spec.profile.budget.clone().changed(&inherited.budget);
                self.status.children_spend += inherited.spent;
            }
            Event::Updated { spec, .. } if self.leaves_shared_budget(&spec.profile.budget) => {
                self.status.shares_budget_with = None;
            }
            _ => {}
        }
    }
}
