//! Compares an upper folder with what the latest snapshot saw, and stores the differences.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ax_core::id::SnapshotId;
use rustix::fs::FileType;

use super::marks::{Marks, Plan, Reach, Watching};
use super::seen::{Inodes, Leaf, Seen, SeenFolder, is_clearly_before, is_hard_link, nanoseconds};
use super::{Live, Settings};
use crate::content;
use crate::disk::{self, Opened, Stat};
use crate::editor::{Editor, Edits};
use crate::error::{At, Error, Result};
use crate::folder::{self, Details, Entry, FolderRef, ITSELF, Node};
use crate::overlay::{Merged, OPAQUE_MARKER, REMOVED, is_opaque, marks_removal};
use crate::xattr::Xattrs;

pub(super) struct Scan<'a> {
    pub(super) settings: &'a Settings,
    pub(super) live: &'a Live<'a>,
    pub(super) view: &'a dyn Fn() -> Option<&'a OwnedFd>,
    pub(super) editor: Editor<'a>,
    pub(super) inodes: &'a mut Inodes,
    pub(super) watching: Option<&'a mut Watching>,
    pub(super) previous: SnapshotId,
    pub(super) notices_mapped_writes: bool,
    pub(super) trusts_times: bool,
    /// Whether a write to any of the files that were read will change its times.
    pub(super) notices_all_writes: bool,
    /// The bytes on disk of the files that were read.
    pub(super) bytes_read: u64,
    pub(super) has_foreign_marks: &'a mut bool,
    /// The image's folder that was looked into last, with its path.
    pub(super) image_folder: Option<(PathBuf, Merged)>,
}

/// A place in the upper folder, and how closely to look there.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Path,
    depth: usize,
    marks: Option<&'a Marks>,
    reach: Reach,
}

enum Found {
    Nothing,
    Leaf(Leaf),
    Folder(OwnedFd),
}

