//! Writes a stored tree to disk, whole or as an overlay's difference from another.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use ax_core::id::SnapshotId;
use rustix::fs::{self, CWD, FileType, Mode, XattrFlags};
use rustix::io::Errno;

use crate::difference::{Change, Links, Pair, Source};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{Entry, FolderRef, Node};
use crate::overlay::{OPAQUE, Shown};
use crate::writer::EntryWriter;
use crate::{Overlay, Owners, Space, empty};

impl Space {
    /// Writes a snapshot into the new or empty folder `dest`. It is not synced, and an error leaves part of it.
    pub fn materialize(&self, id: SnapshotId, dest: &Path, owners: Owners) -> Result<()> {
        Overlay::without_image(self, owners).write_upper(empty(), id, dest, &mut |_, _| {})
    }
}

impl Overlay {
    /// Fills `dest` so that it shows `target` on layers that show `base`, and tells `written` of each stored entry that
    /// is not a folder. Hard links are written even if the base has them, since an overlay splits a lower folder's
    /// links at the first write.
    pub(crate) fn write_upper(
        &self,
        base: SnapshotId,
        target: SnapshotId,
        dest: &Path,
        written: &mut dyn FnMut(&Stat, &Entry),
    ) -> Result<()> {
        self.write(base, target, dest, Links::Own, written)
    }

    pub(crate) fn write_lower(&self, base: SnapshotId, target: SnapshotId, dest: &Path) -> Result<()> {
        self.write(base, target, dest, Links::Shared, &mut |_, _| {})
    }

    fn write(
        &self,
        base: SnapshotId,
        target: SnapshotId,
        dest: &Path,
        links: Links,
        written: &mut dyn FnMut(&Stat, &Entry),
    ) -> Result<()> {
        // The caller may build on this snapshot, so a collection under way has to keep it.
        self.space.liveness.reserve(target);
        if !self.space.contains(target)? {
            return Err(Error::Missing(target));
        }
        std::fs::create_dir_all(dest).at(dest)?;
        let root = disk::open_root(dest).at(dest)?;
        if !disk::list(&root).at(dest)?.is_empty() {
            return Err(Errno::NOTEMPTY).at(dest);
        }
        let (pair, itself) = self.root_pair(base, target)?;
        let mut writer =
            Writer { overlay: self, links, entries: EntryWriter::new(&self.space, &root, self.owners, written) };
        writer.fill(&root, Path::new(""), pair)?;
        // An overlay's root has the attributes of its upper folder.
        writer.entries.finish_root(itself.as_ref().filter(|_| links == Links::Own))
    }
}

struct Writer<'a> {
    overlay: &'a Overlay,
    links: Links,
    entries: EntryWriter<'a>,
}

impl Writer<'_> {
    fn fill(&mut self, dir: &OwnedFd, path: &Path, pair: Pair) -> Result<()> {
        let changes = self.overlay.changes(pair, path.as_os_str().is_empty(), self.links, u64::MAX)?;
        let changes = changes.ok_or(Error::OutOfBounds)?;
        if changes.is_opaque {
            fs::fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty()).at(path)?;
        }
        for (name, change) in changes.names {
            let path = path.join(&name);
            match change {
                Change::WhiteOut => fs::mknodat(dir, &name, FileType::CharacterDevice, Mode::empty(), 0).at(&path)?,
                Change::Leaf(Source::Stored(entry)) => self.entries.write(dir, &name, &path, &entry)?,
                Change::Leaf(Source::Image(shown)) => self.copy(dir, &name, &path, &shown)?,
                Change::Folder(source, pair) => {
                    fs::mkdirat(dir, &name, Mode::RWXU).at(&path)?;
                    let dir = disk::open_folder(dir, &name).at(&path)?;
                    self.fill(&dir, &path, pair)?;
                    match source {
                        Source::Stored(entry) => self.entries.finish_folder(&dir, &path, &entry)?,
                        Source::Image(shown) => self.copy(&dir, &name, &path, &shown)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Copies an entry of the image as `name` in `dir`. Of a folder, it only gives the attributes to `dir` itself.
    fn copy(&mut self, dir: &OwnedFd, name: &OsStr, path: &Path, shown: &Shown) -> Result<()> {
        let (owners, from) = (self.overlay.owners, shown.path.as_path());
        let (stat, opened) = disk::open(CWD, from.as_os_str(), shown.stat).at(from)?.ok_or(Errno::NOENT).at(from)?;
        let mut entry = Entry::new(stat.mode, stat.mtime_ns, Node::Folder(FolderRef::empty()));
        entry.details.owner = Some(owners.map.from_host(stat.owner));
        match opened {
            Opened::Folder(folder) => {
                entry.details.xattrs = owners.read_xattrs(folder.as_fd(), from)?.kept;
                self.entries.finish(dir.as_fd(), &entry).at(path)
            }
            Opened::File(mut file) => {
                entry.details.xattrs = owners.read_xattrs(file.as_fd(), from)?.kept;
                let mut copy = disk::create_file(dir, name).at(path)?;
                std::io::copy(&mut file, &mut copy).and_then(|_| self.entries.finish(copy.as_fd(), &entry)).at(path)
            }
            Opened::Link(target) => self.entries.write(dir, name, path, &Entry { node: Node::Link(target), ..entry }),
            // An image has no other special files.
            Opened::Special => self.entries.write(dir, name, path, &Entry { node: Node::Pipe, ..entry }),
        }
    }
}
