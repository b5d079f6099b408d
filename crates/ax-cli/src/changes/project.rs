//! Recognises other folders that hold the same project: a worktree, a clone, a copy, or the folder under a new name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ax_snapshot::{git_output, git_reader};
use serde::{Deserialize, Serialize};

use super::identity;

const MOST_STAMPS: usize = 200;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Project {
    top: OsString,
    /// Its first commit, if it is a git repository.
    root: Option<String>,
    /// Of the entries at its top.
    stamps: BTreeSet<u64>,
}

fn is_repository(top: &Path) -> bool {
    top.join(".git").exists()
}

fn stamps(top: &Path) -> impl Iterator<Item = u64> {
    let entries = top.read_dir().into_iter().flatten().flatten();
    entries.filter_map(move |entry| identity::stamp(top, entry.file_name().as_ref())).take(MOST_STAMPS)
}

impl Project {
    /// The repository that `path` lies in, and otherwise `folder`.
    pub(super) fn of(folder: &Path, path: &Path) -> Self {
        let repository = path.ancestors().find(|top| is_repository(top));
        let first = ["rev-list", "--first-parent", "--max-parents=0", "HEAD", "--"];
        let root =
            repository.and_then(|top| String::from_utf8(git_output(git_reader(top).args(first), b"").ok()?).ok());
        let top = repository.unwrap_or(folder);
        Self { top: top.into(), root, stamps: stamps(top).collect() }
    }

    pub(super) fn add_to(self, all: &mut Vec<Self>) {
        match all.iter_mut().find(|known| known.top == self.top && known.root == self.root) {
            Some(known) => known.stamps.extend(self.stamps),
            None => all.push(self),
        }
    }
}

/// Pairs of a project's top and another place at which that project is: `folder`, or one above or just below it.
pub(super) fn copies(all: &[Project], folder: &Path) -> Vec<(PathBuf, PathBuf)> {
    if all.is_empty() {
        return Vec::new();
    }
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    let roots: String =
        all.iter().filter_map(|project| project.root.as_ref()).flat_map(|id| [id.as_str(), "\n"]).collect();
    let mut found = Vec::new();
    for place in folder.ancestors().map(PathBuf::from).chain(below) {
        let ask = || git_output(git_reader(&place).args(["cat-file", "--batch-check"]), roots.as_bytes()).ok();
        let objects = (!roots.is_empty() && is_repository(&place)).then(ask).flatten().unwrap_or_default();
        let (objects, stamps) = (String::from_utf8_lossy(&objects), stamps(&place).collect());
        let is_same = |project: &&Project| {
            project.root.as_ref().is_some_and(|root| objects.contains(&format!("{root} commit")))
                || !project.stamps.is_disjoint(&stamps)
        };
        let others = all.iter().filter(|project| project.top != place).filter(is_same);
        found.extend(others.map(|project| (PathBuf::from(&project.top), place.clone())));
    }
    found
}
