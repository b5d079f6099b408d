//! Keeps what an agent wrote from widening what a folder sends.
//!
//! Before an agent's version of an ignore file can reach the folder, the user's own version is saved here. From then on
//! a file is sent only if both versions allow it, until the user agrees to the new rules. That holds in every
//! folder with the same project, since a merge, a patch or a copy can take the agent's version there.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ax_snapshot::{IGNORE_FILES, Import, Withhold};
use serde::{Deserialize, Serialize};

use super::project::{self, Project};
use super::{Folder, state};

const FILE: &str = "ignore-rules.json";

/// Paths are absolute, so that it also holds for a folder above or below the one that was pulled into.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Memory {
    /// Oldest first.
    guards: Vec<Guard>,
    /// Files that an agent's commits added, each with the `clock` of that time.
    tracked: Vec<(OsString, u64)>,
    /// Files that rules are read from through a link or a setting.
    indirect: BTreeSet<OsString>,
    /// Those that the guarded and the added files lie in.
    projects: Vec<Project>,
    /// Folders in which the user agreed to the rules, each with the `clock` of that time.
    accepted: Vec<(OsString, u64)>,
    /// Counts the times that the user agreed.
    clock: u64,
}

/// An ignore file that an agent changed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Guard {
    path: OsString,
    own: Vec<u8>,
    /// The file as the pull left it. What differs from this later is the user's own edit. It is unknown where the
    /// agent's version may arrive by another way, such as a patch or a branch.
    pulled: Option<Vec<u8>>,
    clock: u64,
}

impl Guard {
    /// The rules in `now` without the agent's change, but with the lines that the user has added or removed since.
    fn take_back(&self, now: &[u8]) -> Vec<u8> {
        let (own, current) = (HashSet::<_>::from_iter(lines(&self.own)), HashSet::<_>::from_iter(lines(now)));
        let pulled = self.pulled.as_deref().map(|text| HashSet::<_>::from_iter(lines(text)));
        // Where the agent's version is unknown, only a line that keeps more out is taken for the user's.
        let kept = lines(&self.own)
            .filter(|line| current.contains(line) || pulled.as_ref().is_none_or(|pulled| !pulled.contains(line)));
        let added = lines(now).filter(|line| {
            !own.contains(line) && pulled.as_ref().map_or(!line.starts_with(b"!"), |pulled| !pulled.contains(line))
        });
        kept.chain(added).flat_map(|line| [line, &b"\n"[..]]).flatten().copied().collect()
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line))
}

fn text_of(path: &Path) -> Vec<u8> {
    let bytes = path.is_file().then(|| std::fs::read(path).ok()).flatten().unwrap_or_default();
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into()
}

fn load() -> Result<Memory> {
    state::load(FILE)
}

fn update<T>(change: impl FnOnce(&mut Memory) -> T) -> Result<T> {
    state::update(FILE, change)
}

/// Recognises the files that hold ignore rules.
pub(crate) struct RuleFiles(BTreeSet<OsString>);

impl RuleFiles {
    pub(crate) fn load() -> Result<Self> {
        Ok(Self(load()?.indirect))
    }

    pub(crate) fn contains(&self, path: &Path) -> bool {
        let is_named = |name: &&str| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
        IGNORE_FILES.iter().any(is_named) || self.0.contains(path.as_os_str())
    }
}

/// On a file system that ignores case, `.GitIgnore` is the same file as `.gitignore`.
fn usual_spelling(path: &Path) -> PathBuf {
    let usual = IGNORE_FILES.iter().find(|name| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name)));
    usual.map_or_else(|| path.into(), |name| path.with_file_name(name))
}

/// Saves the user's version of an ignore file in `folder`.
pub(crate) fn guard(folder: &Path, path: &Path) -> Result<()> {
    let (path, project) = (usual_spelling(path), Project::of(folder, path));
    update(|memory| {
        project.add_to(&mut memory.projects);
        let guard = Guard { own: text_of(&path), path: path.into(), pulled: None, clock: memory.clock };
        // One that is already there stays as it is, even if a pull marks this one.
        if memory.guards.iter().filter(|old| **old == guard).count() < 2 {
            memory.guards.push(guard);
        }
    })
}

