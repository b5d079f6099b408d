//! What can go wrong in a request or a driver, and the one place where that becomes a gRPC status.

use ax_core::id::ParseError;
use ax_core::refusal::Refusal;
use ax_core::resource::Name;
use tonic::Status;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Exists(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    OutOfRange(String),
    /// A quota is used up.
    #[error("{0}")]
    Exhausted(String),
    /// The caller may try again from the start.
    #[error("{0}")]
    Aborted(String),
    /// It will pass.
    #[error("{0}")]
    Unavailable(String),
    #[error("another server holds the run; try again")]
    Held(ax_store::ServerId),
    #[error("the server is stopping")]
    Stopping,
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn not_found(name: &Name) -> Self {
        Self::NotFound(format!("{} {:?} not found in atespace \"{}\"", name.kind, name.name, name.atespace))
    }

    /// What another server answered.
    pub(crate) fn relayed(status: Status) -> Self {
        let message = status.message().into();
        match status.code() {
            tonic::Code::InvalidArgument => Self::Invalid(message),
            tonic::Code::NotFound => Self::NotFound(message),
            tonic::Code::FailedPrecondition => Self::Conflict(message),
            tonic::Code::PermissionDenied => Self::Denied(message),
            _ => Self::Unavailable(format!("the server that holds the run failed: {message}")),
        }
    }

    /// A refusal, which speaks of "it", with the run that it is about.
    pub(crate) fn refused(name: &Name, refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(why) => Self::Invalid(format!("{name}: {why}")),
            Refusal::Conflict(why) | Refusal::Diverged(why) => Self::Conflict(format!("{name}: {why}")),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::Exists(_) => Self::already_exists(message),
            Error::Conflict(_) => Self::failed_precondition(message),
            Error::Denied(_) => Self::permission_denied(message),
            Error::Unauthenticated(_) => Self::unauthenticated(message),
            Error::OutOfRange(_) => Self::out_of_range(message),
            Error::Exhausted(_) => Self::resource_exhausted(message),
            Error::Aborted(_) => Self::aborted(message),
            Error::Stopping | Error::Unavailable(_) | Error::Held(_) => Self::unavailable(message),
            Error::Internal(_) => Self::internal(message),
        }
    }
}

/// A stream of requests that broke, or whose first was refused.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match status.code() {
            tonic::Code::OutOfRange => {
                Self::Invalid(format!("over the limit of 16 MiB for one message: {}", status.message()))
            }
            tonic::Code::InvalidArgument => Self::Invalid(status.message().into()),
            tonic::Code::PermissionDenied => Self::Denied(status.message().into()),
            tonic::Code::Unauthenticated => Self::Unauthenticated(status.message().into()),
            _ => Self::Aborted(status.message().into()),
        }
    }
}

impl From<ParseError> for Error {
    fn from(error: ParseError) -> Self {
        Self::Invalid(error.0)
    }
}

impl From<ax_store::Error> for Error {
    fn from(error: ax_store::Error) -> Self {
        match error {
            ax_store::Error::Exists(_) => Self::Exists(error.to_string()),
            ax_store::Error::NotFound => Self::NotFound("the run was deleted".into()),
            ax_store::Error::Held(holder) => Self::Held(holder),
            ax_store::Error::Stale => Self::Unavailable("another server has changed it meanwhile; try again".into()),
            ax_store::Error::LeaseEnded | ax_store::Error::Unreachable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<ax_snapshot::Error> for Error {
    fn from(error: ax_snapshot::Error) -> Self {
        use ax_snapshot::Error as Snapshot;
        match error {
            Snapshot::NotFound(_) => Self::NotFound(error.to_string()),
            Snapshot::Invalid { .. } | Snapshot::Limit { .. } => Self::Invalid(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

macro_rules! internal {
    ($($source:ty),+) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Internal(error.to_string())
            }
        }
    )+};
}
internal!(std::io::Error, serde_json::Error, tokio::task::JoinError, ax_sandbox::Error);

/// Runs work that blocks on a thread where it may.
pub(crate) async fn blocking<T: Send + 'static, E: Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T>
where
    Error: From<E>,
{
    Ok(tokio::task::spawn_blocking(work).await.map_err(<Error as From<tokio::task::JoinError>>::from)??)
}
