//! The record of one pull, and what it says about other folders than the one that was pulled into.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use ax_proto::v1::Receipt;
use ax_snapshot::Journal;
use serde::{Deserialize, Serialize};

use super::{bytes_of, identity, path_of, state};

/// The file with a folder's records, oldest first.
pub(super) const PULLS: &str = "pulls.json";
/// The folder with a journal for each pull that can be undone.
pub(super) const JOURNALS: &str = "journals";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Status {
    Merging,
    /// The pull wrote files, and its journal has what they replaced.
    Undoable,
    WroteNothing,
    Undoing,
    /// The pull was undone, or is too old to be undone.
    Closed,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub(super) id: String,
    /// The run, as `KIND/NAME`.
    pub(super) run: String,
    #[serde(rename = "stage")]
    pub(super) status: Status,
    pub(super) workspace: String,
    pub(super) history: Vec<u64>,
    /// If this is set, the pull merged everything except `paths`. Otherwise it merged only those.
    pub(super) all_but: bool,
    pub(super) paths: Vec<Vec<u8>>,
    /// Some of the files that it wrote, by which a copy of the folder is known to have this pull.
    #[serde(default)]
    pub(super) stamps: Vec<(Vec<u8>, u64)>,
    /// The paths that it wrote in another folder, where this one has only some of the written files.
    #[serde(default)]
    pub(super) uncertain: Vec<Vec<u8>>,
    pub(super) started: Option<SystemTime>,
}

impl Record {
    pub(super) fn receipt(&self) -> Receipt {
        Receipt {
            id: self.id.clone(),
            workspace: self.workspace.clone(),
            history: self.history.clone(),
            all_but: self.all_but,
            paths: self.paths.clone(),
            within: Vec::new(),
        }
    }

    /// Translates this pull into `from` to a receipt for the folder `to`, which is above or below `from`.
    pub(super) fn receipt_for(&self, from: &Path, to: &Path) -> Option<Receipt> {
        let (workspace, paths) = (Path::new(&self.workspace), self.paths.iter().map(|path| path_of(path)));
        if let Ok(down) = to.strip_prefix(from) {
            let paths = paths.filter_map(|path| path.strip_prefix(down).ok()).map(bytes_of).collect();
            return Some(Receipt { workspace: workspace.join(down).to_str()?.into(), paths, ..self.receipt() });
        }
        let within = from.strip_prefix(to).ok().filter(|within| workspace.ends_with(within))?;
        Some(Receipt {
            workspace: workspace.ancestors().nth(within.iter().count())?.to_str()?.into(),
            paths: paths.map(|path| bytes_of(&within.join(path))).collect(),
            within: bytes_of(within),
            ..self.receipt()
        })
    }
}

/// Reads the records in `home`, and narrows each to what `folder` has of that pull.
///
/// A written file with its exact time, as `cp -a` keeps it, shows that the folder has that pull and all earlier ones. A
/// written file with its exact contents shows only that the folder has that file.
pub(super) fn found_in(folder: &Path, home: &Path) -> Result<Vec<Record>> {
    let mut pulls: Vec<Record> = state::read(&home.join(PULLS))?;
    let is_here = |(path, stamp): &(Vec<u8>, u64)| identity::stamp(folder, path_of(path)) == Some(*stamp);
    let certain = pulls.iter().rposition(|pull| pull.stamps.iter().any(is_here)).map_or(0, |last| last + 1);
    for pull in &mut pulls[certain..] {
        // Only recent pulls have a journal. For older ones, the merge itself has to notice what the folder has.
        let found = Journal::open(&home.join(JOURNALS).join(&pull.id)).and_then(|journal| journal.compare_with(folder));
        let to_bytes = |paths: Vec<PathBuf>| paths.iter().map(|path| bytes_of(path)).collect();
        [pull.paths, pull.uncertain] = found.unwrap_or_default().map(to_bytes);
        (pull.all_but, pull.stamps) = (false, Vec::new());
        if pull.paths.is_empty() {
            pull.history.clear();
        }
    }
    Ok(pulls)
}

/// Returns the pulls that `folder` has because it was copied from another folder after them.
pub(super) fn inherited(folder: &Path) -> Result<Vec<Record>> {
    let mut all = Vec::<Record>::new();
    for key in identity::keys()? {
        let mut pulls = found_in(folder, &state::path(&key)?)?;
        pulls.retain(|pull| !pull.history.is_empty() && all.iter().all(|known| known.id != pull.id));
        all.extend(pulls.into_iter().map(|pull| Record { status: Status::Closed, ..pull }));
    }
    Ok(all)
}
