//! A verifier's files: the agent's last, with the hidden copies over them and an empty folder for the reward.

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use ax_core::batch::{self, REWARD_FILE, REWARD_FOLDER};
use ax_core::event::TaskEvent::Scored;
use ax_core::event::{Event, Files, HiddenCopy};
use ax_core::id::{Atespace, SnapshotId};
use ax_core::spec::{ROOT, TMP, WORKSPACE};
use ax_host::{FileStore, Host};
use ax_snapshot::{Item, Space, empty};

use crate::error::{Error, Result, blocking};

const LONGEST_REWARD: usize = 4 << 10;
/// Harbor's other form of a reward. Its scripts exit with 0 whatever they found, so to ignore it would pass every attempt.
const JSON_REWARD_FILE: &str = "reward.json";

/// The name of the one entry of an upload, and whether that is a folder.
fn entry_of(space: &Space, copy: &HiddenCopy) -> Result<(PathBuf, bool)> {
    match space.list(copy.snapshot, Path::new(""))?.pop() {
        Some(Item::Folder { path, .. }) => Ok((path, true)),
        Some(Item::File { path, .. } | Item::Link { path, .. }) => Ok((path, false)),
        _ => Err(Error::Invalid(format!("the copy for {} holds nothing", copy.to))),
    }
}

fn needs_folder(copy: &HiddenCopy) -> Error {
    let to = &copy.to;
    Error::Invalid(format!("without an image a verifier's file cannot go to {to:?}; name a folder, as in /tests/"))
}

/// Refuses a copy that [`lay_out`] would refuse, before any agent has spent time or money. `has_root` tells
/// whether the agent's volumes include `/`.
pub(crate) async fn check_copies(
    space: Space,
    has_root: impl Future<Output = Result<bool>>,
    copies: &[HiddenCopy],
) -> Result<()> {
    let is_in_root = |copy: &&HiddenCopy| {
        let to = Path::new(&copy.to);
        to.parent() == Some(Path::new(ROOT)) && to != Path::new(WORKSPACE) && to != Path::new(TMP)
    };
    let in_root: Vec<HiddenCopy> = copies.iter().filter(is_in_root).cloned().collect();
    if in_root.is_empty() || has_root.await? {
        return Ok(());
    }
    blocking(move || -> Result<()> {
        for copy in &in_root {
            let (_, is_folder) = entry_of(&space, copy)?;
            if !is_folder {
                return Err(needs_folder(copy));
            }
        }
        Ok(())
    })
    .await
}

/// Returns the verifier's volumes, given the agent's. A copy among an image's files is returned to be made later, since
/// only the sandbox knows that image's links and the owners of its folders. The caller keeps a hold on the file store.
pub(crate) fn lay_out(space: &Space, mut files: Files, copies: &[HiddenCopy]) -> Result<(Files, Vec<HiddenCopy>)> {
    let volume_of = |files: &Files, path: &Path| files.keys().rfind(|volume| path.starts_with(volume)).cloned();
    let below = |path: &Path, volume: &str| path.strip_prefix(volume).unwrap_or(path).to_owned();
    // The agent may have left a link or a file where the reward's volume is to be mounted.
    if let Some(volume) = volume_of(&files, Path::new(REWARD_FOLDER)) {
        let cleared = space.with_folders(files[&volume], &[(below(Path::new(REWARD_FOLDER), &volume), empty())])?;
        files.insert(volume, cleared);
    }
    files.insert(REWARD_FOLDER.into(), empty());
    let mut later = Vec::new();
    for copy in copies {
        let (to, (name, is_folder)) = (Path::new(&copy.to), entry_of(space, copy)?);
        let own = if is_folder { Some(to) } else { to.parent().filter(|parent| parent.parent().is_some()) };
        let volume = match (volume_of(&files, to), own) {
            (Some(volume), _) if volume == ROOT => {
                later.push(copy.clone());
                continue;
            }
            (Some(volume), _) => volume,
            (None, Some(folder)) => folder.to_string_lossy().into(),
            (None, None) => return Err(needs_folder(copy)),
        };
        let top = match below(to, &volume) {
            inside if inside.as_os_str().is_empty() => {
                match space.subfolders(copy.snapshot, Path::new(""))?.pop() {
                    Some(folder) => folder.1,
                    // A file goes into the folder, as it does with `cp`.
                    None => space.with_copy(empty(), &name, copy.snapshot)?,
                }
            }
            inside => space.with_copy(empty(), &inside, copy.snapshot)?,
        };
        let base = files.get(&volume).copied().unwrap_or_else(empty);
        files.insert(volume, space.lay(base, Path::new(""), top)?);
    }
    Ok((files, later))
}

/// Makes the copies that [`lay_out`] left, in a sandbox in which nothing runs yet.
pub(crate) async fn copy_in(host: &Host, atespace: &Atespace, copies: Vec<HiddenCopy>) -> Result<()> {
    for copy in copies {
        let (space, to) = (host.file_store().space(atespace), PathBuf::from(&copy.to));
        let (folder, name) = (to.parent().unwrap_or(Path::new(ROOT)), to.file_name().unwrap_or_default());
        let (sender, items) = mpsc::sync_channel(4);
        let reading = blocking(move || {
            let (entry, _) = entry_of(&space, &copy)?;
            let send = |item| sender.send(Ok(item)).map_err(|_| std::io::Error::other("the copy was broken off"));
            Ok::<_, Error>(space.walk(copy.snapshot, &entry, send)?)
        });
        let writing = async {
            host.files().make_folders(folder).await?;
            Ok::<_, Error>(host.files().extract(folder, name.into(), items.into_iter()).await?)
        };
        let (written, read) = tokio::join!(writing, reading);
        written.and(read).map_err(|why| Error::Conflict(format!("cannot copy to {}: {why}", to.display())))?;
    }
    Ok(())
}

/// The event with the score of a verifier that has exited, and has left `files`.
pub(crate) async fn scored(store: &FileStore, atespace: &Atespace, files: &Files, exit_code: i32) -> Result<Event> {
    let (space, folder): (_, SnapshotId) =
        (store.space(atespace), files.get(REWARD_FOLDER).copied().unwrap_or_else(empty));
    let read = blocking(move || match read_score(&space, folder, exit_code) {
        Err(ax_snapshot::Error::Limit(why)) => Ok(Err(why)),
        score => score,
    });
    let result = read.await?;
    Ok(Event::Task(Scored { score: result.as_ref().ok().copied(), error: result.err().unwrap_or_default() }))
}

fn read_score(space: &Space, folder: SnapshotId, exit_code: i32) -> Result<Result<f64, String>, ax_snapshot::Error> {
    let reward = space.small_file(folder, Path::new(REWARD_FILE), LONGEST_REWARD)?;
    if reward.is_none()
        && let Some(json) = space.small_file(folder, Path::new(JSON_REWARD_FILE), LONGEST_REWARD)?
    {
        let problem = format!("{REWARD_FOLDER}/{JSON_REWARD_FILE} must be an object with a number as \"reward\"");
        return Ok(json_score(&json).ok_or(problem));
    }
    Ok(batch::score(reward.as_deref(), exit_code))
}

/// The member `reward`, or else the only one.
fn json_score(json: &[u8]) -> Option<f64> {
    let members: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(json).ok()?;
    let only = members.values().next().filter(|_| members.len() == 1);
    members.get("reward").or(only)?.as_f64()
}
