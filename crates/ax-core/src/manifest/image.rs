//! An Image: one that was built and is stored under a name, or one that a server has pulled. Only the server writes one.

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::id::SnapshotId;
use crate::message::is_default;

/// The Secret whose values are an atespace's logins for registries, each a Docker `config.json`.
pub const REGISTRY_SECRET: &str = "registry-logins";
const SEPARATOR: char = '+';

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageSpec {
    pub digest: String,
    /// The snapshot that holds a built image. A pulled one has none.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: Option<SnapshotId>,
    /// The size of its layers, unpacked.
    pub bytes: u64,
    /// The disk that it alone takes in the cache of the server that answers, if it is there.
    #[serde(skip_serializing_if = "is_default")]
    pub unshared_bytes: Option<u64>,
    /// When that server last used it.
    #[serde(skip_serializing_if = "is_default")]
    pub last_used: Option<Timestamp>,
    /// It was built on an image that only the server's owner could fetch.
    #[serde(skip_serializing_if = "is_default")]
    pub owner_only: bool,
    #[serde(flatten)]
    pub process: ImageProcess,
}

/// What an image's config says of its command.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageProcess {
    #[serde(skip_serializing_if = "is_default")]
    pub user: String,
    /// Each is `NAME=VALUE`.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub entrypoint: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub cmd: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: String,
}

impl ImageSpec {
    /// Returns what a run's log names the image by. For a built image that is the digest, a `+` and the snapshot, so
    /// whatever has the pin keeps the image, also after its name has moved on.
    pub fn pin(&self) -> String {
        pin(&self.digest, self.snapshot)
    }
}

/// See [`ImageSpec::pin`].
pub fn pin(digest: &str, snapshot: Option<SnapshotId>) -> String {
    snapshot.map_or_else(|| digest.into(), |snapshot| format!("{digest}{SEPARATOR}{snapshot}"))
}

/// Returns the digest and the snapshot in a [pin](ImageSpec::pin).
pub fn split_pin(pin: &str) -> (&str, Option<SnapshotId>) {
    let parts = pin.split_once(SEPARATOR).and_then(|(digest, snapshot)| Some((digest, snapshot.parse().ok()?)));
    parts.map_or((pin, None), |(digest, snapshot)| (digest, Some(snapshot)))
}
