//! A Snapshot: the files and the image that a run had at one event, under a name. Only the server writes one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::id::{RunId, Seq, SnapshotId};
use crate::message::is_default;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSpec {
    /// The run that it was taken from, as `KIND/NAME`. That run may be gone.
    pub source: String,
    pub source_uid: Option<RunId>,
    pub seq: Seq,
    /// The files of each volume, by its path in the sandbox.
    pub volumes: BTreeMap<String, SnapshotId>,
    /// The size of the files in all volumes.
    pub bytes: u64,
    /// Empty for the host's /usr.
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The source's `user`, which a run that names none takes over.
    #[serde(skip_serializing_if = "is_default")]
    pub user: String,
    /// As in the source's [`Creation`](crate::event::Creation).
    #[serde(skip_serializing_if = "is_default")]
    pub uses_image_user: bool,
    #[serde(flatten)]
    pub settings: SnapshotSettings,
}

/// What a run takes over from the Snapshot that it starts from, beside its files and the name of its image.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSettings {
    /// Empty if there is no image, or if the source had not pulled it yet.
    #[serde(skip_serializing_if = "is_default")]
    pub image_digest: String,
    /// Whether the image may come from a private network, a login or a path of the machine.
    #[serde(skip_serializing_if = "is_default")]
    pub owners_image: bool,
    /// Where commands start. Empty leaves that to the image.
    #[serde(skip_serializing_if = "is_default")]
    pub working_folder: String,
    /// Only the owner could touch the source, so the same holds for the Snapshot and for the runs that start from it.
    #[serde(skip_serializing_if = "is_default")]
    pub owner_only: bool,
}
