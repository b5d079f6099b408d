//! Reads a tar archive as a tree, and writes changes to a root as an OCI layer.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::{NOBODY, ROOT_IDS};
use tar::{EntryType, Header};

use super::view::write_content;
use super::{RootEditor, Tree, is_removal};
use crate::content::{self, Source};
use crate::error::{Error, Result};
use crate::folder::{Entry, Folder, FolderRef, LIMITS, Node};
use crate::overlay::OPAQUE_MARKER;
use crate::xattr::{self, Xattrs};
use crate::{Space, load};

const XATTR_PREFIX: &str = "SCHILY.xattr.";
const WHITEOUT_PREFIX: &str = ".wh.";
const BLOCK: u64 = 512;
const NANOS: i64 = 1_000_000_000;

impl<R: Read> Source for &mut tar::Entry<'_, R> {}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the archive is damaged: {cause}"))
}

/// Returns an archive's path as a relative one that stays inside.
fn inside(path: &Path) -> Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Error::Invalid(format!("the archive has {path:?}, which leads out of its folder")));
    }
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

impl RootEditor {
    /// Returns what a plain tar archive holds, without its devices, or None if `bytes` are no such archive.
    pub fn unpack(&mut self, bytes: &mut dyn Read) -> Result<Option<Tree>> {
        let (mut archive, mut tree) = (tar::Archive::new(bytes), None);
        for (number, member) in (0..).zip(archive.entries().map_err(damaged)?) {
            let mut member = match member {
                Err(_) if number == 0 => break,
                _ if number == LIMITS.entries => return Err(Error::OutOfBounds),
                member => member.map_err(damaged)?,
            };
            let (tree, path) = (tree.get_or_insert(Tree::folder(ROOT_IDS)), inside(&member.path().map_err(damaged)?)?);
            let entry = match member.header().entry_type() {
                _ if path.as_os_str().is_empty() => None,
                EntryType::Link => {
                    let target = inside(&member.link_name().map_err(damaged)?.unwrap_or_default())?;
                    let first = tree.get_mut(&target).filter(|first| !first.is_folder());
                    let first = first.ok_or_else(|| damaged(format!("{path:?} is a link to nothing before it")))?;
                    first.entry.details.inode.get_or_insert(number);
                    Some(first.entry.clone())
                }
                _ => self.entry_of(&mut member, &path)?,
            };
            entry.map(|entry| tree.add(&path, Tree::of(entry), ROOT_IDS)).transpose()?;
        }
        Ok(tree)
    }

    fn entry_of(&mut self, member: &mut tar::Entry<impl Read>, path: &Path) -> Result<Option<Entry>> {
        let mut attributes = Vec::new();
        let kind = member.header().entry_type();
        if kind != EntryType::XGlobalHeader {
            for extension in member.pax_extensions().map_err(damaged)?.into_iter().flatten().flatten() {
                let name =
                    extension.key_bytes().strip_prefix(XATTR_PREFIX.as_bytes()).filter(|name| xattr::is_kept(name));
                attributes.extend(name.map(|name| (name.to_vec(), extension.value_bytes().to_vec())));
            }
        }
        let node = match kind {
            EntryType::Directory => Node::Folder(FolderRef::empty()),
            EntryType::Fifo => Node::Pipe,
            EntryType::Symlink => {
                Node::Link(member.link_name().map_err(damaged)?.ok_or_else(|| damaged("a link is empty"))?.into())
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = member.size();
                self.spend(size)?;
                match content::store(&mut self.batch, &mut *member, size, path)? {
                    content if content.size() == size => Node::File(content),
                    _ => return Err(damaged("it ends early")),
                }
            }
            _ => return Ok(None),
        };
        let header = member.header();
        let seconds = i64::try_from(header.mtime().unwrap_or_default()).unwrap_or_default();
        // A link with the time zero could be taken for the mark of a removal.
        let mut entry =
            Entry::new(header.mode().map_err(damaged)? & 0o7777, seconds.saturating_mul(NANOS).max(1), node);
        let id = |id: io::Result<u64>| u16::try_from(id.unwrap_or_default()).map_or(NOBODY, u32::from);
        entry.details.owner = Some((id(header.uid()), id(header.gid()))).filter(|owner| *owner != ROOT_IDS);
        if matches!(entry.node, Node::File(_) | Node::Folder(_)) {
            let pairs: BTreeMap<_, _> = attributes.iter().map(|(name, value)| (&name[..], value.clone())).collect();
            entry.details.xattrs = Xattrs::decode(Xattrs::from_pairs(&pairs).as_bytes()).map_err(damaged)?;
        }
        Ok(Some(entry))
    }
}

/// Writes the layer that takes an image with the changes `from` to one with the changes `to`.
pub fn write_layer(space: &Space, from: SnapshotId, to: SnapshotId, out: &mut dyn Write) -> Result<()> {
    let (from, to) = (load::root(space, from)?, load::root(space, to)?);
    // A layer cannot link to a file in another, so it has all names of a file that has a new one.
    let mut linked = HashSet::new();
    differences(space, &from, &to, Path::new(""), &HashSet::new(), &mut |_, entry| {
        linked.extend(entry.filter(|entry| entry.details.inode.is_some()).cloned());
        Ok(())
    })?;
    let mut layer = Layer { space, tar: tar::Builder::new(out), first_names: HashMap::new() };
    differences(space, &from, &to, Path::new(""), &linked, &mut |path, entry| layer.add(path, entry))?;
    layer.tar.finish().map_err(Error::Visit)
}

