//! Forwards a request to the server that holds its run, or has a suitable server claim the run for the length of the
//! request. Handlers can therefore assume that their run is local.

use std::sync::Arc;
use std::time::Duration;

use ax_core::resource::Name;
use ax_store::{Record, RunLocation};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode, Version};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use tokio::io::DuplexStream;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tower::ServiceExt;

use super::targets::{self, Purpose, Target};
use super::{Cluster, ForwardedCaller};
use crate::auth;
use crate::error::ApiError;
use crate::wire::{self, TASK_HEADER};
use ax_engine::actor;
use ax_engine::error::{Error, Result};
use ax_engine::identity::Identities;
use ax_engine::run::{Run, Runs};

const MOST_HOPS: u8 = 4;
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));
const STATUS: &str = "grpc-status";

enum Site {
    /// This server answers. The run is set if it was claimed for the request.
    Here(Option<Arc<Run>>),
    There(DuplexStream),
}

#[derive(Clone)]
pub(crate) struct Routing {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) runs: Arc<Runs>,
    pub(crate) identities: Arc<Identities>,
}

impl Routing {
    pub(crate) fn in_front_of(&self, handlers: Router) -> Router {
        handlers.layer(from_fn_with_state(self.clone(), route))
    }

    /// Has `handlers` answer on the server that holds the run, or that would create it if it has no `name` yet.
    pub(crate) async fn on_holder(
        &self,
        name: Option<Name>,
        needs_worker: bool,
        request: Request,
        handlers: Router,
    ) -> Result<Response> {
        let purpose = if needs_worker { Purpose::Live } else { Purpose::Control };
        let (target, caller) = (name.map_or(Target::New, Target::Named), ForwardedCaller::of(request.extensions()));
        let (http2, site) = (request.version() == Version::HTTP_2, self.locate(&target, purpose, &caller).await?);
        match site {
            Site::Here(run) => {
                let Ok(response) = handlers.oneshot(request).await;
                Ok(ax_gateway::with_guard(response, run).map(Body::new))
            }
            Site::There(stream) => match ax_gateway::forward(unabridged(request), stream, http2, ()).await {
                Ok(response) => Ok(response.map(Body::new)),
                Err(_) => Err(broke_off()),
            },
        }
    }

    /// Answers the request through `next`, or forwards it to another server.
    async fn answer(&self, target: Target, purpose: Purpose, request: Request, next: Next) -> Response {
        let (is_grpc, http2) = (wire::is_grpc(&request), request.version() == Version::HTTP_2);
        let answered = match self.locate(&target, purpose, &ForwardedCaller::of(request.extensions())).await {
            Ok(Site::Here(run)) => Ok(ax_gateway::with_guard(next.run(request).await, run).map(Body::new)),
            Ok(Site::There(stream)) => match ax_gateway::forward(unabridged(request), stream, http2, ()).await {
                Ok(response) if is_grpc => Ok(with_clear_end(response.map(Body::new))),
                Ok(response) => Ok(response.map(Body::new)),
                Err(_) => Err(broke_off()),
            },
            Err(error) => Err(error),
        };
        answered.unwrap_or_else(|error| ApiError::from(error).respond(is_grpc))
    }
}

/// A request that names no run, or names it wrongly, goes to this server's handler.
async fn route(State(routing): State<Routing>, request: Request, next: Next) -> Response {
    if let Ok(task) = wire::named_task(request.headers()) {
        return routing.answer(Target::Named(task), Purpose::Live, request, next).await;
    } else if let Ok(Some(claims)) = auth::run_token(&routing.identities, request.headers()).await {
        return routing.answer(Target::Id(claims.subject.uid), Purpose::Read, request, next).await;
    }
    let rpc = targets::find(request.uri().path()).filter(|_| wire::is_grpc(&request));
    let Some((purpose, read)) = rpc else { return next.run(request).await };
    let is_two_way = targets::is_two_way(request.uri().path());
    let answering = async move {
        let (parts, body) = request.into_parts();
        let (purpose, target, request) = match wire::first_message(body, |_| Ok(())).await {
            Ok((message, body)) => {
                let purpose =
                    if targets::saves_memory(parts.uri.path(), message.as_ref()) { Purpose::Live } else { purpose };
                (purpose, message.and_then(read), Request::from_parts(parts, body))
            }
            Err(status) => return status.into_http(),
        };
        match target {
            Some(target) => routing.answer(target, purpose, request, next).await,
            None => next.run(request).await,
        }
    };
    if is_two_way { at_once(actor::inherit(answering)) } else { answering.await }
}

/// Forwarding drops the headers that `Connection` lists. The next server trusts this one's decision to admit the request,
/// so it must see every header that the decision rested on.
fn unabridged(mut request: Request) -> Request {
    request.headers_mut().remove(CONNECTION);
    request
}

fn broke_off() -> Error {
    Error::Unavailable("the server that held the run has gone; try again".into())
}

