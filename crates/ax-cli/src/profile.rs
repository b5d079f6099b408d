//! The flags that describe a sandbox, which `run`, `exec`, `create` and `mcp` share.

mod files;

use std::path::{Component, PathBuf};

use anyhow::{Context, Result, ensure};
use ax_core::egress::Rule;
use ax_core::keep_history::KeepHistory;
use ax_core::quantity::{Quantity, Span};
use ax_core::resource::Kind;
use ax_core::selector::check_pair;
use ax_core::spec::{
    Binding, Budget, HostCopy, Limits, Mount, Profile, Reference, Resources, SandboxOptions, WORKSPACE,
};
use ax_proto::v1::Ref;

pub(crate) use self::files::{UploadedFiles, parse_copy};
use crate::client::Client;
use crate::exit::usage;
use crate::mount_advice::user_path;
use crate::upload::Consent;

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SandboxFlags {
    /// The OCI image to run in [default: the host's /usr, read-only]
    #[arg(long, value_parser = image)]
    image: Option<String>,
    /// Who runs commands [default: the image's User, or else root; without an image, agent]
    #[arg(long, value_name = "NAME|UID[:GID]", value_parser = user)]
    user: Option<String>,
    /// A Snapshot whose files and image to start from
    #[arg(long, value_name = "NAME", value_parser = snapshot)]
    pub(crate) snapshot: Option<String>,
    /// The sandbox's runtime: native, gvisor, runc, or one that the operator has added [default: the server's]
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// A folder to copy in as /workspace; the folder itself is never written
    #[arg(long, value_name = "PATH", value_parser = folder)]
    pub(crate) dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) consent: Consent,
    /// A host path to show read-only, at the same path. Its entries in your PATH are kept
    #[arg(long, value_name = "PATH", value_parser = mount)]
    mount: Vec<PathBuf>,
    /// A file or folder to copy into the sandbox's home folder [default DEST: where it is in yours]
    #[arg(long, value_name = "SRC[:DEST]", value_parser = parse_copy)]
    copy: Vec<HostCopy>,
    /// An environment variable. None of yours is inherited, except TERM on a terminal
    #[arg(long, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// A host to reach, such as pypi.org:443, *.github.com or 10.0.0.0/8 [default: no network]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = rule)]
    allow: Vec<String>,
    /// The Gateway whose rules say what may be reached
    #[arg(long, value_name = "NAME", value_parser = gateway)]
    gateway: Option<String>,
    /// The CPU limit, such as 2 or 500m
    #[arg(long, value_name = "CORES")]
    cpu: Option<Quantity>,
    /// The memory limit, such as 512Mi
    #[arg(long, value_name = "BYTES")]
    memory: Option<Quantity>,
    /// The limit on processes and threads [default: 4096]
    #[arg(long, value_name = "COUNT")]
    pids: Option<Quantity>,
    /// The limit on what may be written to disk, such as 5Gi [default: the server's]
    #[arg(long, value_name = "BYTES")]
    disk: Option<Quantity>,
    /// Which past steps keep their files: 10, 7d, last=10,daily=30 or all [default: the server's rule]
    #[arg(long, value_name = "RULE")]
    keep_history: Option<KeepHistory>,
    /// The time limit of the Task or the Sandbox, of each turn, or of each command of `ax mcp`, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// A limit on tokens, modelCalls, costUSD or timeout, or several with commas between them
    #[arg(long, value_name = "K=V", value_parser = Budget::parse, value_delimiter = ',')]
    budget: Vec<Budget>,
    /// A label, or several with commas between them
    #[arg(short, long, value_name = "K=V", value_parser = label, value_delimiter = ',')]
    label: Vec<(String, String)>,
}

impl SandboxFlags {
    /// Returns flags that ask for nothing but `copy`.
    pub(crate) fn of_copies(copy: Vec<HostCopy>, consent: Consent) -> Self {
        Self { copy, consent, ..Self::default() }
    }

    pub(crate) fn without_dir(&self) -> Self {
        Self { dir: None, consent: Consent::default(), ..self.clone() }
    }

    pub(crate) fn check_workspace_paths(&self, workspaces: &[Binding]) -> Result<()> {
        if self.dir.is_some() && workspaces.iter().any(|binding| binding.effective_path() == WORKSPACE) {
            return Err(usage("--dir is put at /workspace; bind the Workspace at another path, or leave out --repo"));
        }
        Ok(())
    }

    pub(crate) async fn check_workspaces(&self, client: &Client, workspaces: &[Binding]) -> Result<()> {
        self.check_workspace_paths(workspaces)?;
        check_workspace_names(client, workspaces.iter().map(|binding| &binding.name)).await
    }

