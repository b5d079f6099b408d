//! `ax.v1`. Each handler parses its request, and hands it to the engine.

mod batches;
mod builds;
mod census;
mod changes;
mod disk;
mod files;
mod follow;
mod forward;
mod list;
mod overview;
mod resources;
mod runs;
mod sandbox_files;
mod sandboxes;
mod search;
mod server;
mod service;
mod shell;
mod steps;
mod transfer;

use std::collections::HashMap;

use ax_core::resource::{Name, Tags};
use ax_core::spec::TaskSpec;
use ax_engine::caller::Caller;
use ax_engine::documents::document;
use ax_engine::error::Error;
use ax_engine::requests::{NewRun, Requests, SentKeys};
use ax_proto::v1::{self, Ref, Resource};
use ax_store::Record;
use tonic::Streaming;

pub(super) use self::builds::BuildsApi;
pub(super) use self::sandboxes::SandboxesApi;
pub(super) use self::service::Service;
use crate::error::{Result, invalid};

/// The most bytes in the key of a user's folder, and in the id of a receipt.
const LONGEST_KEY: usize = 128;

fn resource(record: &Record) -> Result<Resource> {
    Ok(Resource { json: serde_json::to_string(&document(record))?, last_seq: record.last_seq.0 })
}

async fn run_of(requests: &Requests, caller: Caller, reference: Option<&Ref>) -> Result<Record> {
    let reference = reference.ok_or_else(|| invalid("the request names no run"))?;
    let name = Name::try_from(reference)?;
    if !name.kind.is_run() {
        return Err(invalid(format!("{name} is configuration; only a run will do here")));
    }
    let record = Some(requests.get(caller, &name).await?);
    let is_meant = |record: &Record| reference.uid.is_empty() || reference.uid == record.id.to_string();
    Ok(record.filter(is_meant).ok_or_else(|| Error::not_found(&name))?)
}

/// The first request of a stream.
async fn first<T>(requests: &mut Streaming<T>) -> Result<T> {
    requests.message().await?.ok_or_else(|| invalid("the stream has no first request"))
}

/// Parses an optional field. Returns None if it is empty.
fn optional<T: std::str::FromStr>(text: &str) -> Result<Option<T>, T::Err> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

/// Parses an atespace, where `*` stands for all.
fn scope(text: &str) -> Result<Option<ax_core::id::Atespace>> {
    Ok((text != "*").then(|| text.parse()).transpose()?)
}

fn size(terminal: v1::Terminal) -> (u16, u16) {
    (terminal.rows.try_into().unwrap_or(u16::MAX), terminal.cols.try_into().unwrap_or(u16::MAX))
}

fn folder_key(folder: &str) -> Result<&str> {
    let fits = (1..=LONGEST_KEY).contains(&folder.len());
    fits.then_some(folder).ok_or_else(|| invalid(format!("a folder's key has 1 to {LONGEST_KEY} bytes")))
}

fn new_run(spec: TaskSpec, labels: HashMap<String, String>, snapshot: &str, folder: String) -> Result<NewRun> {
    if !folder.is_empty() {
        folder_key(&folder)?;
    }
    let tags = Tags { labels: labels.into_iter().collect(), ..Tags::default() };
    Ok(NewRun { tags, spec, snapshot: optional(snapshot)?, folder })
}

fn new_conversation(new: v1::NewConversation) -> Result<NewRun> {
    new_run(ax_config::manifest::conversation_spec(&new.spec_json)?, new.labels, &new.snapshot, new.folder)
}

fn sent_keys(sent: Option<v1::Credentials>) -> Option<SentKeys> {
    sent.map(|sent| SentKeys { variables: sent.variables, config_confirmed: sent.config_confirmed })
}

/// An id for a call to a Sandbox whose client has given none.
fn new_call_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A time that is zero where there is no limit.
fn limit(milliseconds: u64) -> Option<std::time::Duration> {
    (milliseconds > 0).then(|| std::time::Duration::from_millis(milliseconds))
}
