//! Runs one command as a durable step in a turn of its own, so that it is recovered after a crash of the server.

use anyhow::{Context, Result, bail};
use ax_proto::v1::step_reply::Reply;
use ax_proto::v1::step_request::{Command, Finish, Open, Request};
use ax_proto::v1::{StepReply, StepRequest};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::client::{Client, Reconnector, Stub, random_id};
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
pub(super) enum Recorded {
    Value(Output),
    Error(String),
}

/// Creates the conversation by running a turn with no command.
pub(super) async fn create(client: &Client, open: Open) -> Result<()> {
    take_turn(client, open, None).await.map(drop)
}

/// Runs `command`. A failure of the command itself, such as a timeout, is a [`Recorded::Error`].
pub(super) async fn run(client: &Client, open: Open, command: Command) -> Result<Recorded> {
    Ok(match take_turn(client, open, Some(command)).await? {
        Reply::Result(json) => match serde_json::from_slice(&json).context("cannot read the command's result")? {
            Recorded::Error(why) => Recorded::Error(format!("The command failed: {why}")),
            value => value,
        },
        Reply::Unknown(_) => Recorded::Error(UNKNOWN.into()),
        _ => bail!("the server gave no result; is it a newer version than this command?"),
    })
}

async fn take_turn(client: &Client, open: Open, command: Option<Command>) -> Result<Reply> {
    let (open, mut reconnector) = (Open { idempotency_key: random_id(), ..open }, Reconnector::new(client));
    loop {
        match attempt(reconnector.stub().await?, open.clone(), command.clone()).await {
            Ok(reply) => return Ok(reply),
            Err(status) => reconnector.recover(status).await?,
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
