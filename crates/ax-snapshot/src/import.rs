//! Turns a user's folder into objects without writing anything, so that a client can upload those a server lacks.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::{ObjectId, SnapshotId};
use rustix::fs::FileType;

use crate::content;
use crate::disk::{self, Opened};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::object::{self, Kind, Sink};
use crate::patterns::Reach;
use crate::rules::Rules;

/// A scanned folder. It holds the tree's structure, and reads contents again when they are asked for.
pub struct Import {
    dir: OwnedFd,
    path: PathBuf,
    root: SnapshotId,
    found: Found,
}

/// What an import takes in.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    /// The path, which may be a file, becomes the one entry of the root, and nothing in it is ignored.
    pub whole: bool,
    /// Past this the scan stops, with [`Error::OutOfBounds`].
    pub most: Option<Bounds>,
}

#[derive(Clone, Copy)]
pub struct Bounds {
    pub files: u64,
    pub bytes: u64,
}

#[derive(Default)]
struct Found {
    objects: Vec<ObjectId>,
    origins: HashMap<ObjectId, Origin>,
    skipped: Vec<PathBuf>,
    ignored: Vec<PathBuf>,
    files: u64,
    bytes: u64,
}

enum Origin {
    Structure(Kind, Vec<u8>),
    Chunk { file: Arc<Path>, offset: u64, length: usize },
}

impl Import {
    /// Scans `dir`, without what `.gitignore` and `.axignore` files name and without the folders in `exclude`.
    pub fn scan(dir: &Path, exclude: &[PathBuf]) -> Result<Self> {
        Self::scan_scope(dir, exclude, Scope::default())
    }

    pub fn scan_scope(dir: &Path, exclude: &[PathBuf], Scope { whole, most }: Scope) -> Result<Self> {
        let mut path = dir.canonicalize().at(dir)?;
        let is_private =
            exclude.iter().filter_map(|folder| folder.canonicalize().ok()).any(|own| path.starts_with(own));
        let only = path.file_name().filter(|_| whole).map(OsString::from);
        if only.is_some() {
            path.pop();
        }
        let root = disk::open_root(&path).at(dir)?;
        let mut excluded = Vec::new();
        for folder in exclude {
            match folder.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => excluded.push(result.map(|found| (found.dev(), found.ino())).at(folder)?),
            }
        }
        if (whole && is_private) || excluded.contains(&disk::stat_of(&root).at(dir)?.identity) {
            return Err(Error::Invalid(format!("{dir:?} holds the state of ax itself; choose another folder")));
        }
        let mut scan = Scan { top: &path, excluded, most, file: Path::new("").into(), found: Found::default() };
        let top = Path::new("");
        let id = match only {
            Some(name) => {
                scan.entries(&root, top, vec![name], &Rules::default().within(&root, &path, Reach::Everything)?)
            }
            None => scan.folder(&root, top, &Rules::above(&path)?.within(&root, &path, Reach::Unignored)?),
        }?
        .id;
        let found = scan.found;
        Ok(Self { dir: root, path, root: id, found })
    }

    pub fn root(&self) -> SnapshotId {
        self.root
    }

    /// Each object once, children first.
    pub fn objects(&self) -> &[ObjectId] {
        &self.found.objects
    }

    /// An object in transfer form.
    pub fn read(&self, id: ObjectId) -> Result<Vec<u8>> {
        match self.found.origins.get(&id).ok_or(Error::Missing(id))? {
            Origin::Structure(kind, body) => object::encode(*kind, body),
            Origin::Chunk { file, offset, length } => match self.reread(file, *offset, *length) {
                Ok(bytes) if object::id_of(Kind::Chunk, &bytes) == id => object::encode(Kind::Chunk, &bytes),
                Err(error)
                    if !matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::UnexpectedEof
                    ) =>
                {
                    Err(error).at(&self.path.join(file))
                }
                _ => Err(Error::Changed(self.path.join(file))),
            },
        }
    }

    /// The sockets, pipes and devices that were left out, relative to the folder.
    pub fn skipped(&self) -> &[PathBuf] {
        &self.found.skipped
    }

    /// What ignore files left out, relative to the folder. A folder ends with a slash, and stands for all that it holds.
    pub fn ignored(&self) -> &[PathBuf] {
        &self.found.ignored
    }

    /// The number of regular files.
    pub fn files(&self) -> u64 {
        self.found.files
    }

    /// The size of all files, without holes.
    pub fn bytes(&self) -> u64 {
        self.found.bytes
    }

    fn reread(&self, file: &Path, offset: u64, length: usize) -> std::io::Result<Vec<u8>> {
        let mut names: Vec<_> = file.iter().collect();
        let name = names.pop().ok_or(ErrorKind::NotFound)?;
        let dir = disk::descend(&self.dir, &names)?;
        let stat = disk::stat(&dir, name)?.ok_or(ErrorKind::NotFound)?;
        let Some((_, Opened::File(file))) = disk::open(&dir, name, stat)? else {
            return Err(ErrorKind::NotFound.into());
        };
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }
}

