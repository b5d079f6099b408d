//! The writable layer of a live volume, and snapshots of it that cost what changed.
//!
//! A layer remembers what its latest snapshot saw of the upper folder (`seen`). The next one compares the folder with
//! that, and applies the differences to the stored tree (`scan`). A large folder is watched, so that only the names which
//! were touched are compared (`watch` and `marks`).

mod marks;
mod scan;
mod sealing;
mod seen;
mod watch;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ax_core::id::SnapshotId;
use rustix::fs::FileType;

use self::marks::{Plan, Watching};
use self::scan::Scan;
use self::seen::{Inodes, SeenFolder, is_clearly_before};
use crate::editor::{Editor, RecentParts};
use crate::error::{At, Result};
use crate::tree::ROOT_MODE;
use crate::{Batch, Overlay, Owners, Space, disk, empty};

/// ext4, XFS and Btrfs. Once they have written a page out, the next write to it through a mapping sets the file's times.
const NOTICES_MAPPED_WRITES: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];
/// tmpfs may never set a file's times for a write through a mapping.
const TMPFS: u32 = 0x0102_1994;
/// A folder with more entries below it is watched. Looking at this many takes less time than a sync.
const LARGE: usize = 100;

/// What a snapshot needs to know of the sandbox that writes to the layer.
pub struct Live<'a> {
    /// Nothing should have changed since then. A later change is [`crate::Error::Changed`].
    pub moment: SystemTime,
    /// An upper folder that takes more bytes on disk is [`crate::Error::OutOfBounds`].
    pub room: u64,
    /// Opens the volume as the sandbox sees it, if that can be done. Only then is the layer watched.
    pub open_view: &'a dyn Fn() -> Option<OwnedFd>,
    /// How often the sandbox has asked for a hard link so far, if that is known.
    pub link_calls: &'a dyn Fn() -> Option<u64>,
}

impl Live<'_> {
    /// A folder of which nothing more is known, and whose size has no limit.
    pub fn at(moment: SystemTime) -> Self {
        Self { moment, room: u64::MAX, open_view: &|| None, link_calls: &|| None }
    }
}

/// What stays the same for the life of a layer.
struct Settings {
    overlay: Overlay,
    /// What the lower folders show.
    base: SnapshotId,
    /// The mode of a root whose snapshot records none.
    root_mode: u32,
    may_be_open_for_writing: fn(&File) -> bool,
}

/// The upper folder of an overlay (`userxattr`) on a base, or a plain folder if that is empty.
pub struct Layer {
    space: Space,
    settings: Settings,
    upper: PathBuf,
    /// The snapshot that holds everything in `root` and `inodes`.
    latest: SnapshotId,
    root: Option<SeenFolder>,
    inodes: Inodes,
    recent: RecentParts,
    watching: Option<Watching>,
    /// False once the kernel has refused a watch.
    can_watch: bool,
    /// The moment of the latest snapshot, if every change after it shows in a change time.
    timed_since: Option<SystemTime>,
    /// Whether a program has ever set an attribute that an overlay would take for its own.
    has_foreign_marks: bool,
}

impl Layer {
    /// Writes into the new or empty folder `upper` what an overlay on `base` needs to show `target`.
    pub fn restore(space: &Space, base: SnapshotId, target: SnapshotId, upper: &Path, owners: Owners) -> Result<Self> {
        Self::restore_in(&Overlay::without_image(space, owners), base, target, upper)
    }

    /// Creates a layer for an ordinary folder that belongs to no overlay. Its snapshots name no owners.
    pub fn plain(space: &Space, folder: &Path) -> Self {
        Self::new(&Overlay::without_image(space, Owners::current()), empty(), empty(), folder)
    }

