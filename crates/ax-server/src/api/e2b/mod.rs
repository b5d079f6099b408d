//! E2B's protocol, over Sandboxes. The adapter keeps no state: what E2B has and a Sandbox lacks is in an annotation.
//!
//! `lifecycle`, `listing`, `snapshots` and `templates` answer E2B's API. `envd` answers in place of the daemon that E2B has in each
//! sandbox, and `access` lets requests through to that or to a port.

mod access;
mod account;
mod census;
mod connect;
mod envd;
mod lifecycle;
mod listing;
mod network;
mod sandbox;
mod snapshots;
mod startup;
mod template;
mod templates;
mod unread;

use std::sync::Arc;

use ax_core::resource::Name;
use ax_engine::Engine;
use ax_engine::apply::Applier;
use ax_engine::build::Builder;
use ax_engine::files::RunFiles;
use ax_engine::identity::Identities;
use ax_engine::images::Catalog;
use ax_engine::ingress::Ingress;
use ax_engine::requests::Requests;
use ax_engine::resources::Resources;
use ax_engine::settings::Settings;
use ax_host::FileStore;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use serde::de::DeserializeOwned;
use tower::ServiceExt;

use self::account::Account;
use crate::cluster::routing::Routing;
use crate::error::invalid;
use crate::wire::e2b::{Addressee, ENVD_PORT, Failure, addressee};

type Result<T, E = Failure> = std::result::Result<T, E>;
type Adapter = State<Arc<E2b>>;

struct E2b {
    requests: Arc<Requests>,
    applier: Arc<Applier>,
    builder: Arc<Builder>,
    images: Arc<Catalog>,
    resources: Arc<Resources>,
    ingress: Arc<Ingress>,
    files: Arc<RunFiles>,
    file_store: Arc<FileStore>,
    identities: Arc<Identities>,
    settings: Arc<Settings>,
    routing: Option<Routing>,
    census: census::Census,
}

struct Handlers {
    e2b: Arc<E2b>,
    api: Router,
    /// Those that check a signature in place of an API key.
    uploads: Router,
    envd: Router,
    ports: Router,
}

fn api_routes() -> Router<Arc<E2b>> {
    Router::new()
        .route("/sandboxes", post(lifecycle::create).get(listing::list))
        .route("/v2/sandboxes", post(lifecycle::create).get(listing::list))
        .route("/sandboxes/{id}", get(listing::describe).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::delete))
        .merge(templates::routes())
}

/// Takes the requests in E2B's protocol away from `others`, whatever their path.
pub(super) fn in_front_of(others: Router, engine: &Engine, routing: Option<Routing>) -> Router {
    let e2b = Arc::new(E2b {
        requests: engine.requests.clone(),
        applier: engine.applier.clone(),
        builder: engine.builder.clone(),
        images: engine.images.clone(),
        resources: engine.resources.clone(),
        ingress: engine.ingress.clone(),
        files: engine.files.clone(),
        file_store: engine.file_store.clone(),
        identities: engine.identities.clone(),
        settings: engine.settings.clone(),
        routing,
        census: census::Census::default(),
    });
    let finish = |routes: Router<Arc<E2b>>| {
        routes.fallback(unsupported).method_not_allowed_fallback(unsupported).with_state(e2b.clone())
    };
    let (api, uploads, envd) = (finish(api_routes()), finish(templates::upload_routes()), finish(envd::routes()));
    let ports = Router::new().fallback(access::forward).with_state(e2b.clone());
    let handlers = Arc::new(Handlers { e2b, api, uploads, envd, ports });
    Router::new().fallback_service(others).layer(from_fn_with_state(handlers, intercept))
}

