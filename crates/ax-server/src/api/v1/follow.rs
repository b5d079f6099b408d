//! Following a run, and attaching to a Task.

use std::time::Duration;

use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_proto::v1::attach_request::Request as Part;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{self, AttachRequest, Delta, FollowRequest, Update, delta, update};
use ax_store::{Record, ServerId};
use tokio::sync::{mpsc, watch};
use tonic::Streaming;

use super::{first, resource, run_of, size};
use crate::api::Outbox;
use crate::caller::Caller;
use crate::cluster::{Cluster, Errand};
use crate::error::{Error, Result};
use crate::files::Files;
use crate::run::{Follower, Input, Seen};
use crate::server::Server;
use crate::{output, requests};

/// How soon a follower who wants deltas notices that another server has taken the run.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Any server has the events, but only the run's holder has the deltas between them.
pub(super) async fn follow(
    server: &'static Server,
    errand: Errand,
    record: Record,
    request: FollowRequest,
    outbox: Outbox<Update>,
) -> Result<()> {
    let progress = watch::Sender::new(Seq(request.after));
    let here = || async {
        let after = *progress.borrow();
        let (follower, fetch_after) = (Follower::new(server, record.id, after).await?, Seq(request.fetch_output_after));
        relay(&server.files, follower, request.until(), fetch_after, |_| request.deltas, &outbox, &progress).await
    };
    let Some(cluster) = server.peers().filter(|_| request.deltas && request.until() != Until::Now) else {
        return here().await;
    };
    let holder = || async {
        let is_here = server.runs.in_memory(record.id).is_some_and(|run| run.is_claimed());
        if is_here { Ok(None) } else { cluster.holder(record.id).await }
    };
    let mut elsewhere = holder().await?;
    loop {
        if let Some(other) = elsewhere {
            // The server that was asked first looks for the new holder.
            if errand.hops > 0 {
                return Err(Error::Held(other));
            }
            let after = progress.borrow().0;
            let rest = FollowRequest { run: Some(requests::reference(&record)), after, ..request.clone() };
            let there = relay_from(cluster, other, &errand, rest, &outbox, &progress);
            if server.stopping.run_until_cancelled(there).await.ok_or(Error::Stopping)?.is_some() {
                return Ok(());
            }
        }
        let moved = async {
            loop {
                tokio::time::sleep(LOOK_AGAIN).await;
                if let Ok(Some(other)) = holder().await {
                    break other;
                }
            }
        };
        tokio::select! {
            ended = here() => return ended,
            other = moved => elsewhere = Some(other),
        }
    }
}

/// Nothing if it broke off before the end.
async fn relay_from(
    cluster: &Cluster,
    holder: ServerId,
    errand: &Errand,
    request: FollowRequest,
    outbox: &Outbox<Update>,
    progress: &watch::Sender<Seq>,
) -> Option<()> {
    let mut updates = cluster.ask(holder, errand).await.ok()?.follow(request).await.ok()?.into_inner();
    loop {
        let update = updates.message().await.ok()??;
        match &update.update {
            Some(update::Update::End(_)) => return outbox.send(update).await.ok(),
            Some(update::Update::Event(event)) => drop(progress.send_replace(Seq(event.seq))),
            _ => {}
        }
        outbox.send(update).await.ok()?;
    }
}

async fn relay(
    files: &Files,
    mut follower: Follower,
    until: Until,
    fetch_after: Seq,
    wants: impl Fn(&Delta) -> bool,
    outbox: &Outbox<Update>,
    progress: &watch::Sender<Seq>,
) -> Result<()> {
    let send = |update| outbox.send(Update { update: Some(update) });
    loop {
        match follower.next().await? {
            Seen::Entry(mut entry) => {
                if entry.seq > fetch_after {
                    output::fetch(files, follower.record(), &mut entry).await?;
                }
                send(update::Update::Event(v1::Event { seq: entry.seq.0, json: serde_json::to_string(&entry)? }))
                    .await?;
                progress.send_replace(entry.seq);
            }
            Seen::Delta(delta) if wants(&delta) => send(update::Update::Delta(delta)).await?,
            Seen::Delta(_) => {}
            Seen::CaughtUp(record) => {
                let reached = match until {
                    Until::Now => true,
                    Until::Settled => record.summary.status.is_settled(),
                    Until::Ended => record.name.kind == Kind::Task && record.summary.status.phase.is_ended(),
                };
                if reached {
                    return send(update::Update::End(resource(&record)?)).await;
                }
            }
        }
    }
}

pub(super) async fn attach(
    server: &'static Server,
    caller: Caller,
    mut requests: Streaming<AttachRequest>,
    outbox: Outbox<Update>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(Error::Invalid("the first request of an attachment is `open`".into()));
    };
    let record = run_of(server, caller, open.run.as_ref()).await?;
    let run = requests::open(server, &record);
    let follower = Follower::new(server, record.id, Seq(open.after)).await?;
    let progress = watch::Sender::new(Seq(open.after));
    run.console.attach(progress.subscribe());
    // It outlives this function, so that a client that dies still ends the input.
    tokio::spawn(pass_input(requests, run.console.input.clone()));
    let is_progress = |delta: &Delta| delta.kind() == delta::Kind::Progress;
    relay(&server.files, follower, Until::Settled, Seq(open.fetch_output_after), is_progress, &outbox, &progress).await
}

async fn pass_input(mut requests: Streaming<AttachRequest>, console: mpsc::Sender<Input>) -> Option<()> {
    while let Ok(Some(request)) = requests.message().await {
        let input = match request.request {
            Some(Part::Stdin(bytes)) => Input::Bytes(bytes),
            Some(Part::CloseStdin(_)) => Input::End,
            Some(Part::Resize(terminal)) => {
                let (rows, cols) = size(terminal);
                Input::Resize { rows, cols }
            }
            Some(Part::Open(_)) | None => continue,
        };
        console.send(input).await.ok()?;
    }
    console.send(Input::End).await.ok()
}
