//! The users of a sandbox, and the ids that their files have on the server's disk.

mod account;

use serde::{Deserialize, Serialize};

pub use self::account::{Account, Accounts, MAX_ACCOUNTS_BYTES, check_user};
use crate::message::is_default;

/// A uid and a gid.
pub type Ids = (u32, u32);

pub const ROOT_IDS: Ids = (0, 0);
/// How many users and groups a sandbox has, as in a rootless container.
pub const ID_COUNT: u32 = 65_536;
/// The id that stands for any that a sandbox does not have.
pub const NOBODY: u32 = 65_534;

/// What was found in a sandbox's files before it first started. It is logged, so that the sandbox can start again
/// whatever its commands do to `/etc/passwd`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct System {
    /// The spec's `user` at that time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asked: String,
    /// Who runs the commands that name no user.
    pub account: Account,
    /// Whether the image has files in `/workspace`, which an empty volume must not hide.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_own_workspace: bool,
    /// The image's `WorkingDir`, if it has one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub working_dir: String,
}

/// Translates between the ids inside a sandbox and those on the server's disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IdMap {
    root: Ids,
    others: Option<Ids>,
}

impl IdMap {
    /// Maps every id to this one.
    pub fn single(uid: u32, gid: u32) -> Self {
        Self { root: (uid, gid), others: None }
    }

    /// Maps 0 to `root`, and the other [`ID_COUNT`] - 1 ids to those that begin at `others`.
    pub fn range(root: Ids, others: Ids) -> Self {
        Self { root, others: Some(others) }
    }

    pub fn is_single(self) -> bool {
        self.others.is_none()
    }

    /// An id that is too large for a sandbox is taken for [`NOBODY`].
    pub fn to_host(self, (uid, gid): Ids) -> Ids {
        let Some(others) = self.others else { return self.root };
        let outer = |id: u32, root: u32, first: u32| match id {
            0 => root,
            1..ID_COUNT => first + (id - 1),
            _ => first + (NOBODY - 1),
        };
        (outer(uid, self.root.0, others.0), outer(gid, self.root.1, others.1))
    }

    /// An id that the map lacks gives [`NOBODY`]. With a single id, everything is root's.
    pub fn from_host(self, (uid, gid): Ids) -> Ids {
        let Some(others) = self.others else { return ROOT_IDS };
        let inner = |id: u32, root: u32, first: u32| match id.checked_sub(first) {
            _ if id == root => 0,
            Some(offset) if offset < ID_COUNT - 1 => offset + 1,
            _ => NOBODY,
        };
        (inner(uid, self.root.0, others.0), inner(gid, self.root.1, others.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_of_a_range_comes_back_and_others_are_nobodys() {
        let map = IdMap::range((1000, 100), (200_000, 300_000));
        assert!((0..ID_COUNT).all(|id| map.from_host(map.to_host((id, id))) == (id, id)));
        assert_eq!([ROOT_IDS, (1, 65_535)].map(|ids| map.to_host(ids)), [(1000, 100), (200_000, 365_534)]);
        assert_eq!(map.to_host((ID_COUNT, u32::MAX)), map.to_host((NOBODY, NOBODY)));
        assert_eq!(map.from_host((0, 365_535)), (NOBODY, NOBODY));
        assert_eq!(IdMap::single(5, 6).to_host((33, 33)), (5, 6));
    }
}
