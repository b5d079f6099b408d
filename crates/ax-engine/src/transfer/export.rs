//! Writes a run as NDJSON.

use std::collections::{BTreeSet, HashSet};
use std::io;

use ax_core::event::SandboxEvent::RewindRequested;
use ax_core::event::{Entry, Event, GONE};
use ax_core::export::{FORMAT, Header, Object, line};
use ax_core::id::{Seq, SnapshotId};
use ax_core::message::Blob;
use ax_host::Pin;
use ax_store::Record;
use futures::TryStreamExt;
use tokio::sync::mpsc;

use super::Transfers;
use crate::clock::now;
use crate::error::{Error, Result, blocking};
use crate::{budget, paging, snapshots};

/// The snapshots that belong to an exported log.
pub(crate) struct Contents {
    pub(crate) snapshots: Vec<SnapshotId>,
    _pins: Vec<Pin>,
}

/// The files that a log names.
#[derive(Default)]
struct Named {
    kept: BTreeSet<SnapshotId>,
    gone: BTreeSet<SnapshotId>,
    thinned_steps: u64,
    pin: Option<Pin>,
}

impl Transfers {
    pub async fn export(&self, record: Record, files: bool, lines: mpsc::Sender<Vec<u8>>) -> Result<()> {
        let contents = self.export_log(&record, files, &lines).await?;
        let send = move |_, object: &[u8]| {
            lines.blocking_send(line(&Object { object: Some(Blob(object.into())) })?).map_err(io::Error::other)
        };
        let space = self.files.space(&record.name.atespace);
        blocking(move || space.closure(&contents.snapshots, send).map(|()| drop(contents))).await
    }

    /// Sends the header and the events.
    pub(crate) async fn export_log(
        &self,
        record: &Record,
        files: bool,
        lines: &mpsc::Sender<Vec<u8>>,
    ) -> Result<Contents> {
        let gone = || Error::Aborted("the client went away".into());
        let named = if files { self.named_files(record).await? } else { Named::default() };
        let budget = budget::for_export(&self.runs, record).await?;
        let budget = budget.map(|event| Entry { seq: record.last_seq.next(), time: now(), by: None, event });
        let last_seq = budget.as_ref().map_or(record.last_seq, |entry| entry.seq);
        let (name, thinned_steps) = (record.name.name.clone(), named.thinned_steps);
        lines
            .send(line(&Header { format: FORMAT.into(), name, last_seq, files, thinned_steps })?)
            .await
            .map_err(|_| gone())?;
        let (mut entries, mut chunks) =
            (paging::entries(&self.runs.store, record.id, Seq(0), record.last_seq), BTreeSet::new());
        while let Some(mut entry) = entries.try_next().await? {
            match &mut entry.event {
                Event::OutputStored(chunk) => {
                    chunks.extend((entry.seq > record.summary.output_released).then_some(chunk.snapshot))
                }
                event => {
                    event.snapshots_mut().into_iter().filter(|id| named.gone.contains(id)).for_each(|id| *id = GONE)
                }
            }
            lines.send(line(&entry)?).await.map_err(|_| gone())?;
        }
        if let Some(entry) = budget {
            lines.send(line(&entry)?).await.map_err(|_| gone())?;
        }
        // Output is part of the log, so it is always exported, unless the run has released it.
        let (space, mut chunks) = (self.files.space(&record.name.atespace), Vec::from_iter(chunks));
        let _pins = named.pin.into_iter().chain([space.lease(chunks.iter().copied())]).collect();
        blocking(move || {
            let lost = HashSet::<_>::from_iter(space.missing(&chunks)?);
            chunks.retain(|chunk| !lost.contains(chunk));
            Ok::<_, Error>(Contents { snapshots: named.kept.into_iter().chain(chunks).collect(), _pins })
        })
        .await
    }

    async fn named_files(&self, record: &Record) -> Result<Named> {
        let (mut of_steps, mut others, mut steps) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut entries = paging::entries(&self.runs.store, record.id, Seq(0), record.last_seq);
        while let Some(Entry { mut event, .. }) = entries.try_next().await? {
            if event.is_step() {
                let snapshots = Vec::from_iter(event.snapshots_mut().into_iter().map(|snapshot| *snapshot));
                of_steps.extend(snapshots.iter().copied());
                steps.push(snapshots);
            } else if matches!(event, Event::Sandbox(RewindRequested(_))) {
                of_steps.extend(event.snapshots());
            } else if !matches!(event, Event::OutputStored(_)) {
                others.extend(event.snapshots());
            }
        }
        let (pin, mut gone) = snapshots::pin_kept(&self.runs, record, &of_steps | &others).await?;
        // Thinning never takes these, so they are only missing if the run has just been deleted.
        gone.retain(|snapshot| !others.contains(snapshot));
        let is_thinned = |snapshots: &Vec<SnapshotId>| snapshots.iter().any(|snapshot| gone.contains(snapshot));
        if !gone.is_empty() && !self.runs.fold(record.id, record.last_seq).await?.needed_snapshots().is_disjoint(&gone)
        {
            return Err(Error::Aborted(format!("{} went on while it was being exported; try again", record.name)));
        }
        let thinned_steps = steps.iter().filter(|snapshots| is_thinned(snapshots)).count() as u64;
        Ok(Named { kept: &(&of_steps | &others) - &gone, gone, thinned_steps, pin: Some(pin) })
    }
}
