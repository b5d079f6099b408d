//! The one place where a request is admitted or refused. It is in front of every RPC, route and page.

mod e2b;
mod oidc;
mod policy;
mod rules;
mod standing;
pub(crate) mod tls;

use std::sync::Arc;

use ax_core::access::{Grant, Principal};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};

use futures::{TryStreamExt, stream};
use policy::Proof;
pub(crate) use policy::{Gatekeeper, Policy};
use rules::{Reader, Rule};
use standing::{Standing, Standings};
use tonic::{Code, Status};

use crate::error::{ApiError, Result, blocking, unauthenticated};
use crate::wire::{self, TASK_HEADER};
use ax_engine::actor;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::identity::{Claims, Identities};

/// A header that authenticates in place of `Authorization`, which the router then passes on to the Task.
const OWN_HEADER: &str = "ax-authorization";

/// The largest first message of an unauthenticated caller, who needs room only for a run's token. Longer messages are
/// decoded on the blocking pool.
const SMALL: usize = 16 << 10;

/// What a connection says about who is at its other end.
#[derive(Clone, Default)]
pub(crate) struct Peer {
    pub(crate) is_owner: bool,
    /// Another user of this machine, on the port of a server that has no authentication.
    pub(crate) is_other_user: bool,
    /// The subjects of the verified client certificate, if there is one.
    pub(crate) subjects: Arc<[String]>,
    pub(crate) standings: Standings,
}

#[derive(Clone)]
pub(crate) struct Guard {
    pub(crate) gatekeeper: Arc<Gatekeeper>,
    pub(crate) identities: Arc<Identities>,
}

impl Guard {
    /// Puts the guard in front of every path, also those that `inner` does not serve. Each request must have a [`Peer`].
    pub(crate) fn protect(&self, inner: Router) -> Router {
        Router::new().fallback_service(inner).layer(from_fn_with_state(self.clone(), check_request))
    }
}

