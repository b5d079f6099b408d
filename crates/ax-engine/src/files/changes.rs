//! Compares the workspaces of runs, and syncs a run with a user's folder.

mod base;
mod push;

use std::path::{Path, PathBuf};

use ax_core::event::Event;
use ax_core::id::{Seq, SnapshotId};
use ax_core::spec::{ROOT, WORKSPACE};
use ax_core::state::State;
use ax_host::Pin;
use ax_image::Image;
use ax_snapshot::{Comparison, ImageRoot, Space, StoredChange, UserEdits, empty};
use ax_store::Record;

use self::base::Place;
pub use self::base::Receipt;
pub use self::push::{Edits, Push, Pushed};
use super::RunFiles;
use crate::error::{Error, Result, blocking};
use crate::hosts::{start_folder, volumes, working_folder};
use crate::snapshots;

/// What ax writes into a sandbox's root as it starts. A comparison has these only if it is asked for them by name.
const OWN_FILES: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf"];

/// One workspace of a run, or a folder in one, at one point of its log.
pub struct Workspace {
    pub space: Space,
    /// The workspace's path in the sandbox.
    pub path: String,
    pub first: SnapshotId,
    pub now: SnapshotId,
    /// The last snapshot that it shared with the user's folder, or else `first`.
    pub base: SnapshotId,
    /// The key of the folder that the run was given, or empty.
    pub origin: String,
    pub linked: bool,
    pub belongs: Option<bool>,
    /// One hash for each snapshot that the workspace has had, for use in receipts.
    pub marks: Vec<u64>,
    /// The base before and after each of the folder's pushes.
    pub pushes: Vec<(SnapshotId, SnapshotId)>,
    /// An error if a snapshot has failed, which makes `now` out of date.
    pub saved: Result<()>,
    /// An error while a replay is redoing earlier work, because a pull would then undo that work in the user's folder.
    pub caught_up: Result<()>,
    /// An error if the run works in its root and has left the workspace empty, so that a pull would miss its work.
    pub holds_work: Result<()>,
    place: Place,
    last_pulled: Option<SnapshotId>,
    /// Set for a folder in the volume `/`. Then `first`, `now` and `base` are the changes to the whole root.
    in_root: Option<InRoot>,
    _pin: Pin,
    _base_pin: Option<Pin>,
}

struct InRoot {
    image: Option<Image>,
}

impl Workspace {
    /// Loads a workspace after event `at`, or as it is now if `at` is zero. An empty `path` means the workspace in
    /// which commands start, and `folder` may be empty.
    pub async fn of(access: &RunFiles, record: &Record, at: Seq, path: &str, folder: &str) -> Result<Self> {
        let (state, _pin) = snapshots::state_at(&access.runs, record, at).await?;
        Self::load(access, record, &state, path, folder, false).await
    }

    /// Like [`Self::of`], but only for [`Self::changes`]. `path` may also be a folder of the run's image.
    pub async fn to_compare(access: &RunFiles, record: &Record, at: Seq, path: &str, folder: &str) -> Result<Self> {
        let (state, _pin) = snapshots::state_at(&access.runs, record, at).await?;
        let path = if path.is_empty() { start_folder(&state) } else { path.into() };
        let mut workspace = Self::load(access, record, &state, &path, folder, true).await?;
        workspace.space = workspace.space.with_unstored_objects();
        if let Some(in_root) = &mut workspace.in_root {
            in_root.image = access.image_of(record, &state).await?;
        }
        Ok(workspace)
    }

