//! Which paths a comparison leaves out. The rules are those of an import, but read from the snapshots.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::repository::{self, LARGEST_INDEX};
use crate::error::Result;
use crate::folder::{Entry, Folder};
use crate::patterns::{FILES, GIT, Inclusion, Patterns};
use crate::{Space, load};

const LARGEST_RULES: u64 = 1 << 20;

/// The rules in force in one folder.
#[derive(Clone, Default)]
pub(super) struct Ignored {
    patterns: Patterns,
    repository: Option<Rc<Repository>>,
}

struct Repository {
    top: PathBuf,
    /// `.git` on either side.
    sides: Vec<Entry>,
    tracked: OnceCell<BTreeSet<PathBuf>>,
}

impl Ignored {
    /// Returns these rules together with those of the folder `at`.
    pub(super) fn within(&self, space: &Space, at: &Path, [old, new]: [&Folder; 2]) -> Result<Self> {
        let mut rules = self.clone();
        let sides: Vec<_> = [old, new].iter().filter_map(|side| side.get(OsStr::new(GIT)).cloned()).collect();
        if !sides.is_empty() {
            rules.repository = Some(Rc::new(Repository { top: at.into(), sides, tracked: OnceCell::new() }));
        }
        for name in FILES {
            let entry = new.get(OsStr::new(name)).or(old.get(OsStr::new(name)));
            if let Some(bytes) = space.small_entry(entry, LARGEST_RULES)? {
                // An agent's bad pattern must not make its work unreadable.
                rules.patterns.add(&Path::new("/").join(at), name, &bytes);
            }
        }
        Ok(rules)
    }

    pub(super) fn keeps_file(&self, space: &Space, path: &Path) -> Result<bool> {
        Ok(self.keeps(space, path, false)?.is_some())
    }

    /// Returns the rules for a subfolder, or `None` if all of it is left out.
    pub(super) fn enter(&self, space: &Space, path: &Path) -> Result<Option<Self>> {
        Ok(self.keeps(space, path, true)?.map(|inclusion| {
            let mut rules = self.clone();
            rules.patterns.inclusion = inclusion;
            rules
        }))
    }

    fn keeps(&self, space: &Space, path: &Path, is_folder: bool) -> Result<Option<Inclusion>> {
        let rooted = Path::new("/").join(path);
        match (self.patterns.keeps(&rooted, is_folder), &self.repository) {
            (None, Some(repository)) if self.patterns.keeps_if_tracked(&rooted, is_folder) => {
                let next = repository.tracked(space)?.range(path.to_owned()..).next();
                Ok(next.is_some_and(|next| next.starts_with(path)).then_some(Inclusion::Tracked))
            }
            (inclusion, _) => Ok(inclusion),
        }
    }
}

impl Repository {
    fn tracked(&self, space: &Space) -> Result<&BTreeSet<PathBuf>> {
        let mut tracked = BTreeSet::new();
        for side in self.sides.iter().filter(|_| self.tracked.get().is_none()) {
            let index = space.small_entry(load::below(space, Some(side))?.get(OsStr::new("index")), LARGEST_INDEX)?;
            tracked.extend(repository::tracked(&index.unwrap_or_default()).iter().map(|(path, _)| self.top.join(path)));
        }
        Ok(self.tracked.get_or_init(|| tracked))
    }
}
