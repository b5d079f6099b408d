//! Reads and writes a host's files from outside. The work is done as a user of the sandbox and within the sandbox's `/`,
//! so an image needs no program for it, and no link that an agent made leads out.

mod entries;

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::SnapshotId;
use ax_core::owner::Ids;
use ax_sandbox::Error as SandboxError;
use ax_snapshot::{Destination, Extractor, Fate, Item, Merger, Space, StoredChange};
use rustix::fs::{Dir, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fchmod, fstatfs, mkdirat, openat2};
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::backend::{RootWork, Sandbox};
use crate::error::{Error, Result, blocking};

pub use self::entries::{FileInfo, FileKind};

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
}

/// A relative path starts at the host's working folder. Opening a folder fails with [`ErrorKind::IsADirectory`], and
/// opening any other file that is not a regular one with [`ErrorKind::Unsupported`].
pub struct FileApi<'a> {
    pub(crate) sandbox: &'a dyn Sandbox,
    pub(crate) space: Space,
    pub(crate) cwd: &'a Path,
    pub(crate) writers: &'a Arc<()>,
    /// Empty for the host's own user.
    pub(crate) user: &'a str,
    /// Who owns every file, in a host with a single id.
    pub(crate) only_owner: Option<Ids>,
}

impl FileApi<'_> {
    /// Opens a file. If `mode` is given, a missing file is created, along with its folders. Whoever writes to it
    /// holds a [`Self::write_guard`] from before this call until the last write has returned.
    pub async fn open(&self, path: &Path, access: Access, mode: Option<u32>) -> io::Result<File> {
        let flags = if matches!(access, Access::Read) { OFlags::RDONLY } else { OFlags::WRONLY };
        self.at(path, move |root, path| open_file(root, path, flags, mode)).await
    }

    /// While the result lives, the host's folders are not taken for unchanging, even if the host has ended.
    pub fn write_guard(&self) -> impl Send + Sync + use<> {
        self.writers.clone()
    }

    /// A file of more than `limit` bytes fails with [`ErrorKind::FileTooLarge`].
    pub async fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        self.at(path, move |root, path| read_in(root, path, limit)).await
    }

    /// Makes the file and its folders if they are missing.
    pub async fn write(&self, path: &Path, bytes: Vec<u8>) -> io::Result<()> {
        self.at(path, move |root, path| replace(&open_file(root, path, OFlags::WRONLY, Some(0o644))?, &bytes)).await
    }

    /// Replaces a file's contents with what `change` makes of them.
    pub async fn edit<T: Send + 'static>(
        &self,
        path: &Path,
        limit: usize,
        change: impl FnOnce(&[u8]) -> io::Result<(String, T)> + Send + 'static,
    ) -> io::Result<T> {
        self.at(path, move |root, path| {
            let file = open_file(root, path, OFlags::RDWR, None)?;
            let (text, value) = change(&contents(&file, limit)?)?;
            replace(&file, text.as_bytes()).map(|()| value)
        })
        .await
    }

    /// Returns the files below a folder that are not hidden, breadth first. It looks at no more than `most` entries.
    pub async fn list(&self, folder: &Path, most: usize) -> io::Result<Vec<PathBuf>> {
        self.at(folder, move |root, top| {
            let (mut waiting, mut files) = (VecDeque::from([PathBuf::new()]), Vec::new());
            for _ in 0..most {
                let Some(path) = waiting.pop_front() else { break };
                let Ok(folder) = open_folder(root, &top.join(&path)) else {
                    files.push(path);
                    continue;
                };
                let names =
                    Dir::new(folder)?.filter_map(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()));
                let names: BTreeSet<_> = names.filter(|name| !name.starts_with('.')).take(most).collect();
                waiting.extend(names.iter().map(|name| path.join(name)));
            }
            Ok(files)
        })
        .await
    }

    /// Like `mkdir -p`.
    pub async fn make_folders(&self, path: &Path) -> io::Result<()> {
        self.at(path, |root, path| Ok(make_folders(root, path)?)).await
    }

    /// Writes a tree as `cp -r` would: as `name` inside `path` if that is a folder, and otherwise as `path` itself.
    pub async fn extract(
        &self,
        path: &Path,
        name: OsString,
        items: impl Iterator<Item = Result<Item>> + Send + 'static,
    ) -> Result<()> {
        self.at(path, move |root, path| {
            let (parent, name) = match (open_folder(root, path), path.parent().zip(path.file_name())) {
                (Err(_), Some((parent, name))) => (open_folder(root, parent), name),
                (folder, _) => (folder, name.as_os_str()),
            };
            let parent =
                parent.map_err(|error| Error::NotFound(format!("cannot write {}: {error}", path.display())))?;
            let mut extractor = Extractor::new(parent, name, None);
            for item in items {
                extractor.push(item?)?;
            }
            Ok(extractor.finish()?)
        })
        .await
    }

    /// Writes a snapshot's files into the home folder, beside what is there.
    pub(crate) async fn copy_to_home(&self, copies: SnapshotId) -> Result<()> {
        let ((sender, mut items), space) = (mpsc::channel(4), self.space.clone());
        let send = move |item| sender.blocking_send(Ok(item)).map_err(io::Error::other);
        let writing = async {
            self.make_folders(Path::new("~")).await?;
            self.extract(Path::new("~"), ".".into(), std::iter::from_fn(move || items.blocking_recv())).await
        };
        let (read, written) = tokio::join!(blocking(move || space.walk(copies, Path::new(""), send)), writing);
        written
            .and(read)
            .map_err(|error| Error::Invalid(format!("cannot put the copies into the user's home folder: {error}")))
    }

    /// Applies the difference between two snapshots to the working folder.
    pub async fn apply_difference(&self, old: SnapshotId, new: SnapshotId) -> Result<()> {
        if old == new {
            return Ok(());
        }
        // Two threads are needed, because the one that acts as the sandbox's user cannot read the store.
        let ((sender, mut alterations), space) = (mpsc::channel(16), self.space.clone());
        let send = move |alteration| sender.blocking_send(alteration).map_err(|_| ErrorKind::BrokenPipe.into());
        let writing = self.at(self.cwd, move |root, path| {
            let folder = open_folder(root, path).map_err(io::Error::from)?;
            Ok::<_, Error>(ax_snapshot::alter(&folder, std::iter::from_fn(|| alterations.blocking_recv()))?)
        });
        let (read, written) = tokio::join!(blocking(move || space.alterations(old, new, send)), writing);
        written.and(read)
    }

    /// Merges stored changes into `folder`, and returns what became of each.
    pub async fn merge(&self, folder: &Path, changes: Vec<StoredChange>) -> Result<Vec<Fate>> {
        let ((sender, mut items), space) = (mpsc::channel(4), self.space.clone());
        tokio::task::spawn_blocking(move || {
            if let Err(error) = space.send(changes, |item| sender.blocking_send(Ok(item)).map_err(io::Error::other)) {
                let _ = sender.blocking_send(Err(Error::from(error)));
            }
        });
        self.at(folder, move |root, path| {
            let top = open_folder(root, path).map_err(io::Error::from)?;
            Merger::new(top, &[], Destination::Sandbox).merge_all(|| items.blocking_recv().transpose(), |_| Ok(true))
        })
        .await
    }

    /// Runs `work` on a thread that acts as the user, with the sandbox's `/` and the absolute form of `path`.
    async fn at<T: Send + 'static, E: From<io::Error> + Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(BorrowedFd<'_>, &Path) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        self.at_each([path], |root, [path]| work(root, &path)).await
    }

    async fn at_each<const N: usize, T: Send + 'static, E: From<io::Error> + Send + 'static>(
        &self,
        paths: [&Path; N],
        work: impl FnOnce(BorrowedFd<'_>, [PathBuf; N]) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let (cwd, paths, (sender, result)) = (self.cwd.to_owned(), paths.map(PathBuf::from), oneshot::channel());
        let guard = self.write_guard();
        let work: RootWork = Box::new(move |root, account| {
            let done = work(root, paths.map(|path| cwd.join(account.expand_home(&path))));
            drop(guard);
            drop(sender.send(done));
        });
        self.sandbox.in_root(self.user, work).await.map_err(|error| match error {
            SandboxError::BadUser { .. } => io::Error::new(ErrorKind::InvalidInput, error),
            _ => io::Error::other(error),
        })?;
        result.await.map_err(io::Error::other)?
    }
}

