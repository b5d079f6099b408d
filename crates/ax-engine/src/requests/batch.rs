//! Starts a batch, or reruns the cases that it has not completed.

use std::collections::HashSet;
use std::sync::Arc;

use ax_core::batch::{self, CaseAction};
use ax_core::event::BatchEvent::BatchPlanned;
use ax_core::event::TaskEvent::Superseded;
use ax_core::event::{Creation, Event};
use ax_core::resource::{Kind, Name};
use ax_core::state::State;
use ax_core::summary::{Phase, Summary};
use ax_store::{Filter, Record, Write};
use futures::{StreamExt, TryStreamExt, stream};

use super::{NewTask, Requests};
use crate::caller::Caller;
use crate::control;
use crate::error::{Error, Result};
use crate::run::{Change, Log, Run};

const CLEARED_AT_ONCE: usize = 64;

impl Requests {
    /// The batch and all of its new cases are one commit.
    pub async fn start_batch(
        &self,
        caller: Caller,
        NewTask { name, creation: mut template, credentials, recorded }: NewTask,
        inputs: Vec<String>,
        parallel: u32,
    ) -> Result<Record> {
        batch::check_inputs(&inputs).map_err(Error::Invalid)?;
        if parallel == 0 || template.tags.labels.get(batch::LABEL).is_some_and(|label| *label != name.name) {
            return Err(Error::Invalid(format!(
                "parallel must be above zero, and the label {} is the name",
                batch::LABEL
            )));
        }
        Kind::Task.check_name(&batch::case_name(&name.name, inputs.len() - 1))?;
        super::check_creation(caller, &name, &template)?;
        let digest = serde_json::to_vec(&(&template.spec, &template.files, &template.tags))?;
        template.idempotency_key = blake3::hash(&digest).to_string();
        let chosen =
            self.models.first_events(&self.runs, &name.atespace, &template, credentials.clone(), recorded).await?;

        let (head, planned) =
            (batch::head(&template), Event::Batch(BatchPlanned { cases: inputs.len() as u64, parallel }));
        let (run, kept, change) = match self.find(caller, &name).await? {
            None => {
                let run = self.runs.open_new(&name);
                let events = [vec![Event::Created(Box::new(head))], chosen.clone(), vec![planned]].concat();
                (run.clone(), HashSet::new(), Change::create(&run, events))
            }
            Some(record) if record.summary.parallel.is_none() => {
                return Err(Error::Exists(format!(
                    "{name} exists and is not a batch; choose another name, or delete it"
                )));
            }
            Some(record) => {
                let run = self.runs.open(&record);
                settled_log(&run).await?;
                let kept = clear_unfinished(&run, caller, &inputs, &template.idempotency_key).await?;
                let Creation { by_owner, private_network, tags, spec, .. } = head;
                let changed =
                    vec![Event::Authored { by_owner, private_network }, Event::Updated { tags, spec: spec.into() }];
                let events = [changed, chosen.clone(), vec![planned]].concat();
                (run.clone(), kept, Change::Append(settled_log(&run).await?, events))
            }
        };
        run.set_credentials(Some(credentials));
        let mut changes = vec![change];
        for (index, input) in inputs.iter().enumerate() {
            let own = Name { name: batch::case_name(&name.name, index), ..name.clone() };
            if !kept.contains(&own.name) {
                let creation = Creation { draws_on: Some(run.id), ..batch::case(&template, &name.name, index, input) };
                let events = [vec![Event::Created(creation.into())], chosen.clone(), vec![batch::hold(&name.name)]];
                changes.push(Change::create(&self.runs.open_new(&own), events.concat()));
            }
        }
        Ok(self.runs.commit(changes).await?.swap_remove(0))
    }
}

/// Locks a batch once it has finished cancelling its leftover cases, so that new cases are not cancelled with them.
async fn settled_log(run: &Arc<Run>) -> Result<Log> {
    let is_settled = |state: &State| !(state.summary.status.phase.is_ended() && state.has_children());
    loop {
        run.until(is_settled).await?;
        let log = run.lock().await?;
        if log.summary.status.phase == Phase::Terminating {
            return Err(Error::Conflict(format!("{} is being deleted; start it again once it is gone", run.name)));
        } else if is_settled(&log) {
            return Ok(log);
        }
    }
}

/// Frees the names of the cases that are to be made anew, and returns the names of the others.
async fn clear_unfinished(run: &Arc<Run>, caller: Caller, inputs: &[String], key: &str) -> Result<HashSet<String>> {
    let (mut kept, mut stale) = (HashSet::new(), Vec::new());
    for case in cases_of(run, inputs.len()).await? {
        caller.may_touch(&case)?;
        let index = case.name.name.rsplit('-').next().and_then(|index| index.parse::<usize>().ok());
        match case.summary.case_action(index.and_then(|index| inputs.get(index)).map(String::as_str), key) {
            CaseAction::Keep => _ = kept.insert(case.name.name),
            action @ (CaseAction::Replace | CaseAction::Supersede) => stale.push((action, case)),
            CaseAction::Conflict => {
                return Err(Error::Conflict(format!(
                    "{} was started for another input than the list now has in its place; add new cases at the end, \
                     delete that Task, or choose another name for the batch",
                    case.name
                )));
            }
        }
    }
    let clear = async |(action, case): (CaseAction, Record)| match action {
        CaseAction::Supersede => supersede(&run.runs.open(&case)).await,
        _ => control::delete(&run.runs, &case).await,
    };
    stream::iter(stale).map(Ok).try_for_each_concurrent(CLEARED_AT_ONCE, clear).await.map(|()| kept)
}

/// Returns a batch's cases, including ended ones among the first `count` that were imported and so have no parent.
async fn cases_of(batch: &Arc<Run>, count: usize) -> Result<Vec<Record>> {
    let mut cases: Vec<Record> = batch.runs.records(Filter::ChildrenOf(batch.id)).try_collect().await?;
    cases.retain(|case| !case.summary.superseded);
    let own = HashSet::<_>::from_iter(cases.iter().map(|case| case.name.name.clone()));
    for name in (0..count).map(|index| batch::case_name(&batch.name.name, index)).filter(|name| !own.contains(name)) {
        let found = batch.runs.store.find(&Name { name, ..batch.name.clone() }).await?;
        let is_case = |summary: &Summary| summary.tags.labels.get(batch::LABEL) == Some(&batch.name.name);
        cases.extend(found.filter(|case| is_case(&case.summary) && case.summary.status.phase.is_ended()));
    }
    Ok(cases)
}

/// Renames a failed case to the first free name for an earlier try. It keeps its log, its files and its children.
async fn supersede(case: &Arc<Run>) -> Result<()> {
    let mut attempt = 1;
    loop {
        let (log, name) = (case.lock().await?, batch::superseded_name(&case.name.name, attempt));
        let rename =
            Write::Rename { run: case.id, epoch: log.record().epoch, name: Name { name, ..case.name.clone() } };
        match case.runs.commit_with(vec![Change::Append(log, vec![Event::Task(Superseded)])], vec![rename]).await {
            Err(Error::Exists(_)) => attempt += 1,
            other => return other.map(drop),
        }
    }
}
