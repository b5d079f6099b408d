//! The decisions of a Task: when its command runs, and what follows from the way that it stopped.

use crate::backoff::Backoff;
use crate::event::{Console, Event, Outcome, Reason};
use crate::idle::Rest;
use crate::refusal::Refusal;
use crate::replay::Recording;
use crate::resource::Tags;
use crate::spec::{Recovery, TaskSpec};
use crate::summary::{Need, Phase, Summary};
use crate::{Timestamp, later, output};

/// What a Task's log says beyond its [`Summary`].
#[derive(Debug, Clone, Default)]
pub struct Task {
    pub console: Console,
    /// How much of the log's limit on output is used.
    pub output_bytes: u64,
    pub(crate) cancelled: bool,
    pub frozen: bool,
    pub recording: Recording,
    /// What to log once the command has stopped, where that is for a budget.
    pub(crate) over_budget: Option<Event>,
    /// Whether it has children that may still run.
    pub has_children: bool,
    stdin_used: bool,
    /// The next start is no new attempt: the command has the input that it had read.
    goes_on: bool,
    retries: u32,
    posts: u32,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Log(Vec<Event>),
    /// Once the queue admits it: prepare, log `Started`, run the command, and log [`Task::stopped`].
    Execute,
    /// Cancel the children that still run, and log `ChildrenEnded`.
    EndChildren,
    Notify,
    Delete,
    Idle,
}

/// Why a command is no longer running.
#[derive(Debug, Clone, PartialEq)]
pub enum Stop {
    /// By itself.
    Exited,
    /// Because of a limit or a fault, which may be its own.
    Failed(Outcome),
    /// Because [`Task::must_stop`] said so.
    Asked,
    /// Because it has nothing to do for now.
    Rest(Rest),
    /// Because the server is stopping.
    Drained,
}

impl Task {
    pub(crate) fn new(console: Console) -> Self {
        Self { console, ..Self::default() }
    }

    pub(crate) fn apply(&mut self, event: &Event) {
        self.output_bytes += output::cost(event);
        self.over_budget = match event {
            Event::BudgetExhausted { message } => Some(Event::waiting(Reason::BudgetExceeded, message)),
            // The budget may have been raised already, which the next attempt finds out.
            Event::Updated { .. } => self.over_budget.take().map(|_| Event::Resumed),
            Event::Started => None,
            _ => self.over_budget.take(),
        };
        match event {
            Event::CancelRequested => self.cancelled = true,
            Event::ChildCreated { .. } => self.has_children = true,
            Event::BatchPlanned { .. } => (self.has_children, self.cancelled, self.posts) = (true, false, 0),
            Event::ChildrenEnded | Event::Imported => self.has_children = false,
            Event::StdinUsed => self.stdin_used = true,
            Event::Started => {
                (self.stdin_used, self.frozen) = (std::mem::take(&mut self.goes_on) && self.stdin_used, false)
            }
            Event::MemoryKept(_) => self.goes_on = true,
            Event::Frozen { .. } => self.frozen = true,
            Event::Thawed => self.frozen = false,
            Event::Forked(_) => *self = Self { recording: std::mem::take(&mut self.recording), ..Self::default() },
            Event::Waiting { reason: Reason::BackOff, .. } => self.retries += 1,
            Event::Notified { .. } => self.posts += 1,
            _ => {}
        }
    }

    /// What to do while no command runs.
    pub fn next(&self, summary: &Summary, now: Timestamp) -> Step {
        let due = matches!(summary.need, Need::Time(time) if time <= now);
        match summary.status.phase {
            Phase::Terminating => Step::Delete,
            Phase::Completed | Phase::Failed if self.has_children => Step::EndChildren,
            Phase::Completed | Phase::Failed if due || summary.need == Need::Driver => Step::Notify,
            Phase::Completed | Phase::Failed => Step::Idle,
            _ if self.cancelled => Step::Log(vec![Event::Ended(cancelled())]),
            Phase::Running => Step::Log(self.interrupted(summary)),
            Phase::Pending | Phase::Suspended if due => Step::Log(vec![Event::Resumed]),
            Phase::Pending if summary.need == Need::Room => match Self::deadline(summary) {
                Some(deadline) if deadline <= now => Step::Log(vec![Event::Ended(Self::too_late(summary))]),
                _ => Step::Execute,
            },
            Phase::Pending | Phase::Suspended => Step::Idle,
        }
    }

    pub fn must_stop(&self, summary: &Summary) -> bool {
        let is_halted = self.over_budget.is_some() || self.recording.departure(false).is_some();
        let is_halted = is_halted && summary.status.phase == Phase::Running;
        is_halted || self.cancelled || summary.spec.suspend || summary.status.phase == Phase::Terminating
    }

    /// Whether `stop` is a suspension, which waits for requests and is called off if the files cannot be saved.
    pub fn suspends(&self, summary: &Summary, stop: &Stop) -> bool {
        !self.is_over(summary) && (matches!(stop, Stop::Rest(_)) || (*stop == Stop::Asked && summary.spec.suspend))
    }

    /// Whether the command is to stop for another cause than a suspension.
    pub fn is_over(&self, summary: &Summary) -> bool {
        self.cancelled || self.over_budget.is_some() || summary.status.phase == Phase::Terminating
    }

