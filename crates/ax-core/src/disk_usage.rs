//! What `ax df` shows.

use serde::{Deserialize, Serialize};

use crate::id::Atespace;
use crate::message::is_default;
use crate::resource::Kind;
use crate::summary::Phase;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiskUsage {
    /// Only the owner is shown this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<ServerUsage>,
    pub snapshots: SnapshotUsage,
    /// The runs and resources that take the most, largest first.
    pub items: Vec<Item>,
}

/// The disk of the server that answered, for all atespaces.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerUsage {
    pub folder: String,
    /// The size of the folder's file system, and what it has free.
    pub size_bytes: u64,
    pub free_bytes: u64,
    pub log_bytes: u64,
    pub archive_folder: String,
    pub archive_bytes: u64,
    pub image_cache_bytes: u64,
    pub layer_cache_bytes: u64,
    pub bucket_cache_bytes: u64,
    /// What the live sandboxes have written.
    pub sandbox_bytes: u64,
}

/// The stored snapshots of the atespaces that were asked for. The other numbers are parts of `bytes`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotUsage {
    pub bytes: u64,
    /// What nothing refers to, which the next collection frees.
    pub unused_bytes: u64,
    /// What several runs or resources refer to.
    pub shared_bytes: u64,
    /// What single runs refer to that have ended.
    pub ended_bytes: u64,
}

/// A resource, or a run together with its children or cases.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    pub atespace: Atespace,
    pub kind: Kind,
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub phase: Option<Phase>,
    /// What deleting it would free.
    pub bytes: u64,
    /// What keeping only a run's latest step would free.
    pub history_bytes: u64,
}
