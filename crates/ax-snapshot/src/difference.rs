//! Works out what a layer must hold so that, on layers that show one snapshot, it shows another. Only the pages that
//! differ are read.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::Path;

use ax_core::id::SnapshotId;
use rustix::fs::FileType;

use crate::content::Content;
use crate::error::{At, Result, malformed};
use crate::folder::{self, Entry, FolderRef, ITSELF, Node, Part, Row, Totals};
use crate::overlay::{Merged, OPAQUE_MARKER, Shown, is_opaque};
use crate::{Overlay, Space, disk, empty, load};

/// What an entry counts for beside its data. Writing an entry takes long even where it takes no block.
pub(crate) const BLOCK: u64 = 4096;

/// One folder of the layer.
pub(crate) struct Pair {
    base: FolderRef,
    pub(crate) target: FolderRef,
    /// The image's folder there, unless the target hides it further up.
    image: Merged,
    /// Whether something other than the base's own folder keeps the image's folder from showing.
    is_image_hidden: bool,
}

pub(crate) struct Changes {
    pub(crate) is_opaque: bool,
    pub(crate) names: Vec<(OsString, Change)>,
}

pub(crate) enum Change {
    WhiteOut,
    Leaf(Source),
    Folder(Source, Pair),
}

pub(crate) enum Source {
    Stored(Entry),
    /// The base has changed or hidden this entry of the image, and the target has not.
    Image(Box<Shown>),
}

/// Whether hard links count as different even if the base has them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Links {
    Shared,
    Own,
}

pub(crate) fn weight_of(totals: &Totals) -> u64 {
    totals.bytes.saturating_add(totals.entries.saturating_mul(BLOCK))
}

/// About the most that an entry takes on disk, with all that lies below it.
pub(crate) fn weight(entry: &Entry) -> u64 {
    BLOCK + entry.folder().map_or_else(|| data(entry), |folder| weight_of(&folder.totals))
}

fn data(entry: &Entry) -> u64 {
    match entry.node {
        Node::File(Content::Whole { size: bytes, .. } | Content::Listed { data: bytes, .. }) => bytes,
        _ => 0,
    }
}

/// What has been read of one stored folder: some entries, and the rows of the other parts with their indexes' height.
#[derive(Default)]
struct Side {
    entries: BTreeMap<OsString, Entry>,
    rows: Vec<Row>,
    height: u8,
    count: u64,
}

impl Side {
    fn open(space: &Space, folder: &FolderRef) -> Result<Self> {
        let (top, mut side) = (load::part(space, folder.id)?, Self::default());
        let Row { count, totals, .. } = top.row(folder.id);
        if totals != folder.totals {
            return Err(malformed("a folder does not hold what it declares"));
        }
        side.count = count;
        side.add(top).map(|()| side)
    }

    fn add(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Index { height, rows } => {
                self.height = height;
                self.rows.extend(rows);
            }
            Part::Page(entries) => {
                if entries.first().zip(self.entries.last_key_value()).is_some_and(|(next, last)| next.0 <= *last.0) {
                    return Err(malformed("its names repeat or are out of order"));
                }
                self.entries.extend(entries);
            }
        }
        Ok(())
    }

    fn read_rows(&mut self, space: &Space) -> Result<()> {
        let (rows, height) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.height));
        rows.iter().try_for_each(|row| self.add(load::part_of(space, height, row)?))
    }

    /// Looks a name up, before any row has been dropped.
    fn get(&self, space: &Space, name: &OsStr) -> Result<Option<Entry>> {
        let Some(row) = self.rows.get(self.rows.partition_point(|row| *row.last < *name)) else {
            return Ok(self.entries.get(name).cloned());
        };
        let mut inner = Self::default();
        inner.add(load::part_of(space, self.height, row)?)?;
        inner.get(space, name)
    }
}

