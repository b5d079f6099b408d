//! Applies manifests, all of them in one commit or none, and deletes resources.

mod announce;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ax_core::event::{Creation, Event};
use ax_core::id::{RunId, SnapshotId};
use ax_core::job;
use ax_core::manifest::{Body, Manifest, WorkspaceSpec};
use ax_core::message::Blob;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::spec::{Profile, TaskSpec};
use ax_core::summary::{Phase, Summary};
use ax_host::FileStore;
use ax_store::{Record, Resource, ServerId, Write};
use futures::{StreamExt, stream};

pub use self::snapshot::NewSnapshot;
use crate::caller::Caller;
use crate::clock::{new_id, now};
use crate::error::{Error, Result, blocking};
use crate::network::Networks;
use crate::placement::Forwarded;
use crate::prepare::Preparations;
use crate::requests::{Requests, check_creation, copies};
use crate::resources::{Edit, Resources};
use crate::run::{Change, Runs};
use crate::{actor, budget};

/// How many Tasks are read, or claimed, at once. Claims that arrive together share a sync.
const AT_ONCE: usize = 256;
const RETRIES: usize = 4;

pub struct Applier {
    pub(crate) runs: Arc<Runs>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) networks: Arc<Networks>,
    pub(crate) preparations: Arc<Preparations>,
    pub(crate) requests: Arc<Requests>,
    /// Held from reading what is stored until its replacement is announced.
    pub(crate) editing: tokio::sync::Mutex<()>,
    /// Signalled when an edit may not have reached all that depends on it.
    pub(crate) behind: tokio::sync::Notify,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Created,
    Configured,
    Unchanged,
}

/// The Tasks that other servers hold, each with its place among the manifests.
type Elsewhere = Vec<(usize, ServerId, Box<Manifest>)>;

/// A manifest as it now stands. After a dry run, only a Task that exists has its record.
pub enum Applied {
    Task(Action, Option<Record>),
    Resource(Action, Arc<Resource>),
}

enum Planned {
    CreateTask(RunId, Name, Box<Creation>),
    UpdateTask(Record, Box<Manifest>),
    Keep(Applied),
    Put(Arc<Resource>),
}

impl Applier {
    /// Applies manifests that have each been validated. The error has one line for each refused manifest.
    pub async fn apply(
        self: &Arc<Self>,
        caller: Caller,
        manifests: Vec<Manifest>,
        dry_run: bool,
    ) -> Result<Vec<Applied>> {
        let mut names = HashSet::new();
        if let Some(name) = manifests.iter().map(Manifest::name).find(|name| !names.insert(name.clone())) {
            return Err(Error::Invalid(format!("{name} is given twice; rename or remove one")));
        }
        // This runs in its own task, so that waiting runs are woken even if the client disconnects.
        let this = self.clone();
        let task = tokio::spawn(actor::inherit(async move {
            let mut retries = RETRIES;
            let (mut applied, elsewhere) = loop {
                match this.apply_here(caller, &manifests, dry_run).await {
                    // Another server has applied one of them since it was read.
                    Err(Error::Exists(_) | Error::Unavailable(_)) if retries > 0 => retries -= 1,
                    done => break done?,
                }
            };
            for (index, holder, manifest) in elsewhere {
                this.runs.placement.forward(holder, caller, Forwarded::Apply(&manifest)).await?;
                applied[index] = Applied::Task(Action::Configured, this.runs.store.find(&manifest.name()).await?);
            }
            Ok(applied)
        }));
        task.await?
    }

    /// Changes the tags and the spec of a run as a manifest would, with no other change coming in between.
    pub async fn edit_run(
        self: &Arc<Self>,
        caller: Caller,
        record: &Record,
        edit: impl FnOnce(&mut Tags, &mut TaskSpec),
    ) -> Result<Record> {
        let log = self.runs.open(record).lock().await?;
        let (mut tags, mut spec) = (log.summary.tags.clone(), log.summary.spec.clone());
        edit(&mut tags, &mut spec);
        check_creation(caller, &record.name, &Creation::new(record.name.kind, tags.clone(), spec.clone()))?;
        let (events, networks) = (update_to(caller, &log.record(), &tags, &spec)?, self.networks.clone());
        // Rules that are logged must take effect even if the client disconnects.
        let editing = async move {
            let record = log.append(events).await?;
            networks.refresh(&record.name).await.map(|()| record)
        };
        tokio::spawn(actor::inherit(editing)).await?
    }

