//! Translates the ids in a snapshot, which are those inside the sandbox, to those on the server's disk and back. Ids
//! occur as owners, in access control lists and in file capabilities.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use ax_core::owner::{IdMap, Ids, ROOT_IDS};
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
use rustix::io::Errno;

use crate::disk::{Owner, Stat};
use crate::error::{At, Error, Result};
use crate::xattr::{self, ACLS, CAPABILITY, Xattrs};

/// The tags of the entries for a named user and a named group in an access control list.
const ACL_USER: u8 = 0x02;
const ACL_GROUP: u8 = 0x08;
/// A file capability of revision 2 has this length. Revision 3 adds the uid of the root for whom it holds.
const CAPABILITY_LENGTH: usize = 20;
const REVISION_AT: usize = 3;

/// Who owns the files of one volume.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owners {
    pub map: IdMap,
    /// The ids, inside the sandbox, of the owner of each entry that names none.
    pub default: Ids,
}

#[derive(Default)]
pub(crate) struct ReadXattrs {
    pub(crate) kept: Xattrs,
    /// Whether any of the others is an [`xattr::is_foreign_mark`].
    pub(crate) has_foreign_marks: bool,
}

impl Owners {
    /// Gives every file to these ids on disk.
    pub fn single((uid, gid): Ids) -> Self {
        Self { map: IdMap::single(uid, gid), default: ROOT_IDS }
    }

    /// Gives every file to this process's user.
    pub fn current() -> Self {
        let Owner { uid, gid } = Owner::current();
        Self::single((uid, gid))
    }

    pub(crate) fn on_disk(self, owner: Option<Ids>) -> Owner {
        let (uid, gid) = self.map.to_host(owner.unwrap_or(self.default));
        Owner { uid, gid }
    }

    /// Returns the owner to store for a file on disk.
    pub(crate) fn stored(self, stat: &Stat) -> Option<Ids> {
        Some(self.map.from_host(stat.owner)).filter(|ids| *ids != self.default && !self.map.is_single())
    }

    pub(crate) fn read_xattrs(self, opened: BorrowedFd, path: &Path) -> Result<ReadXattrs> {
        if matches!(flistxattr(opened, &mut [0_u8; 1][..]), Ok(0) | Err(Errno::NOTSUP)) {
            return Ok(ReadXattrs::default());
        }
        let (mut names, mut pairs) = (Vec::with_capacity(xattr::MAX_VALUE), BTreeMap::new());
        flistxattr(opened, rustix::buffer::spare_capacity(&mut names)).at(path)?;
        for name in names.split(|byte| *byte == 0).filter(|name| xattr::is_kept(name)) {
            let mut value = Vec::with_capacity(xattr::MAX_VALUE);
            match fgetxattr(opened, name, rustix::buffer::spare_capacity(&mut value)) {
                Err(Errno::NODATA) => continue,
                read => read.at(path)?,
            };
            if name == CAPABILITY && value.len() > CAPABILITY_LENGTH {
                value.truncate(CAPABILITY_LENGTH);
                value[REVISION_AT] = 2;
            } else if ACLS.contains(&name) {
                translate_acl(&mut value, |ids| self.map.from_host(ids));
            }
            value.shrink_to_fit();
            pairs.insert(name, value);
        }
        let xattrs = Xattrs::from_pairs(&pairs);
        if xattrs.size() > xattr::MAX_SIZE {
            return Err(Error::Limit(format!("{path:?} has more than 1 MiB of extended attributes; remove some")));
        }
        Ok(ReadXattrs { kept: xattrs, has_foreign_marks: names.split(|byte| *byte == 0).any(xattr::is_foreign_mark) })
    }

    /// Sets the attributes of a file or folder that has its owner already, since a new owner clears a file capability.
    pub(crate) fn write_xattrs(self, opened: BorrowedFd, xattrs: &Xattrs) -> io::Result<()> {
        // Those of users come first, because an access control list may take away the right to set them.
        xattrs.pairs().into_iter().rev().try_for_each(|(name, value)| self.write_xattr(opened, name, value))
    }

    /// Sets one attribute whose value has the ids of the sandbox, unless it is none that a sandbox may have.
    pub fn write_xattr(self, opened: BorrowedFd, name: &[u8], value: &[u8]) -> io::Result<()> {
        let mut value = value.to_vec();
        if !xattr::is_kept(name) {
            return Ok(());
        } else if name == CAPABILITY {
            if value.len() < CAPABILITY_LENGTH {
                return Err(Errno::INVAL.into());
            }
            // Revision 2 would hold for the server's own user namespace.
            value[REVISION_AT] = 3;
            value.splice(CAPABILITY_LENGTH.., self.map.to_host(ROOT_IDS).0.to_le_bytes());
        } else if ACLS.contains(&name) {
            translate_acl(&mut value, |ids| self.map.to_host(ids));
        }
        match fsetxattr(opened, name, &value, XattrFlags::empty()) {
            // A server with a single id may have no right to set it, and its sandboxes have nobody to give it to.
            Err(Errno::PERM) if name == CAPABILITY && self.map.is_single() => Ok(()),
            set => Ok(set?),
        }
    }
}

/// An access control list is a version of four bytes, and then entries of `tag u16, permissions u16, id u32`.
fn translate_acl(acl: &mut [u8], translate: impl Fn(Ids) -> Ids) {
    for entry in acl.get_mut(4..).unwrap_or_default().chunks_exact_mut(8) {
        let id = u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]);
        let translated = match entry[0] {
            ACL_USER => translate((id, id)).0,
            ACL_GROUP => translate((id, id)).1,
            _ => id,
        };
        entry[4..].copy_from_slice(&translated.to_le_bytes());
    }
}
