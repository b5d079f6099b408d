//! The state and the log of a build, in a Snapshot that the server which builds keeps writing.

use std::time::Duration;

use ax_core::Timestamp;
use ax_core::event::Files;
use ax_core::manifest::Body;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::spec::Limits;
use ax_engine::error::blocking;
use ax_store::Resource;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::api::e2b::account::Account;
use crate::api::e2b::sandbox::{read_annotation, write_annotation};
use crate::api::e2b::{E2b, Result};

/// Marks the Snapshots that hold builds and uploads, and says which.
pub(super) const LABEL: &str = "ax.io/e2b-template";
const BUILD: &str = "build";
const VOLUME: &str = "/build";
const LOG_FILE: &str = "log.jsonl";
/// The log has at most this many bytes of what commands print.
pub(super) const LONGEST_LOG: usize = 2 << 20;
/// A build writes its record at least this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) id: Uuid,
    pub(super) template: String,
    /// The tags that its image gets.
    pub(super) tags: Vec<String>,
    pub(super) limits: Limits,
    pub(super) status: Status,
    pub(super) reason: Option<Reason>,
    pub(super) created: Timestamp,
    pub(super) updated: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Reason {
    pub(super) message: String,
    /// `base`, or the number of a step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) step: Option<String>,
}

/// Whether a Snapshot holds a build or an upload, and so is none of E2B's snapshots.
pub(in crate::api::e2b) fn is_internal(snapshot: &Resource) -> bool {
    snapshot.manifest.metadata.tags.labels.contains_key(LABEL)
}

pub(super) fn name_of(account: &Account, id: Uuid) -> Name {
    Name { atespace: account.atespace.clone(), kind: Kind::Snapshot, name: format!("e2b-build-{id}") }
}

impl Record {
    pub(super) fn of(snapshot: &Resource) -> Option<Self> {
        let tags = &snapshot.manifest.metadata.tags;
        let mut record: Self =
            read_annotation(tags).filter(|_| tags.labels.get(LABEL).is_some_and(|it| it == BUILD))?;
        if record.status == Status::Building && ax_core::later(record.updated, LONGEST_SILENCE) < Timestamp::now() {
            let message = "the server stopped during the build; build again, which goes on from its finished steps";
            (record.status, record.reason) = (Status::Error, Some(Reason { message: message.into(), step: None }));
        }
        Some(record)
    }

    pub(super) async fn find(e2b: &E2b, account: &Account, id: Uuid) -> Result<Option<(Self, Resource)>> {
        let found = e2b.resources.find(&account.atespace, Kind::Snapshot, &name_of(account, id).name).await?;
        let found = found.filter(|snapshot| account.caller.may_use(snapshot).is_ok());
        Ok(found.and_then(|snapshot| Some((Self::of(&snapshot)?, snapshot))))
    }

    /// Writes the record with its `log`, which has a line of JSON for each entry.
    pub(super) async fn write(&mut self, e2b: &E2b, account: &Account, log: &[u8]) -> Result<()> {
        let (snapshot, _pin) = e2b.builder.store_file(&account.atespace, LOG_FILE, log.into()).await?;
        let mut tags = Tags { labels: [(LABEL.into(), BUILD.into())].into(), ..Tags::default() };
        self.updated = Timestamp::now();
        write_annotation(&mut tags, self);
        let volumes = Files::from([(VOLUME.into(), snapshot)]);
        Ok(e2b.builder.keep(account.caller, name_of(account, self.id), tags, volumes).await?)
    }
}

/// Reads the log of a record that was found under a hold on the file store.
pub(super) async fn read_log(e2b: &E2b, snapshot: &Resource) -> Result<Vec<u8>> {
    let Body::Snapshot(spec) = &snapshot.manifest.body else { return Ok(Vec::new()) };
    let Some(&volume) = spec.volumes.get(VOLUME) else { return Ok(Vec::new()) };
    let space = e2b.file_store.space(&snapshot.manifest.metadata.atespace);
    Ok(blocking(move || space.small_file(volume, LOG_FILE.as_ref(), 8 * LONGEST_LOG)).await?.unwrap_or_default())
}
