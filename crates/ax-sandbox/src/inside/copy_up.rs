//! Replaces a folder on an overlay with an equal one that lies wholly in the upper layer.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp, Timespec, Timestamps,
    XattrFlags, fchmod, fchown, fgetxattr, flistxattr, fremovexattr, fsetxattr, fstat, futimens, mkdirat, openat2,
    renameat, statx, unlinkat, utimensat,
};
use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid, geteuid};

use super::block_only;

/// Linux's limit, on one value and on the list of names.
const LARGEST_ATTRIBUTE: usize = 64 << 10;

/// Rebuilds the folder `name`. It works from the leaves up, and copies a folder's data before it moves any entry. So the tree looks unchanged but
/// for a moment in each folder, and also after a failure such as a full disk.
pub(super) fn folder(parent: &OwnedFd, name: &Path) -> Result<()> {
    let before = copy_entry(parent, name)?;
    if FileType::from_raw_mode(before.stx_mode.into()) != FileType::Directory {
        return Ok(());
    }
    let old = open(parent, name)?;
    // An overlay reports one link for a folder that is merged from layers.
    let opened = fstat(&old)?;
    if opened.st_nlink != 1 || (opened.st_uid, opened.st_gid) != (before.stx_uid, before.stx_gid) {
        return Ok(());
    }
    let entries = list(&old)?;
    entries.iter().try_for_each(|entry| folder(&old, entry))?;

    // PID 1 ends the work with SIGTERM, which must not leave the entries in two places. Blocking it cannot fail.
    let _ = block_only(&[libc::SIGTERM]);
    let replaced = replace(parent, name, &old, &entries, &before);
    let _ = block_only(&[]);
    replaced
}

/// Moves the entries of `old`, which all lie in the upper layer, to a new folder that takes its place.
fn replace(parent: &OwnedFd, name: &Path, old: &OwnedFd, entries: &[PathBuf], before: &Statx) -> Result<()> {
    let (temporary, new) = make_temporary(parent)?;
    let replaced = copy_attributes(old, &new)
        .and_then(|()| entries.iter().try_for_each(|entry| renameat(old, entry, &new, entry)))
        .and_then(|()| renameat(parent, &temporary, parent, name));
    if replaced.is_err() {
        list(&new)?.iter().try_for_each(|entry| renameat(&new, entry, old, entry))?;
        unlinkat(parent, &temporary, AtFlags::REMOVEDIR)?;
        return replaced;
    }
    fchown(&new, Some(Uid::from_raw(before.stx_uid)), Some(Gid::from_raw(before.stx_gid)))?;
    fchmod(&new, Mode::from_raw_mode(before.stx_mode.into()))?;
    futimens(&new, &times(before))
}

/// Gives `new` the extended attributes of `old`, in place of the access lists that it has inherited.
fn copy_attributes(old: &OwnedFd, new: &OwnedFd) -> Result<()> {
    for inherited in ["system.posix_acl_access", "system.posix_acl_default"] {
        // Most folders have none.
        let _ = fremovexattr(new, inherited);
    }
    let (mut names, mut value) = (vec![0u8; LARGEST_ATTRIBUTE], vec![0u8; LARGEST_ATTRIBUTE]);
    let length = flistxattr(old, &mut names[..])?;
    let is_ours = |name: &&[u8]| name.starts_with(b"user.") || name.starts_with(b"system.posix_acl_");
    for name in names[..length].split(|byte| *byte == 0).filter(is_ours) {
        let length = fgetxattr(old, name, &mut value[..])?;
        fsetxattr(new, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}

/// Has the kernel copy an entry to the upper layer, by setting its times to what they are.
fn copy_entry(parent: &OwnedFd, name: &Path) -> Result<Statx> {
    let status = statx(parent, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS)?;
    utimensat(parent, name, &times(&status), AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(status)
}

fn times(status: &Statx) -> Timestamps {
    let time = |time: StatxTimestamp| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() };
    Timestamps { last_access: time(status.stx_atime), last_modification: time(status.stx_mtime) }
}

fn open(parent: &OwnedFd, name: &Path) -> Result<OwnedFd> {
    let stay = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    openat2(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), stay)
}

fn list(folder: &OwnedFd) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).into()),
        }
    }
    Ok(names)
}

fn make_temporary(parent: &OwnedFd) -> Result<(PathBuf, OwnedFd)> {
    let mut number = 0u32;
    loop {
        let name = PathBuf::from(format!(".ax-rename-{number}"));
        match mkdirat(parent, &name, Mode::RWXU) {
            Err(Errno::EXIST) => number += 1,
            made => {
                let folder = made.and_then(|()| open(parent, &name))?;
                // Another user may have put a folder there meanwhile, which must not get a new owner.
                let found = fstat(&folder)?;
                let is_ours = found.st_uid == geteuid().as_raw() && list(&folder)?.is_empty();
                return if is_ours { Ok((name, folder)) } else { Err(Errno::EXIST) };
            }
        }
    }
}
