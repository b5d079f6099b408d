//! Reads and writes the files of runs for clients.

pub mod changes;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use ax_core::event::Files;
use ax_core::id::{ObjectId, Seq};
use ax_core::resource::Kind;
use ax_core::spec::ROOT;
use ax_core::state::State;
use ax_core::summary::Phase;
use ax_host::FileStore;
use ax_image::Image;
use ax_snapshot::{ImageRoot, Item, empty};
use ax_store::Record;

use crate::error::{Error, Result, blocking};
use crate::hosts::{Hosts, Plan, start_folder, volumes};
use crate::run::{Run, Runs};
use crate::snapshots;

pub struct RunFiles {
    pub(crate) runs: Arc<Runs>,
    pub(crate) store: Arc<FileStore>,
    pub(crate) hosts: Arc<Hosts>,
}

/// What to read of a run's files.
pub struct Read {
    /// The event after which to read, or zero for the current files.
    pub at: Seq,
    /// An absolute path, or one relative to the folder in which commands start.
    pub path: Vec<u8>,
    /// Whether to list only the folder's entries, without their contents.
    pub listing: bool,
}

impl RunFiles {
    /// Calls `send` with each item, on a thread where it may block.
    pub async fn read(
        &self,
        record: &Record,
        read: Read,
        send: impl Fn(Item) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let (state, _pin) = snapshots::state_at(&self.runs, record, read.at).await?;
        snapshots::check_saved(&record.name, &state)?;
        let (files, path) = (volumes(&state), absolute(&state, &read.path));
        let (space, shown) = (self.store.space(&record.name.atespace), path.clone());
        let (changes, is_in_root) =
            (files.get(ROOT).copied().unwrap_or_else(empty), volume_of(&files, &path)?.0 == ROOT);
        let root = ImageRoot { space, layers: Vec::new(), changes };
        // As in the sandbox, `/bin/` and `/bin/.` name the folder that the link `/bin` leads to.
        let follows_last = read.listing || read.path.ends_with(b"/") || read.path.ends_with(b"/.");
        // What the run wrote can be read even if its image is no longer to be had.
        let (own, file) = (root.clone(), path.clone());
        let needs_image = is_in_root && (follows_last || !blocking(move || own.has_own_file(&file)).await?);
        let image = if needs_image { self.image_of(record, &state).await? } else { None };
        let reading = move || {
            let root = ImageRoot { layers: image.iter().flat_map(|image| image.layers.clone()).collect(), ..root };
            let path = if needs_image { root.resolve(&path, follows_last, &mounts(&files))? } else { path };
            if read.listing { list(&root, &files, &path, &send) } else { walk(&root, &files, &path, &send) }
        };
        blocking(reading).await.map_err(|error| match error {
            Error::NotFound(_) => Error::NotFound(format!("{} has no file {}", record.name, shown.display())),
            other => other,
        })
    }

    /// Returns the run's image, if it has one. This server pulls it if need be.
    async fn image_of(&self, record: &Record, state: &State) -> Result<Option<Image>> {
        self.hosts.images.for_host(&Plan::of(&record.name, state).host, |_| ()).await
    }

    /// Waits until the run can be written to, and returns how many bytes its disk limit allows.
    pub async fn room_to_write(&self, run: &Arc<Run>) -> Result<u64> {
        if run.name.kind != Kind::Sandbox {
            until_writable(run).await?;
        }
        Ok(self.hosts.disk_limit(&*run.lock().await?))
    }

