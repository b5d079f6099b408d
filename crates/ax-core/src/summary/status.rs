//! A run's status, as clients are shown it.

use serde::{Deserialize, Serialize};

use super::{FILES_SAVED, SUSPENDED, ScheduleStatus, WORKSPACE_READY, empty_for_none};
use crate::Timestamp;
use crate::budget::{BudgetHolder, Spend};
use crate::event::BatchEvent::{AttemptEnded, BatchPlanned};
use crate::event::ConversationEvent::{TurnEnded, TurnStarted};
use crate::event::JobEvent::{Ended, Started};
use crate::event::SandboxEvent::Rewound;
use crate::event::TaskEvent::{OccurrenceEnded, Scored, Throttled, ThrottlingEnded};
use crate::event::{Agent, Entry, Event, Outcome, Reason};
use crate::id::Seq;
use crate::message::is_default;
use crate::model::{ModelName, Usage};
use crate::resource::{Condition, Kind, Metadata};
use crate::spec::TaskSpec;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Suspended,
    Completed,
    Failed,
    Terminating,
}

impl Phase {
    pub fn is_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// For a conversation, the phase, the reason and the times are those of its latest turn.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    #[serde(with = "empty_for_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Timestamp>,
    /// When a Sandbox's time to live runs out.
    #[serde(skip_serializing_if = "is_default")]
    pub expires_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Option<Box<ScheduleStatus>>,
    /// The latest `processes_lost` event of a Sandbox.
    #[serde(skip_serializing_if = "is_default")]
    pub processes_lost_at: Seq,
    /// The server of a cluster that holds the run. It is not stored: a request for one run looks it up.
    #[serde(skip_serializing_if = "is_default")]
    pub worker: String,
    /// How often a Task's command was started.
    #[serde(skip_serializing_if = "is_default")]
    pub attempts: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub agent: String,
    #[serde(skip_serializing_if = "is_default")]
    pub model: Option<ModelName>,
    #[serde(skip_serializing_if = "is_default")]
    pub pending_approval: Option<PendingApproval>,
    pub usage: Usage,
    #[serde(skip_serializing_if = "is_default")]
    pub model_calls: u64,
    #[serde(rename = "costUSD", skip_serializing_if = "is_default")]
    pub cost_usd: Option<f64>,
    /// The cost leaves out calls that had no price.
    #[serde(skip_serializing_if = "is_default")]
    pub cost_is_partial: bool,
    /// What other runs have spent of this run's budget.
    #[serde(skip_serializing_if = "is_default")]
    pub children_spend: Spend,
    /// For a fork, the run whose budget it draws on.
    #[serde(skip_serializing_if = "is_default")]
    pub shares_budget_with: Option<BudgetHolder>,
    /// How many forks were made to share this run's budget.
    #[serde(skip_serializing_if = "is_default")]
    pub forks_on_budget: u64,
    /// How many child Tasks it has created, or how many cases a batch has.
    #[serde(skip_serializing_if = "is_default")]
    pub children: u64,
    /// How far a batch has come.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<Progress>,
    /// What a verifier has given.
    #[serde(skip_serializing_if = "is_default")]
    pub score: Option<f64>,
    /// While an attempt's provider refuses its calls as too many, the time of the next try.
    #[serde(skip_serializing_if = "is_default")]
    pub throttled_until: Option<Timestamp>,
    /// How long an attempt has been made to wait for its provider, in all.
    #[serde(skip_serializing_if = "is_default")]
    pub throttled_milliseconds: u64,
    /// The conversation that this one is a sub-agent of, or the Task that this one is a child of.
    #[serde(skip_serializing_if = "is_default")]
    pub parent: String,
    #[serde(skip_serializing_if = "is_default")]
    pub forked_from: Option<ForkPoint>,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

/// The condition that says why a verifier gave no score.
const SCORED: &str = "Scored";

/// The attempts of a batch, and what came of those that have ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    pub attempts: u64,
    pub ended: u64,
    /// Those that have no score or, in a batch with no verifier, that did not complete.
    pub failed: u64,
    pub scored: u64,
    pub score_sum: f64,
}

impl Progress {
    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::Batch(BatchPlanned { cases, plan, .. }) => {
                let each = plan.as_ref().map_or(1, |plan| plan.attempts);
                *self = Self { attempts: cases.saturating_mul(each.into()), ..Self::default() };
            }
            Event::Batch(AttemptEnded { failed, score, .. }) => {
                self.ended += 1;
                self.failed += u64::from(*failed);
                self.scored += u64::from(score.is_some());
                // JSON has no infinity.
                self.score_sum = (self.score_sum + score.unwrap_or_default()).clamp(f64::MIN, f64::MAX);
            }
            _ => {}
        }
    }
}

impl Status {
    /// Why a verifier that exited has no score.
    pub fn score_failure(&self) -> Option<&str> {
        self.conditions.iter().find(|condition| condition.kind == SCORED).map(|failed| failed.message.as_str())
    }

    /// Keeps what the events of a batch and of its Tasks say.
    pub(super) fn note_batch(&mut self, event: &Event, time: Timestamp) {
        match event {
            Event::Batch(BatchPlanned { .. } | AttemptEnded { .. }) => {
                // Earlier versions kept no progress in a batch's summary.
                let first = Progress { attempts: self.children, ..Progress::default() };
                self.progress.get_or_insert(first).apply(event);
            }
            Event::Task(Scored { score: None, error }) => {
                self.set_condition(Condition::new(SCORED, false, Reason::Error, error), time);
            }
            Event::Task(Scored { score, .. }) => self.score = *score,
            Event::Task(Throttled { until }) => {
                let from = self.throttled_until.map_or(time, |earlier| earlier.max(time));
                let added = u64::try_from(until.duration_since(from).as_millis()).unwrap_or_default();
                self.throttled_milliseconds = self.throttled_milliseconds.saturating_add(added);
                self.throttled_until = Some(from.max(*until));
            }
            Event::Task(ThrottlingEnded) | Event::Job(Started) => self.throttled_until = None,
            _ => {}
        }
    }

