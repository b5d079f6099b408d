//! Which entries of a user's folder an import leaves out.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::disk;
use crate::error::{At, Error, Result};

const GIT: &str = ".git";

/// The rules in force in one folder. All paths are absolute.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    /// Outermost first.
    ax: Vec<Rc<Gitignore>>,
    git: Vec<Rc<Gitignore>>,
    repository: Option<Rc<Repository>>,
    reach: Reach,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Reach {
    #[default]
    Unignored,
    /// In an ignored folder that holds tracked files.
    Tracked,
    /// In `.git`.
    Everything,
}

impl Rules {
    /// The rules that the folders above `root` set, up to the top of its git repository.
    pub(crate) fn above(root: &Path) -> Result<Self> {
        let levels = root.ancestors().position(|dir| dir.join(GIT).exists()).unwrap_or(0);
        let chain: Vec<_> = root.ancestors().take(levels + 1).collect();
        let mut rules = Self::default();
        for pair in chain.windows(2).rev() {
            let (child, parent) = (pair[0], pair[1]);
            rules = rules.within(&disk::open_root(parent).at(parent)?, parent, Reach::Unignored)?;
            if rules.keeps(child, true) != Some(Reach::Unignored) {
                // The user named a folder that its repository ignores, so that repository's rules are not meant.
                return Ok(Self::default());
            }
        }
        Ok(rules)
    }

    /// These rules and those of the subfolder `dir`.
    pub(crate) fn within(&self, dir: &OwnedFd, path: &Path, reach: Reach) -> Result<Self> {
        let mut rules = Self { reach, ..self.clone() };
        if reach == Reach::Everything {
            return Ok(rules);
        }
        if disk::stat(dir, GIT.as_ref()).at(path)?.is_some() {
            rules.repository = Some(Rc::new(Repository { top: path.into(), tracked: OnceCell::new() }));
        }
        rules.git.extend(read(dir, path, ".gitignore")?);
        rules.ax.extend(read(dir, path, ".axignore")?);
        Ok(rules)
    }

    /// Whether an entry is kept and, for a folder, how much of what is in it.
    pub(crate) fn keeps(&self, path: &Path, is_folder: bool) -> Option<Reach> {
        if self.reach == Reach::Everything {
            return Some(Reach::Everything);
        }
        let ax = innermost(&self.ax, path, is_folder);
        if path.ends_with(GIT) {
            let named = matches!(ax, Match::Ignore(rule) if rule.original().trim_end_matches('/').ends_with(GIT));
            return (!named).then_some(Reach::Everything);
        }
        if !ax.is_none() {
            return ax.is_whitelist().then_some(Reach::Unignored);
        }
        if self.reach == Reach::Unignored && !innermost(&self.git, path, is_folder).is_ignore() {
            return Some(Reach::Unignored);
        }
        self.repository.as_ref()?.tracks(path).then_some(Reach::Tracked)
    }
}

fn innermost<'a>(files: &'a [Rc<Gitignore>], path: &Path, is_folder: bool) -> Match<&'a ignore::gitignore::Glob> {
    files.iter().rev().map(|file| file.matched(path, is_folder)).find(|found| !found.is_none()).unwrap_or(Match::None)
}

fn read(dir: &OwnedFd, folder: &Path, name: &str) -> Result<Option<Rc<Gitignore>>> {
    let path = folder.join(name);
    // A link is followed here: rules that the user meant must not be lost, and nothing of its target is uploaded.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut file = match rustix::fs::openat(dir, name, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        result => std::fs::File::from(result.at(&path)?),
    };
    if disk::stat_of(&file).at(&path)?.kind != FileType::RegularFile {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).at(&path)?;
    let mut builder = GitignoreBuilder::new(folder);
    for (number, line) in (1..).zip(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines()) {
        // Git passes over a pattern that it cannot parse, so working repositories have them.
        if let (Err(error), ".axignore") = (builder.add_line(None, line), name) {
            return Err(Error::Invalid(format!("{path:?}, line {number}: {}", error.to_string().escape_debug())));
        }
    }
    builder.build().map(|rules| Some(Rc::new(rules))).map_err(std::io::Error::other).at(&path)
}

struct Repository {
    top: PathBuf,
    tracked: OnceCell<BTreeSet<PathBuf>>,
}

impl Repository {
    /// Whether git tracks `path` or anything below it.
    fn tracks(&self, path: &Path) -> bool {
        let tracked = self.tracked.get_or_init(|| self.ask_git().unwrap_or_default());
        tracked.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path))
    }

    /// Without a git that will read this repository, ignore rules alone decide.
    fn ask_git(&self) -> Option<BTreeSet<PathBuf>> {
        let output = Command::new("git")
            // Neither a monitor nor a fetch may run a program that the repository's configuration names.
            .args(["-c", "core.fsmonitor=", "ls-files", "-z"])
            .env("GIT_ALLOW_PROTOCOL", "")
            .env_remove("GIT_DIR")
            .env_remove("GIT_WORK_TREE")
            .env_remove("GIT_INDEX_FILE")
            .current_dir(&self.top)
            .stdin(Stdio::null())
            .output()
            .ok()?;
        let names = output.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Some(names.map(|name| self.top.join(OsStr::from_bytes(name))).collect())
    }
}
