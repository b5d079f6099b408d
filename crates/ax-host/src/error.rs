//! What can go wrong with a host or its files.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The request is malformed.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The request cannot be served in the current state.
    #[error("{0}")]
    Conflict(String),
    #[error(transparent)]
    Sandbox(#[from] ax_sandbox::Error),
    /// The disk or the bucket failed. A retry may succeed.
    #[error("{0}")]
    Io(String),
    #[error("the server's disk is full: {0}")]
    DiskFull(String),
    /// Stored data is damaged, or ax has a bug.
    #[error("{0}")]
    Internal(String),
}

impl From<ax_snapshot::Error> for Error {
    fn from(error: ax_snapshot::Error) -> Self {
        use ax_snapshot::Error as Snapshot;
        match error {
            _ if error.is_disk_full() => Self::DiskFull(error.to_string()),
            Snapshot::NotFound(_) => Self::NotFound(error.to_string()),
            Snapshot::Invalid { .. } | Snapshot::Limit { .. } => Self::Invalid(error.to_string()),
            Snapshot::Missing(_) | Snapshot::Corrupt { .. } => Self::Internal(error.to_string()),
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<ax_core::id::ParseError> for Error {
    fn from(error: ax_core::id::ParseError) -> Self {
        Self::Invalid(error.0)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        if ax_snapshot::is_disk_full(&error) { Self::DiskFull(error.to_string()) } else { Self::Io(error.to_string()) }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Internal(error.to_string())
    }
}

/// Runs blocking work on tokio's blocking pool.
pub(crate) async fn blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(Into::into)
}
