//! Keeps what an agent wrote from widening what a folder sends.
//!
//! Before an agent's version of an ignore file can reach the folder, the user's own version is saved here. From then on
//! a file is sent only if both versions allow it, until the user agrees to the new rules. That holds in every
//! folder with the same project, since a merge, a patch or a copy can take the agent's version there.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ax_snapshot::{IGNORE_FILES, Import, Withhold, ignore_lines as lines};
use serde::{Deserialize, Serialize};

use super::project::{self, Project};
use super::{Folder, identity, state};

const FILE: &str = "ignore-rules.json";
/// The state files of one folder, with relative paths: what its imports left out, and where they found rules.
const LEFT_OUT: &str = "left-out.json";
const RULE_FILES: &str = "rule-files.json";

/// Paths are absolute, so that it also holds for a folder above or below the one that was pulled into.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedRules {
    /// The guards, oldest first.
    guards: Vec<Guard>,
    /// Files that an agent's commits added, each with the `clock` of that time.
    tracked: Vec<(OsString, u64)>,
    /// Files that rules are read from through a link or a setting.
    indirect: BTreeSet<OsString>,
    /// The projects that the guarded and the added files lie in.
    projects: Vec<Project>,
    /// Folders in which the user agreed to the rules, each with the `clock` of that time.
    accepted: Vec<(OsString, u64)>,
    /// The number of times that the user has agreed.
    clock: u64,
}

impl SavedRules {
    fn add_projects(&mut self, projects: Vec<Project>) {
        projects.into_iter().for_each(|project| project.add_to(&mut self.projects));
    }
}

/// An ignore file that an agent's version may have replaced.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Guard {
    path: OsString,
    /// If set, `path` is a folder, and the guard is for any ignore file that appears in it besides these.
    #[serde(default)]
    except: Option<BTreeSet<OsString>>,
    /// The user's version.
    own: Vec<u8>,
    /// The file as the pull left it. What differs from this later is the user's own edit. It is unknown where the
    /// agent's version may arrive by another way, such as a patch or a branch.
    pulled: Option<Vec<u8>>,
    clock: u64,
}

impl Guard {
    /// Saves the file at `path` as it is now. The clock is set when the guard is stored.
    fn of(path: &Path) -> Self {
        Self {
            path: usual_spelling(path).into(),
            except: None,
            own: text_of(&usual_spelling(path)),
            pulled: None,
            clock: 0,
        }
    }

    /// Returns the rules in `now` without the agent's change, but with the lines that the user has added or removed
    /// since.
    fn take_back(&self, now: &[u8]) -> Vec<u8> {
        let (own, current) = (HashSet::<_>::from_iter(lines(&self.own)), HashSet::<_>::from_iter(lines(now)));
        let pulled = self.pulled.as_deref().map(|text| HashSet::<_>::from_iter(lines(text)));
        // Where the agent's version is unknown, only a line that keeps more out is taken for the user's.
        let kept = lines(&self.own)
            .filter(|line| current.contains(line) || pulled.as_ref().is_none_or(|pulled| !pulled.contains(line)));
        let added = lines(now).filter(|line| {
            !own.contains(line) && pulled.as_ref().map_or(!line.starts_with(b"!"), |pulled| !pulled.contains(line))
        });
        // With the line break first, no line can pass for a byte order mark.
        kept.chain(added).flat_map(|line| [&b"\n"[..], line]).flatten().copied().collect()
    }
}

fn text_of(path: &Path) -> Vec<u8> {
    path.is_file().then(|| std::fs::read(path).ok()).flatten().unwrap_or_default()
}

fn has_same_rules(a: &[u8], b: &[u8]) -> bool {
    let is_rule = |line: &&[u8]| !line.is_empty();
    lines(a).filter(is_rule).eq(lines(b).filter(is_rule))
}

fn load() -> Result<SavedRules> {
    state::load(FILE)
}

