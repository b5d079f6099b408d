//! Turns a user's folder into objects without writing anything, so that a client can upload those a server lacks.

mod context;

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::{ObjectId, SnapshotId};
use rustix::fs::FileType;
use tempfile::TempDir;

use crate::content;
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::git::{Layout, Part, cleaned_part};
use crate::object::{self, Kind, Sink};
use crate::patterns::{GIT, Inclusion};
use crate::rules::{RuleFiles, Rules, Withhold};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};

/// A scanned folder. It holds the tree's structure, and reads contents again when they are asked for.
pub struct Import {
    dir: OwnedFd,
    path: PathBuf,
    root: SnapshotId,
    found: Found,
}

/// The extent of an import.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    /// The path, which may be a file, becomes the one entry of the root, and nothing in it is ignored.
    pub whole: bool,
    /// Past these bounds the scan stops with [`Error::OutOfBounds`].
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
    ignored_but_tracked: Vec<PathBuf>,
    withheld: Vec<PathBuf>,
    foreign: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    rule_files: RuleFiles,
    /// Temporary folders with files that were made for this import.
    scratch: Vec<TempDir>,
    files: u64,
    bytes: u64,
}

enum Origin {
    Structure(Kind, Vec<u8>),
    /// `file` is relative to the folder, unless it is a part of a git repository.
    Chunk {
        file: Arc<Path>,
        offset: u64,
        length: usize,
    },
}

impl Import {
    /// Scans `dir`, without what git and `.axignore` files ignore and without the folders in `exclude`.
    pub fn scan(dir: &Path, exclude: &[PathBuf]) -> Result<Self> {
        Self::scan_scope(dir, exclude, Scope::default(), Withhold::default())
    }

    pub fn scan_scope(
        dir: &Path,
        exclude: &[PathBuf],
        Scope { whole, most }: Scope,
        mut withhold: Withhold,
    ) -> Result<Self> {
        let mut path = dir.canonicalize().at(dir)?;
        let is_private =
            exclude.iter().filter_map(|folder| folder.canonicalize().ok()).any(|own| path.starts_with(own));
        let named = path.clone();
        let only = path.file_name().filter(|_| whole).map(OsString::from);
        if only.is_some() {
            path.pop();
        }
        let root = disk::open_root(&path).at(dir)?;
        let excluded = identities(exclude)?;
        if (whole && is_private) || excluded.contains(&disk::stat_of(&root).at(dir)?.identity) {
            return Err(Error::Invalid(format!("{dir:?} holds the state of ax itself; choose another folder")));
        }
        let held = std::mem::take(&mut withhold.paths);
        let mut scan = Scan { top: &path, named: &named, excluded, most, held, file: None, found: Found::default() };
        let (names, rules) = match only {
            Some(name) => (vec![name], Filter::everything()),
            None => (disk::list(&root).at(dir)?, Filter::at(&root, &path, withhold)?),
        };
        let id = scan.entries(&root, Path::new(""), names, &rules)?.id;
        let found = Found { rule_files: rules.current.take_files(), ..scan.found };
        Ok(Self { dir: root, path, root: id, found })
    }

    pub fn root(&self) -> SnapshotId {
        self.root
    }

    /// Returns each object once, children first.
    pub fn objects(&self) -> &[ObjectId] {
        &self.found.objects
    }

    /// Returns an object in transfer form.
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

    /// Returns the sockets, pipes and devices that were left out, relative to the folder.
    pub fn skipped(&self) -> &[PathBuf] {
        &self.found.skipped
    }

    /// Returns what ignore files left out, relative to the folder. A folder ends with a slash, and stands for all that
    /// it holds.
    pub fn ignored(&self) -> &[PathBuf] {
        &self.found.ignored
    }

    /// Returns those of [`Self::ignored`] that an imported `.git` still has.
    pub fn ignored_but_tracked(&self) -> &[PathBuf] {
        &self.found.ignored_but_tracked
    }

    /// Returns what was left out only because of a [`Withhold`], in the same form as [`Self::ignored`].
    pub fn withheld(&self) -> &[PathBuf] {
        &self.found.withheld
    }

    /// Returns each `.git` that was not followed, because it points to a repository which does not point back.
    pub fn foreign_repositories(&self) -> &[PathBuf] {
        &self.found.foreign
    }

    pub fn rule_files(&self) -> &RuleFiles {
        &self.found.rule_files
    }

