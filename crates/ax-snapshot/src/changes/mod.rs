//! What differs between two snapshots, as git would see it: files and links, without `.git` and what is ignored.

mod ignored;
mod merge;
mod patch;
mod repository;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use ax_core::id::{ObjectId, SnapshotId};

use self::ignored::Ignored;
use self::merge::Emit;
pub use self::merge::{Merged, Merger, OnConflict};
pub use self::patch::LARGEST_IN_PATCH;
pub use self::wire::Fate;
use crate::content::{self, Content};
use crate::error::Result;
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::object::{Kind, id_of};
use crate::tree::FIXED_MTIME_NS;
use crate::{Batch, Space};

/// Larger files are not merged line by line.
const LARGEST_MERGED: u64 = 4 << 20;

/// What one side has at a path. Equal versions have equal contents.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Version {
    File { executable: bool, size: u64, digest: ObjectId },
    Link(PathBuf),
}

/// A path and its two versions, of which one may be missing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub path: PathBuf,
    pub old: Option<Version>,
    pub new: Option<Version>,
}

/// A change whose contents are in a [`Space`].
#[derive(Debug, Clone)]
pub struct StoredChange {
    pub path: PathBuf,
    old: Option<Entry>,
    new: Option<Entry>,
}

impl Version {
    fn file(mode: u32, content: &Content) -> Self {
        let digest = match content {
            Content::Whole { chunk, .. } => *chunk,
            Content::Listed { lists, .. } => id_of(Kind::Pages, &lists.iter().flat_map(|id| id.0).collect::<Vec<_>>()),
        };
        Self::File { executable: mode & 0o100 != 0, size: content.size(), digest }
    }

    fn of(entry: Option<&Entry>) -> Option<Self> {
        match entry? {
            Entry { node: Node::File(content), mode, .. } => Some(Self::file(*mode, content)),
            Entry { node: Node::Link(target), .. } => Some(Self::Link(target.clone())),
            Entry { node: Node::Folder(_), .. } => None,
        }
    }
}

impl StoredChange {
    pub fn change(&self) -> Change {
        Change { path: self.path.clone(), old: Version::of(self.old.as_ref()), new: Version::of(self.new.as_ref()) }
    }

    pub fn is_deletion(&self) -> bool {
        self.new.is_none()
    }

    /// The old contents, where a [`Merger`] may need them.
    fn base(&self, space: &Space) -> Result<Vec<u8>> {
        match (contents(self.old.as_ref()), contents(self.new.as_ref())) {
            (Some(old), Some(new)) if old.size().max(new.size()) <= LARGEST_MERGED => space.whole(old),
            _ => Ok(Vec::new()),
        }
    }
}

fn contents(entry: Option<&Entry>) -> Option<&Content> {
    if let Node::File(content) = &entry?.node { Some(content) } else { None }
}