impl Routing {
    /// If the holder is dead, this waits until its lease has ended.
    async fn locate(&self, target: &Target, purpose: Purpose, caller: &ForwardedCaller) -> Result<Site> {
        let (patience, mut pause) = (self.cluster.patience(), PAUSES.0);
        loop {
            let record = match target {
                Target::Named(name) => self.runs.store.find(name).await?,
                Target::Id(run) => self.runs.store.get(*run).await?,
                Target::Forked(name) => match self.runs.store.find(name).await? {
                    Some(source) => ax_engine::budget::fork_lender(&self.runs, &source).await?.or(Some(source)),
                    None => None,
                },
                Target::New => None,
            };
            // A handler that creates no run reports a missing run itself.
            if record.is_none()
                && (matches!(purpose, Purpose::Read | Purpose::Control) || matches!(target, Target::Id(_)))
            {
                return Ok(Site::Here(None));
            }
            match self.try_to_locate(record, purpose, caller).await {
                Err(Error::Held(_) | Error::Deleted(_) | Error::Unavailable(_))
                    if Instant::now() < patience && !self.runs.node.stopping.is_cancelled() =>
                {
                    sleep(pause).await;
                }
                found => return found,
            }
            pause = PAUSES.1.min(pause * 2);
        }
    }

    async fn try_to_locate(&self, record: Option<Record>, purpose: Purpose, caller: &ForwardedCaller) -> Result<Site> {
        let (cluster, node) = (&self.cluster, &self.runs.node);
        let (me, run) = (cluster.database.id(), record.map(|record| self.runs.open(&record)));
        let place = match &run {
            Some(run) if run.is_claimed() => RunLocation::Held(me),
            Some(run) => cluster.database.locate(run.id).await?,
            None => RunLocation::Free(None),
        };
        let chosen = match (place, purpose) {
            (RunLocation::Held(holder), _) => holder,
            (RunLocation::Free(_), Purpose::Read | Purpose::Control) => me,
            (RunLocation::Free(_), _) if node.takes_runs() && (caller.hops > 0 || purpose == Purpose::Create) => me,
            (RunLocation::Free(prefers), _) => match cluster.choose_worker(prefers) {
                Some(worker) => worker,
                None if purpose == Purpose::Live => return Err(no_worker()),
                None => return Ok(Site::Here(None)),
            },
        };
        if chosen != me {
            if caller.hops >= MOST_HOPS {
                return Err(Error::Unavailable("the run keeps moving between servers; try again".into()));
            }
            return cluster.connect(chosen, caller).await.map(Site::There);
        }
        match (run, purpose) {
            (None, _) | (_, Purpose::Read) => Ok(Site::Here(None)),
            // An API-only server holds the run for the moment, and will soon release it.
            (Some(_), Purpose::Work | Purpose::Live) if node.is_api_only() => Err(no_worker()),
            (Some(run), _) if run.is_claimed() => Ok(Site::Here(Some(run))),
            (Some(run), _) => run.lock().await.map(|_| Site::Here(Some(run.clone()))),
        }
    }
}

fn no_worker() -> Error {
    Error::Unavailable("this needs a worker, and none takes runs just now; see `ax get workers`".into())
}

/// Begins the response before `answering` has one.
fn at_once(answering: impl Future<Output = Response> + Send + 'static) -> Response {
    let frames = stream::once(answering).flat_map(|response| match Status::from_header_map(response.headers()) {
        Some(status) => stream::iter([Ok(trailers(&Status::new(status.code(), status.message())))]).right_stream(),
        None => BodyStream::new(response.into_body()).left_stream(),
    });
    ([(CONTENT_TYPE, "application/grpc")], Body::new(StreamBody::new(frames))).into_response()
}

fn trailers(status: &Status) -> Frame<Bytes> {
    let mut headers = HeaderMap::new();
    // A message is percent-encoded, so it always fits a header.
    let _ = status.add_header(&mut headers);
    Frame::trailers(headers)
}

/// Rewrites a broken stream or a "server is stopping" status from another server. The client would otherwise take it to
/// be about the server that it is connected to.
fn with_clear_end(mut response: Response) -> Response {
    let reword = |headers: &mut HeaderMap| {
        if Status::from_header_map(headers).is_some_and(|status| status.message() == Error::Stopping.to_string()) {
            let _ = Status::from(ApiError::from(broke_off())).add_header(headers);
        }
    };
    if response.headers().contains_key(STATUS) {
        reword(response.headers_mut());
        return response;
    }
    response.map(|body| {
        let frames = BodyStream::new(body).map(move |frame| {
            let mut frame: Frame<Bytes> = frame.unwrap_or_else(|_| trailers(&ApiError::from(broke_off()).into()));
            frame.trailers_mut().into_iter().for_each(reword);
            Ok::<_, axum::Error>(frame)
        });
        Body::new(StreamBody::new(frames))
    })
}

/// Restricts the port of a worker-only server to probes, and to the Steps RPC for the agents that it calls.
pub(crate) async fn only_probes(request: Request, next: Next) -> Response {
    const WHY: &str = "this server is only a worker; talk to one whose role is api or both";
    let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz" | "/metrics" | "/ax.v1.Ax/Steps")
        || request.uri().path().starts_with("/grpc.health.v1.Health/");
    if is_probe && !request.headers().contains_key(TASK_HEADER) && wire::e2b::addressee(&request).is_none() {
        next.run(request).await
    } else if wire::is_grpc(&request) {
        Status::failed_precondition(WHY).into_http()
    } else {
        (StatusCode::MISDIRECTED_REQUEST, WHY).into_response()
    }
}
