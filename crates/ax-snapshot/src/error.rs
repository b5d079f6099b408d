//! What can go wrong. Paths are printed escaped, since a sandbox chooses them.

use std::io;
use std::path::{Path, PathBuf};

use ax_core::id::ObjectId;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path:?}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("the snapshot index failed: {0}; if it is damaged, stop the server and delete index.db* to rebuild it")]
    Index(rusqlite::Error),
    #[error("{0:?} is not in the snapshot")]
    NotFound(PathBuf),
    #[error("snapshot object {0} is not stored")]
    Missing(ObjectId),
    /// Stored bytes that are not those that were written.
    #[error(
        "{0} is damaged; restore it from a backup, or stop the server and delete index.db* to forget what needs it"
    )]
    Corrupt(String),
    /// An object, item or path that breaks the format's rules.
    #[error("{0}")]
    Invalid(String),
    /// A tree that is too deep or too large.
    #[error("{0}")]
    Limit(String),
    #[error("it is larger than was allowed")]
    OutOfBounds,
    #[error("{what} has format version {version}, which this ax does not know; upgrade ax")]
    Version { what: &'static str, version: u32 },
    #[error("{0:?} changed while it was being read; try again")]
    Changed(PathBuf),
    #[error("the store of snapshots failed: {0}")]
    PackStore(io::Error),
    /// The error that a caller's `visit` function returned.
    #[error(transparent)]
    Visit(io::Error),
}

impl Error {
    /// Whether the disk, or the user's quota on it, has no room left.
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io { cause, .. } | Self::PackStore(cause) | Self::Visit(cause) => is_disk_full(cause),
            Self::Index(error) => error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull),
            _ => false,
        }
    }
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Index(error)
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the path that a system call failed on.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.into(), cause: cause.into() })
    }
}

pub(crate) fn malformed(why: &str) -> Error {
    Error::Invalid(format!("a snapshot object is not valid: {why}"))
}
