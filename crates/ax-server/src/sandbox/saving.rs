//! Takes snapshots of a sandbox, each of one moment, and logs them or their failure.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Event, Files};
use ax_core::id::RunId;
use ax_core::resource::Kind;
use ax_core::state::State;
use ax_snapshot::{Layer, empty};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::RunSandbox;
use crate::error::{Error, Result, blocking};
use crate::files::Pin;
use crate::run::{Run, Runs};

pub(super) const DEFAULT_INTERVAL: Duration = Duration::from_secs(30);
/// The waits before each further try of a snapshot that something disturbed, in milliseconds.
const RETRIES: [u64; 7] = [0, 10, 40, 150, 400, 800, 1600];

pub(super) struct Volumes {
    layers: Vec<(String, Layer)>,
    /// A layer remembers the objects of its latest snapshot, whether an event names that or not.
    pub(super) pins: Vec<Pin>,
}

impl Volumes {
    pub(super) fn new(layers: Vec<(String, Layer)>) -> Self {
        let probed = |(path, layer): (_, Layer)| (path, layer.with_writer_probe(ax_sandbox::may_be_open_for_writing));
        Self { layers: layers.into_iter().map(probed).collect(), pins: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Logging {
    Logged,
    /// The files are only looked at. A failure is logged all the same.
    Transient,
}

pub(crate) enum Capture {
    Taken(Files),
    /// What to tell the reader.
    Failed(String),
    /// The log has all that there is.
    NoSandbox,
}

impl RunSandbox {
    /// The files as they are now. They are durable, and safe from collection until the next snapshot. Files that are
    /// over the disk limit are refused, or they would fill the store in its place.
    pub(crate) async fn snapshot(&self, run: &Run) -> Result<Files> {
        let mut latest = self.latest.lock().await;
        *latest = None;
        let mut retries = RETRIES.into_iter();
        let files = loop {
            match (self.scan(run).await?, retries.next()) {
                (Ok(files), _) => break files,
                (Err(_), Some(wait)) => sleep(Duration::from_millis(wait)).await,
                (Err(disturbance), None) => return Err(Error::Conflict(disturbance)),
            }
        };
        Ok(latest.insert(files).clone())
    }

    /// The inner error says what changed the files meanwhile, so that they may not be of one moment.
    async fn scan(&self, run: &Run) -> Result<Result<Files, String>> {
        let (store, atespace, volumes) = (&run.server.files, run.name.atespace.clone(), self.volumes.clone());
        let (hold, allowance) = (store.hold().await, self.allowance.clone());
        let standstill = self.sandbox.stand_still().await?;
        let scanned = blocking(move || {
            allowance.measure().map_err(|outcome| Error::Conflict(outcome.message))?;
            let (_hold, mut volumes) = (hold, volumes.lock());
            let (moment, mut files) = (std::time::SystemTime::now(), Files::new());
            for (path, layer) in &mut volumes.layers {
                match layer.snapshot_of(moment) {
                    Err(changed @ ax_snapshot::Error::Changed(_)) => return Ok(Err(changed.to_string())),
                    snapshot => files.insert(path.clone(), snapshot?),
                };
            }
            volumes.pins = files.values().map(|snapshot| store.pin(&atespace, *snapshot)).collect();
            Ok::<_, Error>(Ok(files))
        });
        let scanned = scanned.await?;
        let held = standstill.end().await;
        Ok(if held { scanned } else { Err("a process goes on running when it is told to stop".into()) })
    }

    /// Looks without stopping any process.
    async fn may_have_changed(&self) -> bool {
        let volumes = self.volumes.clone();
        let looking = move || volumes.lock().layers.iter().any(|(_, layer)| layer.may_have_changed());
        tokio::task::spawn_blocking(looking).await.unwrap_or(true)
    }
}

/// Saves a run's files at every `interval` in which they have changed, until the handle is dropped.
pub(super) fn keep_saving(runs: &'static Runs, run: RunId, interval: Duration) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            sleep(interval).await;
            let Some(run) = runs.in_memory(run) else { return };
            if let Err(error) = run.save_if_changed().await {
                tracing::warn!("cannot log the files of {}: {error}", run.name);
            }
        }
    }))
}

