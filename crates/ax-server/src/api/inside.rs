//! Tells a handler which run's sandbox a request came from.

use std::sync::Arc;

use ax_core::id::RunId;
use ax_engine::error::Error;
use ax_engine::run::{Run, Runs};
use axum::extract::FromRequestParts;
use axum::http::Extensions;
use axum::http::request::Parts;

use crate::error::{ApiError, Result};

/// Marks a request as a run's own. It does not keep the run in memory, since the run keeps the connection open.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) runs: Arc<Runs>,
    pub(super) run: RunId,
}

/// The run that made a request.
pub(super) struct Inside(pub(super) Arc<Run>);

impl Inside {
    pub(super) fn of(extensions: &Extensions) -> Result<Self> {
        let run = extensions.get().and_then(|Origin { runs, run }| runs.in_memory(*run));
        Ok(Self(run.ok_or_else(|| Error::NotFound("the run has ended".into()))?))
    }
}

impl<S: Sync> FromRequestParts<S> for Inside {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::of(&parts.extensions)
    }
}
