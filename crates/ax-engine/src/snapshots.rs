//! A run's files as they are now, on whichever server its sandbox runs. Every reader of files starts here.

use std::collections::BTreeSet;

use ax_core::id::{Seq, SnapshotId};
use ax_core::resource::Name;
use ax_core::state::State;
use ax_host::Pin;
use ax_store::Record;
use futures::TryStreamExt;

use crate::error::{Error, Result};
use crate::paging;
use crate::placement::{Capture, Logging};
use crate::run::Runs;

/// Returns `seq`, or the last seq if `seq` is zero. Fails if the log is shorter than that.
pub(crate) fn seq_in(record: &Record, seq: Seq) -> Result<Seq> {
    let Record { name, last_seq, .. } = record;
    match seq {
        Seq(0) => Ok(*last_seq),
        _ if seq <= *last_seq => Ok(seq),
        _ => Err(Error::OutOfRange(format!("seq {seq} not found: the log of {name} ends at {last_seq}"))),
    }
}

/// Takes a snapshot if the run has a sandbox, and returns the run as it is afterwards.
async fn capture(runs: &Runs, record: &Record, logging: Logging) -> Result<(Record, Capture)> {
    let capture = match runs.in_memory(record.id).filter(|run| run.host().is_some()) {
        Some(run) => run.capture_files(logging).await?,
        None => runs.placement.capture_elsewhere(record, logging).await?,
    };
    Ok((runs.reread(record).await?, capture))
}

fn refuse(name: &Name, failure: Option<&str>) -> Result<()> {
    failure.map_or(Ok(()), |why| Err(Error::Conflict(format!("{name}: {why}"))))
}

/// Fails if the files in `state` are out of date because a snapshot failed.
pub fn check_saved(name: &Name, state: &State) -> Result<()> {
    refuse(name, state.saving.failure.as_deref())
}

/// Returns the run's state after event `at`, and a pin of its files. For zero, the state has the current files. A caller
/// that shows the files also calls [`check_saved`].
pub(crate) async fn state_at(runs: &Runs, record: &Record, at: Seq) -> Result<(State, Pin)> {
    if at == Seq(0) {
        let _hold = runs.files.hold();
        let (_, state) = state_now(runs, record, Logging::Transient).await?;
        let pin = runs.files.space(&record.name.atespace).lease(state.needed_snapshots());
        return Ok((state, pin));
    }
    let mut state = runs.fold(record.id, seq_in(record, at)?).await?;
    let pin = pin_step(runs, record, at, &state).await?;
    if let Some(files) = state.saving.provisional.take() {
        state.files = files;
    }
    Ok((state, pin))
}

/// Pins the files of `state`, which is that after event `at`. Fails if thinning has removed them.
pub(crate) async fn pin_step(runs: &Runs, record: &Record, at: Seq, state: &State) -> Result<Pin> {
    match pin_kept(runs, record, state.needed_snapshots()).await? {
        (pin, gone) if gone.is_empty() => Ok(pin),
        _ => {
            let nearest = Vec::from_iter(nearest_steps(runs, record, at).await?.map(|seq| seq.to_string()));
            let name = &record.name;
            Err(Error::Conflict(format!(
                "{name} no longer has the files of event {at}, because its history was thinned; the nearest files are at event {}",
                nearest.join(" and at event ")
            )))
        }
    }
}

/// Pins those of a run's snapshots that the store still keeps for it, and also returns the others.
pub(crate) async fn pin_kept(
    runs: &Runs,
    record: &Record,
    mut snapshots: BTreeSet<SnapshotId>,
) -> Result<(Pin, BTreeSet<SnapshotId>)> {
    snapshots.remove(&ax_snapshot::empty());
    // What is released after the answer stays until this hold ends.
    let (_hold, asked) = (runs.files.hold(), Vec::from_iter(snapshots.iter().copied()));
    let kept = if asked.is_empty() { asked } else { runs.store.kept(record.id, &asked).await? };
    for snapshot in &kept {
        snapshots.remove(snapshot);
    }
    Ok((runs.files.space(&record.name.atespace).lease(kept), snapshots))
}

/// The last event before `at` and the first after it whose files are kept.
async fn nearest_steps(runs: &Runs, record: &Record, at: Seq) -> Result<impl Iterator<Item = Seq> + use<>> {
    let last = runs.reread(record).await?.last_seq;
    let (mut entries, mut steps) = (paging::entries(&runs.store, record.id, Seq(0), last), Vec::new());
    while let Some(mut entry) = entries.try_next().await? {
        if entry.event.is_step() || entry.event.files().is_some() {
            steps.push((entry.seq, Vec::from_iter(entry.event.snapshots_mut().into_iter().map(|snapshot| *snapshot))));
        }
    }
    let named = steps.iter().flat_map(|(_, snapshots)| snapshots).copied().collect();
    let gone = pin_kept(runs, record, named).await?.1;
    steps.retain(|(_, snapshots)| !snapshots.iter().any(|snapshot| gone.contains(snapshot)));
    let (before, after) = (steps.iter().rfind(|step| step.0 < at), steps.iter().find(|step| step.0 > at));
    Ok([before, after].map(|step| step.map(|step| step.0)).into_iter().flatten())
}

pub async fn state_now(runs: &Runs, record: &Record, logging: Logging) -> Result<(Seq, State)> {
    let (record, capture) = capture(runs, record, logging).await?;
    let mut state = runs.fold(record.id, record.last_seq).await?;
    match capture {
        Capture::Taken(files) => (state.files, state.saving.failure) = (files, None),
        Capture::Failed(why) => state.saving.failure = Some(why),
        Capture::NoSandbox => {}
    }
    Ok((record.last_seq, state))
}

/// Logs the files of the run's sandbox, if it has one, and returns the run as it is afterwards.
pub async fn save(runs: &Runs, record: &Record) -> Result<Record> {
    let (record, capture) = capture(runs, record, Logging::Logged).await?;
    let failure = match &capture {
        Capture::Taken(_) => None,
        Capture::Failed(why) => Some(why.as_str()),
        Capture::NoSandbox => record.summary.status.snapshot_failure(),
    };
    refuse(&record.name, failure).map(|()| record.clone())
}
