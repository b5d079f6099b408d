//! Starts a batch, submits it again, or has it graded again.

mod submission;

use std::sync::Arc;

use ax_core::batch::{self, Case, Slot, Template};
use ax_core::event::BatchEvent::BatchPlanned;
use ax_core::event::{Creation, Event, Plan, Verifier};
use ax_core::quantity::Span;
use ax_core::resource::Name;
use ax_core::spec::ROOT;
use ax_core::state::State;
use ax_core::summary::Phase;
use ax_store::Record;
use futures::TryStreamExt;

pub use self::submission::NewCases;
use self::submission::Submission;
use super::{NewTask, Requests};
use crate::batches::verifier;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::hosts;
use crate::run::{Change, Log, Run};

pub struct NewBatch {
    pub cases: NewCases,
    pub parallel: u32,
    pub attempts: u32,
    pub verifier: Option<NewVerifier>,
}

pub struct NewVerifier {
    pub command: String,
    pub timeout: Span,
}

impl NewVerifier {
    fn in_round(self, round: u32) -> Result<Verifier> {
        let Self { command, timeout } = self;
        if command.trim().is_empty() || batch::check_line(&command).is_err() || timeout.duration().is_zero() {
            return Err(Error::Invalid(
                "a verifier needs a command of at most 120 KiB, and a timeout above zero".into(),
            ));
        }
        Ok(Verifier { command, timeout, round })
    }
}

impl Requests {
    /// Checks and stores all cases, and then logs the plan. No Task is made before its turn comes.
    pub async fn start_batch(&self, caller: Caller, task: NewTask, new: NewBatch) -> Result<Record> {
        let NewTask { name, creation, credentials, recorded } = task;
        let NewBatch { cases, parallel, attempts, verifier } = new;
        if parallel == 0 || attempts == 0 {
            return Err(Error::Invalid("parallel and attempts must be above zero".into()));
        }
        submission::check_creation(caller, &name, &creation)?;
        let chosen =
            self.models.first_events(&self.runs, &name.atespace, &creation, credentials.clone(), recorded).await?;
        let template = Template { creation, chosen };
        let (record, mut earlier) = (self.find(caller, &name).await?, None);
        if let Some(record) = &record {
            let taken =
                || Error::Exists(format!("{name} exists and is not a batch; choose another name, or delete it"));
            record.summary.parallel.ok_or_else(taken)?;
            // A client that lost its answer asks again, and must not have the failed attempts run once more.
            let key = &template.creation.idempotency_key;
            if !key.is_empty() && record.summary.idempotency_key == *key {
                return Ok(record.clone());
            }
            earlier = Some(self.batches.cases(record).await?);
        }
        let before = earlier.as_ref().and_then(|(batch, _)| batch.plan.clone());
        let round = before.as_ref().map_or(0, |plan| plan.round).saturating_add(1);
        // The scores of an unchanged verifier still count.
        let verifier = verifier.map(|new| new.in_round(round)).transpose()?.map(|new| {
            let old = before.and_then(|plan| plan.verifier);
            old.filter(|old| (&old.command, &old.timeout) == (&new.command, &new.timeout)).unwrap_or(new)
        });

        let _hold = self.files.hold();
        let mut submission = Submission::new(self, caller, &name);
        let count =
            submission.add_all(cases, &template, attempts, verifier.is_some(), record.clone().zip(earlier)).await?;
        let mut head = batch::head(&template.creation);
        // The first attempt at each case prepares its own Workspaces.
        head.spec.workspaces.retain(|_| !submission.has_own_sandboxes);
        head.private_network |= submission.is_privileged;
        let (snapshot, kept) = submission.finish(Some(&template)).await?;
        let plan = Some(Plan { round, attempts, snapshot, verifier, only_verifies: false }.into());
        let planned =
            [template.chosen, kept, vec![Event::Batch(BatchPlanned { cases: count, parallel, plan })]].concat();

        let run = record.as_ref().map_or_else(|| self.runs.open_new(&name), |record| self.runs.open(record));
        let change = if record.is_some() {
            let Creation { by_owner, private_network, tags, spec, .. } = head;
            let changed =
                vec![Event::Authored { by_owner, private_network }, Event::Updated { tags, spec: spec.into() }];
            Change::Append(log_before(&run, round).await?, [changed, planned].concat())
        } else {
            Change::create(&run, [vec![Event::Created(Box::new(head))], planned].concat())
        };
        run.set_credentials(Some(credentials));
        Ok(self.runs.commit(vec![change]).await?.swap_remove(0))
    }

