//! Why a pull failed.

use std::io;
use std::time::Duration;

const MAX_MESSAGE_CHARS: usize = 1000;

/// A failed pull. The message names the image, the cause and the way out, on one line that is safe to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("image {reference:?}: {cause}")]
pub struct Error {
    reference: String,
    cause: String,
    pub is_disk_full: bool,
}

impl Error {
    pub(crate) fn new(reference: &str, cause: &Cause) -> Self {
        let reference = reference.chars().take(MAX_MESSAGE_CHARS).collect();
        Self { reference, cause: printable(&cause.to_string()), is_disk_full: matches!(cause, Cause::DiskFull) }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    /// The registry did not answer, so a retry or the cache may help.
    #[error("{0}; check the registry's name and the network, or try again later")]
    Unavailable(String),
    /// The registry answered that it cannot serve now.
    #[error("{why}; try again later, or give it a mirror in sandbox.registry_mirrors")]
    Busy { why: String, retry_after: Option<Duration> },
    #[error("{0}; rebuild the image, or copy it again from where it was built")]
    Damaged(String),
    /// The text already says what to do.
    #[error("{0}")]
    Refused(String),
    #[error("cannot use the image cache: {0}; check the free space and the permissions of the server's state folder")]
    Cache(String),
    #[error("there is no room to unpack it")]
    DiskFull,
}

impl Cause {
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Busy { .. })
    }

    /// Puts the text of earlier failures in front of this one's.
    pub(crate) fn after(mut self, earlier: &str) -> Self {
        if let Self::Unavailable(why) | Self::Busy { why, .. } | Self::Damaged(why) | Self::Refused(why) = &mut self {
            why.insert_str(0, earlier);
        }
        self
    }
}

impl From<ax_snapshot::Error> for Cause {
    fn from(error: ax_snapshot::Error) -> Self {
        Self::Refused(format!("cannot use the snapshot store: {error}"))
    }
}

impl From<rustix::io::Errno> for Cause {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        if ax_snapshot::is_disk_full(&error) { Self::DiskFull } else { Self::Cache(error.to_string()) }
    }
}

/// Removes control characters from `text`, and limits its length. Registries and layers control parts of ax's messages.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS).collect()
}

pub(crate) fn unreadable(error: io::Error) -> Cause {
    match ax_snapshot::is_disk_full(&error) {
        // A layer's skeleton is written as the layer is read.
        true => Cause::DiskFull,
        false => Cause::Damaged(format!("a layer cannot be read: {error}")),
    }
}
