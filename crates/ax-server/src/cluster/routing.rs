//! Takes a request to the server that holds its run, or else has a fitting server claim the run for as long as the
//! request lasts. Handlers therefore find their run at home.

use std::sync::Arc;
use std::time::Duration;

use ax_core::worker::Role;
use ax_proto::v1::MAX_FRAME_BYTES;
use ax_store::{Record, RunLocation};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode, Version};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use tokio::io::DuplexStream;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::targets::{self, Reader};
pub(crate) use super::targets::{Purpose, Target};
use super::{Cluster, Errand};
use crate::api::router;
use crate::error::{Error, Result};
use crate::requests;
use crate::run::Run;
use crate::server::Server;

/// The flag and the length in front of each gRPC message.
const PREFIX: usize = 5;
const MOST_HOPS: u8 = 4;
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));
const STATUS: &str = "grpc-status";

enum Site {
    /// With the run, if it has been claimed for the request.
    Here(Option<Arc<Run>>),
    There(DuplexStream),
}

/// Has `here` answer, or another server.
pub(crate) async fn answer<F: Future<Output = Result<Response>>>(
    server: &'static Server,
    target: Target,
    purpose: Purpose,
    request: Request,
    here: impl FnOnce(Request) -> F,
) -> Result<Response> {
    let Some(cluster) = server.peers() else { return here(request).await };
    let errand = Errand::of(request.extensions());
    match locate(server, cluster, &target, purpose, &errand).await? {
        Site::Here(run) => Ok(here(request).await?.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _held = &run;
                frame
            }))
        })),
        Site::There(stream) => {
            let (is_grpc, http2) = (crate::api::is_grpc(&request), request.version() == Version::HTTP_2);
            let response =
                ax_gateway::forward(request, stream, http2, ()).await.map_err(|_| broke_off())?.map(Body::new);
            Ok(if is_grpc { with_clear_end(response) } else { response })
        }
    }
}

fn broke_off() -> Error {
    Error::Unavailable("the server that held the run has gone; try again".into())
}

impl Cluster {
    /// By this time a holder that is dead now has lost its runs.
    pub(crate) fn patience(&self) -> Instant {
        Instant::now() + self.lease.length + Duration::from_secs(5)
    }
}

/// Waits out a holder that is dead, since its lease ends.
async fn locate(
    server: &'static Server,
    cluster: &Cluster,
    target: &Target,
    purpose: Purpose,
    errand: &Errand,
) -> Result<Site> {
    let (patience, mut pause) = (cluster.patience(), PAUSES.0);
    loop {
        let record = match target {
            Target::Named(name) => server.store.find(name).await?,
            Target::Id(run) => server.store.get(*run).await?,
            Target::New => None,
        };
        // A handler that starts nothing says itself that the run is missing.
        if record.is_none() && (matches!(purpose, Purpose::Look | Purpose::Control) || matches!(target, Target::Id(_)))
        {
            return Ok(Site::Here(None));
        }
        match try_to_locate(server, cluster, record, purpose, errand).await {
            Err(Error::Held(_) | Error::NotFound(_) | Error::Unavailable(_))
                if Instant::now() < patience && !server.stopping.is_cancelled() =>
            {
                sleep(pause).await;
            }
            found => return found,
        }
        pause = PAUSES.1.min(pause * 2);
    }
}

async fn try_to_locate(
    server: &'static Server,
    cluster: &Cluster,
    record: Option<Record>,
    purpose: Purpose,
    errand: &Errand,
) -> Result<Site> {
    let (me, run) = (cluster.database.id(), record.map(|record| requests::open(server, &record)));
    let place = match &run {
        Some(run) if run.is_claimed() => RunLocation::Held(me),
        Some(run) => cluster.database.locate(run.id).await?,
        None => RunLocation::Free(None),
    };
    let chosen = match (place, purpose) {
        (RunLocation::Held(holder), _) => holder,
        (RunLocation::Free(_), Purpose::Look | Purpose::Control) => me,
        (RunLocation::Free(_), _) if server.takes_runs() && (errand.hops > 0 || purpose == Purpose::Create) => me,
        (RunLocation::Free(prefers), _) => match cluster.choose(server, prefers) {
            Some(worker) => worker,
            None if purpose == Purpose::Presence => return Err(no_worker()),
            None => return Ok(Site::Here(None)),
        },
    };
    if chosen != me {
        if errand.hops >= MOST_HOPS {
            return Err(Error::Unavailable("the run keeps moving between servers; try again".into()));
        }
        return cluster.connect(chosen, errand).await.map(Site::There);
    }
    match (run, purpose) {
        (None, _) | (_, Purpose::Look) => Ok(Site::Here(None)),
        // It lets go of the run in a moment.
        (Some(_), Purpose::Work | Purpose::Presence) if server.is_api_only() => Err(no_worker()),
        (Some(run), _) if run.is_claimed() => Ok(Site::Here(Some(run))),
        (Some(run), _) => run.lock().await.map(|_| Site::Here(Some(run.clone()))),
    }
}

