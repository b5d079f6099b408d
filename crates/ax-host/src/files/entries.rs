//! Describes, moves and removes the entries of a host's folders. No link at the end of a path is followed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use ax_core::owner::{Ids, NOBODY};
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, Timespec, Timestamps, Uid, chownat, fchmod, fstatfs,
    futimens, mkdirat, openat, readlinkat, renameat, statat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use super::{FileApi, open_folder, regular, resolve};

/// How deep a tree is followed.
const DEEPEST: usize = 256;
const NANOSECONDS: i64 = 1_000_000_000;

#[derive(Debug, Clone, PartialEq)]
pub struct FileInfo {
    pub name: OsString,
    pub kind: FileKind,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime_ns: i64,
    /// When the entry last changed in any way. No program can set this.
    pub ctime_ns: i64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FileKind {
    File,
    Folder,
    Link(OsString),
    Other,
}

impl FileApi<'_> {
    pub async fn stat(&self, path: &Path) -> io::Result<FileInfo> {
        let info = self.at(path, |root, path| locate(root, path).and_then(|(folder, name)| describe(&folder, name)));
        Ok(self.as_seen_inside(info.await?))
    }

    /// With a single id, the work was done outside the sandbox's user namespace, where files have the host's ids.
    fn as_seen_inside(&self, info: FileInfo) -> FileInfo {
        let Some(owner) = self.only_owner else { return info };
        let (uid, gid) = if info.uid == ax_sandbox::host_owner().0 { owner } else { (NOBODY, NOBODY) };
        FileInfo { uid, gid, ..info }
    }

    /// Returns the entries of a folder, sorted by name.
    pub async fn entries(&self, folder: &Path) -> io::Result<Vec<FileInfo>> {
        let found = self.at(folder, |root, path| entries(&ordinary_folder(root, path)?)).await?;
        Ok(found.into_iter().map(|info| self.as_seen_inside(info)).collect())
    }

    /// Describes `path` under the empty path, and all below it under paths from there. A path that is missing gives
    /// nothing, and a tree of more than `most` entries fails with [`ErrorKind::FileTooLarge`].
    pub async fn survey(&self, path: &Path, most: usize) -> io::Result<BTreeMap<PathBuf, FileInfo>> {
        self.at(path, move |root, path| {
            let mut found = BTreeMap::new();
            match locate(root, path).and_then(|(folder, name)| describe(&folder, name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(found),
                top => found.insert(PathBuf::new(), top?),
            };
            if let Ok(folder) = ordinary_folder(root, path) {
                survey(&folder, Path::new(""), most, &mut found)?;
            }
            Ok(found)
        })
        .await
    }

    /// Those of an absolute path and its folders that do not exist.
    pub async fn missing(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        self.at(path, |root, path| {
            let is_missing =
                |path: &&Path| matches!(resolve(root, path, OFlags::PATH, Mode::empty()), Err(Errno::NOENT));
            Ok(path.ancestors().take_while(is_missing).map(PathBuf::from).collect())
        })
        .await
    }

    /// Gives what these absolute paths lead to another owner. A host with a single id has nobody else to give them to.
    pub async fn set_owner(&self, paths: Vec<PathBuf>, (uid, gid): Ids) -> io::Result<()> {
        if self.only_owner.is_some() || paths.is_empty() {
            return Ok(());
        }
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        self.at(self.cwd, move |root, _| {
            let give = |path: &PathBuf| {
                chownat(resolve(root, path, OFlags::PATH, Mode::empty())?, "", uid, gid, AtFlags::EMPTY_PATH)
            };
            Ok(paths.iter().try_for_each(give)?)
        })
        .await
    }

    /// Removes a file, a link or an empty folder or, if `recursive`, a folder with all that it holds.
    pub async fn remove(&self, path: &Path, recursive: bool) -> io::Result<()> {
        self.at(path, move |root, path| locate(root, path).and_then(|(folder, name)| remove(&folder, name, recursive)))
            .await
    }

    /// Renames an entry. Between volumes, and for a folder that an overlay cannot rename, it copies and removes.
    pub async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.at_each([from, to], move |root, [from, to]| {
            let ((source, old), (target, new)) = (locate(root, &from)?, locate(root, &to)?);
            match renameat(&source, old, &target, new) {
                Err(Errno::XDEV) => {}
                renamed => return Ok(renamed?),
            }
            // The copy gets its name last, so that a failure leaves what was there.
            let draft = OsString::from(format!(".ax-move-{}", uuid::Uuid::new_v4().simple()));
            let moved =
                copy(&source, old, &target, &draft, 0).and_then(|()| Ok(renameat(&target, &draft, &target, new)?));
            moved.inspect_err(|_| drop(remove(&target, &draft, true)))?;
            remove(&source, old, true)
        })
        .await
    }
}

