//! The room on this server's disk. A file beside the log holds some in reserve, and is removed once the disk is full. The
//! log can then still say which runs wait, and take the cancels and deletions that make room.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ax_host::FileStore;
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use tokio::sync::Notify;

use crate::error::{Error, Result, blocking};

const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 8 << 20;
/// With less than this, the disk counts as full. It is more than the reserve, which is not for new work.
pub(crate) const LEAST_BYTES: u64 = 2 * RESERVE_BYTES;
const RECHECK: Duration = Duration::from_secs(1);

pub struct FreeSpace {
    /// The log's folder, and the one that holds the hosts' files.
    folders: [PathBuf; 2],
    /// A write has found the disk full, and it has not had room since.
    is_short: AtomicBool,
    became_short: Notify,
}

fn free_in(folder: &Path) -> u64 {
    statvfs(folder).map_or(u64::MAX, |stat| stat.f_bavail.saturating_mul(stat.f_frsize))
}

/// Frees the reserve in `folder` if its disk is full, so that a server can start there.
pub fn make_room_to_start(folder: &Path) {
    if free_in(folder) < LEAST_BYTES {
        let _ = std::fs::remove_file(folder.join(RESERVE));
    }
}

impl FreeSpace {
    pub(crate) fn new(files: &FileStore) -> Self {
        let folders = [files.folder.clone(), files.scratch_folder().into()];
        Self { folders, is_short: AtomicBool::new(false), became_short: Notify::new() }
    }

    pub fn bytes(&self) -> u64 {
        self.folders.iter().map(|folder| free_in(folder)).min().unwrap_or_default()
    }

    /// Fails if the disk is too full for new work.
    pub(crate) fn check(&self) -> Result<()> {
        match self.bytes() {
            LEAST_BYTES.. => Ok(()),
            bytes => Err(Error::DiskFull(format!("{} KiB are free", bytes >> 10))),
        }
    }

    /// Fails while the log lives on its reserve. This costs nothing otherwise.
    pub(crate) fn check_if_short(&self) -> Result<()> {
        if self.is_short.load(Ordering::Relaxed) { self.check() } else { Ok(()) }
    }

    /// Gives up the reserve, after a write has found the disk full.
    pub(crate) fn release_reserve(&self) {
        self.is_short.store(true, Ordering::Relaxed);
        let _ = std::fs::remove_file(self.folders[0].join(RESERVE));
        self.became_short.notify_one();
    }

    /// Makes the reserve, and makes it again whenever there is room after it was given up.
    pub(crate) async fn keep_reserve_forever(self: Arc<Self>) {
        loop {
            while self.check().is_err() {
                tokio::time::sleep(RECHECK).await;
            }
            self.is_short.store(false, Ordering::Relaxed);
            let path = self.folders[0].join(RESERVE);
            let reserve = move || {
                let file = File::options().write(true).create(true).truncate(false).open(path)?;
                fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES).map_err(std::io::Error::from)
            };
            if let Err(error) = blocking(reserve).await {
                tracing::info!("the log has no reserve for a full disk: {error}");
            }
            self.became_short.notified().await;
            tokio::time::sleep(RECHECK).await;
        }
    }
}
