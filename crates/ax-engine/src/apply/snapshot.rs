//! Gives a name to the files that a run had at one event, so that they outlive the run.

use std::sync::Arc;

use ax_core::id::Seq;
use ax_core::manifest::{Body, Manifest, SnapshotSettings, SnapshotSpec};
use ax_core::resource::{Kind, Metadata, Name, Tags};
use ax_store::{Record, Resource, Write};

use super::Applier;
use crate::caller::Caller;
use crate::clock::{new_id, now};
use crate::error::{Error, Result, blocking};
use crate::hosts::Plan;
use crate::resources::Edit;
use crate::{actor, snapshots};

pub struct NewSnapshot {
    pub name: String,
    pub tags: Tags,
    /// Zero for the files of now.
    pub at: Seq,
}

impl Applier {
    /// Makes a Snapshot of `source`, or returns the one that an earlier try of the same request made.
    pub async fn name_snapshot(self: &Arc<Self>, caller: Caller, source: Record, new: NewSnapshot) -> Result<Resource> {
        // In a task of its own, so that watchers hear of it even if the client goes away.
        let this = self.clone();
        tokio::spawn(actor::inherit(async move { this.keep(caller, source, new).await })).await?
    }

    async fn keep(
        &self,
        caller: Caller,
        mut source: Record,
        NewSnapshot { name, tags, at }: NewSnapshot,
    ) -> Result<Resource> {
        let (id, atespace) = (new_id(), source.name.atespace.clone());
        let metadata = Metadata { name, atespace, creation_timestamp: Some(now()), uid: Some(id), tags };
        let mut manifest = Manifest { metadata, body: Body::Snapshot(SnapshotSpec::default()) };
        let name = manifest.name();
        if let Some(problem) = manifest.validate().first() {
            return Err(Error::Invalid(format!("{name}: {problem}")));
        } else if source.summary.parallel.is_some() {
            return Err(Error::Invalid(format!("{} is a batch; name one of its cases", source.name)));
        }
        if at == Seq(0) {
            source = snapshots::save(&self.runs, &source).await?;
        }
        // The source may be deleted once its log has been read, so the hold keeps its files until the commit.
        let _hold = self.files.hold();
        manifest.body = Body::Snapshot(self.describe(&source, snapshots::seq_in(&source, at)?).await?);
        let resource = Resource {
            id,
            version: 1,
            manifest,
            by_owner: caller == Caller::Owner,
            files: None,
            sealed: Default::default(),
        };
        let shared = Arc::new(resource.clone());
        match self.runs.store.commit(vec![Write::Put(shared.clone())]).await {
            Err(ax_store::Error::Exists(_)) => return self.made_before(caller, &name, &resource, at).await,
            committed => committed?,
        };
        actor::note("applied", &name);
        self.publish(vec![Edit { resource: shared, deleted: false }]).await;
        Ok(resource)
    }

    async fn describe(&self, source: &Record, seq: Seq) -> Result<SnapshotSpec> {
        let (state, _pin) = snapshots::state_at(&self.runs, source, seq).await?;
        snapshots::check_saved(&source.name, &state)?;
        if !state.bound && !state.summary.spec.workspaces.is_empty() {
            let why = "had no files yet, since its Workspaces were not prepared";
            return Err(Error::Conflict(format!("at event {seq}, {} {why}", source.name)));
        }
        let host = Plan::of(&source.name, &state).host;
        let (space, volumes, has_image) =
            (self.files.space(&source.name.atespace), host.files.clone(), !host.profile.image.is_empty());
        let sizes = move || volumes.values().map(|id| Ok(space.totals(*id)?.bytes)).sum::<Result<u64>>();
        // The run may have had other rights at `seq` than it has now, and the stricter count.
        let then = Record { summary: Arc::new(state.summary), ..source.clone() };
        Ok(SnapshotSpec {
            source: source.name.to_string(),
            source_uid: Some(source.id),
            seq,
            volumes: host.files,
            bytes: blocking(sizes).await?,
            image: host.profile.image,
            user: host.profile.user,
            uses_image_user: host.uses_image_user,
            settings: SnapshotSettings {
                image_digest: host.image_digest.unwrap_or_default(),
                owners_image: has_image && host.is_owners_image,
                working_folder: if has_image && host.starts_in_image { String::new() } else { host.cwd },
                owner_only: [source, &then].into_iter().any(|record| Caller::User.may_touch(record).is_err()),
            },
        })
    }

    /// The Snapshot that has the name, if it is what `wanted` would be. For "now", the run must still have its files.
    async fn made_before(&self, caller: Caller, name: &Name, wanted: &Resource, at: Seq) -> Result<Resource> {
        let is_same = |old: &Resource| match (&old.manifest.body, &wanted.manifest.body) {
            (Body::Snapshot(theirs), Body::Snapshot(ours)) => {
                (theirs.source_uid, &theirs.volumes) == (ours.source_uid, &ours.volumes)
                    && (at == Seq(0) || at == theirs.seq)
                    && old.manifest.metadata.tags == wanted.manifest.metadata.tags
            }
            _ => false,
        };
        let old = self.resources.find(&name.atespace, Kind::Snapshot, &name.name).await?;
        old.filter(|old| is_same(old) && caller.may_use(old).is_ok())
            .ok_or_else(|| Error::Exists(format!("{name} already exists; choose another name, or delete it")))
    }
}
