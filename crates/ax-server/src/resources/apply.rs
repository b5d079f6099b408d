//! Applying manifests: all of them in one commit, or none.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ax_core::event::{Creation, Event};
use ax_core::id::{RunId, SnapshotId};
use ax_core::manifest::{Body, Manifest, WorkspaceSpec};
use ax_core::message::Blob;
use ax_core::resource::{Kind, Name};
use ax_core::spec::{Profile, TaskSpec};
use ax_core::summary::{Phase, Summary};
use ax_core::task::Task;
use ax_proto::v1::ApplyRequest;
use ax_proto::v1::applied::Action;
use ax_store::{Record, Resource, ServerId, Write};
use futures::{StreamExt, stream};

use super::{Edit, announce};
use crate::caller::Caller;
use crate::cluster::Errand;
use crate::error::{Error, Result, blocking};
use crate::run::{Change, commit_with, new_id, now};
use crate::server::Server;
use crate::{copies, requests};

/// How many Tasks are read, or claimed, at once. Claims that arrive together share a sync.
const AT_ONCE: usize = 256;
const RETRIES: usize = 4;

type Elsewhere = Vec<(usize, ServerId, Box<Manifest>)>;

/// A manifest as it now stands. After a dry run, only a Task that exists has its record.
pub(crate) enum Applied {
    Task(Action, Option<Record>),
    Resource(Action, Arc<Resource>),
}

enum Step {
    CreateTask(RunId, Name, Box<Creation>),
    UpdateTask(Record, Box<Manifest>),
    Keep(Applied),
    Put(Arc<Resource>),
}

/// `manifests` are valid in themselves. Every refusal is reported, a line each.
pub(crate) async fn apply(
    server: &'static Server,
    caller: Caller,
    manifests: Vec<Manifest>,
    dry_run: bool,
) -> Result<Vec<Applied>> {
    let mut names = HashSet::new();
    if let Some(name) = manifests.iter().map(Manifest::name).find(|name| !names.insert(name.clone())) {
        return Err(Error::Invalid(format!("{name} is given twice; rename or remove one")));
    }
    // In a task of its own, so that those who wait are told even if the client goes away.
    let task = tokio::spawn(crate::auth::actor::inherit(async move {
        let mut retries = if server.peers().is_some() { RETRIES } else { 0 };
        let (mut applied, elsewhere) = loop {
            if retries == 0 {
                break apply_here(server, caller, manifests, dry_run).await?;
            }
            match apply_here(server, caller, manifests.clone(), dry_run).await {
                // Another server has applied one of them since it was read.
                Err(Error::Exists(_) | Error::Unavailable(_)) => retries -= 1,
                done => break done?,
            }
        };
        for (index, holder, manifest) in elsewhere {
            applied[index] = Applied::Task(Action::Configured, update_at(server, caller, holder, &manifest).await?);
        }
        Ok(applied)
    }));
    task.await?
}

/// The Tasks that other servers hold are only checked, and are returned with their places among `manifests`.
async fn apply_here(
    server: &'static Server,
    caller: Caller,
    manifests: Vec<Manifest>,
    dry_run: bool,
) -> Result<(Vec<Applied>, Elsewhere)> {
    let (_editing, _hold) = (server.resources.editing.lock().await, server.files.hold().await);
    // Ids are drawn here, so that lists are in the order of the manifests.
    let planning = stream::iter(manifests).map(|manifest| plan(server, caller, manifest, new_id(), dry_run));
    let steps = all_or_refusals(planning.buffered(AT_ONCE).collect().await)?;
    if dry_run {
        Ok((steps.into_iter().map(foresee).collect(), Vec::new()))
    } else {
        perform(server, caller, steps).await
    }
}

async fn update_at(server: &Server, caller: Caller, holder: ServerId, manifest: &Manifest) -> Result<Option<Record>> {
    let cluster = server.peers().ok_or(Error::Held(holder))?;
    let request = ApplyRequest { manifests_json: vec![serde_json::to_string(manifest)?], ..Default::default() };
    cluster.ask(holder, &Errand::for_caller(caller)).await?.apply(request).await.map_err(Error::relayed)?;
    Ok(server.store.find(&manifest.name()).await?)
}

/// The first refusal gives its code to them all.
fn all_or_refusals(steps: Vec<Result<Step>>) -> Result<Vec<Step>> {
    let mut refusals = steps.iter().filter_map(|step| step.as_ref().err());
    let Some(first) = refusals.next() else { return steps.into_iter().collect() };
    let lines = || [first].into_iter().chain(refusals.clone().take(19)).map(ToString::to_string);
    // A status travels in a header, whose size clients limit.
    let more = Some(refusals.clone().count().saturating_sub(19)).filter(|more| *more > 0);
    let text = lines().chain(more.map(|more| format!("and {more} more"))).collect::<Vec<_>>().join("\n");
    Err(match first {
        Error::Invalid(_) => Error::Invalid(text),
        Error::Denied(_) => Error::Denied(text),
        Error::Conflict(_) => Error::Conflict(text),
        other => other.clone(),
    })
}

