//! Where servers share the store, a run is held from its first lock until it leaves memory.

use std::sync::Arc;

use ax_core::event::Reason;
use ax_core::id::Epoch;
use ax_core::summary::Need;
use ax_store::Record;

use super::{Parts, Run};
use crate::error::Error;

#[derive(Default)]
pub(super) struct Hold {
    /// Of the latest claim.
    epoch: Option<Epoch>,
    /// Its driver found nothing to do, and nothing has happened since.
    is_idle: bool,
}

impl Run {
    /// Always false with SQLite.
    pub(crate) fn is_claimed(&self) -> bool {
        self.hold.lock().epoch.is_some()
    }

    pub(crate) fn set_idle(&self, is_idle: bool) {
        self.hold.lock().is_idle = is_idle;
    }

    /// No other server will look at the run now, so what its last holder left undone falls to this one.
    pub(super) fn take_up(self: &Arc<Self>, record: &Record) {
        if self.server.cluster.is_none() || self.hold.lock().epoch.replace(record.epoch).is_some() {
            return;
        }
        if record.summary.need == Need::Driver && self.driver.lock().is_none() {
            self.kick();
        } else if record.summary.need == Need::Resource && record.summary.status.reason == Some(Reason::Preparing) {
            let run = self.clone();
            tokio::spawn(async move {
                if let Err(error) = crate::workspaces::look_again(&run).await
                    && !matches!(error, Error::NotFound(_))
                {
                    tracing::warn!("cannot take up the preparation of {}: {error}", run.name);
                }
            });
        }
    }
}

impl Parts {
    pub(super) fn release(&mut self) {
        if let (Some(cluster), Hold { epoch: Some(epoch), is_idle }) = (&self.server.cluster, self.hold.get_mut()) {
            cluster.database.release(self.id, *epoch, *is_idle);
        }
    }
}