    /// The caller has pinned the state's files.
    async fn load(
        access: &RunFiles,
        record: &Record,
        state: &State,
        asked: &str,
        folder: &str,
        reaches_root: bool,
    ) -> Result<Self> {
        let (mut files, cwd) = (volumes(state), working_folder(state));
        let path = if asked.is_empty() { cwd.clone() } else { format!("/{}", asked.trim_matches('/')) };
        let has_own_workspace = state.system.as_ref().is_some_and(|system| system.has_own_workspace);
        // A Workspace that is not bound yet has no changes.
        if !(reaches_root && has_own_workspace && cwd == WORKSPACE) {
            files.entry(cwd.clone()).or_insert_with(empty);
        }
        let only_compared = |folder: &str| {
            let name = &record.name;
            Error::Invalid(format!(
                "{folder} is in the root of {name}, and not a workspace, so it cannot be pulled; use \
                 `ax diff {name} --workspace {folder} | git apply` or `ax cp {name}:{folder} .`"
            ))
        };
        let holder = files.iter().rfind(|(volume, _)| Path::new(&path).starts_with(volume));
        let Some((volume, &whole)) = holder else {
            let known = files.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(Error::NotFound(format!(
                "{} has no workspace at {path}; its files are in {known}",
                record.name
            )));
        };
        let in_root = (volume == ROOT).then_some(InRoot { image: None });
        if in_root.is_some() && !reaches_root {
            return Err(only_compared(&path));
        }
        let start = start_folder(state);
        let works_in_root = super::volume_of(&volumes(state), Path::new(&start)).is_ok_and(|found| found.0 == ROOT);
        let misses_work = works_in_root && whole == empty() && (asked.is_empty() || path == start);
        let (space, _pin) = (
            access.store.space(&record.name.atespace),
            access.store.space(&record.name.atespace).lease(state.needed_snapshots()),
        );
        let below = if in_root.is_some() { String::new() } else { path[volume.len()..].to_owned() };
        let first = state.first_files.get(volume).copied().unwrap_or_else(empty);
        let place = Place { volume: volume.clone(), below: below.clone(), first, now: whole };
        let reader = space.clone();
        let (first, now) =
            blocking(move || Ok::<_, Error>((part(&reader, first, &below)?, part(&reader, whole, &below)?))).await?;
        if first.is_none() && now.is_none() {
            return Err(Error::NotFound(format!("{} has no folder {path}", record.name)));
        }
        let (first, now) = (first.unwrap_or_else(empty), now.unwrap_or_else(empty));
        Ok(Self {
            space,
            base: state.folders.base(folder, &path).unwrap_or(first),
            origin: state.folders.origin().into(),
            linked: state.folders.is_linked(folder),
            belongs: state.folders.belong_in(folder),
            marks: Vec::new(),
            pushes: Vec::new(),
            saved: snapshots::check_saved(&record.name, state),
            caught_up: state.recording().and_then(|recording| recording.rolled_back_after()).map_or(Ok(()), |seq| {
                Err(Error::Conflict(format!(
                    "{}: a replay rolled its files back and has not caught up; pull once it has made a new model call \
                     or has finished, or get its earlier work from `ax diff --at {seq}`",
                    record.name
                )))
            }),
            holds_work: if misses_work { Err(only_compared(&start)) } else { Ok(()) },
            place,
            last_pulled: state.folders.last_pulled,
            in_root,
            _base_pin: None,
            _pin,
            path,
            first,
            now,
        })
    }

    /// The workspace in which commands start, with the files that were logged last.
    async fn as_logged(access: &RunFiles, record: &Record, folder: &str) -> Result<Self> {
        let record = access.runs.reread(record).await?;
        Self::of(access, &record, record.last_seq, "", folder).await
    }

    /// Recomputes `base` from the receipts of all that the folder has pulled from this run and from related forks.
    pub async fn with_receipts(
        mut self,
        access: &RunFiles,
        record: &Record,
        folder: &str,
        mut receipts: Vec<Receipt>,
    ) -> Result<Self> {
        if folder.is_empty() || self.in_root.is_some() {
            return Ok(self);
        }
        receipts.retain(|receipt| receipt.workspace == self.path);
        let history = self.place.history(&*access.runs.store, record.id, folder).await?;
        (self.marks, self.pushes) = (history.marks(), history.pushes());
        let (_pin, gone) = snapshots::pin_kept(&access.runs, record, Place::received(&history, &receipts)).await?;
        if gone.iter().any(|volume| *volume != self.place.now) {
            let name = &record.name;
            return Err(Error::Conflict(format!(
                "{name} no longer has the files that it has in common with this folder, because its history was thinned; \
                 pull into a fresh copy of your project, or take the changes from `ax diff {name}`"
            )));
        }
        let (place, space, first, _hold) = (self.place.clone(), self.space.clone(), self.first, access.store.hold());
        self.base = blocking(move || place.base(&space, first, &history, &receipts)).await?;
        self._base_pin = Some(access.store.pin(&record.name.atespace, self.base));
        Ok(self)
    }

    /// The snapshot that has the user's git repositories as they were last sent.
    pub fn last_sent(&self) -> SnapshotId {
        self.pushes.last().map_or(self.first, |(_, after)| *after)
    }

    /// Marks the changes that would remove the user's own work, from before the run or since.
    pub fn protect_users_work(&self, changes: &mut [StoredChange]) -> Result<()> {
        // The repository may begin above the workspace.
        let Place { first, now, below, .. } = &self.place;
        self.space.protect_uncommitted(*first, *now, Path::new(below.trim_start_matches('/')), changes)?;
        Ok(UserEdits::of(&self.space, &self.pushes)?.protect(&self.space, changes)?)
    }

    /// Returns the changes to `new` from the base, or from `other` if that is given. Any `paths` limit the comparison.
    pub async fn changes(&self, other: Option<&Self>, new: SnapshotId, paths: Vec<PathBuf>) -> Result<Comparison> {
        self.compare(other, new, paths, false).await
    }