/// Marks the request with its [`Caller`] and, where there is authentication, with an `Arc<Principal>`.
async fn check_request(State(guard): State<Guard>, mut request: Request, next: Next) -> Response {
    let peer: Peer = request.extensions().get().cloned().unwrap_or_default();
    let policy = guard.gatekeeper.policy();
    if let Some(addressee) = wire::e2b::addressee(&request) {
        return match e2b::admit(&guard, &policy, &peer, &addressee, request).await {
            Ok((request, principal)) => actor::act_as(principal, next.run(request)).await,
            Err(error) => wire::e2b::Failure::from(error).into_response(),
        };
    }
    // The metrics name no user and no run, and a scraper usually runs as another user.
    let is_open = policy.auth.is_none() && (!peer.is_other_user || is_metrics(&request));
    if is_open && (peer.is_owner || peer.standings.record(Standing::Anybody, &guard.gatekeeper)) {
        request.headers_mut().remove(OWN_HEADER);
        request.extensions_mut().insert(Caller::owner_if(peer.is_owner));
        return next.run(request).await;
    }
    let is_grpc = wire::is_grpc(&request);
    match admit(&guard, &policy, &peer, request).await {
        Ok((request, principal)) => actor::act_as(principal, next.run(request)).await,
        Err(error) if !is_grpc && error.code == Code::Unauthenticated => {
            ([(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Bearer realm="ax""#))], error).into_response()
        }
        Err(error) => error.respond(is_grpc),
    }
}

/// The claims of the request's token, if that is one which this server gave to a run. It may have expired.
pub(crate) async fn run_token(identities: &Identities, headers: &HeaderMap) -> Result<Option<Claims>> {
    let Some(token) = headers.get(AUTHORIZATION).and_then(wire::bearer_token) else { return Ok(None) };
    Ok(identities.recognise(token).await?)
}

pub(crate) fn refuse_run(run: &Claims) -> ApiError {
    Error::Denied(format!("the token of {} is good only for /v1/children", run.subject.spiffe_id)).into()
}

fn is_metrics(request: &Request) -> bool {
    request.uri().path() == "/metrics" && !request.headers().contains_key(TASK_HEADER)
}

async fn admit(
    guard: &Guard,
    policy: &Policy,
    peer: &Peer,
    mut request: Request,
) -> Result<(Request, Option<Arc<Principal>>)> {
    let rule = rules::find(&request);
    if let Rule::Public = rule {
        request.extensions_mut().insert(Caller::owner_if(peer.is_owner));
        return Ok((request, None));
    }
    let what = format!("{} {}", request.method(), request.uri().path());
    let principal = identify(guard, policy, peer, request.headers_mut()).await;
    let principal = principal.inspect_err(|why| tracing::info!(what, "refused: {why}"))?.map(Arc::new);
    let is_owner = principal.as_ref().is_some_and(|principal| principal.has(&Grant::OWNER));
    request.extensions_mut().insert(Caller::owner_if(is_owner));
    if let Some(principal) = &principal {
        request.extensions_mut().insert(principal.clone());
    }
    let check = Check { principal: principal.clone(), what, has_auth: policy.auth.is_some() };
    match rule {
        Rule::Public => {}
        Rule::Known => drop(check.principal()?),
        Rule::Needs(grant) => {
            check.principal()?;
            check.all(&[grant?])?;
        }
        Rule::Message { least, read } => {
            if let Some(role) = least
                && let principal = check.principal()?
                && !principal.has_anywhere(role)
            {
                return Err(check.refuse(principal.refusal(role)));
            }
            request = request.map(|body| checked(body, read, check));
        }
    }
    Ok((request, principal))
}

/// Identifies the caller, by token or else by certificate. The token is removed from the request, so no Task sees it.
async fn identify(guard: &Guard, policy: &Policy, peer: &Peer, headers: &mut HeaderMap) -> Result<Option<Principal>> {
    let proof = match take_token(headers, peer)? {
        _ if peer.is_owner => return Ok(Some(Principal::owner())),
        // Even where auth.oidc trusts this server's own issuer, a run has no role.
        Some(token)
            if token.contains('.')
                && let Some(run) = guard.identities.recognise(&token).await? =>
        {
            return Err(refuse_run(&run));
        }
        Some(token) => policy.proof(&token).await?,
        None if peer.subjects.is_empty() => return Ok(None),
        None => Proof::Certificate(peer.subjects.clone()),
    };
    let Some(principal) = policy.principal(&proof) else { return Ok(None) };
    if !peer.standings.record(Standing::Known(proof, principal.clone()), &guard.gatekeeper) {
        return Err(Error::Unavailable("the caller's roles have just changed; try again".into()).into());
    }
    Ok(Some(principal))
}

fn take_token(headers: &mut HeaderMap, peer: &Peer) -> Result<Option<String>> {
    let own = headers.remove(OWN_HEADER);
    let Some(value) = own.or_else(|| if peer.is_owner { None } else { headers.remove(AUTHORIZATION) }) else {
        return Ok(None);
    };
    let token =
        wire::bearer_token(&value).ok_or_else(|| unauthenticated("write the token as `Authorization: Bearer TOKEN`"));
    Ok(Some(token?.into()))
}

struct Check {
    principal: Option<Arc<Principal>>,
    /// The method and the path.
    what: String,
    has_auth: bool,
}

impl Check {
    fn principal(&self) -> Result<&Principal> {
        let why = if self.has_auth {
            "this server needs a token or a client certificate; set AX_TOKEN, or store one with `ax ctx add`"
        } else {
            "this server admits only the user who started it; to share it, set auth in its ax.yaml"
        };
        self.principal.as_deref().ok_or_else(|| unauthenticated(why))
    }

    fn refuse(&self, why: String) -> ApiError {
        tracing::info!(what = self.what, "refused: {why}");
        Error::Denied(why).into()
    }

    fn all(&self, needed: &[Grant]) -> Result<()> {
        for grant in needed {
            let principal = self.principal()?;
            if !principal.has(grant) {
                return Err(self.refuse(principal.refusal(grant)));
            }
        }
        Ok(())
    }
}

/// Gives the handler a refusal in place of a first message that is not allowed. The check cannot come before the
/// handler, because a client may hold its first message back until the response has begun.
fn checked(body: Body, read: Reader, check: Check) -> Body {
    let body = async move {
        let allow = |length| if length > SMALL { check.principal().map(drop) } else { Ok(()) };
        let (message, body) = wire::first_message(body, allow).await?;
        let message = message.ok_or_else(|| Status::invalid_argument("the request has no message"))?;
        let needed = if message.len() > SMALL { blocking(move || read(message)).await? } else { read(message)? };
        check.all(&needed)?;
        Ok::<_, Status>(body.into_data_stream().map_err(|error| Status::from_error(error.into())))
    };
    Body::from_stream(stream::once(body).try_flatten())
}