/// Whether `files` are not what the log has. A volume that is absent there is an empty one.
fn differ(state: &State, files: &Files) -> bool {
    files.iter().any(|(path, snapshot)| state.files.get(path).copied().unwrap_or_else(empty) != *snapshot)
}

/// `files`, unless they are what the log already has.
pub(crate) fn changed(state: &State, files: Files) -> Option<Files> {
    differ(state, &files).then_some(files)
}

/// The events that log a snapshot, or its failure.
pub(crate) fn snapshot_events(state: &State, snapshot: &Result<Files>) -> Vec<Event> {
    match snapshot {
        Ok(files) => state.saved(files.clone(), differ(state, files)),
        Err(error) => state.not_saved(error),
    }
}

impl Run {
    /// Logs the sandbox's files if they have changed, or that they cannot be saved. The caller holds `workspace`.
    pub(crate) async fn save_files(self: &Arc<Self>, sandbox: &RunSandbox) -> Result<()> {
        self.save_files_with(sandbox, None).await
    }

    /// If the files are saved, `about_them` is logged in the same commit.
    pub(crate) async fn save_files_with(
        self: &Arc<Self>,
        sandbox: &RunSandbox,
        about_them: Option<Event>,
    ) -> Result<()> {
        let _saving = sandbox.saving.lock().await;
        let snapshot = sandbox.snapshot(self).await;
        let about_them = about_them.filter(|_| snapshot.is_ok());
        self.decide(|state| Ok(snapshot_events(state, &snapshot).into_iter().chain(about_them).collect())).await?;
        snapshot.map(drop)
    }

    /// For readers, who wait for no command and no copy to end.
    pub(crate) async fn capture_files(self: &Arc<Self>, logging: Logging) -> Result<Capture> {
        let Some(sandbox) = self.live_sandbox() else { return Ok(Capture::NoSandbox) };
        let _saving = sandbox.saving.lock().await;
        // Whoever has a conversation's workspace may yet roll it back.
        let workspace = self.workspace.try_lock();
        let is_provisional = workspace.is_err() && self.name.kind == Kind::Conversation;
        let snapshot = sandbox.snapshot(self).await;
        // A command that has ended meanwhile may have logged a later snapshot, which must stay the last.
        let latest = sandbox.latest.lock().await;
        let later_failed = || Error::Conflict("a snapshot right after this one failed".into());
        let snapshot = latest.clone().ok_or_else(|| snapshot.err().unwrap_or_else(later_failed));
        let log = self.lock().await?;
        if !self.live_sandbox().is_some_and(|live| Arc::ptr_eq(&live, &sandbox)) {
            return Ok(Capture::NoSandbox);
        }
        let events = match &snapshot {
            Ok(_) if logging == Logging::Transient && log.summary.status.snapshot_failure().is_none() => Vec::new(),
            Ok(files) if is_provisional => log.saved_provisionally(files.clone(), differ(&log, files)),
            Err(_) if is_provisional => Vec::new(),
            _ => snapshot_events(&log, &snapshot),
        };
        let capture = snapshot.map_or_else(|error| Capture::Failed(log.unsaved_message(error)), Capture::Taken);
        log.append(events).await.map(|_| capture)
    }

    async fn save_if_changed(self: &Arc<Self>) -> Result<()> {
        let Some(sandbox) = self.live_sandbox() else { return Ok(()) };
        // A tool call saves the files when it ends, and a crash before that rolls them back.
        if self.name.kind == Kind::Conversation && self.workspace.try_lock().is_err() {
            return Ok(());
        }
        // A reader's snapshot may have seen the last change, without logging it.
        let latest = sandbox.latest.lock().await.clone();
        let is_unlogged = self.lock().await.map(|log| latest.is_none_or(|files| differ(&log, &files)))?;
        if is_unlogged || sandbox.may_have_changed().await {
            self.capture_files(Logging::Logged).await?;
        }
        Ok(())
    }
}
