//! Who calls E2B's API, and in which atespace.

use std::sync::Arc;

use ax_core::access::{Grant, Principal, Role};
use ax_core::id::Atespace;
use ax_core::resource::Name;
use ax_engine::actor;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_proto::ATESPACE_HEADER;
use axum::extract::FromRequestParts;
use axum::http::Method;
use axum::http::request::Parts;
use axum::http::uri::Authority;

use super::Result;
use super::sandbox::{Sandbox, name_of};
use crate::wire;
use crate::wire::e2b::{Failure, authority, header};

/// A caller who is at least a viewer of `atespace` and, unless the request is a GET, a user of it.
pub(super) struct Account {
    pub(super) caller: Caller,
    pub(super) atespace: Atespace,
    /// The host and the port by which the client has reached the server.
    pub(super) authority: String,
    /// None where the server has no authentication.
    principal: Option<Arc<Principal>>,
}

impl Account {
    pub(super) fn of(request: &Parts) -> Result<Self> {
        let principal = actor::current();
        let atespace = match header(&request.headers, ATESPACE_HEADER) {
            Some(named) => named.parse()?,
            None => principal.as_ref().and_then(|known| known.only_atespace().cloned()).unwrap_or_default(),
        };
        let (caller, authority) = (wire::caller(&request.extensions), authority(&request.uri, &request.headers).into());
        let account = Self { caller, atespace, authority, principal };
        account.require(if request.method == Method::GET { Role::Viewer } else { Role::User }).map(|()| account)
    }

    pub(super) fn require(&self, role: Role) -> Result<()> {
        let needed = Grant { role, atespace: Some(self.atespace.clone()) };
        match self.principal.as_ref().filter(|principal| !principal.has(&needed)) {
            Some(principal) => Err(Error::Denied(principal.refusal(&needed)).into()),
            None => Ok(()),
        }
    }

    /// What follows `PORT-ID.` in the host name of a sandbox's port.
    pub(super) fn domain(&self) -> String {
        let is_loopback = |named: &Authority| matches!(named.host(), "127.0.0.1" | "[::1]");
        match self.authority.parse().ok().filter(is_loopback) {
            Some(named) => format!("localhost{}", &self.authority[named.host().len()..]),
            None => self.authority.strip_prefix("api.").unwrap_or(&self.authority).into(),
        }
    }

    /// The name of the sandbox with this id, which must be in the caller's atespace.
    pub(super) fn name(&self, id: &str) -> Result<Name> {
        name_of(id).filter(|name| name.atespace == self.atespace).ok_or_else(|| self.missing(id))
    }

    /// The sandbox with this id. One that has ended is missing, as in E2B.
    pub(super) async fn sandbox(&self, e2b: &super::E2b, id: &str) -> Result<Sandbox> {
        let found = e2b.requests.find(self.caller, &self.name(id)?).await?;
        found.map(Sandbox::from).filter(Sandbox::is_alive).ok_or_else(|| self.missing(id))
    }

    fn missing(&self, id: &str) -> Failure {
        let message = format!("the sandbox {id:?} was not found in atespace \"{}\", or it has ended", self.atespace);
        Error::NotFound(message).into()
    }
}

impl<S: Sync> FromRequestParts<S> for Account {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self> {
        Self::of(request)
    }
}
