//! Changes a Sandbox's files for a client, and watches them.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::event::SandboxEvent::FilesEdited;
use ax_core::event::{Event, FileAction, FileEdit};
use ax_core::id::Seq;
use ax_core::owner::Ids;
use ax_core::sandbox::CallKind;
use ax_host::{Access, FileApi};
use ax_snapshot::Item;

use super::{Entered, Entry, earlier, enter, watch};
use crate::actor;
use crate::error::{Error, Result, blocking};
use crate::run::{Run, snapshot_events};

/// None of these may wait for a client, since the Sandbox's snapshots wait for them.
pub enum Edit {
    Write {
        contents: File,
        mode: Option<u32>,
    },
    /// A tree, which is written as `cp -r` would: under `name` if the path is a folder.
    Copy {
        name: OsString,
        items: Box<dyn Iterator<Item = Result<Item, ax_host::Error>> + Send>,
    },
    Move {
        to: PathBuf,
    },
    Remove {
        recursive: bool,
    },
    MakeFolder,
}

/// The error for a client that has asked to `verb` a path.
pub fn file_error(verb: &str, path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot {verb} {path:?}: {error}");
    match error.kind() {
        ErrorKind::NotFound => Error::NotFound(message),
        ErrorKind::Other => Error::Aborted(message),
        _ => Error::Invalid(message),
    }
}

/// Makes an edit, unless the log has one with this id, and returns the seq of its event. An empty `user` stands for the
/// Sandbox's own.
pub async fn edit(run: &Arc<Run>, id: String, user: String, path: PathBuf, edit: Edit) -> Result<Seq> {
    edit_by(run, id, Editor { user, owner: None }, path, edit).await
}

pub struct Editor {
    /// Whose rights the edit has.
    pub user: String,
    /// Who gets the file that is written, and the folders that are made.
    pub owner: Option<Ids>,
}

/// Like [`edit`], for an editor who may work on behalf of another.
pub async fn edit_by(run: &Arc<Run>, id: String, editor: Editor, path: PathBuf, edit: Edit) -> Result<Seq> {
    match enter(run, &id, CallKind::FileEdit).await? {
        Entry::Known(call) => Ok(call.first),
        Entry::New(entered, log) => {
            drop(log);
            // What was changed must be logged even if the client goes away.
            tokio::spawn(actor::inherit(edit_and_log(run.clone(), entered, id, editor, path, edit))).await?
        }
    }
}

async fn edit_and_log(
    run: Arc<Run>,
    entered: Entered,
    id: String,
    editor: Editor,
    path: PathBuf,
    edit: Edit,
) -> Result<Seq> {
    // With this lock, no snapshot has the edit without its event. So after a crash the edit can simply be made again.
    let (host, _saving) = (&entered.host, entered.host.saving.lock().await);
    if let Some(call) = earlier(&run, &*run.lock().await?, &id, CallKind::FileEdit)? {
        return Ok(call.first);
    }
    let to = if let Edit::Move { to } = &edit { to.to_string_lossy().into() } else { String::new() };
    let (Editor { user, owner }, is_write) = (editor, matches!(edit, Edit::Write { .. }));
    let mut given = Vec::new();
    if owner.is_some() && (is_write || matches!(edit, Edit::MakeFolder)) {
        given = host.files_as(&user).missing(&path).await.map_err(|error| file_error("describe", &path, &error))?;
        given.extend(is_write.then(|| path.clone()));
    }
    let action = apply(host.files_as(&user), &path, edit).await?;
    if let Some(owner) = owner {
        let giving = host.files_as(&user).set_owner(given, owner).await;
        giving.map_err(|error| file_error("set the owner of", &path, &error))?;
    }
    watch::look_at_all(host).await;
    let (snapshot, log) = (host.snapshot().await, run.lock().await?);
    if !run.has_host(host) {
        return Err(Error::Unavailable(format!("{} stopped before the change was saved; try again", run.name)));
    }
    let (mut events, unsaved) =
        (snapshot_events(&log, &snapshot), snapshot.err().map(|error| log.unsaved_message(error)));
    let edit = FileEdit { id, action, path: path.to_string_lossy().into(), to, user };
    events.extend(unsaved.is_none().then(|| Event::Sandbox(FilesEdited(edit.into()))));
    let seq = log.append(events).await?.last_seq;
    unsaved.map_or(Ok(seq), |why| Err(Error::Conflict(format!("{}: {why}", run.name))))
}

async fn apply(files: FileApi<'_>, path: &Path, edit: Edit) -> Result<FileAction> {
    let (action, verb, done) = match edit {
        Edit::Copy { name, items } => {
            if let Some(parent) = path.parent() {
                files.make_folders(parent).await.map_err(|error| file_error("write", path, &error))?;
            }
            return Ok(files.extract(path, name, items).await.map(|()| FileAction::Copy)?);
        }
        Edit::Write { mut contents, mode } => {
            let guard = files.write_guard();
            let opened = files.open(path, Access::Write, Some(mode.unwrap_or(0o644))).await;
            let mut file = opened.map_err(|error| file_error("write", path, &error))?;
            blocking(move || {
                let _guard = guard;
                file.set_len(0)?;
                io::copy(&mut contents, &mut file)?;
                mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode & 0o777)))
            })
            .await?;
            return Ok(FileAction::Write);
        }
        Edit::Move { to } => (FileAction::Move, "move", files.rename(path, &to).await),
        Edit::Remove { recursive } => (FileAction::Remove, "remove", files.remove(path, recursive).await),
        Edit::MakeFolder => {
            // The listing fails where the path is there already, and is no folder.
            (
                FileAction::MakeFolder,
                "make the folder",
                files.make_folders(path).await.and(files.entries(path).await.map(drop)),
            )
        }
    };
    done.map(|()| action).map_err(|error| file_error(verb, path, &error))
}
