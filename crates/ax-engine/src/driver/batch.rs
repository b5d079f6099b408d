//! Drives a batch: goes through its attempts a few at a time, and ends when they all have their result.

mod attempt;
mod prepared;
mod seats;
mod workers;

use std::sync::Arc;

use ax_core::batch::{Batch, Rules, Stop, Template};
use ax_core::event::JobEvent::Started;
use ax_core::event::{Event, Outcome, Reason};
use ax_core::job::Interrupt;
use ax_core::state::State;
use ax_core::summary::{Need, Phase};
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tokio::task::JoinSet;

use self::prepared::Prototypes;
use self::seats::Seats;
use self::workers::Workers;
use super::job::interrupt;
use crate::batches::{Batches, Cases};
use crate::budget;
use crate::capacity::Permit;
use crate::clock::new_id;
use crate::error::{Error, Result, unless_deleted};
use crate::models::Models;
use crate::run::{Follower, Log, Run};

/// One go at a batch's plan, from a `Started` until the batch stops.
struct Pass {
    batches: Arc<Batches>,
    models: Arc<Models>,
    run: Arc<Run>,
    /// The batch as it was at the start.
    record: Record,
    batch: Batch,
    /// None for a batch that starts no agent.
    template: Option<Template>,
    seats: Arc<Seats>,
    workers: Arc<Workers>,
    prototypes: Prototypes,
}

pub(super) async fn execute(
    batches: &Arc<Batches>,
    models: &Arc<Models>,
    run: &Arc<Run>,
    log: Log,
    permit: Permit,
) -> Result<()> {
    let batch = log.batch().cloned().unwrap_or_default();
    let record = log.append(vec![Event::Job(Started)]).await?;
    // Each attempt asks for room of its own.
    drop(permit);
    let cases = batches.open_cases(&record, &batch).await?;
    let template = match &batch.plan {
        Some(plan) if !plan.only_verifies => Some(cases.template().await?),
        _ => None,
    };
    let pass = Arc::new(Pass {
        seats: Seats::new(batch.parallel).into(),
        workers: Workers::new(batches.clone(), batch.parallel).into(),
        prototypes: Prototypes::new(batch.parallel),
        batches: batches.clone(),
        models: models.clone(),
        run: run.clone(),
        record,
        batch,
        template,
    });
    // This has a task of its own, because it takes the log's lock and must be polled while it has it.
    let mut work = JoinSet::new();
    work.spawn(pass.clone().run_attempts(cases));
    let stop = tokio::select! {
        Some(stop) = work.join_next() => stop?,
        interrupted = interrupt(run) => interrupted.map(Stop::Interrupted),
        planned_again = run.until(|state| !pass.goes_on(state)) => return planned_again,
    };
    work.shutdown().await;
    let end = |state: &State| match &stop {
        _ if !pass.goes_on(state) => None,
        Ok(stop) => state.batch()?.stopped(&state.summary, *stop),
        Err(why) => state.end(Outcome::failed(Reason::Unschedulable, why.to_string())),
    };
    match &stop {
        Ok(_) | Err(Error::Exhausted(_)) => run.decide(|state| Ok(Vec::from_iter(end(state)))).await.map(drop),
        Err(error) => Err(error.clone()),
    }
}

impl Pass {
    fn rules(&self) -> Rules<'_> {
        Rules { batch: self.run.id, plan: self.batch.plan.as_ref() }
    }

    /// Whether the batch is still in this pass.
    fn goes_on(&self, state: &State) -> bool {
        let status = &state.summary.status;
        status.phase == Phase::Running && status.attempts == self.record.summary.status.attempts
    }

    async fn run_attempts(self: Arc<Self>, mut cases: Cases) -> Result<Stop> {
        budget::close_accounts(&self.run).await?;
        self.share_keys().await;
        let _under_way = self.seat_those_under_way().await?;
        let (mut slots, mut attempts, mut is_paused) = (self.batch.open_slots(), JoinSet::new(), false);
        loop {
            while !is_paused
                && attempts.len() < self.batch.parallel as usize
                && let Some(slot) = slots.next()
            {
                let case = cases.at(slot / u64::from(self.batch.attempts())).await?;
                // The id is made here, so that lists have the Tasks in the order of the file.
                let (pass, id) = (self.clone(), new_id());
                attempts.spawn(async move { pass.run_attempt(slot, &case, id).await });
            }
            let Some(first) = attempts.join_next().await else {
                return Ok(if is_paused { Stop::Interrupted(Interrupt::Asked) } else { Stop::Finished });
            };
            // The attempts that end while the log is waited for share its commit.
            let (log, mut events) = (self.run.lock().await?, Vec::new());
            for ended in [first].into_iter().chain(std::iter::from_fn(|| attempts.try_join_next())) {
                let event = ended??;
                is_paused |= event.is_none();
                events.extend(event);
            }
            if !self.goes_on(&log) {
                return Ok(Stop::Interrupted(Interrupt::Asked));
            }
            log.append(events).await?;
        }
    }

    /// Gives the other workers the keys that the owner's client brought, since any of them may run an attempt.
    async fn share_keys(&self) {
        let needs_key = self.template.as_ref().is_some_and(|template| template.creation.spec.profile.model.is_some());
        let brought = self.run.credentials().filter(|keys| needs_key && !Arc::ptr_eq(keys, &self.models.keys.own));
        if let Some(credentials) = brought {
            self.run.runs.placement.share_keys(&credentials).await;
        }
    }

    /// Makes the Tasks that started before a crash or a new plan count against the limit, for as long as they run.
    async fn seat_those_under_way(&self) -> Result<JoinSet<Result<()>>> {
        let (runs, mut seated) = (&self.run.runs, JoinSet::new());
        if self.record.summary.status.attempts == 1 {
            return Ok(seated);
        }
        for need in [Need::Resource, Need::Admission, Need::Driver] {
            let mut tasks = runs.records(Filter::Needing(need, Some(self.run.name.atespace.clone())));
            while let Some(task) = tasks.try_next().await? {
                if task.summary.is_case() && task.summary.draws_on == Some(self.run.id) {
                    let worker = task.summary.attempt.as_ref().and_then(|attempt| attempt.worker);
                    let (runs, held) = (runs.clone(), (self.seats.take_at_once(), self.workers.count(worker)));
                    seated.spawn(async move {
                        let is_settled = |now: &Record| now.summary.status.is_settled();
                        let waiting =
                            async { Follower::new(&runs, task.id, task.last_seq).await?.skip_until(is_settled).await };
                        unless_deleted(waiting.await).map(|_| drop(held))
                    });
                }
            }
        }
        Ok(seated)
    }
}
