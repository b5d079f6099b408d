//! Tells the kinds of gRPC failure apart.

use std::error::Error as _;

use tonic::{Code, Status};

/// The start of the message with which a stopping server ends its streams.
pub(crate) const STOPPING: &str = "the server is stopping";

/// Whether `status` came from the connection, and not from the server.
pub(crate) fn is_broken(status: &Status) -> bool {
    status.source().is_some()
}

/// Returns the error for a stream that ended before its last message. It counts as a broken connection.
pub(crate) fn cut_short() -> Status {
    Status::from_error(Box::new(std::io::Error::from(std::io::ErrorKind::UnexpectedEof)))
}

pub(crate) fn is_stopping(status: &Status) -> bool {
    status.code() == Code::Unavailable && status.message().starts_with(STOPPING)
}

pub(crate) fn has_code(error: &anyhow::Error, code: Code) -> bool {
    error.downcast_ref::<Status>().is_some_and(|status| status.code() == code)
}

pub(crate) fn is_missing(error: &anyhow::Error) -> bool {
    has_code(error, Code::NotFound)
}