    fn new(overlay: &Overlay, base: SnapshotId, latest: SnapshotId, upper: &Path) -> Self {
        let (space, overlay) = (overlay.space.clone(), overlay.clone());
        Self {
            space,
            settings: Settings { overlay, base, root_mode: ROOT_MODE, may_be_open_for_writing: |_| true },
            upper: upper.into(),
            latest,
            root: None,
            inodes: Inodes::default(),
            recent: RecentParts::default(),
            watching: None,
            can_watch: true,
            timed_since: None,
            has_foreign_marks: false,
        }
    }

    /// Like [`Self::restore`], for an overlay that may lie on an image.
    pub fn restore_in(overlay: &Overlay, base: SnapshotId, target: SnapshotId, upper: &Path) -> Result<Self> {
        let mut layer = Self::new(overlay, base, target, upper);
        overlay.write_upper(base, target, upper, &mut |stat, entry| {
            let mut entry = entry.clone();
            entry.details.owner = overlay.owners.stored(stat);
            layer.inodes.put(stat, Some(entry), true);
        })?;
        layer.inodes.distrust_unsettled();
        Ok(layer)
    }

    /// Sets a function that tells whether a file may have a writer. It may return false only if no process has the file
    /// open or mapped for writing. Without it, snapshots are just as correct, but flush every file that they read.
    #[must_use]
    pub fn with_writer_probe(mut self, probe: fn(&File) -> bool) -> Self {
        self.settings.may_be_open_for_writing = probe;
        self
    }

    /// Gives the root of a layer that was just restored another mode than 0755, unless its snapshot records one.
    pub fn set_usual_root_mode(&mut self, mode: u32) -> Result<()> {
        self.settings.root_mode = mode;
        let mut batch = self.space.batch();
        let mut editor = Editor::new(&self.space, &mut batch, &mut self.recent);
        let root = editor.root(self.latest)?;
        if editor.get(&root, crate::folder::ITSELF.as_ref())?.is_none() {
            disk::open_root(&self.upper).and_then(|root| disk::set_mode(root, mode)).at(&self.upper)?;
        }
        Ok(())
    }

    /// Returns the bytes that the upper folder took on disk at the latest snapshot, with hard links counted once.
    pub fn disk_usage(&self) -> u64 {
        self.inodes.allocated()
    }

    pub fn upper(&self) -> &Path {
        &self.upper
    }

    /// Stores what the overlay shows, durably. If nothing changed, the id is the same and nothing is written.
    pub fn snapshot(&mut self) -> Result<SnapshotId> {
        self.snapshot_of(&Live::at(SystemTime::now()))
    }

    /// Takes a snapshot while the sandbox's processes are stopped.
    pub fn snapshot_of(&mut self, live: &Live) -> Result<SnapshotId> {
        let mut batch = self.space.batch();
        let snapshot = self.snapshot_into(&mut batch, live)?;
        batch.commit().map(|()| snapshot)
    }

    /// Adds a snapshot to `batch`, so that several layers can share one commit. If the batch is dropped instead, the next
    /// snapshot reads every file again.
    pub fn snapshot_into(&mut self, batch: &mut Batch, live: &Live) -> Result<SnapshotId> {
        self.timed_since = None;
        self.inodes.begin_scan();
        let scanned = self.scan(batch, live);
        if scanned.is_err() {
            (self.root, self.watching) = (None, None);
            self.inodes.abandon_scan();
        }
        scanned
    }