    /// The events that get the command running for a request: none if it runs, or soon will.
    pub fn wake(summary: &Summary) -> Result<Vec<Event>, Refusal> {
        let status = &summary.status;
        match (status.phase, status.reason) {
            _ if summary.parallel.is_some() => Err(Refusal::Conflict("it is a batch; name one of its cases".into())),
            (Phase::Running, _) => Ok(Vec::new()),
            (Phase::Pending, _) if summary.need != Need::Resource => Ok(Vec::new()),
            (Phase::Suspended, Some(Reason::Idle | Reason::Sleeping | Reason::TaskSuspended)) => Self::resume(summary),
            (phase, Some(reason)) if !phase.is_ended() => {
                Err(Refusal::Conflict(format!("it is {phase}, as {reason}: {}", status.message)))
            }
            (phase, _) => Err(Refusal::Conflict(format!("it is {phase}, and has no sandbox"))),
        }
    }

    pub fn deadline(summary: &Summary) -> Option<Timestamp> {
        Some(later(summary.status.started_at?, summary.spec.profile.budget.timeout.as_ref()?.duration()))
    }

    pub fn too_late(summary: &Summary) -> Outcome {
        let timeout = summary.spec.profile.budget.timeout.as_ref().map(ToString::to_string).unwrap_or_default();
        Outcome::failed(Reason::DeadlineExceeded, format!("still not done after its timeout of {timeout}"))
    }

    /// The events that end an attempt. There is no exit code where the command never started.
    pub fn stopped(&self, summary: &Summary, stop: Stop, exit_code: Option<i32>, now: Timestamp) -> Vec<Event> {
        let departure = self.recording.departure(stop == Stop::Exited && exit_code == Some(0));
        let outcome = match stop {
            Stop::Exited | Stop::Asked if !self.cancelled && self.over_budget.is_some() => {
                return self.over_budget.clone().into_iter().collect();
            }
            Stop::Exited | Stop::Asked if !self.cancelled && departure.is_some() => {
                Outcome::failed(Reason::ReplayDiverged, departure.unwrap_or_default())
            }
            Stop::Exited if exit_code == Some(0) => Outcome::default(),
            Stop::Exited => Outcome::failed(Reason::Error, ""),
            Stop::Failed(outcome) => outcome,
            _ if self.cancelled => cancelled(),
            Stop::Asked | Stop::Rest(_) if summary.spec.suspend => {
                return vec![Event::waiting(Reason::TaskSuspended, "")];
            }
            Stop::Rest(rest) => return vec![rest.event(summary)],
            Stop::Asked => return vec![Event::Resumed],
            Stop::Drained => return self.interrupted(summary),
        };
        let last = match self.backoff(summary, &outcome) {
            Some(wait) => {
                let how = exit_code.map_or_else(|| outcome.message.clone(), |code| format!("exit code {code}"));
                let reason = outcome.reason.unwrap_or(Reason::Error);
                let message = format!("retry {} follows {reason}: {how}", self.retries + 1);
                Event::Waiting { reason: Reason::BackOff, message, until: Some(later(now, wait)) }
            }
            None => Event::Ended(outcome),
        };
        exit_code.map(|exit_code| Event::Exited { exit_code }).into_iter().chain([last]).collect()
    }

    fn backoff(&self, summary: &Summary, outcome: &Outcome) -> Option<std::time::Duration> {
        let may_pass = matches!(
            outcome.reason?,
            Reason::Error | Reason::OomKilled | Reason::ImagePullFailed | Reason::SandboxFailed
        );
        Backoff::from(summary.spec.retry.as_ref().filter(|_| may_pass && !self.cancelled)?).after(self.retries)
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

    pub fn notified(&self, error: Option<String>, now: Timestamp) -> Event {
        let wait = error.as_ref().and_then(|_| Backoff::NOTIFY.after(self.posts));
        Event::Notified { error, retry_at: wait.map(|wait| later(now, wait)) }
    }

    pub(crate) fn resume(summary: &Summary) -> Result<Vec<Event>, Refusal> {
        let mut events = Self::set_suspend(summary, false)?;
        if matches!(
            summary.status.reason,
            Some(
                Reason::Interrupted
                    | Reason::Imported
                    | Reason::Idle
                    | Reason::Sleeping
                    | Reason::BackOff
                    | Reason::BudgetExceeded
                    | Reason::CredentialMissing
            )
        ) {
            events.push(Event::Resumed);
        }
        Ok(events)
    }

    /// The events that apply a manifest to a Task that exists: none if it says the same.
    pub fn update(summary: &Summary, tags: &Tags, spec: &TaskSpec) -> Result<Vec<Event>, Refusal> {
        let status = &summary.status;
        if status.phase == Phase::Terminating {
            return Err(Refusal::Conflict("it is being deleted; apply it again once it is gone".into()));
        }
        TaskSpec::check_change(&summary.spec, spec, status.attempts > 0 || status.phase.is_ended())
            .map_err(Refusal::Conflict)?;
        let is_same = summary.tags == *tags && summary.spec == *spec;
        Ok(Vec::from_iter((!is_same).then(|| Event::Updated { tags: tags.clone(), spec: Box::new(spec.clone()) })))
    }

    pub fn set_suspend(summary: &Summary, suspend: bool) -> Result<Vec<Event>, Refusal> {
        if summary.status.phase.is_ended() {
            return Err(Refusal::Conflict(format!("it has ended, as {}; start a new Task", summary.status.phase)));
        }
        let spec = Box::new(TaskSpec { suspend, ..summary.spec.clone() });
        let update = Event::Updated { tags: summary.tags.clone(), spec };
        Ok((summary.spec.suspend != suspend).then_some(update).into_iter().collect())
    }
}

fn cancelled() -> Outcome {
    Outcome::failed(Reason::Cancelled, "")
}

#[cfg(test)]
mod tests;
