//! Keeps a second server out of a server's folder.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, bail};
use ax_config::home::Home;
use tokio::time::{Instant, sleep};

/// Waits for at most `patience` until the server that has the lock has left.
pub(crate) async fn lock(home: &Home, patience: Duration) -> anyhow::Result<File> {
    let (path, deadline) = (home.server_lock(), Instant::now() + patience);
    let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(Duration::from_millis(10)).await,
            Err(TryLockError::WouldBlock) => {
                bail!("another server is using {}; stop it with `ax daemon stop`", home.folder.display())
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
    }
}

/// Identifies the server's folder by device, inode and path. The path is not enough, because containers that share a
/// cgroup hierarchy may each have a different folder there.
pub(crate) fn folder_name(home: &Home) -> std::io::Result<String> {
    let folder = home.folder.metadata()?;
    Ok(format!("{} {} {}", folder.dev(), folder.ino(), home.folder.display()))
}

/// Returns an id that a server shares with the next one to hold its lock. A match proves that the earlier one is dead.
pub(crate) fn instance(home: &Home) -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")? + &folder_name(home)?)
}
