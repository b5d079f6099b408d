//! Lists, tags and deletes templates and their builds.

use std::collections::{BTreeMap, BTreeSet};

use ax_core::Timestamp;
use ax_core::id::RunId;
use ax_core::quantity::Quantity;
use ax_core::resource::Kind;
use ax_core::spec::Limits;
use ax_engine::error::Error;
use ax_store::Resource;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::record::{Record, Status, is_internal};
use super::{DEFAULT_TAGS, Tagged, image_name, missing, split, uploads};
use crate::api::e2b::account::Account;
use crate::api::e2b::sandbox::ENVD_VERSION;
use crate::api::e2b::{Adapter, E2b, Result, listing, parse, template};
use crate::api::query::{json_response, parameters};
use crate::error::invalid;

/// How many builds without a tag a template keeps.
const KEPT_BUILDS: usize = 5;

/// A build, as its record or else its image tells of it.
struct Build {
    record: Record,
    tags: Vec<String>,
    /// Its record's Snapshot and its images.
    resources: Vec<Resource>,
}

impl Build {
    /// The builds of each template, oldest first.
    async fn all(e2b: &E2b, account: &Account) -> Result<BTreeMap<String, Vec<Self>>> {
        let mut builds = BTreeMap::new();
        for snapshot in e2b.resources.all(account.caller, Kind::Snapshot, Some(&account.atespace)).await? {
            if let Some(record) = Record::of(&snapshot) {
                builds.insert(
                    (record.template.clone(), record.id),
                    Self { record, tags: Vec::new(), resources: vec![snapshot] },
                );
            }
        }
        for image in Tagged::all(e2b, account, None).await? {
            let (id, template, limits, created) =
                (image.build, image.template.clone(), image.limits.clone(), tagged_at(&image));
            let record = Record {
                id,
                template,
                tags: Vec::new(),
                limits,
                status: Status::Ready,
                reason: None,
                created,
                updated: created,
            };
            let build = builds.entry((record.template.clone(), id)).or_insert(Self {
                record,
                tags: Vec::new(),
                resources: Vec::new(),
            });
            build.tags.extend(image.is_named().then_some(image.tag));
            build.resources.push(image.resource);
        }
        let mut templates = BTreeMap::<String, Vec<Self>>::new();
        builds.into_iter().for_each(|((template, _), build)| templates.entry(template).or_default().push(build));
        templates.values_mut().for_each(|builds| builds.sort_by_key(|build| build.record.created));
        Ok(templates)
    }

    async fn of(e2b: &E2b, account: &Account, name: &str) -> Result<Vec<Self>> {
        let (template, _) = split(name).map_err(|_| missing(account, name))?;
        Ok(Self::all(e2b, account).await?.remove(&template).ok_or_else(|| missing(account, name))?)
    }

    /// What lists are ordered by.
    fn place(&self) -> RunId {
        self.resources.first().map_or(RunId(self.record.id), |first| first.id)
    }

    fn describe(&self) -> Value {
        let Record { id, status, created, updated, limits: Limits { cpu, memory, disk, .. }, .. } = &self.record;
        let whole = |limit: &Option<Quantity>| limit.as_ref().map_or(0, Quantity::whole);
        let mut build = json!({
            "buildID": id, "status": status, "createdAt": created, "updatedAt": updated, "tags": self.tags,
            "cpuCount": whole(cpu), "memoryMB": whole(memory) >> 20, "diskSizeMB": whole(disk) >> 20, "envdVersion": ENVD_VERSION,
        });
        if matches!(status, Status::Ready | Status::Error) {
            build["finishedAt"] = json!(updated);
        }
        build
    }

    async fn remove(&self, e2b: &E2b, account: &Account) -> Result<()> {
        for resource in &self.resources {
            remove(e2b, account, resource).await?;
        }
        Ok(())
    }
}

async fn remove(e2b: &E2b, account: &Account, resource: &Resource) -> Result<()> {
    match e2b.applier.delete(account.caller, resource.manifest.name(), resource.id.to_string()).await {
        Err(Error::NotFound(_)) => Ok(()),
        removed => Ok(removed?),
    }
}

fn tagged_at(image: &Tagged) -> Timestamp {
    image.resource.manifest.metadata.creation_timestamp.unwrap_or_default()
}

fn describe_template(name: &str, builds: &[Build]) -> Option<(RunId, Value)> {
    let (first, last) = builds.first().zip(builds.last())?;
    let default = builds.iter().find(|build| build.tags.iter().any(|tag| tag == DEFAULT_TAGS.0));
    let mut template = default.unwrap_or(last).describe();
    let own = json!({
        "templateID": name, "names": [name], "aliases": [name], "public": false, "isDefault": false,
        "createdAt": first.record.created, "updatedAt": last.record.updated, "createdBy": null,
        "lastSpawnedAt": null, "spawnCount": 0, "buildCount": builds.len(), "buildStatus": last.record.status,
    });
    template.as_object_mut()?.extend(own.as_object()?.clone());
    if let Some(default) = default {
        template["defaultBuild"] = default.describe();
    }
    Some((first.place(), template))
}

pub(super) async fn list(State(e2b): Adapter, account: Account, query: RawQuery) -> Result<Response> {
    let [limit, token] = parameters(&query, ["limit", "nextToken"])?;
    let all = Build::all(&e2b, &account).await?;
    let mut templates = Vec::from_iter(all.iter().filter_map(|(name, builds)| describe_template(name, builds)));
    templates.sort_by_key(|(place, _)| *place);
    listing::page(templates, true, &limit, &token)
}

