//! Lets a request into one sandbox, by its token or by a signed URL, and forwards those that are for its ports.

use ax_core::Timestamp;
use ax_core::id::RunId;
use ax_core::resource::{Kind, Name};
use ax_core::summary::Need;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_host::Use;
use ax_proto::RELAYED_HEADER;
use ax_store::Filter;
use axum::Extension;
use axum::body::Body;
use axum::extract::{RawQuery, Request, State};
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures::TryStreamExt;
use ring::digest::{SHA256, digest};

use super::sandbox::{Sandbox, Token, name_of};
use super::{Adapter, E2b, Result, startup};
use crate::api::query::parameters;
use crate::error::{invalid, unauthenticated};
use crate::wire::e2b::{ENVD_PORT, Failure, ID_HEADER, header, is_generated};

const ACCESS_HEADER: &str = "x-access-token";
const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

#[derive(Clone, Copy)]
pub(super) struct Port(u16);

/// The SDKs know a sandbox that does not run by this status and these words.
pub(super) fn gone(id: &str, cause: &str) -> Failure {
    let error = Error::Unavailable(format!("the sandbox {id:?} was not found: {cause}"));
    Failure::from(error).with_status(StatusCode::BAD_GATEWAY)
}

/// Returns the sandbox's name, and the request with its [`Sandbox`] and its [`Port`].
pub(super) async fn admit(e2b: &E2b, id: Option<String>, port: u16, request: Request) -> Result<(Name, Request)> {
    let (mut request, body) = request.into_parts();
    let sandbox = match id {
        Some(id) => open(e2b, &id, port, &request).await?,
        None => find_signer(e2b, &request).await?,
    };
    if !sandbox.is_alive() {
        return Err(gone(sandbox.id(), "it has ended"));
    } else if sandbox.is_paused() && !sandbox.options.auto_resume {
        return Err(gone(sandbox.id(), "it is paused, and goes on when you connect to it"));
    }
    // Another server need not look for the signer again.
    if let (ENVD_PORT, Ok(id)) = (port, HeaderValue::try_from(sandbox.id())) {
        request.headers.insert(ID_HEADER, id);
    }
    let name = sandbox.record.name.clone();
    request.extensions.insert(sandbox);
    request.extensions.insert(Port(port));
    Ok((name, Request::from_parts(request, body)))
}

async fn open(e2b: &E2b, id: &str, port: u16, request: &Parts) -> Result<Sandbox> {
    let missing = || gone(id, "there is none with this id");
    let found = e2b.requests.runs.store.find(&name_of(id).ok_or_else(missing)?).await?;
    let sandbox = Sandbox::from(found.ok_or_else(missing)?);
    let has = |name, accepted: Vec<blake3::Hash>| {
        let given = header(&request.headers, name).and_then(|text| blake3::Hash::from_hex(text).ok());
        given.is_some_and(|given| accepted.contains(&given))
    };
    // Whoever knows such an id has been told it.
    let is_secret = is_generated(id) && sandbox.is_made_by_adapter();
    let is_open = if has(ACCESS_HEADER, Token::Access.of(e2b, sandbox.record.id).await?) {
        true
    } else if port != ENVD_PORT {
        (is_secret && sandbox.options.network.allow_public_traffic != Some(false))
            || has(TRAFFIC_HEADER, Token::Traffic.of(e2b, sandbox.record.id).await?)
    } else if let Some(signed) = SignedUrl::of(request)? {
        signed.is_for(e2b, sandbox.record.id).await?
    } else {
        false
    };
    match (is_open, is_secret) {
        (true, _) => Ok(sandbox),
        (false, false) => Err(missing()),
        (false, true) if port == ENVD_PORT => {
            Err(unauthenticated("the token or the signature is not this sandbox's").into())
        }
        (false, true) => {
            Err(Error::Denied(format!("send the sandbox's traffic access token as {TRAFFIC_HEADER}")).into())
        }
    }
}