async fn plan(
    server: &'static Server,
    caller: Caller,
    mut manifest: Manifest,
    id: RunId,
    dry_run: bool,
) -> Result<Step> {
    let name = manifest.name();
    caller.may_write(&manifest)?;
    if let Body::Task(TaskSpec { profile: Profile { image, .. }, .. }) | Body::Workspace(WorkspaceSpec { image, .. }) =
        &manifest.body
        && !image.is_empty()
    {
        ax_image::check_reference(image).map_err(|why| Error::Invalid(format!("{name}: spec.image: {why}")))?;
    }
    let Body::Task(spec) = &mut manifest.body else {
        return plan_resource(server, caller, manifest, id, dry_run).await;
    };
    let Some(record) = server.store.find(&name).await? else {
        let mut creation = Creation::new(Kind::Task, manifest.metadata.tags, spec.clone());
        caller.sign(&mut creation);
        // Nothing is collected during an apply.
        if !dry_run {
            copies::seed(server, &name, &mut creation).await?;
        }
        return Ok(Step::CreateTask(id, name, Box::new(creation)));
    };
    copies::forget_snapshots(&mut spec.profile);
    crate::budget::check_may_leave(server, caller, &record, &spec.profile.budget).await?;
    Ok(match update(caller, &record, &manifest)?.is_empty() {
        true => Step::Keep(Applied::Task(Action::Unchanged, Some(record))),
        false => Step::UpdateTask(record, Box::new(manifest)),
    })
}

/// The events that make a Task what `manifest` says.
fn update(caller: Caller, record: &Record, manifest: &Manifest) -> Result<Vec<Event>> {
    let Body::Task(spec) = &manifest.body else { return Ok(Vec::new()) };
    caller.may_touch(record).map_err(|why| Error::Denied(format!("{}: {why}", record.name)))?;
    let mut events = Task::update(&record.summary, &manifest.metadata.tags, spec)
        .map_err(|refusal| Error::refused(&record.name, refusal))?;
    events.splice(..0, authorship(caller, &record.summary, spec));
    Ok(events)
}

/// Whoever changes the spec becomes its author. The owner's edit to a started Task adopts nothing that another wrote.
fn authorship(caller: Caller, summary: &Summary, spec: &TaskSpec) -> Option<Event> {
    let (by_owner, private_network) = (caller == Caller::Owner, caller.grants_private_network(spec));
    let is_author = summary.spec != *spec && !(by_owner && !summary.by_owner && summary.status.attempts > 0);
    (is_author && (by_owner, private_network) != (summary.by_owner, summary.private_network))
        .then_some(Event::Authored { by_owner, private_network })
}

async fn plan_resource(
    server: &'static Server,
    caller: Caller,
    mut manifest: Manifest,
    id: RunId,
    dry_run: bool,
) -> Result<Step> {
    let (name, vault) = (manifest.name(), &server.resources.vault);
    let old = server.store.resource(&name).await?;
    old.iter().try_for_each(|old| caller.may_use(old))?;
    let (mut values, mut has_new_values) = (None, false);
    if let Body::Secret(data) = &mut manifest.body {
        // Values that cannot be decrypted can still be replaced.
        let stored = old.as_ref().and_then(|old| vault.open(&name, &old.sealed).ok());
        let whole = data.over(stored.as_ref()).map_err(|why| Error::Invalid(format!("{name}: {why}")))?;
        has_new_values = stored.as_ref() != Some(&whole);
        (*data, values) = (whole.redacted(), Some(whole));
    }
    let id = old.as_ref().map_or(id, |old| old.id);
    let created = old.as_ref().and_then(|old| old.manifest.metadata.creation_timestamp).unwrap_or_else(now);
    (manifest.metadata.uid, manifest.metadata.creation_timestamp) = (Some(id), Some(created));
    let (by_owner, version) = (caller == Caller::Owner, old.as_ref().map_or(1, |old| old.version + 1));
    if let Some(old) = old {
        let is_adopted = by_owner && !old.by_owner && manifest.gains_from_owner();
        if old.manifest == manifest && !has_new_values && !is_adopted {
            return Ok(Step::Keep(Applied::Resource(Action::Unchanged, Arc::new(old))));
        }
        caller.may_edit(&old)?;
    }
    let files = match &manifest.body {
        Body::Workspace(spec) if !dry_run => Some(store_files(server, &name, spec).await?),
        _ => None,
    };
    let sealed = match values.filter(|_| !dry_run) {
        Some(values) => blocking(move || vault.seal(&name, &values)).await?,
        None => Blob::default(),
    };
    Ok(Step::Put(Arc::new(Resource { id, version, manifest, by_owner, files, sealed })))
}

