//! Why a pull failed.

use std::io;

const MAX_MESSAGE_CHARS: usize = 1000;

/// A failed pull. The message names the image, the cause and the way out, on one line that is safe to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("image {reference:?}: {cause}")]
pub struct Error {
    reference: String,
    cause: String,
}

impl Error {
    pub(crate) fn new(reference: &str, cause: &Cause) -> Self {
        Self { reference: reference.chars().take(MAX_MESSAGE_CHARS).collect(), cause: printable(&cause.to_string()) }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    /// The registry did not answer, so a retry or the cache may help.
    #[error("{0}; check the registry's name and the network, or try again later")]
    Unavailable(String),
    #[error("{0}; rebuild the image, or copy it again from where it was built")]
    Damaged(String),
    /// The text already says what to do.
    #[error("{0}")]
    Refused(String),
    #[error("cannot use the image cache: {0}; check the free space and the permissions of the server's state folder")]
    Cache(String),
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.to_string())
    }
}

/// Removes control characters from `text`, and limits its length. Registries and layers control parts of ax's messages.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS).collect()
}

pub(crate) fn unreadable(error: io::Error) -> Cause {
    Cause::Damaged(format!("a layer cannot be read: {error}"))
}
