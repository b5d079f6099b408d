//! Why a build cannot go on.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The instruction is wrong, or does not fit the files that it works on.
    #[error("{0}")]
    Instruction(String),
    #[error(transparent)]
    Snapshot(#[from] ax_snapshot::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A mistake in a Dockerfile.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {message}")]
pub struct Mistake {
    /// Zero if no line is at fault.
    pub line: u32,
    pub message: String,
}

impl Error {
    pub fn at(self, line: u32) -> Mistake {
        Mistake { line, message: self.to_string() }
    }
}

/// Returns an [`Error::Instruction`] from the function.
macro_rules! refuse {
    ($($format:tt)*) => { return Err($crate::error::Error::Instruction(format!($($format)*))) };
}
pub(crate) use refuse;
