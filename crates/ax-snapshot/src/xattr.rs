//! The extended attributes that a snapshot keeps, in the form that the sandbox sees.

use crate::error::{Result, malformed};
use crate::object::Fields;

pub(crate) const CAPABILITY: &[u8] = b"security.capability";
pub(crate) const ACLS: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
/// The limits of Linux on a name and a value.
const MAX_NAME: usize = 255;
pub(crate) const MAX_VALUE: usize = 1 << 16;
/// The limit on all attributes of one entry, so that a page stays within the size of an object.
pub(crate) const MAX_SIZE: usize = 1 << 20;

/// Returns whether an attribute is one that a program in a sandbox can set. An overlay's own would change what it shows.
pub(crate) fn is_kept(name: &[u8]) -> bool {
    let is_users = name.strip_prefix(b"user.").is_some_and(|rest| !rest.is_empty() && !rest.starts_with(b"overlay."));
    (is_users || name == CAPABILITY || ACLS.contains(&name)) && name.len() <= MAX_NAME && !name.contains(&0)
}

/// Returns whether an attribute would change what an overlay shows of a lower folder, and is not one that the kernel sets
/// in an upper folder.
#[cfg(target_os = "linux")]
pub(crate) fn is_foreign_mark(name: &[u8]) -> bool {
    name.strip_prefix(b"user.overlay.").is_some_and(|mark| !matches!(mark, b"opaque" | b"origin" | b"impure" | b"uuid"))
}

/// Names and values in their stored form: `name bytes, value bytes`, in ascending order of names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Xattrs(Box<[u8]>);

impl Xattrs {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let pairs = Fields(bytes).all(|f| Ok((f.counted()?, f.counted()?)))?;
        let is_valid = |(name, value): &(&[u8], &[u8])| is_kept(name) && value.len() <= MAX_VALUE;
        if bytes.len() > MAX_SIZE || !pairs.iter().all(is_valid) || !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            return Err(malformed("an extended attribute is forbidden, too large or out of order"));
        }
        Ok(Self(bytes.into()))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }
}

#[cfg(target_os = "linux")]
impl Xattrs {
    pub(crate) fn from_pairs(pairs: &std::collections::BTreeMap<&[u8], Vec<u8>>) -> Self {
        let fields = pairs.iter().flat_map(|(name, value)| [*name, &value[..]]);
        let counted = |field: &[u8]| [&crate::object::length_bytes(field.len()), field].concat();
        Self(fields.flat_map(counted).collect())
    }

    pub(crate) fn pairs(&self) -> Vec<(&[u8], &[u8])> {
        Fields(&self.0).all(|f| Ok((f.counted()?, f.counted()?))).unwrap_or_default()
    }
}
