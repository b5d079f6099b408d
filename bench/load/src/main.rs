//! Puts load on a server through `ax.v1`, for the scripts in `bench/`. Each command prints one number.
#![allow(clippy::print_stdout, reason = "that is its result")]

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ax_proto::v1::ax_client::AxClient;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::step_request::{Finish, Open, Record, Request};
use ax_proto::v1::update::Update;
use ax_proto::v1::{ApplyRequest, FollowRequest, Ref, StepRequest};
use clap::{Parser, Subcommand};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint};

#[derive(Parser)]
struct Args {
    /// The server's Unix socket
    socket: String,
    #[command(subcommand)]
    work: Work,
}

#[derive(Subcommand)]
enum Work {
    /// Records durable steps, each after the one before is acknowledged. Prints steps a second
    Steps { runs: usize, steps: usize, bytes: usize },
    /// Applies the suspended Tasks tFROM to tTO. Prints Tasks a second
    Fill { from: usize, to: usize },
    /// Follows the Tasks t0 to tTASKS to their ends, each client on a connection of its own. Prints "following" once
    /// all do, and then how many saw every event in order
    Follow { clients: usize, tasks: usize },
}

type Ax = AxClient<Channel>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { socket, work } = Args::parse();
    let endpoint = Endpoint::from_shared(format!("unix://{socket}"))?;
    let connect = async || endpoint.connect().await.map(Ax::new).context("cannot connect");
    let ax = connect().await?;
    match work {
        Work::Steps { runs, steps, bytes } => {
            record(ax.clone(), 5, bytes).await?;
            let start = Instant::now();
            let tasks = (0..runs).map(|_| tokio::spawn(record(ax.clone(), steps, bytes)));
            try_join_all(tasks).await?.into_iter().collect::<Result<()>>()?;
            println!("{}", (runs * steps) as f64 / start.elapsed().as_secs_f64());
        }
        Work::Fill { from, to } => {
            let (start, batches) = (Instant::now(), (from..to).step_by(1000).map(|first| first..to.min(first + 1000)));
            stream::iter(batches).map(Ok).try_for_each_concurrent(2, |batch| apply(ax.clone(), batch)).await?;
            println!("{}", (to - from) as f64 / start.elapsed().as_secs_f64());
        }
        Work::Follow { clients, tasks } => {
            let mut followers = Vec::new();
            for client in 0..clients {
                let run = Some(Ref { kind: "task".into(), name: format!("t{}", client % tasks), ..Ref::default() });
                let request = FollowRequest { run, until: Until::Ended.into(), ..FollowRequest::default() };
                followers.push(tokio::spawn(read_to_end(connect().await?.follow(request).await?.into_inner())));
            }
            println!("following");
            println!("{}", try_join_all(followers).await?.iter().filter(|seen| seen.is_ok()).count());
        }
    }
    Ok(())
}

async fn record(mut ax: Ax, steps: usize, bytes: usize) -> Result<()> {
    let (requests, sent) = mpsc::channel(1);
    let send = async |request| requests.send(StepRequest { request: Some(request), block: false }).await;
    send(Request::Open(Open::default())).await?;
    let mut replies = ax.steps(ReceiverStream::new(sent)).await?.into_inner();
    for step in 0..=steps {
        replies.message().await?.context("the stream ended")?;
        let result = uuid::Uuid::new_v4().simple().to_string().repeat(bytes / 32).into();
        let record = Request::Record(Record { name: "step".into(), result });
        send(if step < steps { record } else { Request::Finish(Finish::default()) }).await?;
    }
    replies.message().await?.context("the stream ended").map(drop)
}

async fn apply(mut ax: Ax, numbers: Range<usize>) -> Result<()> {
    let spec = json!({"command": ["true"], "suspend": true});
    let task = |number| json!({"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": format!("t{number}")}, "spec": spec});
    let manifests_json = numbers.map(|number| task(number).to_string()).collect();
    ax.apply(ApplyRequest { manifests_json, ..ApplyRequest::default() }).await?;
    Ok(())
}

async fn read_to_end(mut updates: tonic::Streaming<ax_proto::v1::Update>) -> Result<()> {
    let mut last = 0;
    loop {
        match updates.message().await?.and_then(|update| update.update).context("the stream ended early")? {
            Update::Event(event) => {
                last += 1;
                ensure!(event.seq == last, "an event is missing");
            }
            Update::End(run) => return (run.last_seq == last).then_some(()).context("the end is missing"),
            Update::Delta(_) => {}
        }
    }
}
