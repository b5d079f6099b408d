//! Which entries of a user's folder an import leaves out.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{At, Error, Result};
use crate::patterns::{BadLine, FILES, GIT, Inclusion, Patterns};
use crate::{database, disk, git};

/// Reasons to hold back files that the ignore rules on disk would let through. All paths are absolute and real.
#[derive(Clone, Default, PartialEq)]
pub struct Withhold {
    /// The user's own version of each ignore file that an agent changed.
    pub rules: BTreeMap<PathBuf, Vec<u8>>,
    /// Files that an agent's commit added. That git tracks them is no reason to send them.
    pub added: BTreeSet<PathBuf>,
    /// Files and folders to hold back whatever the rules say.
    pub paths: BTreeSet<PathBuf>,
}

/// The rules in force in one folder. All paths are absolute.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    /// The imported folder.
    root: Rc<PathBuf>,
    patterns: Patterns,
    repository: Option<Rc<Repository>>,
    withhold: Rc<Withhold>,
    files: Rc<RefCell<RuleFiles>>,
}

/// The files that an import read ignore rules from. All paths are absolute.
#[derive(Default)]
pub struct RuleFiles {
    pub all: BTreeSet<PathBuf>,
    /// The real paths of those that a link or a setting led to.
    pub indirect: BTreeSet<PathBuf>,
}

impl Rules {
    pub(crate) fn keeping_everything() -> Self {
        let mut rules = Self::default();
        rules.patterns.inclusion = Inclusion::Everything;
        rules
    }

    /// Returns the rules in force in `root`: its own, and those of the folders above it up to the top of its git
    /// repository.
    pub(crate) fn at(dir: &OwnedFd, root: &Path, withhold: Withhold) -> Result<Self> {
        let blank = Self { root: Rc::new(root.into()), withhold: withhold.into(), ..Self::default() };
        let levels = root.ancestors().position(|dir| dir.join(GIT).exists()).unwrap_or(0);
        let chain: Vec<_> = root.ancestors().take(levels + 1).collect();
        let mut rules = blank.clone();
        for pair in chain.windows(2).rev() {
            let (child, parent) = (pair[0], pair[1]);
            rules = rules.within(&disk::open_root(parent).at(parent)?, parent, Inclusion::Unignored)?;
            if rules.keeps(child, true) != Some(Inclusion::Unignored) {
                // The user named a folder that its repository ignores, so that repository's rules are not meant.
                rules = blank;
                break;
            }
        }
        if rules.repository.is_none() && !root.join(GIT).exists() {
            rules.add_excludes(root)?;
        }
        rules.within(dir, root, Inclusion::Unignored)
    }

    /// Returns these rules together with those of the subfolder `dir`.
    pub(crate) fn within(&self, dir: &OwnedFd, path: &Path, inclusion: Inclusion) -> Result<Self> {
        let mut rules = self.clone();
        rules.patterns.inclusion = inclusion;
        if inclusion == Inclusion::Everything {
            return Ok(rules);
        }
        if disk::stat(dir, GIT.as_ref()).at(path)?.is_some() {
            rules.repository = Some(Rc::new(Repository {
                top: path.into(),
                is_scanned: path.starts_with(&*self.root),
                tracked: OnceCell::new(),
            }));
            rules.add_excludes(path)?;
        }
        for name in FILES {
            let file = path.join(name);
            if let Some(bytes) = self.read(dir, name.as_ref(), &file)? {
                self.refuse(&file, rules.patterns.add(path, name, &bytes))?;
            }
        }
        Ok(rules)
    }

    fn refuse(&self, file: &Path, bad: Option<BadLine>) -> Result<()> {
        // The user cannot mend a line of a version that is no longer on disk.
        let Some((number, cause)) = bad.filter(|_| !self.withhold.rules.contains_key(file)) else { return Ok(()) };
        Err(Error::Invalid(format!("{file:?}, line {number}: {}", cause.escape_debug())))
    }

