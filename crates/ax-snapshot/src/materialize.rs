//! Writes a stored tree to disk, whole or as an overlay's difference from another.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use ax_core::id::SnapshotId;
use rustix::fs::{self, FileType, Mode, XattrFlags};

use crate::content::{self, Content};
use crate::disk::{self, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{Entry, Folder, Node};
use crate::tree::ROOT_MODE;
use crate::{Item, Owner, Space, empty, load};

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
    /// Only its upper folder, with [`REMOVED`] links. The lower one is not in the store.
    Changes,
}

impl Form {
    pub(crate) fn base(self) -> SnapshotId {
        if let Self::Merged(base) = self { base } else { empty() }
    }
}

impl Space {
    /// Writes a snapshot into the new or empty folder `dest`. It is not synced, and an error leaves part of it.
    pub fn materialize(&self, id: SnapshotId, dest: &Path, owner: Owner) -> Result<()> {
        write_difference(self, Form::Merged(empty()), id, dest, owner, &mut |_, _| {})
    }
}

/// Fills `dest` so that an overlay of it shows `target`, and tells `written` of each file.
pub(crate) fn write_difference(
    space: &Space,
    form: Form,
    target: SnapshotId,
    dest: &Path,
    owner: Owner,
    written: &mut dyn FnMut(&Stat, &Content),
) -> Result<()> {
    if !space.contains(target)? {
        return Err(Error::Missing(target));
    }
    std::fs::create_dir_all(dest).at(dest)?;
    let root = disk::open_root(dest).at(dest)?;
    if !disk::list(&root).at(dest)?.is_empty() {
        return Err(rustix::io::Errno::NOTEMPTY).at(dest);
    }
    let base = form.base();
    let mut writer = Writer { space, form, owner: owner.if_foreign(), written };
    if base != target {
        writer.fill(&root, dest, &load::root(space, base)?, &load::root(space, target)?)?;
    }
    disk::finish(&root, ROOT_MODE, disk::stat_of(&root).at(dest)?.mtime_ns, writer.owner).at(dest)
}

fn white_out(dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    fs::mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)
}

struct Writer<'a> {
    space: &'a Space,
    form: Form,
    owner: Option<Owner>,
    written: &'a mut dyn FnMut(&Stat, &Content),
}

impl Writer<'_> {
    fn fill(&mut self, dir: &OwnedFd, path: &Path, base: &Folder, target: &Folder) -> Result<()> {
        for name in base.keys().filter(|name| !target.contains_key(*name)) {
            white_out(dir, name).at(&path.join(name))?;
        }
        for (name, entry) in target {
            let lower = base.get(name);
            if lower == Some(entry) {
                continue;
            }
            let path = path.join(name);
            match &entry.node {
                Node::Folder(_) => self.write_folder(dir, name, &path, lower, entry)?,
                Node::File(content) => self.write_file(dir, name, &path, entry, content)?,
                Node::Link(to) if self.form == Form::Changes && marks_removal(to, entry.mtime_ns) => {
                    match name == OPAQUE_MARKER {
                        true => fs::fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty()).at(&path)?,
                        false => white_out(dir, name).at(&path)?,
                    }
                }
                Node::Link(to) => disk::create_link(dir, name, to, entry.mtime_ns, self.owner).at(&path)?,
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
        disk::finish(&dir, entry.mode, entry.mtime_ns, self.owner).at(path)
    }

    fn write_file(&mut self, dir: &OwnedFd, name: &OsStr, path: &Path, entry: &Entry, content: &Content) -> Result<()> {
        let file = disk::create_file(dir, name).at(path)?;
        file.set_len(content.size()).at(path)?;
        load::content(self.space, content, |offset, bytes| content::write_sparse(&file, offset, &bytes).at(path))?;
        disk::finish(&file, entry.mode, entry.mtime_ns, self.owner).at(path)?;
        (self.written)(&disk::stat_of(&file).at(path)?, content);
        Ok(())
    }
}
