//! Everything that is served: on the socket, on the port, and inside sandboxes.

mod children;
mod e2b;
mod executor;
mod guest;
mod identity;
mod inside;
mod metadata;
mod orchestrator;
mod pages;
mod probes;
mod query;
mod router;
mod strict;
mod v1;

use std::sync::Arc;

use ax_engine::Engine;
use ax_engine::caller::Caller;
use ax_engine::node::Node;
use ax_proto::executor::controller_service_server::ControllerServiceServer;
use ax_proto::executor::conversation_service_server::ConversationServiceServer;
use ax_proto::executor::execution_service_server::ExecutionServiceServer;
use ax_proto::v1::MAX_FRAME_BYTES;
use ax_proto::v1::ax_server::AxServer;
use ax_proto::v1::builds_server::BuildsServer;
use ax_proto::v1::sandboxes_server::SandboxesServer;
use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};

pub(crate) use self::metadata::answer_sandboxes;
use crate::auth::Guard;
use crate::cluster::routing::Routing;
use crate::wire;

/// What reflection lists and health reports on. The other services in the protos are ones that ax calls.
const SERVICES: [&str; 7] = [
    "ax.v1.Ax",
    "ax.v1.Builds",
    "ax.v1.Sandboxes",
    "ax.v1alpha1.AX",
    "ax.ControllerService",
    "ax.ExecutionService",
    "ax.ConversationService",
];

pub(crate) struct Routers {
    /// Serves clients that the guard has admitted, and requests that other servers forward.
    pub(crate) clients: Router,
    /// Serves the metadata endpoints of sandboxes.
    pub(crate) sandboxes: Router,
}

/// Hands each group of handlers the parts of the engine that it uses. `routing` is set where there can be other servers.
pub(crate) async fn routers(engine: &Engine, guard: &Guard, routing: Option<Routing>) -> anyhow::Result<Routers> {
    let Engine { runs, requests, identities, ingress, .. } = engine;
    let own = v1::Service::new(engine, routing.as_ref().map(|routing| routing.cluster.clone()));
    let own = AxServer::new(own).max_decoding_message_size(MAX_FRAME_BYTES);
    let (files, file_store) = (engine.files.clone(), engine.file_store.clone());
    let sandboxes = v1::SandboxesApi { requests: requests.clone(), ingress: ingress.clone(), files, file_store };
    let builds = v1::BuildsApi { builder: engine.builder.clone(), images: engine.images.clone() };
    let executor = executor::Executor { requests: requests.clone() };
    let (applier, resources) = (engine.applier.clone(), engine.resources.clone());
    let orchestrator = orchestrator::Orchestrator { requests: requests.clone(), applier, resources };
    let guests = guest::Guests::Outside(requests.clone());
    let children = children::routes(engine.children.clone(), engine.files.clone(), engine.file_store.clone());
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(ax_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        SERVICES
            .into_iter()
            .chain(["grpc.health.v1.Health"])
            .fold(builder, |builder, name| builder.with_service_name(name))
    };
    let grpc = Routes::new(own.clone())
        .add_service(SandboxesServer::new(sandboxes).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(BuildsServer::new(builds).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ControllerServiceServer::new(executor.clone()).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ExecutionServiceServer::new(executor.clone()).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ConversationServiceServer::new(executor))
        .add_service(ax_proto::orchestrator::ax_server::AxServer::new(orchestrator))
        .add_service(health(runs.node.clone()).await)
        .add_service(guests.processes())
        .add_service(guests.files())
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .into_axum_router()
        .layer(from_fn(strict::refuse_unknown_fields))
        .layer(from_fn_with_state(identities.clone(), identity::refuse_runs))
        .layer(from_fn(only_grpc));
    let routed = |handlers| routing.iter().fold(handlers, |handlers, routing| routing.in_front_of(handlers));
    let hosts = if engine.settings.config().auth.is_some() { ax_web::Hosts::Any } else { ax_web::Hosts::Unforgeable };
    let clients = pages::routes(guard.protect(routed(grpc.clone())), hosts)
        .merge(grpc)
        .merge(identity::published(identities.clone()))
        .merge(
            children.clone().route_layer(from_fn_with_state((identities.clone(), runs.clone()), identity::admit_runs)),
        )
        .merge(probes::routes(runs.clone(), hosts))
        .route("/healthz", get(async || "ok\n"))
        .layer(from_fn_with_state((runs.clone(), ingress.clone()), router::intercept));
    // An agent that runs as a Task records its steps through its metadata endpoint, with the token of its call.
    let sandboxes = children.merge(identity::routes(identities.clone())).route_service("/ax.v1.Ax/Steps", own);
    let clients = e2b::in_front_of(routed(clients), engine, routing.clone());
    Ok(Routers { clients, sandboxes: metadata::routes(sandboxes) })
}

async fn health(node: Arc<Node>) -> HealthServer<impl Health> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |status| {
        for name in SERVICES.into_iter().chain(["", "AX"]) {
            reporter.set_service_status(name, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    tokio::spawn(async move {
        node.draining.cancelled().await;
        report(ServingStatus::NotServing).await;
    });
    health
}

/// Refuses all but gRPC. A web page can make a browser post to a loopback port, but not over plain HTTP/2.
async fn only_grpc(request: Request, next: Next) -> Response {
    if wire::is_grpc(&request) { next.run(request).await } else { StatusCode::NOT_FOUND.into_response() }
}

fn split<T>(request: tonic::Request<T>) -> (Caller, T) {
    (wire::caller(request.extensions()), request.into_inner())
}
