//! Tracks the principal to whom a request's events are attributed. It is task-local, so no handler can forget it.

use std::fmt::Display;
use std::sync::Arc;

use ax_core::access::{Grant, Principal, Role};
use ax_core::id::Atespace;
use ax_core::resource::Name;

tokio::task_local!(static ACTOR: Option<Arc<Principal>>);

pub async fn act_as<T>(principal: Option<Arc<Principal>>, work: impl Future<Output = T>) -> T {
    ACTOR.scope(principal, work).await
}

pub fn current() -> Option<Arc<Principal>> {
    ACTOR.try_with(Clone::clone).ok().flatten()
}

/// Wraps work that a request spawns, so that the work keeps the request's principal.
pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
    ACTOR.scope(current(), work)
}

/// Returns the principal's name if they are a user of `atespace`. A request may wake runs in other atespaces, whose
/// logs must not reveal its caller.
pub fn within(atespace: &Atespace) -> Option<String> {
    let needed = Grant { role: Role::User, atespace: Some(atespace.clone()) };
    ACTOR.try_with(|actor| actor.as_ref().filter(|actor| actor.has(&needed)).map(|actor| actor.name.clone())).ok()?
}

/// Writes who did something to the server's own log, for changes that leave no event in a run's log.
pub fn note(deed: impl Display, name: &Name) {
    if let Some(by) = within(&name.atespace) {
        tracing::info!(by, atespace = %name.atespace, "{deed} {name}");
    }
}
