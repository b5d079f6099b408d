//! What is known of a lower folder. A record is written to disk only once its folder is synced, so a folder that has
//! one is whole after a power cut too.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ax_core::id::{Atespace, SnapshotId};
use serde::{Deserialize, Serialize};

use super::nearest::Sketch;
use crate::Overlay;
use crate::error::{At, Result};

/// The extension of a record's file. A version of ax that lays files out in another way must change it.
const EXTENSION: &str = "v1";

/// The folders that may lie on one another. Atespaces share none.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Family {
    pub(super) atespace: Atespace,
    /// A hash of the files' owners and of the image below.
    kind: [u8; 32],
}

impl Family {
    pub(super) fn of(Overlay { space, owners, image }: &Overlay) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{owners:?} {}", image.is_some()).as_bytes());
        for layer in image.iter().flatten() {
            hasher.update(&[0]).update(layer.as_os_str().as_bytes());
        }
        Self { atespace: space.atespace().clone(), kind: hasher.finalize().into() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) family: Family,
    /// What the folder shows when it lies on `base`.
    pub(super) snapshot: SnapshotId,
    pub(super) base: SnapshotId,
    /// About how much the folder takes on disk.
    pub(super) bytes: u64,
    pub(super) sketch: Sketch,
}

impl Record {
    pub(super) fn path(folder: &Path) -> PathBuf {
        folder.with_extension(EXTENSION)
    }

    /// Returns None if there is no record, or only the start of one.
    pub(super) fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(folder)).ok()?).ok()
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let path = Self::path(folder);
        fs::write(&path, serde_json::to_vec(self).at(&path)?).at(&path)
    }
}
