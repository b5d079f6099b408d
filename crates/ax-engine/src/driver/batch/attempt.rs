//! Takes one attempt of a batch from its agent's Task, through its verifier's, to its result.
//!
//! Each step starts from what the store has under the attempt's two names. A name belongs to one Task at a time, so an
//! attempt has exactly one score, however often a batch's driver starts again and wherever it does.

use std::sync::Arc;
use std::time::Duration;

use ax_core::batch::{self, Case, Grade, Slot, Step};
use ax_core::event::BatchEvent::{AccountOpened, AttemptEnded};
use ax_core::event::TaskEvent::Superseded;
use ax_core::event::{Attempt, Event, Reason, Verifier};
use ax_core::id::RunId;
use ax_core::resource::Name;
use ax_core::summary::Summary;
use ax_store::{Record, Write};
use tokio::time::sleep;

use super::Pass;
use super::prepared::Prototype;
use super::seats::Seat;
use crate::batches::{find_task, verifier};
use crate::clock::new_id;
use crate::error::{Error, Result, blocking, unless_deleted};
use crate::run::{Change, Follower, Run};
use crate::{budget, control, hosts};

/// The pause before a step is tried again, as when a dead server still holds a Task.
const PAUSE: Duration = Duration::from_millis(200);
/// The pause before a Task is made again, after no fault, after one, and after more.
const AFTER_FAULTS: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

/// Where a step has left an attempt.
enum Outcome {
    /// One of its Tasks has ended.
    Moved,
    /// The batch is stopping, and the attempt goes on when the batch does.
    Paused,
    Done(Grade),
}

/// What an attempt has seen in this pass.
struct Seen {
    /// The id for its first new Task.
    id: Option<RunId>,
    /// Whether it has waited for an agent, and for a verifier.
    agent: bool,
    verifier: bool,
}

impl Pass {
    /// Returns the event with the result of the batch's slot `place`, or None if the batch has to stop first.
    pub(super) async fn run_attempt(&self, place: u64, case: &Case, id: RunId) -> Result<Option<Event>> {
        let slot = Slot { batch: &self.run.name.name, case, number: self.batch.number_in(place) };
        let ended = |grade: Grade| {
            let (failed, score) = (grade.has_failed(), grade.score());
            let (task, index, attempt) = (slot.name(), case.index, slot.number);
            Ok(Some(Event::Batch(AttemptEnded { slot: place, task, index, attempt, failed, score })))
        };
        let mut seen = Seen { id: Some(id), agent: false, verifier: false };
        loop {
            match self.step(slot, &mut seen).await {
                Ok(Outcome::Moved) => {}
                Ok(Outcome::Paused) => return Ok(None),
                Ok(Outcome::Done(grade)) => return ended(grade),
                Err(Error::Exists(why)) => return ended(Grade::AgentError(why)),
                Err(Error::Held(_) | Error::Unavailable(_) | Error::Deleted(_)) => sleep(PAUSE).await,
                Err(error) => return Err(error),
            }
        }
    }

    async fn step(&self, slot: Slot<'_>, seen: &mut Seen) -> Result<Outcome> {
        let (rules, agent) = (self.rules(), find_task(&self.run.runs, &self.record, slot.name()).await?);
        let summary = agent.as_ref().map(|agent| &*agent.summary);
        let is_current = seen.agent || summary.is_some_and(|agent| rules.is_current(agent));
        let verifier = rules.plan.and_then(|plan| plan.verifier.as_ref());
        match (rules.for_agent(slot, summary, is_current), agent, verifier) {
            (Step::Done(grade), ..) => Ok(Outcome::Done(grade)),
            (Step::Verify, Some(agent), Some(verifier)) => self.verify(slot, &agent, verifier, seen).await,
            (Step::Wait, Some(agent), _) => {
                seen.agent = true;
                self.wait(agent, None).await
            }
            (step, agent, _) => {
                let faults = self.clear(step, agent).await?;
                self.start_agent(slot, faults, seen).await
            }
        }
    }

