//! `ax delete`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ax_config::manifest;
use ax_core::Timestamp;
use ax_core::id::Atespace;
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::summary::{BATCH_LABEL, SUPERSEDED_LABEL, Status, VERIFIER_LABEL};
use ax_proto::v1::Ref;
use futures::{StreamExt, stream};

use crate::client::{CONCURRENT_CALLS, Client, Document};
use crate::exit::Code;
use crate::output::note;
use crate::reference::{Many, Selection};
use crate::status::is_missing;

#[derive(clap::Args)]
#[command(
    after_help = "Nothing is archived; `ax gc` does that. The kind `all` leaves named snapshots and images alone, \
and with --older-than it means only runs.

Examples:
  ax delete task/lint
  ax delete all --older-than 30d --dry-run   which runs ended over 30 days ago
  ax delete snapshots --all"
)]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
    /// What these manifests describe: a file, a folder of them, or - for standard input
    #[arg(short, long, visible_alias = "filename", value_name = "FILE", conflicts_with = "Many")]
    file: Vec<PathBuf>,
    /// Only the runs that ended this long ago, or the resources that were created this long ago, such as 30d
    #[arg(long, value_name = "DURATION", conflicts_with = "file")]
    older_than: Option<Span>,
    /// Only print what would be deleted
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub(super) async fn execute(self, client: &Client, atespace: Option<&Atespace>) -> Result<Code> {
        let selected = if self.file.is_empty() {
            self.select(client).await?
        } else {
            let loaded =
                manifest::load(super::apply::sources(&self.file)?, atespace).map_err(|all| anyhow!("{all}"))?;
            let names = loaded
                .batches
                .iter()
                .map(|one| one.name())
                .chain(loaded.manifests.iter().map(|one| one.manifest.name()));
            let named = names.map(async |name| client.get(&Ref::from(&name)).await);
            stream::iter(named).buffered(CONCURRENT_CALLS).collect().await
        };
        super::act_on(selected, async |target| {
            if self.dry_run {
                return Ok("would be deleted".into());
            }
            match client.call(async |ax| ax.delete(target.pinned()).await).await {
                // NotFound is a success here. The target was just fetched, so it was deleted with its parent or by a
                // request whose answer was lost.
                Err(error) if !is_missing(&error) => Err(error),
                _ => Ok("deleted".into()),
            }
        })
        .await
    }

    async fn select(&self, client: &Client) -> Result<Vec<Result<Document>>> {
        let (targets, mut selected) = (&self.targets, Vec::new());
        for selection in if self.older_than.is_some() { targets.each_kind()? } else { targets.explicit_kinds()? } {
            match selection {
                Selection::Matching { kind, .. }
                    if targets.is_every_kind() && self.older_than.is_some() && !kind.is_run() => {}
                // Unlike the other resources, a snapshot cannot be applied again.
                Selection::Matching { kind: Kind::Snapshot, .. } if targets.is_every_kind() => {
                    if !selection.get(client).await?.is_empty() {
                        note!("Named snapshots stay. To delete them too, give `snapshots` as the kind.");
                    }
                }
                _ => selected.extend(selection.each(client).await?),
            }
        }
        let Some(age) = &self.older_than else { return Ok(selected) };
        let cutoff = Timestamp::now().checked_sub(age.duration()).unwrap_or(Timestamp::MIN);
        let (mut old, mut owners) = (Vec::new(), HashMap::new());
        for found in selected {
            let is_meant = match &found {
                Ok(document) => is_old(document, cutoff)? && !goes_with_another(client, document, &mut owners).await?,
                Err(_) => true,
            };
            old.extend(is_meant.then_some(found));
        }
        Ok(old)
    }
}

/// A run that has not ended is never old.
fn is_old(document: &Document, cutoff: Timestamp) -> Result<bool> {
    let mut since = document.metadata.creation_timestamp;
    if document.kind.is_run() {
        let status = document.run()?.status;
        since = status.finished_at.or(since).filter(|_| status.phase.is_ended());
    }
    Ok(since.is_some_and(|since| since <= cutoff))
}

/// Whether a run is a child or an attempt that its parent or its batch may need. `owners` remembers the Tasks that were
/// looked up.
async fn goes_with_another(client: &Client, run: &Document, owners: &mut HashMap<Ref, Option<Status>>) -> Result<bool> {
    let (parent, metadata) = (if run.kind.is_run() { run.run()?.status.parent } else { String::new() }, &run.metadata);
    let label = [BATCH_LABEL, VERIFIER_LABEL, SUPERSEDED_LABEL].iter().find_map(|key| metadata.tags.labels.get(*key));
    // Any Task may have such a label, with any value.
    let batch = label.filter(|name| **name != metadata.name && Kind::Task.check_name(name).is_ok());
    let Some(name) = (if parent.is_empty() { batch } else { Some(&parent) }).filter(|_| run.kind == Kind::Task) else {
        return Ok(!parent.is_empty());
    };
    let owner = Ref { name: name.clone(), uid: String::new(), ..run.pinned() };
    if !owners.contains_key(&owner) {
        let status = match client.get(&owner).await {
            Err(error) if is_missing(&error) => None,
            found => Some(found?.run()?.status),
        };
        owners.insert(owner.clone(), status);
    }
    Ok(owners[&owner].as_ref().is_some_and(|owner| match parent.is_empty() {
        true => owner.progress.is_some(),
        false => metadata.creation_timestamp.is_none_or(|created| owner.may_use_child_from(created)),
    }))
}
