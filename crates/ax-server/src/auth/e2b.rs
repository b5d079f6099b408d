//! Admits requests in E2B's protocol. Their API key is one of ax's tokens. The adapter checks the caller's role, because
//! only it knows the atespace, and it checks the tokens and signatures of single sandboxes.

use std::net::IpAddr;
use std::sync::Arc;

use ax_core::access::{Grant, Principal};
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_proto::{RELAYED_HEADER, RELAYED_WITH_KEY};
use axum::extract::Request;
use axum::http::uri::Authority;

use super::standing::Standing;
use super::{Guard, OWN_HEADER, Peer, Policy, identify};
use crate::error::{Result, unauthenticated};
use crate::wire::e2b::{Addressee, KEY_HEADER, authority, header};

/// Some SDKs take only a key that is this, followed by hex digits.
const KEY_PREFIX: &str = "e2b_";

pub(super) async fn admit(
    guard: &Guard,
    policy: &Policy,
    peer: &Peer,
    addressee: &Addressee,
    mut request: Request,
) -> Result<(Request, Option<Arc<Principal>>)> {
    if policy.auth.is_none() && peer.is_other_user {
        return Err(unauthenticated(
            "this server admits only the user who started it; to share it, set auth in its ax.yaml",
        ));
    } else if !matches!(addressee, Addressee::Api) {
        request.headers_mut().remove(OWN_HEADER);
        request.extensions_mut().insert(Caller::User);
        return Ok((request, None));
    }
    // Even without authentication a key is needed, since no page of another site can make a browser send that header.
    let key = header(request.headers(), KEY_HEADER).map(str::to_owned);
    match header(request.headers(), RELAYED_HEADER) {
        Some(RELAYED_WITH_KEY) => {}
        Some(_) => return Err(unauthenticated("the API key is not the one that `ax e2b` put in E2B_API_KEY")),
        None if key.is_none() => return Err(unauthenticated("the request has no API key; set E2B_API_KEY")),
        None => {}
    }
    request.headers_mut().remove(KEY_HEADER);
    if policy.auth.is_none() {
        if !peer.is_owner && policy.identity.is_none() && !is_local(authority(request.uri(), request.headers())) {
            let why = "without authentication or TLS, ax answers only to localhost or to an IP address";
            return Err(Error::Denied(why.into()).into());
        } else if !peer.is_owner && !peer.standings.record(Standing::Anybody, &guard.gatekeeper) {
            return Err(Error::Unavailable("the server has just turned on authentication; try again".into()).into());
        }
        request.headers_mut().remove(OWN_HEADER);
        request.extensions_mut().insert(Caller::owner_if(peer.is_owner));
        return Ok((request, None));
    }
    if let Some(key) = key {
        let token = match key.strip_prefix(KEY_PREFIX) {
            Some(token) if policy.proof(&key).await.is_err() => token,
            _ => &key,
        };
        request.headers_mut().extend(format!("Bearer {token}").parse().map(|value| (OWN_NAME, value)));
    }
    let what = format!("{} {}", request.method(), request.uri().path());
    let principal = identify(guard, policy, peer, request.headers_mut()).await;
    let principal = principal.inspect_err(|why| tracing::info!(what, "refused: {why}"))?;
    let principal = Arc::new(principal.ok_or_else(|| unauthenticated("this server needs a token; set AX_TOKEN"))?);
    request.extensions_mut().insert(Caller::owner_if(principal.has(&Grant::OWNER)));
    Ok((request, Some(principal)))
}

const OWN_NAME: axum::http::HeaderName = axum::http::HeaderName::from_static(OWN_HEADER);

/// Whether no other site can point this name at the machine.
fn is_local(authority: &str) -> bool {
    authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host();
        !host.contains('.') || host.ends_with(".localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
