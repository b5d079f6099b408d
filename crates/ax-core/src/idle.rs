//! When a Task that does nothing is frozen, and when it gives up its sandbox.

use std::time::Duration;

use crate::Timestamp;
use crate::event::{Event, Reason};

use crate::message::is_default;
use crate::quantity::Span;
use crate::spec::Idle;
use crate::summary::Summary;

/// How long an empty sandbox is kept for a Task that has no command.
const WITHOUT_COMMAND: Duration = Duration::from_secs(10);
/// This is long enough to tell that a Task which waits at its gateway is doing nothing else.
const WHILE_WAITING: Duration = Duration::from_millis(100);
/// How long a conversation keeps a sandbox that nobody uses.
pub const LINGER: Duration = Duration::from_secs(5);
/// How long the sandbox is kept if it holds state that the next turn may need.
const LINGER_WITH_STATE: Duration = Duration::from_secs(600);
/// The defaults of a Sandbox's `idle`.
const SANDBOX_FREEZES: Duration = Duration::from_secs(2);
const SANDBOX_SUSPENDS: Duration = Duration::from_secs(60);
const LOOKS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

/// What a Task that shows no activity may still be waiting for.
#[derive(Debug, Clone, Copy, Default)]
pub struct IdleState {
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
    /// The ports of its Gateway's listeners. A request to one of them wakes the Task.
    listeners: Vec<u16>,
    /// It is not suspended while any process is left.
    spares_processes: bool,
}

impl Policy {
    /// Returns None for a Task that is never treated as idle.
    pub fn of(idle: &Idle, has_command: bool, listeners: &[u16]) -> Option<Self> {
        (!is_default(idle) || !has_command).then(|| Self {
            idle: idle.clone(),
            has_command,
            listeners: listeners.into(),
            spares_processes: false,
        })
    }

    /// A Sandbox always rests when it is idle, and loses no process to that.
    pub fn of_sandbox(idle: &Idle) -> Self {
        let idle = Idle {
            freeze_after: idle.freeze_after.clone().or(Some(SANDBOX_FREEZES.into())),
            suspend_after: idle.suspend_after.clone().or(Some(SANDBOX_SUSPENDS.into())),
        };
        Self { idle, has_command: false, listeners: Vec::new(), spares_processes: true }
    }

    /// How long nothing must have happened for the Task to be frozen.
    pub fn freeze_after(&self, now: IdleState) -> Option<Duration> {
        if now.waiting && !is_default(&self.idle) {
            return Some(WHILE_WAITING);
        }
        self.idle.freeze_after.as_ref().map(Span::duration)
    }

    /// How long nothing must have happened for the Task to be suspended. None while it awaits an answer, which would be
    /// lost and would not wake it.
    pub fn suspend_after(&self, now: IdleState) -> Option<Duration> {
        let by_default = (is_default(&self.idle) && !self.has_command && !now.has_processes).then_some(WITHOUT_COMMAND);
        self.idle
            .suspend_after
            .as_ref()
            .map(Span::duration)
            .or(by_default)
            .filter(|_| !(now.waiting || now.unanswered || (self.spares_processes && now.has_processes)))
    }

    /// How often to check the Task's processes for activity.
    pub fn period(&self, now: IdleState) -> Duration {
        let soonest = self.freeze_after(now).into_iter().chain(self.suspend_after(now)).min();
        soonest.map_or(LOOKS.1, |soonest| (soonest / 4).clamp(LOOKS.0, LOOKS.1))
    }

    /// Whether a Task that does nothing will go on by itself, so that a suspension would lose its work. The timers of a
    /// server that a request can wake do not count, since nearly every server has some.
    pub fn has_work_ahead(&self, has_timer: bool, listening_on: &[u16]) -> bool {
        has_timer && !listening_on.iter().any(|port| self.listeners.contains(port))
    }
}

/// Whether a conversation with nothing to do keeps its sandbox for another [`LINGER`]. It `has_state` while a process
/// that a tool call started is running, or once an MCP server has been called.
pub fn conversation_keeps_sandbox(is_visited: bool, has_state: bool, unused_for: Duration) -> bool {
    is_visited || (has_state && unused_for < LINGER_WITH_STATE)
}

/// Why a Task gives up its sandbox without having been suspended by anybody.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AutoSuspend {
    Idle(Duration),
    /// It asked to sleep.
    Until(Timestamp),
    /// It is paused, and has no process, or has all of them in a checkpoint.
    Paused,
}

impl AutoSuspend {
    /// The event that suspends the Task. The Task also wakes at its deadline, so that it can be ended on time.
    pub(crate) fn event(self, summary: &Summary) -> Event {
        let (reason, message, until) = match self {
            Self::Idle(time) => {
                let ways = "a request, `ax ssh` or `ax resume` wakes it";
                (Reason::Idle, format!("nothing happened for {}; {ways}", Span::from(time)), None)
            }
            Self::Until(time) => (Reason::Sleeping, format!("until {time:.0}"), Some(time)),
            Self::Paused if summary.spec.paused => (Reason::Paused, String::new(), None),
            Self::Paused => return Event::Resumed,
        };
        Event::Waiting { reason, message, until: until.into_iter().chain(summary.deadline()).min() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_awaits_an_answer_is_frozen_and_never_suspended() {
        let idle = Idle { freeze_after: "5s".parse().ok(), suspend_after: "5m".parse().ok() };
        let policy = Policy::of(&idle, true, &[]).unwrap();
        let times = |now| (policy.freeze_after(now), policy.suspend_after(now));
        let (quiet, seconds) = (IdleState::default(), |count| Some(Duration::from_secs(count)));
        assert_eq!(times(quiet), (seconds(5), seconds(300)));
        assert_eq!(times(IdleState { unanswered: true, ..quiet }), (seconds(5), None));
        assert_eq!(times(IdleState { waiting: true, ..quiet }), (Some(WHILE_WAITING), None));
    }

    #[test]
    fn a_timer_is_work_unless_the_task_listens_where_a_request_would_wake_it() {
        let policy = Policy::of(&Idle { suspend_after: "5m".parse().ok(), ..Idle::default() }, true, &[8080]).unwrap();
        assert!(policy.has_work_ahead(true, &[]) && policy.has_work_ahead(true, &[9229]));
        assert!(!policy.has_work_ahead(true, &[9229, 8080]) && !policy.has_work_ahead(false, &[]));
    }

    #[test]
    fn by_default_only_an_empty_sandbox_is_given_up() {
        assert_eq!(Policy::of(&Idle::default(), true, &[]), None);
        let (policy, empty) = (Policy::of(&Idle::default(), false, &[]).unwrap(), IdleState::default());
        assert_eq!(policy.suspend_after(empty), Some(WITHOUT_COMMAND));
        assert_eq!(policy.suspend_after(IdleState { has_processes: true, ..empty }), None);
        assert_eq!(policy.freeze_after(IdleState { waiting: true, ..empty }), None);
    }
}
