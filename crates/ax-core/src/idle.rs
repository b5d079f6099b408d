//! When a Task that does nothing is frozen, and when it gives up its sandbox.

use std::time::Duration;

use crate::Timestamp;
use crate::event::{Event, Reason};
use crate::message::is_default;
use crate::quantity::Span;
use crate::spec::Idle;
use crate::summary::Summary;
use crate::task::Task;

/// How long an empty sandbox is kept for a Task that has no command.
const WITHOUT_COMMAND: Duration = Duration::from_secs(10);
/// Long enough to see that a Task which waits at its gateway does nothing else.
const WHILE_WAITING: Duration = Duration::from_millis(100);
const LOOKS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

/// What a Task that does nothing may still be in the middle of.
#[derive(Debug, Clone, Copy, Default)]
pub struct Circumstances {
    /// It waits for a model, an approval or another answer of ax's.
    pub waiting: bool,
    /// It has sent something to a host, and heard nothing since.
    pub unanswered: bool,
    pub has_processes: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Policy {
    idle: Idle,
    has_command: bool,
}

impl Policy {
    /// Nothing for a Task that is never taken for idle.
    pub fn of(idle: &Idle, has_command: bool) -> Option<Self> {
        (!is_default(idle) || !has_command).then(|| Self { idle: idle.clone(), has_command })
    }

    /// How long nothing must have happened for the Task to be frozen.
    pub fn freeze_after(&self, now: Circumstances) -> Option<Duration> {
        if now.waiting && !is_default(&self.idle) {
            return Some(WHILE_WAITING);
        }
        self.idle.freeze_after.as_ref().map(Span::duration)
    }

    /// The same for it to be suspended. An answer that is still to come would be lost, and would not wake it.
    pub fn suspend_after(&self, now: Circumstances) -> Option<Duration> {
        let by_default = (is_default(&self.idle) && !self.has_command && !now.has_processes).then_some(WITHOUT_COMMAND);
        self.idle.suspend_after.as_ref().map(Span::duration).or(by_default).filter(|_| !now.waiting && !now.unanswered)
    }

    /// The time between two looks at its processes.
    pub fn period(&self, now: Circumstances) -> Duration {
        let soonest = self.freeze_after(now).into_iter().chain(self.suspend_after(now)).min();
        soonest.map_or(LOOKS.1, |soonest| (soonest / 4).clamp(LOOKS.0, LOOKS.1))
    }
}

/// Whether a Task that does nothing will go on by itself, so that a suspension would lose its work. A server's timers do
/// not count: nearly every server has some, and a request wakes it.
pub fn has_work_ahead(has_timer: bool, is_server: bool) -> bool {
    has_timer && !is_server
}

/// Why a Task gives up its sandbox without having been suspended by anybody.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rest {
    Idle(Duration),
    /// It asked to sleep.
    Until(Timestamp),
}

impl Rest {
    /// It is woken at its deadline too, to be ended.
    pub(crate) fn event(self, summary: &Summary) -> Event {
        let (reason, message, until) = match self {
            Self::Idle(time) => {
                let ways = "a request, `ax ssh` or `ax resume` wakes it";
                (Reason::Idle, format!("nothing happened for {}; {ways}", Span::from(time)), None)
            }
            Self::Until(time) => (Reason::Sleeping, format!("until {time:.0}"), Some(time)),
        };
        Event::Waiting { reason, message, until: until.into_iter().chain(Task::deadline(summary)).min() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_awaits_an_answer_is_frozen_and_never_suspended() {
        let idle = Idle { freeze_after: "5s".parse().ok(), suspend_after: "5m".parse().ok() };
        let policy = Policy::of(&idle, true).unwrap();
        let times = |now| (policy.freeze_after(now), policy.suspend_after(now));
        let (quiet, seconds) = (Circumstances::default(), |count| Some(Duration::from_secs(count)));
        assert_eq!(times(quiet), (seconds(5), seconds(300)));
        assert_eq!(times(Circumstances { unanswered: true, ..quiet }), (seconds(5), None));
        assert_eq!(times(Circumstances { waiting: true, ..quiet }), (Some(WHILE_WAITING), None));
    }

    #[test]
    fn by_default_only_an_empty_sandbox_is_given_up() {
        assert_eq!(Policy::of(&Idle::default(), true), None);
        let (policy, empty) = (Policy::of(&Idle::default(), false).unwrap(), Circumstances::default());
        assert_eq!(policy.suspend_after(empty), Some(WITHOUT_COMMAND));
        assert_eq!(policy.suspend_after(Circumstances { has_processes: true, ..empty }), None);
        assert_eq!(policy.freeze_after(Circumstances { waiting: true, ..empty }), None);
    }
}
