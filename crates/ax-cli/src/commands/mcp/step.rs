//! One command as a turn of a conversation, so that a crash of the server treats it as it does any durable step.

use anyhow::{Context, Result, bail};
use ax_proto::v1::step_reply::Reply;
use ax_proto::v1::step_request::{Command, Finish, Open, Request};
use ax_proto::v1::{StepReply, StepRequest};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::client::{Client, Link, Stub, random_id};
use crate::status::cut_short;

const UNKNOWN: &str = "Outcome unknown: the command was cut off, and may have reached the network. Its changes to \
    files were undone.";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Output {
    pub(super) exit_code: i32,
    pub(super) stdout: String,
    pub(super) stderr: String,
    pub(super) truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Recorded {
    Value(Output),
    Error(String),
}

/// A turn with no command only makes the conversation.
pub(super) async fn create(client: &Client, open: Open) -> Result<()> {
    take_turn(client, open, None).await.map(drop)
}

/// The inner error is the command's own, such as a timeout.
pub(super) async fn run(client: &Client, open: Open, command: Command) -> Result<Result<Output, String>> {
    Ok(match take_turn(client, open, Some(command)).await? {
        Reply::Result(json) => match serde_json::from_slice(&json).context("cannot read the command's result")? {
            Recorded::Value(output) => Ok(output),
            Recorded::Error(why) => Err(format!("The command failed: {why}")),
        },
        Reply::Unknown(_) => Err(UNKNOWN.into()),
        _ => bail!("the server gave no result; is it a newer version than this command?"),
    })
}

async fn take_turn(client: &Client, open: Open, command: Option<Command>) -> Result<Reply> {
    let (open, mut link) = (Open { idempotency_key: random_id(), ..open }, Link::new(client));
    loop {
        match attempt(link.stub().await?, open.clone(), command.clone()).await {
            Ok(reply) => return Ok(reply),
            Err(status) => link.recover(status).await?,
        }
    }
}

async fn attempt(mut stub: Stub, open: Open, command: Option<Command>) -> Result<Reply, Status> {
    let (requests, receiver) = mpsc::unbounded_channel();
    // If the stream has ended, the next reply says why.
    let send = |request| drop(requests.send(StepRequest { request: Some(request), block: false }));
    send(Request::Open(open));
    let mut replies = stub.steps(UnboundedReceiverStream::new(receiver)).await?.into_inner();
    let mut reply = next(&mut replies).await?;
    if let Some(command) = command {
        send(Request::Command(command));
        reply = next(&mut replies).await?;
    }
    let error = if matches!(reply, Reply::Unknown(_)) { UNKNOWN } else { "" };
    send(Request::Finish(Finish { error: error.into() }));
    next(&mut replies).await.map(|_| reply)
}

async fn next(replies: &mut Streaming<StepReply>) -> Result<Reply, Status> {
    replies.message().await?.and_then(|reply| reply.reply).ok_or_else(cut_short)
}
