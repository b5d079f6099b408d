//! Turns a JSON request into a call of `ax.v1`, and its replies into lines of JSON: `{"result": …}` for each, and then
//! `{"end": true}` or `{"error": {"code", "message"}}`.

use std::convert::Infallible;
use std::error::Error;
use std::sync::LazyLock;

use ax_proto::v1::ax_client::AxClient;
use ax_proto::v1::sandboxes_client::SandboxesClient;
use ax_proto::v1::{Credentials, MAX_FRAME_BYTES};
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor};
use serde_json::{Value, json};
use tonic::Status;
use tonic::client::GrpcService;
use tonic::codegen::StdError;

use crate::trajectory;

static METHODS: LazyLock<Vec<MethodDescriptor>> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(ax_proto::DESCRIPTORS).expect("the build wrote these descriptors");
    let services = Vec::from_iter(pool.services().filter(|service| service.package_name() == "ax.v1"));
    services.iter().flat_map(|service| service.methods()).collect()
});

/// Connects the pages to a server, on behalf of whoever sent a request.
pub trait Backend: Clone + Send + Sync + 'static {
    type Body: HttpBody<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static;
    type Service: GrpcService<tonic::body::Body, ResponseBody = Self::Body, Future: Send> + Send + 'static;

    /// Returns a connection for this request's caller, and the model keys to send with its calls.
    fn connect(
        &self,
        request: &Parts,
    ) -> impl Future<Output = Result<(Self::Service, Option<Credentials>), Status>> + Send;
}

type Replies = BoxStream<'static, Result<Value, Status>>;

pub(crate) async fn call<B: Backend>(
    State(backend): State<B>,
    Path(method): Path<String>,
    request: Parts,
    body: Bytes,
) -> Response {
    let replies = dispatch(&backend, &method, &request, &body).await;
    let replies = replies.unwrap_or_else(|status| stream::iter([Err(status)]).boxed());
    let lines = stream::unfold(Some(replies), async |replies| {
        let mut replies = replies?;
        Some(match replies.next().await {
            Some(Ok(result)) => (json!({"result": result}), Some(replies)),
            Some(Err(status)) => (json!({"error": failure(&status)}), None),
            None => (json!({"end": true}), None),
        })
    });
    let chunks =
        lines.map(|line| format!("{line}\n")).ready_chunks(64).map(|lines| Ok::<_, Infallible>(lines.concat()));
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(chunks)).into_response()
}

pub(crate) fn failure(status: &Status) -> Value {
    // A status with a source comes from a broken connection and not from the server, whatever its code is.
    match status.source() {
        Some(_) => json!({"code": "Unavailable", "message": "the connection to the server was lost"}),
        None => json!({"code": format!("{:?}", status.code()), "message": status.message()}),
    }
}

async fn dispatch<B: Backend>(backend: &B, name: &str, request: &Parts, body: &[u8]) -> Result<Replies, Status> {
    // This stops cross-site requests: no form can send this type, and another site's script needs a CORS permission
    // that is never given.
    if request.headers.get(CONTENT_TYPE).is_none_or(|kind| kind != "application/json") {
        return Err(Status::invalid_argument("the request's Content-Type must be application/json"));
    }
    let (service, credentials) = backend.connect(request).await?;
    let unknown = || Status::unimplemented(format!("the pages cannot call {name:?}; use gRPC"));
    // This is no RPC, but what a client makes of one.
    let rpc = if name == "Trajectory" { "Follow" } else { name };
    let method = METHODS.iter().find(|method| method.name() == rpc).ok_or_else(unknown)?;
    let message = DynamicMessage::deserialize(method.input(), &mut serde_json::Deserializer::from_slice(body))
        .map_err(|error| Status::invalid_argument(format!("the request is not valid: {error}")))?;
    let output = method.output();

    macro_rules! send {
        ($call:ident $(with $keyed:ident)?) => { send!(AxClient, $call $(with $keyed)?) };
        ($client:ident, $call:ident $(with $keyed:ident)?) => {{
            let request = message.transcode_to().map_err(|error| Status::invalid_argument(error.to_string()))?;
            $(let request = ax_proto::v1::$keyed { credentials, ..request };)?
            let mut client = $client::new(service).max_decoding_message_size(MAX_FRAME_BYTES);
            client.$call(tonic::Request::new(request)).await?.into_inner()
        }};
    }
    Ok(match name {
        "Hello" => one(&output, &send!(hello)),
        "Overview" => one(&output, &send!(overview)),
        "Forks" => one(&output, &send!(forks)),
        "Get" => one(&output, &send!(get)),
        "Follow" => many(output, send!(follow)),
        "SearchOutput" => many(output, send!(search_output)),
        "ReadFiles" => many(output, send!(read_files)),
        "Diff" => many(output, send!(diff)),
        "Cancel" => one(&output, &send!(cancel)),
        "Suspend" => one(&output, &send!(suspend)),
        "Resume" => one(&output, &send!(resume with ResumeRequest)),
        "Decide" => one(&output, &send!(decide with DecideRequest)),
        "StartTurn" => one(&output, &send!(start_turn with StartTurnRequest)),
        "Fork" => one(&output, &send!(fork with ForkRequest)),
        "Results" => many(output, send!(results)),
        "Trajectory" => stream::iter([trajectory::read(send!(follow)).await]).boxed(),
        "Rewind" => one(&output, &send!(SandboxesClient, rewind)),
        _ => return Err(unknown()),
    })
}

fn one(kind: &MessageDescriptor, reply: &impl prost::Message) -> Replies {
    stream::iter([to_json(kind, reply)]).boxed()
}

fn many<T: prost::Message + 'static>(kind: MessageDescriptor, replies: tonic::Streaming<T>) -> Replies {
    replies.and_then(move |reply| std::future::ready(to_json(&kind, &reply))).boxed()
}

fn to_json(kind: &MessageDescriptor, reply: &impl prost::Message) -> Result<Value, Status> {
    let mut message = DynamicMessage::new(kind.clone());
    message.transcode_from(reply).map_err(|error| Status::internal(error.to_string()))?;
    let options = prost_reflect::SerializeOptions::new().stringify_64_bit_integers(false);
    message
        .serialize_with_options(serde_json::value::Serializer, &options)
        .map_err(|error| Status::internal(error.to_string()))
}