    /// Has a batch that has ended grade its attempts again. If `cases` is given, it has the batch's records in their
    /// order, each with the copies that take the place of its earlier ones.
    pub async fn verify_batch(
        &self,
        caller: Caller,
        record: &Record,
        verifier: NewVerifier,
        cases: Option<NewCases>,
        parallel: Option<u32>,
    ) -> Result<Record> {
        let (name, (batch, mut stored)) = (&record.name, self.batches.cases(record).await?);
        if !record.summary.status.phase.is_ended() {
            return Err(Error::Conflict(format!("{name} has not ended; wait for it, or cancel it")));
        }
        let round = batch.round().saturating_add(1);
        let (verifier, _hold) = (Some(verifier.in_round(round)?), self.files.hold());
        let mut submission = Submission::new(self, caller, name);
        let mut given = cases.map(|cases| cases.read(self.files.space(&name.atespace)));
        for position in 0.. {
            let Some(case) = stored.get(position).await? else { break };
            let mut case = Case { creation: None, ..Arc::unwrap_or_clone(case) };
            if let Some(given) = given.as_mut().filter(|_| position < batch.cases) {
                let new = given.try_next().await?.filter(|new| new.input == case.record());
                case.hidden =
                    new.ok_or_else(|| Error::Conflict(format!("the cases of {name} have changed; try again")))?.hidden;
            }
            submission.store(&case).await?;
            let space = self.files.space(&name.atespace);
            verifier::check_copies(space, self.has_root(record, &case), &case.hidden).await?;
        }
        let (snapshot, kept) = submission.finish(None).await?;
        let plan = Some(Plan { round, attempts: batch.attempts(), snapshot, verifier, only_verifies: true }.into());
        let (summary, parallel) = (&record.summary, parallel.unwrap_or(batch.parallel));
        let (by_owner, private_network) = (summary.by_owner && caller == Caller::Owner, summary.private_network);
        let mut spec = summary.spec.clone();
        // Grading needs no key, and nothing prepared.
        (spec.suspend, spec.profile.model, spec.profile.gateway, spec.workspaces) = Default::default();
        let changed = vec![
            Event::Authored { by_owner, private_network },
            Event::Updated { tags: summary.tags.clone(), spec: spec.into() },
        ];
        let planned = vec![Event::Batch(BatchPlanned { cases: batch.cases, parallel, plan })];
        log_before(&self.runs.open(record), round).await?.append([changed, kept, planned].concat()).await
    }

    /// Whether the first agent of `case` had a `/` of its own. One that never ran gives no reason to refuse a copy.
    async fn has_root(&self, batch: &Record, case: &Case) -> Result<bool> {
        let name = Slot { batch: &batch.name.name, case, number: 1 }.name();
        let Some(agent) = self.runs.store.find(&Name { name, ..batch.name.clone() }).await? else { return Ok(true) };
        Ok(hosts::volumes(&self.runs.fold(agent.id, agent.last_seq).await?).contains_key(ROOT))
    }
}

/// Locks a batch for the plan of `round`. That waits until it has finished cancelling its leftover Tasks, so that new
/// ones are not cancelled with them.
async fn log_before(run: &Arc<Run>, round: u32) -> Result<Log> {
    let is_settled = |state: &State| !(state.summary.status.phase.is_ended() && state.has_children());
    loop {
        run.until(is_settled).await?;
        let log = run.lock().await?;
        if log.summary.status.phase == Phase::Terminating {
            return Err(Error::Conflict(format!("{} is being deleted; start it again once it is gone", run.name)));
        } else if log.batch().is_some_and(|batch| batch.round() >= round) {
            return Err(Error::Unavailable(format!("{} was submitted twice at once; try again", run.name)));
        } else if is_settled(&log) {
            return Ok(log);
        }
    }
}
