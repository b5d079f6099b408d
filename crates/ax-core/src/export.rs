//! The lines of an export: a header, then its events, then the objects of its snapshots if it has them.

use serde::{Deserialize, Serialize};

use crate::id::{Seq, SnapshotId};
use crate::message::{Blob, is_default};

pub const FORMAT: &str = "ax.export/1";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub format: String,
    pub name: String,
    /// Shows whether the export is whole.
    pub last_seq: Seq,
    /// Without them, every snapshot of files is imported as an empty one. Stored output always comes along.
    pub files: bool,
    /// How many steps had lost their files before the export. Their events name [`GONE`](crate::event::GONE).
    #[serde(default, skip_serializing_if = "is_default")]
    pub thinned_steps: u64,
}

/// The folder beside an archive that has the objects which the archives there share.
pub const SHARED_FOLDER: &str = "files";

/// The last line of an archive, in place of its objects. `ax import` puts them back.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shared {
    pub shared: Vec<SnapshotId>,
}

impl Shared {
    /// Returns None for any other line.
    pub fn of_line(line: &[u8]) -> Option<serde_json::Result<Self>> {
        line.starts_with(br#"{"shared":"#).then(|| serde_json::from_slice(line))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Object {
    pub object: Option<Blob>,
}

/// `value` as a line of NDJSON.
pub fn line(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
