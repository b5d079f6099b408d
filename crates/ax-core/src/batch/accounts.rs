//! A batch's one budget, for attempts that run on many servers.
//!
//! Before and after each model call, an attempt reports all that it has spent and all that its open calls may still
//! cost. A report replaces the one before it, so one that is lost, repeated or late does no harm. The batch logs each
//! before it lets the call start, so the reservations hold when any server dies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::budget::{Account, Admission, Spend};
use crate::event::BatchEvent::{self, AccountClosed, AccountDrawn, AccountOpened};
use crate::event::{Event, Stamp};
use crate::id::RunId;
use crate::summary::Summary;

/// An attempt's report to its batch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    pub run: RunId,
    pub stamp: Stamp,
    pub spent: Spend,
    /// The most that the calls which the batch has admitted can still cost.
    pub reserved: Option<Spend>,
    /// The most that one more call can cost, if the attempt wants to start one.
    pub wanted: Option<Spend>,
}

/// The attempts that may still spend. It grows with `parallel`, and not with the number of cases.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Accounts(BTreeMap<RunId, Balance>);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Balance {
    stamp: Stamp,
    /// What of the attempt's spending the batch has counted.
    charged: Spend,
    reserved: Option<Spend>,
    /// False for an attempt that has ended, and that a fork draws on. Its account lasts only while a call does.
    is_open: bool,
}

impl Accounts {
    pub(super) fn apply(&mut self, event: &BatchEvent) {
        match event {
            AccountOpened { run } => self.0.entry(*run).or_default().is_open = true,
            AccountDrawn { run, stamp, spent, reserved, .. } => {
                let balance = self.0.entry(*run).or_default();
                (balance.stamp, balance.charged, balance.reserved) = (*stamp, **spent, reserved.as_deref().copied());
                if !balance.is_open && reserved.is_none() {
                    self.0.remove(run);
                }
            }
            AccountClosed { run, .. } => _ = self.0.remove(run),
            _ => {}
        }
    }

    pub fn runs(&self) -> Vec<RunId> {
        self.0.keys().copied().collect()
    }

    /// The most that the attempts' calls under way can still cost, leaving out those of `except`.
    pub fn reserved(&self, except: Option<RunId>) -> Option<Spend> {
        Spend::sum(self.0.iter().filter(|(run, _)| Some(**run) != except).filter_map(|(_, balance)| balance.reserved))
    }

    /// Answers a report, and returns the event to log before the answer is sent. `forks` is what the calls of the
    /// batch's forks have reserved.
    pub fn draw(&self, batch: &Summary, draw: &Draw, forks: Option<Spend>) -> (Admission, Option<Event>) {
        let balance = self.0.get(&draw.run);
        if balance.is_some_and(|balance| balance.stamp >= draw.stamp) {
            return (Admission::Wait, None);
        }
        let added = balance.map(|balance| draw.spent.since(balance.charged)).unwrap_or_default();
        let mut spent = batch.status.spend();
        spent += added;
        let reserved = Spend::sum([self.reserved(Some(draw.run)), draw.reserved, forks].into_iter().flatten());
        let account = Account { budget: &batch.spec.profile.budget, spent, reserved };
        let admission = draw.wanted.map_or(Admission::Go, |wanted| account.admit(wanted.cost_usd.is_some()));
        let granted = draw.wanted.filter(|_| admission == Admission::Go);
        let reserved = Spend::sum(draw.reserved.into_iter().chain(granted));
        let is_new = granted.is_some() || added != Spend::default() || reserved != balance.and_then(|it| it.reserved);
        let (run, stamp, spent, added) = (draw.run, draw.stamp, draw.spent.into(), added.into());
        let event = Event::Batch(AccountDrawn { run, stamp, spent, added, reserved: reserved.map(Box::new) });
        (admission, is_new.then_some(event))
    }

    /// The event that settles with an attempt that has ended, or was deleted. There is none if that is done already.
    pub fn close(&self, run: RunId, spent: Spend) -> Option<Event> {
        Some(Event::Batch(AccountClosed { run, added: spent.since(self.0.get(&run)?.charged).into() }))
    }
}
