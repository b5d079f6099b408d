//! Identity over HTTP: the routes that issue and verify runs' credentials, and the checks on requests that carry one.

use std::sync::Arc;

use axum::Router;
use axum::extract::{RawQuery, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;

use super::inside::{Inside, Origin};
use super::query::{json_response, parameters};
use crate::auth::{refuse_run, run_token};
use crate::error::{Result, invalid};
use ax_engine::identity::Identities;
use ax_engine::run::Runs;

const DISCOVERY: &str = "/.well-known/openid-configuration";
const KEYS: &str = "/.well-known/jwks.json";
const BUNDLE: &str = "/.well-known/spiffe-bundle.pem";
const PEM: &str = "application/x-pem-file";
/// The audience of the tokens that this server accepts.
const AUDIENCE: &str = "ax";
/// The limit on the total size of a token's audiences, because a token travels in a header.
const AUDIENCE_BYTES: usize = 2048;

/// Returns the public routes for verifying a run's token or certificate.
pub(super) fn published(identities: Arc<Identities>) -> Router {
    let route =
        |router: Router<_>, path| router.route(path, get(move |State(identities)| publication(identities, path)));
    [DISCOVERY, KEYS, BUNDLE].into_iter().fold(Router::new(), route).with_state(identities)
}

/// Returns the routes for the metadata endpoint. They include the public keys, as a sandbox cannot reach the port.
pub(super) fn routes(identities: Arc<Identities>) -> Router {
    Router::new()
        .route("/v1/identity", get(spiffe_id))
        .route("/v1/identity/jwt", get(token))
        .route("/v1/identity/x509", get(certificate))
        .with_state(identities.clone())
        .merge(published(identities))
}

async fn publication(identities: Arc<Identities>, path: &'static str) -> Result<Response> {
    let issuer = identities.issuer();
    Ok(match path {
        KEYS => json_response(&identities.key_set().await?),
        BUNDLE => ([(CONTENT_TYPE, PEM)], identities.bundle().await?).into_response(),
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

async fn spiffe_id(State(identities): State<Arc<Identities>>, Inside(run): Inside) -> Result<String> {
    Ok(identities.subject(&run).await?.spiffe_id + "\n")
}

async fn token(State(identities): State<Arc<Identities>>, Inside(run): Inside, query: RawQuery) -> Result<Response> {
    let [audiences] = parameters(&query, ["audience"])?;
    if audiences.is_empty() || audiences.iter().any(String::is_empty) {
        return Err(invalid("say whom the token is for, as in ?audience=https://api.example.com"));
    } else if audiences.concat().len() > AUDIENCE_BYTES {
        return Err(invalid(format!("the audiences of a token may have {AUDIENCE_BYTES} bytes")));
    }
    let headers = [(CONTENT_TYPE, "application/jwt"), (CACHE_CONTROL, "no-store")];
    Ok((headers, identities.token(&run, &audiences).await?).into_response())
}

async fn certificate(State(identities): State<Arc<Identities>>, Inside(run): Inside) -> Result<Response> {
    Ok(([(CONTENT_TYPE, PEM), (CACHE_CONTROL, "no-store")], identities.certificate(&run).await?).into_response())
}

/// Refuses every RPC that carries a run's token. In particular, a run must not be able to approve a request.
pub(super) async fn refuse_runs(State(identities): State<Arc<Identities>>, request: Request, next: Next) -> Response {
    match run_token(&identities, request.headers()).await {
        Ok(None) => next.run(request).await,
        Ok(Some(claims)) => refuse_run(&claims).into_grpc(),
        Err(error) => error.into_grpc(),
    }
}

/// Treats a request with a run's token as coming from that run's sandbox. The run must still have a sandbox.
pub(super) async fn admit_runs(
    State((identities, runs)): State<(Arc<Identities>, Arc<Runs>)>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let claims = run_token(&identities, request.headers()).await?.filter(|claims| claims.is_good_for(AUDIENCE));
    let has_sandbox = |run: &_| runs.in_memory(*run).is_some_and(|run| run.host().is_some());
    let Some(run) = claims.map(|claims| claims.subject.uid).filter(has_sandbox) else {
        let why = format!("this needs a fresh token of a running Task, for the audience {AUDIENCE:?}\n");
        return Ok((StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], why).into_response());
    };
    request.extensions_mut().insert(Origin { runs, run });
    Ok(next.run(request).await)
}
