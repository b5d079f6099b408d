//! A server's snapshots, its cache of layers, and the scratch folder that holds its hosts' folders.

mod garbage;
mod lowers;
mod uppers;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::{Atespace, SnapshotId};
use ax_snapshot::{Owners, PackStore, Snapshots, Space, remove_tree};

use self::garbage::Holds;
pub use self::garbage::{Hold, Marks};
pub(crate) use self::lowers::LeasedOverlay;
use self::lowers::LowerCache;
pub use self::uppers::FilesWanted;
pub(crate) use self::uppers::{Upper, Uppers};
use crate::error::{Error, Result, blocking};

const LAYERS: &str = "layers";
const SNAPSHOTS: &str = "snapshots";

/// Keeps a snapshot from being collected until the pin is dropped.
pub type Pin = ax_snapshot::Lease;

pub struct FileStore {
    /// Holds all that must last as long as the log.
    pub folder: PathBuf,
    pub snapshots: Snapshots,
    scratch: PathBuf,
    /// Holds the cache of layers.
    pub layers: PathBuf,
    pub marks: Arc<Marks>,
    pub(crate) owner: Owners,
    pub(crate) lowers: Arc<LowerCache>,
    holds: Holds,
}

/// A path in the scratch folder. Its contents are removed when this is dropped.
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        // If the tokio runtime has shut down, the next server start removes the folder.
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

    /// Opens the store. `remote` is a remote store for the packs, and the size in bytes of their local cache.
    pub fn open(folder: &Path, scratch: PathBuf, remote: Option<(Box<dyn PackStore>, u64)>) -> Result<Self> {
        let marks = Arc::new(Marks { folder: folder.join("garbage"), added: Default::default() });
        // Layers outlast the server only if its snapshots do. Either way they are on the scratch folder's file system.
        let layers = if folder.starts_with(&scratch) { folder.join(LAYERS) } else { scratch.with_file_name(LAYERS) };
        [&marks.folder, &scratch, &layers]
            .into_iter()
            .try_for_each(|folder| ax_config::home::create_private(folder))
            .map_err(|error| Error::Io(error.to_string()))?;
        let owner = Owners::single(ax_sandbox::host_owner());
        let snapshots = match remote {
            Some((packs, cache_bytes)) => Snapshots::remote(packs, &scratch.join(SNAPSHOTS), cache_bytes)?,
            None => Snapshots::open(&folder.join(SNAPSHOTS))?,
        };
        let (spared, lowers, holds) = (marks.clone(), Arc::new(LowerCache::open(&layers)?), Holds::default());
        let snapshots = snapshots.on_garbage(move |atespace| {
            if let Err(error) = spared.add(atespace) {
                tracing::warn!("an unused snapshot stays until the next collection: {error}");
            }
        });
        Ok(Self { folder: folder.into(), snapshots, scratch, layers, marks, owner, lowers, holds })
    }

    pub fn space(&self, atespace: &Atespace) -> Space {
        self.snapshots.space(atespace)
    }

    pub fn scratch_folder(&self) -> &Path {
        &self.scratch
    }

    /// The folder with what this server keeps of a remote store. It exists only where there is one.
    pub fn remote_cache(&self) -> PathBuf {
        self.scratch.join(SNAPSHOTS)
    }

    pub(crate) fn scratch(&self) -> Scratch {
        Scratch(self.scratch.join(uuid::Uuid::new_v4().simple().to_string()))
    }

    pub fn hold(&self) -> Hold {
        self.holds.take()
    }

    /// Waits for the holds that exist now, and not for later ones.
    pub async fn until_holds_end(&self) {
        self.holds.until_dropped().await;
    }

    /// Pins a snapshot that is known to be alive: an event names it, or the caller has made it under a [`Hold`].
    pub fn pin(&self, atespace: &Atespace, snapshot: SnapshotId) -> Pin {
        self.space(atespace).lease([snapshot])
    }

    /// Pins a snapshot that a client says it has uploaded.
    pub async fn pin_uploaded(&self, atespace: &Atespace, snapshot: SnapshotId) -> Result<Pin> {
        let space = self.space(atespace);
        let pin = blocking(move || space.lease_if_stored(snapshot)).await?;
        pin.ok_or_else(|| Error::Conflict(format!("the server does not have snapshot {snapshot}; upload it first")))
    }

    pub async fn stored_bytes(&self, atespaces: &[Atespace]) -> Result<u64> {
        let spaces: Vec<Space> = atespaces.iter().map(|atespace| self.space(atespace)).collect();
        blocking(move || spaces.iter().map(Space::stored_bytes).sum::<Result<u64, _>>()).await
    }

    /// Removes the cached layers of the snapshots that a collection has freed, each once no host uses it.
    pub async fn forget_collected(&self, atespace: &Atespace) {
        let (lowers, space) = (self.lowers.clone(), self.space(atespace));
        let _ = tokio::task::spawn_blocking(move || lowers.forget_collected(&space)).await;
    }

    /// Keeps the cache of layers within its size, and syncs it so that it outlasts a crash.
    pub fn tend_layers_forever(&self) -> impl Future<Output = ()> + use<> {
        self.lowers.clone().tend_forever(self.snapshots.clone())
    }

    /// Removes the scratch folder, for a server that stops.
    pub fn close(&self) {
        self.lowers.close();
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