/// Reads the pages that only one side has. Returns false, before it has read them, if they must differ by over `most`.
fn read_differing(space: &Space, base: &mut Side, target: &mut Side, links: Links, most: u64) -> Result<bool> {
    if base.count.abs_diff(target.count).saturating_mul(BLOCK) > most {
        return Ok(false);
    }
    while let height @ 1.. = base.height.max(target.height) {
        let may_skip = |row: &&Row| links == Links::Shared || row.totals.linked == 0;
        let of_base: HashSet<_> = base.rows.iter().filter(may_skip).map(|row| row.id).collect();
        let shared: HashSet<_> = target.rows.iter().map(|row| row.id).filter(|id| of_base.contains(id)).collect();
        for side in [&mut *base, &mut *target] {
            side.rows.retain(|row| !shared.contains(&row.id));
            // One change alters at most two pages.
            if (side.rows.len() / 2) as u64 * BLOCK > most {
                return Ok(false);
            } else if side.height == height {
                side.read_rows(space)?;
            }
        }
    }
    Ok(true)
}

impl Overlay {
    /// Returns the pair for the layer's root, and the entry that holds the root's own attributes, if there is one.
    pub(crate) fn root_pair(&self, base: SnapshotId, target: SnapshotId) -> Result<(Pair, Option<Entry>)> {
        let (top, mut side) = (load::part(&self.space, target)?, Side::default());
        let target = FolderRef { id: target, totals: top.totals().checked()? };
        let totals =
            if base == target.id { target.totals } else { load::part(&self.space, base)?.totals().checked()? };
        side.add(top)?;
        let pair =
            Pair { base: FolderRef { id: base, totals }, target, image: self.image_root(), is_image_hidden: false };
        Ok((pair, side.get(&self.space, ITSELF.as_ref())?))
    }

    /// Returns what one folder of the layer holds, or None if it is clear early that this weighs more than `most`.
    pub(crate) fn changes(&self, pair: Pair, is_root: bool, links: Links, most: u64) -> Result<Option<Changes>> {
        let has_own_links = links == Links::Own && pair.target.totals.linked > 0;
        if pair.base == pair.target && pair.base.id != empty() && !pair.is_image_hidden && !has_own_links {
            return Ok(Some(Changes { is_opaque: false, names: Vec::new() }));
        }
        let (mut base, mut target) = (Side::open(&self.space, &pair.base)?, Side::open(&self.space, &pair.target)?);
        let hides = |side: &Side| match self.image.is_some() && !is_root {
            true => side.get(&self.space, OPAQUE_MARKER.as_ref()).map(|it| it.is_some_and(|it| self.is_removal(&it))),
            false => Ok(false),
        };
        let (base_hides, target_hides) = (hides(&base)?, hides(&target)?);
        let image = if target_hides { Merged::default() } else { pair.image };
        // No layer can bring back a folder that a lower one hides, so that is copied.
        let copies_image = (base_hides || pair.is_image_hidden) && !image.is_absent();
        let is_mostly_gone = image.is_absent() && base.count * BLOCK > 2 * weight_of(&pair.target.totals);
        let is_opaque = !is_root && (copies_image || is_mostly_gone || (target_hides && !base_hides));
        if is_opaque {
            base = Side::default();
        }
        if !read_differing(&self.space, &mut base, &mut target, links, most)? {
            return Ok(None);
        }
        let mut all = if copies_image { image.names()? } else { BTreeSet::new() };
        let is_same = |name: &OsString, entry: &Entry| {
            base.entries.get(name) == Some(entry) && !(links == Links::Own && entry.has_hard_links())
        };
        all.extend(target.entries.iter().filter(|(name, entry)| !is_same(name, entry)).map(|(name, _)| name.clone()));
        all.extend(base.entries.keys().filter(|name| !target.entries.contains_key(*name)).cloned());
        let mut names = Vec::new();
        for name in all.into_iter().filter(|name| name != ITSELF) {
            let is_entry = |entry: &Entry| !(name == OPAQUE_MARKER && self.is_removal(entry));
            let (old, new) =
                (base.entries.remove(&name).filter(is_entry), target.entries.remove(&name).filter(is_entry));
            let needs_image = new.as_ref().is_none_or(|new| new.folder().is_some() || self.is_removal(new));
            let shown = if needs_image { image.find(&name)? } else { None };
            names.extend(self.change(old, new, shown, is_opaque).map(|change| (name, change)));
        }
        Ok(Some(Changes { is_opaque, names }))
    }

