//! What can be done to a run without reading its log.

use std::sync::Arc;

use ax_store::Write;

use super::Run;
use crate::error::Result;

impl Run {
    /// Keeps this server from appending to the log until the guard is dropped.
    pub(crate) async fn pause_appends(&self) -> impl Send + use<> {
        self.writer.clone().lock_owned().await
    }

    /// Removes a run whose log cannot be folded, so that no driver can delete it.
    pub(crate) async fn delete_unreadable(self: Arc<Self>) -> Result<()> {
        self.discard_host().await;
        let (runs, mut writer, _hold) = (&self.runs, self.writer.lock().await, self.runs.files.hold());
        *writer = None;
        let record = runs.store.claim(self.id).await?;
        runs.files.marks.add(&self.name.atespace)?;
        runs.store.commit(vec![Write::Delete { run: self.id, epoch: record.epoch }]).await?;
        runs.feeds.deleted(&record);
        self.changed.send_modify(|_| {});
        Ok(())
    }
}
