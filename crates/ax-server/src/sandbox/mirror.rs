//! Carries a workspace from one sandbox to another. Each has files of its own, so a sandbox beside a run changes the
//! run's files only when it is let, and a rollback of one leaves the other alone.

use std::io;

use ax_core::id::SnapshotId;
use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;

use super::{RunSandbox, root};
use crate::error::{Error, Result, blocking};
use crate::files::Pin;
use crate::run::Run;

impl RunSandbox {
    /// The volume in which commands start, as it is now.
    pub(crate) async fn workspace(&self, run: &Run) -> Result<(SnapshotId, Pin)> {
        let files = self.snapshot(run).await?;
        let snapshot = files.get(&*self.cwd.to_string_lossy()).copied().unwrap_or_else(ax_snapshot::empty);
        Ok((snapshot, run.server.files.pin(&run.name.atespace, snapshot)))
    }

    /// Changes in that volume what differs between two snapshots.
    pub(crate) async fn alter(&self, run: &Run, old: SnapshotId, new: SnapshotId) -> Result<()> {
        if old == new {
            return Ok(());
        }
        let (space, path) = (run.server.files.space(&run.name.atespace), self.cwd.clone());
        let (sender, mut alterations) = mpsc::channel(16);
        let send = move |alteration| sender.blocking_send(alteration).map_err(|_| io::ErrorKind::BrokenPipe.into());
        let writing = self.sandbox.in_root(move |top| {
            let folder = root::open(top, &path, OFlags::DIRECTORY, Mode::empty())?;
            Ok::<_, Error>(ax_snapshot::alter(&folder, std::iter::from_fn(|| alterations.blocking_recv()))?)
        });
        let (read, written) = tokio::join!(blocking(move || space.alterations(old, new, send)), writing);
        written?.and(read)
    }
}
