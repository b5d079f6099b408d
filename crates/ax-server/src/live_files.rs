//! A run's files as they are now, on whichever server its sandbox runs. Every reader of files starts here.

use std::time::Duration;

use ax_core::event::Files;
use ax_core::id::Seq;
use ax_core::resource::Name;
use ax_core::state::State;
use ax_proto::v1::{Ref, SnapshotRequest};
use ax_store::{Record, RunLocation};
use tokio::time::{Instant, sleep};

use crate::caller::Caller;
use crate::cluster::{Cluster, Errand};
use crate::error::{Error, Result};
use crate::requests;
use crate::run::fold;
use crate::sandbox::{Capture, Logging};
use crate::server::Server;

/// Between two tries to reach the server that holds a run.
const RETRY: Duration = Duration::from_millis(200);

/// Takes a snapshot if the run has a sandbox, and returns the run as it is afterwards.
async fn capture(server: &'static Server, record: &Record, logging: Logging) -> Result<(Record, Capture)> {
    let here = server.runs.in_memory(record.id).filter(|run| run.live_sandbox().is_some());
    let capture = match (here, server.peers()) {
        (Some(run), _) => run.capture_files(logging).await?,
        (None, Some(cluster)) => capture_elsewhere(cluster, record, logging).await?,
        (None, None) => Capture::NoSandbox,
    };
    Ok((server.store.get(record.id).await?.ok_or_else(|| Error::not_found(&record.name))?, capture))
}

/// Waits out a holder that is dead, since its lease ends.
async fn capture_elsewhere(cluster: &Cluster, record: &Record, logging: Logging) -> Result<Capture> {
    let Name { atespace, kind, name } = &record.name;
    let (atespace, kind, name, uid) = (atespace.to_string(), kind.to_string(), name.clone(), record.id.to_string());
    let request =
        SnapshotRequest { run: Some(Ref { atespace, kind, name, uid }), transient: logging == Logging::Transient };
    let patience = cluster.patience();
    loop {
        let holder = match cluster.database.locate(record.id).await? {
            RunLocation::Held(holder) if holder != cluster.database.id() => holder,
            _ => return Ok(Capture::NoSandbox),
        };
        let asking = async {
            let mut client = cluster.ask(holder, &Errand::for_caller(Caller::Owner)).await?;
            client.snapshot(request.clone()).await.map_err(Error::relayed)
        };
        match asking.await {
            Ok(response) => {
                let files = response.into_inner().files.into_iter().map(|(path, id)| Ok((path, id.parse()?)));
                return files.collect::<Result<Files>>().map(Capture::Taken);
            }
            Err(Error::Conflict(why)) => {
                return Ok(Capture::Failed(why.trim_start_matches(&format!("{}: ", record.name)).into()));
            }
            Err(Error::Unavailable(_)) if Instant::now() < patience => sleep(RETRY).await,
            Err(error) => return Err(error),
        }
    }
}

fn refuse(name: &Name, failure: Option<&str>) -> Result<()> {
    failure.map_or(Ok(()), |why| Err(Error::Conflict(format!("{name}: {why}"))))
}

/// Fails where the files of `state` are older than the run's were at that point, because a snapshot failed.
pub(crate) fn check_saved(name: &Name, state: &State) -> Result<()> {
    refuse(name, state.saving.failure.as_deref())
}

/// The run after event `at`, with the files that it had then. For zero, it has the files of now, which the caller
/// pins before it reads them. Whoever shows the files calls [`check_saved`].
pub(crate) async fn state_at(server: &'static Server, record: &Record, at: Seq) -> Result<State> {
    if at == Seq(0) {
        return state_now(server, record, Logging::Transient).await.map(|(_, state)| state);
    }
    let mut state = fold(server, record.id, requests::seq_in(record, at)?).await?;
    if let Some(files) = state.saving.provisional.take() {
        state.files = files;
    }
    Ok(state)
}

pub(crate) async fn state_now(server: &'static Server, record: &Record, logging: Logging) -> Result<(Seq, State)> {
    let (record, capture) = capture(server, record, logging).await?;
    let mut state = fold(server, record.id, record.last_seq).await?;
    match capture {
        Capture::Taken(files) => (state.files, state.saving.failure) = (files, None),
        Capture::Failed(why) => state.saving.failure = Some(why),
        Capture::NoSandbox => {}
    }
    Ok((record.last_seq, state))
}

/// Logs the files of the run's sandbox, if it has one, and returns the run as it is afterwards.
pub(crate) async fn save(server: &'static Server, record: &Record) -> Result<Record> {
    let (record, capture) = capture(server, record, Logging::Logged).await?;
    let failure = match &capture {
        Capture::Taken(_) => None,
        Capture::Failed(why) => Some(why.as_str()),
        Capture::NoSandbox => record.summary.status.snapshot_failure(),
    };
    refuse(&record.name, failure).map(|()| record.clone())
}