    /// Deletes a resource. Runs that were prepared from it are not affected. If `uid` is not empty, it must match.
    pub async fn delete(self: &Arc<Self>, caller: Caller, name: Name, uid: String) -> Result<()> {
        // This runs in its own task, so that running sandboxes are updated even if the client disconnects.
        let this = self.clone();
        let task = tokio::spawn(actor::inherit(async move {
            let _editing = this.editing.lock().await;
            let resource = this.resources.get(caller, &name).await?;
            if !uid.is_empty() && uid != resource.id.to_string() {
                return Err(Error::not_found(&name));
            }
            caller.may_edit(&resource)?;
            // Finished stages are deleted first, so that a crash orphans none. Running stages are deleted afterwards.
            let (id, stages) = (resource.id, &this.preparations.stages);
            stages.prune(id, 0).await?;
            let hold = this.files.hold();
            if resource.snapshots().next().is_some() {
                this.files.marks.add(&name.atespace)?;
            }
            this.runs.store.commit(vec![Write::Remove { id, version: resource.version }]).await?;
            drop(hold);
            this.announce(vec![Edit { resource: Arc::new(resource), deleted: true }]).await;
            stages.forget(id).await
        }));
        task.await?
    }

    /// Applies the manifests on this server. Tasks that other servers hold are only checked, and returned for
    /// forwarding.
    async fn apply_here(
        &self,
        caller: Caller,
        manifests: &[Manifest],
        dry_run: bool,
    ) -> Result<(Vec<Applied>, Elsewhere)> {
        let (_editing, _hold) = (self.editing.lock().await, self.files.hold());
        // Ids are generated here, so that lists are in the order of the manifests.
        let planning = stream::iter(0..manifests.len())
            .map(|index| self.plan(caller, manifests[index].clone(), new_id(), dry_run));
        let plans = all_or_refusals(planning.buffered(AT_ONCE).collect().await)?;
        if dry_run {
            Ok((plans.into_iter().map(foresee).collect(), Vec::new()))
        } else {
            self.perform(caller, plans).await
        }
    }

    async fn plan(&self, caller: Caller, mut manifest: Manifest, id: RunId, dry_run: bool) -> Result<Planned> {
        let name = manifest.name();
        if name.kind == Kind::Snapshot {
            return Err(Error::Invalid(format!("{name} cannot be applied; make it from a run with `ax snapshot`")));
        } else if name.kind == Kind::Image {
            return Err(Error::Invalid(format!("{name} cannot be applied; make it with `ax build`")));
        }
        caller.may_write(&manifest)?;
        if let Body::Task(TaskSpec { profile: Profile { image, .. }, .. })
        | Body::Sandbox(TaskSpec { profile: Profile { image, .. }, .. })
        | Body::Workspace(WorkspaceSpec { image, .. }) = &manifest.body
            && !image.is_empty()
        {
            ax_image::check_reference(image).map_err(|why| Error::Invalid(format!("{name}: spec.image: {why}")))?;
        }
        let (Body::Task(spec) | Body::Sandbox(spec)) = &mut manifest.body else {
            return self.plan_resource(caller, manifest, id, dry_run).await;
        };
        let Some(record) = self.runs.store.find(&name).await? else {
            let mut creation = Creation::new(name.kind, manifest.metadata.tags, spec.clone());
            self.requests.start_from_snapshot(caller, &name, &mut creation).await?;
            caller.sign(&mut creation);
            // The pins can be dropped, because the hold in `apply_here` keeps the files until they are committed.
            if !dry_run {
                copies::seed(&self.files, &name, &mut creation).await?;
            }
            return Ok(Planned::CreateTask(id, name, Box::new(creation)));
        };
        copies::forget_snapshots(&mut spec.profile);
        // The run has its Snapshot's image and user in its spec, where the manifest need not name them.
        if !spec.profile.snapshot.is_empty() && spec.profile.image.is_empty() {
            spec.profile.image.clone_from(&record.summary.spec.profile.image);
        }
        if !spec.profile.snapshot.is_empty() && spec.profile.user.is_empty() {
            spec.profile.user.clone_from(&record.summary.spec.profile.user);
        }
        budget::check_may_leave(&self.runs, caller, &record, &spec.profile.budget).await?;
        Ok(match update(caller, &record, &manifest)?.is_empty() {
            true => Planned::Keep(Applied::Task(Action::Unchanged, Some(record))),
            false => Planned::UpdateTask(record, Box::new(manifest)),
        })
    }

