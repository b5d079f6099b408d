//! One call of an agent in another process, over `AgentService` or `HarnessService`. Retrying is up to the caller.

mod failure;
mod frames;
#[cfg(test)]
mod tests;
mod tls;

use std::time::Duration;

use ax_config::{Protocol, RemoteAgent};
use ax_core::message::{MAX_MESSAGE_BYTES, Message};
use ax_proto::executor::{
    self, AgentMessage, AgentStart, HarnessRequest, HarnessStart, agent_message, harness_request,
};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::http::{self, uri::PathAndQuery};
use tonic::metadata::{MetadataKey, MetadataMap};
use tonic::transport::{Channel, Endpoint};
use tonic::{Extensions, Request, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::ServiceExt;
use tower::util::BoxService;

pub use failure::{Code, Failure};
use frames::{AgentReply, Frame, HarnessReply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This is TCP's keepalive and not HTTP/2's, because gRPC servers by default hang up on a client that pings often.
const KEEPALIVE: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;

#[derive(Debug, Clone)]
pub struct Call {
    pub agent: RemoteAgent,
    pub conversation: String,
    pub exec_id: String,
    pub config: Vec<u8>,
    pub messages: Vec<Message>,
    /// gRPC metadata to send beside `execution-id`.
    pub metadata: Vec<(&'static str, String)>,
}

/// The stream of an agent's replies during a call. Dropping it cancels the call.
#[derive(Debug)]
pub struct Replies {
    agent: RemoteAgent,
    conversation: String,
    exec_id: String,
    state: State,
}

#[derive(Debug)]
enum State {
    Agent { stream: Streaming<AgentReply>, renumbered: bool },
    Harness(Streaming<HarnessReply>),
    Over(Result<(), Failure>),
}

/// Starts a call, over `stream` if one is given and otherwise to the agent's address. Many servers send their headers
/// with their first reply, so this can take as long as that reply does.
pub async fn connect_over(call: Call, stream: Option<TcpStream>) -> Result<Replies, Failure> {
    match open(&call, stream).await {
        Ok(state) => Ok(Replies { agent: call.agent, conversation: call.conversation, exec_id: call.exec_id, state }),
        Err(failure) => Err(failure.of(&call.agent)),
    }
}

impl Replies {
    /// Returns the next batch of messages, which is never empty, or `None` once the agent has finished. This is
    /// cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Vec<Message>>, Failure> {
        loop {
            let frame = match &mut self.state {
                State::Over(outcome) => return outcome.clone().map(|()| None),
                State::Agent { stream, renumbered } => match stream.message().await {
                    Ok(Some(reply)) => reply.read(&self.conversation, &self.exec_id, renumbered),
                    Ok(None) => Ok(Frame::End),
                    Err(status) => Err(Failure::from_status(status)),
                },
                State::Harness(stream) => match stream.message().await {
                    Ok(Some(reply)) => reply.read(&self.conversation),
                    Ok(None) => Err(Failure::violation("it closed the stream without an `end` frame")),
                    Err(status) => Err(Failure::from_status(status)),
                },
            };
            match frame {
                Ok(Frame::Outputs(messages)) if messages.is_empty() => {}
                Ok(Frame::Outputs(messages)) => return Ok(Some(messages)),
                Ok(Frame::End) => self.state = State::Over(Ok(())),
                Err(failure) => self.state = State::Over(Err(failure.of(&self.agent))),
            }
        }
    }
}

async fn open(call: &Call, stream: Option<TcpStream>) -> Result<State, Failure> {
    let metadata = metadata(call)?;
    let channel = match stream {
        Some(stream) => boxed(over(stream).await?),
        None if call.agent.address.starts_with("https://") => tls::connection(&call.agent.address)?,
        None => boxed(dial(&call.agent.address).await?),
    };
    let (conversation_id, id, config) = (call.conversation.clone(), call.agent.id.clone(), call.config.clone());
    let messages = call.messages.iter().map(executor::Message::from).collect();
    Ok(match call.agent.protocol {
        Protocol::Axp => {
            let start = agent_message::Type::Start(AgentStart { agent_id: id, agent_config: config, messages });
            let frame = AgentMessage { conversation_id, exec_id: call.exec_id.clone(), r#type: Some(start) };
            State::Agent {
                stream: send(channel, "/ax.AgentService/Connect", metadata, frame).await?,
                renumbered: false,
            }
        }
        Protocol::A2a => return Err(Failure::fatal(Code::INVALID_ARGUMENT, "is not served over gRPC")),
        Protocol::Harness => {
            let start = harness_request::Type::Start(HarnessStart { harness_config: config, messages });
            let frame = HarnessRequest { conversation_id, harness_id: id, r#type: Some(start) };
            State::Harness(send(channel, "/ax.HarnessService/Connect", metadata, frame).await?)
        }
    })
}

fn metadata(call: &Call) -> Result<MetadataMap, Failure> {
    let mut map = MetadataMap::new();
    let extra = call.metadata.iter().map(|(key, value)| (*key, value));
    for (key, value) in [("execution-id", &call.exec_id)].into_iter().chain(extra) {
        let (Ok(name), Ok(value)) = (MetadataKey::from_bytes(key.as_bytes()), value.parse()) else {
            let cause = format!("was not called: the metadata {key:?} is not printable ASCII");
            return Err(Failure::fatal(Code::INVALID_ARGUMENT, cause));
        };
        map.append(name, value);
    }
    Ok(map)
}

/// A connection to an agent, with or without TLS.
type Connection = BoxService<http::Request<Body>, http::Response<Body>, Status>;

fn boxed(channel: Channel) -> Connection {
    BoxService::new(channel.map_err(|error: tonic::transport::Error| Status::from_error(error.into())))
}

async fn dial(address: &str) -> Result<Channel, Failure> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| Failure::fatal(Code::INVALID_ARGUMENT, "was not called: its address is not HOST:PORT"))?
        .tcp_keepalive(Some(KEEPALIVE))
        .tcp_keepalive_interval(Some(KEEPALIVE))
        .tcp_keepalive_retries(Some(KEEPALIVE_PROBES));
    // The endpoint's own timeout would not cover the name lookup.
    match tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await {
        Ok(connected) => connected.map_err(|error| Failure::unreachable(&error)),
        Err(elapsed) => Err(Failure::unreachable(&elapsed)),
    }
}

async fn over(stream: TcpStream) -> Result<Channel, Failure> {
    let mut stream = Some(hyper_util::rt::TokioIo::new(stream));
    let once = move |_| std::future::ready(stream.take().ok_or(std::io::Error::from(std::io::ErrorKind::NotConnected)));
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(tower::service_fn(once)).await;
    channel.map_err(|error| Failure::unreachable(&error))
}

/// Sends one frame and half-closes, which suits a server-streaming and a bidirectional method alike.
async fn send<Start, Reply>(
    channel: Connection,
    path: &'static str,
    metadata: MetadataMap,
    frame: Start,
) -> Result<Streaming<Reply>, Failure>
where
    Start: prost::Message + 'static,
    Reply: prost::Message + Default + 'static,
{
    let mut grpc = Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.ready().await.map_err(|error| Failure::unreachable(&error))?;
    let request = Request::from_parts(metadata, Extensions::new(), frame);
    let response = grpc.server_streaming(request, PathAndQuery::from_static(path), ProstCodec::default()).await;
    response.map(tonic::Response::into_inner).map_err(Failure::from_status)
}
