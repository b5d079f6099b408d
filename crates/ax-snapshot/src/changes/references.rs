//! The branches of a snapshot's git repositories: which the agent moved, and how the user's get into a sandbox.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::{StoredChange, Version};
use crate::error::Result;
use crate::folder::{Entry, Folder, Node};
use crate::patterns::GIT;
use crate::tree::FIXED_MTIME_NS;
use crate::{Space, content, load};

const LARGEST_LIST: u64 = 64 << 20;
const LARGEST_REFERENCE: u64 = 4096;
const HEAD: &str = "HEAD";
const BRANCHES: &str = "refs/heads/";
const STASH: &str = "refs/stash";

#[derive(Debug, Clone)]
pub struct GitRef {
    /// The top of its repository.
    pub repository: PathBuf,
    pub name: String,
    /// The commit's id, in hex.
    pub id: String,
}

/// The changes that bring the user's commits into a sandbox's repository.
#[derive(Default)]
pub struct GitUpdate {
    /// Objects come before the files that name them, so the repository is valid after each change.
    pub changes: Vec<StoredChange>,
    pub moved: Vec<GitRef>,
    /// The names under which the user's branches were stored where the agent's own stay.
    pub diverged: Vec<GitRef>,
}

/// The text of each reference: an id, or `ref: NAME`.
#[derive(Clone, Default, PartialEq)]
struct References(BTreeMap<String, String>);

impl References {
    fn head_branch(&self) -> Option<&str> {
        self.0.get(HEAD)?.strip_prefix("ref: ")
    }

    fn id(&self, name: &str) -> Option<&String> {
        let name = self.head_branch().filter(|_| name == HEAD).unwrap_or(name);
        self.0.get(name).filter(|id| matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }
}

impl Space {
    /// Returns the `HEAD`, branches and stashes of `now` whose commits none of the `known` snapshots names, and its new
    /// tags. Last come the commits that it left behind on a detached `HEAD`.
    pub fn agents_references(&self, top: &Path, known: [SnapshotId; 2], now: SnapshotId) -> Result<Vec<GitRef>> {
        let abandoned = self.abandoned_commits(top, known, now)?;
        let (known, now) =
            ([self.references(known[0], top)?, self.references(known[1], top)?], self.references(now, top)?);
        let ids: HashSet<_> = known.iter().flat_map(|known| known.0.values()).collect();
        let own = |name: &String| {
            let id = now.id(name)?;
            let is_new = match name.starts_with("refs/tags/") {
                true => known.iter().all(|known| known.id(name) != Some(id)),
                false => (name == HEAD || name.starts_with(BRANCHES) || name.starts_with(STASH)) && !ids.contains(id),
            };
            is_new.then(|| GitRef { repository: top.into(), name: name.clone(), id: id.clone() })
        };
        Ok(now.0.keys().filter_map(own).chain(abandoned).collect())
    }

    /// Returns the commits that were made on a detached `HEAD` which then moved elsewhere, newest first.
    fn abandoned_commits(&self, top: &Path, known: [SnapshotId; 2], now: SnapshotId) -> Result<Vec<GitRef>> {
        let log = |id| self.text(self.entry(id, &top.join(GIT).join("logs/HEAD"))?.as_ref(), LARGEST_LIST);
        let (known, now) = ([log(known[0])?, log(known[1])?], log(now)?);
        let known: HashSet<_> = known.iter().flat_map(|log| log.lines()).collect();
        let (mut made, mut left) = (HashSet::new(), Vec::new());
        for (ids, message) in now.lines().filter(|line| !known.contains(line)).filter_map(|line| line.split_once('\t'))
        {
            match message.strip_prefix("checkout: moving from ") {
                // Git names a branch here if there was one.
                Some(rest) => left.extend(rest.split(' ').next().filter(|from| made.remove(from))),
                None if message.starts_with("reset:") => {}
                None => made.extend(ids.split(' ').nth(1)),
            }
        }
        let reference = |(number, id): (usize, &str)| {
            let name = if number == 0 { "refs/detached".into() } else { format!("refs/detached-{number}") };
            GitRef { repository: top.into(), name, id: id.into() }
        };
        Ok(left.into_iter().rev().enumerate().map(reference).collect())
    }

    /// Returns the references of `new` that are missing from `old`, or are elsewhere there.
    pub fn references_not_in(&self, top: &Path, old: SnapshotId, new: SnapshotId) -> Result<Vec<GitRef>> {
        let (old, new) = (self.references(old, top)?, self.references(new, top)?);
        let moved = |name: &String| {
            let id = new.id(name).filter(|id| old.id(name) != Some(id))?;
            Some(GitRef { repository: top.into(), name: name.clone(), id: id.clone() })
        };
        Ok(new.0.keys().filter_map(moved).collect())
    }

    pub fn references_differ(&self, top: &Path, old: SnapshotId, new: SnapshotId) -> Result<bool> {
        Ok(self.references(old, top)? != self.references(new, top)?)
    }

