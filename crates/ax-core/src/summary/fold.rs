//! How each event changes a summary.

use super::{
    BATCH_LABEL, DISK_FULL, ForkPoint, MEMORY_KEPT, Need, PendingApproval, Phase, SUPERSEDED_LABEL, SUSPENDED,
    ScheduleStatus, Status, Summary, VERIFIER_LABEL,
};
use crate::event::BatchEvent::BatchPlanned;
use crate::event::ConversationEvent::{
    AgentCalled, AgentOutput, AgentReturned, CallFailed, ChildOutput, ChildStarted, ModelCalled, SkillsFound,
    SleepEnded, SleepStarted, StepFinished, StepStarted, ToolFinished, ToolImages, ToolStarted, ToolsListed, TurnEnded,
    TurnStarted,
};
use crate::event::JobEvent::{ChildrenEnded, Ended, ModelChosen, Notified, Started};
use crate::event::SandboxEvent::{
    CommandFinished, CommandStarted, Extended, FilesEdited, MemorySaved, ProcessesLost, ProcessesStopped, Rewound,
};
use crate::event::TaskEvent::{
    ChildCreated, ConnectionOpened, Exited, Frozen, MemoryKept, MemoryLost, OccurrenceEnded, OccurrencePlanned,
    OccurrenceStarted, Replayed, RequestAnswered, RequestSent, StdinUsed, Superseded, SuspendFailed, Thawed,
};
use crate::event::{Agent, Asker, Entry, Event, Reason};
use crate::id::Seq;
use crate::resource::{Condition, Kind};
use crate::{Timestamp, later};

impl Summary {
    /// Whether `event` can change a summary. The most frequent events cannot, which spares the store a write for each.
    pub fn is_affected_by(event: &Event) -> bool {
        !matches!(
            event,
            Event::Created(_)
                | Event::FilesChanged { .. }
                | Event::Synced { .. }
                | Event::Output { .. }
                | Event::OutputStored(_)
                | Event::OutputDropped { .. }
                | Event::Egress { .. }
                | Event::ApprovalUsed { .. }
                | Event::Sandbox(CommandStarted(_) | CommandFinished(_) | FilesEdited(_))
                | Event::Task(
                    StdinUsed | RequestSent(_) | RequestAnswered { .. } | ConnectionOpened { .. } | Replayed { .. }
                )
                | Event::Conversation(
                    AgentOutput { .. }
                        | AgentReturned { .. }
                        | ToolsListed(_)
                        | SkillsFound(_)
                        | ToolImages { .. }
                        | ToolStarted { .. }
                        | ToolFinished { .. }
                        | ChildStarted { .. }
                        | ChildOutput { .. }
                        | StepStarted { .. }
                        | StepFinished { .. }
                )
        )
    }

