//! Reads a batch's results from the summaries of its Tasks, one case at a time.

use std::sync::Arc;

use ax_core::batch::{Batch, Case, Grade, Row, Rules, Slot, Step};
use ax_core::event::Plan;
use ax_store::Record;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::{Batches, Cases, find_task};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::run::Runs;

const LOOKUPS_AT_ONCE: usize = 16;

type Slots = std::iter::Chain<std::ops::Range<u64>, std::vec::IntoIter<u64>>;

struct Reader {
    runs: Arc<Runs>,
    record: Record,
    batch: Batch,
}

impl Batches {
    /// Returns a row for each attempt of a batch, in the order of its file, or the one row of an attempt's Task. If
    /// `only` has any slots, the others are left out.
    pub async fn results(
        &self,
        caller: Caller,
        run: Record,
        mut only: Vec<u64>,
    ) -> Result<BoxStream<'static, Result<Row>>> {
        let of_task = run.summary.draws_on.filter(|_| run.summary.is_case());
        let record = match of_task {
            Some(batch) => self.runs.store.get(batch).await?.ok_or_else(|| Error::deleted(&run.name))?,
            None => run.clone(),
        };
        caller.may_touch(&record)?;
        let (batch, cases) = self.cases(&record).await?;
        let reader = Arc::new(Reader { runs: self.runs.clone(), record, batch });
        if of_task.is_some() {
            let row = reader.row_of(&run, cases).await?;
            return Ok(stream::iter([Ok(row)]).boxed());
        }
        let attempts = u64::from(reader.batch.attempts());
        only.sort_unstable();
        only.dedup();
        let wanted: Slots = (0..if only.is_empty() { u64::MAX } else { 0 }).chain(only);
        let slots = stream::try_unfold((cases, wanted), move |(mut cases, mut wanted): (Cases, Slots)| async move {
            let Some(slot) = wanted.next().filter(|slot| slot / attempts < cases.count) else {
                return Ok::<_, Error>(None);
            };
            Ok(Some(((slot, cases.at(slot / attempts).await?), (cases, wanted))))
        });
        let read = move |(slot, case): (u64, Arc<Case>)| {
            let reader = reader.clone();
            async move { reader.row(slot, &case).await }
        };
        Ok(slots.map_ok(read).try_buffered(LOOKUPS_AT_ONCE).boxed())
    }
}

impl Reader {
    async fn row_of(&self, task: &Record, mut cases: Cases) -> Result<Row> {
        let of_name = || Some((task.name.name.rsplit('-').next()?.parse().ok()?, 1));
        let place = task.summary.attempt.as_ref().map(|attempt| (attempt.index, attempt.number)).or_else(of_name);
        let attempts = self.batch.attempts();
        let is_agent = !task.summary.superseded && !task.summary.is_verifier();
        if let Some((index, number)) = place.filter(|(_, number)| is_agent && (1..=attempts).contains(number)) {
            // A case is at its index, unless the file was reordered.
            for position in [index].into_iter().chain(0..cases.count).filter({
                let count = cases.count;
                move |position| *position < count
            }) {
                let case = cases.at(position).await?;
                if case.index == index {
                    return self.row(position * u64::from(attempts) + u64::from(number - 1), &case).await;
                }
            }
        }
        Err(Error::Invalid(format!("{} is not one of the attempts that count in {}", task.name, self.record.name)))
    }

    async fn row(&self, place: u64, case: &Case) -> Result<Row> {
        let slot = Slot { batch: &self.record.name.name, case, number: self.batch.number_in(place) };
        match self.read(slot, self.record.summary.status.phase.is_ended() || self.batch.has_ended(place)).await {
            Err(Error::Exists(why)) => Ok(Row { error: Some(why), ..Row::pending(slot) }),
            row => row,
        }
    }

    /// `is_settled` says that the batch will make no more Tasks for the slot.
    async fn read(&self, slot: Slot<'_>, is_settled: bool) -> Result<Row> {
        let Some(agent) = find_task(&self.runs, &self.record, slot.name()).await? else {
            return Ok(Row::pending(slot));
        };
        let plan = self.batch.plan.clone().map(|plan| Plan { only_verifies: plan.only_verifies || is_settled, ..plan });
        let rules = Rules { batch: self.record.id, plan: plan.as_ref() };
        let row = |has_verifier, grade| Ok(Row::new(slot, &agent.summary, has_verifier, grade));
        let step = rules.for_agent(slot, Some(&agent.summary), rules.is_current(&agent.summary));
        let verifier = match (step, plan.as_ref().and_then(|plan| plan.verifier.as_ref())) {
            (Step::Verify, Some(verifier)) => verifier,
            (Step::Done(grade), _) => return row(false, Some(grade)),
            (Step::Wait, _) => return row(false, None),
            _ => return Ok(Row::pending(slot)),
        };
        let found = find_task(&self.runs, &self.record, slot.verifier_name()).await?;
        let found = found.as_ref().map(|found| &*found.summary);
        let is_current = is_settled || found.is_some_and(|found| rules.is_current(found));
        match rules.for_verifier(found, &slot.verifier_key(verifier, &agent.summary), is_current) {
            Step::Done(grade) => row(true, Some(grade)),
            Step::Wait => row(true, None),
            _ if is_settled => row(false, Some(Grade::VerifierError("it has not been graded".into()))),
            _ => row(false, None),
        }
    }
}
