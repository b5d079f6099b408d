//! Changes on their way between a run and a folder of the user's.

mod commits;
pub(crate) mod diff;
mod git_paths;
mod identity;
mod ledger;
mod project;
pub(crate) mod pull;
mod record;
pub(crate) mod stat;
mod state;
pub(crate) mod withheld;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ax_proto::v1::DiffRequest;

pub(crate) use self::commits::Repository;
pub(crate) use self::ledger::Ledger;
use crate::text;

/// How many paths a sentence names.
const MOST_NAMED: usize = 8;

/// A folder on this machine.
#[derive(Clone)]
pub(crate) struct Folder {
    /// The absolute path, without links.
    pub(crate) path: PathBuf,
    /// The name by which the server knows the folder. The server never learns the path.
    pub(crate) key: String,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let path = path.canonicalize().with_context(|| format!("cannot use the folder {}", path.display()))?;
        ensure!(path.is_dir(), "{} is not a folder", path.display());
        Ok(Self { key: identity::key(&path)?, path })
    }

    /// Returns the origin to give a new run: the folder's key and, after a rename, that of its present path. The server
    /// needs the second to recognise the path in a virtualenv.
    pub(crate) fn as_origin(&self) -> String {
        let place = identity::key_of_path(&self.path);
        if place == self.key { place } else { format!("{}/{place}", self.key) }
    }

    /// Returns a request for the changes that a pull would bring here. The caller names the run.
    pub(crate) async fn unpulled(&self) -> Result<DiffRequest> {
        let receipts = Ledger::open(self).await?.receipts()?;
        Ok(DiffRequest { folder: self.key.clone(), receipts, ..DiffRequest::default() })
    }
}

pub(crate) fn bytes_of(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// Makes a path that an agent may have chosen safe to print.
pub(crate) fn shown(path: &Path) -> String {
    text::line(&path.to_string_lossy())
}

/// Formats paths as `a, b and 3 more`.
pub(crate) fn listed<'a>(paths: impl ExactSizeIterator<Item = &'a Path>) -> String {
    let more = paths.len().saturating_sub(MOST_NAMED);
    let named = paths.take(MOST_NAMED).map(shown).collect::<Vec<_>>().join(", ");
    if more == 0 { named } else { format!("{named} and {more} more") }
}