/// Visits each entry that differs or is among `linked`, parents first. None stands for a whiteout at that path.
fn differences(
    space: &Space,
    from: &Folder,
    to: &Folder,
    at: &Path,
    linked: &HashSet<Entry>,
    visit: &mut dyn FnMut(&Path, Option<&Entry>) -> Result<()>,
) -> Result<()> {
    let (marker, nothing) = (OsStr::new(OPAQUE_MARKER), Folder::new());
    let is_replaced = to.contains_key(marker) && !from.contains_key(marker);
    if is_replaced {
        visit(&at.join(marker), None)?;
    }
    let from = if is_replaced { &nothing } else { from };
    let shows = |folder: &Folder, name: &OsString| folder.get(name).is_some_and(|entry| !is_removal(entry));
    let gone = from.keys().filter(|name| shows(from, name) && !to.contains_key(*name));
    let marked =
        to.iter().filter(|(name, entry)| is_removal(entry) && from.get(*name) != Some(entry) && *name != marker);
    for name in gone.chain(marked.map(|(name, _)| name)) {
        visit(&at.join(OsString::from_iter([WHITEOUT_PREFIX.as_ref(), name.as_os_str()])), None)?;
    }
    for (name, entry) in to.iter().filter(|(_, entry)| !is_removal(entry)) {
        let (before, path) = (from.get(name), at.join(name));
        if name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()) {
            return Err(Error::Invalid(format!("an image cannot hold /{}; rename it", path.display())));
        }
        let may_be_linked = || entry.has_hard_links() && (entry.folder().is_some() || linked.contains(entry));
        if before != Some(entry) || (!linked.is_empty() && may_be_linked()) {
            visit(&path, Some(entry))?;
            if entry.folder().is_some() {
                differences(
                    space,
                    &load::below(space, before)?,
                    &load::below(space, Some(entry))?,
                    &path,
                    linked,
                    visit,
                )?;
            }
        }
    }
    Ok(())
}

struct Layer<'a> {
    space: &'a Space,
    tar: tar::Builder<&'a mut dyn Write>,
    first_names: HashMap<Entry, PathBuf>,
}

impl Layer<'_> {
    fn add(&mut self, path: &Path, entry: Option<&Entry>) -> Result<()> {
        let first = entry.filter(|entry| entry.details.inode.is_some()).and_then(|entry| {
            Some(self.first_names.entry(entry.clone()).or_insert_with(|| path.into()).clone())
                .filter(|first| first != path)
        });
        self.add_header(path, entry, first.as_deref()).map_err(Error::Visit)?;
        let (Some(Entry { node: Node::File(content), .. }), None) = (entry, first) else { return Ok(()) };
        write_content(self.space, content, self.tar.get_mut())?;
        let mut padding = io::repeat(0).take(content.size().wrapping_neg() % BLOCK);
        io::copy(&mut padding, self.tar.get_mut()).map(drop).map_err(Error::Visit)
    }

    fn add_header(&mut self, path: &Path, entry: Option<&Entry>, first_name: Option<&Path>) -> io::Result<()> {
        let mut header = Header::new_gnu();
        let (uid, gid) = entry.and_then(|entry| entry.details.owner).unwrap_or(ROOT_IDS);
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_mode(entry.map_or(0, |entry| entry.mode));
        header.set_mtime(entry.map_or(0, |entry| (entry.mtime_ns / NANOS).try_into().unwrap_or_default()));
        let (kind, size, target) = match entry.map(|entry| &entry.node) {
            _ if first_name.is_some() => (EntryType::Link, 0, first_name),
            None => (EntryType::Regular, 0, None),
            Some(Node::File(content)) => (EntryType::Regular, content.size(), None),
            Some(Node::Folder(_)) => (EntryType::Directory, 0, None),
            Some(Node::Link(target)) => (EntryType::Symlink, 0, Some(target.as_path())),
            Some(Node::Pipe) => (EntryType::Fifo, 0, None),
        };
        header.set_entry_type(kind);
        header.set_size(size);
        let attributes = entry.map(|entry| entry.details.xattrs.pairs()).unwrap_or_default();
        let named = |(name, value)| (format!("{XATTR_PREFIX}{}", String::from_utf8_lossy(name)), value);
        let mut extensions: Vec<(String, &[u8])> = attributes.into_iter().map(named).collect();
        // The library would tidy a target such as `a/./b`, and a link must keep its own.
        if let Some(target) = target.map(|target| target.as_os_str().as_bytes())
            && header.set_link_name_literal(target).is_err()
        {
            extensions.push(("linkpath".into(), target));
        }
        self.tar.append_pax_extensions(extensions.iter().map(|(name, value)| (name.as_str(), *value)))?;
        self.tar.append_data(&mut header, path, io::empty())
    }
}
