//! Turns two states of a folder in an image into snapshots that can be compared, without reading all of the folder.
//!
//! Where both have the same image, they can differ only where one has changes. So each snapshot holds just those paths,
//! and the files that decide what a comparison ignores.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::ImageRoot;
use super::shown::{EntryKind, Shown};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::patterns::{FILES, GIT};
use crate::unstored::UnstoredSink;
use crate::{Space, content};

struct Excerpts<'a> {
    space: &'a Space,
    sink: UnstoredSink<'a>,
}

impl Space {
    /// Returns snapshots for [`Self::compare`] of a folder in each of two roots, or None if neither has its folder.
    /// They also hold the relative `paths`. This space must come from [`Self::with_unstored_objects`].
    pub fn excerpts(&self, sides: [(&ImageRoot, &Path); 2], paths: &[PathBuf]) -> Result<Option<[SnapshotId; 2]>> {
        let objects = self.unstored.as_deref().ok_or_else(|| Error::Invalid("an excerpt cannot be stored".into()))?;
        let [old, new] = sides.map(|(root, path)| root.find(&root.resolve(path, true, &[])?).map(into_folder));
        let folders = [old?, new?];
        if folders.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut excerpts = Excerpts { space: self, sink: UnstoredSink { objects, file: None } };
        let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
        Ok(Some(excerpts.folders(&folders, Path::new(""), &paths)?.map(|folder| folder.id)))
    }
}

fn into_folder(shown: Option<Shown>) -> Option<Shown> {
    shown.filter(|shown| shown.kind() == EntryKind::Folder)
}

/// Returns the names at which two folders may differ, and those that a comparison reads.
fn names(sides: &[Option<Shown>; 2], at: &Path, paths: &[&Path]) -> Result<BTreeSet<OsString>> {
    // Of a repository, a comparison reads only the list of tracked files.
    if at.ends_with(GIT) {
        return Ok(["index".into()].into());
    }
    let [old, new] = sides.each_ref().map(|side| side.as_ref().map_or(&[][..], |side| &side.lowers.0));
    let has_same_image = old == new;
    let wanted = paths.iter().filter_map(|path| path.strip_prefix(at).ok()?.iter().next());
    let mut names: BTreeSet<_> = FILES.iter().chain([&GIT]).map(OsStr::new).chain(wanted).map(OsString::from).collect();
    for side in sides.iter().flatten() {
        names.append(&mut if has_same_image { side.stored.keys().cloned().collect() } else { side.names()? });
    }
    Ok(names)
}

impl Excerpts<'_> {
    fn folders(&mut self, sides: &[Option<Shown>; 2], at: &Path, paths: &[&Path]) -> Result<[FolderRef; 2]> {
        let mut excerpts = [Folder::new(), Folder::new()];
        for name in names(sides, at, paths)? {
            let (path, mut below) = (at.join(&name), [None, None]);
            folder::check_depth(path.iter().count(), &path)?;
            for ((side, excerpt), below) in sides.iter().zip(&mut excerpts).zip(&mut below) {
                match side.as_ref().map(|side| side.child(self.space, &name)).transpose()?.flatten() {
                    Some(folder) if folder.kind() == EntryKind::Folder => *below = Some(folder),
                    Some(other) => drop(excerpt.insert(name.clone(), self.entry(other)?)),
                    None => {}
                }
            }
            if below.iter().any(Option::is_some) {
                for ((folder, side), excerpt) in
                    self.folders(&below, &path, paths)?.into_iter().zip(below).zip(&mut excerpts)
                {
                    excerpt
                        .extend(side.map(|side| (name.clone(), Entry::new(side.entry.mode, 0, Node::Folder(folder)))));
                }
            }
        }
        Ok([folder::store(&mut self.sink, &excerpts[0])?, folder::store(&mut self.sink, &excerpts[1])?])
    }

    fn entry(&mut self, Shown { mut entry, on_disk, .. }: Shown) -> Result<Entry> {
        if let (Node::File(content), Some((path, stat))) = (&mut entry.node, on_disk) {
            self.sink.file = Some(path.as_path().into());
            *content = content::store(&mut self.sink, File::open(&path).at(&path)?, stat.size, &path)?;
        }
        Ok(entry)
    }
}
