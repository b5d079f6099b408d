//! Turns a user's folder into objects without writing anything, so that a client can upload those a server lacks.

use std::collections::HashMap;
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

#[derive(Default)]
struct Found {
    objects: Vec<ObjectId>,
    origins: HashMap<ObjectId, Origin>,
    skipped: Vec<PathBuf>,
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
        let path = dir.canonicalize().at(dir)?;
        let root = disk::open_root(&path).at(dir)?;
        let mut excluded = Vec::new();
        for folder in exclude {
            match folder.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => excluded.push(result.map(|found| (found.dev(), found.ino())).at(folder)?),
            }
        }
        if excluded.contains(&disk::stat_of(&root).at(dir)?.identity) {
            return Err(Error::Invalid(format!("{dir:?} holds the state of ax itself; choose another folder")));
        }
        let rules = Rules::above(&path)?.within(&root, &path, Reach::Unignored)?;
        let mut scan = Scan { top: &path, excluded, file: Path::new("").into(), found: Found::default() };
        let id = scan.folder(&root, Path::new(""), &rules)?.id;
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
    /// The file that is being read, relative to `top`.
    file: Arc<Path>,
    found: Found,
}

impl Scan<'_> {
    fn folder(&mut self, dir: &OwnedFd, relative: &Path, rules: &Rules) -> Result<FolderRef> {
        let mut folder = Folder::new();
        for name in disk::list(dir).at(&self.top.join(relative))? {
            let relative = relative.join(&name);
            let path = self.top.join(&relative);
            let Some(stat) = disk::stat(dir, &name).at(&path)? else { continue };
            let Some(reach) = rules.keeps(&path, stat.kind == FileType::Directory) else { continue };
            if self.excluded.contains(&stat.identity) {
                continue;
            }
            folder::check_depth(relative.iter().count(), &path)?;
            let Some((stat, opened)) = disk::open(dir, &name, stat).at(&path)? else { continue };
            let node = match opened {
                Opened::Folder(dir) => {
                    Node::Folder(self.folder(&dir, &relative, &rules.within(&dir, &path, reach)?)?)
                }
                Opened::File(file) => {
                    self.file = relative.into();
                    self.found.files += 1;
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