    async fn verify(&self, slot: Slot<'_>, agent: &Record, verifier: &Verifier, seen: &mut Seen) -> Result<Outcome> {
        let (runs, files, rules) = (&self.run.runs, &self.batches.files, self.rules());
        let (found, key) =
            (find_task(runs, &self.record, slot.verifier_name()).await?, slot.verifier_key(verifier, &agent.summary));
        let summary = found.as_ref().map(|found| &*found.summary);
        let is_current = seen.verifier || summary.is_some_and(|found| rules.is_current(found));
        let faults = match (rules.for_verifier(summary, &key, is_current), found) {
            (Step::Done(grade), _) => return Ok(Outcome::Done(grade)),
            (Step::Wait, Some(found)) => {
                seen.verifier = true;
                return self.wait(found, None).await;
            }
            (step, found) => self.clear(step, found).await?,
        };
        let seat = self.seats.take(true).await;
        let of_agent = agent.summary.attempt.as_ref().and_then(|attempt| attempt.worker);
        let placed = self.workers.place(&agent.summary.profile().image, of_agent).await;
        let (prototype, state) =
            (Prototype::read(runs, files, agent).await?, runs.fold(agent.id, agent.last_seq).await?);

        let hold = files.hold();
        let (space, last, hidden) =
            (files.space(&agent.name.atespace), hosts::volumes(&state), slot.case.hidden.clone());
        let (laid, copies) = match blocking(move || verifier::lay_out(&space, last, &hidden)).await {
            Err(Error::Invalid(why)) => return Ok(Outcome::Done(Grade::VerifierError(why))),
            laid => laid?,
        };
        let mut creation = slot.verifier(prototype.creation.clone(), &agent.summary.spec, verifier);
        let attempt = slot.attempt(self.batch.round(), faults);
        creation.attempt = Some(Attempt { worker: placed.worker, verifies: Some(key), copies, ..attempt }.into());
        (creation.draws_on, creation.by_owner) =
            (Some(self.run.id), agent.summary.by_owner && self.record.summary.by_owner);
        let events = [vec![Event::Created(creation.into())], prototype.prepared, vec![Event::files_changed(laid)]];
        let created = self.create(new_id(), slot.verifier_name(), events.concat()).await?;
        drop(hold);
        let Some(created) = created else { return Ok(Outcome::Paused) };
        seen.verifier = true;
        self.wait(created, Some(seat)).await
    }

    async fn start_agent(&self, slot: Slot<'_>, faults: u32, seen: &mut Seen) -> Result<Outcome> {
        let (runs, files) = (&self.run.runs, &self.batches.files);
        let template = self.template.as_ref().ok_or_else(|| Error::Internal("the batch has no template".into()))?;
        let mut creation = slot.agent(template, self.run.id, slot.attempt(self.batch.round(), faults));
        let (image, has_own) = (creation.spec.profile.image.clone(), slot.case.creation.is_some());
        let is_shared = !has_own || self.batch.attempts() > 1;
        let (mut prepared, mut to_fill) = (Vec::new(), None);
        if is_shared && !(image.is_empty() && creation.spec.workspaces.is_empty()) {
            let mut shared = self.prototypes.of(has_own.then_some(slot.case.index)).lock_owned().await;
            if shared.is_none() {
                *shared = self.earlier_prototype(slot).await?;
            }
            match &*shared {
                Some(prototype) => prepared.clone_from(&prototype.prepared),
                None => to_fill = Some(shared),
            }
        }
        let seat = self.seats.take(false).await;
        let placed = self.workers.place(&image, None).await;
        creation.attempt.iter_mut().for_each(|attempt| attempt.worker = placed.worker);
        let events = [vec![Event::Created(creation.into())], template.chosen.clone(), prepared].concat();
        let id = seen.id.take().unwrap_or_else(new_id);
        let Some(mut task) = self.create(id, slot.name(), events).await? else { return Ok(Outcome::Paused) };
        seen.agent = true;
        if let Some(mut shared) = to_fill {
            let has_started = |now: &Record| now.summary.status.attempts > 0 || now.summary.status.is_settled();
            task = Follower::new(runs, task.id, task.last_seq).await?.skip_until(has_started).await?;
            if task.summary.status.attempts > 0 {
                *shared = Some(Prototype::read(runs, files, &task).await?);
            }
        }
        self.wait(task, Some(seat)).await
    }

    /// The prototype that an earlier pass of this round made: the case's first attempt, or else the batch's.
    async fn earlier_prototype(&self, slot: Slot<'_>) -> Result<Option<Prototype>> {
        let (runs, first) = (&self.run.runs, Case::default());
        let case = if slot.case.creation.is_some() { slot.case } else { &first };
        let found = runs.store.find(&self.name(Slot { case, number: 1, ..slot }.name())).await?;
        match found.filter(|found| self.rules().is_current(&found.summary) && found.summary.status.attempts > 0) {
            Some(found) => Prototype::read(runs, &self.batches.files, &found).await.map(Some),
            None => Ok(None),
        }
    }

    fn name(&self, name: String) -> Name {
        Name { name, ..self.run.name.clone() }
    }