    /// Returns the absolute paths of the subfolders that were scanned, other than those in a `.git`.
    pub fn folders(&self) -> &[PathBuf] {
        &self.found.folders
    }

    /// Returns the number of regular files.
    pub fn files(&self) -> u64 {
        self.found.files
    }

    /// Returns the size of all files, without holes.
    pub fn bytes(&self) -> u64 {
        self.found.bytes
    }

    fn reread(&self, file: &Path, offset: u64, length: usize) -> std::io::Result<Vec<u8>> {
        let mut names: Vec<_> = file.iter().collect();
        let name = names.pop().ok_or(ErrorKind::NotFound)?;
        let dir = match file.parent().filter(|_| file.is_absolute()) {
            Some(parent) => disk::open_root(parent)?,
            None => disk::descend(&self.dir, &names)?,
        };
        let stat = disk::stat(&dir, name)?.ok_or(ErrorKind::NotFound)?;
        let Some((_, Opened::File(file))) = disk::open(&dir, name, stat)? else {
            return Err(ErrorKind::NotFound.into());
        };
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }
}

/// Returns the device and the inode of each folder that exists.
fn identities(folders: &[PathBuf]) -> Result<Vec<(u64, u64)>> {
    let identity = |folder: &PathBuf| match folder.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        result => Some(result.map(|found| (found.dev(), found.ino())).at(folder)),
    };
    folders.iter().filter_map(identity).collect()
}

/// The ignore rules in force in one folder. An entry has to pass both.
struct Filter {
    current: Rules,
    /// The rules as they would be without what agents wrote, if that could differ.
    users_own: Option<Rules>,
}

impl Filter {
    fn everything() -> Self {
        Self { current: Rules::keeping_everything(), users_own: None }
    }

    fn at(dir: &OwnedFd, path: &Path, withhold: Withhold) -> Result<Self> {
        let differs = !withhold.rules.is_empty() || withhold.added.iter().any(|added| added.starts_with(path));
        let users_own = differs.then(|| Rules::at(dir, path, withhold)).transpose()?;
        Ok(Self { current: Rules::at(dir, path, Withhold::default())?, users_own })
    }

    fn within(&self, dir: &OwnedFd, path: &Path, [current, users_own]: [Inclusion; 2]) -> Result<Self> {
        let users_own = self.users_own.as_ref().map(|rules| rules.within(dir, path, users_own)).transpose()?;
        Ok(Self { current: self.current.within(dir, path, current)?, users_own })
    }
}

struct Scan<'a> {
    top: &'a Path,
    /// The path that the user named. For a whole path, `top` is the folder above it.
    named: &'a Path,
    excluded: Vec<(u64, u64)>,
    most: Option<Bounds>,
    held: BTreeSet<PathBuf>,
    /// The file that is being read, unless the data is in memory.
    file: Option<Arc<Path>>,
    found: Found,
}

enum Visited {
    /// A file or a link, or `None` for an entry that is left out.
    Done(Option<Entry>),
    Folder(Box<Unread>),
}

/// A folder whose entries are yet to be read.
struct Unread {
    stat: Stat,
    dir: OwnedFd,
    relative: PathBuf,
    names: Vec<OsString>,
    rules: Filter,
}

