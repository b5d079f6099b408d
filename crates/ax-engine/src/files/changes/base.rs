//! What a workspace has in common with a user's folder: the base of the next pull or push.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ax_core::folders::{self, History, Transfer};
use ax_core::id::{RunId, Seq, SnapshotId};
use ax_snapshot::{Space, empty};
use ax_store::Store;

use super::part;
use crate::error::Result;

/// What one pull has brought into a user's folder. The client keeps these, and sends them with each request.
#[derive(Clone)]
pub struct Receipt {
    pub id: String,
    /// The path in the sandbox that was pulled.
    pub workspace: String,
    /// A hash chain over the snapshots that the pulled run had gone through.
    pub history: Vec<u64>,
    /// The paths that were merged or, with `all_but`, those that were not.
    pub paths: Vec<Vec<u8>>,
    pub all_but: bool,
    /// The folder of the workspace that the pull was limited to.
    pub within: Vec<u8>,
}

/// Where a workspace lies in a sandbox.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) volume: String,
    /// The workspace's path in the volume.
    pub(super) below: String,
    /// The volume's first snapshot, and its present one.
    pub(super) first: SnapshotId,
    pub(super) now: SnapshotId,
}

impl Place {
    pub(super) async fn history(&self, store: &dyn Store, run: RunId, folder: &str) -> Result<History> {
        let (mut history, mut seq, path) = (History::new(self.first), Seq(0), format!("{}{}", self.volume, self.below));
        loop {
            let page = store.read(run, seq).await?;
            let Some(last) = page.last() else { break };
            seq = last.seq;
            page.iter().for_each(|entry| history.apply(entry, &self.volume, folder, &path));
        }
        history.end_at(self.now);
        Ok(history)
    }

    /// The snapshots of the volume that the base is worked out from.
    pub(super) fn received(history: &History, receipts: &[Receipt]) -> BTreeSet<SnapshotId> {
        let volume = |transfer| if let Transfer::Received { volume, .. } = transfer { Some(volume) } else { None };
        transfers(history, receipts).into_iter().filter_map(volume).collect()
    }

    /// Stores the base. `first` is the workspace's first snapshot.
    pub(super) fn base(
        &self,
        space: &Space,
        first: SnapshotId,
        history: &History,
        receipts: &[Receipt],
    ) -> Result<SnapshotId> {
        transfers(history, receipts).into_iter().try_fold(first, |base, transfer| {
            Ok(match transfer {
                Transfer::Pulled(base) => base,
                Transfer::Pushed { before, after } => space.with_edits(base, before, after)?,
                Transfer::Received { volume, receipt } => {
                    let (receipt, files) =
                        (&receipts[receipt], part(space, volume, &self.below)?.unwrap_or_else(empty));
                    let paths: HashSet<_> =
                        receipt.paths.iter().map(|path| Path::new(OsStr::from_bytes(path))).collect();
                    let mut changes = space.compare(first, base, files)?.changes;
                    changes.retain(|change| change.path.starts_with(OsStr::from_bytes(&receipt.within)));
                    changes.retain(|change| paths.contains(change.path.as_path()) != receipt.all_but);
                    space.with_changes(base, &changes)?
                }
            })
        })
    }
}

fn transfers(history: &History, receipts: &[Receipt]) -> Vec<Transfer> {
    let summaries: Vec<_> = receipts
        .iter()
        .map(|receipt| folders::Receipt {
            id: &receipt.id,
            marks: &receipt.history,
            is_whole: receipt.all_but && receipt.paths.is_empty() && receipt.within.is_empty(),
        })
        .collect();
    history.transfers(&summaries)
}