async fn intercept(State(handlers): State<Arc<Handlers>>, request: Request, next: Next) -> Response {
    let Some(addressee) = addressee(&request) else { return next.run(request).await };
    let Handlers { e2b, api, uploads, envd, ports } = &*handlers;
    // A request for one of the sandbox's own ports is passed on as it is.
    let request = match addressee {
        Addressee::Api | Addressee::Sandbox { port: ENVD_PORT, .. } => unread::drained_on_drop(request),
        _ => request,
    };
    let answering = async move {
        match addressee {
            Addressee::Api => answer_api(e2b, request, api).await,
            Addressee::Upload => Ok(answer_here(request, uploads).await),
            Addressee::Sandbox { id, port } => {
                let (name, request) = access::admit(e2b, id, port, request).await?;
                e2b.on_holder(Some(name), true, request, if port == ENVD_PORT { envd } else { ports }).await
            }
        }
    };
    answering.await.into_response()
}

async fn answer_here(request: Request, handlers: &Router) -> Response {
    let Ok(response) = handlers.clone().oneshot(request).await;
    response
}

/// A call that starts or changes a sandbox is answered where that sandbox is.
async fn answer_api(e2b: &E2b, request: Request, api: &Router) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let account = Account::of(&parts)?;
    let path = Vec::from_iter(parts.uri.path().split('/').filter(|part| !matches!(*part, "" | "v2")));
    let place = match (&parts.method, &path[..]) {
        (&Method::POST, ["sandboxes"]) => Some((Some(lifecycle::new_name(e2b, &account, &parts.headers).await?), true)),
        (&Method::POST, ["templates", _, "builds", _]) => Some((None, true)),
        (&Method::GET, ["sandboxes", _]) => None,
        (_, ["sandboxes", id, rest @ ..]) => {
            Some((Some(account.name(id)?), matches!(rest, ["connect" | "fork" | "metrics"])))
        }
        _ => None,
    };
    let request = Request::from_parts(parts, body);
    match place {
        Some((name, needs_worker)) => e2b.on_holder(name, needs_worker, request, api).await,
        None => Ok(answer_here(request, api).await),
    }
}

impl E2b {
    async fn on_holder(
        &self,
        name: Option<Name>,
        needs_worker: bool,
        request: Request,
        handlers: &Router,
    ) -> Result<Response> {
        match &self.routing {
            Some(routing) => Ok(routing.on_holder(name, needs_worker, request, handlers.clone()).await?),
            None => Ok(answer_here(request, handlers).await),
        }
    }
}

async fn unsupported(method: Method, uri: Uri) -> Failure {
    let why = format!("ax does not support {method} {}; its manual's page on E2B says what to use instead", uri.path());
    Failure { status: StatusCode::NOT_IMPLEMENTED, code: tonic::Code::Unimplemented, message: why }
}

/// Reads a request's JSON. No body counts as an empty object.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    Ok(serde_json::from_slice(body).map_err(|error| invalid(format!("ax cannot take this request: {error}")))?)
}

/// The keys of a request that no field has taken.
type OtherKeys = serde_json::Map<String, serde_json::Value>;

/// Refuses each of these keys that asks for something.
fn refuse(others: &OtherKeys) -> Result<()> {
    let is_empty = |value: &serde_json::Value| ["null", "[]", "{}"].contains(&value.to_string().as_str());
    let Some((key, _)) = others.iter().find(|(_, value)| !is_empty(value)) else { return Ok(()) };
    let way = match key.as_str() {
        "mcp" => "start the MCP server as a command",
        "iam" | "rules" => "a Gateway adds credentials to the requests of a Sandbox that ax's own SDK creates",
        "volumeMounts" => "start from a snapshot that has the files",
        "egressProxy" => "the server's own HTTPS_PROXY applies to all sandboxes",
        "dnsServers" => "egress.nameserver in ax.yaml applies to all sandboxes",
        "httpsPorts" => "serve plain HTTP inside the sandbox",
        "pausedRetentionSeconds" => "a paused sandbox stays until it is killed",
        _ => "leave it out",
    };
    Err(invalid(format!("ax does not support {key:?}; {way}")).into())
}