impl Scan<'_> {
    fn entries(&mut self, dir: &OwnedFd, relative: &Path, names: Vec<OsString>, rules: &Filter) -> Result<FolderRef> {
        let mut folder = Folder::new();
        for name in names {
            if let Some(entry) = self.entry(dir, &name, relative.join(&name), rules)? {
                folder.insert(name, entry);
            }
        }
        folder::store(self, &folder)
    }

    /// Scans one entry. This recurses once for each level of folders, so its stack frame has to stay small.
    fn entry(&mut self, dir: &OwnedFd, name: &OsStr, relative: PathBuf, rules: &Filter) -> Result<Option<Entry>> {
        match self.visit(dir, name, relative, rules)? {
            Visited::Done(entry) => Ok(entry),
            Visited::Folder(mut unread) => {
                let names = std::mem::take(&mut unread.names);
                let node = Node::Folder(self.entries(&unread.dir, &unread.relative, names, &unread.rules)?);
                Ok(Some(Entry::new(unread.stat.mode, unread.stat.mtime_ns, node)))
            }
        }
    }

    fn visit(&mut self, dir: &OwnedFd, name: &OsStr, relative: PathBuf, rules: &Filter) -> Result<Visited> {
        let path = self.top.join(&relative);
        let Some(stat) = disk::stat(dir, name).at(&path)?.filter(|stat| !self.excluded.contains(&stat.identity)) else {
            return Ok(Visited::Done(None));
        };
        let is_folder = stat.kind == FileType::Directory;
        let listed = || if is_folder { relative.join("") } else { relative.clone() };
        let Some(inclusion) = rules.current.keeps_entry(dir, &path, is_folder) else {
            self.found.ignored_but_tracked.extend(rules.current.is_in_sent_history(&path).then(listed));
            self.found.ignored.push(listed());
            return Ok(Visited::Done(None));
        };
        let own_inclusion =
            rules.users_own.as_ref().map_or(Some(inclusion), |own| own.keeps_entry(dir, &path, is_folder));
        let Some(own_inclusion) = own_inclusion.filter(|_| !self.held.contains(&path)) else {
            self.found.withheld.push(listed());
            return Ok(Visited::Done(None));
        };
        folder::check_depth(relative.iter().count(), &path)?;
        // The parts of a `.git` have absolute paths, and have been cleaned already.
        let is_git_part = relative.is_absolute();
        if name == GIT
            && !is_git_part
            && let Some(layout) = path.parent().and_then(Layout::of)
        {
            // The `.git` of the folder that the user named is followed wherever it leads.
            if [self.named, &self.named.join(GIT)].contains(&path.as_path()) || layout.belongs_to(self.named) {
                let parts = layout.parts(&mut self.found.scratch)?;
                return self.part(parts).map(Visited::Done);
            }
            self.found.foreign.push(relative.clone());
        }
        if !is_git_part && let Some(part) = cleaned_part(&path)? {
            return Ok(Visited::Done(self.part(part)?.map(|entry| Entry { mode: stat.mode, ..entry })));
        }
        let Some((stat, opened)) = disk::open(dir, name, stat).at(&path)? else { return Ok(Visited::Done(None)) };
        let node = match opened {
            Opened::Folder(dir) => {
                let (names, rules) =
                    (disk::list(&dir).at(&path)?, rules.within(&dir, &path, [inclusion, own_inclusion])?);
                self.found.folders.extend((!is_git_part).then_some(path));
                return Ok(Visited::Folder(Box::new(Unread { stat, dir, relative, names, rules })));
            }
            Opened::File(file) => {
                self.file = Some(relative.into());
                self.count(&stat)?;
                Node::File(content::store(self, file, stat.size, &path)?)
            }
            Opened::Link(target) => Node::Link(target),
            Opened::Special => {
                self.found.skipped.push(relative);
                return Ok(Visited::Done(None));
            }
        };
        Ok(Visited::Done(Some(Entry::new(stat.mode, stat.mtime_ns, node))))
    }

    fn count(&mut self, file: &Stat) -> Result<()> {
        self.found.files += 1;
        let (files, bytes) = (self.found.files, self.found.bytes.saturating_add(file.size));
        if self.most.is_some_and(|most| files > most.files || bytes > most.bytes) {
            Err(Error::OutOfBounds)
        } else {
            Ok(())
        }
    }

    fn part(&mut self, part: Part) -> Result<Option<Entry>> {
        let (mode, node) = match part {
            Part::Disk(path) => {
                let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
                return self.entry(&disk::open_root(parent).at(parent)?, name, path.clone(), &Filter::everything());
            }
            Part::Scratch(path) => {
                return Ok(self.part(Part::Disk(path))?.map(|entry| Entry { mtime_ns: FIXED_MTIME_NS, ..entry }));
            }
            Part::Bytes(bytes) => {
                self.file = None;
                (0o644, Node::File(content::store(self, &bytes[..], bytes.len() as u64, Path::new(GIT))?))
            }
            Part::Folder(parts) => {
                let mut folder = Folder::new();
                for (name, part) in parts {
                    folder.extend(self.part(part)?.map(|entry| (name, entry)));
                }
                (ROOT_MODE, Node::Folder(folder::store(self, &folder)?))
            }
        };
        Ok(Some(Entry::new(mode, FIXED_MTIME_NS, node)))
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
        let Some(file) = self.file.clone() else { return self.add(Kind::Chunk, bytes) };
        let origin = Origin::Chunk { file, offset, length: bytes.len() };
        Ok(self.found.record(object::id_of(Kind::Chunk, bytes), origin))
    }
}