    /// Like [`Self::changes`]. With `everything`, ignored files and changes of permissions are included.
    pub async fn compare(
        &self,
        other: Option<&Self>,
        new: SnapshotId,
        paths: Vec<PathBuf>,
        everything: bool,
    ) -> Result<Comparison> {
        let (space, workspace) = (self.space.clone(), self.path.clone());
        let (first, old) = other.map_or((self.first, self.base), |other| (other.now, other.now));
        let old_side = other.unwrap_or(self);
        let sides =
            (self.in_root.is_some() || old_side.in_root.is_some()).then(|| [old_side.root(old), self.root(new)]);
        let is_in_root = sides.is_some();
        blocking(move || {
            let [first, old, new] = match sides {
                None => [first, old, new],
                Some(sides) => {
                    let excerpts =
                        space.excerpts(sides.each_ref().map(|(root, path)| (root, path.as_path())), &paths)?;
                    let [old, new] = excerpts.ok_or_else(|| {
                        Error::NotFound(format!(
                            "there is no folder {workspace}; for a file, write `ax diff REF --workspace FOLDER FILE`"
                        ))
                    })?;
                    [old, old, new]
                }
            };
            for path in &paths {
                if !(space.has(new, path)? || space.has(old, path)? || space.has(first, path)?) {
                    return Err(Error::NotFound(format!("{path:?} is not a run, nor a file or folder in {workspace}")));
                }
            }
            let mut found =
                if everything { space.compare_everything(first, old, new) } else { space.compare(first, old, new) }?;
            if is_in_root {
                found.changes.retain(|change| {
                    let whole = Path::new(&workspace).join(&change.path);
                    paths.contains(&change.path) || !OWN_FILES.iter().any(|own| whole.as_path() == Path::new(own))
                });
            }
            if !paths.is_empty() {
                found.changes.retain(|change| paths.iter().any(|path| change.is_within(path)));
                found
                    .newly_ignored
                    .retain(|ignored| paths.iter().any(|path| ignored.starts_with(path) || path.starts_with(ignored)));
            }
            Ok(found)
        })
        .await
    }

    /// Returns one of its snapshots as a root, and the workspace's path in that.
    fn root(&self, changes: SnapshotId) -> (ImageRoot, PathBuf) {
        let layers = self.in_root.iter().flat_map(|root| &root.image).flat_map(|image| image.layers.clone()).collect();
        let path = if self.in_root.is_some() { &self.path } else { ROOT };
        (ImageRoot { space: self.space.clone(), layers, changes }, path.into())
    }

    /// Pins the snapshot of the volume in which the workspace had the files `pulled`. The run may have gone on since.
    async fn volume_with(
        &self,
        access: &RunFiles,
        record: &Record,
        pulled: SnapshotId,
    ) -> Result<Option<(SnapshotId, Pin)>> {
        let candidates = match pulled == self.now {
            true => vec![self.place.now],
            false if self.place.below.is_empty() => vec![pulled],
            false => self.place.history(&*access.runs.store, record.id, "").await?.snapshots().to_vec(),
        };
        let (space, below) = (self.space.clone(), self.place.below.clone());
        blocking(move || {
            for volume in candidates.into_iter().rev() {
                if let Some(pin) = space.lease_if_stored(volume)?
                    && part(&space, volume, &below)?.unwrap_or_else(empty) == pulled
                {
                    return Ok(Some((volume, pin)));
                }
            }
            Ok::<_, Error>(None)
        })
        .await
    }

    /// Logs that the changes in `shared`, from the files `pulled`, are now in both the user's folder and the workspace.
    pub async fn settle(
        &self,
        access: &RunFiles,
        record: &Record,
        folder: &str,
        (pulled, shared): (SnapshotId, Vec<StoredChange>),
        receipt: String,
    ) -> Result<()> {
        // The folder's receipt refers to that volume even if nothing was merged, so the log has to keep it.
        let (pulled, _pin) = self.volume_with(access, record, pulled).await?.unzip();
        let is_kept = pulled.is_none_or(|volume| volume == self.place.first || Some(volume) == self.last_pulled);
        if shared.is_empty() && self.linked && is_kept {
            return Ok(());
        }
        let (space, base, _hold) = (self.space.clone(), self.base, access.store.hold());
        let base = blocking(move || space.with_changes(base, &shared)).await?;
        let (folder, workspace) = (folder.into(), self.path.clone());
        let synced = Event::Synced { folder, workspace, base, before: None, receipt, pulled };
        access.runs.open(record).decide(|state| state.check_alive().map(|()| vec![synced])).await.map(drop)
    }
}

/// The folder at `below` in a snapshot, as a snapshot.
fn part(space: &Space, whole: SnapshotId, below: &str) -> Result<Option<SnapshotId>> {
    let below = Path::new(below.trim_start_matches('/'));
    let (Some(parent), Some(name)) = (below.parent(), below.file_name()) else {
        return Ok((below == Path::new("")).then_some(whole));
    };
    Ok(space.subfolders(whole, parent)?.into_iter().find(|(found, _)| found == name).map(|(_, folder)| folder))
}
