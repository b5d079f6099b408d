//! What the latest snapshot saw of an upper folder: its names, and the inodes that they stand for.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FileType;

use super::watch::Watch;
use crate::disk::Stat;
use crate::folder::{Entry, FolderRef};

pub(super) fn nanoseconds(time: SystemTime) -> i128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().cast_signed()
}

/// Returns whether a write at `time` or later must give a file another change time than `ctime_ns`. One within the same
/// tick of the file system's clock need not: that tick is at most 10 ms, or two seconds where times have no fractions.
pub(super) fn is_clearly_before(ctime_ns: i64, time: SystemTime) -> bool {
    let margin = if ctime_ns % 1_000_000_000 == 0 { 2_020_000_000 } else { 20_000_000 };
    i128::from(ctime_ns) + margin < nanoseconds(time)
}

/// Whiteouts are devices. They may share an inode, but are not links to one another.
pub(super) fn is_hard_link(stat: &Stat) -> bool {
    stat.links > 1 && matches!(stat.kind, FileType::RegularFile | FileType::Symlink | FileType::Fifo)
}

/// Device and inode number.
pub(super) type Identity = (u64, u64);

pub(super) enum Seen {
    Leaf(Leaf),
    Folder(Box<SeenFolder>),
}

/// A name for anything but a folder.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Leaf {
    pub(super) identity: Identity,
    /// The [`Inode::changed_in`] of the entry that is stored under this name.
    revision: u64,
}

pub(super) struct SeenFolder {
    pub(super) is_opaque: bool,
    /// What the lower folders show at its path.
    pub(super) base: FolderRef,
    /// What the overlay shows there.
    pub(super) stored: FolderRef,
    /// Its entry in the folder above.
    pub(super) entry: Option<Entry>,
    pub(super) allocated: u64,
    pub(super) names: HashMap<OsString, Seen>,
    pub(super) watch: Option<Watch>,
}

impl SeenFolder {
    pub(super) fn new(base: FolderRef, is_opaque: bool) -> Self {
        Self { is_opaque, base, stored: base, entry: None, allocated: 0, names: HashMap::new(), watch: None }
    }

    pub(super) fn find(&self, path: &Path) -> Option<&Seen> {
        let mut names = path.iter();
        let first = self.names.get(names.next()?)?;
        names.try_fold(first, |seen, name| if let Seen::Folder(folder) = seen { folder.names.get(name) } else { None })
    }

    pub(super) fn stop_watching(&mut self) {
        self.watch = None;
        for seen in self.names.values_mut() {
            if let Seen::Folder(folder) = seen {
                folder.stop_watching();
            }
        }
    }
}

/// The metadata that changes whenever a trusted inode does.
#[derive(PartialEq)]
struct Stamp {
    size: u64,
    links: u64,
    mtime_ns: i64,
    ctime_ns: i64,
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        Self { size: stat.size, links: stat.links, mtime_ns: stat.mtime_ns, ctime_ns: stat.ctime_ns }
    }
}

struct Inode {
    stamp: Stamp,
    /// Whether any change since it was read must have changed the stamp.
    is_trusted: bool,
    allocated: u64,
    /// None for what only hides the lower folders' entry, as a socket does.
    entry: Option<Entry>,
    /// The numbers of the scans that read it last, and that last found it different.
    read_in: u64,
    changed_in: u64,
    names: usize,
}

#[derive(Default)]
pub(super) struct Inodes {
    known: HashMap<Identity, Box<Inode>>,
    /// The paths of those that have hard links.
    linked: HashMap<Identity, HashSet<PathBuf>>,
    /// Those that may have no name left. They stay until the scan ends, since it may find them in a renamed folder.
    released: Vec<Identity>,
    /// The bytes on disk of `known`, and of the folders.
    of_inodes: u64,
    of_folders: u64,
    scan: u64,
    had_hard_links: bool,
}

impl Inodes {
    pub(super) fn allocated(&self) -> u64 {
        self.of_inodes + self.of_folders
    }

