//! Forks a Task. The fork starts at once, on the files as of the fork's event or, under replay, on the first files.

use std::sync::Arc;

use ax_core::event::JobEvent::ModelChosen;
use ax_core::event::TaskEvent::MemoryKept;
use ax_core::event::{self, Creation, Event, Memory};
use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_core::sandbox::Sandbox;
use ax_core::spec::{ModelRef, TaskSpec};
use ax_core::summary::{BATCH_LABEL, VERIFIER_LABEL};
use ax_host::Pin;
use ax_store::Record;

use super::{Fork, Requests};
use crate::budget::Funding;
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::snapshots;

impl Requests {
    /// The memory that was saved for forks at `seq`. The pins keep it until the fork's own summary does.
    async fn pin_memory(&self, source: &Record, seq: Seq) -> Result<(Memory, Vec<Pin>)> {
        let missing = || {
            Error::Conflict(format!(
                "{} has no processes saved at seq {seq}; they are saved only under gVisor, and for a few minutes. Leave out the seq to fork those of now, or leave out `--live` to fork the files",
                source.name
            ))
        };
        let (memory, mut pins) = (source.summary.memory_saved_at(seq, now()).ok_or_else(missing)?, Vec::new());
        for snapshot in memory.snapshots() {
            pins.push(self.files.pin_uploaded(&source.name.atespace, snapshot).await?);
        }
        Ok((memory, pins))
    }

    pub(super) async fn fork_task(&self, caller: Caller, source: Record, seq: Seq, fork: Fork) -> Result<Record> {
        if source.name.kind == Kind::Sandbox && !fork.command.is_empty() {
            return Err(Error::Invalid(format!(
                "{} has no command to replace; fork it, and then use `ax ssh`",
                source.name
            )));
        }
        if !fork.choice.agent.is_empty() {
            return Err(Error::Invalid(format!("{} has no agent to replace; give it another command", source.name)));
        }
        if source.summary.parallel.is_some() {
            return Err(Error::Invalid(format!("{} is a batch; fork one of its cases", source.name)));
        }
        let live = if fork.live { Some(self.pin_memory(&source, seq).await?) } else { None };
        let state = self.runs.fold(source.id, seq).await?;
        let _files = snapshots::pin_step(&self.runs, &source, seq, &state).await?;
        let funding = Funding::of(&self.runs, caller, &source, &fork.budget).await?;
        let extended = Sandbox::extend_fork(&source.summary, now()).filter(|_| fork.ttl.is_none());
        let lineage = super::fork::lineage(&source);
        let source = Record { summary: Arc::new(state.summary.clone()), ..source };
        caller.may_touch(&source)?;
        let (name, summary) = (
            super::new_name(source.name.atespace.clone(), source.name.kind, fork.name, &fork.idempotency_key)?,
            &state.summary,
        );

        let afresh = !fork.command.is_empty();
        if afresh || !state.replays() {
            snapshots::check_saved(&source.name, &state)?;
        }
        // A fork of a scheduled Task runs once, at once.
        let mut spec = TaskSpec { suspend: false, paused: false, schedule: None, ..summary.spec.clone() };
        spec.ttl = fork.ttl.or(spec.ttl);
        spec.profile.set_variables(fork.env);
        spec.profile.add_copies(&fork.copies);
        spec.profile.budget = funding.limits.clone();
        let mut tags = summary.tags.clone();
        tags.labels.retain(|key, _| !(summary.is_case() && [BATCH_LABEL, VERIFIER_LABEL].contains(&key.as_str())));
        tags.labels.extend(fork.labels);
        if afresh {
            spec.command = fork.command;
        }
        let by_owner = summary.by_owner && caller == Caller::Owner;
        let authored = Event::Authored { by_owner, private_network: summary.private_network };
        let mut chosen = None;
        if !fork.choice.model.is_empty() {
            if !afresh && state.recording().is_some_and(|recording| recording.source().is_some()) {
                return Err(Error::Invalid(format!("{} is a replay, which calls no model", source.name)));
            }
            spec.profile.model = Some(fork.choice.model.parse::<ModelRef>()?);
            let choosing =
                self.models.choose_for_task(&name.atespace, &spec.profile, by_owner, Some(fork.credentials.clone()));
            let event = choosing.await?;
            if let (Event::Job(ModelChosen(new)), Some(old)) = (&event, &state.model)
                && (new.model.provider != old.model.provider && state.replays() && !afresh)
            {
                let (old, new) = (old.model.provider, &new.model);
                return Err(Error::Invalid(format!(
                    "{} recorded calls to the API of {old}, which {new} does not speak; choose a model of {old}",
                    source.name
                )));
            }
            chosen = Some(event);
        }
        super::check_creation(caller, &name, &Creation::new(name.kind, tags.clone(), spec.clone()))?;
        spec.profile.budget = funding.own();

        let mut forked = event::Fork {
            source: source.name.name.clone(),
            lineage,
            mid_turn: false,
            tags,
            agent: None,
            spec: (spec != summary.spec).then_some(spec),
            afresh,
            home: None,
            keeps: super::fork::keeps(&state),
            idempotency_key: fork.idempotency_key.clone(),
        };
        let _pin = self.copy_into_fork(&name, (&source, seq), &mut forked, &fork.copies).await?;
        let events = [
            Some(Event::Forked(Box::new(forked))),
            (by_owner != summary.by_owner).then_some(authored),
            chosen,
            extended,
        ];
        let processes = match &live {
            Some((memory, _pins)) => Some(vec![Event::Task(MemoryKept(*memory)), Event::Resumed]),
            None => state.sandbox().map(|sandbox| sandbox.cut_off("it was still running when the Sandbox was forked")),
        };
        let run = self.runs.open_new(&name);
        run.set_credentials(Some(fork.credentials));
        let changes = funding.fork(
            &run,
            source,
            seq,
            events.into_iter().flatten().chain(processes.unwrap_or_default()).collect(),
        );
        self.create_once(&run, changes, &fork.idempotency_key).await
    }
}
