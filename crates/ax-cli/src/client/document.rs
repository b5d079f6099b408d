//! A run or resource as the server sent it.

use anyhow::{Context, Result};
use ax_core::manifest::Manifest;
use ax_core::resource::{Kind, Metadata};
use ax_core::summary::RunDocument;
use ax_proto::v1::{Ref, Resource};
use serde::Deserialize;
use serde_json::Value;

use crate::text;

const UNREADABLE: &str = "cannot read the server's answer; is it a newer version than this command?";

#[derive(Clone, Deserialize)]
pub(crate) struct Document {
    pub(crate) kind: Kind,
    pub(crate) metadata: Metadata,
    #[serde(skip)]
    pub(crate) last_seq: u64,
    #[serde(skip)]
    json: String,
}

impl TryFrom<Resource> for Document {
    type Error = anyhow::Error;

    fn try_from(Resource { json, last_seq }: Resource) -> Result<Self> {
        let Self { kind, metadata, .. } = serde_json::from_str(&json).context(UNREADABLE)?;
        Ok(Self { kind, metadata, last_seq, json })
    }
}

impl Document {
    /// Returns the whole document, including keys that this version does not know.
    pub(crate) fn value(&self) -> Result<Value> {
        serde_json::from_str(&self.json).context(UNREADABLE)
    }

    pub(crate) fn run(&self) -> Result<RunDocument> {
        serde_json::from_str(&self.json).context(UNREADABLE)
    }

    pub(crate) fn manifest(&self) -> Result<Manifest> {
        serde_json::from_str(&self.json).context(UNREADABLE)
    }

    /// Returns a reference with the uid, so that it cannot match a later run of the same name.
    pub(crate) fn pinned(&self) -> Ref {
        Ref {
            atespace: self.metadata.atespace.to_string(),
            kind: self.kind.to_string(),
            name: self.metadata.name.clone(),
            uid: self.metadata.uid.map(|uid| uid.to_string()).unwrap_or_default(),
        }
    }

    /// Returns `task/NAME`, escaped for printing.
    pub(crate) fn reference(&self) -> String {
        format!("{}/{}", self.kind, text::line(&self.metadata.name))
    }

    /// Returns `task.ax.io/NAME`, the form in which a command reports what it did.
    pub(crate) fn title(&self) -> String {
        format!("{}.ax.io/{}", self.kind, text::line(&self.metadata.name))
    }
}
