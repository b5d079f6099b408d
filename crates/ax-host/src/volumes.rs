//! A host's volumes: overlays that are restored from snapshots, and of which new snapshots are taken.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ax_core::event::Files;
use ax_core::id::Atespace;
use ax_core::spec::{ROOT, TMP};
use ax_sandbox::{Spec, Volume};
use ax_snapshot::{Layer, Live, empty};
use parking_lot::Mutex;

use crate::backend::Sandbox;
use crate::disk::DiskLimit;
use crate::error::{Error, Result, blocking};
use crate::file_store::{FileStore, Lower, Pin, Scratch};
use crate::spec::HostSpec;

/// The delays in milliseconds before each retry of a snapshot whose files changed during the scan.
const RETRIES: [u64; 7] = [0, 10, 40, 150, 400, 800, 1600];

pub(crate) struct Volumes {
    pub(crate) store: Arc<FileStore>,
    pub(crate) atespace: Atespace,
    layers: Arc<Mutex<Layers>>,
    /// The latest snapshot, unless that failed. The lock is held while one is taken.
    pub(crate) latest: tokio::sync::Mutex<Option<Files>>,
    _lowers: Vec<Arc<Lower>>,
    folder: Scratch,
}

struct Layers {
    by_path: Vec<(String, Layer)>,
    /// Pins the latest snapshots. A layer reuses their objects, so those must stay even if no event names them.
    pins: Vec<Pin>,
}

enum Scan {
    Taken(Files),
    /// The files changed during the scan, so the snapshot may be inconsistent. The text gives the cause.
    Disturbed(String),
}

impl Volumes {
    /// Lays out the files of `host` in a new folder, and adds them to `spec`.
    pub(crate) async fn restore(store: &Arc<FileStore>, host: &HostSpec, spec: &mut Spec) -> Result<Self> {
        let (folder, mut lowers, mut wanted) = (store.scratch(), Vec::new(), Vec::new());
        spec.dir = folder.path().into();
        for (index, (path, &snapshot)) in host.files.iter().enumerate() {
            if path == ROOT {
                wanted.push((path.clone(), None, snapshot, spec.image_upper.insert(spec.dir.join("root")).clone()));
                continue;
            }
            let base = host.lower_files.get(path).copied().unwrap_or_else(empty);
            let lower = if base == empty() { None } else { Some(store.lower(&host.atespace, base).await?) };
            let (upper, lower_path) =
                (spec.dir.join(format!("upper{index}")), lower.as_ref().map(|it| it.path().into()));
            spec.volumes.push(Volume { path: path.into(), lowers: Vec::from_iter(lower_path), upper: upper.clone() });
            wanted.push((path.clone(), Some(base), snapshot, upper));
            lowers.extend(lower);
        }
        let space = store.space(&host.atespace);
        let owners: Vec<_> = host.files.keys().map(|path| host.owners(path)).collect();
        let (folder, by_path) = blocking(move || {
            std::fs::create_dir(folder.path())?;
            let restore = |((path, base, snapshot, upper), owner): ((String, _, _, PathBuf), _)| {
                let mut layer = match base {
                    Some(base) => Layer::restore(&space, base, snapshot, &upper, owner),
                    None => Layer::restore_changes(&space, snapshot, &upper, owner),
                }?;
                if path == TMP {
                    layer.set_usual_root_mode(0o1777)?;
                }
                Ok((path, layer.with_writer_probe(ax_sandbox::may_be_open_for_writing)))
            };
            wanted.into_iter().zip(owners).map(restore).collect::<Result<Vec<_>>>().map(|layers| (folder, layers))
        })
        .await?;
        let layers = Arc::new(Mutex::new(Layers { by_path, pins: Vec::new() }));
        let (store, atespace) = (store.clone(), host.atespace.clone());
        Ok(Self { store, atespace, layers, latest: Default::default(), _lowers: lowers, folder })
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) async fn snapshot(&self, sandbox: &dyn Sandbox, limit: &Arc<DiskLimit>) -> Result<Files> {
        let mut latest = self.latest.lock().await;
        *latest = None;
        let mut retries = RETRIES.into_iter();
        loop {
            match (self.scan(sandbox, limit.clone()).await?, retries.next()) {
                (Scan::Taken(files), _) => return Ok(latest.insert(files).clone()),
                (Scan::Disturbed(_), Some(wait)) => tokio::time::sleep(Duration::from_millis(wait)).await,
                (Scan::Disturbed(cause), None) => return Err(Error::Conflict(cause)),
            }
        }
    }

    async fn scan(&self, sandbox: &dyn Sandbox, limit: Arc<DiskLimit>) -> Result<Scan> {
        let (store, atespace, layers) = (self.store.clone(), self.atespace.clone(), self.layers.clone());
        let hold = store.hold();
        let scan = move || {
            // Check the disk limit first, or files that exceed it would fill the snapshot store.
            limit.measure().map_err(|outcome| Error::Conflict(outcome.message))?;
            let (_hold, mut layers) = (hold, layers.lock());
            let (moment, mut files) = (SystemTime::now(), Files::new());
            for (path, layer) in &mut layers.by_path {
                match layer.snapshot_of(&Live::at(moment)) {
                    Err(changed @ ax_snapshot::Error::Changed(_)) => return Ok(Scan::Disturbed(changed.to_string())),
                    snapshot => files.insert(path.clone(), snapshot?),
                };
            }
            layers.pins = files.values().map(|snapshot| store.pin(&atespace, *snapshot)).collect();
            Ok::<_, Error>(Scan::Taken(files))
        };
        let mut scanned = None;
        let stayed_stopped = sandbox.while_stopped(Box::pin(async { scanned = Some(blocking(scan).await) })).await?;
        let scanned = scanned.transpose()?.filter(|_| stayed_stopped);
        Ok(scanned.unwrap_or_else(|| Scan::Disturbed("a process goes on running when it is told to stop".into())))
    }

    pub(crate) async fn may_have_changed(&self) -> bool {
        let layers = self.layers.clone();
        let looking = move || layers.lock().by_path.iter().any(|(_, layer)| layer.may_have_changed());
        tokio::task::spawn_blocking(looking).await.unwrap_or(true)
    }

    /// Holds more pins until the next snapshot of the volumes.
    pub(crate) fn keep(&self, pins: impl IntoIterator<Item = Pin>) {
        self.layers.lock().pins.extend(pins);
    }
}
