//! Takes a consistent copy of a single server while it runs.
//!
//! The copy is what a power cut would have left at one moment: the log first, and then the snapshots, with no collection
//! in between. Collections wait only while the packs are linked into a folder, and not while a client reads that.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_host::FileStore;
use ax_store::Store;
use tempfile::TempDir;

use crate::collection::Collector;
use crate::error::{Error, Result, blocking};

/// The folder, beside the snapshots, in which backups wait to be sent.
const STAGING: &str = "backups.tmp";
/// The other files that last as long as the log: the keys, and the mark that a log of Google's AX was copied.
const SMALL_FILES: [&str; 3] = [crate::resources::SECRETS_KEY, crate::identity::KEYS, "copied"];
const ARCHIVE: &str = "archive";

pub struct Backups {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) collector: Arc<Collector>,
}

/// A copy, which is removed when this is dropped.
pub struct Backup {
    staged: TempDir,
    archive: PathBuf,
}

impl Backups {
    /// Removes the copies that an earlier server was sending.
    pub(crate) fn discard_staged(&self) -> Result<()> {
        Ok(FileStore::discard_scratch(&self.files.folder.join(STAGING))?)
    }

    pub async fn take(&self) -> Result<Backup> {
        let (files, staging) = (self.files.clone(), self.files.folder.join(STAGING));
        ax_config::home::create_private(&staging)?;
        let (staged, _paused) = (tempfile::tempdir_in(staging)?, self.collector.pause().await);
        if !self.store.copy_to(&staged.path().join(ax_config::home::LOG)).await? {
            return Err(Error::Conflict(
                "only a server whose log is a SQLite file can be copied; for PostgreSQL, back up the database and then its snapshots"
                    .into(),
            ));
        }
        blocking(move || {
            files.snapshots.link_into(&staged.path().join("snapshots"))?;
            for name in SMALL_FILES.into_iter().filter(|name| files.folder.join(name).exists()) {
                std::fs::copy(files.folder.join(name), staged.path().join(name))?;
            }
            Ok::<_, Error>(Backup { staged, archive: files.folder.join(ARCHIVE) })
        })
        .await
    }
}

impl Backup {
    /// Calls `visit` with each file and its path in the backup. It blocks.
    pub fn read(self, mut visit: impl FnMut(&Path, File) -> io::Result<()>) -> Result<()> {
        walk(self.staged.path(), Path::new(""), &mut visit)?;
        // Archives never change, and each was whole before the log lost its run.
        if self.archive.exists() {
            walk(&self.archive, Path::new(ARCHIVE), &mut visit)?;
        }
        Ok(())
    }
}

/// Visits a folder's files before it lists its subfolders, because an archive is written after the packs that it needs.
fn walk(folder: &Path, place: &Path, visit: &mut dyn FnMut(&Path, File) -> io::Result<()>) -> Result<()> {
    let unreadable = |path: &Path, error| Error::Io(format!("cannot copy {}: {error}", path.display()));
    let entries = folder.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| unreadable(folder, error))?;
    entries.sort_by_cached_key(|entry| entry.path().is_dir());
    for entry in entries {
        let (path, name) = (entry.path(), entry.file_name());
        let is_unfinished = name.as_encoded_bytes().starts_with(b".") || path.extension() == Some("partial".as_ref());
        if path.is_dir() {
            walk(&path, &place.join(name), visit)?;
        } else if !is_unfinished {
            visit(&place.join(name), File::open(&path).map_err(|error| unreadable(&path, error))?)?;
        }
    }
    Ok(())
}