    /// Frees a Task's name as `step` says, and returns how many faults the next Task follows.
    async fn clear(&self, step: Step, task: Option<Record>) -> Result<u32> {
        let runs = &self.run.runs;
        match (step, task) {
            (Step::Supersede { faults }, Some(task)) => {
                supersede(&runs.open(&task)).await?;
                sleep(AFTER_FAULTS[faults.min(2) as usize]).await;
                Ok(faults)
            }
            (_, Some(task)) => control::delete(runs, &task).await.map(|()| 0),
            (_, None) => Ok(0),
        }
    }

    /// Creates a Task while the batch's log is locked, so that none is made after the batch has stopped. Returns None if
    /// it has.
    async fn create(&self, id: RunId, name: String, events: Vec<Event>) -> Result<Option<Record>> {
        let Some(Event::Created(creation)) = events.first() else { return Ok(None) };
        let is_agent = creation.attempt.as_ref().is_some_and(|attempt| attempt.verifies.is_none());
        // A Workspace's goal calls a model too.
        let may_spend = is_agent && (creation.spec.profile.model.is_some() || !creation.spec.workspaces.is_empty());
        let (runs, log) = (&self.run.runs, self.run.lock().await?);
        let is_out_of_budget = log.batch().is_some_and(|batch| batch.is_out_of_budget());
        if !self.goes_on(&log) || log.must_stop() || (is_agent && is_out_of_budget) {
            return Ok(None);
        }
        let task = runs.open_id(id, &self.name(name));
        task.set_credentials(self.run.credentials());
        let opened = Vec::from_iter(may_spend.then_some(Event::Batch(AccountOpened { run: id })));
        Ok(runs.commit(vec![Change::Append(log, opened), Change::create(&task, events)]).await?.pop())
    }

    /// Waits until a Task has ended, and lets it go on whenever it waits for the batch.
    async fn wait(&self, mut task: Record, mut seat: Option<Seat>) -> Result<Outcome> {
        let (runs, mut throttled_until, mut has_offered_key) = (&self.run.runs, None, false);
        loop {
            let needs_help = |now: &Summary| {
                let lacks_key = now.status.reason == Some(Reason::CredentialMissing) && !has_offered_key;
                now.is_held() || now.waits_for_shared_budget() || lacks_key
            };
            let has_news = |now: &Record| {
                now.summary.is_over()
                    || needs_help(&now.summary)
                    || now.summary.status.throttled_until > throttled_until
            };
            let following = async { Follower::new(runs, task.id, task.last_seq).await?.skip_until(has_news).await };
            let Some(now) = unless_deleted(following.await)? else {
                budget::close_account(&self.run, task.id, task.summary.status.spend()).await?;
                return Ok(Outcome::Done(self.rules().deleted()));
            };
            task = now;
            let (summary, needs_help) = (&task.summary, needs_help(&task.summary));
            if let Some(until) = summary.status.throttled_until.filter(|until| Some(*until) > throttled_until) {
                throttled_until = Some(until);
                self.seats.throttle(until);
            }
            if summary.is_over() {
                if !summary.is_verifier() {
                    budget::close_account(&self.run, task.id, summary.status.spend()).await?;
                    self.seats.grow();
                }
                return Ok(Outcome::Moved);
            } else if needs_help {
                if seat.is_none() {
                    seat = Some(self.seats.take(false).await);
                }
                if self.run.lock().await?.batch().is_some_and(|batch| batch.is_out_of_budget()) {
                    return Ok(Outcome::Paused);
                }
                match self.let_go_on(&task).await {
                    Err(Error::Held(_)) => sleep(PAUSE).await,
                    other => {
                        other.map(|()| has_offered_key |= summary.status.reason == Some(Reason::CredentialMissing))?
                    }
                }
            }
        }
    }

    async fn let_go_on(&self, task: &Record) -> Result<()> {
        let run = self.run.runs.open(task);
        self.run.credentials().into_iter().for_each(|credentials| run.offer_credentials(credentials));
        // The worker that took the Task may lack a key that this one has.
        self.models.resume_with_key(&run).await?;
        let resumed = run.decide(|state| {
            Ok(if state.summary.is_held() { vec![Event::Resumed] } else { state.resume_for_shared_budget() })
        });
        budget::resume_dependents(&run.runs, &resumed.await?).await
    }
}

/// Renames a Task to the first free name for an earlier try. It keeps its log, its files and its children.
async fn supersede(task: &Arc<Run>) -> Result<()> {
    for count in 1.. {
        let (log, name) = (task.lock().await?, batch::superseded_name(&task.name.name, count));
        let rename =
            Write::Rename { run: task.id, epoch: log.record().epoch, name: Name { name, ..task.name.clone() } };
        match task.runs.commit_with(vec![Change::Append(log, vec![Event::Task(Superseded)])], vec![rename]).await {
            Err(Error::Exists(_)) => {}
            other => return other.map(drop),
        }
    }
    Ok(())
}
