//! A host's gateway, which is its only way out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::egress::Policy;
use ax_gateway::{ActivityMeter, EgressHooks, Gateway, HostNetwork, Listeners, ModelProxy};
use ax_sandbox::Egress;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::error::Result;

/// How long open connections get to send their last bytes after the command has ended.
const LAST_BYTES: Duration = Duration::from_millis(500);

/// Where a gateway's decisions go. Repeats of a decision are only counted, until the next flush.
#[async_trait]
pub trait GatewayHooks: EgressHooks {
    /// Records the counts so far, after which the next connection is recorded before it is dialled.
    async fn flush(&self) -> Result<(), String>;

    /// Flushes for the last time. Nothing is recorded afterwards.
    async fn close(&self) -> Result<(), String>;
}

pub struct NetworkSpec {
    pub outside: Arc<HostNetwork>,
    pub policy: watch::Receiver<Arc<Policy>>,
    pub hooks: Arc<dyn GatewayHooks>,
    pub model: Option<Arc<ModelProxy>>,
}

pub(crate) struct Network {
    gateway: Mutex<Option<Gateway>>,
    pub(crate) meter: Arc<ActivityMeter>,
    pub(crate) hooks: Arc<dyn GatewayHooks>,
    model: Option<Arc<ModelProxy>>,
}

impl Network {
    pub(crate) fn start(Egress { proxy, dns, redirected }: Egress, spec: NetworkSpec) -> Result<Self> {
        let NetworkSpec { outside, policy, hooks, model } = spec;
        let gateway = Gateway::start(outside, Listeners { proxy, dns, redirected }, policy, hooks.clone())?;
        model.iter().for_each(|model| gateway.serve_model(model.clone()));
        Ok(Self { meter: gateway.meter(), gateway: Some(gateway).into(), hooks, model })
    }

    /// Closes the gateway of a host whose processes have ended.
    pub(crate) async fn close(&self) {
        let patience = Instant::now() + LAST_BYTES;
        let is_busy = || self.gateway.lock().as_ref().is_some_and(|gateway| gateway.activity().open_connections > 0);
        while is_busy() && Instant::now() < patience {
            sleep(Duration::from_millis(2)).await;
        }
        self.gateway.lock().take();
        if let Some(model) = &self.model {
            model.close().await;
        }
        if let Err(error) = self.hooks.close().await {
            tracing::warn!("the count of repeated connections is lost: {error}");
        }
    }
}
