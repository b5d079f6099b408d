//! Following a run, and attaching to a Task.

use std::sync::Arc;

use ax_core::id::Seq;
use ax_proto::v1::attach_request::Request as Part;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{self, AttachRequest, Delta, FollowRequest, Update, delta, update};

use tokio::sync::{mpsc, watch};
use tonic::Streaming;

use super::{first, resource, run_of, size};
use crate::cluster::{Cluster, ForwardedCaller};
use crate::error::{Result, invalid};
use crate::replies::{Outbox, Replies, stream};
use crate::wire::reference;
use ax_engine::caller::Caller;
use ax_engine::output;
use ax_engine::requests::Requests;
use ax_engine::run::{DeltaKind, Follower, Input, Seen};
use ax_host::FileStore;

#[derive(Clone)]
pub(super) struct FollowApi {
    pub(super) requests: Arc<Requests>,
    pub(super) file_store: Arc<FileStore>,
    /// Set if another server may hold a run.
    pub(super) cluster: Option<Arc<Cluster>>,
}

impl FollowApi {
    pub(super) async fn follow(
        &self,
        caller: Caller,
        forwarded: ForwardedCaller,
        request: FollowRequest,
    ) -> Result<Replies<Update>> {
        if request.deltas && request.through > 0 {
            return Err(invalid("`through` reads a part of the log, and does not go with `deltas`"));
        }
        let (record, this) = (run_of(&self.requests, caller, request.run.as_ref()).await?, self.clone());
        let (run, request) = (record.id, FollowRequest { run: Some(reference(&record)), ..request });
        Ok(stream(|outbox| async move {
            let (runs, sent) = (&this.requests.runs, watch::Sender::new(Seq(request.after)));
            let here = || async {
                let after = *sent.borrow();
                let follower = Follower::new(runs, run, after).await?;
                relay(&this.file_store, follower, &request, |_| request.deltas, &outbox, &sent).await
            };
            match this.cluster.as_ref().filter(|_| request.deltas && request.until() != Until::Now) {
                // The future is boxed so that followers which never relay do not pay for its size.
                Some(cluster) => {
                    Box::pin(cluster.follow(runs, &forwarded, (run, &request), (&outbox, &sent), here)).await
                }
                None => here().await,
            }
        }))
    }

    pub(super) async fn attach(
        self,
        caller: Caller,
        mut requests: Streaming<AttachRequest>,
        outbox: Outbox<Update>,
    ) -> Result<()> {
        let Some(Part::Open(open)) = first(&mut requests).await?.request else {
            return Err(invalid("the first request of an attachment is `open`"));
        };
        let (record, runs) = (run_of(&self.requests, caller, open.run.as_ref()).await?, &self.requests.runs);
        let (run, follower) = (runs.open(&record), Follower::new(runs, record.id, Seq(open.after)).await?);
        let sent = watch::Sender::new(Seq(open.after));
        run.console.attach(sent.subscribe());
        // The task outlives this function, so that the input ends even if the client dies.
        tokio::spawn(pass_input(requests, run.console.input.clone()));
        let is_progress = |kind| kind == DeltaKind::Progress;
        let request = FollowRequest { until: Until::Settled.into(), ..open };
        relay(&self.file_store, follower, &request, is_progress, &outbox, &sent).await
    }
}

async fn relay(
    files: &FileStore,
    mut follower: Follower,
    request: &FollowRequest,
    wants: impl Fn(DeltaKind) -> bool,
    outbox: &Outbox<Update>,
    sent: &watch::Sender<Seq>,
) -> Result<()> {
    let send = |update| outbox.send(Update { update: Some(update) });
    loop {
        match follower.next().await? {
            Seen::Entry(mut entry) => {
                if entry.seq.0 > request.fetch_output_after {
                    output::fetch(files, follower.record(), &mut entry).await?;
                }
                send(update::Update::Event(v1::Event { seq: entry.seq.0, json: serde_json::to_string(&entry)? }))
                    .await?;
                sent.send_replace(entry.seq);
                if entry.seq.0 == request.through {
                    return Ok(());
                }
            }
            Seen::Delta(delta) if wants(delta.kind) => {
                let kind = match delta.kind {
                    DeltaKind::Text => delta::Kind::Text,
                    DeltaKind::Thought => delta::Kind::Thought,
                    DeltaKind::Progress => delta::Kind::Progress,
                };
                send(update::Update::Delta(Delta { kind: kind.into(), data: delta.data })).await?;
            }
            Seen::Delta(_) => {}
            Seen::CaughtUp(record) => {
                let reached = match request.until() {
                    Until::Now => true,
                    Until::Settled => record.summary.status.is_settled(),
                    Until::Ended => record.name.kind.is_job() && record.summary.status.phase.is_ended(),
                };
                if reached {
                    return send(update::Update::End(resource(&record)?)).await;
                }
            }
        }
    }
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
