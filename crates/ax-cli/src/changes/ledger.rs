//! The pulls into one folder: what each merged, so that no change comes twice, and what it replaced, for `--undo`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use ax_config::home::create_private;
use ax_proto::v1::Receipt;
use ax_proto::v1::pull_response::Start;
use ax_snapshot::{Destination, Fate, Journal, Merged, Merger};

use super::identity::Identity;
use super::record::{self, JOURNALS, PULLS, Record, Status};
use super::{Folder, bytes_of, identity, path_of, state};
use crate::client::random_id;

/// How many pulls can be undone, one after the other.
const UNDOABLE: usize = 10;
/// Requests carry every receipt. Where an older one has been dropped, the run's own log stands in for it.
const RECEIPT_BYTES: usize = 1 << 20;
const MOST_STAMPS: usize = 16;
/// The file with the identity of the folder that the records describe.
const IDENTITY: &str = "identity.json";

/// While this is held, no other pull or push works on the folder, or on one above or below it.
pub(crate) struct Ledger {
    folder: PathBuf,
    home: PathBuf,
    /// The pulls into this folder, oldest first.
    pulls: Vec<Record>,
    /// The receipts of pulls into the folders above and below this one, with paths relative to this one.
    related: Vec<Receipt>,
    _lock: File,
    tree_locks: Vec<File>,
}

/// Returns the folders above and below `folder` that have a ledger.
fn overlapping(folder: &Path) -> Result<Vec<Folder>> {
    let mut all = identity::folders_with(&[PULLS])?;
    all.retain(|other| other.path.starts_with(folder) != folder.starts_with(&other.path));
    Ok(all)
}

/// Takes a shared lock for each folder above `folder`, from the top down, and then an exclusive one for `folder`.
async fn lock_tree(folder: &Path) -> Result<Vec<File>> {
    let mut locks = Vec::new();
    for place in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
        locks.push(state::lock(&state::path("locks")?.join(identity::key_of_path(place)), place == folder).await?);
    }
    Ok(locks)
}

impl Ledger {
    pub(crate) async fn open(folder: &Folder) -> Result<Self> {
        let (tree_locks, mut related) = (lock_tree(&folder.path).await?, Vec::new());
        for other in overlapping(&folder.path)? {
            // Only one ledger is locked at a time, so that two commands cannot wait for each other.
            let ledger = Self::lock(&other).await?;
            related.extend(ledger.pulls.iter().filter_map(|pull| pull.receipt_for(&other.path, &folder.path)));
        }
        Ok(Self { related, tree_locks, ..Self::lock(folder).await? })
    }

    /// Waits for the folder's lock, and works out how far a pull got that was cut off.
    async fn lock(folder: &Folder) -> Result<Self> {
        let home = state::path(&folder.key)?;
        let (_lock, file) = (state::lock(&home, true).await?, home.join(PULLS));
        let (recorded, identity) =
            (state::read::<Option<Identity>>(&home.join(IDENTITY))?, identity::identity_of(&folder.path));
        if !file.exists() {
            state::write(&file, &record::inherited(&folder.path)?)?;
        } else if recorded.is_some() && recorded != identity {
            // A new clone or a restored backup has taken the folder's place, and may lack what was pulled.
            state::write(&file, &record::found_in(&folder.path, &home)?)?;
        }
        if recorded != identity {
            state::write(&home.join(IDENTITY), &identity)?;
        }
        let (pulls, related, tree_locks) = (state::read(&file)?, Vec::new(), Vec::new());
        let mut ledger = Self { folder: folder.path.clone(), pulls, related, home, _lock, tree_locks };
        if ledger.pulls.last().is_some_and(|pull| pull.status == Status::Merging) {
            let merged = ledger.journal(ledger.pulls.len() - 1)?.recover(&folder.path)?;
            ledger.finish(false, merged.iter().map(PathBuf::as_path))?;
        }
        Ok(ledger)
    }

    pub(crate) fn receipts(&self) -> Result<Vec<Receipt>> {
        if self.pulls.iter().any(|pull| pull.status == Status::Undoing) {
            bail!("an undo in {} was cut off; finish it with `ax pull --undo`", self.folder.display());
        }
        Ok(self.related.iter().cloned().chain(self.pulls.iter().map(Record::receipt)).collect())
    }

    /// Returns the paths at which the folder may or may not have had the changes of the run that `start` describes.
    pub(super) fn uncertain_paths(&self, start: &Start) -> HashSet<PathBuf> {
        // Runs that share more than their first files are the same run, or forks.
        let is_related = |workspace: &str, history: &[u64]| {
            workspace == start.workspace && history.get(1).is_some_and(|mark| start.history.get(1) == Some(mark))
        };
        let mut paths = HashSet::new();
        // A pull into a folder above or below this one explains why it has only some of the files.
        let is_explained = self.related.iter().any(|receipt| is_related(&receipt.workspace, &receipt.history));
        for pull in self.pulls.iter().filter(|pull| !is_explained && is_related(&pull.workspace, &pull.history)) {
            paths.retain(|path| pull.paths.contains(path) == pull.all_but);
            paths.extend(pull.uncertain.iter().cloned());
        }
        paths.iter().map(|path| path_of(path).into()).collect()
    }

    /// Starts a pull, and returns the id of its receipt and its journal.
    pub(super) fn begin(&mut self, run: String, start: &Start) -> Result<(String, Journal)> {
        let (id, workspace, history) = (random_id(), start.workspace.clone(), start.history.clone());
        self.pulls.push(Record {
            id: id.clone(),
            run,
            status: Status::Merging,
            workspace,
            history,
            all_but: false,
            paths: Vec::new(),
            stamps: Vec::new(),
            uncertain: Vec::new(),
            started: Some(SystemTime::now()),
        });
        let journal = self.journal(self.pulls.len() - 1)?;
        self.save().map(|()| (id, journal))
    }