/// Reads a regular file of the tree `root`, whose links cannot lead out of it.
fn read_in(root: BorrowedFd<'_>, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    contents(&open_file(root, path, OFlags::RDONLY, None)?, limit)
}

fn resolve(root: BorrowedFd<'_>, path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
    let attempt =
        || openat2(root, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    // The kernel gives up on ".." if anything on the machine is renamed meanwhile.
    let mut attempts = std::iter::repeat_with(attempt).take(1024);
    attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}

fn open_folder(root: BorrowedFd<'_>, path: &Path) -> Result<OwnedFd, Errno> {
    resolve(root, path, OFlags::DIRECTORY, Mode::empty())
}

fn open_file(root: BorrowedFd<'_>, path: &Path, access: OFlags, create: Option<u32>) -> io::Result<File> {
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY;
    // Merely opening a device or a pipe has effects, so what is there is looked at first.
    match (resolve(root, path, OFlags::PATH, Mode::empty()), create.map(|mode| Mode::from_raw_mode(mode & 0o777))) {
        (Err(Errno::NOENT), Some(mode)) => {
            path.parent().map_or(Ok(()), |parent| make_folders(root, parent))?;
            let made = regular(resolve(root, path, flags | OFlags::CREATE, mode)?)?;
            fchmod(&made, mode)?;
            Ok(made)
        }
        (found, _) => regular(found?).and_then(|_| regular(resolve(root, path, flags, Mode::empty())?)),
    }
}

/// Fails unless `found` is a regular file. Files in /proc are refused too: their contents depend on the reader, and
/// this thread is outside the sandbox's namespaces.
fn regular(found: OwnedFd) -> io::Result<File> {
    let file = File::from(found);
    match file.metadata()? {
        kind if kind.is_file() && fstatfs(&file)?.f_type != PROC_SUPER_MAGIC => Ok(file),
        kind if kind.is_dir() => Err(io::Error::new(ErrorKind::IsADirectory, "it is a folder")),
        _ => Err(io::Error::new(ErrorKind::Unsupported, "it is not a regular file")),
    }
}

fn make_folders(root: BorrowedFd<'_>, path: &Path) -> Result<(), Errno> {
    let folder = |path| resolve(root, path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty());
    let missing: Vec<_> = path.ancestors().take_while(|path| matches!(folder(path), Err(Errno::NOENT))).collect();
    for (parent, name) in missing.into_iter().rev().filter_map(|path| path.parent().zip(path.file_name())) {
        match mkdirat(folder(parent)?, name, Mode::from(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            error => return error,
        }
    }
    Ok(())
}

fn contents(file: &File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Writes in place, which keeps the file's mode and its hard links. After a crash the host is rolled back anyway.
fn replace(file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, 0)?;
    file.set_len(bytes.len() as u64)
}