    fn change(&self, old: Option<Entry>, new: Option<Entry>, shown: Option<Shown>, is_opaque: bool) -> Option<Change> {
        let pair = |target: FolderRef, image: Merged| Pair {
            base: old.as_ref().and_then(Entry::folder).copied().unwrap_or_else(FolderRef::empty),
            target,
            image,
            is_image_hidden: is_opaque || old.as_ref().is_some_and(|old| old.folder().is_none()),
        };
        // The kernel lists a whiteout in a folder that has nothing below it, so there must be none to spare.
        let shows_below = old.as_ref().map_or(!is_opaque && shown.is_some(), |old| !self.is_removal(old));
        match (new, shown) {
            (Some(new), _) if self.is_removal(&new) => shows_below.then_some(Change::WhiteOut),
            (None, None) => shows_below.then_some(Change::WhiteOut),
            (Some(new), shown) => Some(match new.folder().copied() {
                Some(folder) => {
                    Change::Folder(Source::Stored(new), pair(folder, shown.map(|it| it.inner).unwrap_or_default()))
                }
                None => Change::Leaf(Source::Stored(new)),
            }),
            (None, Some(mut shown)) if shown.stat.kind == FileType::Directory => {
                let pair = pair(FolderRef::empty(), std::mem::take(&mut shown.inner));
                Some(Change::Folder(Source::Image(shown.into()), pair))
            }
            (None, Some(shown)) => Some(Change::Leaf(Source::Image(shown.into()))),
        }
    }

    /// Returns about the bytes that a lower folder from `base` to `target` takes, or None if that is more than `most`.
    pub(crate) fn weigh_difference(&self, base: SnapshotId, target: SnapshotId, most: u64) -> Result<Option<u64>> {
        Ok(self.left_after(self.root_pair(base, target)?.0, 0, most)?.map(|left| most - left))
    }

    fn left_after(&self, pair: Pair, depth: usize, mut left: u64) -> Result<Option<u64>> {
        if pair.base.id == empty() && pair.image.is_absent() {
            return Ok(left.checked_sub(weight_of(&pair.target.totals)));
        } else if folder::check_depth(depth, Path::new("")).is_err() {
            return Ok(None);
        }
        let Some(changes) = self.changes(pair, depth == 0, Links::Shared, left)? else { return Ok(None) };
        for (_, change) in changes.names {
            let after = match (left.checked_sub(BLOCK), change) {
                (Some(left), Change::Folder(_, pair)) => self.left_after(pair, depth + 1, left)?,
                (Some(left), Change::Leaf(Source::Stored(entry))) => left.checked_sub(data(&entry)),
                (Some(left), Change::Leaf(Source::Image(shown))) => left.checked_sub(shown.stat.size),
                (left, _) => left,
            };
            let Some(after) = after else { return Ok(None) };
            left = after;
        }
        Ok(Some(left))
    }
}

impl Space {
    /// Returns the bytes on disk of what `base` has beyond `first`, without what `upper`, which lies on it, hides.
    pub fn unhidden_bytes(&self, first: SnapshotId, base: SnapshotId, upper: &Path) -> Result<u64> {
        let overlay = Overlay::without_image(self, crate::Owners::current());
        let dir = disk::open_root(upper).at(upper)?;
        unhidden_bytes(&overlay, overlay.root_pair(first, base)?.0, true, Some(&dir))
    }
}

fn unhidden_bytes(overlay: &Overlay, pair: Pair, is_root: bool, upper: Option<&OwnedFd>) -> Result<u64> {
    let mut bytes = 0;
    for (name, change) in overlay.changes(pair, is_root, Links::Shared, u64::MAX)?.into_iter().flat_map(|it| it.names) {
        let above = upper.filter(|upper| matches!(disk::stat(upper, &name), Ok(Some(_))));
        bytes += match (change, above) {
            (Change::Leaf(Source::Stored(entry)), None) => data(&entry).next_multiple_of(BLOCK),
            (Change::Folder(_, pair), None) => BLOCK + unhidden_bytes(overlay, pair, false, None)?,
            (Change::Folder(_, pair), Some(upper)) => match disk::open_folder(upper, &name) {
                Ok(dir) if is_opaque(&dir) == Ok(false) => unhidden_bytes(overlay, pair, false, Some(&dir))?,
                _ => 0,
            },
            _ => 0,
        };
    }
    Ok(bytes)
}