    /// Adds what the user did to the repository at `top` between `old` and `new`. A branch of the sandbox's moves only
    /// if its commit is the user's old one or is `known` to the user, so that no commit of the agent's is lost.
    pub fn plan_git_update(
        &self,
        top: &Path,
        [old, new, sandbox]: [SnapshotId; 3],
        known: &[String],
        update: &mut GitUpdate,
    ) -> Result<()> {
        let (git, was, users) = (top.join(GIT), self.references(old, top)?, self.references(new, top)?);
        let agents = self.references(sandbox, top)?;
        // The agent has removed the repository, or each of the two has made one.
        if was.0.is_empty() != agents.0.is_empty() {
            return Ok(());
        }
        let may_move = |name: &str| agents.id(name).is_none_or(|id| was.id(name) == Some(id) || known.contains(id));
        let mut next = agents.clone();
        if agents.0.get(HEAD) == was.0.get(HEAD) && may_move(HEAD) && users.head_branch().is_none_or(may_move) {
            next.0.extend(users.0.get(HEAD).map(|head| (HEAD.to_owned(), head.clone())));
        }
        let changed = users.0.iter().filter(|(name, text)| was.0.get(*name) != Some(*text));
        for (name, id) in changed.filter(|(name, _)| *name != HEAD && !name.starts_with(STASH)) {
            // Only the user's own index fits a new commit on the branch that is checked out.
            let lacks_index = next.head_branch() == Some(name.as_str()) && users.head_branch() != Some(name.as_str());
            let reference = |name: &str| GitRef { repository: top.into(), name: name.into(), id: id.clone() };
            if agents.0.get(name) == Some(id) {
                continue;
            } else if may_move(name) && !lacks_index {
                next.0.insert(name.clone(), id.clone());
                update.moved.push(reference(name));
            } else if let Some(branch) = name.strip_prefix(BRANCHES) {
                let name = format!("refs/remotes/user/{branch}");
                update.diverged.push(reference(&name));
                next.0.insert(name, id.clone());
            }
        }

        for folder in ["objects", "lfs/objects"].map(|folder| git.join(folder)) {
            let added = self.new_files(&folder, sandbox, new)?.into_iter();
            update.changes.extend(added.map(|change| StoredChange { path: folder.join(&change.path), ..change }));
        }
        let mut replace = |name: &OsStr, new: Option<Entry>| -> Result<()> {
            let path = git.join(name);
            let old = self.entry(sandbox, &path)?;
            if Version::of(old.as_ref()) != Version::of(new.as_ref()) {
                update.changes.push(StoredChange::new(path, old, new));
            }
            Ok(())
        };
        let checks_out = next.id(HEAD) != agents.id(HEAD) && next.id(HEAD) == users.id(HEAD);
        for (name, entry) in load::below(self, self.entry(new, &git)?.as_ref())? {
            let is_index = name == "index" || name.as_encoded_bytes().starts_with(b"sharedindex.");
            if (is_index && checks_out) || name == "shallow" || (name == "config" && agents.0.is_empty()) {
                replace(&name, Some(entry))?;
            }
        }
        let mut batch = self.batch();
        for (name, text) in next.0.iter().rev().filter(|(name, text)| agents.0.get(*name) != Some(*text)) {
            let line = format!("{text}\n");
            let node = Node::File(content::store(&mut batch, line.as_bytes(), line.len() as u64, &git)?);
            replace(name.as_ref(), Some(Entry::new(0o644, FIXED_MTIME_NS, node)))?;
        }
        batch.commit().map(drop)
    }

    /// Stores `base` with the `.git` that `source` has in each of `repositories`.
    pub fn with_repositories(
        &self,
        base: SnapshotId,
        source: SnapshotId,
        repositories: &[PathBuf],
    ) -> Result<SnapshotId> {
        let taken = |top: &PathBuf| Ok(StoredChange::new(top.join(GIT), None, self.entry(source, &top.join(GIT))?));
        self.with_changes(base, &repositories.iter().map(taken).collect::<Result<Vec<_>>>()?)
    }

    fn references(&self, id: SnapshotId, top: &Path) -> Result<References> {
        let git = top.join(GIT);
        let text = |name: &str| self.text(self.entry(id, &git.join(name))?.as_ref(), LARGEST_LIST);
        let packed = text("packed-refs")?;
        let packed =
            packed.lines().filter_map(|line| line.split_once(' ')).filter(|(_, name)| name.starts_with("refs/"));
        let mut found = References(packed.map(|(id, name)| (name.into(), id.into())).collect());
        self.read_loose("refs", &load::below(self, self.entry(id, &git.join("refs"))?.as_ref())?, &mut found)?;
        // Only the newest stash has a reference of its own.
        let stashes = text("logs/refs/stash")?;
        let older = stashes.lines().rev().filter_map(|line| line.split(' ').nth(1)).enumerate().skip(1);
        found.0.extend(older.map(|(number, id)| (format!("{STASH}-{number}"), id.to_owned())));
        found.0.extend(Some(text(HEAD)?).filter(|head| !head.is_empty()).map(|head| (HEAD.to_owned(), head)));
        Ok(found)
    }

    fn read_loose(&self, prefix: &str, folder: &Folder, found: &mut References) -> Result<()> {
        for (name, entry) in folder {
            let name = format!("{prefix}/{}", name.to_string_lossy());
            match entry.folder() {
                Some(below) => self.read_loose(&name, &load::folder(self, below)?, found)?,
                None => drop(found.0.insert(name, self.text(Some(entry), LARGEST_REFERENCE)?)),
            }
        }
        Ok(())
    }

    fn text(&self, entry: Option<&Entry>, most: u64) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.small_entry(entry, most)?.unwrap_or_default()).trim().into())
    }
}
