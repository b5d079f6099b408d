//! Keeps what an agent wrote from widening what a folder sends.
//!
//! Before an agent's version of an ignore file can reach the folder, the user's own version is saved here. From then on
//! a file is sent only if both versions allow it, until the user agrees to the new rules.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ax_snapshot::{IGNORE_FILES, Import, Withhold};
use serde::{Deserialize, Serialize};

use super::{Folder, state};

const FILE: &str = "rules.json";

/// Paths are absolute, so that it also holds for a folder above or below the one that was pulled into.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Memory {
    guards: Vec<Guard>,
    /// Files that an agent's commits added.
    added: BTreeSet<OsString>,
    /// Files that rules are read from through a link or a setting.
    indirect: BTreeSet<OsString>,
}

/// An ignore file that an agent changed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Guard {
    path: OsString,
    own: String,
    /// The file as the pull left it. What differs from this later is the user's own edit. It is unknown where the
    /// agent's version may arrive by another way, such as a patch or a branch.
    pulled: Option<String>,
}

impl Guard {
    /// The user's rules, with the lines that they have added or removed since.
    fn users_rules(&self) -> String {
        let Some(pulled) = &self.pulled else { return self.own.clone() };
        let now = text_of(self.path.as_ref());
        let [own, pulled, current] = [&self.own, pulled, &now].map(|text| text.lines().collect::<HashSet<_>>());
        let kept = self.own.lines().filter(|line| current.contains(line) || !pulled.contains(line));
        let added = now.lines().filter(|line| !pulled.contains(line) && !own.contains(line));
        kept.chain(added).flat_map(|line| [line, "\n"]).collect()
    }
}

fn text_of(path: &Path) -> String {
    let bytes = path.is_file().then(|| std::fs::read(path).ok()).flatten().unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into()
}

/// Without an `AX_HOME` nothing was ever pulled.
fn load() -> Result<Memory> {
    state::path(FILE).map_or_else(|_| Ok(Memory::default()), |path| state::read(&path))
}

fn update<T>(change: impl FnOnce(&mut Memory) -> T) -> Result<T> {
    let lock = state::lock_file(&state::path("")?)?;
    lock.lock()?;
    let before = load()?;
    let mut memory = before.clone();
    let result = change(&mut memory);
    if memory != before {
        state::write(&state::path(FILE)?, &memory)?;
    }
    Ok(result)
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

/// Saves the user's version of an ignore file. Returns whether all edits of it so far could be told apart.
pub(crate) fn guard(path: &Path) -> Result<bool> {
    let path = usual_spelling(path);
    update(|memory| {
        let old = memory.guards.iter().position(|guard| guard.path == path).map(|index| memory.guards.remove(index));
        let own = old.as_ref().map_or_else(|| text_of(&path), Guard::users_rules);
        memory.guards.push(Guard { path: path.into(), own, pulled: None });
        old.is_none_or(|old| old.pulled.is_some())
    })
}

/// Notes that later edits of a guarded file are the user's.
pub(super) fn mark_pulled(path: &Path) -> Result<()> {
    let path = usual_spelling(path);
    update(|memory| {
        for guard in memory.guards.iter_mut().filter(|guard| guard.path == path) {
            guard.pulled = Some(text_of(&path));
        }
    })
}

pub(super) fn mark_added(paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    update(|memory| memory.added.extend(paths.map(OsString::from)))
}

/// What an import of `folder` has to hold back.
pub(crate) fn reasons(folder: &Folder) -> Result<Withhold> {
    let memory = load()?;
    let applies = |guard: &&Guard| {
        let path = Path::new(&guard.path);
        let is_above = path.parent().is_some_and(|parent| folder.path.starts_with(parent));
        is_above || path.starts_with(&folder.path) || memory.indirect.contains(&guard.path)
    };
    let rules: BTreeMap<_, _> = memory
        .guards
        .iter()
        .filter(applies)
        .map(|guard| (guard.path.clone().into(), guard.users_rules().into()))
        .collect();
    Ok(Withhold { rules, added: memory.added.into_iter().map(PathBuf::from).collect(), paths: BTreeSet::new() })
}

/// The user has agreed to the rules in `folder` as they are.
pub(crate) fn trust(folder: &Folder) -> Result<()> {
    let is_elsewhere = |path: &OsString| !Path::new(path).starts_with(&folder.path);
    update(|memory| {
        memory.guards.retain(|guard| is_elsewhere(&guard.path));
        memory.added.retain(is_elsewhere);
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
    // Where AX_HOME cannot be made, nothing can be pulled or pushed either.
    if state::path("").and_then(|path| state::lock_file(&path)).is_err() {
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