    async fn plan_resource(&self, caller: Caller, mut manifest: Manifest, id: RunId, dry_run: bool) -> Result<Planned> {
        let (name, resources) = (manifest.name(), self.resources.clone());
        let old = self.runs.store.resource(&name).await?;
        old.iter().try_for_each(|old| caller.may_use(old))?;
        let (mut values, mut has_new_values) = (None, false);
        if let Body::Secret(data) = &mut manifest.body {
            // Values that cannot be decrypted can still be replaced.
            let stored = old.as_ref().and_then(|old| resources.vault.open(&name, &old.sealed).ok());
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
                return Ok(Planned::Keep(Applied::Resource(Action::Unchanged, Arc::new(old))));
            }
            caller.may_edit(&old)?;
        }
        let files = match &manifest.body {
            Body::Workspace(spec) if !dry_run => Some(self.store_files(&name, spec).await?),
            _ => None,
        };
        let sealed = match values.filter(|_| !dry_run) {
            Some(values) => blocking(move || resources.vault.seal(&name, &values)).await?,
            None => Blob::default(),
        };
        Ok(Planned::Put(Arc::new(Resource { id, version, manifest, by_owner, files, sealed })))
    }

    /// Stores a Workspace's files as a snapshot, so that the tree is built once however many Tasks bind it.
    async fn store_files(&self, name: &Name, spec: &WorkspaceSpec) -> Result<SnapshotId> {
        let base = match spec.local.as_ref().map(|local| local.snapshot) {
            None => Ok(ax_snapshot::empty()),
            Some(Some(snapshot)) => {
                self.files.pin_uploaded(&name.atespace, snapshot).await.map(|_| snapshot).map_err(Error::from)
            }
            Some(None) => Err(Error::Invalid("spec.local has no snapshot; `ax apply` uploads the folder".into())),
        };
        // Either the old tree becomes garbage or, if another manifest is refused, the new one does.
        self.files.marks.add(&name.atespace)?;
        let files: Vec<_> =
            spec.files.iter().map(|file| (file.path.clone().into(), file.content.clone().into())).collect();
        let space = self.files.space(&name.atespace);
        let stored = async { blocking(move || Ok::<_, Error>(space.from_files(base?, &files)?)).await };
        stored.await.map_err(|error| match error {
            Error::Invalid(why) | Error::Conflict(why) => Error::Invalid(format!("{name}: {why}")),
            other => other,
        })
    }

    async fn perform(&self, caller: Caller, plans: Vec<Planned>) -> Result<(Vec<Applied>, Elsewhere)> {
        let updated: Vec<_> = plans
            .iter()
            .filter_map(
                |plan| if let Planned::UpdateTask(record, _) = plan { Some(self.runs.open(record)) } else { None },
            )
            .collect();
        // Load the runs concurrently, and then lock them oldest first, in the order that budgets use, to avoid
        // deadlock.
        stream::iter(updated.clone()).for_each_concurrent(AT_ONCE, |run| async move { drop(run.lock().await) }).await;
        let mut by_age = Vec::from_iter(updated.into_iter().enumerate());
        by_age.sort_by_key(|(_, run)| run.id);
        let mut logs = BTreeMap::new();
        for (index, run) in by_age {
            logs.insert(index, run.lock().await);
        }
        let (mut logs, mut elsewhere) = (logs.into_values(), Vec::new());

        let (mut changes, mut edits, mut changed, mut applied) = (Vec::new(), Vec::new(), BTreeSet::new(), Vec::new());
        for (index, plan) in plans.into_iter().enumerate() {
            match &plan {
                Planned::CreateTask(id, name, creation) => {
                    let run = self.runs.open_id(*id, name);
                    changes.push(Change::create(&run, vec![Event::Created(creation.clone())]));
                    changed.insert(index);
                }
                Planned::UpdateTask(_, manifest) => {
                    match logs.next().ok_or_else(|| Error::Internal("a Task was not locked".into()))? {
                        Err(Error::Held(holder)) => elsewhere.push((index, holder, manifest.clone())),
                        log => {
                            let log = log?;
                            // The Task may have started since it was read.
                            let events = update(caller, &log.record(), manifest)?;
                            changes.push(Change::Append(log, events));
                            changed.insert(index);
                        }
                    }
                }
                Planned::Put(resource) => edits.push(Edit { resource: resource.clone(), deleted: false }),
                Planned::Keep(_) => {}
            }
            applied.push(foresee(plan));
        }
        if changes.is_empty() && edits.is_empty() {
            return Ok((applied, elsewhere));
        }
        let writes = edits.iter().map(|edit| Write::Put(edit.resource.clone())).collect();
        for (index, record) in changed.into_iter().zip(self.runs.commit_with(changes, writes).await?) {
            if let Applied::Task(_, slot) = &mut applied[index] {
                *slot = Some(record);
            }
        }
        self.announce(edits).await;
        for (index, applied) in applied.iter().enumerate() {
            if let Applied::Task(Action::Configured, Some(task)) = applied {
                self.networks.refresh(&task.name).await?;
            }
            if let Applied::Task(Action::Configured, Some(task)) = applied
                && elsewhere.iter().all(|(other, ..)| *other != index)
                && (task.summary.status.children > 0 || task.summary.status.forks_on_budget > 0)
                && task.summary.status.phase != Phase::Suspended
            {
                budget::resume_dependents(&self.runs, task).await?;
            }
        }
        Ok((applied, elsewhere))
    }
}