    /// Notes the files that the pull has written.
    pub(super) fn stamp<'a>(&mut self, written: impl Iterator<Item = &'a Path>) {
        let stamps = written.filter_map(|path| Some((bytes_of(path), identity::stamp(&self.folder, path)?)));
        if let Some(pull) = self.pulls.last_mut() {
            pull.stamps = stamps.take(MOST_STAMPS).collect();
        }
    }

    /// Ends the pull, which merged all but `paths`, or only those.
    pub(super) fn finish<'a>(&mut self, all_but: bool, paths: impl Iterator<Item = &'a Path>) -> Result<()> {
        let last = self.pulls.len() - 1;
        let status = if self.journal(last)?.has_replacements()? { Status::Undoable } else { Status::WroteNothing };
        let pull = &mut self.pulls[last];
        (pull.status, pull.all_but, pull.paths) = (status, all_but, paths.map(bytes_of).collect());

        let (mut undoable, mut bytes) = (0, 0);
        self.pulls.reverse();
        self.pulls.retain_mut(|pull| {
            undoable += usize::from(pull.status == Status::Undoable);
            if undoable > UNDOABLE {
                pull.status = Status::Closed;
            }
            bytes += 8 * pull.history.len() + pull.paths.iter().map(Vec::len).sum::<usize>() + pull.id.len();
            // A receipt without a history is all that says that a logged pull was undone.
            bytes <= RECEIPT_BYTES || pull.status == Status::Undoable || pull.history.is_empty()
        });
        self.pulls.reverse();
        self.save()
    }

    /// Returns the index and the run of the pull that [`Self::undo`] would take back.
    pub(super) fn last_undoable(&self) -> Option<(usize, &str)> {
        let index = self.pulls.iter().rposition(|pull| matches!(pull.status, Status::Undoable | Status::Undoing))?;
        Some((index, &self.pulls[index].run))
    }

    /// Puts back what a pull replaced. The changes that this removes are offered again by the next pull.
    pub(super) async fn undo(mut self, index: usize) -> Result<Vec<Fate>> {
        let root = File::open(&self.folder).with_context(|| format!("cannot write in {}", self.folder.display()))?;
        self.pulls[index].status = Status::Undoing;
        self.save()?;
        let fates = self.journal(index)?.undo(&Merger::new(root.into(), &[], Destination::User))?;
        if fates.iter().any(|(_, fate)| fate.is_err()) {
            // The saved files are still needed.
            self.pulls[index].status = Status::Undoable;
        } else {
            self.pulls[index].status = Status::Closed;
        }
        let kept = fates.iter().filter(|(_, fate)| matches!(fate, Ok(Merged::Conflict(_)) | Err(_)));
        let kept: HashSet<_> = kept.map(|(change, _)| bytes_of(&change.path)).collect();
        let (pull, later) = self.pulls[index..].split_first_mut().context("the pull is not in the ledger")?;
        pull.paths = kept.into_iter().filter(|path| pull.paths.contains(path) != pull.all_but).collect();
        pull.all_but = false;
        if pull.paths.is_empty() {
            pull.history.clear();
        }
        // These found nothing to write only because of the pull that is now undone.
        for pull in later.iter_mut().filter(|pull| pull.status == Status::WroteNothing) {
            (pull.status, pull.history, pull.paths) = (Status::Closed, Vec::new(), Vec::new());
        }
        self.save()?;
        let undone = fates.iter().filter(|(_, fate)| !matches!(fate, Ok(Merged::Conflict(_)) | Err(_)));
        let undone: Vec<_> = undone.map(|(change, _)| self.folder.join(&change.path)).collect();
        let (others, started) = (overlapping(&self.folder)?, self.pulls[index].started);
        let _tree_locks = std::mem::take(&mut self.tree_locks);
        drop(self);
        for other in others {
            Self::lock(&other).await?.forget(&undone, started)?;
        }
        Ok(fates)
    }

    /// Removes files from the receipts of later pulls, which skipped them only because an overlapping folder had them.
    fn forget(&mut self, undone: &[PathBuf], since: Option<SystemTime>) -> Result<()> {
        let undone: HashSet<_> =
            undone.iter().filter_map(|path| path.strip_prefix(&self.folder).ok()).map(bytes_of).collect();
        for pull in self.pulls.iter_mut().filter(|pull| pull.started > since) {
            pull.paths.retain(|path| !undone.contains(path));
            if pull.all_but {
                pull.paths.extend(undone.iter().cloned());
            }
        }
        state::write(&self.home.join(PULLS), &self.pulls)
    }

    fn journal(&self, index: usize) -> Result<Journal> {
        let folder = self.home.join(JOURNALS).join(&self.pulls[index].id);
        create_private(&folder)?;
        Ok(Journal::open(&folder)?)
    }

    /// Writes the records, and then removes the journals that none of them needs.
    fn save(&self) -> Result<()> {
        state::write(&self.home.join(PULLS), &self.pulls)?;
        let is_needed = |pull: &&Record| !matches!(pull.status, Status::WroteNothing | Status::Closed);
        for journal in fs::read_dir(self.home.join(JOURNALS))? {
            let journal = journal?;
            if !self.pulls.iter().filter(is_needed).any(|pull| *pull.id == *journal.file_name()) {
                fs::remove_dir_all(journal.path())?;
            }
        }
        Ok(())
    }
}
