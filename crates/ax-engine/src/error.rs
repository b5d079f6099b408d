//! What can go wrong in a request or a driver. The variant says whether to refuse, to retry or to stop.

use ax_core::event::{Outcome, Reason};
use ax_core::id::ParseError;
use ax_core::refusal::Refusal;
use ax_core::resource::Name;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    // Refusals. The same request would be refused again.
    #[error("{0}")]
    Invalid(String),
    /// Something that the request names does not exist. A run that existed and is gone is [`Error::Deleted`].
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Exists(String),
    #[error("{0}")]
    Conflict(String),
    /// A key or a variable is needed that no client has sent.
    #[error("{0}")]
    KeyMissing(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    OutOfRange(String),
    /// A quota is used up.
    #[error("{0}")]
    Exhausted(String),

    // Transient errors. A retry may succeed.
    /// The caller may try again from the start.
    #[error("{0}")]
    Aborted(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("another server holds the run; try again")]
    Held(ax_store::ServerId),
    /// The disk, the store or the operating system failed.
    #[error("{0}")]
    Io(String),
    #[error("the server's disk is full: {0}; `ax df` shows what would free some of it")]
    DiskFull(String),

    // These end the work.
    #[error("the server is stopping")]
    Stopping,
    /// A run was deleted while it was in use.
    #[error("{0}")]
    Deleted(String),
    /// The Task or the turn fails with this outcome.
    #[error("{}", .0.message)]
    Failed(Outcome),
    /// Stored data is damaged, or ax has a bug.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn not_found(name: &Name) -> Self {
        Self::NotFound(format!("{} {:?} not found in atespace \"{}\"", name.kind, name.name, name.atespace))
    }

    pub fn deleted(name: &Name) -> Self {
        Self::Deleted(format!("{name} was deleted"))
    }

    /// Puts the name of a run in front of a refusal, which speaks of the run as "it".
    pub fn refused(name: &Name, refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(why) => Self::Invalid(format!("{name}: {why}")),
            Refusal::Conflict(why) | Refusal::Diverged(why) => Self::Conflict(format!("{name}: {why}")),
        }
    }

    /// The outcome of a host's start that met this error. It has `reason`, unless the disk is full.
    pub(crate) fn into_outcome(self, reason: Reason) -> Outcome {
        match self {
            Self::DiskFull(cause) => Outcome::failed(Reason::DiskFull, cause),
            error => Outcome::failed(reason, error.to_string()),
        }
    }

    /// The error for a host that did not start. A full disk is waited out, and anything else is the run's failure.
    pub(crate) fn not_started(outcome: Outcome) -> Self {
        if outcome.reason == Some(Reason::DiskFull) { Self::DiskFull(outcome.message) } else { Self::Failed(outcome) }
    }

    /// Turns a run's failure into a refusal for the client that asked for the work.
    pub(crate) fn about(self, name: &Name) -> Self {
        if let Self::Failed(outcome) = self { Self::Conflict(format!("{name}: {}", outcome.message)) } else { self }
    }

    /// Whether the same work may succeed later, with nobody changing anything in the run.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Aborted(_) | Self::Unavailable(_) | Self::Held(_) | Self::Io(_) | Self::DiskFull(_))
    }
}

/// Turns the error for a run that was deleted meanwhile into None.
pub(crate) fn unless_deleted<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Deleted(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl From<ParseError> for Error {
    fn from(error: ParseError) -> Self {
        Self::Invalid(error.0)
    }
}

impl From<ax_store::Error> for Error {
    fn from(error: ax_store::Error) -> Self {
        use ax_store::Error as Store;
        match error {
            Store::Exists(_) => Self::Exists(error.to_string()),
            Store::NotFound => Self::Deleted("the run was deleted".into()),
            Store::Held(holder) => Self::Held(holder),
            Store::Stale => Self::Unavailable("another server has changed it meanwhile; try again".into()),
            Store::LeaseEnded | Store::Unreachable(_) => Self::Unavailable(error.to_string()),
            Store::Full => Self::DiskFull(error.to_string()),
            Store::Storage(_) => Self::Io(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<ax_host::Error> for Error {
    fn from(error: ax_host::Error) -> Self {
        use ax_host::Error as Host;
        match error {
            Host::Invalid(why) => Self::Invalid(why),
            Host::NotFound(why) => Self::NotFound(why),
            Host::Conflict(why) => Self::Conflict(why),
            Host::Sandbox(_) | Host::Io(_) => Self::Io(error.to_string()),
            Host::DiskFull(cause) => Self::DiskFull(cause),
            Host::Internal(why) => Self::Internal(why),
        }
    }
}

macro_rules! as_in_a_host {
    ($($source:ty),+) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                ax_host::Error::from(error).into()
            }
        }
    )+};
}
as_in_a_host!(ax_snapshot::Error, ax_host::SandboxError, std::io::Error, tokio::task::JoinError);

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Internal(error.to_string())
    }
}

/// Runs blocking work on tokio's blocking pool.
pub async fn blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(Into::into)
}
