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

/// Names the folder itself. Containers that share a cgroup hierarchy may each have another one at the same path.
pub(crate) fn folder_name(home: &Home) -> std::io::Result<String> {
    let folder = home.folder.metadata()?;
    Ok(format!("{} {} {}", folder.dev(), folder.ino(), home.folder.display()))
}

/// This is the same for a server and for the next that holds its lock, which shows that the first is dead.
pub(crate) fn instance(home: &Home) -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")? + &folder_name(home)?)
}
