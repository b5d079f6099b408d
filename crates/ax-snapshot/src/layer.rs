//! The writable layer of a live workspace, and snapshots of it that cost what changed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ax_core::id::SnapshotId;
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::content::{self, Content};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::materialize::{ALL_BELOW, Form, OPAQUE, REMOVED, write_difference};
use crate::{Batch, Owner, Space};

/// What changes whenever a file's contents do.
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

    /// Whether a write from now on must change the stamp. One within the same tick of the file system's clock need
    /// not: that tick is at most 10 ms, or two seconds where times have no fractions.
    fn is_settled(&self) -> bool {
        let margin = if self.ctime_ns % 1_000_000_000 == 0 { 2_020_000_000 } else { 20_000_000 };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().cast_signed();
        i128::from(self.ctime_ns) + margin < now
    }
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
}

impl Layer {
    /// Writes into the new or empty folder `upper` what an overlay on `base` needs to show `target`.
    pub fn restore(space: &Space, base: SnapshotId, target: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        Self::write(space, Form::Merged(base), target, upper, owner)
    }

    /// For an overlay on a folder that is not in the store, such as an image. Its snapshots hold only the changes.
    pub fn restore_changes(space: &Space, changes: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        Self::write(space, Form::Changes, changes, upper, owner)
    }

    /// For a folder as it is, which is no overlay's.
    pub fn plain(space: &Space, folder: &Path) -> Self {
        let empty = crate::empty();
        Self {
            space: space.clone(),
            form: Form::Merged(empty),
            upper: folder.into(),
            latest: empty,
            known: Known::new(),
        }
    }

    fn write(space: &Space, form: Form, target: SnapshotId, upper: &Path, owner: Owner) -> Result<Self> {
        let mut known = Known::new();
        write_difference(space, form, target, upper, owner, &mut |stat, content| {
            known.insert(Stamp::of(stat), content.clone());
        })?;
        known.retain(|stamp, _| stamp.is_settled());
        Ok(Self { space: space.clone(), form, upper: upper.into(), latest: target, known })
    }

    /// Stores what the overlay shows, durably. If nothing changed, the id is the same and nothing is written.
    pub fn snapshot(&mut self) -> Result<SnapshotId> {
        if !self.space.contains(self.latest)? {
            // It was collected, and its chunks may have been too.
            self.known.clear();
        }
        let known = Known::with_capacity(self.known.len());
        let mut scan =
            Scan { space: &self.space, form: self.form, batch: self.space.batch(), before: &self.known, known };
        let root = disk::open_root(&self.upper).at(&self.upper)?;
        let folder = scan.merge(&root, Path::new("."), 1, folder::load_root(&self.space, self.form.base())?)?;
        let Scan { batch, known, .. } = scan;
        batch.commit()?;
        (self.latest, self.known) = (folder.id, known);
        Ok(self.latest)
    }
}

struct Scan<'a> {
    space: &'a Space,
    form: Form,
    batch: Batch,
    before: &'a Known,
    known: Known,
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
        folder::store(&mut self.batch, &folder)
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
                self.before.get(&Stamp::of(&stat)).or_else(|| self.known.get(&Stamp::of(&stat))).cloned()
        {
            self.known.insert(Stamp::of(&stat), content.clone());
            return Ok(Some(Entry { mode: stat.mode, mtime_ns: stat.mtime_ns, node: Node::File(content) }));
        }
        let Some((stat, opened)) = disk::open(dir, name, stat).at(path)? else { return Ok(None) };
        let node = match opened {
            Opened::Folder(dir) => {
                let hidden = lower.is_some() && is_opaque(&dir).at(path)?;
                let mut base = folder::load_below(self.space, lower.filter(|_| !hidden))?;
                if self.form == Form::Changes && is_opaque(&dir).at(path)? {
                    base.insert(ALL_BELOW.into(), removed());
                }
                Node::Folder(self.merge(&dir, path, depth + 1, base)?)
            }
            Opened::File(file) => {
                let stamp = Stamp::of(&stat);
                let settled = stamp.is_settled();
                let content = content::store(&mut self.batch, file, stat.size, path)?;
                if settled {
                    self.known.insert(stamp, content.clone());
                }
                Node::File(content)
            }
            Opened::Link(target) => Node::Link(target),
            Opened::Special if self.form == Form::Changes && stat.kind == FileType::CharacterDevice => {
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
