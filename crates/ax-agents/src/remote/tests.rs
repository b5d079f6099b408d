use std::pin::Pin;

use ax_proto::executor::agent_service_server::{AgentService, AgentServiceServer};
use ax_proto::executor::harness_service_server::{HarnessService, HarnessServiceServer};
use ax_proto::executor::{
    AgentEnd, AgentOutputs, HarnessEnd, HarnessOutputs, HarnessResponse, HealthCheckRequest, HealthCheckResponse,
    harness_response,
};
use futures::channel::mpsc;
use futures::{FutureExt, Stream, StreamExt};
use prost::Message as _;
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Response, Status};

use super::*;

type Frames<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// A call as the server received it, and a channel for its replies.
struct Received<Start, Reply> {
    metadata: MetadataMap,
    frames: Vec<Start>,
    replies: mpsc::UnboundedSender<Result<Reply, Status>>,
}

impl<Start, Reply> Received<Start, Reply> {
    fn send(&self, reply: Reply) {
        self.replies.unbounded_send(Ok(reply)).unwrap();
    }
}

/// A gRPC server that hands each call to the test.
struct FakeAgent<Start, Reply>(mpsc::UnboundedSender<Received<Start, Reply>>);

impl<Start, Reply: Send + 'static> FakeAgent<Start, Reply> {
    async fn hand_over(&self, request: Request<Streaming<Start>>) -> Result<Response<Frames<Reply>>, Status> {
        let (metadata, _, stream) = request.into_parts();
        let frames = futures::TryStreamExt::try_collect(stream).await?;
        let (replies, stream) = mpsc::unbounded();
        self.0.unbounded_send(Received { metadata, frames, replies }).unwrap();
        Ok(Response::new(stream.boxed()))
    }
}

#[tonic::async_trait]
impl AgentService for FakeAgent<AgentMessage, AgentMessage> {
    type ConnectStream = Frames<AgentMessage>;

    async fn connect(&self, request: Request<Streaming<AgentMessage>>) -> tonic::Result<Response<Self::ConnectStream>> {
        self.hand_over(request).await
    }

    async fn health_check(&self, _: Request<HealthCheckRequest>) -> tonic::Result<Response<HealthCheckResponse>> {
        Err(Status::unimplemented("ax never asks"))
    }
}

#[tonic::async_trait]
impl HarnessService for FakeAgent<HarnessRequest, HarnessResponse> {
    type ConnectStream = Frames<HarnessResponse>;

    async fn connect(
        &self,
        request: Request<Streaming<HarnessRequest>>,
    ) -> tonic::Result<Response<Self::ConnectStream>> {
        self.hand_over(request).await
    }
}

async fn connect(call: Call) -> Result<Replies, Failure> {
    connect_over(call, None).await
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

async fn serve(routes: tonic::service::Routes) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(Server::builder().add_routes(routes).serve_with_incoming(TcpIncoming::from(listener)));
    address
}

async fn agent(receive_limit: usize) -> (String, mpsc::UnboundedReceiver<Received<AgentMessage, AgentMessage>>) {
    let (sender, calls) = mpsc::unbounded();
    let service = AgentServiceServer::new(FakeAgent(sender)).max_decoding_message_size(receive_limit);
    (serve(tonic::service::Routes::new(service)).await, calls)
}

async fn agent_call() -> (Replies, Received<AgentMessage, AgentMessage>) {
    let (address, mut calls) = agent(usize::MAX).await;
    (connect(call(&address, Protocol::Axp)).await.unwrap(), calls.next().await.unwrap())
}

async fn harness_call() -> (Replies, Received<HarnessRequest, HarnessResponse>) {
    let (sender, mut calls) = mpsc::unbounded();
    let address = serve(tonic::service::Routes::new(HarnessServiceServer::new(FakeAgent(sender)))).await;
    (connect(call(&address, Protocol::Harness)).await.unwrap(), calls.next().await.unwrap())
}

/// Starts a call to a server that sends `frames` on any path and leaves the stream open. This covers layouts that the
/// generated servers cannot send.
async fn raw_call(protocol: Protocol, frames: &[&[u8]]) -> Replies {
    let framed = |frame: &&[u8]| [&[0][..], &u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat();
    let body: Vec<u8> = frames.iter().flat_map(framed).collect();
    let router = axum::Router::new().fallback(|| async {
        let stream = futures::stream::iter([Ok::<_, Status>(body)]).chain(futures::stream::pending());
        ([("content-type", "application/grpc")], axum::body::Body::from_stream(stream))
    });
    connect(call(&serve(router.into()).await, protocol)).await.unwrap()
}

/// Encodes a length-delimited protobuf field.
fn field(number: u32, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &bytes.to_vec(), &mut encoded);
    encoded
}

