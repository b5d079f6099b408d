//! The folder of archives. An archive is a compressed export, whose objects lie in a folder that all archives of its
//! atespace share.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::export::{SHARED_FOLDER, Shared, line};
use ax_core::id::{Atespace, SnapshotId};
use ax_snapshot::{SharedFiles, disk_usage};
use ax_store::Record;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use crate::error::{Error, Result, blocking};
use crate::transfer::Transfers;

const SUFFIX: &str = ".ndjson.zst";

/// The archives that one sweep writes.
pub(super) struct Archives {
    folder: PathBuf,
    files: bool,
    /// These stay open until the sweep ends, so that nothing is pruned before its archive is in place.
    shared: Arc<Mutex<HashMap<Atespace, SharedFiles>>>,
}

impl Archives {
    pub(super) fn new(folder: PathBuf, files: bool) -> Self {
        Self { folder, files, shared: Arc::default() }
    }

    /// Returns once the run's archive and all that it needs are synced.
    pub(super) async fn write(&self, transfers: &Transfers, record: &Record) -> Result<()> {
        let (atespace, (lines, receiver)) = (record.name.atespace.clone(), mpsc::channel(4));
        let place = self.folder.join(atespace.as_str());
        let exporting = async {
            let lines = lines;
            let contents = transfers.export_log(record, self.files, &lines).await?;
            let shared = Vec::from_iter(contents.snapshots.iter().copied().filter(|id| *id != ax_snapshot::empty()));
            if shared.is_empty() {
                return Ok(());
            }
            let last = line(&Shared { shared })?;
            let (all, space, place) = (self.shared.clone(), transfers.files.space(&atespace), place.clone());
            blocking(move || {
                let mut all = all.lock();
                let opened = all.remove(space.atespace()).map_or_else(|| open_to_add(&place), Ok)?;
                let files = all.entry(space.atespace().clone()).or_insert(opened);
                Ok::<_, Error>(files.add(&space, &contents.snapshots).map(|()| drop(contents))?)
            })
            .await?;
            lines.send(last).await.map_err(|_| Error::Aborted("the archive was not written".into()))
        };
        let target = place.clone();
        let compressing = blocking(move || compress(&target, receiver).map_err(|error| cannot_write(&target, &error)));
        let (exported, written) = tokio::join!(exporting, compressing);
        let file = written.and_then(|file| exported.map(|()| file))?;
        let name: String =
            record.name.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-").chars().take(80).collect();
        let path = place.join(format!("{}-{name}-{}{SUFFIX}", record.name.kind.to_string().to_lowercase(), record.id));
        blocking(move || {
            file.persist(path).map_err(|failed| failed.error)?;
            place.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
        })
        .await
    }
}

fn cannot_write(place: &Path, error: &io::Error) -> Error {
    Error::Io(format!("cannot archive to {}: {error}", place.display()))
}

fn open_to_add(place: &Path) -> Result<SharedFiles> {
    let folder = place.join(SHARED_FOLDER);
    ax_config::home::create_private(&folder).map_err(|error| cannot_write(place, &error))?;
    Ok(SharedFiles::to_add(&folder)?)
}

fn compress(place: &Path, mut lines: mpsc::Receiver<Vec<u8>>) -> io::Result<NamedTempFile> {
    ax_config::home::create_private(place)?;
    let file = tempfile::Builder::new().prefix(".unfinished-").tempfile_in(place)?;
    let mut encoder = zstd::Encoder::new(file, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    std::iter::from_fn(|| lines.blocking_recv()).try_for_each(|line| encoder.write_all(&line))?;
    let file = encoder.finish()?;
    file.as_file().sync_all().map(|()| file)
}

/// Frees the shared files that no archive beside them needs. Returns the bytes.
pub(super) fn prune(folder: &Path, only: Option<&Atespace>) -> Result<u64> {
    let mut freed = 0;
    for place in folder.exists().then(|| folder.read_dir()).transpose()?.into_iter().flatten() {
        let place = place?.path();
        let shared = place.join(SHARED_FOLDER);
        if only.is_some_and(|only| !place.ends_with(only.as_str())) || !shared.is_dir() {
            continue;
        }
        let (files, before, mut roots) = (SharedFiles::to_prune(&shared)?, disk_usage(&shared), Vec::new());
        let refuse = |path: &Path, why: &dyn std::fmt::Display| {
            Error::Conflict(format!("{} was not pruned, because of {}: {why}", shared.display(), path.display()))
        };
        for entry in place.read_dir()? {
            let path = entry?.path();
            let is_unfinished = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            if path.is_file() && !is_unfinished {
                roots.extend(shared_snapshots(&path).map_err(|error| refuse(&path, &error))?);
            }
        }
        files.prune(&roots).map_err(|error| refuse(&place, &error))?;
        freed += before.saturating_sub(disk_usage(&shared));
    }
    Ok(freed)
}

/// What an archive needs of the shared files. It may have been renamed or decompressed since it was written.
fn shared_snapshots(path: &Path) -> io::Result<Vec<SnapshotId>> {
    let mut snapshots = Vec::new();
    for line in ax_snapshot::decompressed(BufReader::new(File::open(path)?))?.split(b'\n') {
        snapshots.extend(Shared::of_line(&line?).transpose()?.into_iter().flat_map(|last| last.shared));
    }
    Ok(snapshots)
}