/// Returns the plans, or one error that lists the refusals and has the kind of the first.
fn all_or_refusals(plans: Vec<Result<Planned>>) -> Result<Vec<Planned>> {
    let mut refusals = plans.iter().filter_map(|plan| plan.as_ref().err());
    let Some(first) = refusals.next() else { return plans.into_iter().collect() };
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

/// The events that make a Task what `manifest` says.
fn update(caller: Caller, record: &Record, manifest: &Manifest) -> Result<Vec<Event>> {
    let (Body::Task(spec) | Body::Sandbox(spec)) = &manifest.body else { return Ok(Vec::new()) };
    update_to(caller, record, &manifest.metadata.tags, spec)
}

fn update_to(caller: Caller, record: &Record, tags: &Tags, spec: &TaskSpec) -> Result<Vec<Event>> {
    caller.may_touch(record).map_err(|why| Error::Denied(format!("{}: {why}", record.name)))?;
    let mut events =
        job::update(&record.summary, tags, spec).map_err(|refusal| Error::refused(&record.name, refusal))?;
    events.splice(..0, authorship(caller, &record.summary, spec));
    Ok(events)
}

/// Returns the event that makes the caller the author of a changed spec, if one is needed. The owner does not become
/// the author of another user's Task that has started.
fn authorship(caller: Caller, summary: &Summary, spec: &TaskSpec) -> Option<Event> {
    let (by_owner, private_network) = (caller == Caller::Owner, caller.grants_private_network(spec));
    let is_author = summary.spec != *spec && !(by_owner && !summary.by_owner && summary.status.attempts > 0);
    (is_author && (by_owner, private_network) != (summary.by_owner, summary.private_network))
        .then_some(Event::Authored { by_owner, private_network })
}

fn foresee(plan: Planned) -> Applied {
    match plan {
        Planned::CreateTask(..) => Applied::Task(Action::Created, None),
        Planned::UpdateTask(record, _) => Applied::Task(Action::Configured, Some(record)),
        Planned::Keep(applied) => applied,
        Planned::Put(resource) if resource.version == 1 => Applied::Resource(Action::Created, resource),
        Planned::Put(resource) => Applied::Resource(Action::Configured, resource),
    }
}
