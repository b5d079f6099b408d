//! Sends a conversation or a Sandbox what the user has changed and committed in its folder.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ax_proto::v1::{GitRef, PushRequest, PushResponse, Ref};

use super::{Consent, upload_edits};
use crate::changes::{Folder, Ledger, Repository, bytes_of, listed, path_of, withheld};
use crate::client::Client;
use crate::output::note;

async fn call(client: &Client, request: &PushRequest) -> Result<PushResponse> {
    client.call(async |ax| ax.push(request.clone()).await).await
}

/// Returns whether the conversation was started from `folder`, or pulled into it.
pub(crate) async fn is_linked(client: &Client, run: &Ref, folder: &Folder) -> Result<bool> {
    let request = PushRequest { run: Some(run.clone()), folder: folder.key.clone(), ..Default::default() };
    Ok(call(client, &request).await?.linked)
}

pub(crate) async fn push(client: &Client, run: &Ref, folder: &Folder, consent: Consent) -> Result<()> {
    let (pushed, _) = push_quietly(client, run, folder, consent).await?;
    if !pushed.taken.is_empty() {
        note!("Sent your changes to {}.", names(&pushed.taken));
    }
    let branches = |refs: &[GitRef], prefix: &str| {
        listed(
            refs.iter()
                .filter_map(|found| found.name.strip_prefix(prefix))
                .map(Path::new)
                .collect::<Vec<_>>()
                .into_iter(),
        )
    };
    let moved = branches(&pushed.moved, "refs/heads/");
    if !moved.is_empty() {
        note!("Sent your commits on {moved}.");
    }
    if !pushed.diverged.is_empty() {
        let stored = branches(&pushed.diverged, "refs/remotes/");
        note!("The agent has commits that you have not pulled, so it sees yours as {stored}.");
    }
    if !pushed.conflicts.is_empty() {
        note!(
            "Your changes to {} conflict with the agent's, and were not sent. Pull to see both.",
            names(&pushed.conflicts)
        );
    }
    Ok(())
}

pub(crate) fn names(paths: &[Vec<u8>]) -> String {
    listed(paths.iter().map(|path| path_of(path)))
}

/// Pushes without printing. Returns the server's answer, and the paths that were withheld because the user has not
/// agreed.
pub(crate) async fn push_quietly(
    client: &Client,
    run: &Ref,
    folder: &Folder,
    consent: Consent,
) -> Result<(PushResponse, Vec<PathBuf>)> {
    let ledger = Ledger::open(folder).await?;
    let blank = PushRequest { run: Some(run.clone()), folder: folder.key.clone(), ..Default::default() };
    let withheld: Vec<_> = withheld::left_out(folder)?.iter().map(|path| bytes_of(path.as_ref())).collect();
    let never_sent = match withheld.is_empty() {
        true => Vec::new(),
        false => call(client, &PushRequest { withheld, ..blank.clone() }).await?.never_sent,
    };
    let never_sent = never_sent.iter().map(|path| folder.path.join(path_of(path))).collect();
    let files = upload_edits(client, folder, never_sent, consent).await?;

    let mut request = PushRequest { snapshot: files.snapshot.clone(), receipts: ledger.receipts()?, ..blank };
    let mut pushed = call(client, &request).await?;
    if !pushed.missing.is_empty() || !pushed.refs.is_empty() {
        // An ignore rule can keep a pulled file out of the upload, which is not the user deleting it.
        let is_here =
            |path: &Vec<u8>| folder.path.join(path_of(path)).symlink_metadata().is_ok_and(|found| !found.is_dir());
        let is_known = |found: &GitRef| {
            Repository::open(&folder.path, path_of(&found.repository)).is_some_and(|own| own.has_commit(&found.id))
        };
        request.known_commits = pushed.refs.into_iter().filter(is_known).map(|found| found.id).collect();
        (request.kept, request.deletions_checked) = (pushed.missing.into_iter().filter(is_here).collect(), true);
        pushed = call(client, &request).await?;
    }
    Ok((pushed, files.withheld))
}
