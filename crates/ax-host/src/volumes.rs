//! A host's volumes: overlays that are restored from snapshots, and of which new snapshots are taken.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ax_core::event::Files;
use ax_core::id::Atespace;
use ax_core::spec::{ROOT, TMP};
use ax_sandbox::{Spec, Volume};
use ax_snapshot::{Layer, Overlay, Stack, empty};

use crate::backend::Sandbox;
use crate::disk::DiskLimit;
use crate::earlier_writes::EarlierWrites;
use crate::error::{Error, Result, blocking};
use crate::file_store::{FileStore, LeasedOverlay, Pin, Scratch, Upper, Uppers, remove_folder};
use crate::snapshot::{self, Scan};
use crate::spec::HostSpec;

/// The delays in milliseconds before each retry of a snapshot whose files changed during the scan.
const RETRIES: [u64; 7] = [0, 10, 40, 150, 400, 800, 1600];
/// What a file or a folder may take on disk beyond its content.
const BLOCK_BYTES: u64 = 4096;

pub(crate) struct Volumes {
    pub(crate) store: Arc<FileStore>,
    pub(crate) atespace: Atespace,
    pub(crate) uppers: Arc<Uppers>,
    /// The latest snapshot, unless that failed. The lock is held while one is taken.
    pub(crate) latest: tokio::sync::Mutex<Option<Files>>,
    /// Set once no process is left, and none can start.
    pub(crate) has_no_processes: AtomicBool,
    /// Each piece of work that the server does on the files holds a clone.
    pub(crate) writers: Arc<()>,
    /// About how much of the upper folders is a copy of what the run began with, which no disk limit counts.
    pub(crate) copied_bytes: u64,
    folder: Scratch,
}

impl Volumes {
    /// Lays out the files of `host` as shared lower folders and upper ones in a new folder, and adds them to `spec`.
    pub(crate) async fn restore(
        store: &Arc<FileStore>,
        host: &HostSpec,
        image_lease: &Option<ax_image::Lease>,
        spec: &mut Spec,
    ) -> Result<(Self, EarlierWrites)> {
        let (folder, space) = (store.scratch(), store.space(&host.atespace));
        let (mut earlier, mut wanted) = (EarlierWrites::new(space.clone()), Vec::new());
        let first_of = |path| host.starting_files.get(path).copied().unwrap_or_else(empty);
        let lease = space.lease(host.files.iter().flat_map(|(path, snapshot)| [*snapshot, first_of(path)]));
        let mut copied_bytes = 0;
        spec.dir = folder.path().into();
        for (index, (path, &snapshot)) in host.files.iter().enumerate() {
            let image = (path == ROOT).then(|| spec.image.clone());
            let overlay = Overlay { space: space.clone(), owners: host.owners(path), image };
            let leased = LeasedOverlay { overlay: overlay.clone(), _image: image_lease.clone() };
            // Without PID 1's help, only a folder that lies wholly in the upper one can be renamed.
            let below = if ax_sandbox::can_hold_renames() {
                store.lowers.lay_out(&leased, snapshot, first_of(path)).await?
            } else {
                let (space, first) = (space.clone(), first_of(path));
                let totals = blocking(move || space.totals(first)).await?;
                copied_bytes += totals.bytes + totals.entries * BLOCK_BYTES;
                Stack::default()
            };
            let upper = spec.dir.join(if path == ROOT { "root".into() } else { format!("upper{index}") });
            if path == ROOT {
                (spec.root_lowers, spec.image_upper) = (below.folders(), Some(upper.clone()));
            } else {
                spec.volumes.push(Volume { path: path.into(), lowers: below.folders(), upper: upper.clone() });
            }
            earlier.add(first_of(path), &below, upper.clone());
            wanted.push((path.clone(), overlay, below, snapshot, upper));
        }
        let (folder, by_path) = blocking(move || {
            std::fs::create_dir(folder.path())?;
            let restore = |(path, overlay, below, snapshot, upper): (String, Overlay, Stack, _, PathBuf)| {
                let mut layer = Layer::restore_in(&overlay, below.snapshot(), snapshot, &upper)?;
                if path == TMP {
                    layer.set_usual_root_mode(0o1777)?;
                }
                Ok(Upper { path, layer: layer.with_writer_probe(ax_sandbox::may_be_open_for_writing), below })
            };
            wanted.into_iter().map(restore).collect::<Result<Vec<_>>>().map(|layers| (folder, layers))
        })
        .await?;
        let (store, atespace, uppers) = (store.clone(), host.atespace.clone(), Arc::new(Uppers::new(by_path, lease)));
        let (latest, has_no_processes, writers) = Default::default();
        Ok((Self { store, atespace, uppers, latest, has_no_processes, writers, copied_bytes, folder }, earlier))
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) async fn snapshot(&self, sandbox: &Arc<dyn Sandbox>, limit: &Arc<DiskLimit>) -> Result<Files> {
        let mut latest = self.latest.lock().await;
        if let Some(last) = self.uppers.last() {
            return Ok(last);
        }
        *latest = None;
        let is_last = self.has_no_processes.load(Ordering::Acquire) && Arc::strong_count(&self.writers) == 1;
        let mut retries = RETRIES.into_iter();
        loop {
            match (self.scan(sandbox, limit, retries.len() < RETRIES.len()).await?, retries.next()) {
                (Scan::Taken(files), _) => {
                    self.uppers.set_last(is_last.then(|| files.clone()));
                    return Ok(latest.insert(files).clone());
                }
                (Scan::Disturbed(_), Some(wait)) => tokio::time::sleep(Duration::from_millis(wait)).await,
                (Scan::Disturbed(cause), None) => return Err(Error::Conflict(cause)),
            }
        }
    }

