//! What a Task and a batch have in common. Both are jobs: they wait in the queue, run to one outcome, end their
//! children and post to a webhook.

use serde::{Deserialize, Serialize};

use crate::backoff::Backoff;
use crate::event::JobEvent::{BudgetExhausted, ChildrenEnded, Ended, ModelChosen, Notified, RecordingChosen, Started};
use crate::event::TaskEvent::OccurrenceEnded;
use crate::event::{Event, Outcome, Reason};
use crate::refusal::Refusal;
use crate::resource::Tags;
use crate::spec::TaskSpec;
use crate::summary::{Need, Phase, Summary};
use crate::{Timestamp, later};

/// What the log of a Task or a batch says about its life, beyond its [`Summary`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub(crate) cancelled: bool,
    /// Set while the job must stop because a budget is used up. It holds the event to log once the job has stopped.
    pub(crate) over_budget: Option<Event>,
    /// Whether it has child Tasks or cases that may still run.
    pub has_children: bool,
    /// How often its webhook has been tried.
    pub(crate) posts: u32,
}

/// What the driver of a Task or a batch does next.
#[derive(Debug, PartialEq)]
pub enum Action {
    Log(Vec<Event>),
    /// Once the queue admits it: log `Started`, do the work, and log how that stopped.
    Start,
    /// Cancel the children that still run, and log `ChildrenEnded`.
    EndChildren,
    /// Post the outcome to the webhook, and log [`Job::notified`].
    Notify,
    Idle,
}

/// Why work that is under way is stopped from outside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interrupt {
    /// The log says so: it was cancelled, suspended or deleted, or its budget is used up.
    Asked,
    /// Its [`Summary::deadline`] has passed.
    DeadlineExceeded,
    /// The server is stopping.
    Drained,
    /// Its sandbox has ended by itself, with no command of its own to blame.
    Lost,
}

impl Job {
    pub(crate) fn apply(&mut self, event: &Event) {
        self.over_budget = match event {
            Event::Job(BudgetExhausted { message }) => Some(Event::waiting(Reason::BudgetExceeded, message)),
            // The budget may have been raised already, which the next attempt finds out.
            Event::Updated { .. } => self.over_budget.take().map(|_| Event::Resumed),
            Event::Job(Started) | Event::Task(OccurrenceEnded(_)) => None,
            _ => self.over_budget.take(),
        };
        match event {
            Event::Job(event) => match event {
                ChildrenEnded => self.has_children = false,
                Notified { .. } => self.posts += 1,
                // The summary, the state or `over_budget` keeps what these say.
                Started | ModelChosen(_) | RecordingChosen(_) | BudgetExhausted { .. } | Ended(_) => {}
            },
            Event::CancelRequested => self.cancelled = true,
            Event::Imported => self.has_children = false,
            _ => {}
        }
    }

    /// What to do while no work is under way. `after_crash` gives the events for work that the log shows as running.
    pub(crate) fn next(&self, summary: &Summary, now: Timestamp, after_crash: impl FnOnce() -> Vec<Event>) -> Action {
        let due = matches!(summary.need, Need::Time(time) if time <= now);
        match summary.status.phase {
            Phase::Terminating => Action::Idle,
            Phase::Completed | Phase::Failed if self.has_children => Action::EndChildren,
            Phase::Completed | Phase::Failed if due || summary.need == Need::Driver => Action::Notify,
            Phase::Completed | Phase::Failed => Action::Idle,
            _ if self.cancelled => Action::Log(vec![Event::Job(Ended(cancelled()))]),
            Phase::Running => Action::Log(after_crash()),
            Phase::Pending | Phase::Suspended if due => Action::Log(vec![Event::Resumed]),
            Phase::Pending if summary.need == Need::Admission => match summary.deadline() {
                Some(deadline) if deadline <= now => Action::Log(vec![summary.ending(deadline_exceeded(summary))]),
                _ => Action::Start,
            },
            Phase::Pending | Phase::Suspended => Action::Idle,
        }
    }

    /// Whether the log asks for its work to stop.
    pub(crate) fn must_stop(&self, summary: &Summary) -> bool {
        let is_over_budget = self.over_budget.is_some() && summary.status.phase == Phase::Running;
        is_over_budget || self.cancelled || summary.spec.suspend || summary.status.phase == Phase::Terminating
    }

    /// Whether its work is to stop for another cause than a suspension.
    pub fn is_over(&self, summary: &Summary) -> bool {
        self.cancelled || self.over_budget.is_some() || summary.status.phase == Phase::Terminating
    }

    /// The event that follows once work has stopped because the log asked it to.
    pub(crate) fn stopped_as_asked(&self, summary: &Summary) -> Event {
        match &self.over_budget {
            _ if self.cancelled => Event::Job(Ended(cancelled())),
            Some(event) => event.clone(),
            None if summary.spec.suspend => Event::waiting(Reason::TaskSuspended, ""),
            None => Event::Resumed,
        }
    }

    /// The event for one try of the webhook. After a failure it says when the next try is due, if there is one.
    pub fn notified(&self, error: Option<String>, now: Timestamp) -> Event {
        let wait = error.as_ref().and_then(|_| Backoff::NOTIFY.after(self.posts));
        Event::Job(Notified { error, retry_at: wait.map(|wait| later(now, wait)) })
    }
}

pub(crate) fn deadline_exceeded(summary: &Summary) -> Outcome {
    if summary.status.expires_at.is_some() && summary.status.expires_at == summary.deadline() {
        return Outcome { message: "its time to live ran out".into(), ..Outcome::default() };
    }
    let timeout = summary.spec.profile.budget.timeout.as_ref().map(ToString::to_string).unwrap_or_default();
    Outcome::failed(Reason::DeadlineExceeded, format!("still not done after its timeout of {timeout}"))
}

pub(crate) fn cancelled() -> Outcome {
    Outcome::failed(Reason::Cancelled, "")
}

pub(crate) fn resume(summary: &Summary) -> Result<Vec<Event>, Refusal> {
    let mut events = set_suspend(summary, false)?;
    // A paused Sandbox whose processes are only stopped still has its host, and must not queue for another.
    if summary.status.phase != Phase::Running
        && matches!(
            summary.status.reason,
            Some(
                Reason::Interrupted
                    | Reason::Imported
                    | Reason::Forked
                    | Reason::Idle
                    | Reason::Paused
                    | Reason::Sleeping
                    | Reason::BackOff
                    | Reason::BudgetExceeded
                    | Reason::CredentialMissing
            )
        )
    {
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
        return Err(Refusal::Conflict(format!(
            "it has ended, as {}; start a new one, or fork it",
            summary.status.phase
        )));
    }
    let paused = suspend && summary.spec.paused;
    Ok(set_spec(summary, TaskSpec { suspend, paused, ..summary.spec.clone() }))
}

pub(crate) fn set_spec(summary: &Summary, spec: TaskSpec) -> Vec<Event> {
    Vec::from_iter((summary.spec != spec).then(|| Event::Updated { tags: summary.tags.clone(), spec: spec.into() }))
}
