//! An import that is too large for one commit. Its events go, a part at a time, into a log that no client sees. The
//! run is then made as a fork of that log, in one commit, so it appears whole or not at all.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Entry;
use ax_core::id::{Atespace, Seq};
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Summary};
use ax_store::{FIRST_EPOCH, Filter, Record, Store, Write};
use futures::TryStreamExt;

use super::Transfers;
use crate::clock::{new_id, now};
use crate::error::Result;

/// No run has this kind, so no list, watch or name finds a log that has it.
const HIDDEN: Kind = Kind::Workspace;
/// The age at which a hidden log counts as abandoned. Another server may still be writing a younger one.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(super) struct Staging<'a> {
    store: &'a dyn Store,
    atespace: &'a Atespace,
    /// None until the first part is written.
    pub(super) log: Option<Record>,
}

impl<'a> Staging<'a> {
    pub(super) fn new(store: &'a dyn Store, atespace: &'a Atespace) -> Self {
        Self { store, atespace, log: None }
    }

    pub(super) async fn add(&mut self, entries: Vec<Entry>, summary: &Summary) -> Result<()> {
        let mut writes = Vec::new();
        let log = self.log.get_or_insert_with(|| {
            let summary =
                Summary { kind: HIDDEN, need: Need::Nothing, created: now(), memory: None, ..summary.clone() };
            let (id, summary) = (new_id(), Arc::new(summary));
            let name = Name { atespace: self.atespace.clone(), kind: HIDDEN, name: id.to_string() };
            writes.push(Write::Create { run: id, name: name.clone(), fork: None, summary: summary.clone() });
            Record { id, name, epoch: FIRST_EPOCH, last_seq: Seq(0), summary }
        });
        log.last_seq = entries.last().map_or(log.last_seq, |entry| entry.seq);
        writes.push(Write::Append { run: log.id, epoch: log.epoch, entries: entries.into(), summary: None });
        Ok(self.store.commit(writes).await?)
    }

    /// Deletes the hidden log. Its events stay for as long as a run shares them.
    pub(super) async fn discard(self) {
        if let Some(log) = self.log
            && let Err(error) = delete(self.store, &log).await
        {
            tracing::warn!("the hidden log of an import stays until it counts as abandoned: {error}");
        }
    }
}

async fn delete(store: &dyn Store, log: &Record) -> Result<()> {
    match store.commit(vec![Write::Delete { run: log.id, epoch: log.epoch }]).await {
        Err(ax_store::Error::NotFound) => Ok(()),
        other => Ok(other?),
    }
}

impl Transfers {
    /// Deletes the hidden logs of imports that were broken off.
    pub(crate) async fn discard_abandoned(&self) -> Result<()> {
        let mut logs = self.runs.records(Filter::Kind(HIDDEN, None));
        while let Some(log) = logs.try_next().await? {
            if log.summary.created + ABANDONED_AFTER < now() {
                let _hold = self.files.hold();
                self.files.marks.add(&log.name.atespace)?;
                delete(&*self.runs.store, &log).await?;
            }
        }
        Ok(())
    }
}