impl Scan<'_> {
    pub(super) fn root(&mut self, dir: &OwnedFd, before: Option<SeenFolder>, plan: &Plan) -> Result<SeenFolder> {
        let place = Place { path: Path::new(""), depth: 0, marks: Some(&plan.marks), reach: plan.reach };
        let mut seen = match before {
            Some(seen) => seen,
            None => {
                let base = self.editor.root(self.settings.base)?;
                SeenFolder { entry: self.editor.get(&base, ITSELF.as_ref())?, ..SeenFolder::new(base, false) }
            }
        };
        let mut edits = self.edits(dir, place, &mut seen)?;
        let itself = self.describe_folder(dir, Path::new(ITSELF), &mut seen, FolderRef::empty())?;
        let is_usual = itself.mode == self.settings.root_mode && itself.details == Details::default();
        let itself = (!is_usual).then_some(Entry { mtime_ns: 0, ..itself });
        if itself != seen.entry {
            seen.entry.clone_from(&itself);
            edits.insert(ITSELF.into(), itself);
        }
        seen.stored = self.editor.amend(&seen.stored, edits)?;
        self.inodes.end_scan();
        if self.inodes.allocated() > self.live.room { Err(Error::OutOfBounds) } else { Ok(seen) }
    }

    /// Brings the names of `seen` up to date, and returns what that changes in its stored folder. This recurses through
    /// [`Self::subfolder`] for each level of folders, so the stack frames of both have to stay small.
    fn edits(&mut self, dir: &OwnedFd, place: Place, seen: &mut SeenFolder) -> Result<Edits> {
        let mut edits = Edits::new();
        for name in self.names(dir, place, seen)? {
            let (path, marks) = (place.path.join(&name), place.marks.and_then(|marks| marks.below.get(&name)));
            let reach = if marks.is_some_and(|marks| marks.is_replaced) { Reach::Everything } else { place.reach };
            let place = Place { path: &path, depth: place.depth + 1, marks, reach };
            match self.look(dir, &name, place, seen)? {
                Found::Folder(dir) => self.subfolder(&dir, name, place, seen, &mut edits)?,
                Found::Leaf(leaf) => self.keep_leaf(Some(leaf), name, &path, seen, &mut edits)?,
                Found::Nothing => self.keep_leaf(None, name, &path, seen, &mut edits)?,
            }
        }
        if let Some(watching) = &mut self.watching {
            watching.leave(place.path, seen);
        }
        Ok(edits)
    }

    /// Returns the names to look at, in order. A folder is watched before it is listed, so that no change falls between.
    fn names(&mut self, dir: &OwnedFd, place: Place, seen: &mut SeenFolder) -> Result<BTreeSet<OsString>> {
        if place.reach == Reach::Marked {
            return Ok(place.marks.iter().flat_map(|marks| marks.below.keys()).cloned().collect());
        } else if let Some(watching) = self.watching.as_mut().filter(|_| place.reach == Reach::Everything) {
            seen.watch = watching.watch(dir, (self.view)(), place.path);
        }
        Ok(disk::list(dir).at(place.path)?.into_iter().chain(seen.names.keys().cloned()).collect())
    }

    /// Finds out what has `name` now. Unless that is a folder, it takes over from what had the name in `inodes`.
    fn look(&mut self, dir: &OwnedFd, name: &OsStr, place: Place, folder: &mut SeenFolder) -> Result<Found> {
        let Place { path, depth, marks, reach } = place;
        // A watched file that was opened may have been mapped, and no event tells of a write through a mapping.
        let may_be_open = self.watching.is_some() && (marks.is_some() || reach == Reach::Everything);
        let stat = disk::stat(dir, name).at(path)?;
        stat.map_or(Ok(()), |_| folder::check_depth(depth, path))?;
        let unchanged = stat.filter(|stat| match stat.kind {
            FileType::Directory => false,
            kind => !(may_be_open && kind == FileType::RegularFile),
        });
        let leaf = match unchanged.and_then(|stat| Some((stat, self.inodes.unchanged(&stat)?))) {
            None => match stat.map(|stat| disk::open(dir, name, stat)).transpose().at(path)?.flatten() {
                None => None,
                Some((_, Opened::Folder(dir))) => return Ok(Found::Folder(dir)),
                Some((stat, Opened::File(file))) => {
                    folder.watch.iter().for_each(|watch| watch.forget_own_open(name));
                    Some((stat, self.file(&file, &stat, path)?))
                }
                Some((stat, Opened::Link(target))) => Some((stat, self.other(&stat, Some(Node::Link(target)), path))),
                Some((stat, Opened::Special)) => {
                    Some((stat, self.other(&stat, (stat.kind == FileType::Fifo).then_some(Node::Pipe), path)))
                }
            },
            known => known,
        };
        match folder.names.get_mut(name) {
            Some(Seen::Leaf(before)) => self.inodes.release(Seen::Leaf(*before), path),
            Some(Seen::Folder(before)) => {
                let before = std::mem::replace(before, Box::new(SeenFolder::new(FolderRef::empty(), false)));
                self.inodes.release(Seen::Folder(before), path);
            }
            None => {}
        }
        Ok(leaf.map_or(Found::Nothing, |(stat, leaf)| {
            self.inodes.claim(&stat, path);
            Found::Leaf(leaf)
        }))
    }

    /// Records that `name` stands for `leaf`, or for nothing in the upper folder.
    fn keep_leaf(
        &mut self,
        leaf: Option<Leaf>,
        name: OsString,
        path: &Path,
        seen: &mut SeenFolder,
        edits: &mut Edits,
    ) -> Result<()> {
        let entry = match (leaf, seen.names.get(&name)) {
            (None, None) => return Ok(()),
            (Some(leaf), Some(Seen::Leaf(before))) if leaf == *before => return Ok(()),
            (Some(leaf), _) => {
                seen.names.insert(name.clone(), Seen::Leaf(leaf));
                match self.inodes.entry(leaf.identity) {
                    Some(entry) => Some(entry.clone()),
                    // What only hides a lower folder's entry leaves a mark if the image has one.
                    None => self.is_in_image(path, &name)?.then(removed),
                }
            }
            (None, Some(_)) => {
                seen.names.remove(&name);
                self.editor.get(&seen.base, &name)?
            }
        };
        edits.insert(name, entry);
        Ok(())
    }

    fn is_in_image(&mut self, path: &Path, name: &OsStr) -> Result<bool> {
        let parent = path.parent().unwrap_or(path);
        let known = self.image_folder.take().filter(|(known, _)| known == parent).map(|(_, folder)| folder);
        let folder = known.map_or_else(|| self.settings.overlay.image_root().descend(parent), Ok)?;
        Ok(self.image_folder.insert((parent.into(), folder)).1.find(name)?.is_some())
    }

    fn xattrs(&mut self, opened: BorrowedFd, path: &Path) -> Result<Xattrs> {
        let read = self.settings.overlay.owners.read_xattrs(opened, path)?;
        *self.has_foreign_marks |= read.has_foreign_marks;
        Ok(read.kept)
    }

    fn subfolder(
        &mut self,
        dir: &OwnedFd,
        name: OsString,
        place: Place,
        above: &mut SeenFolder,
        edits_above: &mut Edits,
    ) -> Result<()> {
        let (mut seen, mut edits) = self.enter(dir, &name, place.path, above)?;
        let reach = if seen.entry.is_none() { Reach::Everything } else { place.reach };
        edits.append(&mut self.edits(dir, Place { reach, ..place }, &mut seen)?);
        if self.store_folder(dir, place.path, &mut seen, edits)? {
            edits_above.insert(name.clone(), seen.entry.clone());
        }
        above.names.insert(name, Seen::Folder(seen));
        Ok(())
    }

    /// Takes what was seen of a folder out of the one above. If it is new, also returns its first edits.
    fn enter(
        &mut self,
        dir: &OwnedFd,
        name: &OsStr,
        path: &Path,
        above: &mut SeenFolder,
    ) -> Result<(Box<SeenFolder>, Edits)> {
        let is_opaque = is_opaque(dir).at(path)?;
        match above.names.remove(name) {
            Some(Seen::Folder(seen)) if seen.is_opaque == is_opaque => return Ok((seen, Edits::new())),
            Some(other) => self.inodes.release(other, path),
            None => {}
        }
        let lower = self.editor.get(&above.base, name)?;
        let base = lower.as_ref().and_then(Entry::folder).filter(|_| !is_opaque);
        // Anything but a folder in a lower layer hides the image's folder, too.
        let hides_image = self.settings.overlay.image.is_some() && (is_opaque || (lower.is_some() && base.is_none()));
        let edits = hides_image.then(|| (OPAQUE_MARKER.into(), Some(removed()))).into_iter().collect();
        Ok((Box::new(SeenFolder::new(base.copied().unwrap_or_else(FolderRef::empty), is_opaque)), edits))
    }

    /// Returns whether the folder's entry has changed.
    fn store_folder(&mut self, dir: &OwnedFd, path: &Path, seen: &mut SeenFolder, edits: Edits) -> Result<bool> {
        let stored = self.editor.amend(&seen.stored, edits)?;
        let entry = Some(self.describe_folder(dir, path, seen, stored)?);
        let has_changed = entry != seen.entry;
        (seen.stored, seen.entry) = (stored, entry);
        Ok(has_changed)
    }

    fn describe_folder(
        &mut self,
        dir: &OwnedFd,
        path: &Path,
        seen: &mut SeenFolder,
        holds: FolderRef,
    ) -> Result<Entry> {
        let xattrs = self.xattrs(dir.as_fd(), path)?;
        let stat = self.check_unchanged(dir, path)?;
        self.inodes.resize_folder(seen, stat.allocated);
        let mut entry = self.describe(&stat, Node::Folder(holds), path);
        entry.details.xattrs = xattrs;
        Ok(entry)
    }

    fn describe(&self, stat: &Stat, node: Node, path: &Path) -> Entry {
        // A group of links keeps its number. That of a new one cannot occur in the snapshot that it is derived from.
        let new_number = || {
            let hash = blake3::Hasher::new().update(&self.previous.0).update(path.as_os_str().as_bytes()).finalize();
            u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        };
        let number = || self.inodes.entry(stat.identity).and_then(|old| old.details.inode).unwrap_or_else(new_number);
        let (owner, inode) = (self.settings.overlay.owners.stored(stat), is_hard_link(stat).then(number));
        Entry {
            mode: stat.mode,
            mtime_ns: stat.mtime_ns,
            node,
            details: Details { owner, inode, ..Details::default() },
        }
    }

    fn file(&mut self, file: &File, stat: &Stat, path: &Path) -> Result<Leaf> {
        let is_settled = self.is_settled(stat);
        let has_writer = (self.settings.may_be_open_for_writing)(file);
        if let Some(watching) = self.watching.as_mut().filter(|_| has_writer) {
            watching.look_again_at(path);
        }
        if let Some(leaf) = self.inodes.unchanged(stat) {
            return Ok(leaf);
        }
        // Files that pass the limit must not fill the store.
        self.bytes_read += stat.allocated;
        if self.bytes_read > self.live.room {
            return Err(Error::OutOfBounds);
        }
        // A write through a shared mapping changes the file's times only when it faults, and a page that is dirty
        // already takes no fault. Flushing the file makes every page clean.
        let notices_writes = !has_writer || (self.notices_mapped_writes && file.sync_data().is_ok());
        let content = content::store(self.editor.batch, file, stat.size, path)?;
        let mut entry = self.describe(stat, Node::File(content), path);
        entry.details.xattrs = self.xattrs(file.as_fd(), path)?;
        self.check_unchanged(file, path)?;
        self.notices_all_writes &= notices_writes;
        Ok(self.inodes.put(stat, Some(entry), is_settled && notices_writes && self.trusts_times))
    }

    /// Records a link, a pipe, or without `node` a socket or a device. Those two only hide what is below them.
    fn other(&mut self, stat: &Stat, node: Option<Node>, path: &Path) -> Leaf {
        let is_changes = self.settings.overlay.image.is_some();
        let entry = match node {
            // A real link that looks like a whiteout's mark is stored as one nanosecond younger.
            Some(Node::Link(target)) if is_changes && marks_removal(&target, stat.mtime_ns) => {
                Some(Entry { mtime_ns: 1, ..self.describe(stat, Node::Link(target), path) })
            }
            node => node.map(|node| self.describe(stat, node, path)),
        };
        self.inodes.put(stat, entry, self.is_settled(stat))
    }

    /// Returns whether any change after `stat` was taken must give another change time.
    fn is_settled(&self, stat: &Stat) -> bool {
        is_clearly_before(stat.ctime_ns, SystemTime::now())
    }

    /// Fails if an entry changed after the snapshot's moment. A time in the future is no change, but comes from a clock
    /// that was set back.
    fn check_unchanged(&self, opened: impl AsFd, path: &Path) -> Result<Stat> {
        let stat = disk::stat_of(opened).at(path)?;
        let ctime = i128::from(stat.ctime_ns);
        if ctime > nanoseconds(self.live.moment) && ctime <= nanoseconds(SystemTime::now()) {
            return Err(Error::Changed(path.into()));
        }
        Ok(stat)
    }
}

fn removed() -> Entry {
    Entry::new(0o777, 0, Node::Link(REMOVED.into()))
}
