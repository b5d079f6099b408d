//! Decides from a watched layer's notifications where the next snapshot has to look.
//!
//! Notifications miss two things. A write through a mapping has none, so a file that was opened is probed for writers, and
//! looked at by every snapshot while it has one. And a change to a file is reported under only one of its names, so all its
//! known names are marked. A name that no snapshot has seen may be gone again, along with its folder, so after a call for a
//! hard link the times of all files are compared.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::seen::{Identity, Inodes, Seen, SeenFolder, is_clearly_before};
use super::watch::{ARRIVED, CHANGED, Inbox, REPLACED, Watch};
use crate::disk;

/// How closely a folder, and all below it, is looked at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// Only the marked names.
    Marked,
    /// The marked names, and the times of all others.
    Times,
    /// Every name as if it were marked. Folders are watched anew.
    Everything,
}

/// The paths that may have changed, as a tree.
#[derive(Default)]
pub(super) struct Marks {
    /// Something else may have this name now, so what was known of all below it is in doubt.
    pub(super) is_replaced: bool,
    pub(super) below: BTreeMap<OsString, Marks>,
}

impl Marks {
    fn mark(&mut self, path: &Path) -> &mut Self {
        path.iter().fold(self, |marks, name| marks.below.entry(name.into()).or_default())
    }

    /// Collects the inodes that had the marked names in `folder`, or all of its inodes if there are no marks.
    fn inodes(marks: Option<&Self>, folder: &SeenFolder, found: &mut HashSet<Identity>) {
        let mut visit = |seen: &Seen, marks: Option<&Self>| match seen {
            Seen::Leaf(leaf) => drop(found.insert(leaf.identity)),
            Seen::Folder(folder) => Self::inodes(marks, folder, found),
        };
        match marks.filter(|marks| !marks.is_replaced) {
            None => folder.names.values().for_each(|seen| visit(seen, None)),
            Some(marks) => {
                let marked = marks.below.iter().filter_map(|(name, marks)| Some((folder.names.get(name)?, marks)));
                marked.for_each(|(seen, marks)| visit(seen, Some(marks)));
            }
        }
    }
}

pub(super) struct Plan {
    pub(super) marks: Marks,
    pub(super) reach: Reach,
}

impl Plan {
    pub(super) fn everything() -> Self {
        Self { marks: Marks::default(), reach: Reach::Everything }
    }
}

pub(super) struct Watching {
    inbox: Inbox,
    /// The files that had a writer at the latest snapshot.
    open: Vec<PathBuf>,
    /// The folders that have entries and whose view is not watched, as when a mount covers it.
    unseen: Vec<PathBuf>,
    /// The count at the latest snapshot.
    link_calls: Option<u64>,
    pub(super) was_refused: bool,
}

impl Watching {
    pub(super) fn new(link_calls: Option<u64>) -> Self {
        Self { inbox: Inbox::default(), open: Vec::new(), unseen: Vec::new(), link_calls, was_refused: false }
    }

    /// Takes all that has happened since the latest snapshot, which saw `root`.
    pub(super) fn plan(&mut self, root: &SeenFolder, inodes: &Inodes, link_calls: Option<u64>) -> Plan {
        let (events, mut marks) = (self.inbox.read(std::mem::take), Marks::default());
        let calls_before = std::mem::replace(&mut self.link_calls, link_calls);
        for path in self.open.drain(..) {
            marks.mark(&path);
        }
        for path in self.unseen.drain(..) {
            marks.mark(&path).is_replaced = true;
        }
        if events.are_incomplete || marks.is_replaced {
            return Plan::everything();
        }
        let (mut has_new_name, mut changed_nameless) = (false, false);
        for (folder, names) in &events.by_folder {
            for (name, flags) in names {
                let path = folder.join(name);
                marks.mark(&path).is_replaced |= flags.intersects(REPLACED);
                has_new_name |= flags.intersects(ARRIVED);
                // A descriptor outlasts the name that it was opened by, and the file may have another name.
                changed_nameless |=
                    flags.intersects(CHANGED) && !flags.intersects(REPLACED) && root.find(&path).is_none();
            }
        }
        if inodes.has_hard_links() {
            let mut touched = HashSet::new();
            Marks::inodes(Some(&marks), root, &mut touched);
            for path in touched.into_iter().flat_map(|identity| inodes.hard_links(identity)) {
                marks.mark(path);
            }
        }
        let may_have_linked = link_calls.is_none() || link_calls != calls_before;
        let may_have_other_name = link_calls != Some(0) || inodes.had_hard_links();
        let is_in_doubt = (has_new_name && may_have_linked) || (changed_nameless && may_have_other_name);
        Plan { marks, reach: if is_in_doubt { Reach::Times } else { Reach::Marked } }
    }

    /// Watches the upper folder `dir`, and the folder at the same `path` in `view`.
    pub(super) fn watch(&mut self, dir: &OwnedFd, view: Option<&OwnedFd>, path: &Path) -> Option<Watch> {
        if self.was_refused {
            return None;
        }
        let (flags, within) = (OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Path::new(".").join(path));
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let view = view.and_then(|view| openat2(view, within, flags, Mode::empty(), resolve).ok());
        let watch = self.inbox.watch(path, dir, view.as_ref());
        self.was_refused = watch.is_none();
        watch
    }

    /// Notes that a scan has finished with a folder.
    pub(super) fn leave(&mut self, path: &Path, folder: &SeenFolder) {
        if !folder.names.is_empty() && !folder.watch.as_ref().is_some_and(Watch::has_view) {
            self.unseen.push(path.into());
        }
    }

    pub(super) fn look_again_at(&mut self, file: &Path) {
        self.open.push(file.into());
    }

    pub(super) fn sees_everything(&self) -> bool {
        self.unseen.is_empty()
    }

    /// Returns whether nothing in the upper folder `root` has changed since the latest snapshot, which was at `since`.
    pub(super) fn is_untouched(&self, root: &OwnedFd, since: SystemTime) -> io::Result<bool> {
        let opened = self.inbox.read(|events| {
            let all = || events.by_folder.iter().flat_map(|(folder, names)| names.iter().map(move |it| (folder, it)));
            let is_quiet = !events.are_incomplete && !all().any(|(_, (_, flags))| flags.intersects(REPLACED | CHANGED));
            is_quiet.then(|| all().map(|(folder, (name, _))| folder.join(name)).collect::<Vec<_>>())
        });
        let Some(opened) = opened else { return Ok(false) };
        for path in opened.iter().chain(&self.open) {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else { continue };
            // A file that the upper folder lacks was opened in a lower one.
            let stat = disk::stat(disk::descend(root, &Vec::from_iter(folder))?, name)?;
            if stat.is_some_and(|stat| !is_clearly_before(stat.ctime_ns, since)) {
                return Ok(false);
            }
        }
        Ok(is_clearly_before(disk::stat_of(root)?.ctime_ns, since))
    }
}