    pub fn apply(&mut self, entry: &Entry) {
        if !Self::is_affected_by(&entry.event) {
            return;
        }
        self.note_grants(&entry.event);
        self.note_sharing(&entry.event);
        self.note_schedule(entry);
        self.note_memory(&entry.event, entry.time);
        self.note_saved_memory(entry);
        let (status, time) = (&mut self.status, entry.time);
        status.charge(&entry.event);
        status.note_approval(self.kind, entry);
        status.note_snapshots(&entry.event, time);
        status.note_preparation(&entry.event, time);
        status.note_batch(&entry.event, time);
        // An interrupted preparation stage starts over with its full timeout. So does a batch's Task, whose score must not
        // depend on how long a server was away or a budget was used up.
        let starts_over = match entry.event {
            Event::Interrupted => self.attempt.is_some() || (self.stage.is_some() && self.kind.is_job()),
            Event::Waiting { reason: Reason::BudgetExceeded, .. } => self.attempt.is_some(),
            _ => false,
        };
        status.started_at.take_if(|_| starts_over);
        match &entry.event {
            Event::Forked(fork) => {
                let (agent, model, mut conditions) = (status.agent.clone(), status.model.take(), Vec::new());
                if self.kind.is_job() {
                    conditions = std::mem::take(&mut status.conditions);
                    conditions.retain(|condition| condition.kind != "Notified");
                }
                *status = Status { agent, model, conditions, ..Status::default() };
                status.forked_from = Some(ForkPoint { name: fork.source.clone(), seq: Seq(entry.seq.0 - 1) });
                if let Some(agent) = &fork.agent {
                    status.set_agent(agent);
                }
                status.enter(Phase::Completed, None, "");
                (self.created, self.tags, self.parent, self.need) = (time, fork.tags.clone(), None, Need::Nothing);
                (self.draws_on, self.stage, self.attempt, self.parallel) = (None, None, None, None);
                self.lineage.clone_from(&fork.lineage);
                self.idempotency_key.clone_from(&fork.idempotency_key);
                if let Some(spec) = &fork.spec {
                    self.spec.clone_from(spec);
                }
                self.start_ttl();
                if self.kind == Kind::Sandbox {
                    self.wait(Reason::Forked, "its first call starts it", None);
                } else if self.kind == Kind::Task {
                    self.proceed();
                } else if fork.mid_turn {
                    self.wait(Reason::Forked, "forked within a turn; resume it, or start another turn", None);
                }
            }
            Event::Imported if status.phase.is_ended() => self.need = Need::Nothing,
            Event::Imported => {
                (status.phase, status.pending_approval, status.children) = (Phase::Pending, None, 0);
                self.wait(Reason::Imported, "imported unfinished; resume it to go on", None);
            }
            Event::Updated { tags, spec } => {
                self.set_paused(spec.paused, time);
                (self.tags, self.spec) = (tags.clone(), (**spec).clone());
                let status = &self.status;
                match (status.phase, status.reason) {
                    (Phase::Suspended, Some(Reason::BudgetExceeded))
                        if self.kind.is_job() && !self.is_out_of_own_budget() =>
                    {
                        self.proceed();
                    }
                    (Phase::Suspended, Some(Reason::Scheduled | Reason::BudgetExceeded))
                        if status.schedule.is_some() =>
                    {
                        self.wait_for_schedule();
                    }
                    (Phase::Suspended, Some(Reason::Idle | Reason::Sleeping)) if spec.suspend || spec.paused => {
                        self.proceed();
                    }
                    (Phase::Pending, Some(Reason::BackOff)) if !spec.suspend => {}
                    (Phase::Pending, _)
                    | (Phase::Suspended, Some(Reason::TaskSuspended | Reason::Paused | Reason::Scheduled)) => {
                        self.proceed()
                    }
                    _ => {}
                }
            }
            Event::Waiting { reason, message, until } => self.wait(*reason, message, *until),
            Event::Conversation(AgentCalled { .. }) | Event::Interrupted if status.reason == Some(Reason::Sleeping) => {
            }
            Event::Resumed
            | Event::Interrupted
            | Event::Conversation(SleepEnded | ModelCalled | AgentCalled { .. }) => {
                self.proceed();
            }
            Event::Task(OccurrencePlanned { .. }) => self.wait_for_schedule(),
            Event::Task(OccurrenceStarted { .. }) => self.proceed(),
            // Even a Task that is to be suspended needs a driver first, which ends its children.
            Event::Task(OccurrenceEnded(_)) => self.wait(Reason::Scheduled, "", None),
            Event::DiskFull => status.enter(status.phase, Some(Reason::DiskFull), DISK_FULL),
            Event::DiskFreed if status.phase == Phase::Running => status.enter_running(),
            Event::DiskFreed => self.proceed(),
            Event::OutputReleased { through, .. } => self.output_released = *through,
            Event::Task(Superseded) => self.supersede(),
            Event::Sandbox(ProcessesLost) => status.processes_lost_at = entry.seq,
            Event::Sandbox(Extended { until }) => self.expire_at(Some(*until)),
            Event::Sandbox(ProcessesStopped) => status.enter(Phase::Running, Some(Reason::Paused), ""),
            Event::CancelRequested => self.need = Need::Driver,
            Event::DeleteRequested => status.enter(Phase::Terminating, None, ""),
            Event::Prepared(preparation) => {
                preparation.conditions.iter().for_each(|condition| status.set_condition(condition.clone(), time));
            }
            Event::Job(Started) => {
                status.enter_running();
                status.conditions.retain(|condition| condition.kind != SUSPENDED);
                status.started_at.get_or_insert(time);
                (status.attempts, status.exit_code, self.need) = (status.attempts + 1, None, Need::Driver);
            }
            Event::Task(Frozen { waiting }) if (status.phase, status.reason) == (Phase::Running, None) => {
                let why = if *waiting { "it waits for an answer at its gateway" } else { "it is idle" };
                status.enter(Phase::Running, Some(Reason::Frozen), why);
            }
            Event::Task(Thawed) if status.reason == Some(Reason::Frozen) => status.enter(Phase::Running, None, ""),
            Event::Task(SuspendFailed { message }) => {
                status.set_condition(Condition::new(SUSPENDED, false, Reason::SnapshotFailed, message), time);
                self.spec.suspend = false;
                self.set_paused(false, time);
            }
            Event::Task(Exited { exit_code }) => status.exit_code = Some(*exit_code),
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => {
                status.end(outcome, time);
                self.need =
                    if self.spec.notify.is_some() || status.children > 0 { Need::Driver } else { Need::Nothing };
            }
            Event::Task(ChildCreated { .. }) => status.children += 1,
            Event::Batch(BatchPlanned { cases, parallel, .. }) => {
                (status.children, status.finished_at, self.parallel) = (*cases, None, Some(*parallel));
                self.proceed();
            }
            Event::Job(ChildrenEnded) if status.schedule.is_some() && !status.phase.is_ended() => {}
            Event::Job(ChildrenEnded) if self.spec.notify.is_none() => self.need = Need::Nothing,
            Event::Job(Notified { error, retry_at }) => {
                let reason = if error.is_some() { "PostFailed" } else { "Posted" };
                let message = error.clone().unwrap_or_default();
                status.set_condition(Condition::new("Notified", error.is_none(), reason, message), time);
                self.need = retry_at.map_or(Need::Nothing, Need::Time);
            }
            Event::Conversation(TurnStarted(start)) => {
                status.set_agent(&start.agent);
                (status.started_at, status.finished_at, status.pending_approval) = (Some(time), None, None);
                self.proceed();
            }
            Event::Job(ModelChosen(settings)) => status.model = Some(settings.model.clone()),
            Event::Conversation(CallFailed { error, .. }) if status.phase == Phase::Running => {
                status.enter(Phase::Running, Some(Reason::BackOff), error);
            }
            Event::ApprovalRequested(_) if self.kind.is_job() => status.enter_running(),
            Event::ApprovalRequested(question) => {
                self.wait(Reason::AwaitingApproval, &question.question, None);
                // A command waits for the answer, so after a crash a driver has to log that it is gone.
                if matches!(question.asker, Asker::Request { .. }) {
                    self.need = Need::Driver;
                }
            }
            Event::ApprovalDecided { .. } => {
                status.pending_approval = None;
                if !self.kind.is_job() {
                    self.proceed();
                } else if status.phase == Phase::Running {
                    status.enter(Phase::Running, None, "");
                }
            }
            Event::Conversation(SleepStarted { until, .. }) => {
                self.wait(Reason::Sleeping, &format!("until {until:.0}"), Some(*until))
            }
            _ => {}
        }
        if self.status.phase == Phase::Terminating {
            self.need = Need::Driver;
        }
        if self.kind.is_job() {
            self.set_ready(time);
        }
    }

