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

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::disk;
use crate::error::{At, Error, Result};
use crate::patterns::{FILES, GIT, Patterns, Reach};

/// The rules in force in one folder. All paths are absolute.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    patterns: Patterns,
    repository: Option<Rc<Repository>>,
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
        let mut rules = self.clone();
        rules.patterns.reach = reach;
        if reach == Reach::Everything {
            return Ok(rules);
        }
        if disk::stat(dir, GIT.as_ref()).at(path)?.is_some() {
            rules.repository = Some(Rc::new(Repository { top: path.into(), tracked: OnceCell::new() }));
        }
        for name in FILES {
            if let Some(bytes) = read(dir, path, name)?
                && let Some((number, error)) = rules.patterns.add(path, name, &bytes)
            {
                let path = path.join(name);
                return Err(Error::Invalid(format!("{path:?}, line {number}: {}", error.to_string().escape_debug())));
            }
        }
        Ok(rules)
    }

    /// Whether an entry is kept and, for a folder, how much of what is in it.
    pub(crate) fn keeps(&self, path: &Path, is_folder: bool) -> Option<Reach> {
        let is_tracked = || self.repository.as_ref().is_some_and(|repository| repository.tracks(path));
        self.patterns
            .keeps(path, is_folder)
            .or_else(|| (self.patterns.spares_tracked(path, is_folder) && is_tracked()).then_some(Reach::Tracked))
    }
}

fn read(dir: &OwnedFd, folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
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
    Ok(Some(bytes))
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
