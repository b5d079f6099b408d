//! The RPCs that are about the server itself.

use std::sync::Arc;

use ax_engine::caller::Caller;
use ax_engine::capacity::Capacity;
use ax_engine::requests::Requests;
use ax_engine::settings::Settings;
use ax_proto::v1::{HelloRequest, HelloResponse, StopRequest, StopResponse, WorkersRequest, WorkersResponse};
use ax_store::Filter;

use super::sent_keys;
use crate::error::Result;

pub(super) struct ServerApi {
    pub(super) requests: Arc<Requests>,
    pub(super) settings: Arc<Settings>,
    pub(super) capacity: Arc<Capacity>,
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
}
