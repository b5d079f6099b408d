//! The snapshots of a server, and the scratch folder in which its hosts lie.

mod lowers;
mod pins;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::{Atespace, SnapshotId};
use ax_snapshot::{Owner, PackStore, Snapshots, Space, remove_tree};
use tokio::sync::{Notify, OwnedRwLockReadGuard, RwLock};

pub(crate) use self::lowers::Lower;
use self::lowers::Lowers;
pub use self::pins::Pin;
use self::pins::Pins;
use crate::error::{Error, Result, blocking};

pub struct FileStore {
    /// Holds all that must last as long as the log.
    pub folder: PathBuf,
    pub snapshots: Snapshots,
    scratch: PathBuf,
    /// Holds a file for each atespace that has garbage, so that a crash does not forget it.
    marks: PathBuf,
    pub(crate) owner: Owner,
    lowers: Lowers,
    /// Read by whoever writes objects that nothing names yet, and written by the collector.
    pub gate: Arc<RwLock<()>>,
    pins: Pins,
    pub marked: Notify,
}

/// A path in the scratch folder. What lies there is removed when this is dropped.
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        // A runtime that is gone has left the folder to the next start.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || remove_folder(&path));
        }
    }
}

impl FileStore {
    /// Moves aside what an earlier server left, and removes it while this one starts.
    pub fn discard_scratch(scratch: &Path) -> io::Result<()> {
        let trash = scratch.with_extension("old");
        if scratch.exists() {
            std::fs::create_dir_all(&trash)?;
            std::fs::rename(scratch, trash.join(uuid::Uuid::new_v4().to_string()))?;
        }
        if trash.exists() {
            tokio::task::spawn_blocking(move || remove_folder(&trash));
        }
        Ok(())
    }

    /// With `remote`, the packs are kept there, and so many bytes of them in a cache.
    pub fn open(folder: &Path, scratch: PathBuf, remote: Option<(Box<dyn PackStore>, u64)>) -> Result<Self> {
        let marks = folder.join("garbage");
        [&marks, &scratch]
            .into_iter()
            .try_for_each(|folder| ax_config::home::create_private(folder))
            .map_err(|error| Error::Io(error.to_string()))?;
        let (uid, gid) = ax_sandbox::host_owner();
        let (lowers, gate, pins, marked) = Default::default();
        Ok(Self {
            folder: folder.into(),
            snapshots: match remote {
                Some((packs, cache_bytes)) => Snapshots::remote(packs, &scratch.join("snapshots"), cache_bytes)?,
                None => Snapshots::open(&folder.join("snapshots"))?,
            },
            scratch,
            marks,
            owner: Owner { uid, gid },
            lowers,
            gate,
            pins,
            marked,
        })
    }

    pub fn space(&self, atespace: &Atespace) -> Space {
        self.snapshots.space(atespace)
    }

    pub(crate) fn scratch_folder(&self) -> &Path {
        &self.scratch
    }

    pub(crate) fn scratch(&self) -> Scratch {
        Scratch(self.scratch.join(uuid::Uuid::new_v4().simple().to_string()))
    }

    /// Nothing is collected while this is held.
    pub async fn hold(&self) -> OwnedRwLockReadGuard<()> {
        self.gate.clone().read_owned().await
    }

    /// Pins a snapshot that a client says it has uploaded.
    pub async fn pin_uploaded(self: &Arc<Self>, atespace: &Atespace, snapshot: SnapshotId) -> Result<Pin> {
        let (space, _hold) = (self.space(atespace), self.hold().await);
        if !blocking(move || space.contains(snapshot)).await? {
            return Err(Error::Conflict(format!("the server does not have snapshot {snapshot}; upload it first")));
        }
        Ok(self.pin(atespace, snapshot))
    }

    /// Notes that an atespace has, or is about to have, objects that nothing names.
    pub fn mark_garbage(&self, atespace: &Atespace) -> Result<()> {
        std::fs::File::create(self.marks.join(atespace.as_str()))?;
        self.marked.notify_one();
        Ok(())
    }

    pub fn marked_atespaces(&self) -> Result<Vec<Atespace>> {
        let names = std::fs::read_dir(&self.marks)?.map(|mark| mark.map(|mark| mark.file_name()));
        Ok(names.collect::<io::Result<Vec<_>>>()?.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
    }

    pub async fn stored_bytes(&self, atespaces: &[Atespace]) -> Result<u64> {
        let spaces: Vec<Space> = atespaces.iter().map(|atespace| self.space(atespace)).collect();
        blocking(move || spaces.iter().map(Space::stored_bytes).sum::<Result<u64, _>>()).await
    }

    /// Frees all that is neither pinned, `named` nor among `roots`. Nothing writes until `gate` is dropped.
    pub async fn collect<E: From<Error>>(
        &self,
        atespace: &Atespace,
        named: impl Future<Output = Result<Vec<SnapshotId>, E>>,
        mut roots: Vec<SnapshotId>,
        gate: impl Send + 'static,
    ) -> Result<(), E> {
        // Pins are read first: one that is dropped meanwhile has made way for an event.
        let pinned = self.pinned(atespace);
        // Another collection may have served it since the folder was read.
        if std::fs::remove_file(self.marks.join(atespace.as_str()))
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return Ok(());
        }
        let named = named.await?;
        self.spare(atespace, &pinned, &named)?;
        roots.extend(pinned.into_iter().chain(named));
        self.lowers.retain(atespace, &roots);
        let space = self.space(atespace);
        Ok(blocking(move || space.collect(&roots).map(|_| drop(gate))).await?)
    }

    /// Removes the scratch folder, for a server that stops.
    pub fn close(&self) {
        remove_folder(&self.scratch);
        remove_folder(&self.scratch.with_extension("old"));
    }
}

/// Removes a scratch folder. What cannot be removed now is removed at the next start.
pub fn remove_folder(folder: &Path) {
    if let Err(error) = remove_tree(folder) {
        tracing::warn!("cannot remove {}: {error}", folder.display());
    }
}
