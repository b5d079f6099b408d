//! `read`, `write` and `edit`. The server does the work, as the sandbox's user and within the sandbox's root, so an
//! image needs no program for them.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Read as _};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ax_core::conversation::{Edit, Read, Write};
use ax_core::message::MAX_MESSAGE_BYTES;
use rustix::fs::{Dir, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, mkdirat, openat2};
use rustix::io::Errno;

use crate::sandbox::RunSandbox;

/// What the model is told, of success or of failure.
type Answer = Result<String, String>;

pub(super) async fn read(sandbox: &RunSandbox, read: Read) -> Answer {
    on_file(sandbox, "read", read.path.clone(), move |root, path| {
        read.page(&contents(&open(root, path, OFlags::RDONLY)?)?).map_err(io::Error::other)
    })
    .await
}

pub(super) async fn write(sandbox: &RunSandbox, write: Write) -> Answer {
    on_file(sandbox, "write", write.path.clone(), move |root, path| {
        path.parent().map_or(Ok(()), |parent| make_folders(root, parent))?;
        replace(&open(root, path, OFlags::WRONLY | OFlags::CREATE)?, &write.content)?;
        Ok(format!("Wrote {} bytes.", write.content.len()))
    })
    .await
}

pub(super) async fn edit(sandbox: &RunSandbox, edit: Edit) -> Answer {
    on_file(sandbox, "edit", edit.path.clone(), move |root, path| {
        let file = open(root, path, OFlags::RDWR)?;
        let (text, places) = edit.apply(&contents(&file)?).map_err(io::Error::other)?;
        replace(&file, &text)?;
        Ok(if places == 1 { "Edited.".into() } else { format!("Edited {places} places.") })
    })
    .await
}

pub(super) async fn whole(sandbox: &RunSandbox, path: String) -> Answer {
    let read = |root: BorrowedFd<'_>, path: &Path| {
        Ok(String::from_utf8_lossy(&contents(&open(root, path, OFlags::RDONLY)?)?).into())
    };
    on_file(sandbox, "read", path, read).await
}

/// A line each for the files below a folder that are not hidden, nearest first, from its first `most` entries.
pub(super) async fn list(sandbox: &RunSandbox, folder: String, most: usize) -> Answer {
    on_file(sandbox, "list", folder, move |root, top| {
        let (mut waiting, mut files) = (VecDeque::from([PathBuf::new()]), String::new());
        for _ in 0..most {
            let Some(path) = waiting.pop_front() else { break };
            let Ok(folder) = resolve(root, &top.join(&path), OFlags::DIRECTORY) else {
                files += &format!("{}\n", path.display());
                continue;
            };
            let names = Dir::new(folder)?.filter_map(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()));
            let names: BTreeSet<_> = names.filter(|name| !name.starts_with('.')).take(most).collect();
            waiting.extend(names.iter().map(|name| path.join(name)));
        }
        Ok(files)
    })
    .await
}

async fn on_file(
    sandbox: &RunSandbox,
    verb: &str,
    named: String,
    work: impl FnOnce(BorrowedFd<'_>, &Path) -> io::Result<String> + Send + 'static,
) -> Answer {
    let path = match named.strip_prefix("~/") {
        Some(rest) => Path::new(ax_sandbox::HOME).join(rest),
        None => sandbox.cwd.join(&named),
    };
    let done = sandbox.sandbox.in_root(move |root| work(root, &path)).await;
    done.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(|why| format!("Cannot {verb} {named:?}: {why}"))
}

fn resolve(root: BorrowedFd<'_>, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::from(0o644) } else { Mode::empty() };
    let attempt =
        || openat2(root, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    // The kernel gives up on ".." if anything on the machine is renamed meanwhile.
    std::iter::repeat_with(attempt)
        .take(64)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

fn open(root: BorrowedFd<'_>, path: &Path, flags: OFlags) -> io::Result<File> {
    // Merely opening a device or a pipe has effects, so what is there is looked at first.
    if let Ok(found) = resolve(root, path, OFlags::PATH) {
        ordinary(found)?;
    }
    ordinary(resolve(root, path, flags | OFlags::NONBLOCK | OFlags::NOCTTY)?)
}

/// /proc answers according to who asks, and this thread is outside the sandbox's namespaces.
fn ordinary(found: OwnedFd) -> io::Result<File> {
    let file = File::from(found);
    match file.metadata()? {
        kind if kind.is_dir() => Err(io::Error::other("It is a folder. List it with bash.")),
        kind if kind.is_file() && fstatfs(&file)?.f_type != PROC_SUPER_MAGIC => Ok(file),
        _ => Err(io::Error::other("It is not an ordinary file. Use bash.")),
    }
}

fn make_folders(root: BorrowedFd<'_>, path: &Path) -> Result<(), Errno> {
    let folder = |path| resolve(root, path, OFlags::PATH | OFlags::DIRECTORY);
    let missing: Vec<_> = path.ancestors().take_while(|path| matches!(folder(path), Err(Errno::NOENT))).collect();
    for (parent, name) in missing.into_iter().rev().filter_map(|path| path.parent().zip(path.file_name())) {
        match mkdirat(folder(parent)?, name, Mode::from(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            error => return error,
        }
    }
    Ok(())
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("It is larger than 16 MiB. Use bash."));
    }
    Ok(bytes)
}

/// In place, which keeps the file's mode and its other names. After a crash the sandbox is rolled back anyway.
fn replace(file: &File, text: &str) -> io::Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}
