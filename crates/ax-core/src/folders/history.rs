//! Works out which of a run's changes a folder already has, from the run's log and the folder's receipts.
//!
//! A run and its forks go through the same snapshots up to the fork, so a receipt for one says something of the others.

use crate::event::{Entry, Event, SandboxEvent};
use crate::id::{Seq, SnapshotId};

/// The snapshots that one volume of a run went through, and its exchanges with one folder.
pub struct History {
    snapshots: Vec<SnapshotId>,
    exchanges: Vec<Exchange>,
}

struct Exchange {
    seq: Seq,
    /// How many snapshots came before it.
    position: usize,
    receipt: String,
    transfer: Transfer,
}

/// What one pull, of any run, merged into the folder.
pub struct Receipt<'a> {
    pub id: &'a str,
    /// The [`History::marks`] of that run at the time.
    pub marks: &'a [u64],
    /// No path was left out.
    pub is_whole: bool,
}

/// One pull or push. Applied in order to a run's first files, these give its merge base with the folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// A pull whose receipt is gone left this snapshot as the merge base.
    Pulled(SnapshotId),
    /// The user's edits led from `before` to `after`.
    Pushed { before: SnapshotId, after: SnapshotId },
    /// The folder has this snapshot of the volume, at the paths that the receipt with this index covers.
    Received { volume: SnapshotId, receipt: usize },
}

impl History {
    pub fn new(first: SnapshotId) -> Self {
        Self { snapshots: vec![first], exchanges: Vec::new() }
    }

    pub fn apply(&mut self, entry: &Entry, volume: &str, folder: &str, workspace: &str) {
        let (seq, event) = (entry.seq, &entry.event);
        let taken = if let Event::SnapshotTaken { files } = event { Some(files) } else { None };
        if let Some(snapshot) = event.files().or(taken).and_then(|files| files.get(volume))
            && self.snapshots.last() != Some(snapshot)
        {
            self.snapshots.push(*snapshot);
        }
        if let Event::Synced { folder: own, workspace: place, base, before, receipt, .. } = event
            && (own.as_str(), place.as_str()) == (folder, workspace)
        {
            let transfer = before.map_or(Transfer::Pulled(*base), |before| Transfer::Pushed { before, after: *base });
            self.exchanges.push(Exchange { seq, position: self.snapshots.len(), receipt: receipt.clone(), transfer });
        }
        if let Event::Sandbox(SandboxEvent::Rewound(rewind)) = event {
            self.take_back_pushes(rewind.to, seq);
        }
    }

    /// Reverses the pushes after `to`, whose edits the rewind at `seq` has removed. Otherwise a pull would take that
    /// for the agent's work and remove the edits from the user's folder too, and no push would send them again.
    fn take_back_pushes(&mut self, to: Seq, seq: Seq) {
        let position = self.snapshots.len();
        let reversed = |exchange: &Exchange| match exchange.transfer {
            Transfer::Pushed { before, after } if exchange.seq > to => {
                let transfer = Transfer::Pushed { before: after, after: before };
                Some(Exchange { seq, position, receipt: String::new(), transfer })
            }
            _ => None,
        };
        // Earlier reversals count as pushes, so they cancel out against the pushes that they reversed.
        let reversals: Vec<_> = self.exchanges.iter().rev().filter_map(reversed).collect();
        self.exchanges.extend(reversals);
    }

    /// Makes `now` the last snapshot. The log may have gone on since that was taken.
    pub fn end_at(&mut self, now: SnapshotId) {
        match self.snapshots.iter().rposition(|snapshot| *snapshot == now) {
            Some(index) => self.snapshots.truncate(index + 1),
            None => self.snapshots.push(now),
        }
    }

    pub fn snapshots(&self) -> &[SnapshotId] {
        &self.snapshots
    }

    /// For each snapshot, a short hash of it and of all before it.
    pub fn marks(&self) -> Vec<u64> {
        let mut hasher = blake3::Hasher::new();
        let mark = |snapshot: &SnapshotId| {
            let hash = hasher.update(&snapshot.0).finalize();
            u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        };
        self.snapshots.iter().map(mark).collect()
    }

    /// What the folder and the run had in common before and after each push.
    pub fn pushes(&self) -> Vec<(SnapshotId, SnapshotId)> {
        let push = |exchange: &Exchange| match exchange.transfer {
            Transfer::Pushed { before, after } => Some((before, after)),
            _ => None,
        };
        self.exchanges.iter().filter_map(push).collect()
    }

    pub fn transfers(&self, receipts: &[Receipt<'_>]) -> Vec<Transfer> {
        let marks = self.marks();
        let shared = |receipt: &Receipt<'_>| marks.iter().zip(receipt.marks).take_while(|(a, b)| a == b).count();
        // A receipt knows more than the log does: the pull may have been undone.
        let has_receipt =
            |id: &str| receipts.iter().any(|receipt| receipt.id == id && shared(receipt) == receipt.marks.len());
        let logged =
            self.exchanges.iter().filter(|exchange| exchange.receipt.is_empty() || !has_receipt(&exchange.receipt));
        let mut transfers: Vec<_> = logged.map(|exchange| (exchange.position, exchange.transfer)).collect();
        for (receipt, position) in receipts.iter().map(shared).enumerate().filter(|(_, position)| *position > 1) {
            transfers.push((position, Transfer::Received { volume: self.snapshots[position - 1], receipt }));
        }
        transfers.sort_by_key(|(position, _)| *position);
        let replaces_all = |(_, transfer): &(usize, Transfer)| match transfer {
            Transfer::Pulled(_) => true,
            Transfer::Pushed { .. } => false,
            Transfer::Received { receipt, .. } => receipts[*receipt].is_whole,
        };
        let start = transfers.iter().rposition(replaces_all).unwrap_or(0);
        transfers[start..].iter().map(|(_, transfer)| *transfer).collect()
    }
}
