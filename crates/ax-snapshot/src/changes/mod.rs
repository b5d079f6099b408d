//! What differs between two snapshots, as git would see it: files and links, without `.git` and what is ignored.

mod compare;
mod databases;
mod edits;
mod everything;
mod ignored;
mod journal;
mod lines;
mod merge;
mod patch;
mod references;
mod repository;
mod target;
mod uncommitted;
mod wire;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use ax_core::id::{ObjectId, SnapshotId};
use serde::{Deserialize, Serialize};

pub use self::compare::Comparison;
pub use self::edits::UserEdits;
pub use self::journal::Journal;
use self::merge::Emit;
pub use self::merge::{Destination, Merged, Merger, is_conflict_file};
pub use self::patch::LARGEST_IN_PATCH;
pub use self::references::{GitRef, GitUpdate};
pub use self::wire::Fate;
use crate::content::Content;
use crate::error::Result;
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::object::{Kind, id_of};
use crate::tree::folder_like;
use crate::{Batch, Space, load};

/// Larger files are not merged line by line.
const LARGEST_MERGED: u64 = 4 << 20;

/// The file or link that one side has at a path. Equal versions have equal contents.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    File { executable: bool, size: u64, digest: ObjectId },
    Link(#[serde(with = "any_path")] PathBuf),
}

/// A path and its two versions, of which one may be missing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub old: Option<Version>,
    pub new: Option<Version>,
}

/// A change whose contents are in a [`Space`].
#[derive(Debug, Clone)]
pub struct StoredChange {
    pub path: PathBuf,
    /// Only [`Space::compare_everything`] returns changes to ignored files.
    pub is_ignored: bool,
    old: Option<Entry>,
    new: Option<Entry>,
    /// This and the next two fields are passed on to a [`Merger`]. `PullResponse.File` in `ax.v1` describes them.
    withheld_modes: Vec<u32>,
    reverts_edit: bool,
    database: Vec<Change>,
}

/// Serializes a path that may not be UTF-8.
mod any_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

impl Change {
    fn reversed(self) -> Self {
        Self { path: self.path, old: self.new, new: self.old }
    }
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
            Entry { node: Node::Folder(_) | Node::Pipe, .. } => None,
        }
    }
}

impl StoredChange {
    fn new(path: PathBuf, old: Option<Entry>, new: Option<Entry>) -> Self {
        Self {
            path,
            is_ignored: false,
            old,
            new,
            withheld_modes: Vec::new(),
            reverts_edit: false,
            database: Vec::new(),
        }
    }

    /// Returns whether git would see a change.
    pub fn alters_contents(&self) -> bool {
        Version::of(self.old.as_ref()) != Version::of(self.new.as_ref())
    }

    fn narrows_permissions(&self) -> bool {
        self.withheld_modes.last().is_some_and(|bits| *bits != 0)
    }

    pub fn is_in_database(&self) -> bool {
        !self.database.is_empty()
    }

    fn is_side_file(&self) -> bool {
        self.database.first().is_some_and(|main| main.path != self.path)
    }

    /// Returns whether it is at or below `path`. A database's side files count as that database.
    pub fn is_within(&self, path: &Path) -> bool {
        self.path.starts_with(path) || self.database.iter().any(|part| part.path == path)
    }

    pub fn change(&self) -> Change {
        Change { path: self.path.clone(), old: Version::of(self.old.as_ref()), new: Version::of(self.new.as_ref()) }
    }

    pub fn is_deletion(&self) -> bool {
        self.new.is_none()
    }

    /// Returns the old contents, where a [`Merger`] may need them.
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

/// Returns whether some file system takes `name` for `.git`.
fn is_git(name: &OsStr) -> bool {
    let unseen =
        |c: char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name = name.to_string_lossy().replace(unseen, "").to_ascii_lowercase();
    name.split('\\')
        .any(|part| matches!(part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']), ".git" | "git~1"))
}

impl Space {
    /// Stores `base` with the new side of each of `changes`.
    pub fn with_changes(&self, base: SnapshotId, changes: &[StoredChange]) -> Result<SnapshotId> {
        if changes.is_empty() {
            return Ok(base);
        }
        let mut batch = self.batch();
        let edits = changes.iter().map(|change| (change.path.as_path(), change.new.as_ref())).collect();
        let root = self.edit(&mut batch, load::root_to_edit(self, base)?, edits)?;
        batch.commit()?;
        Ok(root.id)
    }

    /// Stores `base` with the one entry of `copy`, an import of a whole path, in the place of whatever is at `to`.
    pub fn with_copy(&self, base: SnapshotId, to: &Path, copy: SnapshotId) -> Result<SnapshotId> {
        let (path, mut entries) = (PathBuf::from_iter(folder::names_in(to)?), load::root(self, copy)?);
        let new = entries.pop_first().filter(|_| entries.is_empty() && path.file_name().is_some());
        let (_, new) = new.ok_or_else(|| crate::Error::Invalid("a copy is one file or folder, with a name".into()))?;
        self.with_changes(base, &[StoredChange::new(path, None, Some(new))])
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
            let old = folder.get(name);
            let entry = folder_like(old, self.edit(batch, load::below(self, old)?, edits)?);
            folder.insert(name.into(), entry);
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

    /// Returns the names at the top of a snapshot.
    pub fn names(&self, id: SnapshotId) -> Result<Vec<PathBuf>> {
        Ok(load::root(self, id)?.into_keys().map(PathBuf::from).collect())
    }

    /// Returns whether a snapshot has a file, a link or a folder at `path`.
    pub fn has(&self, id: SnapshotId, path: &Path) -> Result<bool> {
        Ok(path.as_os_str().is_empty() || self.entry(id, path)?.is_some())
    }

    fn entry(&self, id: SnapshotId, path: &Path) -> Result<Option<Entry>> {
        let mut names = path.iter();
        let mut entry = load::root(self, id)?.remove(names.next().unwrap_or_default());
        for name in names {
            entry = load::below(self, entry.as_ref())?.remove(name);
        }
        Ok(entry)
    }

    /// Reads a whole file into memory. The caller has checked its size.
    fn whole(&self, content: &Content) -> Result<Vec<u8>> {
        gather(content.size(), |emit| load::content(self, content, |offset, bytes| emit(offset, &bytes)))
    }

    /// Reads a file, or returns `None` if it is missing or has more than `most` bytes.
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
