//! Writes a layer to disk. Each name is created once, in a folder that this module made, so no link is ever followed.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ax_core::owner::{IdMap, ROOT_IDS};
use ax_snapshot::Owners;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::error::{Cause, unreadable};
use crate::tree::{Attributes, FileId, Folder, Node};

/// Holds a layer's files by number until it is known which names they have.
pub(crate) struct Staging {
    dir: PathBuf,
    ids: IdMap,
    buffer: Vec<u8>,
}

impl Staging {
    /// Stages files in the empty folder `dir`.
    pub(crate) fn new(dir: &Path, ids: IdMap) -> Self {
        Self { dir: dir.to_owned(), ids, buffer: vec![0; 1 << 17] }
    }

    pub(crate) fn path(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    pub(crate) fn add_file(
        &mut self,
        number: u64,
        mut content: impl Read,
        attributes: &Attributes,
    ) -> Result<(), Cause> {
        let mut file = File::create_new(self.path(number))?;
        // `io::copy` is not used, because its error would not tell a damaged layer from a full disk.
        while let count @ 1.. = content.read(&mut self.buffer).map_err(unreadable)? {
            file.write_all(&self.buffer[..count])?;
        }
        Ok(finish(&file, attributes, self.ids)?)
    }

    pub(crate) fn add_pipe(&self, number: u64, attributes: &Attributes) -> io::Result<()> {
        rustix::fs::mknodat(CWD, self.path(number), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        let pipe = rustix::fs::open(self.path(number), OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        finish(&pipe.into(), attributes, self.ids)
    }

    pub(crate) fn add_symlink(&self, number: u64, target: &Path, attributes: &Attributes) -> io::Result<()> {
        let (path, (uid, gid)) = (self.path(number), self.ids.to_host(attributes.owner));
        std::os::unix::fs::symlink(target, &path)?;
        std::os::unix::fs::lchown(&path, Some(uid), Some(gid))?;
        Ok(rustix::fs::utimensat(CWD, &path, &times(attributes.mtime), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// Creates the folder `root` as one layer of an overlay. Its files are hard links to the paths that `locate` gives.
pub(crate) fn write_tree(
    tree: &Folder,
    root: &Path,
    ids: IdMap,
    locate: &mut dyn FnMut(FileId) -> Result<PathBuf, Cause>,
) -> Result<(), Cause> {
    fs::create_dir(root)?;
    write_folder(tree, &File::open(root)?, ids, locate)
}

fn write_folder(
    folder: &Folder,
    dir: &File,
    ids: IdMap,
    locate: &mut dyn FnMut(FileId) -> Result<PathBuf, Cause>,
) -> Result<(), Cause> {
    for (name, node) in &folder.children {
        match node {
            Node::Folder(inner) => {
                rustix::fs::mkdirat(dir, name, Mode::RWXU)?;
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                write_folder(inner, &rustix::fs::openat(dir, name, flags, Mode::empty())?.into(), ids, locate)?;
            }
            Node::Leaf(leaf) => match leaf.id() {
                Some(id) => rustix::fs::linkat(CWD, locate(id)?, dir, name, AtFlags::empty())?,
                None => rustix::fs::mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            },
        }
    }
    if folder.is_opaque {
        rustix::fs::fsetxattr(dir, "user.overlay.opaque", b"y", XattrFlags::empty())?;
    }
    // The folder's attributes are set last, because it may be read-only and each new child changes its mtime.
    Ok(finish(dir, &folder.attributes, ids)?)
}

/// The order matters: a change of owner clears capabilities and setuid bits, and a read-only file takes no attributes.
fn finish(file: &File, attributes: &Attributes, ids: IdMap) -> io::Result<()> {
    let (uid, gid) = ids.to_host(attributes.owner);
    std::os::unix::fs::fchown(file, Some(uid), Some(gid))?;
    let mut xattrs = Vec::from_iter(&attributes.xattrs);
    // Those of users come first, because an access control list may take away the right to set them.
    xattrs.sort_by(|one, other| other.cmp(one));
    for (name, value) in xattrs {
        let written = Owners { map: ids, default: ROOT_IDS }.write_xattr(file.as_fd(), name.as_bytes(), value);
        match written.as_ref().err().and_then(Errno::from_io_error) {
            // It is malformed, or this kind of file or this file system cannot have it.
            Some(Errno::PERM | Errno::ACCESS | Errno::INVAL | Errno::NOTSUP | Errno::RANGE | Errno::TOOBIG) => {}
            _ => written?,
        }
    }
    file.set_permissions(Permissions::from_mode(attributes.mode))?;
    Ok(rustix::fs::futimens(file, &times(attributes.mtime))?)
}

fn times(seconds: i64) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}
