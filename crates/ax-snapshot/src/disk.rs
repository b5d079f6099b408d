//! Portable system calls on one name in an open folder. None follows a link, whatever changes meanwhile.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

const NANOS: i64 = 1_000_000_000;
/// How often an entry may change its type between a look and an open before it counts as gone.
const ATTEMPTS: usize = 8;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// The user and group that written files get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Returns the owner that this process's new files have anyway.
    pub fn current() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    /// Returns this owner if giving files to it takes a `chown`.
    pub(crate) fn if_foreign(self) -> Option<Self> {
        (self != Self::current()).then_some(self)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Stat {
    pub(crate) kind: FileType,
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) allocated: u64,
    pub(crate) links: u64,
    pub(crate) owner: (u32, u32),
    /// Device and inode.
    pub(crate) identity: (u64, u64),
    pub(crate) mtime_ns: i64,
    pub(crate) ctime_ns: i64,
}

impl From<fs::Stat> for Stat {
    #[allow(clippy::unnecessary_cast, reason = "the types of these fields differ between platforms")]
    fn from(stat: fs::Stat) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(NANOS).saturating_add(nanos);
        Self {
            kind: FileType::from_raw_mode(stat.st_mode),
            mode: stat.st_mode as u32 & 0o7777,
            size: stat.st_size as u64,
            allocated: stat.st_blocks as u64 * 512,
            links: stat.st_nlink as u64,
            owner: (stat.st_uid, stat.st_gid),
            identity: (stat.st_dev as u64, stat.st_ino as u64),
            mtime_ns: nanos(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            ctime_ns: nanos(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }
}

pub(crate) enum Opened {
    Folder(OwnedFd),
    File(File),
    Link(PathBuf),
    /// A socket, pipe or device.
    Special,
}

/// Opens a folder that our caller named, so a link to it is followed.
pub(crate) fn open_root(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, FOLDER, Mode::empty())?)
}

pub(crate) fn open_folder(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(dir, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())
}

/// Opens the folder that `names` lead to from `dir`.
pub(crate) fn descend(dir: &OwnedFd, names: &[impl AsRef<OsStr>]) -> io::Result<OwnedFd> {
    names.iter().try_fold(dir.try_clone()?, |dir, name| Ok(open_folder(dir, name.as_ref())?))
}

/// Returns the names in a folder, sorted.
pub(crate) fn list(dir: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut entries = fs::Dir::new(dir.try_clone()?)?;
    entries.rewind();
    let mut names = Vec::new();
    for entry in entries {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

pub(crate) fn stat(dir: impl AsFd, name: &OsStr) -> io::Result<Option<Stat>> {
    match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result?.into())),
    }
}

pub(crate) fn stat_of(fd: impl AsFd) -> io::Result<Stat> {
    Ok(fs::fstat(fd)?.into())
}

/// Opens the entry that `seen` describes, or what has replaced it. `None` means that it is gone.
pub(crate) fn open(dir: impl AsFd, name: &OsStr, mut seen: Stat) -> io::Result<Option<(Stat, Opened)>> {
    for _ in 0..ATTEMPTS {
        match open_as(dir.as_fd(), name, seen) {
            Ok(found) => return Ok(Some(found)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::INVAL | Errno::NXIO) => {}
            Err(error) => return Err(error.into()),
        }
        let Some(now) = stat(&dir, name)? else { break };
        seen = now;
    }
    Ok(None)
}

fn open_as(dir: BorrowedFd, name: &OsStr, seen: Stat) -> rustix::io::Result<(Stat, Opened)> {
    match seen.kind {
        FileType::Directory => {
            let folder = open_folder(dir, name)?;
            Ok((fs::fstat(&folder)?.into(), Opened::Folder(folder)))
        }
        FileType::RegularFile => {
            // It may be a pipe by now, and opening one would wait for a writer.
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = fs::openat(dir, name, flags, Mode::empty())?;
            let stat = Stat::from(fs::fstat(&file)?);
            if stat.kind == FileType::RegularFile { Ok((stat, Opened::File(file.into()))) } else { Err(Errno::INVAL) }
        }
        FileType::Symlink => {
            let target = OsString::from_vec(fs::readlinkat(dir, name, Vec::new())?.into_bytes());
            // Only macOS gives links modes.
            Ok((Stat { mode: 0o777, ..seen }, Opened::Link(target.into())))
        }
        _ => Ok((seen, Opened::Special)),
    }
}

/// Creates a file that only we can open until `finish` gives it its mode.
pub(crate) fn create_file(dir: impl AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(dir, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub(crate) fn create_link(
    dir: &OwnedFd,
    name: &OsStr,
    target: &Path,
    mtime_ns: i64,
    owner: Option<Owner>,
) -> io::Result<()> {
    fs::symlinkat(target, dir, name)?;
    finish_unopened(dir, name, mtime_ns, owner)
}

/// Sets the time and owner of a link or a pipe.
pub(crate) fn finish_unopened(dir: &OwnedFd, name: &OsStr, mtime_ns: i64, owner: Option<Owner>) -> io::Result<()> {
    fs::utimensat(dir, name, &times(mtime_ns), AtFlags::SYMLINK_NOFOLLOW)?;
    if let Some(Owner { uid, gid }) = owner {
        fs::chownat(dir, name, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

pub(crate) fn set_mode(fd: impl AsFd, mode: u32) -> io::Result<()> {
    Ok(fs::fchmod(fd, Mode::from_raw_mode(mode as fs::RawMode))?)
}

/// Sets the owner, mode and time of a file or folder whose contents are complete.
pub(crate) fn finish(fd: impl AsFd, mode: u32, mtime_ns: i64, owner: Option<Owner>) -> io::Result<()> {
    // The owner comes first, because changing it clears the setuid bit.
    if let Some(Owner { uid, gid }) = owner {
        std::os::unix::fs::fchown(&fd, Some(uid), Some(gid))?;
    }
    set_mode(&fd, mode)?;
    set_time(fd, mtime_ns)
}

pub(crate) fn set_time(fd: impl AsFd, mtime_ns: i64) -> io::Result<()> {
    Ok(fs::futimens(fd, &times(mtime_ns))?)
}

fn times(mtime_ns: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: mtime_ns.div_euclid(NANOS), tv_nsec: mtime_ns.rem_euclid(NANOS) },
    }
}
