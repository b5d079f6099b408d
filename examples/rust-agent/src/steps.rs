//! The stream back to ax, on which each request is a durable step.

use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;
use tonic::{Status, Streaming};

use crate::ax::v1::ax_client::AxClient;
use crate::ax::v1::step_reply::Reply;
use crate::ax::v1::step_request::{Command, Emit, Open, Request};
use crate::ax::v1::{Message, StepReply, StepRequest, message};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Outcome {
    pub(crate) exit_code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Recorded {
    Value(Outcome),
    Error(String),
}

pub(crate) struct Steps {
    requests: mpsc::Sender<StepRequest>,
    replies: Streaming<StepReply>,
}

impl Steps {
    /// Joins the turn that ax called the agent for. The call's metadata says where ax is, and holds a token.
    pub(crate) async fn open(metadata: &MetadataMap) -> Result<Self, Status> {
        let value = |key| {
            let text = metadata.get(key).and_then(|value| value.to_str().ok());
            text.ok_or_else(|| Status::failed_precondition(format!("the call has no {key} metadata")))
        };
        let (server, token) = (value("ax-server")?, value("ax-token")?.into());
        let url = if server.starts_with("unix:") { server.into() } else { format!("http://{server}") };
        // ax calls again after UNAVAILABLE.
        let unreachable = |error| Status::unavailable(format!("cannot reach ax at {server}: {error}"));
        let channel = Endpoint::from_shared(url).map_err(unreachable)?.connect().await.map_err(unreachable)?;
        let (requests, outgoing) = mpsc::channel(1);
        let mut client = AxClient::new(channel).max_decoding_message_size(64 << 20);
        let replies = client.steps(ReceiverStream::new(outgoing)).await?.into_inner();
        let mut steps = Self { requests, replies };
        steps.ask(Request::Open(Open { token, ..Open::default() })).await?;
        Ok(steps)
    }

    pub(crate) async fn sandbox(&mut self, name: &str, script: &str) -> Result<Outcome, Status> {
        let argv = ["sh", "-c", script].map(String::from).into();
        let command = Command { name: name.into(), argv, idempotent: true, ..Command::default() };
        let Reply::Result(json) = self.ask(Request::Command(command)).await? else {
            return Err(Status::internal(format!("{name} has no result")));
        };
        match serde_json::from_slice(&json).map_err(|error| Status::internal(error.to_string()))? {
            Recorded::Value(outcome) => Ok(outcome),
            Recorded::Error(why) => Err(Status::unknown(format!("{name} failed: {why}"))),
        }
    }

    /// Adds a message to the conversation, once.
    pub(crate) async fn say(&mut self, text: String) -> Result<(), Status> {
        let messages = vec![Message { content: Some(message::Content::Text(text)) }];
        self.ask(Request::Emit(Emit { name: "say".into(), messages })).await.map(drop)
    }

    async fn ask(&mut self, request: Request) -> Result<Reply, Status> {
        // If the stream has ended, the reply says why.
        let _ = self.requests.send(StepRequest { request: Some(request), block: false }).await;
        let reply = self.replies.message().await?.and_then(|reply| reply.reply);
        reply.ok_or_else(|| Status::unavailable("ax closed the stream of steps"))
    }
}
