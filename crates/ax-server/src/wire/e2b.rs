//! Which requests are in E2B's protocol, and that protocol's form of an error. The guard and the adapter must agree on
//! the first, since the adapter checks some credentials itself.

use ax_proto::RELAYED_HEADER;
use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tonic::Code;

use super::TASK_HEADER;
use crate::error::ApiError;

pub(crate) const KEY_HEADER: &str = "x-api-key";
pub(crate) const ID_HEADER: &str = "e2b-sandbox-id";
pub(crate) const PORT_HEADER: &str = "e2b-sandbox-port";
/// Where E2B has its daemon `envd` in each sandbox. ax answers in its place.
pub(crate) const ENVD_PORT: u16 = 49983;
/// The length of the part of a sandbox's id that nobody can guess.
pub(crate) const RANDOM_DIGITS: usize = 24;
const API_PATHS: [&str; 8] =
    ["v2", "v3", "sandboxes", "snapshots", "templates", "default-templates", "secrets", "volumes"];

pub(crate) enum Addressee {
    /// The calls that need an API key.
    Api,
    /// An upload to a URL that the server has signed.
    Upload,
    /// A port of a sandbox. A signed URL for a file has no `id`.
    Sandbox { id: Option<String>, port: u16 },
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The host and the port that the client has named.
pub(crate) fn authority<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> &'a str {
    uri.authority().map(|authority| authority.as_str()).or(header(headers, HOST.as_str())).unwrap_or_default()
}

/// Whether the adapter has made up this id.
pub(crate) fn is_generated(id: &str) -> bool {
    let random = id.split("--").next().and_then(|id| id.strip_prefix('i'));
    random.is_some_and(|random| random.len() == RANDOM_DIGITS && random.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

pub(crate) fn addressee(request: &Request) -> Option<Addressee> {
    let (headers, path) = (request.headers(), request.uri().path());
    // `ax e2b` passes on whatever it gets, with its user's rights. None of that may reach another part of the server.
    let is_relayed = headers.contains_key(RELAYED_HEADER);
    let in_host = || {
        let (port, id) = authority(request.uri(), headers).split_once('.')?.0.split_once('-')?;
        is_generated(id).then_some(Addressee::Sandbox { id: Some(id.into()), port: port.parse().ok()? })
    };
    if headers.contains_key(TASK_HEADER) && !is_relayed {
        None
    } else if let Some(sandbox) = in_host() {
        Some(sandbox)
    } else if let Some(id) = header(headers, ID_HEADER) {
        let port = header(headers, PORT_HEADER).map_or(ENVD_PORT, |port| port.parse().unwrap_or(0));
        Some(Addressee::Sandbox { id: Some(id.into()), port })
    } else if path == "/files" {
        Some(Addressee::Sandbox { id: None, port: ENVD_PORT })
    } else if path.starts_with("/uploads/") {
        Some(Addressee::Upload)
    } else {
        (is_relayed || path.split('/').nth(1).is_some_and(|first| API_PATHS.contains(&first))).then_some(Addressee::Api)
    }
}

/// An error on its way to one of E2B's SDKs.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    /// For the calls that use Connect.
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }
}

impl<E: Into<ApiError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error: ApiError = error.into();
        Self { status: error.http_status(), code: error.code, message: error.message }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = json!({"code": self.status.as_u16(), "message": self.message});
        (self.status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    }
}
