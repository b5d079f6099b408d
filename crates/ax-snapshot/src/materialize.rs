//! Writes a stored tree to disk, whole or as an overlay's difference from another.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ax_core::id::SnapshotId;
use rustix::fs::{self, CWD, FileType, Mode, XattrFlags};
use rustix::io::Errno;

use crate::cache::lock;
use crate::difference::{Change, Links, Pair, Source};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{Entry, FolderRef, Node};
use crate::overlay::{OPAQUE, Shown};
use crate::writer::EntryWriter;
use crate::{Overlay, Owners, Space, empty};

/// How many more threads help to write a lower folder. They share the folders that have more than [`WORTH_SHARING`]
/// entries below them, and more than a [`FEW`] names to write.
const HELPERS: usize = 3;
const WORTH_SHARING: u64 = 500;
const FEW: usize = 16;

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
        let entries = EntryWriter::new(&self.space, &root, self.owners, written);
        let mut writer = Writer { overlay: self, links, entries, free_threads: &AtomicUsize::new(HELPERS) };
        writer.fill(&root, Path::new(""), pair)?;
        // An overlay's root has the attributes of its upper folder.
        writer.entries.finish_root(itself.as_ref().filter(|_| links == Links::Own))
    }
}

struct Writer<'a> {
    overlay: &'a Overlay,
    links: Links,
    entries: EntryWriter<'a>,
    free_threads: &'a AtomicUsize,
}

impl Writer<'_> {
    fn fill(&mut self, dir: &OwnedFd, path: &Path, pair: Pair) -> Result<()> {
        // One writer has to see all names of a hard link.
        let is_worth_sharing = pair.target.totals.linked == 0 && pair.target.totals.entries > WORTH_SHARING;
        let changes = self.overlay.changes(pair, path.as_os_str().is_empty(), self.links, u64::MAX)?;
        let changes = changes.ok_or(Error::OutOfBounds)?;
        if changes.is_opaque {
            fs::fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty()).at(path)?;
        }
        if is_worth_sharing && self.links == Links::Shared && changes.names.len() > FEW {
            return self.share(dir, path, changes.names);
        }
        changes.names.into_iter().try_for_each(|(name, change)| self.apply(dir, &name, &path.join(&name), change))
    }

    /// Writes the entries of a folder together with as many threads as are free, or become so.
    fn share(&mut self, dir: &OwnedFd, path: &Path, names: Vec<(OsString, Change)>) -> Result<()> {
        let (queue, overlay, free) = (Mutex::new(names.into_iter()), self.overlay, self.free_threads);
        let next = || lock(&queue).next();
        let help = || {
            let mut unheard = |_: &Stat, _: &Entry| {};
            let entries = EntryWriter::new(&overlay.space, dir, overlay.owners, &mut unheard);
            let mut writer = Writer { overlay, links: Links::Shared, entries, free_threads: free };
            let helped = std::iter::from_fn(next)
                .try_for_each(|(name, change)| writer.apply(dir, &name, &path.join(&name), change));
            free.fetch_add(1, Relaxed);
            helped
        };
        std::thread::scope(|scope| {
            let mut helpers = Vec::new();
            while let Some((name, change)) = next() {
                if free.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
                    helpers.push(std::thread::Builder::new().spawn_scoped(scope, help).at(path)?);
                }
                self.apply(dir, &name, &path.join(&name), change)?;
            }
            helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    fn apply(&mut self, dir: &OwnedFd, name: &OsStr, path: &Path, change: Change) -> Result<()> {
        match change {
            Change::WhiteOut => fs::mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0).at(path),
            Change::Leaf(Source::Stored(entry)) => self.entries.write(dir, name, path, &entry),
            Change::Leaf(Source::Image(shown)) => self.copy(dir, name, path, &shown),
            Change::Folder(source, pair) => {
                fs::mkdirat(dir, name, Mode::RWXU).at(path)?;
                let dir = disk::open_folder(dir, name).at(path)?;
                self.fill(&dir, path, pair)?;
                match source {
                    Source::Stored(entry) => self.entries.finish_folder(&dir, path, &entry),
                    Source::Image(shown) => self.copy(&dir, name, path, &shown),
                }
            }
        }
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