pub(super) async fn describe(State(e2b): Adapter, account: Account, Path(name): Path<String>) -> Result<Response> {
    let builds = Build::of(&e2b, &account, &name).await?;
    let described = builds.first().and_then(|first| describe_template(&first.record.template, &builds));
    Ok(json_response(&described.ok_or_else(|| missing(&account, &name))?.1))
}

/// Only a template that a sandbox can start from exists here, since programs build one that does not.
pub(super) async fn alias(State(e2b): Adapter, account: Account, Path(name): Path<String>) -> Result<Response> {
    let id = match split(&name) {
        Ok((template, None)) if !Tagged::all(&e2b, &account, Some(&template)).await?.is_empty() => template,
        _ => template::find(&e2b, &account, &name).await?.defaults.template,
    };
    Ok(json_response(&json!({"templateID": id, "public": false})))
}

pub(super) async fn builds(
    State(e2b): Adapter,
    account: Account,
    Path(name): Path<String>,
    query: RawQuery,
) -> Result<Response> {
    let [statuses, tags, limit, token] = parameters(&query, ["statuses", "tags", "limit", "nextToken"])?;
    let [statuses, tags] =
        [&statuses, &tags].map(|lists| BTreeSet::from_iter(lists.iter().flat_map(|list| list.split(','))));
    let is_wanted = |build: &&Build| {
        (statuses.is_empty() || statuses.iter().any(|status| json!(build.record.status) == *status))
            && (tags.is_empty() || build.tags.iter().any(|tag| tags.contains(tag.as_str())))
    };
    let all = Build::of(&e2b, &account, &name).await?;
    let mut builds = Vec::from_iter(all.iter().filter(is_wanted).map(|build| (build.place(), build.describe())));
    builds.sort_by_key(|(place, _)| *place);
    listing::page(builds, true, &limit, &token)
}

pub(super) async fn tags(State(e2b): Adapter, account: Account, Path(name): Path<String>) -> Result<Response> {
    let images = Tagged::all(&e2b, &account, Some(&split(&name)?.0)).await?;
    if images.is_empty() {
        return Err(missing(&account, &name).into());
    }
    let describe = |image: &Tagged| json!({"tag": image.tag, "buildID": image.build, "createdAt": tagged_at(image)});
    Ok(json_response(&images.iter().filter(|image| image.is_named()).map(describe).collect()))
}

#[derive(Deserialize)]
struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub(super) async fn add_tags(e2b: &E2b, account: &Account, image: &Tagged, tags: &[String]) -> Result<()> {
    if let Some(tag) = tags.iter().find(|tag| tag.parse::<Uuid>().is_ok()) {
        return Err(invalid(format!("{tag} would be taken for the id of a build; choose another tag")).into());
    }
    for name in tags.iter().map(|tag| image_name(&image.template, tag)).collect::<Result<Vec<_>>>()? {
        e2b.images.add_name(account.caller, &image.resource, &name).await?;
    }
    Ok(())
}

pub(super) async fn assign_tags(State(e2b): Adapter, account: Account, body: Bytes) -> Result<(StatusCode, Response)> {
    let Tags { name, tags } = parse(&body)?;
    let image = Tagged::find(&e2b, &account, &name).await?.ok_or_else(|| missing(&account, &name))?;
    add_tags(&e2b, &account, &image, &tags).await?;
    Ok((StatusCode::CREATED, json_response(&json!({"buildID": image.build, "tags": tags}))))
}

pub(super) async fn remove_tags(State(e2b): Adapter, account: Account, body: Bytes) -> Result<StatusCode> {
    let Tags { name, tags } = parse(&body)?;
    let images = Tagged::all(&e2b, &account, Some(&split(&name)?.0)).await?;
    if images.is_empty() {
        return Err(missing(&account, &name).into());
    }
    for image in images.iter().filter(|image| image.is_named() && tags.contains(&image.tag)) {
        remove(&e2b, &account, &image.resource).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes a template with all its builds. Returns whether there was one.
pub(in crate::api::e2b) async fn delete(e2b: &E2b, account: &Account, name: &str) -> Result<bool> {
    let Ok((template, None)) = split(name) else { return Ok(false) };
    let Some(builds) = Build::all(e2b, account).await?.remove(&template) else { return Ok(false) };
    for build in builds {
        build.remove(e2b, account).await?;
    }
    Ok(true)
}

/// Deletes old uploads, and a template's older builds that have no tag.
pub(super) async fn prune(e2b: &E2b, account: &Account, template: &str) -> Result<()> {
    let is_old = |time: Timestamp| ax_core::later(time, uploads::KEPT_FOR) < Timestamp::now();
    let is_over = |record: &Record| matches!(record.status, Status::Ready | Status::Error) || is_old(record.updated);
    let builds = Build::all(e2b, account).await?.remove(template).unwrap_or_default();
    for build in builds.iter().rev().filter(|build| build.tags.is_empty() && is_over(&build.record)).skip(KEPT_BUILDS) {
        build.remove(e2b, account).await?;
    }
    for snapshot in e2b.resources.all(account.caller, Kind::Snapshot, Some(&account.atespace)).await? {
        let is_upload = is_internal(&snapshot) && Record::of(&snapshot).is_none();
        if is_upload && snapshot.manifest.metadata.creation_timestamp.is_some_and(is_old) {
            remove(e2b, account, &snapshot).await?;
        }
    }
    Ok(())
}
