//! A layer's folder in the cache, and how several of them become an image's overlay.
//!
//! ```text
//! root/      the files, as one layer of an overlay
//! loose/N    the files that cannot be reached below root, by their numbers
//! skeleton   the archive without the files' contents
//! bytes      how much disk all this takes
//! ```

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ax_core::owner::IdMap;

use crate::archive::decompress;
use crate::budget::{Budget, Limits};
use crate::digest::{Digest, Hashing};
use crate::entries::{self, Destination};
use crate::error::{Cause, unreadable};
use crate::skeleton;
use crate::staging::{Staging, write_tree};
use crate::tree::{Changes, FileId, Folder, Node};

pub(crate) const ROOT: &str = "root";
const LOOSE: &str = "loose";
const SKELETON: &str = "skeleton";
const BYTES: &str = "bytes";
/// The most layers that are mounted. An image's correction holds the files of any others.
const MAX_MOUNTED: usize = 127;
/// A longer path below `root` might not fit into a system call together with the cache's own.
const MAX_PATH_BYTES: usize = 2048;
const FOLDER_BYTES: u64 = 4096;

/// A layer's archive, which may be compressed.
pub(crate) struct Packed {
    pub(crate) content: Box<dyn Read + Send>,
    /// The digest of the content as it is, if the source gives one.
    pub(crate) digest: Option<Digest>,
}

/// Verifies a layer against `diff_id`, and unpacks it into the new folder `dir`. `scratch` is an empty folder.
pub(crate) fn unpack(
    Packed { content, digest }: Packed,
    diff_id: Digest,
    [dir, scratch]: [&Path; 2],
    ids: IdMap,
    budget: &Budget,
) -> Result<(), Cause> {
    fs::create_dir_all(dir.join(LOOSE))?;
    let (mut staging, mut skeleton) = (Staging::new(scratch, ids), skeleton::Writer::create(&dir.join(SKELETON))?);
    let mut stored = Hashing::new(content);
    let mut plain = Hashing::new(decompress(&mut stored).map_err(unreadable)?);
    let destination = Destination { staging: &mut staging, skeleton: &mut skeleton };
    let changes = entries::read(&mut plain, 0, Some(destination), budget)?;
    let found = plain.finish();
    if let Some(digest) = digest {
        digest.verify(stored.finish(), "a layer")?;
    }
    diff_id.verify(found, "a layer's content")?;
    skeleton.finish()?;
    let tree = Folder::of_layer(&changes, budget)?;
    write_tree(&tree, &dir.join(ROOT), ids, &mut |id| Ok(staging.path(id.number)))?;
    let reachable = reachable(&tree);
    for number in fs::read_dir(scratch)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        if !reachable.contains_key(&number) {
            fs::rename(staging.path(number), dir.join(LOOSE).join(number.to_string()))?;
        }
    }
    Ok(measure(dir)?)
}

/// Notes the size of a finished layer.
pub(crate) fn measure(dir: &Path) -> io::Result<()> {
    fs::write(dir.join(BYTES), ax_snapshot::disk_usage(dir).to_string())
}

pub(crate) fn size(dir: &Path) -> u64 {
    fs::read_to_string(dir.join(BYTES)).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// Returns the archive that the layer in `dir` was unpacked from, without its compression.
pub(crate) fn repack(dir: &Path) -> Result<skeleton::Reader, Cause> {
    Ok(skeleton::Reader::open(&dir.join(SKELETON), Some(locator(dir)?))?)
}

fn read_changes(dir: &Path, layer: usize, budget: &Budget) -> Result<Changes, Cause> {
    entries::read(skeleton::Reader::open(&dir.join(SKELETON), None)?, layer, None, budget)
}

fn locator(dir: &Path) -> Result<skeleton::Locate, Cause> {
    let (dir, budget) = (dir.to_owned(), Limits::NONE.budget());
    let paths = reachable(&Folder::of_layer(&read_changes(&dir, 0, &budget)?, &budget)?);
    Ok(Box::new(move |number| match paths.get(&number) {
        Some(path) => dir.join(ROOT).join(path),
        None => dir.join(LOOSE).join(number.to_string()),
    }))
}

/// Returns a path for each file that a server which is not root can reach below the layer's root.
fn reachable(root: &Folder) -> HashMap<u64, PathBuf> {
    let (mut found, mut pending) = (HashMap::new(), vec![(PathBuf::new(), root)]);
    while let Some((path, folder)) = pending.pop() {
        for (name, node) in &folder.children {
            let path = path.join(name);
            match node {
                _ if path.as_os_str().len() > MAX_PATH_BYTES => {}
                Node::Folder(inner) if inner.attributes.mode & 0o100 == 0 => {}
                Node::Folder(inner) => pending.push((path, inner)),
                Node::Leaf(leaf) => found.extend(leaf.id().map(|id| (id.number, path))),
            }
        }
    }
    found
}

/// Returns the layers to mount, topmost first, of an image whose layers are `dirs`, lowest first. If they need a
/// correction on top of them, it is written to the new folder `correction`.
pub(crate) fn stack(dirs: &[PathBuf], correction: &Path, ids: IdMap, budget: &Budget) -> Result<Vec<PathBuf>, Cause> {
    let (mut meant, mut shown, mut mounted) = (Folder::default(), Folder::default(), Vec::new());
    for (index, dir) in dirs.iter().enumerate() {
        // overlayfs takes a folder only once.
        let last = dirs.iter().rposition(|other| other == dir).unwrap_or(index);
        let changes = read_changes(dir, last, budget)?;
        meant.apply(&changes, budget)?;
        if index == last && mounted.len() < MAX_MOUNTED {
            let layer = Folder::of_layer(&changes, &Limits::NONE.budget())?;
            mounted.extend((!layer.children.is_empty()).then(|| dir.clone()));
            shown.cover_with(layer);
        }
    }
    let fix = meant.correction(shown);
    if !fix.children.is_empty() || mounted.is_empty() {
        let mut locators = HashMap::new();
        let mut locate = |FileId { layer, number }| {
            let locate = match locators.remove(&layer) {
                Some(known) => known,
                None => locator(&dirs[layer])?,
            };
            Ok(locators.entry(layer).or_insert(locate)(number))
        };
        fs::create_dir(correction)?;
        write_tree(&fix, &correction.join(ROOT), ids, &mut locate)?;
        // Its files are counted in the layers that they come from.
        fs::write(correction.join(BYTES), ((folder_count(&fix) + 2) * FOLDER_BYTES).to_string())?;
    }
    mounted.reverse();
    Ok(mounted)
}

fn folder_count(folder: &Folder) -> u64 {
    let below = |node: &Node| if let Node::Folder(inner) = node { folder_count(inner) } else { 0 };
    1 + folder.children.values().map(below).sum::<u64>()
}