fn call(address: &str, protocol: Protocol) -> Call {
    let (name, description) = Default::default();
    Call {
        agent: RemoteAgent {
            id: "echo".into(),
            name,
            description,
            address: address.into(),
            protocol,
            ..RemoteAgent::default()
        },
        conversation: "c".into(),
        exec_id: "e".into(),
        config: b"{}".into(),
        messages: said("hello"),
        metadata: vec![("ax-run", "r".into())],
    }
}

fn said(text: &str) -> Vec<Message> {
    vec![Message::text("user", text)]
}

fn wire(text: &str) -> Vec<executor::Message> {
    said(text).iter().map(Into::into).collect()
}

fn frame(kind: agent_message::Type) -> AgentMessage {
    AgentMessage { conversation_id: "c".into(), exec_id: "e".into(), r#type: Some(kind) }
}

fn outputs(messages: Vec<executor::Message>) -> AgentMessage {
    frame(agent_message::Type::Outputs(AgentOutputs { messages }))
}

fn harness_end(state: executor::State, error: Option<executor::Error>) -> HarnessResponse {
    let end = harness_response::Type::End(HarnessEnd { state: state.into(), error });
    HarnessResponse { conversation_id: "c".into(), r#type: Some(end) }
}

#[track_caller]
fn assert_failure<T: std::fmt::Debug>(result: Result<T, Failure>, code: Code, retryable: bool, text: &str) {
    let failure = result.unwrap_err();
    assert_eq!((failure.code, failure.retryable), (super::Code(code.into()), retryable), "{failure}");
    assert!(failure.message.starts_with("agent \"echo\" at 127.0.0.1:") && failure.message.contains(text), "{failure}");
}

#[tokio::test]
async fn an_agent_gets_one_start_and_its_batches_arrive_until_its_end() {
    let (mut replies, agent) = agent_call().await;
    let start = AgentStart { agent_id: "echo".into(), agent_config: b"{}".into(), messages: wire("hello") };
    assert_eq!(agent.frames, [frame(agent_message::Type::Start(start))]);
    assert_eq!(["execution-id", "ax-run"].map(|key| agent.metadata.get(key).unwrap()), ["e", "r"]);

    assert!(replies.next().now_or_never().is_none(), "a read that is given up loses nothing");
    for batch in [wire("one"), Vec::new(), wire("two")] {
        agent.send(outputs(batch));
    }
    agent.send(frame(agent_message::Type::End(AgentEnd {})));
    for expected in [Some(said("one")), Some(said("two")), None, None] {
        assert_eq!(replies.next().await, Ok(expected));
    }
}

#[tokio::test]
async fn an_agent_may_close_its_stream_without_an_end() {
    let (mut replies, agent) = agent_call().await;
    drop(agent);
    assert_eq!(replies.next().await, Ok(None));
}

#[tokio::test]
async fn the_renumbered_reply_layout_is_understood() {
    let ids = [field(1, b"c"), field(2, b"e")].concat();
    let batch = [ids.clone(), field(3, &AgentOutputs { messages: wire("one") }.encode_to_vec())].concat();
    let mut replies = raw_call(Protocol::Axp, &[&batch, &[ids, field(4, b"")].concat()]).await;
    assert_eq!(replies.next().await, Ok(Some(said("one"))));
    assert_eq!(replies.next().await, Ok(None));
}

#[tokio::test]
async fn a_protocol_violation_is_final() {
    let start = AgentStart { agent_id: "echo".into(), ..Default::default() };
    for (reply, text) in [
        (AgentMessage { exec_id: "other".into(), ..outputs(wire("x")) }, "exec_id \"other\""),
        (AgentMessage { conversation_id: String::new(), ..outputs(wire("x")) }, "conversation_id \"\""),
        (AgentMessage { r#type: None, ..outputs(Vec::new()) }, "either `outputs` or `end`"),
        (frame(agent_message::Type::Start(start)), "a `start` frame"),
        (outputs(vec![executor::Message::default()]), "no content"),
    ] {
        let (mut replies, agent) = agent_call().await;
        agent.send(reply);
        assert_failure(replies.next().await, Code::Internal, false, text);
        assert_failure(replies.next().await, Code::Internal, false, text);
    }
}

#[tokio::test]
async fn only_a_status_that_means_try_again_is_retryable() {
    for (code, text, retryable) in [
        (Code::Unavailable, "restarting", true),
        (Code::Aborted, "conflict", true),
        (Code::ResourceExhausted, "quota", true),
        (Code::ResourceExhausted, "Received message larger than max (5 vs. 4)", false),
        (Code::Internal, "bug", false),
        (Code::Unknown, "exception", false),
        (Code::Cancelled, "gave up", false),
    ] {
        let (mut replies, agent) = agent_call().await;
        agent.replies.unbounded_send(Err(Status::new(code, text))).unwrap();
        assert_failure(replies.next().await, code, retryable, text);
    }
}

#[tokio::test]
async fn an_agent_that_is_down_is_retryable() {
    // The socket is bound but does not listen, so connections are refused and nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let result = connect(call(&socket.local_addr().unwrap().to_string(), Protocol::Axp)).await;
    assert_failure(result, Code::Unavailable, true, "Connection refused");
}

#[tokio::test]
async fn a_connection_that_is_cut_midway_is_retryable() {
    let (address, mut calls) = agent(usize::MAX).await;
    let (listener, relay_address) = listen().await;
    let relay = tokio::spawn(async move {
        let (mut near, mut far) = (listener.accept().await?.0, TcpStream::connect(address).await?);
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    });
    let mut replies = connect(call(&relay_address, Protocol::Axp)).await.unwrap();
    let agent = calls.next().await.unwrap();
    agent.send(outputs(wire("one")));
    assert_eq!(replies.next().await, Ok(Some(said("one"))));
    relay.abort();
    assert_failure(replies.next().await, Code::Unavailable, true, "lost its connection");
}

#[tokio::test]
async fn a_stream_that_stops_without_a_status_is_retryable() {
    for body in [&b""[..], b"\0\0\0\0\x09half"] {
        let router =
            axum::Router::new().fallback(move || async move { ([("content-type", "application/grpc")], body) });
        let mut replies = connect(call(&serve(router.into()).await, Protocol::Axp)).await.unwrap();
        assert_failure(replies.next().await, Code::Unavailable, true, "stopped in mid-reply");
    }
}

#[tokio::test]
async fn dropping_the_replies_cancels_the_call() {
    let (replies, agent) = agent_call().await;
    assert!(!agent.replies.is_closed());
    drop(replies);
    let cancelled = async {
        while !agent.replies.is_closed() {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), cancelled).await.unwrap();
}

#[tokio::test]
async fn a_request_has_no_limit_but_the_agents_and_a_reply_has_16_mib() {
    let large = |address: &str| Call { messages: said(&"x".repeat(17 << 20)), ..call(address, Protocol::Axp) };
    let (address, mut calls) = agent(usize::MAX).await;
    let mut replies = connect(large(&address)).await.unwrap();
    let received = calls.next().await.unwrap();
    received.send(outputs(wire(&"x".repeat(15 << 20))));
    assert!(replies.next().await.is_ok_and(|batch| batch.is_some()));
    received.send(outputs(wire(&"x".repeat(16 << 20))));
    assert_failure(replies.next().await, Code::ResourceExhausted, false, "size limit");

    let (address, _calls) = agent(4 << 20).await;
    assert_failure(connect(large(&address)).await, Code::ResourceExhausted, false, "size limit");
}

#[tokio::test]
async fn the_wrong_protocol_is_pointed_out() {
    let (address, _calls) = agent(usize::MAX).await;
    let result = connect(call(&address, Protocol::Harness)).await;
    assert_failure(result, Code::Unimplemented, false, "check its address and protocol");
}

#[tokio::test]
async fn a_harness_gets_one_start_and_its_batches_arrive_until_its_end() {
    let (mut replies, harness) = harness_call().await;
    let start = harness_request::Type::Start(HarnessStart { harness_config: b"{}".into(), messages: wire("hello") });
    let expected = HarnessRequest { conversation_id: "c".into(), harness_id: "echo".into(), r#type: Some(start) };
    assert_eq!(harness.frames, [expected]);
    let batch = harness_response::Type::Outputs(HarnessOutputs { messages: wire("one") });
    harness.send(HarnessResponse { conversation_id: String::new(), r#type: Some(batch) });
    harness.send(harness_end(executor::State::Completed, None));
    assert_eq!(replies.next().await, Ok(Some(said("one"))));
    assert_eq!(replies.next().await, Ok(None));
}

#[tokio::test]
async fn a_harness_must_send_an_end() {
    let (mut replies, harness) = harness_call().await;
    drop(harness);
    assert_failure(replies.next().await, Code::Internal, false, "without an `end`");
}

#[tokio::test]
async fn a_harness_that_ends_in_failure_is_quoted_and_not_retried() {
    let (mut replies, harness) = harness_call().await;
    let error = executor::Error { code: Code::Unavailable.into(), description: "no \x1b[1mmodel".into() };
    harness.send(harness_end(executor::State::Failed, Some(error)));
    assert_failure(replies.next().await, Code::Unavailable, false, r#"failed: "no \u{1b}[1mmodel""#);

    // The second text is also a valid encoding of an unknown field.
    for text in ["out of quota", "hi"] {
        let end = field(3, &[b"\x08\x02".to_vec(), field(2, text.as_bytes())].concat());
        assert_failure(raw_call(Protocol::Harness, &[&end]).await.next().await, Code::Unknown, false, text);
    }
}