fn update<T>(change: impl FnOnce(&mut SavedRules) -> T) -> Result<T> {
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

/// Spells an ignore file's name in lower case. On a file system that ignores case, `.GitIgnore` is `.gitignore`.
fn usual_spelling(path: &Path) -> PathBuf {
    let usual = IGNORE_FILES.iter().find(|name| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name)));
    usual.map_or_else(|| path.into(), |name| path.with_file_name(name))
}

/// Saves the user's version of an ignore file in `folder`, just before an agent's version may replace it.
pub(crate) fn guard(folder: &Path, path: &Path) -> Result<()> {
    let (guard, projects) = (Guard::of(path), Project::around(folder, path.parent().unwrap_or(folder)));
    update(|saved| {
        saved.add_projects(projects);
        let guard = Guard { clock: saved.clock, ..guard };
        // A pull goes on to mark the newest guard, so a second copy is kept for an earlier patch or branch.
        if saved.guards.iter().filter(|old| **old == guard).count() < 2 {
            saved.guards.push(guard);
        }
    })
}

/// Saves the user's rules in every folder that has been sent. This is for an agent's ignore file that leaves a run as a
/// patch, a copy or bytes in a program, since ax does not learn where that goes.
pub(crate) fn guard_all() -> Result<()> {
    let saved = load()?;
    for folder in identity::folders_with(&[RULE_FILES, LEFT_OUT])? {
        let mut files: BTreeSet<OsString> = state::read(&state::path(&folder.key)?.join(RULE_FILES))?;
        files.extend(IGNORE_FILES.map(OsString::from));
        let mut guards: Vec<_> = files.iter().map(|file| Guard::of(&folder.path.join(file))).collect();
        guards.push(Guard { except: Some(files), ..Guard::of(&folder.path) });
        add_guards(&saved, &folder.path, guards)?;
    }
    Ok(())
}

/// Stores those of a folder's `guards` that `known` does not have yet.
fn add_guards(known: &SavedRules, folder: &Path, mut guards: Vec<Guard>) -> Result<()> {
    guards.retain(|guard| !known.guards.contains(&Guard { clock: known.clock, ..guard.clone() }));
    if guards.is_empty() {
        return Ok(());
    }
    let projects = Project::around(folder, folder);
    update(|saved| {
        saved.add_projects(projects);
        saved.guards.retain(|old| !guards.contains(&Guard { clock: 0, ..old.clone() }));
        let clock = saved.clock;
        saved.guards.extend(guards.into_iter().map(|guard| Guard { clock, ..guard }));
    })
}

/// Notes that later edits of a file that was just guarded are the user's.
pub(super) fn mark_pulled(folder: &Path, path: &Path) -> Result<()> {
    let (path, projects) = (usual_spelling(path), Project::around(folder, path.parent().unwrap_or(folder)));
    update(|saved| {
        saved.add_projects(projects);
        if let Some(guard) = saved.guards.iter_mut().rfind(|guard| guard.path == path && guard.pulled.is_none()) {
            guard.pulled = Some(text_of(&path));
        }
    })
}

/// Records the files that an agent's commits added. `paths` are relative to `top`, the top of their repository.
pub(super) fn mark_added(top: &Path, paths: &[PathBuf]) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let projects = Project::around(top, top);
    update(|saved| {
        saved.add_projects(projects);
        let clock = saved.clock;
        saved.tracked.extend(paths.iter().map(|path| (top.join(path).into(), clock)));
    })
}

