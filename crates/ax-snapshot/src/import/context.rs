//! Scans the context of a build. Only Docker's rules leave anything out, and a `.git` is a folder like any other.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::{Bounds, Found, Import, Scan, identities};
use crate::disk::{self, Opened};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, Node};
use crate::{Exclusions, content};

impl Import {
    /// Scans `dir`, without what `exclusions` name and without the folders in `exclude`.
    pub fn scan_context(
        dir: &Path,
        exclude: &[PathBuf],
        most: Option<Bounds>,
        exclusions: &Exclusions,
    ) -> Result<Self> {
        let path = dir.canonicalize().at(dir)?;
        if exclude.iter().filter_map(|folder| folder.canonicalize().ok()).any(|own| path.starts_with(own)) {
            return Err(Error::Invalid(format!("{dir:?} holds the state of ax itself; choose another folder")));
        }
        let (dir, excluded, held) = (disk::open_root(&path).at(dir)?, identities(exclude)?, Default::default());
        let mut scan = Scan { top: &path, named: &path, excluded, most, held, file: None, found: Found::default() };
        let entries = scan.context(&dir, Path::new(""), exclusions)?;
        let (root, found) = (folder::store(&mut scan, &entries)?.id, scan.found);
        Ok(Self { dir, path, root, found })
    }
}

impl Scan<'_> {
    fn context(&mut self, dir: &OwnedFd, at: &Path, exclusions: &Exclusions) -> Result<Folder> {
        let mut folder = Folder::new();
        for name in disk::list(dir).at(&self.top.join(at))? {
            let (relative, path) = (at.join(&name), self.top.join(at).join(&name));
            let is_excluded = exclusions.excludes(&relative);
            let is_wanted = |stat: &disk::Stat| {
                let may_hold_some = stat.kind == FileType::Directory && exclusions.may_bring_back_below(&relative);
                (!is_excluded || may_hold_some) && !self.excluded.contains(&stat.identity)
            };
            let Some(stat) = disk::stat(dir, &name).at(&path)?.filter(is_wanted) else { continue };
            folder::check_depth(relative.iter().count(), &path)?;
            let Some((stat, opened)) = disk::open(dir, &name, stat).at(&path)? else { continue };
            let node = match opened {
                Opened::Folder(dir) => match self.context(&dir, &relative, exclusions)? {
                    entries if entries.is_empty() && is_excluded => continue,
                    entries => Node::Folder(folder::store(self, &entries)?),
                },
                Opened::File(file) => {
                    self.file = Some(relative.into());
                    self.count(&stat)?;
                    Node::File(content::store(self, file, stat.size, &path)?)
                }
                Opened::Link(target) => Node::Link(target),
                Opened::Special => continue,
            };
            folder.insert(name, Entry::new(stat.mode, stat.mtime_ns, node));
        }
        Ok(folder)
    }
}
