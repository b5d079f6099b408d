//! The error response with which the gateway refuses a connection or a request.

use std::fmt::Display;
use std::io;

use http::StatusCode;

/// The status and the text that tell a client why it was refused.
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) text: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, text: impl Display) -> Self {
        Self { status, text: format!("ax: {text}\n") }
    }

    pub(crate) fn bad_request(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal.text)
    }
}
