//! Recognises other folders that hold the same project: a worktree, a clone, a copy, or the folder under a new name.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ax_snapshot::{IGNORE_FILES, git_output, git_reader};
use serde::{Deserialize, Serialize};

use super::identity;

const MOST_STAMPS: usize = 200;
const MOST_SAMPLES: usize = 32;
const LARGEST_SAMPLE: u64 = 1 << 20;
/// How many entries are looked at in the search for samples.
const MOST_SEARCHED: usize = 1000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Project {
    top: OsString,
    /// Its first commit, if it is a git repository.
    root: Option<String>,
    /// The stamps of the entries at its top.
    stamps: BTreeSet<u64>,
    /// The relative paths and the digests of some of the files that are nearest to its top.
    #[serde(default)]
    samples: Vec<(OsString, String)>,
}

fn is_repository(top: &Path) -> bool {
    top.join(".git").exists()
}

fn names_in(folder: &Path) -> BTreeSet<OsString> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

fn stamps(top: &Path, names: &BTreeSet<OsString>) -> BTreeSet<u64> {
    names.iter().filter_map(|name| identity::stamp(top, name.as_ref())).take(MOST_STAMPS).collect()
}

/// Returns the hash of a regular file that is neither empty nor large.
fn digest(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|found| found.is_file() && (1..=LARGEST_SAMPLE).contains(&found.len()))?;
    Some(blake3::hash(&std::fs::read(path).ok()?).to_hex()[..16].into())
}

/// Picks the files by which a copy is recognised. It skips ignore files, since many projects have the same ones.
fn samples(top: &Path) -> Vec<(OsString, String)> {
    let (mut pending, mut found) = (VecDeque::from([PathBuf::new()]), Vec::new());
    for _ in 0..MOST_SEARCHED {
        let Some(relative) = pending.pop_front().filter(|_| found.len() < MOST_SAMPLES) else { break };
        let path = top.join(&relative);
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let is_wanted = |name: &OsString| name != ".git" && IGNORE_FILES.iter().all(|rules| name != rules);
            pending.extend(names_in(&path).into_iter().filter(is_wanted).map(|name| relative.join(name)));
        }
        found.extend(digest(&path).map(|digest| (relative.into(), digest)));
    }
    found
}

impl Project {
    /// Describes the repository that `inner` lies in, or `folder` if there is none. If `inner` is a subfolder of that, it
    /// is described too, so that a copy of it alone is recognised.
    pub(super) fn around(folder: &Path, inner: &Path) -> Vec<Self> {
        let repository = inner.ancestors().find(|top| is_repository(top));
        let first = ["rev-list", "--first-parent", "--max-parents=0", "HEAD", "--"];
        let root =
            repository.and_then(|top| String::from_utf8(git_output(git_reader(top).args(first), b"").ok()?).ok());
        let top = repository.unwrap_or(folder);
        let whole = Self { top: top.into(), root, stamps: stamps(top, &names_in(top)), samples: samples(top) };
        let part = || Self { top: inner.into(), root: None, stamps: BTreeSet::new(), samples: samples(inner) };
        [whole].into_iter().chain((inner != top).then(part)).collect()
    }

    /// Returns whether `place`, whose entries have `names`, has most of the sampled names at its top, and one of the files.
    fn resembles(&self, place: &Path, names: &BTreeSet<OsString>) -> bool {
        let own: BTreeSet<_> = self.samples.iter().filter_map(|(path, _)| Path::new(path).iter().next()).collect();
        own.iter().filter(|name| names.contains(**name)).count() * 2 > own.len()
            && self.samples.iter().any(|(path, own)| digest(&place.join(path)).as_ref() == Some(own))
    }

    pub(super) fn add_to(self, all: &mut Vec<Self>) {
        match all.iter_mut().find(|known| known.top == self.top && known.root == self.root) {
            Some(known) => {
                known.stamps.extend(self.stamps);
                // Earlier samples stay for a while, since older copies have those.
                known.samples.retain(|sample| !self.samples.contains(sample));
                known.samples.splice(..0, self.samples);
                known.samples.truncate(2 * MOST_SAMPLES);
            }
            None => all.push(self),
        }
    }
}

/// Returns pairs of a project's top and one of the `places` that holds the same project.
pub(super) fn copies<'a>(all: &[Project], places: impl Iterator<Item = &'a Path>) -> Vec<(PathBuf, PathBuf)> {
    if all.is_empty() {
        return Vec::new();
    }
    let roots: String =
        all.iter().filter_map(|project| project.root.as_ref()).flat_map(|id| [id.as_str(), "\n"]).collect();
    let mut found = Vec::new();
    for place in places {
        let ask = || git_output(git_reader(place).args(["cat-file", "--batch-check"]), roots.as_bytes()).ok();
        let objects = (!roots.is_empty() && is_repository(place)).then(ask).flatten().unwrap_or_default();
        let names = names_in(place);
        let (objects, stamps) = (String::from_utf8_lossy(&objects), stamps(place, &names));
        let is_same = |project: &&Project| {
            project.root.as_ref().is_some_and(|root| objects.contains(&format!("{root} commit")))
                || !project.stamps.is_disjoint(&stamps)
                || project.resembles(place, &names)
        };
        let others = all.iter().filter(|project| project.top != place).filter(is_same);
        found.extend(others.map(|project| (PathBuf::from(&project.top), place.to_owned())));
    }
    found
}
