//! Logs the snapshots of a run's host, or their failure.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Event, Files};
use ax_core::resource::Kind;
use ax_core::state::State;
use ax_snapshot::empty;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Run, RunHost};
use crate::error::Result;
use crate::placement::{Capture, Logging};

/// Saves a run's files at every `interval` in which they have changed, until the handle is dropped.
pub(crate) fn keep_saving(run: &Arc<Run>, interval: Duration) -> AbortOnDropHandle<()> {
    let run = Arc::downgrade(run);
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            sleep(interval).await;
            let Some(run) = run.upgrade() else { return };
            if let Err(error) = run.save_if_changed().await {
                tracing::warn!("cannot log the files of {}: {error}", run.name);
            }
        }
    }))
}

/// Whether `files` differ from those in the log. A volume that the log lacks counts as empty.
fn differ(state: &State, files: &Files) -> bool {
    files.iter().any(|(path, snapshot)| state.files.get(path).copied().unwrap_or_else(empty) != *snapshot)
}

/// Returns `files`, or None if the log already has them.
pub(crate) fn changed(state: &State, files: Files) -> Option<Files> {
    differ(state, &files).then_some(files)
}

/// The events that log a snapshot, or its failure.
pub(crate) fn snapshot_events(state: &State, snapshot: &Result<Files, ax_host::Error>) -> Vec<Event> {
    match snapshot {
        Ok(files) => [state.saved(files.clone(), differ(state, files)), state.disk_freed()].concat(),
        Err(error @ ax_host::Error::DiskFull(_)) => [state.not_saved(error), state.disk_full()].concat(),
        Err(error) => state.not_saved(error),
    }
}

impl Run {
    /// Logs the host's files if they have changed, or that they cannot be saved. The caller holds `workspace`.
    pub async fn save_files(self: &Arc<Self>, host: &RunHost) -> Result<()> {
        self.save_files_with(host, None).await
    }

    /// If the files are saved, `about_them` is logged in the same commit.
    pub(crate) async fn save_files_with(self: &Arc<Self>, host: &RunHost, about_them: Option<Event>) -> Result<()> {
        let _saving = host.saving.lock().await;
        let snapshot = host.snapshot().await;
        let about_them = about_them.filter(|_| snapshot.is_ok());
        self.decide(|state| Ok(snapshot_events(state, &snapshot).into_iter().chain(about_them).collect())).await?;
        Ok(snapshot.map(drop)?)
    }

    /// Stops the host, and logs what its background processes wrote, or why that cannot be saved. The caller holds
    /// `workspace`.
    pub(crate) async fn put_host_away(self: &Arc<Self>) -> Result<()> {
        let Some(host) = self.host() else { return Ok(()) };
        host.kill().await;
        host.close_gateway().await;
        let saving = host.saving.lock().await;
        let snapshot = host.snapshot().await;
        let logged = self.decide(|state| Ok(snapshot_events(state, &snapshot))).await;
        drop(saving);
        self.discard_host().await;
        logged.map(drop)
    }

    /// Takes a snapshot for a reader, without waiting for a command or a copy to end.
    pub(crate) async fn capture_files(self: &Arc<Self>, logging: Logging) -> Result<Capture> {
        self.capture(logging, false).await
    }

    async fn capture(self: &Arc<Self>, logging: Logging, by_timer: bool) -> Result<Capture> {
        let Some(host) = self.host() else { return Ok(Capture::NoSandbox) };
        let _saving = host.saving.lock().await;
        // Whoever holds a conversation's workspace lock may still roll the files back.
        let workspace = self.workspace.try_lock();
        let is_provisional = workspace.is_err() && self.name.kind == Kind::Conversation;
        let snapshot = host.snapshot().await;
        // A command that has ended meanwhile may have logged a later snapshot, which must stay the last.
        let latest = host.latest_snapshot().await;
        let later_failed = || ax_host::Error::Conflict("a snapshot right after this one failed".into());
        let snapshot = latest.clone().ok_or_else(|| snapshot.err().unwrap_or_else(later_failed));
        let log = self.lock().await?;
        if !self.has_host(&host) {
            return Ok(Capture::NoSandbox);
        }
        let events = match &snapshot {
            Ok(_) if logging == Logging::Transient && log.summary.status.snapshot_failure().is_none() => Vec::new(),
            Ok(files) if is_provisional => log.saved_provisionally(files.clone(), differ(&log, files)),
            Err(_) if is_provisional => Vec::new(),
            Ok(files) if by_timer => log.saved_by_timer(files.clone(), differ(&log, files)),
            _ => snapshot_events(&log, &snapshot),
        };
        let capture = snapshot.map_or_else(|error| Capture::Failed(log.unsaved_message(error)), Capture::Taken);
        log.append(events).await.map(|_| capture)
    }

    async fn save_if_changed(self: &Arc<Self>) -> Result<()> {
        let Some(host) = self.host() else { return Ok(()) };
        // A tool call saves the files when it ends, and a crash before that rolls them back.
        if self.name.kind == Kind::Conversation && self.workspace.try_lock().is_err() {
            return Ok(());
        }
        // A reader's snapshot may have seen the last change, without logging it.
        let latest = host.latest_snapshot().await.clone();
        let is_unlogged = self.lock().await.map(|log| latest.is_none_or(|files| differ(&log, &files)))?;
        if is_unlogged || host.may_have_changed().await {
            self.capture(Logging::Logged, true).await?;
        }
        Ok(())
    }
}
