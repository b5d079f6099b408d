//! Makes detached mounts and attaches them to a tree whose symlinks may be hostile.

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, mkdirat, mknodat, openat, readlinkat};
use rustix::io::{Errno, Result};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, mount, move_mount, open_tree,
};
use rustix::process::chdir;

use crate::sys::checked;

pub(super) const WRITABLE: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(super) const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);
pub(super) const FOLDER_MODE: Mode = Mode::from_raw_mode(0o755);
pub(super) const FILE_MODE: Mode = Mode::from_raw_mode(0o644);
const MAX_SYMLINKS: usize = 40;
/// The longest value that `fsconfig` takes.
const LONGEST_OPTION: usize = 255;

/// Creates a file system. An option is `name` or `name=value`.
pub(super) fn create(kind: &str, options: &[&str], flags: MountAttrFlags) -> Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", kind)?;
    for option in options {
        match option.split_once('=') {
            Some((name, value)) => fsconfig_set_string(&context, name, value)?,
            None => fsconfig_set_flag(&context, *option)?,
        }
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
}

/// Creates an overlay whose work folder is `work` in `scratch`. Its layers are named by descriptor, because their paths
/// may be long, hold separators, or be closed to the sandbox's user. This changes the working folder.
pub(super) fn overlay(
    lowers: &[OwnedFd],
    upper: &OwnedFd,
    scratch: &OwnedFd,
    work: &str,
    flags: MountAttrFlags,
) -> Result<OwnedFd> {
    // From here, a layer's name is only the number of its descriptor.
    chdir("/proc/self/fd")?;
    let lowers = Vec::from_iter(lowers.iter().map(|lower| lower.as_raw_fd().to_string())).join(":");
    let work = format!("{}/{work}", scratch.as_raw_fd());
    let layers = [format!("lowerdir={lowers}"), format!("upperdir={}", upper.as_raw_fd()), format!("workdir={work}")];
    // Without `volatile`, unmounting syncs the whole file system underneath.
    let options = [&layers[0], &layers[1], &layers[2], "userxattr", "volatile", "index=off"];
    let overlay = if lowers.len() <= LONGEST_OPTION {
        create("overlay", &options, flags)?
    } else {
        // The older call takes a page of options, but needs a place. The first mount goes with the old root.
        let options = CString::new(options.join(",")).map_err(|_| Errno::INVAL)?;
        mount("overlay", &work, "overlay", MountFlags::empty(), &*options)?;
        bind(CWD, &work, flags).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?
    };
    chdir("/").map(|()| overlay)
}

/// Copies the mounts at and below `path`, or `dir` if `path` is empty, and adds `flags` to each.
pub(super) fn bind(dir: impl AsFd, path: impl AsRef<Path>, flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(dir, path.as_ref(), how | OpenTreeFlags::AT_EMPTY_PATH)?;
    set_flags(&tree, flags, libc::AT_RECURSIVE)?;
    Ok(tree)
}

/// Makes one mount read-only, and leaves those below it as they are.
pub(super) fn seal(mount: &OwnedFd) -> io::Result<()> {
    set_flags(mount, MountAttrFlags::MOUNT_ATTR_RDONLY, 0)
}

fn set_flags(mount: &OwnedFd, flags: MountAttrFlags, scope: i32) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set: flags.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (fd, how, size) = (mount.as_raw_fd(), libc::AT_EMPTY_PATH | scope, size_of_val(&attributes));
    // SAFETY: the path and the struct are valid for the call, and `size` is the struct's.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), how, &raw const attributes, size) })?;
    Ok(())
}

/// Attaches `mount` at `path` below `root`, and makes what is missing on the way.
pub(super) fn attach(mount: &OwnedFd, root: &OwnedFd, path: impl AsRef<Path>) -> Result<()> {
    let target = make_path(root.as_fd(), path.as_ref(), file_type(mount)? == FileType::Directory)?;
    move_mount(mount, "", target, "", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH)
}

/// Attaches many mounts below one root. Those that follow each other in one folder take fewer calls than with [`attach`].
pub(super) struct Attacher<'a> {
    root: &'a OwnedFd,
    /// The folder of the last mount. Nothing has been attached over it since it was opened.
    folder: Option<(&'a Path, OwnedFd)>,
}

impl<'a> Attacher<'a> {
    pub(super) fn new(root: &'a OwnedFd) -> Self {
        Self { root, folder: None }
    }

    pub(super) fn attach(&mut self, mount: &OwnedFd, path: &'a Path) -> Result<()> {
        let last = self.folder.take();
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|(parent, _)| parent.parent().is_some())
        else {
            return attach(mount, self.root, path);
        };
        let folder = match last {
            Some((last, folder)) if last == parent => folder,
            _ => match make_path(self.root.as_fd(), parent, true) {
                Ok(folder) => folder,
                // The parent may be a link to the root itself.
                Err(_) => return attach(mount, self.root, path),
            },
        };
        let made = match file_type(mount)? {
            FileType::Directory => mkdirat(&folder, name, FOLDER_MODE),
            _ => mknodat(&folder, name, FileType::RegularFile, FILE_MODE, 0),
        };
        // What was there already may be a link, which can lead anywhere.
        if made.is_err() {
            return attach(mount, self.root, path);
        }
        move_mount(mount, "", &folder, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        self.folder = Some((parent, folder));
        Ok(())
    }
}

fn file_type(fd: &OwnedFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode))
}

/// Opens `path` as if `root` were `/`, making folders on the way and a folder or an empty file at the end. Symlinks
/// are followed here, not by the kernel, so none leads out of `root` and a dangling one gets its target made.
pub(super) fn make_path(root: BorrowedFd<'_>, path: &Path, folder: bool) -> Result<OwnedFd> {
    let mut opened: Vec<OwnedFd> = Vec::new();
    let mut rest = path.to_owned();
    let mut symlinks = 0;
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return opened.pop().ok_or(Errno::LOOP) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::RootDir => opened.clear(),
            Component::ParentDir => drop(opened.pop()),
            Component::Normal(name) => {
                let parent = opened.last().map_or(root, AsFd::as_fd);
                let open = || openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
                let entry = match open() {
                    Err(Errno::NOENT) if folder || parts.next().is_some() => {
                        mkdirat(parent, name, FOLDER_MODE).and_then(|()| open())
                    }
                    Err(Errno::NOENT) => {
                        mknodat(parent, name, FileType::RegularFile, FILE_MODE, 0).and_then(|()| open())
                    }
                    other => other,
                }?;
                if file_type(&entry)? != FileType::Symlink {
                    opened.push(entry);
                } else if symlinks == MAX_SYMLINKS {
                    return Err(Errno::LOOP);
                } else {
                    symlinks += 1;
                    let target = OsString::from_vec(readlinkat(&entry, "", Vec::new())?.into_bytes());
                    after = PathBuf::from(target).join(after);
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}
