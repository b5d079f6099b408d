//! Everything that is served, on the socket and on the port alike.

pub(crate) mod children;
mod executor;
pub(crate) mod guest;
pub(crate) mod identity;
mod orchestrator;
mod pages;
mod query;
pub(crate) mod router;
pub(crate) mod strict;
mod v1;

use ax_proto::executor::controller_service_server::ControllerServiceServer;
use ax_proto::executor::conversation_service_server::ConversationServiceServer;
use ax_proto::executor::execution_service_server::ExecutionServiceServer;
use ax_proto::v1::MAX_FRAME_BYTES;
use ax_proto::v1::ax_server::AxServer;
use axum::extract::Request;
use axum::http::{StatusCode, Version};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::{broadcast, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use crate::error::{Error, Result};
use crate::metadata::Inside;
use crate::server::Server;

/// What reflection lists and health reports on. The other services in the protos are ones that ax calls.
const SERVICES: [&str; 5] =
    ["ax.v1.Ax", "ax.v1alpha1.AX", "ax.ControllerService", "ax.ExecutionService", "ax.ConversationService"];

type Answer<T> = Result<tonic::Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) fn router(server: &'static Server) -> anyhow::Result<axum::Router> {
    Ok(crate::auth::guarded(unguarded(server)?, server))
}

/// Also for what another server of the cluster has let in, and passes on.
pub(crate) fn unguarded(server: &'static Server) -> anyhow::Result<axum::Router> {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(ax_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        SERVICES
            .into_iter()
            .chain(["grpc.health.v1.Health"])
            .fold(builder, |builder, name| builder.with_service_name(name))
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |status| {
        for name in SERVICES.into_iter().chain(["", "AX"]) {
            reporter.set_service_status(name, status).await;
        }
    };
    futures::executor::block_on(tokio::task::unconstrained(report(ServingStatus::Serving)));
    tokio::spawn(async move {
        server.draining.cancelled().await;
        report(ServingStatus::NotServing).await;
    });

    let executor = executor::Executor(server);
    let grpc = Routes::new(AxServer::new(v1::Api(server)).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ControllerServiceServer::new(executor).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ExecutionServiceServer::new(executor).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ConversationServiceServer::new(executor))
        .add_service(ax_proto::orchestrator::ax_server::AxServer::new(orchestrator::Orchestrator(server)))
        .add_service(health)
        .add_service(guest::Guests::Outside(server).processes())
        .add_service(guest::Guests::Outside(server).files())
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let mut grpc = grpc.into_axum_router().layer(from_fn(strict::refuse_unknown_fields));
    if server.peers().is_some() {
        grpc = grpc.layer(from_fn_with_state(server, crate::cluster::routing::rpc));
    }
    let own = grpc
        .layer(from_fn_with_state(server, identity::refuse_runs))
        .layer(from_fn(only_grpc))
        .merge(identity::published(server))
        .merge(children::routes().route_layer(from_fn_with_state(server, identity::admit_runs)))
        .route("/healthz", get(async || "ok\n"));
    let own = pages::add_to(own, server);
    Ok(own.layer(from_fn_with_state(server, router::intercept)))
}

/// An agent that runs as a Task records its steps through its metadata endpoint, with the token of its call.
pub(crate) async fn steps_from_inside(Inside(run): Inside, request: Request) -> impl IntoResponse {
    let service = AxServer::new(v1::Api(run.server)).max_decoding_message_size(MAX_FRAME_BYTES);
    tower::ServiceExt::oneshot(service, request).await
}

pub(crate) fn is_grpc(request: &Request) -> bool {
    let kind = request.headers().get("content-type").map_or(&[][..], |kind| kind.as_bytes());
    request.version() == Version::HTTP_2
        && kind.starts_with(b"application/grpc")
        && !kind.starts_with(b"application/grpc-web")
}

/// A web page can make a browser post to a loopback port, but not over plain HTTP/2.
async fn only_grpc(request: Request, next: Next) -> Response {
    if is_grpc(&request) { next.run(request).await } else { StatusCode::NOT_FOUND.into_response() }
}

/// The sending end of a streamed answer. Replies are boxed, since even an idle channel has room for 32 of its items.
struct Outbox<T>(mpsc::Sender<Box<Result<T, Status>>>);

impl<T> Outbox<T> {
    async fn send(&self, reply: T) -> Result<()> {
        self.0.send(Box::new(Ok(reply))).await.map_err(|_| Error::Aborted("the client went away".into()))
    }

    /// For a thread that may block.
    fn send_blocking(&self, reply: T) -> std::io::Result<()> {
        self.0.blocking_send(Box::new(Ok(reply))).map_err(|_| std::io::Error::other("the client went away"))
    }
}

/// Answers with what `produce` sends, and then with its error if it has one. It is dropped if the client goes away.
fn stream<T, E, F>(produce: impl FnOnce(Outbox<T>) -> F) -> Answer<Replies<T>>
where
    T: Send + 'static,
    E: Into<Status> + Send,
    F: Future<Output = Result<(), E>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(4);
    // Unboxed, the task would have room for it twice.
    let producing = Box::pin(crate::auth::actor::inherit(produce(Outbox(sender.clone()))));
    tokio::spawn(async move {
        let result = tokio::select! {
            result = producing => result,
            () = sender.closed() => return,
        };
        if let Err(error) = result {
            let _ = sender.send(Box::new(Err(error.into()))).await;
        }
    });
    Ok(tonic::Response::new(ReceiverStream::new(receiver).map(|reply| *reply).boxed()))
}

/// The next change for a watch.
async fn next_change<T: Clone>(server: &Server, changes: &mut broadcast::Receiver<T>) -> Result<T> {
    tokio::select! {
        biased;
        change = changes.recv() => change.map_err(|_| Error::Aborted("the watch fell behind; start it again".into())),
        () = server.stopping.cancelled() => Err(Error::Stopping),
    }
}

fn reply<T>(message: T) -> Answer<T> {
    Ok(tonic::Response::new(message))
}
