//! Applying manifests, and reading the kinds that are configuration.

use std::collections::HashMap;

use ax_config::manifest;
use ax_core::manifest::warnings;
use ax_core::resource::Name;
use ax_core::summary::Condition;
use ax_proto::v1::change::Action;
use ax_proto::v1::{self, ApplyRequest, ApplyResponse, Change, ListRequest, ListResponse};
use ax_store::Resource;
use serde_json::json;

use super::list::{self, Query};
use crate::api::{Outbox, next_change};
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::requests;
use crate::resources::{self, Applied, Edit};
use crate::server::Server;

pub(super) async fn apply(server: &'static Server, caller: Caller, request: ApplyRequest) -> Result<ApplyResponse> {
    let read = |(index, json): (usize, &String)| {
        manifest::from_json(json).map_err(|why| Error::Invalid(format!("manifests_json[{index}]: {why}")))
    };
    let sent = request.manifests_json;
    let manifests = blocking(move || sent.iter().enumerate().map(read).collect::<Result<Vec<_>>>()).await?;
    requests::credentials(server, caller, request.credentials).await?;
    let known: Vec<_> =
        manifests.iter().map(|manifest| (v1::Ref::from(&manifest.name()), warnings(manifest))).collect();
    let applied = resources::apply(server, caller, manifests, request.dry_run).await?;
    let items = known.into_iter().zip(applied).map(|((mut reference, warnings), applied)| {
        let (action, id) = match applied {
            Applied::Task(action, record) => (action, record.map(|record| record.id)),
            Applied::Resource(action, resource) => (action, Some(resource.id)),
        };
        reference.uid = id.filter(|_| !request.dry_run).map(|id| id.to_string()).unwrap_or_default();
        let warnings = warnings.into_iter().map(|warning| warning.message).collect();
        v1::Applied { r#ref: Some(reference), action: action.into(), warnings }
    });
    Ok(ApplyResponse { items: items.collect() })
}

/// A stored Secret's manifest has its keys, and no values.
fn document(resource: &Resource) -> v1::Resource {
    let mut document = json!(resource.manifest);
    let conditions: Vec<_> = warnings(&resource.manifest)
        .into_iter()
        .map(|warning| Condition::new(warning.reason, true, "Unsupported", warning.message))
        .collect();
    if !conditions.is_empty() {
        document["status"] = json!({"conditions": conditions});
    }
    v1::Resource { json: document.to_string(), last_seq: 0 }
}

pub(super) async fn get(server: &Server, caller: Caller, name: &Name, uid: &str) -> Result<v1::Resource> {
    let resource = resources::get(server, caller, name).await?;
    if uid.is_empty() || uid == resource.id.to_string() { Ok(document(&resource)) } else { Err(Error::not_found(name)) }
}

fn matches(query: &Query, resource: &Resource) -> bool {
    query.parent.is_none()
        && query.covers(&resource.manifest.name(), &resource.manifest.metadata.tags)
        && query.caller.may_use(resource).is_ok()
}

pub(super) async fn list(server: &Server, query: &Query, request: &ListRequest) -> Result<ListResponse> {
    let (after, size) = list::bounds(request)?;
    let found = server.store.resources(query.kind, query.atespace.as_ref(), after, size + 1).await?;
    list::page(
        &found,
        size,
        |resource| resource.id,
        |resource| Ok(matches(query, resource).then(|| document(resource))),
    )
}

pub(super) async fn watch(server: &'static Server, query: Query, outbox: Outbox<Change>) -> Result<()> {
    let change =
        |action: Action, resource: &Resource| Change { action: action.into(), resource: Some(document(resource)) };
    let (mut edits, mut listed) = (server.resources.edits(), HashMap::new());
    for resource in resources::all(server, query.caller, query.kind, query.atespace.as_ref()).await? {
        if matches(&query, &resource) {
            outbox.send(change(Action::Initial, &resource)).await?;
            listed.insert(resource.id, resource.version);
        }
    }
    outbox.send(Change { action: Action::Synced.into(), resource: None }).await?;
    loop {
        let Edit { resource, deleted } = next_change(server, &mut edits).await?;
        let known = listed.get(&resource.id).is_some_and(|version| *version >= resource.version);
        if matches(&query, &resource) && (deleted || !known) {
            outbox.send(change(if deleted { Action::Deleted } else { Action::Modified }, &resource)).await?;
        }
    }
}