/// Whether some file system takes `name` for `.git`.
fn is_git(name: &OsStr) -> bool {
    let unseen =
        |c: char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name = name.to_string_lossy().replace(unseen, "").to_ascii_lowercase();
    name.split('\\')
        .any(|part| matches!(part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']), ".git" | "git~1"))
}

impl Space {
    /// In the order of their paths. Folders that are the same on both sides are not read.
    pub fn changes(&self, old: SnapshotId, new: SnapshotId) -> Result<Vec<StoredChange>> {
        let mut found = Vec::new();
        if old != new {
            let sides = [folder::load_root(self, old)?, folder::load_root(self, new)?];
            self.compare(Path::new(""), &sides, &Ignored::default(), &mut found)?;
        }
        Ok(found)
    }

    fn compare(&self, at: &Path, sides: &[Folder; 2], above: &Ignored, found: &mut Vec<StoredChange>) -> Result<()> {
        let ignored = above.within(self, at, sides)?;
        for name in sides.iter().flat_map(Folder::keys).collect::<BTreeSet<_>>() {
            let [old, new] = sides.each_ref().map(|side| side.get(name));
            if old == new || is_git(name) {
                continue;
            }
            let path = at.join(name);
            if old.and_then(Entry::folder) != new.and_then(Entry::folder)
                && let Some(below) = ignored.enter(self, &path)?
            {
                self.compare(&path, &[folder::load_below(self, old)?, folder::load_below(self, new)?], &below, found)?;
            }
            if Version::of(old) != Version::of(new) && ignored.keeps_file(self, &path)? {
                let [old, new] = [old, new].map(|entry| entry.filter(|entry| entry.folder().is_none()).cloned());
                found.push(StoredChange { path, old, new });
            }
        }
        Ok(())
    }

    /// Stores `base` with the new side of each of `changes`.
    pub fn with_changes(&self, base: SnapshotId, changes: &[StoredChange]) -> Result<SnapshotId> {
        let mut batch = self.batch();
        let edits = changes.iter().map(|change| (change.path.as_path(), change.new.as_ref())).collect();
        let root = self.edit(&mut batch, folder::load_root(self, base)?, edits)?;
        batch.commit()?;
        Ok(root.id)
    }

    /// Stores `base` with the one entry of `copy`, an import of a whole path, in the place of whatever is at `to`.
    pub fn with_copy(&self, base: SnapshotId, to: &Path, copy: SnapshotId) -> Result<SnapshotId> {
        let (path, mut entries) = (PathBuf::from_iter(folder::names_in(to)?), folder::load_root(self, copy)?);
        let new = entries.pop_first().filter(|_| entries.is_empty() && path.file_name().is_some());
        let (_, new) = new.ok_or_else(|| crate::Error::Invalid("a copy is one file or folder, with a name".into()))?;
        self.with_changes(base, &[StoredChange { path, old: None, new: Some(new) }])
    }

    fn edit(&self, batch: &mut Batch, mut folder: Folder, edits: Vec<(&Path, Option<&Entry>)>) -> Result<FolderRef> {
        let (mut here, mut deeper) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (path, entry) in edits {
            let mut names = path.iter();
            match (names.next().unwrap_or_default(), names.as_path()) {
                (name, rest) if rest.as_os_str().is_empty() => here.push((name, entry)),
                (name, rest) => deeper.entry(name).or_default().push((rest, entry)),
            }
        }
        for (name, edits) in deeper {
            let node = Node::Folder(self.edit(batch, folder::load_below(self, folder.get(name))?, edits)?);
            let old = folder.get(name).filter(|old| old.folder().is_some());
            let (mode, mtime_ns) = old.map_or((0o755, FIXED_MTIME_NS), |old| (old.mode, old.mtime_ns));
            folder.insert(name.into(), Entry { mode, mtime_ns, node });
        }
        for (name, entry) in here {
            match entry {
                Some(entry) => drop(folder.insert(name.into(), entry.clone())),
                // A folder has taken the file's place.
                None if folder.get(name).is_some_and(|entry| entry.folder().is_some()) => {}
                None => drop(folder.remove(name)),
            }
        }
        folder::store(batch, &folder)
    }

    /// The names at the top of a snapshot.
    pub fn names(&self, id: SnapshotId) -> Result<Vec<PathBuf>> {
        Ok(folder::load_root(self, id)?.into_keys().map(PathBuf::from).collect())
    }

    /// The caller has checked the size.
    fn whole(&self, content: &Content) -> Result<Vec<u8>> {
        gather(content.size(), |emit| content::load(self, content, |offset, bytes| emit(offset, &bytes)))
    }

    /// A file that git or ax would read, unless it is missing or absurdly large.
    fn small_entry(&self, entry: Option<&Entry>, most: u64) -> Result<Option<Vec<u8>>> {
        contents(entry).filter(|content| content.size() <= most).map(|content| self.whole(content)).transpose()
    }
}

/// Contents that come in pieces, with zeros for their holes.
fn gather(size: u64, read: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<Vec<u8>> {
    let beyond = || crate::Error::Invalid("a file has data beyond its size".into());
    let mut whole = vec![0; size.try_into().map_err(|_| beyond())?];
    read(&mut |offset, bytes| {
        let place = usize::try_from(offset).ok().and_then(|start| whole.get_mut(start..)?.get_mut(..bytes.len()));
        place.map(|place| place.copy_from_slice(bytes)).ok_or_else(beyond)
    })?;
    Ok(whole)
}
