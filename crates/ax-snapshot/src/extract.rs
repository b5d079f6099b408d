//! Writes an untrusted stream of items below one folder.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use crate::error::{At, Error, Result};
use crate::{Item, Owner, content, disk, folder};

/// All mode bits except setuid and setgid.
const SAFE_MODE: u32 = 0o1777;

/// Writes the thing that items describe as `parent/name`, never outside it and never through a link.
///
/// Files and links replace files and links, each at once when it is complete. Folders merge into folders, which keep
/// their own modes. A folder never replaces anything else, nor the reverse.
pub struct Extractor {
    parent: OwnedFd,
    name: OsString,
    owner: Option<Owner>,
    started: bool,
    file: Option<OpenFile>,
    /// Finished last, since writing in a folder changes its time and needs a mode that it may not keep.
    folders: Vec<OpenFolder>,
}

struct OpenFolder {
    names: Vec<OsString>,
    mode: u32,
    mtime_ns: i64,
    owner: Option<Owner>,
}

struct OpenFile {
    staged: Staged,
    file: File,
    mode: u32,
    mtime_ns: i64,
    size: u64,
    written_to: u64,
}

/// The place at which an item is written.
pub(crate) struct Place {
    pub(crate) dir: OwnedFd,
    pub(crate) name: OsString,
    /// The path relative to `parent`.
    pub(crate) path: PathBuf,
}

/// A temporary name beside a place, removed unless it is moved there.
pub(crate) struct Staged {
    pub(crate) place: Place,
    pub(crate) name: OsString,
}

impl Staged {
    pub(crate) fn beside(place: Place) -> Self {
        Self { place, name: format!(".ax-{}", uuid::Uuid::new_v4().simple()).into() }
    }

    pub(crate) fn install(self) -> Result<()> {
        fs::renameat(&self.place.dir, &self.name, &self.place.dir, &self.place.name).at(&self.place.path)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.place.dir, &self.name, AtFlags::empty());
    }
}

impl Extractor {
    /// Creates an extractor for `parent/name`. The name "." merges a folder into `parent`.
    pub fn new(parent: OwnedFd, name: &OsStr, owner: Option<Owner>) -> Self {
        let owner = owner.and_then(Owner::if_foreign);
        Self { parent, name: name.into(), owner, started: false, file: None, folders: Vec::new() }
    }

    pub fn push(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Data { offset, bytes } => self.write(offset, &bytes),
            Item::Folder { path, mode, mtime_ns } => {
                let place = self.place(&path, true)?;
                self.make_folder(&place, mode, mtime_ns).at(&place.path)
            }
            Item::File { path, mode, mtime_ns, size } => {
                let staged = Staged::beside(self.place(&path, false)?);
                let file = disk::create_file(&staged.place.dir, &staged.name).at(&staged.place.path)?;
                file.set_len(size).at(&staged.place.path)?;
                self.file = Some(OpenFile { staged, file, mode, mtime_ns, size, written_to: 0 });
                Ok(())
            }
            Item::Link { path, target, mtime_ns } => {
                let staged = Staged::beside(self.place(&path, false)?);
                let Place { dir, path, .. } = &staged.place;
                disk::create_link(dir, &staged.name, &target, mtime_ns, self.owner).at(path)?;
                staged.install()
            }
        }
    }

    /// Completes the copy. An extractor that is dropped instead discards the file that it was writing.
    pub fn finish(mut self) -> Result<()> {
        if !self.started {
            return Err(Error::Invalid("the copy holds nothing".into()));
        }
        self.close_file()?;
        self.folders.iter().rev().try_for_each(|folder| {
            disk::descend(&self.parent, &folder.names)
                .and_then(|dir| disk::finish(dir, folder.mode, folder.mtime_ns, folder.owner))
                .at(&folder.names.iter().collect::<PathBuf>())
        })
    }

    /// Ends the previous item and opens the folder that the next one goes in.
    fn place(&mut self, path: &Path, is_folder: bool) -> Result<Place> {
        self.close_file()?;
        if !(folder::is_name(&self.name) || (is_folder || self.started) && self.name == ".") {
            return Err(Error::Invalid(format!("cannot write the copy as {:?}; give it a name", self.name)));
        }
        let mut names = folder::names_in(path)?;
        if names.is_empty() == self.started {
            return Err(Error::Invalid(format!("item {path:?} is out of order: the first alone has the empty path")));
        }
        self.started = true;
        names.insert(0, &self.name);
        let path: PathBuf = names.iter().collect();
        let last = names.len() - 1;
        Ok(Place { dir: disk::descend(&self.parent, &names[..last]).at(&path)?, name: names[last].into(), path })
    }

    fn make_folder(&mut self, place: &Place, mode: u32, mtime_ns: i64) -> std::io::Result<()> {
        let names = place.path.iter().map(OsString::from).collect();
        match fs::mkdirat(&place.dir, &place.name, Mode::RWXU) {
            Ok(()) => self.folders.push(OpenFolder { names, mode: mode & SAFE_MODE, mtime_ns, owner: self.owner }),
            Err(Errno::EXIST) => {
                let dir = disk::open_folder(&place.dir, &place.name)?;
                let existing = disk::stat_of(&dir)?.mode;
                // A second copy of a read-only folder has to get into the first.
                if (existing | mode) & 0o200 == 0 {
                    disk::set_mode(&dir, existing | 0o200)?;
                    self.folders.push(OpenFolder { names, mode: existing, mtime_ns, owner: None });
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        // The file is taken out of `self`, so that an error discards it.
        let mut open = self.file.take().ok_or_else(|| Error::Invalid("the copy has data outside any file".into()))?;
        let (path, end) = (&open.staged.place.path, offset.saturating_add(bytes.len() as u64));
        if offset < open.written_to || end > open.size {
            return Err(Error::Invalid(format!("the data of {path:?} is out of order or beyond its size")));
        }
        content::write_sparse(&open.file, offset, bytes).at(path)?;
        open.written_to = end;
        self.file = Some(open);
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some(open) = self.file.take() else { return Ok(()) };
        disk::finish(&open.file, open.mode & SAFE_MODE, open.mtime_ns, self.owner).at(&open.staged.place.path)?;
        open.staged.install()
    }
}
