//! Writes a stored tree to disk, whole or as an overlay's difference from another.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use ax_core::id::SnapshotId;
use rustix::fs::{self, FileType, Mode, XattrFlags};

use crate::disk::{self, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{Entry, Folder, ITSELF, Node};
use crate::writer::EntryWriter;
use crate::{Item, Owners, Space, empty, load};

/// Marks a folder in an overlay's upper layer that hides the lower one of its name.
pub(crate) const OPAQUE: &str = "user.overlay.opaque";

/// In a snapshot of changes, a link to this whose time is zero stands for a whiteout.
pub const REMOVED: &str = "/dev/null/removed";
/// Such a link with this name makes its folder opaque.
pub(crate) const OPAQUE_MARKER: &str = ".wh..wh..opq";

/// Returns whether a link in a snapshot of changes stands for a whiteout, and not for itself.
pub(crate) fn marks_removal(target: &Path, mtime_ns: i64) -> bool {
    mtime_ns == 0 && target == Path::new(REMOVED)
}

impl Item {
    /// Returns whether this item, in a snapshot of changes, stands for something that was removed from the lower
    /// folder.
    pub fn marks_removal(&self) -> bool {
        matches!(self, Self::Link { target, mtime_ns, .. } if marks_removal(target, *mtime_ns))
    }
}

/// The part of an overlay that its snapshots hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// All that it shows, on a lower folder that is this snapshot.
    Merged(SnapshotId),
    /// Only what differs from an image, which is not in the store, with [`REMOVED`] links. The lower folders are the
    /// image and, above it, these changes to it.
    Changes(SnapshotId),
}

impl Form {
    pub(crate) fn base(self) -> SnapshotId {
        let (Self::Merged(base) | Self::Changes(base)) = self;
        base
    }

    pub(crate) fn is_changes(self) -> bool {
        matches!(self, Self::Changes(_))
    }
}

impl Space {
    /// Writes a snapshot into the new or empty folder `dest`. It is not synced, and an error leaves part of it.
    pub fn materialize(&self, id: SnapshotId, dest: &Path, owners: Owners) -> Result<()> {
        write_difference(self, Form::Merged(empty()), id, dest, owners, &mut |_, _| {})
    }
}

/// Fills `dest` so that an overlay of it shows `target`, and tells `written` of each entry that is not a folder.
///
/// Hard links are written even if the base has them, since an overlay splits a lower folder's links at the first write.
pub(crate) fn write_difference(
    space: &Space,
    form: Form,
    target: SnapshotId,
    dest: &Path,
    owners: Owners,
    written: &mut dyn FnMut(&Stat, &Entry),
) -> Result<()> {
    if !space.contains(target)? {
        return Err(Error::Missing(target));
    }
    std::fs::create_dir_all(dest).at(dest)?;
    let root = disk::open_root(dest).at(dest)?;
    if !disk::list(&root).at(dest)?.is_empty() {
        return Err(rustix::io::Errno::NOTEMPTY).at(dest);
    }
    let mut writer = Writer { space, form, entries: EntryWriter::new(space, &root, owners, written) };
    let mut target = load::root_to_edit(space, target)?;
    let itself = target.remove(OsStr::new(ITSELF));
    writer.fill(&root, Path::new(""), &load::root(space, form.base())?, &target)?;
    writer.entries.finish_root(itself.as_ref())
}

fn white_out(dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    fs::mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)
}

struct Writer<'a> {
    space: &'a Space,
    form: Form,
    entries: EntryWriter<'a>,
}

impl Writer<'_> {
    fn fill(&mut self, dir: &OwnedFd, path: &Path, base: &Folder, target: &Folder) -> Result<()> {
        for name in base.keys().filter(|name| !target.contains_key(*name)) {
            white_out(dir, name).at(&path.join(name))?;
        }
        for (name, entry) in target {
            let lower = base.get(name);
            if lower == Some(entry) && !entry.has_hard_links() {
                continue;
            }
            let path = path.join(name);
            match &entry.node {
                Node::Folder(_) => self.write_folder(dir, name, &path, lower, entry)?,
                Node::Link(to) if self.form.is_changes() && marks_removal(to, entry.mtime_ns) => {
                    match name == OPAQUE_MARKER {
                        true => fs::fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty()).at(&path)?,
                        false => white_out(dir, name).at(&path)?,
                    }
                }
                _ => self.entries.write(dir, name, &path, entry)?,
            }
        }
        Ok(())
    }

    fn write_folder(
        &mut self,
        dir: &OwnedFd,
        name: &OsStr,
        path: &Path,
        lower: Option<&Entry>,
        entry: &Entry,
    ) -> Result<()> {
        fs::mkdirat(dir, name, Mode::RWXU).at(path)?;
        let dir = disk::open_folder(dir, name).at(path)?;
        let mut base = load::below(self.space, lower)?;
        let target = load::below(self.space, Some(entry))?;
        if !base.is_empty() && !target.keys().any(|name| base.contains_key(name)) {
            fs::fsetxattr(&dir, OPAQUE, b"y", XattrFlags::empty()).at(path)?;
            base.clear();
        }
        self.fill(&dir, path, &base, &target)?;
        self.entries.finish_folder(&dir, path, entry)
    }
}
