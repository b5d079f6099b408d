//! Writes layers to disk as one tree. Each name is created once, in a folder that this module made, so no link is ever
//! followed.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::process::{getegid, geteuid};

use crate::error::{Cause, unreadable};

use crate::tree::{Attributes, Folder, Leaf, Node};

/// Holds every layer's files by number until it is known which of them survive, and under which names.
pub(crate) struct Staging {
    dir: PathBuf,
    files: u64,
    /// The owner to give new files, or `None` if they get the right one anyway.
    owner: Option<(Uid, Gid)>,
    buffer: Vec<u8>,
}

impl Staging {
    /// Stages files in the empty folder `dir`. They will belong to the user and the group `owner`.
    pub(crate) fn new(dir: &Path, owner: (u32, u32)) -> Self {
        let owner = Some((Uid::from_raw(owner.0), Gid::from_raw(owner.1))).filter(|ids| *ids != (geteuid(), getegid()));
        Self { dir: dir.to_owned(), files: 0, owner, buffer: vec![0; 1 << 17] }
    }

    pub(crate) fn add(&mut self, mut content: impl Read, attributes: Attributes) -> Result<u64, Cause> {
        self.files += 1;
        let mut file = File::create_new(self.path(self.files))?;
        // `io::copy` is not used, because its error would not tell a damaged layer from a full disk.
        while let count @ 1.. = content.read(&mut self.buffer).map_err(unreadable)? {
            file.write_all(&self.buffer[..count])?;
        }
        self.finish(&file, attributes)?;
        Ok(self.files)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    /// Creates the entries of `folder` in `dir`.
    pub(crate) fn write(&self, folder: &Folder, dir: &File) -> io::Result<()> {
        for (name, node) in &folder.children {
            match node {
                Node::Folder(inner) => {
                    rustix::fs::mkdirat(dir, name, Mode::RWXU)?;
                    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    self.write(inner, &rustix::fs::openat(dir, name, flags, Mode::empty())?.into())?;
                }
                Node::Leaf(Leaf::File(number)) => {
                    rustix::fs::linkat(rustix::fs::CWD, self.path(*number), dir, name, AtFlags::empty())?;
                }
                Node::Leaf(Leaf::Symlink { target, mtime }) => {
                    rustix::fs::symlinkat(&**target, dir, name)?;
                    if let Some((user, group)) = self.owner {
                        rustix::fs::chownat(dir, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
                    }
                    rustix::fs::utimensat(dir, name, &times(*mtime), AtFlags::SYMLINK_NOFOLLOW)?;
                }
                Node::Leaf(Leaf::Omitted) => {}
            }
        }
        // The folder's attributes are set last, because it may be read-only and each new child changes its mtime.
        self.finish(dir, folder.attributes)
    }

    fn finish(&self, file: &File, attributes: Attributes) -> io::Result<()> {
        if let Some((user, group)) = self.owner {
            rustix::fs::fchown(file, Some(user), Some(group))?;
        }
        file.set_permissions(Permissions::from_mode(attributes.mode))?;
        Ok(rustix::fs::futimens(file, &times(attributes.mtime))?)
    }
}

fn times(seconds: i64) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    Timestamps { last_access: time, last_modification: time }
}
