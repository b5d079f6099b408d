//! Runs the blocking parts of a pull off the async threads.

use crate::error::Cause;

/// Runs `work` on the blocking pool. It runs to its end, cleanup included, even if the pull is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Cause> + Send + 'static,
) -> Result<T, Cause> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Cause::Refused(format!("{error}; try again")))?
}
