//! Applying manifests, and reading the kinds that are configuration.

use std::collections::HashMap;
use std::sync::Arc;

use ax_config::manifest;
use ax_core::id::Seq;
use ax_core::manifest::warnings;
use ax_core::resource::{Condition, Kind, Name, Tags};
use ax_proto::v1::change::Action;
use ax_proto::v1::{self, ApplyRequest, ApplyResponse, Change, ListRequest, ListResponse, NameSnapshotRequest};
use ax_store::Resource;
use serde_json::json;

use super::list::{self, Query};
use super::{run_of, sent_keys};
use crate::error::{Result, blocking, invalid};
use crate::replies::{Outbox, Replies, next_change, stream};
use ax_engine::apply::{self, Applied, Applier, NewSnapshot};
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::images::Catalog;
use ax_engine::requests::Requests;
use ax_engine::resources::{Edit, Resources};

#[derive(Clone)]
pub(super) struct ResourcesApi {
    pub(super) requests: Arc<Requests>,
    pub(super) resources: Arc<Resources>,
    pub(super) applier: Arc<Applier>,
    pub(super) images: Arc<Catalog>,
}

impl ResourcesApi {
    pub(super) async fn apply(&self, caller: Caller, request: ApplyRequest) -> Result<ApplyResponse> {
        let read = |(index, json): (usize, &String)| {
            manifest::from_json(json).map_err(|why| invalid(format!("manifests_json[{index}]: {why}")))
        };
        let sent = request.manifests_json;
        let manifests = blocking(move || sent.iter().enumerate().map(read).collect::<Result<Vec<_>>>()).await?;
        self.requests.credentials(caller, sent_keys(request.credentials)).await?;
        let known: Vec<_> =
            manifests.iter().map(|manifest| (v1::Ref::from(&manifest.name()), warnings(manifest))).collect();
        let applied = self.applier.apply(caller, manifests, request.dry_run).await?;
        let items = known.into_iter().zip(applied).map(|((mut reference, warnings), applied)| {
            let (action, id) = match applied {
                Applied::Task(action, record) => (action, record.map(|record| record.id)),
                Applied::Resource(action, resource) => (action, Some(resource.id)),
            };
            reference.uid = id.filter(|_| !request.dry_run).map(|id| id.to_string()).unwrap_or_default();
            let warnings = warnings.into_iter().map(|warning| warning.message).collect();
            let action = match action {
                apply::Action::Created => v1::applied::Action::Created,
                apply::Action::Configured => v1::applied::Action::Configured,
                apply::Action::Unchanged => v1::applied::Action::Unchanged,
            };
            v1::Applied { r#ref: Some(reference), action: action.into(), warnings }
        });
        Ok(ApplyResponse { items: items.collect() })
    }

    pub(super) async fn name_snapshot(&self, caller: Caller, request: NameSnapshotRequest) -> Result<v1::Resource> {
        let source = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let tags = Tags { labels: request.labels.into_iter().collect(), ..Tags::default() };
        let new = NewSnapshot { name: request.name, tags, at: Seq(request.at) };
        Ok(document(&self.applier.name_snapshot(caller, source, new).await?))
    }

    pub(super) async fn get(&self, caller: Caller, reference: v1::Ref) -> Result<v1::Resource> {
        let name = Name::try_from(&reference)?;
        if name.kind == Kind::Image {
            return Ok(document(&self.images.get(caller, &name, &reference.uid).await?.resource));
        }
        let resource = Some(self.resources.get(caller, &name).await?);
        let is_meant = |resource: &Resource| reference.uid.is_empty() || reference.uid == resource.id.to_string();
        Ok(document(&resource.filter(is_meant).ok_or_else(|| Error::not_found(&name))?))
    }

    pub(super) async fn delete(&self, caller: Caller, reference: v1::Ref) -> Result<v1::DeleteResponse> {
        let name = Name::try_from(&reference)?;
        if name.kind == Kind::Image {
            let image = self.images.get(caller, &name, &reference.uid).await?;
            if image.is_built() {
                self.applier.delete(caller, image.resource.manifest.name(), reference.uid).await?;
            }
            self.images.uncache(&image).await?;
        } else {
            self.applier.delete(caller, name, reference.uid).await?;
        }
        Ok(v1::DeleteResponse {})
    }

    pub(super) async fn list(&self, caller: Caller, request: ListRequest) -> Result<ListResponse> {
        let (query, (after, size)) = (&Query::new(caller, &request)?, list::bounds(&request)?);
        let found = if query.kind == Kind::Image {
            self.all_images(query).await?.into_iter().filter(|image| Some(image.id) > after).take(size + 1).collect()
        } else {
            self.requests.runs.store.resources(query.kind, query.atespace.as_ref(), after, size + 1).await?
        };
        list::page(
            &found,
            size,
            |resource| resource.id,
            |resource| Ok(matches(query, resource).then(|| document(resource))),
        )
    }

    async fn all_images(&self, query: &Query) -> Result<Vec<Resource>> {
        let all = self.images.list(query.caller, query.atespace.as_ref()).await?;
        Ok(all.into_iter().map(|image| image.resource).collect())
    }

    pub(super) async fn watch(&self, caller: Caller, request: ListRequest) -> Result<Replies<Change>> {
        let query = Query::new(caller, &request)?;
        Ok(stream(|outbox| self.clone().send_changes(query, outbox)))
    }

    async fn send_changes(self, query: Query, outbox: Outbox<Change>) -> Result<()> {
        let change =
            |action: Action, resource: &Resource| Change { action: action.into(), resource: Some(document(resource)) };
        let (mut edits, mut listed) = (self.resources.edits(), HashMap::new());
        let all = match query.kind {
            Kind::Image => self.all_images(&query).await?,
            kind => self.resources.all(query.caller, kind, query.atespace.as_ref()).await?,
        };
        for resource in all {
            if matches(&query, &resource) {
                outbox.send(change(Action::Initial, &resource)).await?;
                listed.insert(resource.id, resource.version);
            }
        }
        outbox.send(Change { action: Action::Synced.into(), resource: None }).await?;
        loop {
            let Edit { resource, deleted } = next_change(&self.requests.runs.node, &mut edits).await?;
            let known = listed.get(&resource.id).is_some_and(|version| *version >= resource.version);
            if matches(&query, &resource) && (deleted || !known) {
                outbox.send(change(if deleted { Action::Deleted } else { Action::Modified }, &resource)).await?;
            }
        }
    }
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

fn matches(query: &Query, resource: &Resource) -> bool {
    query.parent.is_none()
        && query.covers(&resource.manifest.name(), &resource.manifest.metadata.tags)
        && query.caller.may_use(resource).is_ok()
}
