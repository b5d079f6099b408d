//! The instructions that change files, with their variables replaced.

use std::path::PathBuf;

use super::Settings;
use super::mounts::{self, Mount, MountKind};
use crate::dockerfile::{Command, Flags, Source, Transfer};
use crate::error::{Result, refuse};
use crate::words::Expander;

/// Where a here-document that starts with `#!` is while it runs.
const PROGRAM: &str = "/.ax-here-document";

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// The folders that are missing belong to `owner`, which is `USER[:GROUP]` or empty.
    MakeFolder {
        path: PathBuf,
        owner: String,
    },
    Copy(Copy),
    Run(Run),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Copy {
    pub sources: Vec<Origin>,
    /// The stage or the image that paths are in. Empty means the context.
    pub from: String,
    pub(crate) destination: PathBuf,
    /// Whether the destination was written as a folder.
    pub(crate) into_folder: bool,
    pub(crate) owner: String,
    pub(crate) mode: String,
    pub(crate) exclude: Vec<String>,
    pub(crate) keeps_parents: bool,
    pub(crate) keeps_links: bool,
    /// Whether tar archives are unpacked that come from a path, and from a URL.
    pub(crate) unpacks: [bool; 2],
}

#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// It may have wildcards.
    Path(String),
    Text {
        name: String,
        text: String,
    },
    /// `sha256` is in hex, or empty.
    Url {
        url: String,
        sha256: String,
    },
    Git(Repository),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Repository {
    pub url: String,
    /// Empty means the default branch.
    pub revision: String,
    pub folder: String,
    /// What the commit's id must start with.
    pub commit: String,
    pub keeps_history: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Run {
    pub argv: Vec<String>,
    /// The variables that the base image lacks.
    pub env: Vec<(String, String)>,
    pub user: String,
    pub folder: PathBuf,
    pub mounts: Vec<Mount>,
    pub has_network: bool,
}

impl Settings {
    pub(super) fn run(&self, flags: &Flags, command: &Command, expander: Expander) -> Result<Action> {
        let mut mounts = Vec::new();
        for written in flags.all("mount") {
            mounts.extend(mounts::parse(&expander.word(written)?, |path| self.absolute(path))?);
        }
        let mut argv = self.argv(command);
        if let Command::Program(text) = command {
            mounts.push(Mount { target: PROGRAM.into(), kind: MountKind::Program(text.clone()) });
            argv = vec![PROGRAM.into()];
        }
        let env = self.variables.iter().filter(|(name, _)| self.own_variables.contains(*name));
        Ok(Action::Run(Run {
            argv,
            env: env.map(|(name, value)| (name.clone(), value.clone())).collect(),
            user: Some(self.text("User")).filter(|user| !user.is_empty()).unwrap_or_else(|| "0".into()),
            folder: self.absolute(""),
            mounts,
            has_network: flags.get("network") != Some("none"),
        }))
    }

    pub(super) fn copy(&self, transfer: &Transfer, is_add: bool, expander: Expander) -> Result<Action> {
        let flag = |name| expander.word(transfer.flags.get(name).unwrap_or_default());
        let switch = |name| match &*flag(name)?.to_lowercase() {
            "" => Ok(None),
            "true" => Ok(Some(true)),
            "false" => Ok(Some(false)),
            other => refuse!("--{name} is true or false, not {other:?}"),
        };
        let (checksum, keeps_history) = (flag("checksum")?.to_lowercase(), switch("keep-git-dir")? == Some(true));
        let origin = |source: &Source| match source {
            Source::Path(path) => origin(expander.word(path)?, is_add, &checksum, keeps_history),
            Source::HereDocument { name, text, expands } => {
                let text = if *expands { expander.here_document(text)? } else { text.clone() };
                Ok(Origin::Text { name: name.clone(), text })
            }
        };
        let (destination, unpack) = (expander.word(&transfer.destination)?, switch("unpack")?);
        // `--link` only lets Docker reuse a layer.
        switch("link")?;
        Ok(Action::Copy(Copy {
            sources: transfer.sources.iter().map(origin).collect::<Result<_>>()?,
            from: flag("from")?,
            into_folder: matches!(destination.rsplit('/').next(), Some("" | "." | "..")),
            destination: self.absolute(&destination),
            owner: flag("chown")?,
            mode: flag("chmod")?,
            exclude: transfer.flags.all("exclude").map(|pattern| expander.word(pattern)).collect::<Result<_>>()?,
            keeps_parents: switch("parents")? == Some(true),
            keeps_links: transfer.keeps_links,
            unpacks: [unpack.unwrap_or(is_add), unpack.unwrap_or(false)],
        }))
    }
}

fn origin(source: String, is_add: bool, checksum: &str, keeps_history: bool) -> Result<Origin> {
    let (url, fragment) = source.split_once('#').unwrap_or((&source, ""));
    let is_web = url.starts_with("http://") || url.starts_with("https://");
    if is_add && (url.starts_with("git@") || url.starts_with("ssh://")) {
        refuse!("a build has no SSH keys; use the repository's https URL, with a Gateway that adds its credential");
    } else if is_add && (url.starts_with("git://") || (is_web && url.ends_with(".git"))) {
        let (revision, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        let (url, revision, folder, commit) = (url.into(), revision.into(), folder.into(), checksum.into());
        return Ok(Origin::Git(Repository { url, revision, folder, commit, keeps_history }));
    }
    match (is_web, checksum.strip_prefix("sha256:")) {
        (true, _) if !is_add => refuse!("COPY cannot download {url}; use ADD"),
        (true, Some(hex)) if hex.len() == 64 => Ok(Origin::Url { url: url.into(), sha256: hex.into() }),
        (true, None) if checksum.is_empty() => Ok(Origin::Url { url: url.into(), sha256: String::new() }),
        (true, _) => refuse!("--checksum is sha256: and 64 hex digits"),
        (false, _) if !checksum.is_empty() => refuse!("--checksum is for a URL, and {source} is none"),
        (false, _) => Ok(Origin::Path(source)),
    }
}
