//! The one place where an error becomes a gRPC status or an HTTP response.

use ax_engine::error::Error;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tonic::{Code, Status};

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

/// An error on its way to a client.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ApiError {
    pub(crate) code: Code,
    pub(crate) message: String,
}

pub(crate) fn invalid(message: impl Into<String>) -> ApiError {
    ApiError { code: Code::InvalidArgument, message: message.into() }
}

pub(crate) fn unauthenticated(message: impl Into<String>) -> ApiError {
    ApiError { code: Code::Unauthenticated, message: message.into() }
}

impl ApiError {
    pub(crate) fn into_grpc(self) -> Response {
        Status::from(self).into_http()
    }

    /// The response in the protocol that the request was made in.
    pub(crate) fn respond(self, is_grpc: bool) -> Response {
        if is_grpc { self.into_grpc() } else { self.into_response() }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NotFound(_) | Error::Deleted(_) => Code::NotFound,
            Error::Exists(_) => Code::AlreadyExists,
            Error::Conflict(_) | Error::KeyMissing(_) | Error::Failed(_) => Code::FailedPrecondition,
            Error::Denied(_) => Code::PermissionDenied,
            Error::OutOfRange(_) => Code::OutOfRange,
            Error::Exhausted(_) => Code::ResourceExhausted,
            Error::Aborted(_) => Code::Aborted,
            Error::Stopping | Error::Unavailable(_) | Error::Held(_) => Code::Unavailable,
            Error::Io(_) | Error::DiskFull(_) | Error::Internal(_) => Code::Internal,
        };
        Self { code, message: error.to_string() }
    }
}

macro_rules! as_in_the_engine {
    ($($source:ty),+) => {$(
        impl From<$source> for ApiError {
            fn from(error: $source) -> Self {
                Error::from(error).into()
            }
        }
    )+};
}
as_in_the_engine!(
    ax_core::id::ParseError,
    ax_host::Error,
    ax_snapshot::Error,
    ax_store::Error,
    serde_json::Error,
    std::io::Error,
    tokio::task::JoinError
);

/// Converts the status of a request stream that broke, or in which a message was refused.
impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        let (code, message) = (status.code(), status.message().to_owned());
        match code {
            Code::OutOfRange => invalid(format!("over the limit of 16 MiB for one message: {message}")),
            Code::InvalidArgument | Code::PermissionDenied | Code::Unauthenticated => Self { code, message },
            _ => Self { code: Code::Aborted, message },
        }
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        Self::new(error.code, error.message)
    }
}

impl ApiError {
    pub(crate) fn http_status(&self) -> StatusCode {
        match self.code {
            Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => StatusCode::CONFLICT,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.http_status(), self.message + "\n").into_response()
    }
}

/// Runs blocking work on tokio's blocking pool.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
