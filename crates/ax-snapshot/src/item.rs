//! A tree as a flat stream, for copying in and out of sandboxes.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::{content, folder};

/// Paths are relative to the thing copied, so the first item has the empty path. Parents come first, and a `File` is
/// followed by its `Data`, in order. What no `Data` covers is a hole.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    Folder { path: PathBuf, mode: u32, mtime_ns: i64 },
    File { path: PathBuf, mode: u32, mtime_ns: i64, size: u64 },
    Data { offset: u64, bytes: Vec<u8> },
    Link { path: PathBuf, target: PathBuf, mtime_ns: i64 },
}

/// Visits a local file, link or folder. Sockets, pipes and devices in a folder are left out.
pub fn read_items(path: &Path, mut visit: impl FnMut(Item) -> io::Result<()>) -> Result<()> {
    match open(rustix::fs::CWD, path.as_os_str()).at(path)? {
        None => Err(Errno::NOENT).at(path),
        Some((_, Opened::Special)) => Err(Error::Invalid(format!("{path:?} is not a file, folder or link"))),
        Some(found) => read(found, path, PathBuf::new(), &mut |item| visit(item).map_err(Error::Visit)),
    }
}

fn open(dir: BorrowedFd, name: &OsStr) -> io::Result<Option<(Stat, Opened)>> {
    disk::stat(dir, name)?.map_or(Ok(None), |stat| disk::open(dir, name, stat))
}

fn read(found: (Stat, Opened), local: &Path, path: PathBuf, visit: &mut dyn FnMut(Item) -> Result<()>) -> Result<()> {
    let (Stat { mode, mtime_ns, size, .. }, opened) = found;
    folder::check_depth(path.iter().count(), local)?;
    match opened {
        Opened::Folder(dir) => {
            visit(Item::Folder { path: path.clone(), mode, mtime_ns })?;
            for name in disk::list(&dir).at(local)? {
                let local = local.join(&name);
                if let Some(found) = open(dir.as_fd(), &name).at(&local)? {
                    read(found, &local, path.join(name), visit)?;
                }
            }
            Ok(())
        }
        Opened::File(file) => {
            visit(Item::File { path, mode, mtime_ns, size })?;
            let read =
                content::split(file, size, local, |offset, bytes| visit(Item::Data { offset, bytes: bytes.into() }))?;
            if read == size { Ok(()) } else { Err(Error::Changed(local.into())) }
        }
        Opened::Link(target) => visit(Item::Link { path, target, mtime_ns }),
        Opened::Special => Ok(()),
    }
}
