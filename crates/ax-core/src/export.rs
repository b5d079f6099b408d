//! The lines of an export: a header, then its events, then the objects of its snapshots if it has them.

use serde::{Deserialize, Serialize};

use crate::id::Seq;
use crate::message::Blob;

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