    fn add_excludes(&mut self, top: &Path) -> Result<()> {
        let (files, ignores_case) = git::exclude_files(top);
        self.patterns.ignores_case = ignores_case;
        // Git passes over a file that it may not read, too.
        for file in files.iter().filter(|file| rustix::fs::access(*file, rustix::fs::Access::READ_OK).is_ok()) {
            if let Some(bytes) = self.read(CWD, file, file)? {
                let bad = self.patterns.add_excludes(top, &bytes);
                self.refuse(file, bad)?;
            }
        }
        Ok(())
    }

    /// Returns whether the entry of `dir` at `path` is kept. A database's side files go where it goes.
    pub(crate) fn keeps_entry(&self, dir: &OwnedFd, path: &Path, is_folder: bool) -> Option<Inclusion> {
        let name = path.file_name().unwrap_or_default();
        let Some(main) = database::owner_in(dir, name).filter(|_| !is_folder) else {
            return self.keeps(path, is_folder);
        };
        let inclusion = self.keeps(&path.with_file_name(main), false)?;
        let is_needed = || self.patterns.keeps_if_tracked(path, false) && database::is_sqlite_log(dir, name);
        self.keeps(path, false).or_else(|| is_needed().then_some(inclusion))
    }

    /// Returns whether an entry is kept and, for a folder, how much of what is in it.
    fn keeps(&self, path: &Path, is_folder: bool) -> Option<Inclusion> {
        let is_tracked = || self.repository.as_ref().is_some_and(|found| found.tracks(path, &self.withhold.added));
        self.patterns
            .keeps(path, is_folder)
            .or_else(|| (self.patterns.keeps_if_tracked(path, is_folder) && is_tracked()).then_some(Inclusion::Tracked))
    }

    /// Returns whether git tracks `path` or anything below it, in a repository whose `.git` is kept.
    pub(crate) fn is_in_sent_history(&self, path: &Path) -> bool {
        let is_sent = |repository: &Repository| self.patterns.keeps(&repository.top.join(GIT), true).is_some();
        self.repository
            .as_deref()
            .is_some_and(|found| found.is_scanned && is_sent(found) && found.tracks(path, &BTreeSet::new()))
    }

    /// Returns the files that these rules, and those of all subfolders, were read from.
    pub(crate) fn take_files(&self) -> RuleFiles {
        self.files.take()
    }

    /// Returns the rules in the file `name` of `dir`, which is at `path`.
    fn read(&self, dir: impl AsFd, name: &Path, path: &Path) -> Result<Option<Vec<u8>>> {
        if let Some(own) = self.withhold.rules.get(path) {
            return Ok(Some(own.clone()));
        }
        // A link is followed here: rules that the user meant must not be lost, and nothing of its target is uploaded.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let mut file = match rustix::fs::openat(dir, name, flags, Mode::empty()) {
            Err(Errno::NOENT) => {
                let target = path.read_link().ok().zip(path.parent()).map(|(target, folder)| folder.join(target));
                let real =
                    target.and_then(|target| Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?)));
                return Ok(real.and_then(|real| self.withhold.rules.get(&real).cloned()));
            }
            result => std::fs::File::from(result.at(path)?),
        };
        if let Some(real) = path.canonicalize().ok().filter(|real| real != path || name.is_absolute()) {
            if let Some(own) = self.withhold.rules.get(&real) {
                return Ok(Some(own.clone()));
            }
            self.files.borrow_mut().indirect.insert(real);
        }
        self.files.borrow_mut().all.insert(path.into());
        if disk::stat_of(&file).at(path)?.kind != FileType::RegularFile {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).at(path)?;
        Ok(Some(bytes))
    }
}

struct Repository {
    top: PathBuf,
    /// False for a repository that begins above the imported folder.
    is_scanned: bool,
    tracked: OnceCell<BTreeSet<PathBuf>>,
}

impl Repository {
    /// Returns whether git tracks `path` or anything below it, other than the files in `except`.
    fn tracks(&self, path: &Path, except: &BTreeSet<PathBuf>) -> bool {
        let tracked = self.tracked.get_or_init(|| {
            // Without a git that will read this repository, ignore rules alone decide.
            let names = git::git_output(git::reader(&self.top).args(["ls-files", "-z"]), b"").unwrap_or_default();
            let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
            names.map(|name| self.top.join(OsStr::from_bytes(name))).filter(|path| !except.contains(path)).collect()
        });
        tracked.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path))
    }
}
