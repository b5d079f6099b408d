//! Why a sandbox or a command did not start.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// The host refuses something that the sandbox needs.
    #[error("{cause}; {fix}")]
    Unavailable { cause: String, fix: String },
    #[error("command {program:?} was not found in the sandbox")]
    CommandNotFound { program: String },
    #[error("cannot execute {program:?} in the sandbox: {cause}")]
    CannotExecute { program: String, cause: String },
    /// A volume, a mount or a working folder cannot be used.
    #[error("cannot use {path:?} in the sandbox: {cause}")]
    BadPath { path: PathBuf, cause: String },
    #[error("cannot act as the user {user:?}: {cause}")]
    BadUser { user: String, cause: String },
    #[error("nothing can run within a {name} limit of 0; raise it or leave it out")]
    ZeroLimit { name: String },
    #[error("nothing listens on port {port} in the sandbox")]
    NotListening { port: u16 },
    #[error("PID 1 can be replaced only once, and only in a sandbox that was started for that")]
    InitNotReplaceable,
    #[error("only a sandbox under gVisor can keep its memory")]
    NoCheckpoints,
    #[error(
        "this release of runsc cannot run on after a checkpoint; install one of July 2024 or later, as Debian 13 has"
    )]
    CannotRunOn,
    #[error("the checkpoint holds no running command {name:?}")]
    NotKept { name: String },
    /// The spare PID 1 was prepared for another sandbox. The launcher then forks a new one, so no caller sees this.
    #[error("the spare process does not match this sandbox")]
    SpareMismatch,
    #[error("the sandbox has stopped")]
    Stopped,
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
}

impl Error {
    /// The exit code that a shell would give, if the fault is the command's.
    pub fn exit_code(&self) -> Option<i32> {
        match self {
            Self::CommandNotFound { .. } => Some(127),
            Self::CannotExecute { .. } | Self::BadUser { .. } => Some(126),
            _ => None,
        }
    }

    pub(crate) fn bad_path(path: &Path, cause: impl Display) -> Self {
        Self::BadPath { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn unavailable(cause: impl Display, fix: impl Display) -> Self {
        Self::Unavailable { cause: cause.to_string(), fix: fix.to_string() }
    }
}

/// Names what a failed system call was for.
pub(crate) trait Context<T> {
    fn context(self, action: impl Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action: action.to_string(), cause: cause.into().to_string() })
    }
}