    /// Whether nothing more happens until somebody acts.
    pub fn is_settled(&self) -> bool {
        let wakes_by_itself = matches!(self.reason, Some(Reason::Sleeping | Reason::Scheduled));
        self.phase.is_ended() || (self.phase == Phase::Suspended && !wakes_by_itself)
    }

    /// Why the latest try to suspend the running command failed.
    pub fn suspend_failure(&self) -> Option<&str> {
        self.conditions.iter().find(|condition| condition.kind == SUSPENDED).map(|failed| failed.message.as_str())
    }

    /// Whether a child that was created at this time may still matter to the run. Only a live schedule leaves children
    /// behind: those of its occurrences that have ended.
    pub fn may_use_child_from(&self, created: Timestamp) -> bool {
        let left_behind = self.schedule.as_ref().and_then(|schedule| schedule.last.as_ref()?.finished_at);
        self.phase.is_ended() || left_behind.is_none_or(|until| created > until)
    }

    /// Why the latest snapshot failed, if the run has not gone on from saved files since.
    pub fn snapshot_failure(&self) -> Option<&str> {
        self.conditions.iter().find(|condition| condition.kind == FILES_SAVED).map(|failed| failed.message.as_str())
    }

    pub(super) fn note_snapshots(&mut self, event: &Event, time: Timestamp) {
        match event {
            Event::SnapshotFailed { message } => {
                self.set_condition(Condition::new(FILES_SAVED, false, Reason::SnapshotFailed, message), time);
            }
            Event::SnapshotTaken { .. }
            | Event::Job(Started)
            | Event::Conversation(TurnStarted(_))
            | Event::Sandbox(Rewound(_))
            | Event::Forked(_) => {
                self.conditions.retain(|condition| condition.kind != FILES_SAVED);
            }
            _ => {}
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, reason: Option<Reason>, message: &str) {
        if self.phase != Phase::Terminating {
            (self.phase, self.reason, self.message) = (phase, reason, message.into());
        }
    }

    pub(super) fn end(&mut self, outcome: &Outcome, time: Timestamp) {
        let phase = if outcome.reason.is_some() { Phase::Failed } else { Phase::Completed };
        self.enter(phase, outcome.reason, &outcome.message);
        (self.finished_at, self.pending_approval) = (Some(time), None);
    }

    pub fn set_agent(&mut self, agent: &Agent) {
        self.agent = agent.id().into();
        self.model = agent.settings().map(|settings| settings.model.clone());
    }

    pub(super) fn note_preparation(&mut self, event: &Event, time: Timestamp) {
        let reason = match event {
            Event::Preparing { reference, message, .. } => {
                self.message = format!("{message}; see `ax logs -f {reference}`");
                Reason::Preparing
            }
            Event::Job(Ended(Outcome { reason: Some(reason), .. }))
            | Event::Task(OccurrenceEnded(Outcome { reason: Some(reason), .. }))
            | Event::Conversation(TurnEnded(Outcome { reason: Some(reason), .. }))
                if self.reason == Some(Reason::Preparing) =>
            {
                *reason
            }
            _ => return,
        };
        self.set_condition(Condition::new(WORKSPACE_READY, false, reason, ""), time);
    }

    pub(super) fn note_approval(&mut self, kind: Kind, entry: &Entry) {
        match (&entry.event, &mut self.pending_approval) {
            (Event::ApprovalRequested(question), pending) => {
                let (id, action, requested_at) = (question.id.clone(), question.question.clone(), entry.time);
                *pending = Some(PendingApproval { id, action, requested_at, request_seq: None, client_gone: false });
            }
            (Event::RequestHeld(_), Some(pending)) => pending.request_seq = Some(entry.seq),
            (Event::RequestWaiting { waiting }, Some(pending)) => pending.client_gone = !waiting,
            (Event::Interrupted | Event::Job(Started), Some(pending)) if kind.is_job() => pending.client_gone = true,
            _ => {}
        }
    }

    /// A Task's command runs on while one of its requests waits, and the reason says that it does.
    pub(super) fn enter_running(&mut self) {
        match self.pending_approval.as_ref().map(|pending| pending.action.clone()) {
            Some(action) => self.enter(Phase::Running, Some(Reason::AwaitingApproval), &action),
            None => self.enter(Phase::Running, None, ""),
        }
    }

    pub(super) fn set_condition(&mut self, mut condition: Condition, time: Timestamp) {
        condition.last_transition_time = Some(time);
        match self.conditions.iter_mut().find(|known| known.kind == condition.kind) {
            Some(known) if known.status == condition.status => {
                *known = Condition { last_transition_time: known.last_transition_time, ..condition };
            }
            Some(known) => *known = condition,
            None => self.conditions.push(condition),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingApproval {
    pub id: String,
    pub action: String,
    pub requested_at: Timestamp,
    /// For a request that the gateway holds, the `RequestHeld` event with the full request.
    #[serde(default, skip_serializing_if = "is_default")]
    pub request_seq: Option<Seq>,
    /// The request's client has hung up, so an answer takes effect only if the same request comes again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub client_gone: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForkPoint {
    pub name: String,
    pub seq: Seq,
}

/// A run as `ax get -o json` prints it. A conversation's `spec` has only the keys of a profile.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunDocument {
    pub api_version: String,
    pub kind: Kind,
    pub metadata: Metadata,
    pub spec: TaskSpec,
    pub status: Status,
}