    pub(super) fn note_saved_memory(&mut self, Entry { seq, time, event, .. }: &Entry) {
        self.saved_memory.retain(|(_, saved)| *time < saved.until);
        match event {
            Event::Sandbox(MemorySaved(saved)) => self.saved_memory.push((*seq, **saved)),
            Event::Forked(_) | Event::Imported => self.saved_memory.clear(),
            _ => {}
        }
    }

    /// A run restores its memory at most once. A fork inherits none: a live one is given its own.
    pub(super) fn note_memory(&mut self, event: &Event, time: Timestamp) {
        match event {
            Event::Task(MemoryKept(memory)) => {
                self.memory = Some(*memory);
                self.status.set_condition(Condition::new(MEMORY_KEPT, true, "Checkpointed", ""), time);
            }
            Event::Task(MemoryLost { message }) => {
                self.memory = None;
                self.status.set_condition(Condition::new(MEMORY_KEPT, false, "FilesOnly", message), time);
            }
            Event::Forked(_) | Event::Imported | Event::Sandbox(Rewound(_)) => {
                self.memory = None;
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT);
            }
            // The command starts from scratch, so the condition about an earlier checkpoint no longer applies.
            Event::Job(Started) if self.memory.is_none() => {
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT || condition.status != "True");
            }
            Event::Job(Started | Ended(_)) | Event::Task(OccurrenceEnded(_)) => self.memory = None,
            _ => {}
        }
    }

    /// Keeps track of who wrote the run, and of what it got from the resources that it names.
    pub(super) fn note_grants(&mut self, event: &Event) {
        let names_host = |agent: &Agent| {
            agent.settings().and_then(|model| model.source.as_ref()).is_some_and(|source| source.names_host)
        };
        match event {
            Event::Authored { by_owner, private_network } => {
                (self.by_owner, self.private_network) = (*by_owner, *private_network);
            }
            Event::Updated { spec, .. } if self.is_redefined_by(spec) => {
                (self.defaults, self.mcp_egress, self.status.model, self.image_digest) = Default::default();
                self.status.conditions.retain(|condition| condition.kind == "Ready");
            }
            Event::Prepared(preparation) if preparation.bound => {
                self.granted |= preparation.names_host;
                self.defaults.clone_from(&preparation.defaults);
                self.mcp_egress.clone_from(&preparation.mcp_egress);
            }
            Event::Prepared(preparation) => self.image_digest.clone_from(&preparation.image),
            Event::Job(ModelChosen(model)) => {
                self.granted |= model.source.as_ref().is_some_and(|source| source.names_host)
            }
            Event::Conversation(TurnStarted(start)) => self.granted |= names_host(&start.agent),
            Event::Forked(fork) => self.granted |= fork.agent.as_ref().is_some_and(names_host),
            _ => {}
        }
    }

    /// Nothing holds the run back any more: a turn runs, and a Task joins the queue.
    pub(super) fn proceed(&mut self) {
        if let Some(PendingApproval { action, .. }) = self.status.pending_approval.clone()
            && !self.kind.is_job()
        {
            self.wait(Reason::AwaitingApproval, &action, None);
        } else if self.kind == Kind::Conversation {
            self.status.enter(Phase::Running, None, "");
            self.need = Need::Driver;
        } else if self.spec.suspend {
            self.wait(Reason::TaskSuspended, "", None);
        } else if self.spec.paused {
            self.wait(Reason::Paused, "", None);
        } else if let Some(ScheduleStatus { current: None, next_at, .. }) = self.status.schedule.as_deref() {
            let message = next_at.map(|time| format!("until {time:.0}")).unwrap_or_default();
            self.wait(Reason::Scheduled, &message, None);
        } else {
            let reserved = self.resources().reserved();
            let amounts = [("cpu", reserved.cpu), ("memory", reserved.memory)];
            let amounts = amounts.into_iter().filter_map(|(name, amount)| Some(format!(" and {name} {}", amount?)));
            let amounts: String = amounts.collect();
            self.wait(
                Reason::Queued,
                &format!("waiting for a free slot{amounts}, on the server or under a quota"),
                None,
            );
        }
    }

    pub(super) fn wait(&mut self, reason: Reason, message: &str, until: Option<Timestamp>) {
        let (phase, need) = match reason {
            Reason::Queued | Reason::PullingImage if self.kind.is_job() => (Phase::Pending, Need::Admission),
            Reason::PullingImage => (Phase::Running, Need::Driver),
            Reason::Preparing | Reason::WorkspaceMissing | Reason::GatewayMissing | Reason::ModelMissing => {
                (Phase::Pending, Need::Resource)
            }
            Reason::BackOff | Reason::Batched => (Phase::Pending, Need::Nothing),
            Reason::CredentialMissing => (Phase::Suspended, Need::Key),
            _ => (Phase::Suspended, Need::Nothing),
        };
        self.status.enter(phase, Some(reason), message);
        let expiry = self.status.expires_at.filter(|_| need == Need::Nothing);
        self.need =
            until.into_iter().chain(expiry).chain(self.schedule_ends_wait(reason)).min().map_or(need, Need::Time);
    }

    /// Goes on with the wait of a scheduled Task whose next time has changed.
    pub(super) fn wait_for_schedule(&mut self) {
        match self.status.reason {
            Some(Reason::BudgetExceeded) => self.wait(Reason::BudgetExceeded, &self.status.message.clone(), None),
            _ => self.proceed(),
        }
    }

    pub(super) fn start_ttl(&mut self) {
        self.status.expires_at = self.expiry_from(self.created);
    }

    pub(super) fn expiry_from(&self, start: Timestamp) -> Option<Timestamp> {
        self.spec.ttl.as_ref().filter(|_| !self.spec.paused).map(|ttl| later(start, ttl.duration()))
    }

    pub(super) fn expire_at(&mut self, expiry: Option<Timestamp>) {
        self.status.expires_at = expiry;
        if matches!(self.need, Need::Nothing | Need::Time(_)) {
            self.need = self.deadline().map_or(Need::Nothing, Need::Time);
        }
    }

    /// A paused Sandbox does not expire, and gets its whole time to live anew when it goes on.
    pub(super) fn set_paused(&mut self, paused: bool, time: Timestamp) {
        if std::mem::replace(&mut self.spec.paused, paused) == paused || self.status.phase.is_ended() {
            return;
        }
        self.expire_at(self.expiry_from(time));
        if (self.status.phase, self.status.reason) == (Phase::Running, Some(Reason::Paused)) {
            self.status.enter(Phase::Running, None, "");
        }
    }

    pub(super) fn supersede(&mut self) {
        self.superseded = true;
        let batch = self.tags.labels.remove(BATCH_LABEL).or_else(|| self.tags.labels.remove(VERIFIER_LABEL));
        self.tags.labels.extend(batch.map(|batch| (SUPERSEDED_LABEL.into(), batch)));
    }

    pub(super) fn set_ready(&mut self, time: Timestamp) {
        let Status { phase, reason, .. } = self.status;
        let reason = reason.map_or_else(|| format!("Task{phase}"), |reason| reason.to_string());
        self.status.set_condition(Condition::new("Ready", phase == Phase::Running, reason, ""), time);
    }
}