    /// Copies a tree into a run as `cp -r` would, and logs its files. `items` must not wait for a client, since the
    /// run's files are locked meanwhile.
    pub async fn write(
        &self,
        run: &Arc<Run>,
        user: &str,
        path: &[u8],
        name: OsString,
        items: impl Iterator<Item = Result<Item, ax_host::Error>> + Send + 'static,
    ) -> Result<()> {
        until_writable(run).await?;
        let (files, whole) = run.lock().await.map(|log| (volumes(&log), absolute(&log, path)))?;
        // Only the host knows the home folder of each user.
        let given = Path::new(OsStr::from_bytes(path));
        let path = if given.starts_with("~") { given } else { &whole };
        let (_lock, workspace);
        let host = if run.name.kind.is_job() {
            _lock = run.workspace.lock().await;
            run.host()
                .ok_or_else(|| Error::Conflict(format!("{} is not running, so its files cannot change", run.name)))?
        } else {
            volume_of(&files, &whole)?;
            workspace = self.hosts.lock_for_client(run).await?;
            workspace.host.clone()
        };
        let written = host.files_as(user).extract(path, name, items).await;
        run.save_files(&host).await?;
        Ok(written?)
    }
}

/// Resolves `path` against the working folder lexically, without looking at any file.
fn absolute(state: &State, path: &[u8]) -> PathBuf {
    let (path, mut absolute) = (Path::new(OsStr::from_bytes(path)), PathBuf::new());
    let whole = path
        .strip_prefix("~")
        .map_or_else(|_| Path::new(&start_folder(state)).join(path), |below| Path::new(state.home()).join(below));
    for part in whole.components() {
        match part {
            Component::ParentDir => drop(absolute.pop()),
            part => absolute.push(part),
        }
    }
    absolute
}

/// The innermost volume that holds `path`, its snapshot, and the path within it.
fn volume_of<'a>(files: &'a Files, path: &'a Path) -> Result<(&'a str, ObjectId, &'a Path)> {
    files
        .iter()
        .rev()
        .find_map(|(volume, snapshot)| Some((volume.as_str(), *snapshot, path.strip_prefix(volume).ok()?)))
        .ok_or_else(|| {
            let kept: Vec<&str> = files.keys().map(String::as_str).collect();
            Error::Invalid(format!(
                "{} is not among the files that are kept, which are those in {}",
                path.display(),
                kept.join(", ")
            ))
        })
}

/// The volumes that are mounted on the root.
fn mounts(files: &Files) -> Vec<PathBuf> {
    files.keys().filter(|volume| *volume != ROOT).map(PathBuf::from).collect()
}

fn list(root: &ImageRoot, files: &Files, path: &Path, send: &dyn Fn(Item) -> io::Result<()>) -> Result<()> {
    let items = match volume_of(files, path)? {
        (ROOT, ..) => root.list(path),
        (_, snapshot, within) => root.space.list(snapshot, within),
    };
    Ok(items?.into_iter().try_for_each(send)?)
}

/// Sends the tree at `path`, and then the volumes that are mounted below it.
fn walk(root: &ImageRoot, files: &Files, path: &Path, send: &dyn Fn(Item) -> io::Result<()>) -> Result<()> {
    let space = &root.space;
    match volume_of(files, path)? {
        (ROOT, ..) => root.walk(path, &mounts(files), send),
        (_, snapshot, within) => space.walk(snapshot, within, send),
    }?;
    for (volume, snapshot) in files {
        let Some(below) = Path::new(volume).strip_prefix(path).ok().filter(|below| !below.as_os_str().is_empty())
        else {
            continue;
        };
        space.walk(*snapshot, Path::new(""), |mut item| {
            if let Item::Folder { path, .. } | Item::File { path, .. } | Item::Link { path, .. } = &mut item {
                *path = below.components().chain(path.components()).collect();
            }
            send(item)
        })?;
    }
    Ok(())
}

/// Waits until the run's files can be written. A Task shows as running a moment before it has its sandbox.
async fn until_writable(run: &Arc<Run>) -> Result<()> {
    let mut changes = run.changes();
    loop {
        changes.mark_unchanged();
        let log = run.lock().await?;
        if run.name.kind == Kind::Conversation && log.needs_preparation() {
            return Err(Error::Conflict(format!("{} has no files until a turn has prepared its Workspaces", run.name)));
        }
        let is_running = run.name.kind.is_job() && log.summary.status.phase == Phase::Running;
        if !is_running || run.host().is_some() {
            return Ok(());
        }
        drop(log);
        run.runs.node.draining.run_until_cancelled(changes.changed()).await.ok_or(Error::Stopping)?.ok();
    }
}
