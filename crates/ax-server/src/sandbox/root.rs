//! Paths below a sandbox's `/`, whose links are the agent's and must never lead out of it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, mkdirat, openat2};
use rustix::io::Errno;

pub(crate) fn open(root: BorrowedFd<'_>, path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    loop {
        match openat2(root, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS) {
            // A rename anywhere on the host has made a ".." uncertain.
            Err(Errno::AGAIN) if !flags.contains(OFlags::NONBLOCK) => {}
            other => return Ok(other?),
        }
    }
}

/// Like `mkdir -p`, for an absolute path.
pub(crate) fn make_folders(root: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let folders: Vec<_> = path.ancestors().filter_map(|folder| folder.parent().zip(folder.file_name())).collect();
    for (parent, name) in folders.into_iter().rev() {
        let parent = open(root, parent, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
        match mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
