//! The one place where a request is let in or refused. It stands in front of every RPC, route and page.

pub(crate) mod actor;
mod jwt;
mod oidc;
mod policy;
mod rules;
mod standing;
pub(crate) mod tls;

use std::sync::Arc;

use ax_core::access::{Grant, Principal};
use ax_proto::v1::MAX_FRAME_BYTES;
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
pub(crate) use policy::Gatekeeper;
use policy::{Policy, Proof};
use rules::{Reader, Rule};
use standing::{Standing, Standings};
use tonic::Status;

use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::server::Server;

/// Takes the place of `Authorization`, which the router then passes on to the Task.
const OWN_HEADER: &str = "ax-authorization";
/// The flag and the length in front of each gRPC message.
const PREFIX: usize = 5;
/// A message from nobody needs room only for a run's token, and one that is longer is read off the runtime's threads.
const SMALL: usize = 16 << 10;

/// What a connection says about who is at its other end.
#[derive(Clone, Default)]
pub(crate) struct Peer {
    pub(crate) is_owner: bool,
    /// Another user of this machine, on the port of a server that has no authentication.
    pub(crate) is_other_user: bool,
    /// Of a client certificate that was verified.
    pub(crate) subjects: Arc<[String]>,
    pub(crate) standings: Standings,
}

/// Puts the guard in front of all that `inner` serves, and of all that it does not. A request brings its [`Peer`].
pub(crate) fn guarded(inner: Router, server: &'static Server) -> Router {
    Router::new().fallback_service(inner).layer(from_fn_with_state(server, guard))
}

/// Marks the request with its [`Caller`] and, where there is authentication, with an `Arc<Principal>`.
async fn guard(State(server): State<&'static Server>, mut request: Request, next: Next) -> Response {
    let peer: Peer = request.extensions().get().cloned().unwrap_or_default();
    let policy = server.gatekeeper.policy();
    // The metrics name nobody and nothing, and a scraper mostly has an account of its own.
    let is_open = policy.auth.is_none() && (!peer.is_other_user || is_metrics(&request));
    if is_open && (peer.is_owner || peer.standings.record(Standing::Anybody, &server.gatekeeper)) {
        request.headers_mut().remove(OWN_HEADER);
        request.extensions_mut().insert(Caller::owner_if(peer.is_owner));
        return next.run(request).await;
    }
    let is_grpc = crate::api::is_grpc(&request);
    match admit(server, &policy, &peer, request).await {
        Ok((request, principal)) => actor::act_as(principal, next.run(request)).await,
        Err(error) if is_grpc => Status::from(error).into_http(),
        Err(error @ Error::Unauthenticated(_)) => {
            ([(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Bearer realm="ax""#))], error).into_response()
        }
        Err(error) => error.into_response(),
    }
}

fn is_metrics(request: &Request) -> bool {
    request.uri().path() == "/metrics" && !request.headers().contains_key(crate::api::router::TASK)
}

async fn admit(
    server: &'static Server,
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
    let principal = identify(server, policy, peer, request.headers_mut()).await;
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
                return Err(check.refuse(Error::Denied(principal.refusal(role))));
            }
            request = request.map(|body| checked(body, read, check));
        }
    }
    Ok((request, principal))
}

/// A token counts before a certificate. It is taken out of the request, so that no Task gets to see it.
async fn identify(
    server: &'static Server,
    policy: &Policy,
    peer: &Peer,
    headers: &mut HeaderMap,
) -> Result<Option<Principal>> {
    let proof = match take_token(headers, peer)? {
        _ if peer.is_owner => return Ok(Some(Principal::owner())),
        // Even where auth.oidc trusts this server's own issuer, a run has no role.
        Some(token)
            if token.contains('.')
                && let Some(run) = server.identities.recognise(&token).await? =>
        {
            return Err(crate::api::identity::refusal(&run));
        }
        Some(token) => policy.proof(&token).await?,
        None if peer.subjects.is_empty() => return Ok(None),
        None => Proof::Certificate(peer.subjects.clone()),
    };
    let Some(principal) = policy.principal(&proof) else { return Ok(None) };
    if !peer.standings.record(Standing::Known(proof, principal.clone()), &server.gatekeeper) {
        return Err(Error::Unavailable("the caller's roles have just changed; try again".into()));
    }
    Ok(Some(principal))
}

fn take_token(headers: &mut HeaderMap, peer: &Peer) -> Result<Option<String>> {
    let own = headers.remove(OWN_HEADER);
    let Some(value) = own.or_else(|| if peer.is_owner { None } else { headers.remove(AUTHORIZATION) }) else {
        return Ok(None);
    };
    match value.to_str().ok().and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(Some(token.trim().into())),
        _ => Err(Error::Unauthenticated("write the token as `Authorization: Bearer TOKEN`".into())),
    }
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
        self.principal.as_deref().ok_or_else(|| Error::Unauthenticated(why.into()))
    }

    fn refuse(&self, error: Error) -> Error {
        tracing::info!(what = self.what, "refused: {error}");
        error
    }

    fn all(&self, needed: &[Grant]) -> Result<()> {
        for grant in needed {
            let principal = self.principal()?;
            if !principal.has(grant) {
                return Err(self.refuse(Error::Denied(principal.refusal(grant))));
            }
        }
        Ok(())
    }
}

/// Gives the handler a refusal in place of a first message that is not allowed. The check cannot come before the
/// handler, because a client may hold its first message back until the response has begun.
fn checked(body: Body, read: Reader, check: Check) -> Body {
    let body = async move {
        let (mut rest, mut head) =
            (body.into_data_stream().map_err(|error| Status::from_error(error.into())), BytesMut::new());
        let end = loop {
            if let Some([compressed, length @ ..]) = head.first_chunk::<PREFIX>() {
                let length = u32::from_be_bytes(*length) as usize;
                if length > SMALL {
                    check.principal()?;
                }
                if *compressed != 0 {
                    return Err(Status::unimplemented("this server takes no compressed messages"));
                } else if length > MAX_FRAME_BYTES {
                    return Err(Status::out_of_range(format!("the message has {length} bytes")));
                } else if head.len() >= PREFIX + length {
                    break PREFIX + length;
                }
            }
            head.extend_from_slice(
                &rest.try_next().await?.ok_or_else(|| Status::invalid_argument("the request has no message"))?,
            );
        };
        let head: Bytes = head.freeze();
        let message = head.slice(PREFIX..end);
        let needed = if end > SMALL { blocking(move || read(message)).await? } else { read(message)? };
        check.all(&needed)?;
        Ok(stream::once(async { Ok(head) }).chain(rest))
    };
    Body::from_stream(stream::once(body).try_flatten())
}
