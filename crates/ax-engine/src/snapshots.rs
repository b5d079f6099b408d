//! A run's files as they are now, on whichever server its sandbox runs. Every reader of files starts here.

use ax_core::id::Seq;
use ax_core::resource::Name;
use ax_core::state::State;
use ax_store::Record;

use crate::error::{Error, Result};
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

/// Returns the run's state after event `at`. For zero, the state has the current files, which no event names: the
/// caller takes a hold first, and pins them. A caller that shows the files also calls [`check_saved`].
pub(crate) async fn state_at(runs: &Runs, record: &Record, at: Seq) -> Result<State> {
    if at == Seq(0) {
        return state_now(runs, record, Logging::Transient).await.map(|(_, state)| state);
    }
    let mut state = runs.fold(record.id, seq_in(record, at)?).await?;
    if let Some(files) = state.saving.provisional.take() {
        state.files = files;
    }
    Ok(state)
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