fn no_worker() -> Error {
    Error::Unavailable("this needs a worker, and none takes runs just now; see `ax get workers`".into())
}

/// Stands in front of the gRPC services.
pub(crate) async fn rpc(State(server): State<&'static Server>, request: Request, next: Next) -> Response {
    let (path, here) = (request.uri().path().to_owned(), async move |request| Ok(next.run(request).await));
    let refusal = |error: Error| Status::from(error).into_http();
    if path.starts_with(router::GUEST_SERVICES)
        && let Ok(task) = router::target(request.headers())
    {
        return answer(server, Target::Named(task), Purpose::Presence, request, here).await.unwrap_or_else(refusal);
    }
    let Some((purpose, read)) = targets::find(&path) else { return here(request).await.unwrap_or_else(refusal) };
    let answering = async move {
        match peek(request, read).await {
            Ok((request, Some(target))) => answer(server, target, purpose, request, here).await.unwrap_or_else(refusal),
            Ok((request, None)) => here(request).await.unwrap_or_else(refusal),
            Err(status) => status.into_http(),
        }
    };
    if targets::is_two_way(&path) { at_once(crate::auth::actor::inherit(answering)) } else { answering.await }
}

/// Reads the first message, and puts it back.
async fn peek(request: Request, read: Reader) -> Result<(Request, Option<Target>), Status> {
    let (parts, body) = request.into_parts();
    let (mut rest, mut head) = (body.into_data_stream(), BytesMut::new());
    let end = loop {
        if let Some([compressed, length @ ..]) = head.first_chunk::<PREFIX>() {
            let length = u32::from_be_bytes(*length) as usize;
            if *compressed != 0 || length > MAX_FRAME_BYTES {
                break None;
            } else if head.len() >= PREFIX + length {
                break Some(PREFIX + length);
            }
        }
        match rest.try_next().await.map_err(|error| Status::from_error(error.into()))? {
            Some(bytes) => head.extend_from_slice(&bytes),
            None => return Ok((Request::from_parts(parts, head.freeze().into()), None)),
        }
    };
    let head = head.freeze();
    let target = end.and_then(|end| read(head.slice(PREFIX..end)));
    Ok((Request::from_parts(parts, Body::from_stream(stream::iter([Ok(head)]).chain(rest))), target))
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

/// A client takes a broken stream, or word that the server is stopping, to be about the server that it talks to.
fn with_clear_end(mut response: Response) -> Response {
    let reword = |headers: &mut HeaderMap| {
        if Status::from_header_map(headers).is_some_and(|status| status.message() == Error::Stopping.to_string()) {
            let _ = Status::from(broke_off()).add_header(headers);
        }
    };
    if response.headers().contains_key(STATUS) {
        reword(response.headers_mut());
        return response;
    }
    response.map(|body| {
        let frames = BodyStream::new(body).map(move |frame| {
            let mut frame: Frame<Bytes> = frame.unwrap_or_else(|_| trailers(&broke_off().into()));
            frame.trailers_mut().into_iter().for_each(reword);
            Ok::<_, axum::Error>(frame)
        });
        Body::new(StreamBody::new(frames))
    })
}

/// For the port of a server that is only a worker. The agents that it calls record their steps there.
pub(crate) async fn only_probes(State(server): State<&'static Server>, request: Request, next: Next) -> Response {
    const WHY: &str = "this server is only a worker; talk to one whose role is api or both";
    let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz" | "/metrics" | "/ax.v1.Ax/Steps")
        || request.uri().path().starts_with("/grpc.health.v1.Health/");
    if server.card.role != Role::Worker || (is_probe && !request.headers().contains_key(router::TASK)) {
        next.run(request).await
    } else if crate::api::is_grpc(&request) {
        Status::failed_precondition(WHY).into_http()
    } else {
        (StatusCode::MISDIRECTED_REQUEST, WHY).into_response()
    }
}