    pub(crate) fn profile(&self) -> Profile {
        let limits = Limits {
            cpu: self.cpu.clone(),
            memory: self.memory.clone(),
            pids: self.pids.clone(),
            disk: self.disk.clone(),
        };
        let mut profile = Profile {
            image: self.image.clone().unwrap_or_default(),
            user: self.user.clone().unwrap_or_default(),
            snapshot: self.snapshot.clone().unwrap_or_default(),
            resources: Resources { limits, ..Resources::default() },
            mounts: self.mount.iter().map(|path| Mount { path: path.clone() }).collect(),
            search_path: self.search_path(),
            copies: self.copy.clone(),
            allow: self.allow.clone(),
            keep_history: self.keep_history.clone(),
            sandbox: SandboxOptions { runtime: self.runtime.clone().unwrap_or_default(), ..SandboxOptions::default() },
            gateway: self.gateway.clone().map(|name| Reference { name }),
            budget: self
                .budget
                .iter()
                .fold(Budget { timeout: self.timeout.clone(), ..Budget::default() }, Budget::changed),
            ..Profile::default()
        };
        profile.set_variables(self.env.iter().cloned());
        profile
    }

    /// Returns the folders to add to the sandbox's `PATH`: mounted virtualenvs, and mounted entries of the user's
    /// `PATH`. There are none if `--env` sets `PATH`.
    fn search_path(&self) -> Vec<String> {
        let shows = |mount: &PathBuf, entry: &PathBuf| {
            entry.starts_with(mount) || (mount.parent() == Some(entry) && mount.is_file())
        };
        let mut kept = Vec::new();
        let virtualenvs = self.mount.iter().filter(|mount| mount.join("pyvenv.cfg").is_file());
        let mounted = user_path().into_iter().filter(|entry| self.mount.iter().any(|mount| shows(mount, entry)));
        for entry in virtualenvs.map(|virtualenv| virtualenv.join("bin")).chain(mounted) {
            let entry = entry.to_string_lossy().into_owned();
            if !kept.contains(&entry) && !entry.contains("/..") && self.env.iter().all(|(name, _)| name != "PATH") {
                kept.push(entry);
            }
        }
        kept
    }

    pub(crate) fn labels<Map: FromIterator<(String, String)>>(&self) -> Map {
        self.label.iter().cloned().collect()
    }
}

/// Refuses a Workspace that does not exist. The run would wait for it, but here the name is more likely a typo.
pub(crate) async fn check_workspace_names(client: &Client, names: impl Iterator<Item = &String>) -> Result<()> {
    for name in names.filter(|name| !name.is_empty()) {
        let kind = Kind::Workspace.to_string();
        client.get(&Ref { atespace: client.atespace(), kind, name: name.clone(), ..Ref::default() }).await?;
    }
    Ok(())
}

/// Reads `NAME[:PATH]`.
pub(crate) fn binding(text: &str) -> Result<Binding> {
    let (name, path) = text.split_once(':').unwrap_or((text, ""));
    Kind::Workspace.check_name(name)?;
    Ok(Binding { name: name.into(), path: path.into(), ..Binding::default() })
}

fn image(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "name an image, such as python:3.13");
    Ok(ax_core::spec::anchor_image(text, &std::env::current_dir()?))
}

pub(crate) fn user(text: &str) -> Result<String, String> {
    ax_core::owner::check_user(text).map(|()| text.into())
}

pub(crate) fn folder(text: &str) -> Result<PathBuf> {
    let path = std::fs::canonicalize(text)?;
    ensure!(path.is_dir(), "it is not a folder");
    Ok(path)
}

/// Parses `--mount`. Symbolic links are kept as written, because the command will use that path.
fn mount(text: &str) -> Result<PathBuf> {
    let real = std::fs::canonicalize(text)?;
    let written: PathBuf = std::path::absolute(text)?.components().collect();
    Ok(if written.components().any(|part| part == Component::ParentDir) { real } else { written })
}

pub(crate) fn rule(text: &str) -> Result<String> {
    text.parse::<Rule>()?;
    Ok(text.into())
}

fn snapshot(text: &str) -> Result<String> {
    Kind::Snapshot.check_name(text)?;
    Ok(text.into())
}

pub(crate) fn gateway(text: &str) -> Result<String> {
    Kind::Gateway.check_name(text)?;
    Ok(text.into())
}

pub(crate) fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).context("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub(crate) fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = pair(text)?;
    check_pair(&key, &value)?;
    Ok((key, value))
}
