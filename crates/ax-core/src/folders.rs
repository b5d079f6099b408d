//! The users' folders that a run exchanges files with. A folder is known only by a key that its client makes up.

mod history;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::history::{History, Receipt, Transfer};
use crate::event::{Creation, Event};
use crate::id::SnapshotId;

/// The key of a folder, from its machine's name and its real path.
pub fn key(machine: &[u8], path: &Path) -> String {
    blake3::Hasher::new().update(machine).update(path.as_os_str().as_encoded_bytes()).finalize().to_hex()[..32].into()
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Folders {
    /// The key of the folder that the files were copied from, or empty. A renamed folder keeps its key, followed by a
    /// slash and the key of its current path.
    given: String,
    /// The merge base of each folder, by workspace.
    bases: HashMap<String, HashMap<String, SnapshotId>>,
    linked: HashSet<String>,
    /// The snapshot of the volume that was pulled last.
    pub last_pulled: Option<SnapshotId>,
}

impl Folders {
    pub(crate) fn new(creation: &Creation) -> Self {
        let mut folders = Self { given: creation.folder.clone(), ..Self::default() };
        // A child got the folder's files from its parent, so it is not linked to the folder itself.
        if !folders.given.is_empty() && creation.parent.is_none() {
            folders.linked.insert(folders.origin().into());
        }
        folders
    }

    pub(crate) fn apply(&mut self, event: &Event) {
        match event {
            Event::Synced { folder, workspace, base, pulled, .. } => {
                self.last_pulled = pulled.or(self.last_pulled);
                self.bases.entry(folder.clone()).or_default().insert(workspace.clone(), *base);
                self.linked.insert(folder.clone());
            }
            // The folder may hold the source run's later work, which the fork must not receive.
            Event::Forked(_) => self.linked.clear(),
            _ => {}
        }
    }

    /// What the folder and the workspace last had in common, if they have exchanged anything.
    pub fn base(&self, folder: &str, workspace: &str) -> Option<SnapshotId> {
        self.bases.get(folder)?.get(workspace).copied()
    }

    /// Whether the run's files came from this folder or were pulled into it. None if the log cannot tell.
    pub fn belong_in(&self, folder: &str) -> Option<bool> {
        let known = self.origin() == folder || self.bases.contains_key(folder);
        (known || !self.given.is_empty()).then_some(known)
    }

    /// The folder that the run's first files were copied from, or empty.
    pub fn origin(&self) -> &str {
        self.given.split('/').next().unwrap_or_default()
    }

    /// The folder key that the run's children are created with.
    pub fn given(&self) -> &str {
        &self.given
    }

    /// Whether the run's first files were copied from this path.
    pub fn came_from(&self, machine: &[u8], path: &Path) -> bool {
        self.given.rsplit('/').next() == Some(key(machine, path).as_str())
    }

    /// Whether this very run was started from the folder, or pulled into it.
    pub fn is_linked(&self, folder: &str) -> bool {
        self.linked.contains(folder)
    }
}
