//! Finds out whether this server can make sandboxes: when it starts, after a run's sandbox has failed to start, and
//! again and again for as long as it cannot.

use std::sync::Arc;
use std::time::Duration;

use ax_host::Launcher;
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::settings::Settings;

const BETWEEN_TRIALS: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(60);

pub struct SandboxTrial {
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) node: Arc<Node>,
}

impl SandboxTrial {
    /// Returns once the node has the result of the first trial. The later ones run in the background.
    pub async fn begin(self: Arc<Self>) {
        if self.node.is_api_only() {
            return;
        }
        let (draining, mut works) = (self.node.draining.clone(), self.try_once().await);
        tokio::spawn(draining.run_until_cancelled_owned(async move {
            loop {
                sleep(BETWEEN_TRIALS).await;
                if works {
                    self.node.sandbox_failed.notified().await;
                }
                works = self.try_once().await;
            }
        }));
    }

    async fn try_once(&self) -> bool {
        let config = self.settings.config();
        let fault = match timeout(PATIENCE, self.launcher.try_sandbox(&config, self.settings.home.confirmed)).await {
            Ok(tried) => tried.err().map(|error| error.to_string()),
            Err(_) => Some(format!("none started within {PATIENCE:?}")),
        };
        match (self.node.sandbox_fault.send_replace(fault.clone()), &fault) {
            (None, Some(why)) => tracing::error!("not ready, as this server cannot make a sandbox: {why}"),
            (Some(_), None) => tracing::info!("this server can make sandboxes again"),
            _ => {}
        }
        fault.is_none()
    }
}
