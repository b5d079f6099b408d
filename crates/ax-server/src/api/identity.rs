//! Identity over HTTP: what a sandbox fetches, what others verify that with, and what a token is good for here.

use ax_core::id::RunId;
use axum::Router;
use axum::extract::{RawQuery, Request, State};
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;
use tonic::Status;

use super::query::{json_response, parameters};
use crate::cluster::routing::{self, Purpose, Target};
use crate::error::{Error, Result};
use crate::identity::{self, Claims};
use crate::metadata::Inside;
use crate::server::Server;

const DISCOVERY: &str = "/.well-known/openid-configuration";
const KEYS: &str = "/.well-known/jwks.json";
const BUNDLE: &str = "/.well-known/spiffe-bundle.pem";
const PEM: &str = "application/x-pem-file";
/// Of the tokens that this server itself takes.
const AUDIENCE: &str = "ax";
/// For all the audiences of one token, which travels in a header.
const AUDIENCE_BYTES: usize = 2048;

/// For the port.
pub(super) fn published(server: &'static Server) -> Router {
    let route = |router: Router, path| router.route(path, get(move || publication(server, path)));
    [DISCOVERY, KEYS, BUNDLE].into_iter().fold(Router::new(), route)
}

/// For the metadata endpoint. A sandbox cannot reach the port, so it gets the keys here.
pub(crate) fn routes() -> Router {
    let route = |router: Router, path| router.route(path, get(move |Inside(run)| publication(run.server, path)));
    [DISCOVERY, KEYS, BUNDLE]
        .into_iter()
        .fold(Router::new(), route)
        .route("/v1/identity", get(spiffe_id))
        .route("/v1/identity/jwt", get(token))
        .route("/v1/identity/x509", get(certificate))
}

async fn publication(server: &'static Server, path: &'static str) -> Result<Response> {
    let issuer = identity::issuer(server);
    Ok(match path {
        KEYS => json_response(&server.identities.key_set().await?),
        BUNDLE => ([(CONTENT_TYPE, PEM)], server.identities.bundle().await?).into_response(),
        _ => json_response(&json!({
            "issuer": issuer,
            "jwks_uri": format!("{}{KEYS}", issuer.trim_end_matches('/')),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
            "claims_supported": ["iss", "sub", "aud", "iat", "exp", "jti", "atespace", "kind", "name", "uid", "by_owner"],
        })),
    })
}

async fn spiffe_id(Inside(run): Inside) -> Result<String> {
    Ok(identity::subject(&run).await?.spiffe_id + "\n")
}

async fn token(Inside(run): Inside, query: RawQuery) -> Result<Response> {
    let [audiences] = parameters(&query, ["audience"])?;
    if audiences.is_empty() || audiences.iter().any(String::is_empty) {
        return Err(Error::Invalid("say whom the token is for, as in ?audience=https://api.example.com".into()));
    } else if audiences.concat().len() > AUDIENCE_BYTES {
        return Err(Error::Invalid(format!("the audiences of a token may have {AUDIENCE_BYTES} bytes")));
    }
    let headers = [(CONTENT_TYPE, "application/jwt"), (CACHE_CONTROL, "no-store")];
    Ok((headers, identity::token(&run, &audiences).await?).into_response())
}

async fn certificate(Inside(run): Inside) -> Result<Response> {
    Ok(([(CONTENT_TYPE, PEM), (CACHE_CONTROL, "no-store")], identity::certificate(&run).await?).into_response())
}

async fn bearer(server: &'static Server, headers: &HeaderMap) -> Result<Option<Claims>> {
    match headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            server.identities.recognise(token.trim()).await
        }
        _ => Ok(None),
    }
}

/// Whoever shows a run's token is that run, and a run may call none of the RPCs. Above all, it cannot approve.
pub(super) async fn refuse_runs(State(server): State<&'static Server>, request: Request, next: Next) -> Response {
    let error = match bearer(server, request.headers()).await {
        Ok(None) => return next.run(request).await,
        Ok(Some(claims)) => refusal(&claims),
        Err(error) => error,
    };
    Status::from(error).into_http()
}

pub(crate) fn refusal(run: &Claims) -> Error {
    Error::Denied(format!("the token of {} is good only for /v1/children", run.subject.spiffe_id))
}

/// Serves a request with a run's token as one from that run's sandbox, for as long as it has one.
pub(super) async fn admit_runs(State(server): State<&'static Server>, request: Request, next: Next) -> Response {
    let refusal = || {
        let why = format!("this needs a fresh token of a running Task, for the audience {AUDIENCE:?}\n");
        (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], why).into_response()
    };
    let run: RunId = match bearer(server, request.headers()).await {
        Ok(Some(claims)) if claims.is_good_for(AUDIENCE) => claims.subject.uid,
        Ok(_) => return refusal(),
        Err(error) => return error.into_response(),
    };
    let here = move |mut request: Request| async move {
        if server.runs.in_memory(run).is_none_or(|run| run.live_sandbox().is_none()) {
            return Ok(refusal());
        }
        Inside::mark(request.extensions_mut(), server, run);
        Ok(next.run(request).await)
    };
    routing::answer(server, Target::Id(run), Purpose::Look, request, here).await.into_response()
}
