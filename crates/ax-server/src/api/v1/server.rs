//! The RPCs that are about the server itself.

use std::sync::Arc;

use ax_core::quantity::Span;
use ax_engine::caller::Caller;
use ax_engine::capacity::Capacity;
use ax_engine::collection::Collector;
use ax_engine::requests::Requests;
use ax_engine::retention::{Retention, Sweep};
use ax_engine::settings::Settings;
use ax_host::FileStore;
use ax_proto::v1::{
    CollectRequest, CollectResponse, HelloRequest, HelloResponse, StopRequest, StopResponse, WorkersRequest,
    WorkersResponse,
};
use ax_store::Filter;

use super::{optional, scope, sent_keys};
use crate::error::Result;
use crate::wire::reference;

pub(super) struct ServerApi {
    pub(super) requests: Arc<Requests>,
    pub(super) settings: Arc<Settings>,
    pub(super) capacity: Arc<Capacity>,
    pub(super) retention: Arc<Retention>,
    pub(super) collector: Arc<Collector>,
    pub(super) file_store: Arc<FileStore>,
}

impl ServerApi {
    pub(super) async fn hello(&self, caller: Caller, request: HelloRequest) -> Result<HelloResponse> {
        let mut response = HelloResponse { version: env!("CARGO_PKG_VERSION").into(), ..Default::default() };
        self.requests.credentials(caller, sent_keys(request.credentials)).await?;
        if caller == Caller::Owner {
            let runs = &self.requests.runs;
            (response.pid, response.on_demand) = (std::process::id(), self.settings.on_demand);
            response.address = self.settings.address.clone().unwrap_or_default();
            if !runs.node.drivers.is_empty() && !runs.store.list(Filter::Driven, None, 1).await?.is_empty() {
                response.active_runs = runs.node.drivers.len().try_into().unwrap_or(u32::MAX);
            }
        }
        Ok(response)
    }

    pub(super) async fn stop(&self, caller: Caller, _: StopRequest) -> Result<StopResponse> {
        caller.require_owner("stop it")?;
        self.requests.runs.node.draining.cancel();
        Ok(StopResponse {})
    }

    pub(super) async fn workers(&self, _: Caller, _: WorkersRequest) -> Result<WorkersResponse> {
        let runs = &self.requests.runs;
        let workers = runs.placement.workers(runs.node.describe(self.capacity.total_and_load())).await?;
        Ok(WorkersResponse { items_json: workers.iter().map(serde_json::to_string).collect::<Result<_, _>>()? })
    }

    /// `ax gc`.
    pub(super) async fn collect(&self, caller: Caller, request: CollectRequest) -> Result<CollectResponse> {
        let atespace = scope(&request.atespace)?;
        let (policy, selector) = (self.settings.reload_config()?.retention.clone(), request.selector.parse()?);
        let older_than: Option<Span> = optional(&request.older_than)?;
        let atespaces = match atespace.clone() {
            Some(one) => vec![one],
            None => self.collector.atespaces().await?,
        };
        let (before, mut response) = (self.file_store.stored_bytes(&atespaces).await?, CollectResponse::default());
        if let Some(older_than) = older_than.or(policy.max_age).map(|age| age.duration()) {
            let (files, dry_run) = (request.files.unwrap_or(!policy.drops_files), request.dry_run);
            let gone = self.retention.sweep(&Sweep { caller, atespace, selector, older_than, files, dry_run }).await?;
            response.runs = gone.iter().map(reference).collect();
        }
        if !request.dry_run {
            self.collector.collect_now(&atespaces).await?;
            response.freed_bytes = before.saturating_sub(self.file_store.stored_bytes(&atespaces).await?);
        }
        if caller == Caller::Owner {
            response.archive = self.retention.folder()?.display().to_string();
        }
        Ok(response)
    }
}
