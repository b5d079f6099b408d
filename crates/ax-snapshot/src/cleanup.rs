//! Measures and removes trees that a sandbox made, at any depth and without following a link.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::disk;

/// Folders deeper than this are closed on the way down and found again through "..".
const KEPT_OPEN: usize = 32;

/// Removes a tree whatever its modes. One that is absent is fine.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    remove_at(CWD, path.as_os_str())
}

pub(crate) fn remove_at(start: BorrowedFd, path: &OsStr) -> io::Result<()> {
    let enter = |dir: BorrowedFd, name: &OsStr| match fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(None),
        Err(Errno::ISDIR) => open_for_removal(dir, name).map(Some),
        Err(error) => Err(error.into()),
    };
    traverse(start, path.as_ref(), enter, |dir, name| match fs::unlinkat(dir, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOENT) => Ok(()),
        result => Ok(result?),
    })
}

fn open_for_removal(dir: BorrowedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = fs::openat(dir, name, flags, Mode::empty())?;
    if disk::stat_of(&handle)?.mode & 0o700 != 0o700 {
        // An unreadable folder cannot be opened for fchmod, and chmod by name would follow a link.
        fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
    }
    Ok(disk::open_folder(handle, ".".as_ref())?)
}

/// Returns the bytes allocated below a folder, counting hard links once. What vanishes or cannot be read is left out.
pub fn disk_usage(path: &Path) -> u64 {
    let (mut total, mut linked) = (0, HashSet::new());
    let enter = |dir: BorrowedFd, name: &OsStr| {
        let Ok(Some(stat)) = disk::stat(dir, name) else { return Ok(None) };
        let is_folder = stat.kind == FileType::Directory;
        if is_folder || stat.links == 1 || linked.insert(stat.identity) {
            total += stat.allocated;
        }
        Ok(is_folder.then(|| disk::open_folder(dir, name).ok()).flatten())
    };
    // After a failure, the bytes counted so far are returned.
    let _ = traverse(CWD, path, enter, |_, _| Ok(()));
    total
}

struct Level {
    name: OsString,
    dir: Option<OwnedFd>,
    identity: (u64, u64),
    unvisited: Vec<OsString>,
}

impl Level {
    fn new(name: OsString, dir: OwnedFd) -> io::Result<Self> {
        Ok(Self { name, identity: disk::stat_of(&dir)?.identity, unvisited: disk::list(&dir)?, dir: Some(dir) })
    }
}

/// Calls `enter` on every entry, descends into the folder it returns, and calls `leave` once that is done.
fn traverse(
    start: BorrowedFd,
    path: &Path,
    mut enter: impl FnMut(BorrowedFd, &OsStr) -> io::Result<Option<OwnedFd>>,
    mut leave: impl FnMut(BorrowedFd, &OsStr) -> io::Result<()>,
) -> io::Result<()> {
    // A trailing slash would have the kernel follow a link.
    let path = path.components().as_path().as_os_str();
    let Some(root) = enter(start, path)? else { return Ok(()) };
    let mut levels = vec![Level::new(path.into(), root)?];
    while let Some(mut level) = levels.pop() {
        // Without a descriptor, the way back to this folder was moved, and what is left of it is given up.
        let Some(dir) = &level.dir else { continue };
        if let Some(name) = level.unvisited.pop() {
            let child = enter(dir.as_fd(), &name)?.map(|child| Level::new(name, child)).transpose()?;
            if child.is_some() && levels.len() >= KEPT_OPEN {
                level.dir = None;
            }
            levels.push(level);
            levels.extend(child);
        } else if let Some(parent) = levels.last_mut() {
            if parent.dir.is_none() {
                let above = disk::open_folder(dir, "..".as_ref()).ok();
                parent.dir = above.filter(|up| disk::stat_of(up).is_ok_and(|stat| stat.identity == parent.identity));
            }
            if let Some(above) = &parent.dir {
                leave(above.as_fd(), &level.name)?;
            }
        }
    }
    leave(start, path)
}