/// Returns what an import of `folder` has to hold back. Copies of a project in subfolders, and new ignore files, are only
/// known from an earlier scan, which is `scanned`.
pub(crate) fn reasons(folder: &Folder, scanned: Option<&Import>) -> Result<Withhold> {
    let saved = load()?;
    let subfolders = scanned.into_iter().flat_map(Import::folders).map(PathBuf::as_path);
    let copies = project::copies(&saved.projects, folder.path.ancestors().chain(subfolders));
    // A path stands for itself and for the same path in each copy.
    let places = |path: &OsString| {
        let path = Path::new(path);
        let copied = copies.iter().filter_map(|(top, copy)| Some(copy.join(path.strip_prefix(top).ok()?)));
        copied.chain([path.to_owned()]).collect::<BTreeSet<_>>()
    };
    let is_accepted =
        |path: &Path, clock: u64| saved.accepted.iter().any(|(top, at)| *at >= clock && path.starts_with(top));
    let mut rules = BTreeMap::<PathBuf, Vec<u8>>::new();
    for guard in saved.guards.iter().rev() {
        let mut paths = places(&guard.path);
        if let Some(except) = &guard.except {
            let is_new = |file: &&PathBuf| {
                paths.iter().any(|top| file.strip_prefix(top).is_ok_and(|rest| !except.contains(rest.as_os_str())))
            };
            paths = scanned.iter().flat_map(|import| &import.rule_files().all).filter(is_new).cloned().collect();
        }
        for path in paths.into_iter().filter(|path| !is_accepted(path, guard.clock)) {
            let is_above = path.parent().is_some_and(|parent| folder.path.starts_with(parent));
            if is_above || path.starts_with(&folder.path) || saved.indirect.contains(&guard.path) {
                let text = rules.entry(path).or_insert_with_key(|path| text_of(path));
                *text = guard.take_back(text);
            }
        }
    }
    rules.retain(|path, text| !has_same_rules(text, &text_of(path)));
    let open = |(path, clock): &(OsString, u64)| {
        Vec::from_iter(places(path).into_iter().filter(|path| !is_accepted(path, *clock)))
    };
    let added = saved.tracked.iter().flat_map(open).collect();
    Ok(Withhold { rules, added, paths: BTreeSet::new() })
}

/// Records that the user has agreed to the rules in `folder` as they are.
pub(crate) fn trust(folder: &Folder) -> Result<()> {
    update(|saved| {
        saved.accepted.retain(|(top, _)| *top != folder.path);
        saved.accepted.push((folder.path.clone().into(), saved.clock));
        saved.clock += 1;
    })
}

/// Returns the files and folders that imports of `folder` have left out and that are still there, relative to it.
pub(crate) fn left_out(folder: &Folder) -> Result<BTreeSet<OsString>> {
    let mut paths: BTreeSet<OsString> = state::read(&state::path(&folder.key)?.join(LEFT_OUT))?;
    paths.retain(|path| folder.path.join(path).symlink_metadata().is_ok());
    Ok(paths)
}

/// Notes what an import left out, and where it found its rules.
pub(crate) fn remember(folder: &Folder, import: &Import) -> Result<()> {
    if !state::is_writable() {
        return Ok(());
    }
    let (home, files) = (state::path(&folder.key)?, import.rule_files());
    update(|saved| {
        saved.indirect.extend(files.indirect.iter().map(OsString::from));
        let found = import.ignored().iter().chain(import.withheld()).map(|path| path.components().as_path());
        add_paths(&home.join(LEFT_OUT), left_out(folder)?, found)?;
        let own = files.all.iter().filter_map(|file| file.strip_prefix(&folder.path).ok());
        add_paths(&home.join(RULE_FILES), state::read(&home.join(RULE_FILES))?, own)
    })??;
    // The agent gets the target of a link under a name by which nothing knows it for an ignore file when it comes back.
    let is_sent =
        |file: &&PathBuf| file.strip_prefix(&folder.path).is_ok_and(|rest| rest.iter().all(|name| name != ".git"));
    add_guards(&load()?, &folder.path, files.indirect.iter().filter(is_sent).map(|file| Guard::of(file)).collect())
}

/// Writes `known` and `more` to a state file, unless that file has them all.
fn add_paths<'a>(file: &Path, mut known: BTreeSet<OsString>, more: impl Iterator<Item = &'a Path>) -> Result<()> {
    let count = known.len();
    known.extend(more.map(OsString::from));
    if known.len() == count { Ok(()) } else { state::write(file, &known) }
}
