//! Works out from a run's log which of its snapshots a [rule](KeepHistory) lets go.
//!
//! A *step* is an event that saved the run's files, with the events after it that have the same files. Only what steps
//! name can go. All else that a log names, such as its first files, its output and what a pull merged, stays.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use crate::Timestamp;
use crate::event::TaskEvent::{ConnectionOpened, Frozen, RequestAnswered, RequestSent, Thawed};
use crate::event::{Entry, Event, SandboxEvent};
use crate::id::{Seq, SnapshotId};
use crate::keep_history::{KeepHistory, Parts};
use crate::state::State;

/// How many of the latest snapshots that the timer took stay where a run has no rule.
pub const LATEST_OF_TIMER: usize = 10;
const TIMER: Parts = Parts { last: LATEST_OF_TIMER, within: Duration::ZERO, hourly: 24, daily: 7 };

/// A fold over a whole log.
pub struct Thinning {
    held: HashSet<SnapshotId>,
    fork_points: BTreeSet<Seq>,
    state: Option<State>,
    /// The steps that still have their files, and the latest in any case.
    steps: Vec<Step>,
    /// What steps have named, of `held`.
    of_steps: HashSet<SnapshotId>,
    /// What stays whatever the rule says.
    needed: HashSet<SnapshotId>,
}

struct Step {
    time: Timestamp,
    /// The timer took it, and nothing happened on these files that anyone would go back to.
    is_timer: bool,
    is_whole: bool,
    /// All that a reader or a fork needs at any of its events.
    snapshots: Vec<SnapshotId>,
}

/// What a run can give up.
#[derive(Debug, Default, PartialEq)]
pub struct Thinned {
    pub snapshots: HashSet<SnapshotId>,
    /// How many steps lose their files.
    pub steps: u64,
}

impl Thinning {
    /// `held` is what the store keeps for this run, and `fork_points` are the events at which its forks begin.
    pub fn new(held: HashSet<SnapshotId>, fork_points: BTreeSet<Seq>) -> Self {
        Self { held, fork_points, state: None, steps: Vec::new(), of_steps: HashSet::new(), needed: HashSet::new() }
    }

    pub fn apply(&mut self, entry: &Entry) {
        let event = &entry.event;
        match (&mut self.state, event) {
            (Some(state), _) => state.apply(entry),
            (None, Event::Created(creation)) => self.state = Some(State::new(creation, entry.time)),
            (None, _) => {}
        }
        let Some(state) = &self.state else { return };
        if event.is_step() || matches!(event, Event::Sandbox(SandboxEvent::RewindRequested(_))) {
            self.of_steps.extend(event.snapshots().filter(|snapshot| self.held.contains(snapshot)));
        } else {
            self.needed.extend(event.snapshots());
        }
        if event.is_step() {
            self.steps.pop_if(|previous| !previous.is_whole);
            self.steps.push(Step {
                time: entry.time,
                is_timer: matches!(event, Event::FilesChanged { timer: true, .. }),
                is_whole: event.snapshots().all(|snapshot| self.held.contains(&snapshot)),
                snapshots: state.needed_snapshots().into_iter().collect(),
            });
        } else if let Some(step) = self.steps.last_mut().filter(|_| !is_incidental(event)) {
            let mut needed = state.needed_snapshots();
            needed.extend(&step.snapshots);
            (step.is_timer, step.snapshots) = (false, needed.into_iter().collect());
        }
        // A pull that an earlier version logged does not say which files it took.
        let is_old_pull = matches!(event, Event::Synced { before: None, pulled: None, .. });
        if is_old_pull || self.fork_points.contains(&entry.seq) {
            self.needed.extend(state.needed_snapshots());
        }
    }

    /// Without a rule, only the timer's snapshots are thinned. Steps that need nothing but `also_kept` stay too.
    pub fn finish(self, rule: Option<&KeepHistory>, also_kept: impl IntoIterator<Item = SnapshotId>) -> Thinned {
        let Self { state, steps, mut of_steps, mut needed, .. } = self;
        let (Some(state), Some(latest), false) = (state, steps.last(), rule.is_some_and(KeepHistory::keeps_all)) else {
            return Thinned::default();
        };
        needed.extend(state.needed_snapshots().into_iter().chain(also_kept));
        let mut stays = chooser(rule.and_then(|rule| rule.parts), latest.time);
        for step in steps.iter().rev().filter(|step| stays(step)) {
            needed.extend(&step.snapshots);
        }
        of_steps.retain(|snapshot| !needed.contains(snapshot));
        let lost = steps.iter().filter(|step| step.snapshots.iter().any(|snapshot| of_steps.contains(snapshot)));
        Thinned { steps: lost.count() as u64, snapshots: of_steps }
    }
}

/// Returns a function that is given each step, the latest first. The timer's steps are counted apart, so that they never
/// push out another step.
fn chooser(rule: Option<Parts>, latest: Timestamp) -> impl FnMut(&Step) -> bool {
    let counted = Parts { within: Duration::ZERO, ..rule.unwrap_or_default() };
    let (mut by_default, mut among_all) = (TIMER.chooser(latest), counted.chooser(latest));
    let mut among_others = rule.map(|rule| rule.chooser(latest));
    move |step| {
        let is_counted = among_all(step.time);
        let stays = match step.is_timer {
            true => by_default(step.time) && rule.is_none_or(|rule| rule.covers(step.time, latest)),
            false => among_others.as_mut().is_none_or(|stays| stays(step.time)),
        };
        stays || is_counted
    }
}

/// Whether an event happens beside the work on the files, so that no snapshot is taken or looked for at it.
fn is_incidental(event: &Event) -> bool {
    matches!(
        event,
        Event::Output { .. }
            | Event::OutputStored(_)
            | Event::OutputReleased { .. }
            | Event::OutputDropped { .. }
            | Event::Egress { .. }
            | Event::Charged { .. }
            | Event::Task(RequestSent(_) | RequestAnswered { .. } | ConnectionOpened { .. } | Frozen { .. } | Thawed)
    )
}

#[cfg(test)]
mod tests;
