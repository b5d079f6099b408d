//! The writable layer of a live workspace, and snapshots of it that cost what changed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ax_core::id::SnapshotId;
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::content::{self, Content};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::materialize::{Form, OPAQUE, OPAQUE_MARKER, REMOVED, marks_removal, write_difference};
use crate::{Batch, Owner, Space, load};

/// ext4, XFS and Btrfs. Once they have written a page out, the next write to it through a mapping sets the file's times.
const NOTICES_MAPPED_WRITES: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];
/// tmpfs may never set a file's times for a write through a mapping.
const TMPFS: u32 = 0x0102_1994;

fn nanoseconds(time: SystemTime) -> i128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().cast_signed()
}

/// The metadata that changes whenever a file's contents do, provided that [`Scan::will_notice_writes`] held when it was
/// read.
#[derive(PartialEq, Eq, Hash)]
struct Stamp {
    identity: (u64, u64),
    size: u64,
    mtime_ns: i64,
    ctime_ns: i64,
}

impl Stamp {
    fn of(stat: &Stat) -> Self {
        Self { identity: stat.identity, size: stat.size, mtime_ns: stat.mtime_ns, ctime_ns: stat.ctime_ns }
    }

    /// Returns whether a write from now on must change the stamp. One within the same tick of the file system's clock
    /// need not: that tick is at most 10 ms, or two seconds where times have no fractions.
    fn is_settled(&self) -> bool {
        is_clearly_before(self.ctime_ns, SystemTime::now())
    }
}

fn is_clearly_before(ctime_ns: i64, time: SystemTime) -> bool {
    let margin = if ctime_ns % 1_000_000_000 == 0 { 2_020_000_000 } else { 20_000_000 };
    i128::from(ctime_ns) + margin < nanoseconds(time)
}

type Known = HashMap<Stamp, Content>;

/// The upper folder of an overlay (`userxattr`) on a base, or a plain folder if that is empty.
pub struct Layer {
    space: Space,
    form: Form,
    upper: PathBuf,
    /// The snapshot that holds everything in `known`.
    latest: SnapshotId,
    known: Known,
    /// The moment of the latest snapshot, if every change after it shows in a change time.
    watched_since: Option<SystemTime>,
    may_be_open_for_writing: fn(&File) -> bool,
}

impl Layer {
    /// Writes into the new or empty folder `upper` what an overlay on `base` needs to show `target`.
    pub fn restore(space: &Space, base: SnapshotId, target: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        Self::write(space, Form::Merged(base), target, upper, owner)
    }

    /// Restores the upper folder of an overlay on a folder that is not in the store, such as an image. Its snapshots
    /// hold only the changes.
    pub fn restore_changes(space: &Space, changes: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        Self::write(space, Form::Changes, changes, upper, owner)
    }

    /// Creates a layer for an ordinary folder that belongs to no overlay.
    pub fn plain(space: &Space, folder: &Path) -> Self {
        Self::new(space, Form::Merged(crate::empty()), folder, crate::empty(), Known::new())
    }

    fn new(space: &Space, form: Form, upper: &Path, latest: SnapshotId, known: Known) -> Self {
        let (space, upper) = (space.clone(), upper.into());
        Self { space, form, upper, latest, known, watched_since: None, may_be_open_for_writing: |_| true }
    }

    /// Sets a function that tells whether a file may have a writer. It may return false only if no process has the file
    /// open or mapped for writing. Without it, snapshots are just as correct, but flush every file that they read.
    #[must_use]
    pub fn with_writer_probe(self, probe: fn(&File) -> bool) -> Self {
        Self { may_be_open_for_writing: probe, ..self }
    }

    fn write(space: &Space, form: Form, target: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        let mut known = Known::new();
        write_difference(space, form, target, upper, owner, &mut |stat, content| {
            known.insert(Stamp::of(stat), content.clone());
        })?;
        known.retain(|stamp, _| stamp.is_settled());
        Ok(Self::new(space, form, upper, target, known))
    }

    /// Stores what the overlay shows, durably. If nothing changed, the id is the same and nothing is written.
    pub fn snapshot(&mut self) -> Result<SnapshotId> {
        self.snapshot_of(SystemTime::now())
    }

    /// Takes a snapshot of a folder that should not have changed since `moment`. A later change is [`Error::Changed`].
    pub fn snapshot_of(&mut self, moment: SystemTime) -> Result<SnapshotId> {
        self.watched_since = None;
        let root = disk::open_root(&self.upper).at(&self.upper)?;
        #[allow(
            clippy::cast_possible_truncation,
            clippy::unnecessary_cast,
            reason = "its type differs between platforms"
        )]
        let file_system = rustix::fs::fstatfs(&root).at(&self.upper)?.f_type as u32;
        let batch = self.space.batch();
        // If the latest snapshot was collected, its chunks may have been too.
        if file_system == TMPFS || !batch.has(self.latest)? {
            self.known.clear();
        }
        let mut scan = Scan {
            layer: self,
            batch,
            known: Known::with_capacity(self.known.len()),
            moment,
            file_system,
            notices_all_writes: file_system != TMPFS,
        };
        let folder = scan.merge(&root, Path::new("."), 1, load::root(&self.space, self.form.base())?)?;
        let Scan { batch, known, notices_all_writes, .. } = scan;
        batch.commit()?;
        (self.latest, self.known) = (folder.id, known);
        self.watched_since = notices_all_writes.then_some(moment);
        Ok(self.latest)
    }

    /// Returns false only if nothing has changed since the latest snapshot. It reads no file, and the folder may be in
    /// use.
    pub fn may_have_changed(&self) -> bool {
        let is_same = |since| is_untouched(&disk::open_root(&self.upper)?, since);
        !self.watched_since.is_some_and(|since| is_same(since).unwrap_or(false))
    }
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

