//! Sends a conversation what the user has changed in its folder.

use anyhow::Result;
use ax_api::v1::{PushRequest, PushResponse, Ref};

use super::{Folder, listed, path_of};
use crate::client::Client;
use crate::output::note;
use crate::upload::upload_edits;

/// Whether the conversation was started from `folder`, or pulled into it.
pub(crate) async fn is_linked(client: &Client, run: &Ref, folder: &Folder) -> Result<bool> {
    let request = PushRequest { run: Some(run.clone()), folder: folder.key.clone(), ..Default::default() };
    Ok(client.call(async |ax| ax.push(request.clone()).await).await?.linked)
}

pub(crate) async fn push(client: &Client, run: &Ref, folder: &Folder) -> Result<()> {
    let pushed = push_quietly(client, run, folder).await?;
    if !pushed.taken.is_empty() {
        note!("Sent your changes to {}.", names(&pushed.taken));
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

pub(crate) async fn push_quietly(client: &Client, run: &Ref, folder: &Folder) -> Result<PushResponse> {
    let files = upload_edits(client, &folder.path).await?;
    let (run, snapshot) = (Some(run.clone()), files.snapshot.clone());
    let mut request = PushRequest { run, folder: folder.key.clone(), snapshot, ..Default::default() };
    let mut pushed = client.call(async |ax| ax.push(request.clone()).await).await?;
    if !pushed.missing.is_empty() {
        // A rule from above the folder keeps a pulled file out of the upload, which is not the user deleting it.
        let is_here =
            |path: &Vec<u8>| folder.path.join(path_of(path)).symlink_metadata().is_ok_and(|found| !found.is_dir());
        (request.kept, request.deletions_checked) = (pushed.missing.into_iter().filter(is_here).collect(), true);
        pushed = client.call(async |ax| ax.push(request.clone()).await).await?;
    }
    Ok(pushed)
}
