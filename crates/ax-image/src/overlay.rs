//! Works out in memory what overlayfs makes of layers, and where that differs from what an image means.
//!
//! A layer is unpacked without a look at those below it, so that every image can share it. That is wrong for a path
//! through a lower layer's symbolic link, a folder that the layer does not list, and a hard link to a lower layer. So an
//! image may get one more layer on top, its *correction*, which holds only folders, whiteouts and hard links.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::budget::Budget;
use crate::error::Cause;
use crate::tree::{Changes, Folder, Leaf, MAX_DEPTH, MAX_NAME_BYTES, Node, Whiteout};

impl Folder {
    /// Returns a layer as it lies on disk. What makes no sense without the lower layers is left out.
    pub(crate) fn of_layer(changes: &Changes, budget: &Budget) -> Result<Self, Cause> {
        let mut root = Self::default();
        for (path, change) in &changes.entries {
            match root.put(path, change, budget) {
                Err(Cause::Damaged(_)) => {}
                other => other?,
            }
        }
        for Whiteout { folder, name } in &changes.whiteouts {
            let place: Vec<OsString> = folder.iter().map(Into::into).collect();
            let is_name = |name: &OsString| (1..=MAX_NAME_BYTES).contains(&name.len()) && name != "." && name != "..";
            if place.len() > MAX_DEPTH || !place.iter().chain(name).all(is_name) {
                continue;
            }
            match (root.make_folders(place, budget)?, name) {
                (Some(folder), Some(name)) => {
                    if let Node::Folder(new) = folder.children.entry(name.clone()).or_insert(Node::Leaf(Leaf::Whiteout))
                    {
                        new.is_opaque = true;
                    }
                }
                (Some(folder), None) => folder.is_opaque = true,
                (None, _) => {}
            }
        }
        // overlayfs ignores the mark on a layer's root.
        root.is_opaque = false;
        Ok(root)
    }

    /// Turns what an overlay shows into what it shows with `layer` on top.
    pub(crate) fn cover_with(&mut self, layer: Self) {
        (self.attributes, self.lists_whiteouts) = (layer.attributes, false);
        for (name, node) in layer.children {
            match (self.children.get_mut(&name), node) {
                (_, Node::Leaf(Leaf::Whiteout)) => _ = self.children.remove(&name),
                (Some(Node::Folder(lower)), Node::Folder(upper)) if !upper.is_opaque => lower.cover_with(*upper),
                (_, Node::Folder(upper)) => {
                    let (mut shown, lists_whiteouts) = (Self::default(), upper.children.values().any(is_whiteout));
                    shown.cover_with(*upper);
                    self.children.insert(name, Node::Folder(Box::new(Self { lists_whiteouts, ..shown })));
                }
                (_, leaf) => _ = self.children.insert(name, leaf),
            }
        }
    }

    /// Returns the layer that makes an overlay which shows `shown` show this tree.
    pub(crate) fn correction(self, mut shown: Self) -> Self {
        let mut children = BTreeMap::new();
        for (name, meant) in self.children.into_iter().filter(|(_, node)| !is_whiteout(node)) {
            let fix = match (meant, shown.children.remove(&name)) {
                (Node::Folder(meant), Some(Node::Folder(shown))) => {
                    let is_right = meant.attributes == shown.attributes && !shown.lists_whiteouts;
                    let fix = meant.correction(*shown);
                    (!is_right || !fix.children.is_empty()).then(|| Node::Folder(Box::new(fix)))
                }
                (Node::Folder(meant), _) => Some(Node::Folder(Box::new(meant.correction(Self::default())))),
                (Node::Leaf(meant), Some(Node::Leaf(shown))) if meant == shown => None,
                (leaf, _) => Some(leaf),
            };
            children.extend(fix.map(|fix| (name, fix)));
        }
        children.extend(shown.children.into_keys().map(|name| (name, Node::Leaf(Leaf::Whiteout))));
        Self { attributes: self.attributes, children, ..Self::default() }
    }
}

fn is_whiteout(node: &Node) -> bool {
    matches!(node, Node::Leaf(Leaf::Whiteout))
}
