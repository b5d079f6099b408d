//! Sends the files that the sandbox flags name, and asks first where that may be far more than was meant.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ax_core::egress::HOST_LOOPBACK;
use ax_core::spec::{HOME, HostCopy, Profile};
use ax_snapshot::{Bounds, Scope};

use super::SandboxFlags;
use crate::changes::{Folder, shown};
use crate::client::Client;
use crate::exit::usage;
use crate::output::note;
use crate::terminal::Prompt;
use crate::upload::{Upload, upload_scope};

const HUGE: Bounds = Bounds { files: 200_000, bytes: 2 << 30 };

/// What a new run is made from. The server keeps its files at least until this is dropped.
#[derive(Default)]
pub(crate) struct Sent {
    pub(crate) profile: Profile,
    /// Of the folder, in hex. Both are empty where there is none.
    pub(crate) snapshot: String,
    pub(crate) folder: String,
    uploads: Vec<Upload>,
}

impl SandboxFlags {
    /// `dir` is `--dir`, or what stands in for it.
    pub(crate) async fn send(&self, client: &Client, dir: Option<&Path>) -> Result<Sent> {
        let mut sent = Sent { profile: self.profile(), ..Sent::default() };
        let is_loopback = |rule: &&String| matches!(rule.split(':').next(), Some("localhost" | "127.0.0.1"));
        if let Some(rule) = sent.profile.allow.iter().find(is_loopback) {
            note!("Warning: inside the sandbox, {rule} is its own. The host's loopback is {HOST_LOOPBACK} there.");
        }
        if let Some(dir) = dir {
            let upload = self.upload(client, dir, Scope::default()).await?;
            (sent.snapshot, sent.folder) = (upload.snapshot.clone(), Folder::open(dir)?.key);
            sent.uploads.push(upload);
        }
        for copy in &mut sent.profile.copies {
            let upload = self.upload(client, &copy.path, Scope { whole: true, ..Scope::default() }).await?;
            copy.snapshot = Some(upload.snapshot.parse()?);
            sent.uploads.push(upload);
        }
        Ok(sent)
    }

    async fn upload(&self, client: &Client, path: &Path, scope: Scope) -> Result<Upload> {
        let upload = async |most| upload_scope(client, client.atespace(), path, Scope { most, ..scope }).await;
        let (real, home) = (path.canonicalize()?, std::env::home_dir().and_then(|home| home.canonicalize().ok()));
        if self.confirm_copy {
            return upload(None).await;
        } else if real.parent().is_none() || home.is_some_and(|home| home.starts_with(&real)) {
            confirm(path, "which holds your home folder, with its keys and logins").await?;
        } else {
            match upload(Some(HUGE)).await {
                Err(error) if matches!(error.downcast_ref(), Some(ax_snapshot::Error::OutOfBounds)) => {}
                other => return other,
            }
            confirm(path, &format!("which is over {} GiB or {} files", HUGE.bytes >> 30, HUGE.files)).await?;
        }
        upload(None).await
    }
}

async fn confirm(path: &Path, which: &str) -> Result<()> {
    let what = format!("the sandbox would get a copy of all of {}, {which}", shown(path));
    let Some(mut prompt) = Prompt::open() else {
        return Err(usage(format!(
            "{what}: name a smaller folder, leave things out in .axignore, or add --confirm-copy if that is meant"
        )));
    };
    prompt.forget_typing()?;
    match prompt.ask(&format!("Careful: {what}.\nCopy it? [y/n] ")).await? {
        Some(answer) if matches!(answer.to_ascii_lowercase().as_str(), "y" | "yes") => Ok(()),
        _ => bail!("nothing was copied; name a smaller folder, or leave things out in .axignore"),
    }
}

/// Reads `SRC[:DEST]`.
pub(super) fn parse_copy(text: &str) -> Result<HostCopy> {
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
        "a copy goes in the sandbox's home folder, {HOME}; --mount shows a path anywhere else"
    );
    Ok(HostCopy { to: format!("{HOME}/{}", below.display()), path, ..HostCopy::default() })
}
