//! Gives each of the user's folders a key, which it keeps when it is renamed.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Folder, bytes_of, state};

const FILE: &str = "known.json";

/// An inode's number and its birth time. The number alone is used again, and a device's changes with a reboot.
type Identity = (u64, Duration);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    key: String,
    /// Where it was last seen.
    path: OsString,
    identity: Option<Identity>,
}

fn identity_of(path: &Path) -> Option<Identity> {
    let found = path.symlink_metadata().ok()?;
    let born = found.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    (!born.is_zero()).then_some((found.ino(), born))
}

impl Known {
    /// Where the folder is now, if it is still in the same parent.
    fn find(&self) -> Option<PathBuf> {
        let (path, identity) = (Path::new(&self.path), self.identity?);
        let siblings = path.parent()?.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        std::iter::once(path.to_owned()).chain(siblings).find(|path| identity_of(path) == Some(identity))
    }
}

pub(super) fn key_of_path(path: &Path) -> String {
    ax_core::folders::key(rustix::system::uname().nodename().to_bytes(), path)
}

/// `path` is absolute, and without links.
pub(super) fn key(path: &Path) -> Result<String> {
    if !state::is_writable() {
        return Ok(key_of_path(path));
    }
    let identity = identity_of(path);
    state::update(FILE, |all: &mut Vec<Known>| {
        if let Some(index) = all.iter().position(|known| identity.is_some() && known.identity == identity) {
            relocate(all, index, path);
            return all[index].key.clone();
        }
        if let Some(index) = all.iter().position(|known| known.path == path) {
            let Some(renamed) = all[index].find() else {
                // A folder that took the place of one that is gone, such as a restored backup, stands for it.
                all[index].identity = identity;
                return all[index].key.clone();
            };
            relocate(all, index, &renamed);
        }
        let is_taken = all.iter().any(|known| known.key == key_of_path(path));
        let key = if is_taken { crate::client::random_id() } else { key_of_path(path) };
        all.push(Known { key: key.clone(), path: path.into(), identity });
        key
    })
}

/// Notes a folder's new path, and those of the folders that went with it.
fn relocate(all: &mut [Known], index: usize, to: &Path) {
    let from = PathBuf::from(std::mem::replace(&mut all[index].path, to.into()));
    for known in all.iter_mut().filter(|known| known.identity.is_some() && from != to) {
        let moved = Path::new(&known.path).strip_prefix(&from).map(|rest| to.join(rest));
        if let Some(moved) = moved.ok().filter(|moved| identity_of(moved) == known.identity) {
            known.path = moved.components().as_path().into();
        }
    }
}

/// Every folder that was given a key, with the path at which it was last seen.
pub(super) fn all() -> Result<Vec<Folder>> {
    let all: Vec<Known> = state::load(FILE)?;
    Ok(all.into_iter().map(|known| Folder { path: known.path.into(), key: known.key }).collect())
}

/// Where the folder with this key is, if it is one of this user's.
pub(super) fn locate(key: &str) -> Result<Option<PathBuf>> {
    let all: Vec<Known> = state::load(FILE)?;
    let found = all.into_iter().find(|known| known.key == key);
    Ok(found.map(|known| known.find().unwrap_or_else(|| known.path.into())).filter(|path| path.is_dir()))
}

/// A hash of a file's name and its exact time. `cp -a` and `mv` keep both, so it shows that one folder is a copy of
/// another. A time in whole seconds shows nothing.
pub(super) fn stamp(folder: &Path, name: &Path) -> Option<u64> {
    let found = folder.join(name).symlink_metadata().ok().filter(|found| found.mtime_nsec() != 0)?;
    let time = format!("{}.{} ", found.mtime(), found.mtime_nsec());
    let hash = blake3::Hasher::new().update(time.as_bytes()).update(&bytes_of(name)).finalize();
    hash.as_bytes().first_chunk().copied().map(u64::from_le_bytes)
}