struct Scan<'a> {
    layer: &'a Layer,
    batch: Batch,
    known: Known,
    moment: SystemTime,
    file_system: u32,
    notices_all_writes: bool,
}

impl Scan<'_> {
    /// Stores `folder` as the upper folder `dir` changes it. Its entries lie `depth` levels below the root.
    fn merge(&mut self, dir: &OwnedFd, path: &Path, depth: usize, mut folder: Folder) -> Result<FolderRef> {
        for name in disk::list(dir).at(path)? {
            let path = path.join(&name);
            folder::check_depth(depth, &path)?;
            let lower = folder.remove(&name);
            if let Some(entry) = self.entry(dir, &name, &path, depth, lower.as_ref())? {
                folder.insert(name, entry);
            }
        }
        self.check_unchanged(dir, path)?;
        folder::store(&mut self.batch, &folder)
    }

    fn read(&mut self, file: &File, stat: &Stat, path: &Path) -> Result<Content> {
        let stamp = Stamp::of(stat);
        let (settled, is_watched) = (stamp.is_settled(), self.will_notice_writes(file));
        let content = content::store(&mut self.batch, file, stat.size, path)?;
        self.check_unchanged(file, path)?;
        self.notices_all_writes &= is_watched;
        if settled && is_watched {
            self.known.insert(stamp, content.clone());
        }
        Ok(content)
    }

    /// Fails if an entry changed after the snapshot's moment. A time in the future is no change, but comes from a clock
    /// that was set back.
    fn check_unchanged(&self, opened: impl AsFd, path: &Path) -> Result<()> {
        let ctime = i128::from(disk::stat_of(opened).at(path)?.ctime_ns);
        if ctime > nanoseconds(self.moment) && ctime <= nanoseconds(SystemTime::now()) {
            return Err(Error::Changed(path.into()));
        }
        Ok(())
    }

    /// Returns whether any later write to `file` will change its times. A write through a shared mapping does so only
    /// when it faults, and a page that is dirty already takes no fault. Flushing the file makes every page clean.
    fn will_notice_writes(&self, file: &File) -> bool {
        !(self.layer.may_be_open_for_writing)(file)
            || (NOTICES_MAPPED_WRITES.contains(&self.file_system) && file.sync_data().is_ok())
    }

    fn entry(
        &mut self,
        dir: &OwnedFd,
        name: &OsStr,
        path: &Path,
        depth: usize,
        lower: Option<&Entry>,
    ) -> Result<Option<Entry>> {
        let Some(stat) = disk::stat(dir, name).at(path)? else { return Ok(None) };
        if stat.kind == FileType::RegularFile
            && let Some(content) =
                self.layer.known.get(&Stamp::of(&stat)).or_else(|| self.known.get(&Stamp::of(&stat))).cloned()
        {
            self.known.insert(Stamp::of(&stat), content.clone());
            return Ok(Some(Entry { mode: stat.mode, mtime_ns: stat.mtime_ns, node: Node::File(content) }));
        }
        let Some((stat, opened)) = disk::open(dir, name, stat).at(path)? else { return Ok(None) };
        let node = match opened {
            Opened::Folder(dir) => {
                let hidden = lower.is_some() && is_opaque(&dir).at(path)?;
                let mut base = load::below(&self.layer.space, lower.filter(|_| !hidden))?;
                if self.layer.form == Form::Changes && is_opaque(&dir).at(path)? {
                    base.insert(OPAQUE_MARKER.into(), removed());
                }
                Node::Folder(self.merge(&dir, path, depth + 1, base)?)
            }
            Opened::File(file) => Node::File(self.read(&file, &stat, path)?),
            // A real link that looks like a whiteout's mark is stored as one nanosecond younger.
            Opened::Link(target) if self.layer.form == Form::Changes && marks_removal(&target, stat.mtime_ns) => {
                return Ok(Some(Entry { mode: stat.mode, mtime_ns: 1, node: Node::Link(target) }));
            }
            Opened::Link(target) => Node::Link(target),
            Opened::Special if self.layer.form == Form::Changes && stat.kind == FileType::CharacterDevice => {
                return Ok(Some(removed()));
            }
            // A whiteout is a device. Like any socket or pipe, it hides what is below and is not kept.
            Opened::Special => return Ok(None),
        };
        Ok(Some(Entry { mode: stat.mode, mtime_ns: stat.mtime_ns, node }))
    }
}

fn removed() -> Entry {
    Entry { mode: 0o777, mtime_ns: 0, node: Node::Link(REMOVED.into()) }
}

fn is_opaque(dir: &OwnedFd) -> rustix::io::Result<bool> {
    let mut value = [0; 1];
    match rustix::fs::fgetxattr(dir, OPAQUE, &mut value[..]) {
        Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => Ok(false),
        result => result.map(|_| value == *b"y"),
    }
}
