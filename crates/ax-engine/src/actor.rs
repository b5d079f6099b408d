//! Who the events that a request causes are ascribed to. It follows the request's task, so no handler can forget it.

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

/// For work that a request spawns.
pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
    ACTOR.scope(current(), work)
}

/// A request may wake runs that waited in other atespaces, whose logs must not tell of its caller.
pub fn within(atespace: &Atespace) -> Option<String> {
    let needed = Grant { role: Role::User, atespace: Some(atespace.clone()) };
    ACTOR.try_with(|actor| actor.as_ref().filter(|actor| actor.has(&needed)).map(|actor| actor.name.clone())).ok()?
}

/// For what leaves no log behind, the server's own messages say who did it.
pub fn note(deed: impl Display, name: &Name) {
    if let Some(by) = within(&name.atespace) {
        tracing::info!(by, atespace = %name.atespace, "{deed} {name}");
    }
}