/// /proc is refused, for the reason that [`regular`] gives.
fn ordinary_folder(root: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    let folder = open_folder(root, path)?;
    if fstatfs(&folder)?.f_type == PROC_SUPER_MAGIC {
        return Err(io::Error::new(ErrorKind::Unsupported, "only a command can read /proc"));
    }
    Ok(folder)
}

/// The folder that holds `path`, and its name there.
fn locate<'a>(root: BorrowedFd<'_>, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).unwrap_or((path, OsStr::new(".")));
    Ok((ordinary_folder(root, folder)?, name))
}

fn subfolder(folder: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(folder, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

fn describe(folder: &OwnedFd, name: &OsStr) -> io::Result<FileInfo> {
    let stat = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Folder,
        FileType::Symlink => FileKind::Link(OsString::from_vec(readlinkat(folder, name, Vec::new())?.into_bytes())),
        _ => FileKind::Other,
    };
    let time = |seconds: i64, part| seconds.saturating_mul(NANOSECONDS).saturating_add_unsigned(part);
    let (mtime_ns, ctime_ns) = (time(stat.st_mtime, stat.st_mtime_nsec), time(stat.st_ctime, stat.st_ctime_nsec));
    Ok(FileInfo {
        name: name.into(),
        kind,
        size: stat.st_size.unsigned_abs(),
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
        mtime_ns,
        ctime_ns,
    })
}

fn entries(folder: &OwnedFd) -> io::Result<Vec<FileInfo>> {
    let mut found = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        match (name != "." && name != "..").then(|| describe(folder, name)) {
            // It was removed after the folder was read.
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => {}
            described => found.extend(described.transpose()?),
        }
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(found)
}

/// Leaves out the contents of folders that cannot be read.
fn survey(folder: &OwnedFd, path: &Path, most: usize, found: &mut BTreeMap<PathBuf, FileInfo>) -> io::Result<()> {
    for entry in entries(folder).unwrap_or_default() {
        let path = path.join(&entry.name);
        if found.len() >= most || path.components().count() > DEEPEST {
            return Err(ErrorKind::FileTooLarge.into());
        } else if entry.kind == FileKind::Folder
            && let Ok(inner) = subfolder(folder, &entry.name)
            && fstatfs(&inner)?.f_type != PROC_SUPER_MAGIC
        {
            survey(&inner, &path, most, found)?;
        }
        found.insert(path, entry);
    }
    Ok(())
}

fn remove(folder: &OwnedFd, name: &OsStr, recursive: bool) -> io::Result<()> {
    match unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        removed => return Ok(removed?),
    }
    // This comes first even for a tree, so that the top of a volume is refused before it is emptied.
    match unlinkat(folder, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOTEMPTY) if recursive => {
            std::fs::remove_dir_all(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        removed => Ok(removed?),
    }
}

fn copy(source: &OwnedFd, old: &OsStr, target: &OwnedFd, new: &OsStr, depth: usize) -> io::Result<()> {
    let (info, flags) = (describe(source, old)?, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC);
    let made: OwnedFd = match &info.kind {
        FileKind::Link(leads_to) => return Ok(symlinkat(leads_to, target, new)?),
        FileKind::File => {
            let mut from = regular(openat(source, old, flags, Mode::empty())?)?;
            let mut to =
                File::from(openat(target, new, flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, Mode::RWXU)?);
            io::copy(&mut from, &mut to)?;
            to.into()
        }
        FileKind::Folder if depth < DEEPEST => {
            mkdirat(target, new, Mode::RWXU)?;
            let (from, to) = (subfolder(source, old)?, subfolder(target, new)?);
            entries(&from)?.iter().try_for_each(|entry| copy(&from, &entry.name, &to, &entry.name, depth + 1))?;
            to
        }
        FileKind::Folder | FileKind::Other => {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("{old:?} is a special file or lies too deep; use `mv`"),
            ));
        }
    };
    let time =
        Timespec { tv_sec: info.mtime_ns.div_euclid(NANOSECONDS), tv_nsec: info.mtime_ns.rem_euclid(NANOSECONDS) };
    futimens(made.as_fd(), &Timestamps { last_access: time, last_modification: time })?;
    // As with `mv`, the owner is kept if the user may give files away.
    let _ = std::os::unix::fs::fchown(&made, Some(info.uid), Some(info.gid));
    Ok(fchmod(&made, Mode::from_raw_mode(info.mode & 0o777))?)
}
