//! Answers the engine's questions about where runs are.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::id::{Epoch, RunId};
use ax_core::summary::Summary;
use ax_core::worker::{Allocation, Worker};
use ax_engine::caller::Caller;
use ax_engine::error::{Error, Result};
use ax_engine::keys::Credentials;
use ax_engine::placement::{Answer, Capture, Forwarded, Logging, Placement, Question};
use ax_host::Host;
use ax_proto::v1::{self, ApplyRequest, HelloRequest, PeerMessage, SnapshotRequest};
use ax_store::{Record, RunLocation, ServerId};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::{Cluster, ForwardedCaller};
use crate::wire::reference;

/// The pause between two tries to reach the server that holds a run.
const RETRY: Duration = Duration::from_millis(200);

impl Cluster {
    fn any_other(&self, holds: impl Fn(&Worker) -> bool) -> bool {
        self.members.borrow().iter().any(|member| member.id != self.database.id() && holds(&member.worker))
    }

    async fn locate(&self, run: RunId) -> Result<Option<ServerId>> {
        if !self.has_peers() {
            return Ok(None);
        }
        Ok(if let RunLocation::Held(holder) = self.database.locate(run).await? { Some(holder) } else { None })
    }
}

/// Converts another server's status into an error. The request named its run by id, so NotFound means deleted.
fn relayed(status: Status) -> Error {
    let message = status.message().into();
    match status.code() {
        Code::InvalidArgument => Error::Invalid(message),
        Code::NotFound => Error::Deleted(message),
        Code::FailedPrecondition => Error::Conflict(message),
        Code::PermissionDenied => Error::Denied(message),
        _ => Error::Unavailable(format!("the server that holds the run failed: {message}")),
    }
}

#[async_trait]
impl Placement for Cluster {
    fn holds_runs(&self) -> bool {
        true
    }

    fn release(&self, run: RunId, epoch: Epoch, is_idle: bool) {
        self.database.release(run, epoch, is_idle);
    }

    fn starts_here(&self, run: &Summary) -> bool {
        let chosen = run.attempt.as_ref().and_then(|attempt| attempt.worker);
        let is_chosen = chosen.map_or_else(|| ax_store::starts_on_creator(run), |worker| self.is_me(ServerId(worker)));
        !self.has_peers() || (self.node.takes_runs() && is_chosen)
    }

    async fn holder(&self, run: RunId) -> Result<Option<ServerId>> {
        Ok(self.locate(run).await?.filter(|holder| *holder != self.database.id()))
    }

    async fn holder_name(&self, run: RunId) -> Result<String> {
        let (holder, members) = (self.locate(run).await?, self.members.borrow());
        Ok(members.iter().find(|member| Some(member.id) == holder).map(|it| it.worker.name.clone()).unwrap_or_default())
    }

    async fn forward(&self, holder: ServerId, caller: Caller, request: Forwarded<'_>) -> Result<()> {
        let mut client = self.client(holder, &ForwardedCaller::new(caller)).await?;
        let answer = match request {
            Forwarded::Cancel(record) => client.cancel(reference(record)).await.map(drop),
            Forwarded::Delete(record) => client.delete(reference(record)).await.map(drop),
            Forwarded::Apply(manifest) => {
                let manifests_json = vec![serde_json::to_string(manifest)?];
                client.apply(ApplyRequest { manifests_json, ..Default::default() }).await.map(drop)
            }
        };
        answer.map_err(relayed)
    }

    fn takers(&self) -> Vec<(ServerId, Worker)> {
        let members = self.members.borrow();
        let takers = members.iter().filter(|member| self.has_peers() && member.worker.takes_runs());
        takers.map(|member| (member.id, member.worker.clone())).collect()
    }

    fn is_me(&self, server: ServerId) -> bool {
        server == self.database.id()
    }

    async fn ask(&self, server: ServerId, question: &Question) -> Result<Answer> {
        let mut client = self.client(server, &ForwardedCaller::new(Caller::Owner)).await?;
        let answer = client.ask_peer(PeerMessage { json: serde_json::to_string(question)? }).await.map_err(relayed)?;
        Ok(serde_json::from_str(&answer.into_inner().json)?)
    }

    async fn share_keys(&self, credentials: &Credentials) {
        let (variables, config_confirmed) = credentials.as_sent();
        let hello = &HelloRequest { credentials: Some(v1::Credentials { variables, config_confirmed }) };
        let share = |(server, worker): (ServerId, Worker)| async move {
            let sending = async {
                let mut client = self.client(server, &ForwardedCaller::new(Caller::Owner)).await?;
                client.hello(hello.clone()).await.map_err(relayed)
            };
            if let Err(error) = sending.await {
                tracing::warn!("cannot give a batch's keys to the worker {:?}: {error}", worker.name);
            }
        };
        futures::future::join_all(self.takers().into_iter().filter(|(server, _)| !self.is_me(*server)).map(share))
            .await;
    }

    /// If the holder is dead, this waits until its lease has ended.
    async fn capture_elsewhere(&self, run: &Record, logging: Logging) -> Result<Capture> {
        let request =
            SnapshotRequest { run: Some(reference(run)), transient: logging == Logging::Transient, memory: false };
        let patience = self.patience();
        while let Some(holder) = self.holder(run.id).await? {
            let asking = async {
                let mut client = self.client(holder, &ForwardedCaller::new(Caller::Owner)).await?;
                client.snapshot(request.clone()).await.map_err(relayed)
            };
            match asking.await {
                Ok(response) => {
                    let files = response.into_inner().files.into_iter().map(|(path, id)| Ok((path, id.parse()?)));
                    return files.collect::<Result<_>>().map(Capture::Taken);
                }
                Err(Error::Conflict(why)) => {
                    return Ok(Capture::Failed(why.trim_start_matches(&format!("{}: ", run.name)).into()));
                }
                Err(Error::Unavailable(_)) if Instant::now() < patience => sleep(RETRY).await,
                Err(error) => return Err(error),
            }
        }
        Ok(Capture::NoSandbox)
    }

    fn fits_elsewhere(&self, wanted: Allocation) -> bool {
        self.any_other(|worker| worker.could_fit(wanted))
    }

    fn is_leader(&self) -> bool {
        !self.any_other(|other| other.started_at < self.node.started_at)
    }

    fn keeps_folder(&self) -> bool {
        !self.has_peers()
    }

    async fn fence(&self, host: &Arc<Host>) -> Result<()> {
        Ok(self.lease.cover(host).await?)
    }

    /// The other servers are listed as of their last lease renewal.
    async fn workers(&self, own: Worker) -> Result<Vec<Worker>> {
        let others = self.database.members().await?.into_iter().filter(|member| member.id != self.database.id());
        let Worker { address, keys, key_in_use, .. } = self.member().worker;
        let own = Worker { address, keys, key_in_use, ..own };
        let mut workers = Vec::from_iter(others.map(|member| member.worker).chain([own]));
        workers.sort_by(|a, b| (&a.name, a.started_at).cmp(&(&b.name, b.started_at)));
        Ok(workers)
    }
}
