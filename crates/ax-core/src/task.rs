//! The decisions of a Task: when its command runs, and what follows from the way that it stopped.

mod recording;
mod schedule;

use serde::{Deserialize, Serialize};

pub use self::recording::{Match, Recording};
use crate::backoff::Backoff;
use crate::event::JobEvent::{Ended, Started};
use crate::event::TaskEvent::{
    ChildCreated, ConnectionOpened, Exited, Frozen, MemoryKept, MemoryLost, ModelAnswered, ModelRequested,
    OccurrenceEnded, OccurrencePlanned, OccurrenceStarted, ReplayDiverged, Replayed, RequestAnswered, RequestRepeated,
    RequestSent, Scored, StdinUsed, Superseded, SuspendFailed, Thawed, Throttled, ThrottlingEnded,
};
use crate::event::{Console, Event, Outcome, Reason, TaskEvent};
use crate::idle::AutoSuspend;
use crate::job::{self, Action, Interrupt, Job, cancelled};
use crate::quantity::Span;
use crate::refusal::Refusal;
use crate::spec::Recovery;
use crate::summary::{Need, Phase, Summary};
use crate::{Timestamp, later, output};

/// What a Task's log says beyond its [`Summary`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Task {
    pub job: Job,
    pub console: Console,
    /// How much of the log's limit on output is used.
    pub output_bytes: u64,
    pub frozen: bool,
    pub recording: Recording,
    stdin_used: bool,
    /// The next start restores the command's memory, so the command still has the input that it had read.
    restores: bool,
    /// How often the command has failed in a row, and been started again.
    retries: u32,
    /// An occurrence has had children, which the summary still counts.
    had_children: bool,
}

/// Why a command is no longer running.
#[derive(Debug, Clone, PartialEq)]
pub enum Stop {
    /// It ended by itself.
    Exited,
    /// It met a limit or a fault.
    Failed(Outcome),
    Interrupted(Interrupt),
    /// The Task is idle or has asked to sleep, so it gives up its sandbox.
    AutoSuspend(AutoSuspend),
}

impl Stop {
    /// Attributes the stop to the memory limit, for a sandbox in which the kernel has killed a process. A command that
    /// still exited with 0 has not failed. Under gVisor the kernel kills the whole sandbox.
    pub fn after_oom_kill(self, exit_code: Option<i32>) -> Self {
        let is_lost = matches!(&self, Self::Failed(outcome) if outcome.reason == Some(Reason::SandboxFailed));
        if !is_lost && (self != Self::Exited || exit_code == Some(0)) {
            return self;
        }
        let message = "it ran out of memory; raise resources.limits.memory (--memory)";
        Self::Failed(Outcome::failed(Reason::OomKilled, message))
    }
}

impl Task {
    pub(crate) fn new(console: Console) -> Self {
        Self { console, ..Self::default() }
    }

    pub(crate) fn apply(&mut self, event: &Event) {
        self.output_bytes += output::cost(event);
        self.job.apply(event);
        match event {
            Event::Task(event) => self.apply_own(event),
            Event::Job(Started) => {
                (self.stdin_used, self.frozen) = (std::mem::take(&mut self.restores) && self.stdin_used, false)
            }
            Event::Forked(_) => *self = Self { recording: std::mem::take(&mut self.recording), ..Self::default() },
            Event::Waiting { reason: Reason::BackOff, .. } => self.retries += 1,
            // The command has come to rest without failing.
            Event::Waiting { reason: Reason::Sleeping | Reason::Idle, .. } => self.retries = 0,
            Event::Job(Ended(_)) => self.job.has_children |= self.had_children,
            _ => {}
        }
    }

    fn apply_own(&mut self, event: &TaskEvent) {
        match event {
            StdinUsed => self.stdin_used = true,
            MemoryKept(_) => self.restores = true,
            Frozen { .. } => self.frozen = true,
            Thawed => self.frozen = false,
            ChildCreated { .. } => self.job.has_children = true,
            OccurrenceEnded(_) => {
                (self.retries, self.restores) = (0, false);
                self.had_children |= self.job.has_children;
            }
            // The recording keeps what these say.
            ModelRequested { .. }
            | ModelAnswered(_)
            | RequestSent(_)
            | RequestAnswered { .. }
            | RequestRepeated { .. }
            | ConnectionOpened { .. }
            | Replayed { .. }
            | ReplayDiverged { .. } => {}
            // The summary keeps what these say.
            SuspendFailed { .. } | MemoryLost { .. } | Superseded | Exited { .. } => {}
            Scored { .. }
            | Throttled { .. }
            | ThrottlingEnded
            | OccurrencePlanned { .. }
            | OccurrenceStarted { .. } => {}
        }
    }

    /// What to do while no command runs.
    pub fn next(&self, summary: &Summary, now: Timestamp) -> Action {
        self.next_by_schedule(summary, now).unwrap_or_else(|| self.job.next(summary, now, || self.interrupted(summary)))
    }

    /// Whether the log asks for the command to stop.
    pub fn must_stop(&self, summary: &Summary) -> bool {
        let has_diverged = self.recording.departure(false).is_some() && summary.status.phase == Phase::Running;
        has_diverged || self.job.must_stop(summary)
    }

    /// Whether `stop` is a suspension. A suspension lets requests in progress finish, and is abandoned if the files
    /// cannot be saved.
    pub fn suspends(&self, summary: &Summary, stop: &Stop) -> bool {
        let is_asked = *stop == Stop::Interrupted(Interrupt::Asked) && summary.spec.suspend;
        !self.job.is_over(summary) && (is_asked || matches!(stop, Stop::AutoSuspend(_)))
    }

