//! Describes, makes, moves and removes a sandbox's files and folders.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ax_core::Timestamp;
use ax_engine::error::Error;
use ax_engine::sandboxes::{Edit, file_error};
use ax_host::{Access, FileInfo, FileKind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, Files, Result};
use crate::error::invalid;

const MOST_LISTED: usize = 200_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PathRequest {
    path: String,
    depth: usize,
}

#[derive(Deserialize)]
pub(super) struct MoveRequest {
    source: String,
    destination: String,
}

impl Files<'_> {
    async fn stat(&self, path: &Path) -> Result<FileInfo, Error> {
        self.api().stat(path).await.map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => Error::NotFound(format!("{path:?} does not exist")),
            _ => file_error("describe", path, &error),
        })
    }

    /// What is at `path` once links are followed, or None for a link that leads nowhere.
    pub(super) async fn followed(&self, path: &Path) -> Option<FileKind> {
        match self.api().open(path, Access::Read, None).await.map_err(|error| error.kind()) {
            Ok(_) => Some(FileKind::File),
            Err(ErrorKind::IsADirectory) => Some(FileKind::Folder),
            Err(ErrorKind::Unsupported) => Some(FileKind::Other),
            Err(_) => None,
        }
    }

    /// A link has the type of what it leads to.
    pub(super) async fn describe(&self, path: &Path, info: &FileInfo) -> Value {
        let (letter, kind, target) = match &info.kind {
            FileKind::Link(target) => ('L', self.followed(path).await, Some(path.with_file_name("").join(target))),
            FileKind::Folder => ('d', Some(FileKind::Folder), None),
            kind => ('-', Some(kind.clone()), None),
        };
        let allowed =
            "rwxrwxrwx".char_indices().map(|(at, bit)| if info.mode & (0o400 >> at) == 0 { '-' } else { bit });
        let accounts = self.accounts.get_or_init(|| self.visit.host().accounts()).await;
        let mut entry = json!({
            "name": path.file_name().map_or("/".into(), |name| name.to_string_lossy()),
            "path": path.to_string_lossy(),
            "type": match kind {
                Some(FileKind::Folder) => "FILE_TYPE_DIRECTORY",
                Some(_) => "FILE_TYPE_FILE",
                None => "FILE_TYPE_SYMLINK",
            },
            "size": info.size.to_string(),
            "mode": info.mode & 0o777,
            "permissions": String::from_iter([letter].into_iter().chain(allowed)),
            "owner": accounts.user_name(info.uid).unwrap_or_else(|| info.uid.to_string()),
            "group": accounts.group_name(info.gid).unwrap_or_else(|| info.gid.to_string()),
            "modifiedTime": Timestamp::from_nanosecond(info.mtime_ns.into()).unwrap_or_default(),
        });
        if let Some(target) = target {
            (entry["symlinkTarget"], entry["isSymlink"]) = (target.to_string_lossy().into(), true.into());
        }
        entry
    }

    async fn entry(&self, path: &Path) -> Result<Value> {
        Ok(json!({"entry": self.describe(path, &self.stat(path).await?).await}))
    }

    /// An empty path would stand for the whole home folder.
    fn to_change(&self, path: &str) -> Result<PathBuf> {
        if path.is_empty() { Err(invalid("the path is empty").into()) } else { Ok(self.resolve(path)) }
    }
}

pub(super) async fn stat(call: &Call, request: PathRequest) -> Result<Value> {
    let files = call.files().await?;
    files.entry(&files.resolve(&request.path)).await
}

/// Each folder comes right before its own entries.
pub(super) async fn list(call: &Call, request: PathRequest) -> Result<Value> {
    let files = call.files().await?;
    let (top, mut listed) = (files.resolve(&request.path), Vec::new());
    let below = |folder: &Path, entries: Vec<FileInfo>, depth| {
        Vec::from_iter(entries.into_iter().rev().map(|info| (folder.join(&info.name), info, depth)))
    };
    let entries = files.api().entries(&top).await.map_err(|error| file_error("list", &top, &error))?;
    let mut waiting = below(&top, entries, 1);
    while let Some((path, info, depth)) = waiting.pop() {
        if listed.len() + waiting.len() > MOST_LISTED {
            return Err(invalid(format!("{top:?} has over {MOST_LISTED} entries; list it with less depth")).into());
        }
        listed.push(files.describe(&path, &info).await);
        if info.kind == FileKind::Folder && depth < request.depth {
            // The folder may have gone meanwhile, or be one that only a command can read, as /proc is.
            waiting.extend(below(&path, files.api().entries(&path).await.unwrap_or_default(), depth + 1));
        }
    }
    Ok(json!({"entries": listed}))
}

pub(super) async fn make_folder(call: &Call, request: PathRequest) -> Result<Value> {
    let files = call.files().await?;
    let path = files.to_change(&request.path)?;
    if files.followed(&path).await == Some(FileKind::Folder) {
        return Err(Error::Exists(format!("the folder {path:?} already exists")).into());
    }
    files.edit(path.clone(), Edit::MakeFolder).await?;
    files.entry(&path).await
}

pub(super) async fn rename(call: &Call, request: MoveRequest) -> Result<Value> {
    let files = call.files().await?;
    let (from, to) = (files.to_change(&request.source)?, files.to_change(&request.destination)?);
    files.stat(&from).await?;
    if let Some(folder) = to.parent()
        && files.followed(folder).await.is_none()
    {
        files.edit(folder.into(), Edit::MakeFolder).await?;
    }
    files.edit(from, Edit::Move { to: to.clone() }).await?;
    files.entry(&to).await
}

/// A path that is missing counts as removed.
pub(super) async fn remove(call: &Call, request: PathRequest) -> Result<Value> {
    let files = call.files().await?;
    match files.edit(files.to_change(&request.path)?, Edit::Remove { recursive: true }).await {
        Err(failure) if failure.code != tonic::Code::NotFound => Err(failure),
        _ => Ok(json!({})),
    }
}
