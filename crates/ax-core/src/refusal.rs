//! Why a request that was understood cannot be carried out.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request is wrong whatever the state.
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit the run's present state.
    #[error("{0}")]
    Conflict(String),
    /// A replay departed from the log. The turn fails with this text.
    #[error("{0}")]
    Diverged(String),
}