/// A Workspace's tree is built once, however many Tasks bind it.
async fn store_files(server: &'static Server, name: &Name, spec: &WorkspaceSpec) -> Result<SnapshotId> {
    let base = match spec.local.as_ref().map(|local| local.snapshot) {
        None => Ok(ax_snapshot::empty()),
        Some(Some(snapshot)) => server.files.uploaded(&name.atespace, &snapshot.to_string()).await.map(|(id, _)| id),
        Some(None) => Err(Error::Invalid("spec.local has no snapshot; `ax apply` uploads the folder".into())),
    };
    // For what this replaces, and for this itself if another manifest is refused.
    server.files.mark_garbage(&name.atespace)?;
    let files: Vec<_> = spec.files.iter().map(|file| (file.path.clone().into(), file.content.clone().into())).collect();
    let space = server.files.space(&name.atespace);
    let stored = async { blocking(move || Ok::<_, Error>(space.from_files(base?, &files)?)).await };
    stored.await.map_err(|error| match error {
        Error::Invalid(why) | Error::Conflict(why) => Error::Invalid(format!("{name}: {why}")),
        other => other,
    })
}

fn foresee(step: Step) -> Applied {
    match step {
        Step::CreateTask(..) => Applied::Task(Action::Created, None),
        Step::UpdateTask(record, _) => Applied::Task(Action::Configured, Some(record)),
        Step::Keep(applied) => applied,
        Step::Put(resource) if resource.version == 1 => Applied::Resource(Action::Created, resource),
        Step::Put(resource) => Applied::Resource(Action::Configured, resource),
    }
}

async fn perform(server: &'static Server, caller: Caller, steps: Vec<Step>) -> Result<(Vec<Applied>, Elsewhere)> {
    let updated: Vec<_> = steps
        .iter()
        .filter_map(
            |step| if let Step::UpdateTask(record, _) = step { Some(requests::open(server, record)) } else { None },
        )
        .collect();
    // They are loaded together, and then locked from the oldest, as a model call locks the runs that share its budget.
    stream::iter(updated.clone()).for_each_concurrent(AT_ONCE, |run| async move { drop(run.lock().await) }).await;
    let mut by_age = Vec::from_iter(updated.into_iter().enumerate());
    by_age.sort_by_key(|(_, run)| run.id);
    let mut logs = BTreeMap::new();
    for (index, run) in by_age {
        logs.insert(index, run.lock().await);
    }
    let (mut logs, mut elsewhere) = (logs.into_values(), Vec::new());

    let (mut changes, mut edits, mut changed, mut applied) = (Vec::new(), Vec::new(), BTreeSet::new(), Vec::new());
    for (index, step) in steps.into_iter().enumerate() {
        match &step {
            Step::CreateTask(id, name, creation) => {
                let run = server.runs.open(server, *id, name);
                changes.push(Change::create(&run, vec![Event::Created(creation.clone())]));
                changed.insert(index);
            }
            Step::UpdateTask(_, manifest) => {
                match logs.next().ok_or_else(|| Error::Internal("a Task was not locked".into()))? {
                    Err(Error::Held(holder)) => elsewhere.push((index, holder, manifest.clone())),
                    log => {
                        let log = log?;
                        // It may have started since it was read.
                        let events = update(caller, &log.record(), manifest)?;
                        changes.push(Change::Append(log, events));
                        changed.insert(index);
                    }
                }
            }
            Step::Put(resource) => edits.push(Edit { resource: resource.clone(), deleted: false }),
            Step::Keep(_) => {}
        }
        applied.push(foresee(step));
    }
    if changes.is_empty() && edits.is_empty() {
        return Ok((applied, elsewhere));
    }
    let writes = edits.iter().map(|edit| Write::Put(edit.resource.clone())).collect();
    for (index, record) in changed.into_iter().zip(commit_with(server, changes, writes).await?) {
        if let Applied::Task(_, slot) = &mut applied[index] {
            *slot = Some(record);
        }
    }
    announce(server, edits).await?;
    for (index, applied) in applied.iter().enumerate() {
        if let Applied::Task(Action::Configured, Some(task)) = applied
            && elsewhere.iter().all(|(other, ..)| *other != index)
            && (task.summary.status.children > 0 || task.summary.status.forks_on_budget > 0)
            && task.summary.status.phase != Phase::Suspended
        {
            crate::budget::resume_dependents(server, task).await?;
        }
    }
    Ok((applied, elsewhere))
}