    /// Returns the leaf for an inode that cannot have changed since it was read.
    pub(super) fn unchanged(&self, stat: &Stat) -> Option<Leaf> {
        let inode = self.known.get(&stat.identity)?;
        let is_same = inode.stamp == Stamp::of(stat) && (inode.is_trusted || inode.read_in == self.scan);
        is_same.then_some(Leaf { identity: stat.identity, revision: inode.changed_in })
    }

    pub(super) fn entry(&self, identity: Identity) -> Option<&Entry> {
        self.known.get(&identity)?.entry.as_ref()
    }

    /// Records an inode that was just read or written.
    pub(super) fn put(&mut self, stat: &Stat, entry: Option<Entry>, is_trusted: bool) -> Leaf {
        let (identity, old) = (stat.identity, self.known.remove(&stat.identity));
        let changed_in = old.as_ref().filter(|old| old.entry == entry).map_or(self.scan, |old| old.changed_in);
        self.released.extend(old.is_none().then_some(identity));
        let (names, had) = old.map_or((0, 0), |old| (old.names, old.allocated));
        let (stamp, allocated, read_in) = (Stamp::of(stat), stat.allocated, self.scan);
        self.of_inodes = self.of_inodes - had + allocated;
        self.known
            .insert(identity, Box::new(Inode { stamp, is_trusted, allocated, entry, read_in, changed_in, names }));
        Leaf { identity, revision: changed_in }
    }

    pub(super) fn distrust_unsettled(&mut self) {
        let now = SystemTime::now();
        self.known.values_mut().for_each(|inode| inode.is_trusted &= is_clearly_before(inode.stamp.ctime_ns, now));
    }

    pub(super) fn hard_links(&self, identity: Identity) -> impl Iterator<Item = &Path> {
        self.linked.get(&identity).into_iter().flatten().map(PathBuf::as_path)
    }

    pub(super) fn has_hard_links(&self) -> bool {
        !self.linked.is_empty()
    }

    pub(super) fn had_hard_links(&self) -> bool {
        self.had_hard_links
    }

    /// Counts `path` as a name of the inode that `stat` describes.
    pub(super) fn claim(&mut self, stat: &Stat, path: &Path) {
        self.known.entry(stat.identity).and_modify(|inode| inode.names += 1);
        if is_hard_link(stat) {
            self.had_hard_links = true;
            self.linked.entry(stat.identity).or_default().insert(path.into());
        }
    }

    /// Takes back the names at and below `path`.
    pub(super) fn release(&mut self, seen: Seen, path: &Path) {
        match seen {
            Seen::Folder(folder) => {
                self.of_folders -= folder.allocated;
                folder.names.into_iter().for_each(|(name, seen)| self.release(seen, &path.join(name)));
            }
            Seen::Leaf(Leaf { identity, .. }) => {
                self.known.entry(identity).and_modify(|inode| inode.names -= 1);
                self.released.push(identity);
                if self.linked.get_mut(&identity).is_some_and(|paths| paths.remove(path) && paths.is_empty()) {
                    self.linked.remove(&identity);
                }
            }
        }
    }

    pub(super) fn resize_folder(&mut self, folder: &mut SeenFolder, allocated: u64) {
        self.of_folders = self.of_folders - std::mem::replace(&mut folder.allocated, allocated) + allocated;
    }

    pub(super) fn begin_scan(&mut self) {
        self.scan += 1;
    }

    /// Forgets the inodes that have no name left.
    pub(super) fn end_scan(&mut self) {
        for identity in std::mem::take(&mut self.released) {
            if self.known.get(&identity).is_some_and(|inode| inode.names == 0) {
                self.of_inodes -= self.known.remove(&identity).map_or(0, |inode| inode.allocated);
            }
        }
    }

    /// Forgets all names, and what a scan that failed has read, since that may not be stored.
    pub(super) fn abandon_scan(&mut self) {
        self.linked.clear();
        for inode in self.known.values_mut() {
            inode.names = 0;
            inode.is_trusted &= inode.read_in != self.scan;
        }
        (self.released, self.of_folders) = (self.known.keys().copied().collect(), 0);
    }

    pub(super) fn clear(&mut self) {
        *self = Self { scan: self.scan, ..Self::default() };
    }
}
