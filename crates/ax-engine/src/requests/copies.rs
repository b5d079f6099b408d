//! Lays what a client uploaded for `spec.copies` over the home folder of a new run or a fork.

use std::path::Path;
use std::sync::Arc;

use ax_core::event::{self, Creation, Entry, Event};
use ax_core::id::{Seq, SnapshotId};
use ax_core::resource::Name;
use ax_core::spec::{HOME, HostCopy, Profile};
use ax_host::{FileStore, Pin};
use ax_store::Record;

use super::Requests;
use crate::clock::now;
use crate::error::{Error, Result, blocking};

/// The pin has to last until the run is committed.
pub async fn seed(files: &Arc<FileStore>, name: &Name, creation: &mut Creation) -> Result<Option<Pin>> {
    if creation.spec.profile.copies.is_empty() {
        return Ok(None);
    }
    let _hold = files.hold();
    let home = lay(files, name, creation.files.get(HOME).copied(), &creation.spec.profile.copies).await?;
    forget_snapshots(&mut creation.spec.profile);
    creation.files.insert(HOME.into(), home);
    Ok(Some(files.pin(&name.atespace, home)))
}

impl Requests {
    /// Gives `forked` the home folder that the fork `name` would start on, with `copies` laid over it. The pin has to
    /// last until the fork is committed.
    pub(super) async fn copy_into_fork(
        &self,
        name: &Name,
        (source, seq): (&Record, Seq),
        forked: &mut event::Fork,
        copies: &[HostCopy],
    ) -> Result<Option<Pin>> {
        if copies.is_empty() {
            return Ok(None);
        }
        let _hold = self.files.hold();
        let mut state = self.runs.fold(source.id, seq).await?;
        state.apply(&Entry { seq: seq.next(), time: now(), by: None, event: Event::Forked(Box::new(forked.clone())) });
        let home = lay(&self.files, name, state.files_to_start_on().get(HOME).copied(), copies).await?;
        forked.home = Some(home);
        Ok(Some(self.files.pin(&name.atespace, home)))
    }
}

/// Stores `home` with the copies in it. The caller has a hold.
async fn lay(files: &FileStore, name: &Name, home: Option<SnapshotId>, copies: &[HostCopy]) -> Result<SnapshotId> {
    let mut home = home.unwrap_or_else(ax_snapshot::empty);
    for (index, copy) in copies.iter().enumerate() {
        let wrong = |why: &str| Error::Invalid(format!("{name}: spec.copies[{index}]: {why}"));
        let to = Path::new(&copy.to).strip_prefix(HOME).map_err(|_| wrong("it is not in the home folder"))?.to_owned();
        let space = files.space(&name.atespace);
        let added = match (copy.text.clone(), copy.snapshot) {
            (Some(text), _) => blocking(move || space.from_files(home, &[(to, text.into())])).await,
            (None, Some(snapshot)) => blocking(move || space.with_copy(home, &to, snapshot)).await,
            (None, None) => return Err(wrong("it has no snapshot; `ax apply` and --copy upload the path")),
        };
        home = added.map_err(|why| wrong(&why.to_string()))?;
    }
    Ok(home)
}

/// A run's spec says only what was asked for, so applying it again changes nothing, whatever the paths hold by then.
pub(crate) fn forget_snapshots(profile: &mut Profile) {
    profile.copies.iter_mut().for_each(|copy| copy.snapshot = None);
}
