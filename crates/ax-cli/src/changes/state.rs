//! The small files in `AX_HOME/folders` in which a client remembers things about the user's folders.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_config::home::{Home, create_private};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::output::note;

/// Returns a path below `AX_HOME/folders`, which may not exist.
pub(super) fn path(name: &str) -> Result<PathBuf> {
    Ok(Home::root()?.join("folders").join(name))
}

/// Opens the file that has to be locked before the files in `folder` are changed.
fn lock_file(folder: &Path) -> Result<File> {
    create_private(folder)?;
    File::create(folder.join("lock")).with_context(|| format!("cannot write in {}", folder.display()))
}

/// Locks the lock file in `folder`, and tells the user if that means waiting.
pub(super) async fn lock(folder: &Path, exclusive: bool) -> Result<File> {
    let file = lock_file(folder)?;
    let attempt = if exclusive { file.try_lock() } else { file.try_lock_shared() };
    if attempt.is_ok() {
        return Ok(file);
    }
    note!("Waiting for another ax command that works on this folder.");
    let wait = move || if exclusive { file.lock() } else { file.lock_shared() }.map(|()| file);
    Ok(tokio::task::spawn_blocking(wait).await??)
}

/// Returns whether anything can be remembered. Where `AX_HOME` cannot be made, nothing can be pulled or pushed either.
pub(super) fn is_writable() -> bool {
    path("").and_then(|folder| lock_file(&folder)).is_ok()
}

/// Reads a state file that all folders share. Without an `AX_HOME`, it returns the empty value.
pub(super) fn load<T: DeserializeOwned + Default>(name: &str) -> Result<T> {
    path(name).map_or_else(|_| Ok(T::default()), |path| read(&path))
}

/// Changes such a file, under a lock.
pub(super) fn update<T, R>(name: &str, change: impl FnOnce(&mut T) -> R) -> Result<R>
where
    T: Serialize + DeserializeOwned + Default + Clone + PartialEq,
{
    let lock = lock_file(&path("")?)?;
    lock.lock()?;
    let before: T = load(name)?;
    let mut value = before.clone();
    let result = change(&mut value);
    if value != before {
        write(&path(name)?, &value)?;
    }
    Ok(result)
}

/// Reads a state file, or returns the empty value if it is missing.
pub(super) fn read<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(T::default()),
        bytes => bytes
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces the file atomically.
pub(super) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let replace = || {
        let folder = path.parent().unwrap_or(path);
        create_private(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
