//! One try at a snapshot of all volumes of a sandbox whose processes are stopped.

use std::cell::LazyCell;
use std::time::SystemTime;

use ax_core::event::{Files, Outcome};
use ax_snapshot::{Live, Space};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tokio::runtime::Handle;

use crate::backend::Sandbox;
use crate::disk::DiskLimit;
use crate::error::{Error, Result};
use crate::file_store::Upper;

pub(crate) enum Scan {
    Taken(Files),
    /// The files changed during the scan, so the snapshot may be inconsistent. The text gives the cause.
    Disturbed(String),
}

/// Stores all volumes with one commit, unless they pass the disk limit. It blocks.
pub(crate) fn take(
    space: &Space,
    uppers: &mut [Upper],
    sandbox: &dyn Sandbox,
    limit: &DiskLimit,
    is_retry: bool,
) -> Result<Scan> {
    let (moment, runtime) = (SystemTime::now(), Handle::current());
    // Only a large upper folder needs these two. A link that an earlier try has counted may have been made only after it.
    let root = LazyCell::new(|| runtime.block_on(sandbox.open_root()).ok());
    let link_calls = LazyCell::new(|| if is_retry { None } else { runtime.block_on(sandbox.link_calls()) });
    let over_limit = |outcome: Outcome| Error::Conflict(outcome.message);
    let mut used = limit.used_beside(&Vec::from_iter(uppers.iter().map(|upper| upper.layer.upper())));
    let (mut batch, mut files) = (space.batch(), Files::new());
    for Upper { path, layer, .. } in uppers {
        let (flags, within) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        let open_view = &|| openat2((*root).as_ref()?, path.as_str(), flags, Mode::empty(), within).ok();
        let live = Live { moment, room: limit.limit.saturating_sub(used), open_view, link_calls: &|| *link_calls };
        match layer.snapshot_into(&mut batch, &live) {
            Ok(snapshot) => drop(files.insert(path.clone(), snapshot)),
            Err(ax_snapshot::Error::OutOfBounds) => used = u64::MAX,
            // The commit spares the next try from reading the other volumes again.
            Err(changed @ ax_snapshot::Error::Changed(_)) => {
                return Ok(batch.commit().map(|()| Scan::Disturbed(changed.to_string()))?);
            }
            // Passing the limit is the failure to report, whatever else is wrong with the files.
            Err(error) => return Err(limit.measure().map_or_else(over_limit, |_| error.into())),
        }
        used = used.saturating_add(layer.disk_usage());
    }
    limit.check(used).map_err(over_limit)?;
    batch.commit()?;
    Ok(Scan::Taken(files))
}
