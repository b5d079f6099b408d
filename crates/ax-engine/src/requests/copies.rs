//! Turns what a client uploaded for `spec.copies` into a new run's home folder.

use std::path::Path;
use std::sync::Arc;

use ax_core::event::Creation;
use ax_core::resource::Name;
use ax_core::spec::{HOME, Profile};
use ax_host::{FileStore, Pin};

use crate::error::{Error, Result, blocking};

/// Builds the home folder's snapshot. The caller keeps the pin until the run is committed.
pub async fn seed(files: &Arc<FileStore>, name: &Name, creation: &mut Creation) -> Result<Option<Pin>> {
    if creation.spec.profile.copies.is_empty() {
        return Ok(None);
    }
    let (mut home, _hold) = (ax_snapshot::empty(), files.hold());
    for (index, copy) in creation.spec.profile.copies.iter().enumerate() {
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
    forget_snapshots(&mut creation.spec.profile);
    creation.files.insert(HOME.into(), home);
    Ok(Some(files.pin(&name.atespace, home)))
}

/// Removes the snapshots from `copies`, so that applying a spec again changes nothing even if the copied files differ.
pub(crate) fn forget_snapshots(profile: &mut Profile) {
    profile.copies.iter_mut().for_each(|copy| copy.snapshot = None);
}