/// Under `E2B_SANDBOX_URL` a signed URL does not name its sandbox, so each is tried, those that are awake first.
async fn find_signer(e2b: &E2b, request: &Parts) -> Result<Sandbox> {
    let signed = SignedUrl::of(request)?.ok_or_else(|| unauthenticated("the URL has no signature"))?;
    let runs = &e2b.requests.runs;
    let mut awake = runs.records(Filter::Needing(Need::Driver, None));
    while let Some(record) = awake.try_next().await? {
        if record.name.kind == Kind::Sandbox
            && !record.summary.status.phase.is_ended()
            && signed.is_for(e2b, record.id).await?
        {
            return Ok(Sandbox::from(record));
        }
    }
    let living = e2b.census.living(runs).await?;
    for &id in living.iter() {
        if signed.is_for(e2b, id).await?
            && let Some(record) = runs.store.get(id).await?
        {
            return Ok(Sandbox::from(record));
        }
    }
    Err(unauthenticated("the signature is not that of a running sandbox, for this path, user and method").into())
}

/// The SDKs sign a URL for one file by hashing the sandbox's token between `before` and `after`.
struct SignedUrl {
    before: String,
    after: String,
    signature: String,
}

pub(super) const FILE_PARAMETERS: [&str; 4] = ["path", "username", "signature", "signature_expiration"];

impl SignedUrl {
    fn of(request: &Parts) -> Result<Option<Self>> {
        if request.uri.path() != "/files" {
            return Ok(None);
        }
        let query = RawQuery(request.uri.query().map(Into::into));
        let [path, user, signature, expiry] = parameters(&query, FILE_PARAMETERS)?.map(|all| all.into_iter().next());
        let Some(signature) = signature else { return Ok(None) };
        if expiry
            .as_ref()
            .is_some_and(|expiry| !expiry.parse().is_ok_and(|end: i64| Timestamp::now().as_second() <= end))
        {
            return Err(unauthenticated("the signature has expired").into());
        }
        let operation = if request.method == Method::POST { "write" } else { "read" };
        let (path, user) = (path.unwrap_or_default(), user.unwrap_or_default());
        // With a colon in it, a user's name could take over the end of a path that was signed.
        if user.contains(':') {
            return Err(invalid("a signed URL names its user without a group").into());
        }
        let after = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        Ok(Some(Self { before: format!("{path}:{operation}:{user}:"), after, signature }))
    }

    async fn is_for(&self, e2b: &E2b, sandbox: RunId) -> Result<bool> {
        Ok(Token::Access.of(e2b, sandbox).await?.iter().any(|token| self.is_signed_with(token)))
    }

    fn is_signed_with(&self, token: &blake3::Hash) -> bool {
        let signed = format!("{}{token}{}", self.before, self.after);
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, signed.as_bytes())));
        // Hashes are compared in constant time.
        blake3::hash(expected.as_bytes()) == blake3::hash(self.signature.as_bytes())
    }
}

pub(super) async fn forward(
    State(e2b): Adapter,
    Extension(sandbox): Extension<Sandbox>,
    Extension(Port(port)): Extension<Port>,
    mut request: Request,
) -> Result<Response> {
    for own in [TRAFFIC_HEADER, RELAYED_HEADER] {
        request.headers_mut().remove(own);
    }
    if let Some(mask) = &sandbox.options.network.mask_request_host {
        let unfit = || invalid(format!("maskRequestHost {mask:?} is not a host"));
        let host = mask.replace("${PORT}", &port.to_string()).parse().map_err(|_| unfit())?;
        request.headers_mut().insert(HOST, host);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    }
    startup::ensure(&e2b, &sandbox).await?;
    let closed = |cause: String| {
        let error = Error::Unavailable(format!("the sandbox runs, but its port is not open: {cause}"));
        Failure::from(error).with_status(StatusCode::BAD_GATEWAY)
    };
    // The request was admitted to this sandbox, whoever owns it.
    let port = e2b.ingress.port(Caller::Owner, &sandbox.record, &port.to_string(), false).await?;
    let connected = port.connect_within(Use::Request, std::time::Duration::from_secs(2)).await;
    let (stream, in_use) = connected.map_err(|error| closed(error.to_string()))?;
    let response = ax_gateway::forward(request, stream, false, in_use).await;
    Ok(response.map_err(|error| closed(error.to_string()))?.map(Body::new))
}