struct Scan<'a> {
    top: &'a Path,
    excluded: Vec<(u64, u64)>,
    most: Option<Bounds>,
    /// The file that is being read, relative to `top`.
    file: Arc<Path>,
    found: Found,
}

impl Scan<'_> {
    fn folder(&mut self, dir: &OwnedFd, relative: &Path, rules: &Rules) -> Result<FolderRef> {
        self.entries(dir, relative, disk::list(dir).at(&self.top.join(relative))?, rules)
    }

    fn entries(&mut self, dir: &OwnedFd, relative: &Path, names: Vec<OsString>, rules: &Rules) -> Result<FolderRef> {
        let mut folder = Folder::new();
        for name in names {
            let relative = relative.join(&name);
            let path = self.top.join(&relative);
            let Some(stat) = disk::stat(dir, &name).at(&path)? else { continue };
            if self.excluded.contains(&stat.identity) {
                continue;
            }
            let is_folder = stat.kind == FileType::Directory;
            let Some(reach) = rules.keeps(&path, is_folder) else {
                self.found.ignored.push(if is_folder { relative.join("") } else { relative });
                continue;
            };
            folder::check_depth(relative.iter().count(), &path)?;
            let Some((stat, opened)) = disk::open(dir, &name, stat).at(&path)? else { continue };
            let node = match opened {
                Opened::Folder(dir) => {
                    Node::Folder(self.folder(&dir, &relative, &rules.within(&dir, &path, reach)?)?)
                }
                Opened::File(file) => {
                    self.file = relative.into();
                    self.found.files += 1;
                    let Found { files, bytes, .. } = self.found;
                    if self.most.is_some_and(|most| files > most.files || bytes.saturating_add(stat.size) > most.bytes)
                    {
                        return Err(Error::OutOfBounds);
                    }
                    Node::File(content::store(self, file, stat.size, &path)?)
                }
                Opened::Link(target) => Node::Link(target),
                Opened::Special => {
                    self.found.skipped.push(relative);
                    continue;
                }
            };
            folder.insert(name, Entry { mode: stat.mode, mtime_ns: stat.mtime_ns, node });
        }
        folder::store(self, &folder)
    }
}

impl Found {
    fn record(&mut self, id: ObjectId, origin: Origin) -> ObjectId {
        if self.origins.insert(id, origin).is_none() {
            self.objects.push(id);
        }
        id
    }
}

impl Sink for Scan<'_> {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        Ok(self.found.record(object::id_of(kind, body), Origin::Structure(kind, body.into())))
    }

    fn add_chunk(&mut self, offset: u64, bytes: &[u8]) -> Result<ObjectId> {
        self.found.bytes += bytes.len() as u64;
        let origin = Origin::Chunk { file: self.file.clone(), offset, length: bytes.len() };
        Ok(self.found.record(object::id_of(Kind::Chunk, bytes), origin))
    }
}
