//! Gives each of the user's folders a key, which it keeps when it is renamed.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Folder, bytes_of, state};

const FILE: &str = "known.json";

/// An inode's number and its birth time. The number alone is used again, and a device's changes with a reboot.
pub(super) type Identity = (u64, Duration);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    key: String,
    /// The path at which the folder was last seen.
    path: OsString,
    identity: Option<Identity>,
}

pub(super) fn identity_of(path: &Path) -> Option<Identity> {
    let found = path.symlink_metadata().ok()?;
    let born = found.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    (!born.is_zero()).then_some((found.ino(), born))
}

/// Finds folders that were renamed within their parent. It lists each parent once.
#[derive(Default)]
struct Finder(HashMap<PathBuf, HashMap<Identity, PathBuf>>);

impl Finder {
    fn find(&mut self, known: &Known) -> Option<PathBuf> {
        let (path, identity) = (Path::new(&known.path), known.identity?);
        if identity_of(path) == Some(identity) {
            return Some(path.into());
        }
        let siblings = self.0.entry(path.parent()?.into()).or_insert_with_key(|parent| {
            let paths = parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            paths.filter_map(|path| Some((identity_of(&path)?, path))).collect()
        });
        siblings.get(&identity).cloned()
    }
}

pub(super) fn key_of_path(path: &Path) -> String {
    ax_core::folders::key(rustix::system::uname().nodename().to_bytes(), path)
}

/// Returns the key of the folder at `path`, which is absolute and has no links. A folder that is new gets one.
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
            let Some(renamed) = Finder::default().find(&all[index]) else {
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

/// Returns the key of every folder that was ever given one.
pub(super) fn keys() -> Result<Vec<String>> {
    Ok(state::load::<Vec<Known>>(FILE)?.into_iter().map(|known| known.key).collect())
}

/// Returns the folders that still exist and that have one of the named state files, each at its present path.
pub(super) fn folders_with(names: &[&str]) -> Result<Vec<Folder>> {
    let (mut all, mut finder) = (state::load::<Vec<Known>>(FILE)?, Finder::default());
    all.retain(|known| state::path(&known.key).is_ok_and(|home| names.iter().any(|name| home.join(name).exists())));
    let locate =
        |known: Known| Folder { path: finder.find(&known).unwrap_or_else(|| known.path.into()), key: known.key };
    Ok(all.into_iter().map(locate).filter(|folder| folder.path.is_dir()).collect())
}

/// Returns a hash of a file's name and its exact time. `cp -a` and `mv` keep both, so it shows that one folder is a
/// copy of another. A time in whole seconds gives `None`, since unrelated files can share it.
pub(super) fn stamp(folder: &Path, name: &Path) -> Option<u64> {
    let found = folder.join(name).symlink_metadata().ok().filter(|found| found.mtime_nsec() != 0)?;
    let time = format!("{}.{} ", found.mtime(), found.mtime_nsec());
    let hash = blake3::Hasher::new().update(time.as_bytes()).update(&bytes_of(name)).finalize();
    hash.as_bytes().first_chunk().copied().map(u64::from_le_bytes)
}