    async fn scan(&self, sandbox: &Arc<dyn Sandbox>, limit: &Arc<DiskLimit>, is_retry: bool) -> Result<Scan> {
        let (store, atespace, uppers) = (self.store.clone(), self.atespace.clone(), self.uppers.clone());
        let (hold, stopped, limit) = (store.hold(), sandbox.clone(), limit.clone());
        let scan = move || {
            let (_hold, mut layers) = (hold, uppers.state.lock());
            if layers.is_given_up {
                return Err(Error::Conflict("the sandbox has been removed".into()));
            }
            let scanned = snapshot::take(&store.space(&atespace), &mut layers.by_path, &*stopped, &limit, is_retry)?;
            if let Scan::Taken(files) = &scanned {
                store.lowers.remember(&atespace, &uppers, &layers.by_path, files);
                layers.pins = files.values().map(|snapshot| store.pin(&atespace, *snapshot)).collect();
            }
            Ok(scanned)
        };
        let mut scanned = None;
        let stayed_stopped = sandbox.while_stopped(Box::pin(async { scanned = Some(blocking(scan).await) })).await?;
        let scanned = scanned.transpose()?.filter(|_| stayed_stopped);
        Ok(scanned.unwrap_or_else(|| Scan::Disturbed("a process goes on running when it is told to stop".into())))
    }

    pub(crate) async fn may_have_changed(&self) -> bool {
        let uppers = self.uppers.clone();
        let looking = move || uppers.state.lock().by_path.iter().any(|upper| upper.layer.may_have_changed());
        tokio::task::spawn_blocking(looking).await.unwrap_or(true)
    }

    /// Holds more pins until the next snapshot of the volumes.
    pub(crate) fn keep(&self, pins: impl IntoIterator<Item = Pin>) {
        self.uppers.state.lock().pins.extend(pins);
    }

    /// Removes the folder of a host that has ended, after moving what is worth keeping into the cache.
    pub(crate) async fn discard(&self) {
        let (store, uppers, folder) = (self.store.clone(), self.uppers.clone(), self.folder().to_owned());
        let discard = move || {
            store.lowers.seal(&uppers);
            drop(uppers.state.lock().give_up());
            store.lowers.trim_soon();
            remove_folder(&folder);
        };
        let _ = tokio::task::spawn_blocking(discard).await;
    }
}