/// Notes that later edits of a file that was just guarded are the user's.
pub(super) fn mark_pulled(folder: &Path, path: &Path) -> Result<()> {
    let (path, project) = (usual_spelling(path), Project::of(folder, path));
    update(|memory| {
        project.add_to(&mut memory.projects);
        if let Some(guard) = memory.guards.iter_mut().rfind(|guard| guard.path == path && guard.pulled.is_none()) {
            guard.pulled = Some(text_of(&path));
        }
    })
}

/// `paths` start from `top`, the top of their repository.
pub(super) fn mark_added(top: &Path, paths: &[PathBuf]) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let project = Project::of(top, top);
    update(|memory| {
        project.add_to(&mut memory.projects);
        let clock = memory.clock;
        memory.tracked.extend(paths.iter().map(|path| (top.join(path).into(), clock)));
    })
}

/// What an import of `folder` has to hold back.
pub(crate) fn reasons(folder: &Folder) -> Result<Withhold> {
    let memory = load()?;
    let copies = project::copies(&memory.projects, &folder.path);
    // The path itself and the same path in each copy, except where the user has agreed since.
    let places = |path: &OsString, clock: u64| {
        let path = Path::new(path);
        let copied = copies.iter().filter_map(|(top, copy)| Some(copy.join(path.strip_prefix(top).ok()?)));
        let is_open = |place: &PathBuf| !memory.accepted.iter().any(|(top, at)| *at >= clock && place.starts_with(top));
        copied.chain([path.to_owned()]).filter(is_open).collect::<BTreeSet<_>>()
    };
    let mut rules = BTreeMap::<PathBuf, Vec<u8>>::new();
    for guard in memory.guards.iter().rev() {
        for path in places(&guard.path, guard.clock) {
            let is_above = path.parent().is_some_and(|parent| folder.path.starts_with(parent));
            if is_above || path.starts_with(&folder.path) || memory.indirect.contains(&guard.path) {
                let text = rules.entry(path).or_insert_with_key(|path| text_of(path));
                *text = guard.take_back(text);
            }
        }
    }
    let added = memory.tracked.iter().flat_map(|(path, clock)| places(path, *clock)).collect();
    Ok(Withhold { rules, added, paths: BTreeSet::new() })
}

/// The user has agreed to the rules in `folder` as they are.
pub(crate) fn trust(folder: &Folder) -> Result<()> {
    update(|memory| {
        memory.accepted.retain(|(top, _)| *top != folder.path);
        memory.accepted.push((folder.path.clone().into(), memory.clock));
        memory.clock += 1;
    })
}

/// The files and folders that imports of `folder` have left out and that are still there, relative to it.
pub(crate) fn left_out(folder: &Folder) -> Result<BTreeSet<OsString>> {
    let mut paths: BTreeSet<OsString> = state::read(&state::path(&folder.key)?.join("left-out.json"))?;
    paths.retain(|path| folder.path.join(path).symlink_metadata().is_ok());
    Ok(paths)
}

/// Notes what an import left out, and where it found its rules.
pub(crate) fn remember(folder: &Folder, import: &Import) -> Result<()> {
    if !state::is_writable() {
        return Ok(());
    }
    update(|memory| {
        memory.indirect.extend(import.indirect_rule_files().iter().map(OsString::from));
        let (mut all, found) = (left_out(folder)?, import.ignored().iter().chain(import.withheld()));
        let count = all.len();
        all.extend(found.map(|path| path.components().as_path().as_os_str().to_owned()));
        if all.len() == count { Ok(()) } else { state::write(&state::path(&folder.key)?.join("left-out.json"), &all) }
    })?
}
