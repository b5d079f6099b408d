//! Sends the files that the sandbox flags name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ax_core::egress::HOST_LOOPBACK;
use ax_core::spec::{HOME, HostCopy, Profile};

use super::SandboxFlags;
use crate::changes::Folder;
use crate::client::Client;
use crate::output::note;
use crate::upload::{Upload, upload};

/// The sandbox settings and the uploaded files of a new run. The server keeps the files at least until this is dropped.
#[derive(Default)]
pub(crate) struct UploadedFiles {
    pub(crate) profile: Profile,
    /// The folder's snapshot in hex. This and `folder` are empty if the run gets no folder.
    pub(crate) snapshot: String,
    pub(crate) folder: String,
    uploads: Vec<Upload>,
}

impl UploadedFiles {
    pub(crate) fn of(profile: Profile) -> Self {
        Self { profile, ..Self::default() }
    }
}

impl SandboxFlags {
    /// Uploads `dir` and the copies. `dir` is `--dir`, or the folder that the command uses by default.
    pub(crate) async fn send(&self, client: &Client, dir: Option<&Path>) -> Result<UploadedFiles> {
        let mut sent = UploadedFiles::of(self.profile());
        let is_loopback = |rule: &&String| matches!(rule.split(':').next(), Some("localhost" | "127.0.0.1"));
        if let Some(rule) = sent.profile.allow.iter().find(is_loopback) {
            note!("Warning: inside the sandbox, {rule} is its own. The host's loopback is {HOST_LOOPBACK} there.");
        }
        if let Some(dir) = dir {
            let upload = upload(client, client.atespace(), dir, false, self.consent).await?;
            (sent.snapshot, sent.folder) = (upload.snapshot.clone(), Folder::open(dir)?.as_origin());
            sent.uploads.push(upload);
        }
        for copy in std::mem::take(&mut sent.profile.copies) {
            let path = copy.path.clone();
            self.send_copy(client, &mut sent, copy, &path).await?;
        }
        Ok(sent)
    }

    /// Uploads the path `content`, and adds `copy` with that snapshot.
    pub(crate) async fn send_copy(
        &self,
        client: &Client,
        sent: &mut UploadedFiles,
        copy: HostCopy,
        content: &Path,
    ) -> Result<()> {
        let upload = upload(client, client.atespace(), content, true, self.consent).await?;
        sent.profile.copies.push(HostCopy { snapshot: Some(upload.snapshot.parse()?), ..copy });
        sent.uploads.push(upload);
        Ok(())
    }
}

/// Reads `SRC[:DEST]`.
pub(crate) fn parse_copy(text: &str) -> Result<HostCopy> {
    let (source, destination) = match text.rsplit_once(':').filter(|_| !Path::new(text).exists()) {
        Some((source, destination)) => (source, Some(destination)),
        None => (text, None),
    };
    let (path, home) = (super::mount(source)?, std::env::home_dir().unwrap_or_else(|| HOME.into()));
    let name = Path::new(path.file_name().context("name a file or a folder")?);
    let below: PathBuf = match destination {
        None => path.strip_prefix(&home).ok().filter(|below| *below != Path::new("")).unwrap_or(name).into(),
        Some(text) => {
            let named = Path::new(text);
            let homes = [Path::new("~"), Path::new(HOME), Path::new("."), &home];
            let below = homes.iter().find_map(|home| named.strip_prefix(home).ok()).unwrap_or(named);
            if text.ends_with('/') || below == Path::new("") { below.join(name) } else { below.into() }
        }
    };
    ensure!(
        below.is_relative() && below.iter().all(|name| name != ".."),
        "a copy goes in the sandbox's home folder, so write DEST below ~; --mount shows a path anywhere else"
    );
    Ok(HostCopy { to: format!("{HOME}/{}", below.display()), path, ..HostCopy::default() })
}