    /// Whether the processes are to be saved for the next host, where the runtime can do that. A command that has read
    /// piped input does not outlast a drain: its client's connection ends, and it would take that for the input's end.
    pub fn keeps_memory(&self, summary: &Summary, stop: &Stop) -> bool {
        let is_handed_on = *stop == Stop::Interrupted(Interrupt::Drained) && !self.stdin_used;
        self.suspends(summary, stop) || (is_handed_on && !self.job.is_over(summary))
    }

    /// The events that end an attempt whose memory is kept.
    pub fn checkpointed(&self, summary: &Summary, stop: Stop, now: Timestamp) -> Vec<Event> {
        match stop {
            // This event starts the timeout of a batch's Task again, which the time without a server must not use up.
            Stop::Interrupted(Interrupt::Drained) if summary.attempt.is_some() && !self.must_stop(summary) => {
                vec![Event::Interrupted]
            }
            Stop::Interrupted(Interrupt::Drained) => vec![self.job.stopped_as_asked(summary)],
            stop => self.stopped(summary, stop, None, now),
        }
    }

    /// The events that get the command running for a request: none if it runs, or soon will.
    pub fn wake(summary: &Summary) -> Result<Vec<Event>, Refusal> {
        let status = &summary.status;
        match (status.phase, status.reason) {
            _ if summary.parallel.is_some() => Err(Refusal::Conflict("it is a batch; name one of its cases".into())),
            (Phase::Running, _) => Ok(Vec::new()),
            (Phase::Pending, _) if summary.need != Need::Resource => Ok(Vec::new()),
            (Phase::Suspended, Some(Reason::Idle | Reason::Sleeping | Reason::TaskSuspended)) => job::resume(summary),
            (phase, Some(reason)) if !phase.is_ended() => {
                Err(Refusal::Conflict(format!("it is {phase}, as {reason}: {}", status.message)))
            }
            (phase, _) => Err(Refusal::Conflict(format!("it is {phase}, and has no sandbox"))),
        }
    }

    /// The events that end an attempt. There is no exit code where the command never started.
    pub fn stopped(&self, summary: &Summary, stop: Stop, exit_code: Option<i32>, now: Timestamp) -> Vec<Event> {
        let departure = self.recording.departure(stop == Stop::Exited && exit_code == Some(0));
        let is_own_end = matches!(stop, Stop::Exited | Stop::Interrupted(Interrupt::Asked)) && !self.job.cancelled;
        let outcome = match stop {
            _ if is_own_end && self.job.over_budget.is_some() => return vec![self.job.stopped_as_asked(summary)],
            _ if is_own_end && let Some(departure) = departure => Outcome::failed(Reason::ReplayDiverged, departure),
            Stop::Exited if exit_code == Some(0) => Outcome::default(),
            Stop::Exited => Outcome::failed(Reason::Error, ""),
            Stop::Failed(outcome) => outcome,
            Stop::Interrupted(Interrupt::DeadlineExceeded) => job::deadline_exceeded(summary),
            _ if self.job.cancelled => cancelled(),
            Stop::AutoSuspend(_) if summary.spec.suspend => return vec![Event::waiting(Reason::TaskSuspended, "")],
            // No request may ever wake it, and it would hold up all later occurrences.
            Stop::AutoSuspend(AutoSuspend::Idle(time)) if summary.occurrence().is_some() => {
                Outcome::failed(Reason::Idle, format!("nothing happened for {}", Span::from(time)))
            }
            Stop::AutoSuspend(cause) => return vec![cause.event(summary)],
            Stop::Interrupted(Interrupt::Asked) => return vec![self.job.stopped_as_asked(summary)],
            Stop::Interrupted(Interrupt::Drained | Interrupt::Lost) => return self.interrupted(summary),
        };
        let last = match self.backoff(summary, &outcome) {
            Some(wait) => {
                let how = exit_code.map_or_else(|| outcome.message.clone(), |code| format!("exit code {code}"));
                let reason = outcome.reason.unwrap_or(Reason::Error);
                let message = format!("retry {} follows {reason}: {how}", self.retries + 1);
                Event::Waiting { reason: Reason::BackOff, message, until: Some(later(now, wait)) }
            }
            None => summary.ending(outcome),
        };
        exit_code.map(|exit_code| Event::Task(Exited { exit_code })).into_iter().chain([last]).collect()
    }

    fn backoff(&self, summary: &Summary, outcome: &Outcome) -> Option<std::time::Duration> {
        let may_pass = matches!(
            outcome.reason?,
            Reason::Error | Reason::OomKilled | Reason::ImagePullFailed | Reason::SandboxFailed
        );
        Backoff::from(summary.spec.retry.as_ref().filter(|_| may_pass && !self.job.cancelled)?).after(self.retries)
    }

    fn interrupted(&self, summary: &Summary) -> Vec<Event> {
        let why = match summary.spec.recovery {
            Recovery::Manual => "its recovery is manual",
            Recovery::Restart | Recovery::Replay if self.stdin_used => "the input that it had read is gone",
            Recovery::Restart | Recovery::Replay => return vec![Event::Interrupted],
        };
        let message = format!("the server stopped while the command ran, and {why}; `ax resume` runs it again");
        vec![Event::Interrupted, Event::waiting(Reason::Interrupted, message)]
    }
}

#[cfg(test)]
mod tests;