    fn scan(&mut self, batch: &mut Batch, live: &Live) -> Result<SnapshotId> {
        let dir = disk::open_root(&self.upper).at(&self.upper)?;
        #[allow(
            clippy::cast_possible_truncation,
            clippy::unnecessary_cast,
            reason = "its type differs between platforms"
        )]
        let file_system = rustix::fs::fstatfs(&dir).at(&self.upper)?.f_type as u32;
        let notices_mapped_writes = NOTICES_MAPPED_WRITES.contains(&file_system);
        let editor = Editor::new(&self.space, batch, &mut self.recent);
        // The snapshot builds on the base, so a collection under way has to keep it.
        self.space.liveness.reserve(self.settings.base);
        // If the latest snapshot was collected or never committed, its chunks may be missing too.
        if !editor.batch.has(self.latest)? {
            self.root = None;
            self.inodes.clear();
        }
        let view = std::cell::LazyCell::new(|| (live.open_view)().filter(|view| is_view_of(view, &dir)));
        let plan = match (&mut self.watching, &self.root) {
            (Some(watching), Some(root)) => watching.plan(root, &self.inodes, (live.link_calls)()),
            _ => {
                let is_worth_it = self.can_watch && notices_mapped_writes && is_large(&dir, &mut 0) && view.is_some();
                self.watching = is_worth_it.then(|| Watching::new((live.link_calls)()));
                Plan::everything()
            }
        };
        let mut scan = Scan {
            settings: &self.settings,
            live,
            view: &|| (*view).as_ref(),
            editor,
            inodes: &mut self.inodes,
            watching: self.watching.as_mut(),
            previous: self.latest,
            notices_mapped_writes,
            trusts_times: file_system != TMPFS,
            notices_all_writes: file_system != TMPFS,
            bytes_read: 0,
            has_foreign_marks: &mut self.has_foreign_marks,
            image_folder: None,
        };
        let mut root = scan.root(&dir, self.root.take(), &plan)?;
        let notices_all_writes = scan.notices_all_writes;
        if self.watching.as_ref().is_some_and(|watching| watching.was_refused) {
            (self.watching, self.can_watch) = (None, false);
            root.stop_watching();
        }
        self.latest = root.stored.id;
        self.root = Some(root);
        self.timed_since = notices_all_writes.then_some(live.moment);
        Ok(self.latest)
    }

    /// Returns false only if nothing has changed since the latest snapshot. It reads no file, and the folder may be in
    /// use.
    pub fn may_have_changed(&self) -> bool {
        let is_same = |since| {
            if !self.space.knows(self.latest).unwrap_or(false) {
                return Ok(false);
            }
            let dir = disk::open_root(&self.upper)?;
            match self.watching.as_ref().filter(|watching| watching.sees_everything()) {
                Some(watching) => watching.is_untouched(&dir, since),
                None => is_untouched(&dir, since),
            }
        };
        !self.timed_since.is_some_and(|since| is_same(since).unwrap_or(false))
    }
}

/// Returns whether `view` shows the upper folder `dir`. A program can rename the folder above a mount, and put another
/// folder at its path.
fn is_view_of(view: &OwnedFd, dir: &OwnedFd) -> bool {
    let times = |folder| disk::stat_of(folder).ok().map(|stat| (stat.ctime_ns, stat.mtime_ns));
    times(view).is_some_and(|of_view| Some(of_view) == times(dir))
}

/// Adds the entries below a folder to `count`, and returns as soon as that passes [`LARGE`].
fn is_large(dir: &OwnedFd, count: &mut usize) -> bool {
    let mut entries = rustix::fs::Dir::read_from(dir).into_iter().flatten().map_while(|entry| entry.ok());
    entries.any(|entry| {
        let name: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            return false;
        }
        *count += 1;
        let may_be_folder = matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
        *count > LARGE || (may_be_folder && disk::open_folder(dir, name).is_ok_and(|inner| is_large(&inner, count)))
    })
}

/// Returns whether nothing in a folder has changed. The recursion ends at the depth of the latest snapshot, since a
/// folder that is new or has moved is not entered.
fn is_untouched(dir: &OwnedFd, since: SystemTime) -> std::io::Result<bool> {
    if !is_clearly_before(disk::stat_of(dir)?.ctime_ns, since) {
        return Ok(false);
    }
    for name in disk::list(dir)? {
        let is_same = match disk::stat(dir, &name)? {
            Some(stat) if stat.kind == FileType::Directory => is_untouched(&disk::open_folder(dir, &name)?, since)?,
            stat => stat.is_some_and(|stat| is_clearly_before(stat.ctime_ns, since)),
        };
        if !is_same {
            return Ok(false);
        }
    }
    Ok(true)
}
