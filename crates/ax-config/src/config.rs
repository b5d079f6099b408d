//! Reads `ax.yaml`. Each section has a module of its own.

mod access;
mod auth;
mod cluster;
mod e2b;
mod egress;
mod identity;
mod mcp;
mod models;
mod notify;
mod planner;
mod preset;
mod quotas;
mod registry;
mod retention;
mod sandbox;
mod skills;
mod telemetry;
#[cfg(test)]
mod tests;
mod unsupported;
mod volume;

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

pub use access::{Access, Scheme};
pub use auth::{Auth, Oidc, Tls, Token, is_private_url};
use ax_core::resource::Kind;
use ax_core::spec::Reference;
pub use cluster::{Bucket, Cluster, Dsn};
pub use e2b::E2b;
pub use egress::Egress;
pub use identity::Identity;
pub use mcp::{McpServer, Program, Sharing, Transport};
pub use notify::{NOTIFY_URL, notify_url_variable};
pub use planner::Planner;
pub use preset::Preset;
pub use quotas::{Quota, Quotas};
pub use registry::{Protocol, RemoteAgent};
pub use retention::Retention;
pub use sandbox::{NATIVE, Runtime, RuntimeKind, Sandbox};
pub use skills::{SKILLS_DIR, SkillRepository, Skills};
pub use telemetry::Otlp;

pub use crate::yaml::Error as ConfigError;
use crate::yaml::{Field, File};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Config {
    /// The address to listen on, as `:PORT` or `HOST:PORT`.
    pub address: Option<String>,
    /// The URL at which the agents that ax calls reach this server.
    pub url: Option<String>,
    pub tls: Option<Tls>,
    pub auth: Option<Auth>,
    pub quotas: Quotas,
    pub log: Log,
    /// Where snapshots are kept, if not in a folder.
    pub bucket: Option<Bucket>,
    pub cluster: Option<Cluster>,
    pub planner: Planner,
    pub models: ax_core::catalog::Catalog,
    pub egress: Egress,
    pub identity: Identity,
    pub sandbox: Sandbox,
    pub retention: Retention,
    pub mcp: Vec<McpServer>,
    pub skills: Skills,
    pub agents: Vec<RemoteAgent>,
    /// How deep agents may call agents.
    pub max_depth: Option<u32>,
    pub otlp: Option<Otlp>,
    /// The presets of `ax run --preset`, by name.
    pub presets: BTreeMap<String, Preset>,
    pub e2b: E2b,
    /// The webhook for runs that have none of their own.
    pub notify_url: Option<String>,
}

/// Where events are stored.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Log {
    #[default]
    Default,
    Memory,
    /// A SQLite file, by its absolute path.
    File(PathBuf),
    Postgres(Dsn),
}

impl Config {
    /// Reads a file. The error lists everything that is wrong with it.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let file = File::open(path);
        let config = file.documents().next().map(|document| Self::read(document, path)).unwrap_or_default();
        for extra in file.documents().skip(1) {
            extra.error("is not the first, and a configuration has only one; merge them");
        }
        file.finish(config)
    }

    /// Returns how deep sub-agents and child Tasks may nest.
    pub fn depth_limit(&self) -> u32 {
        self.max_depth.unwrap_or(8)
    }

    /// Returns the environment variables that the file names.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let of_servers = self.mcp.iter().flat_map(McpServer::variables);
        self.agents.iter().flat_map(|agent| agent.access.variables()).chain(of_servers)
    }

    fn read(mut document: Field<'_>, path: &Path) -> Self {
        if !document.is_mapping() {
            document.keys(["server", "planner", "registry"]);
            return Self::default();
        }
        unsupported::refuse(&mut document, unsupported::TOP);
        // Keys that start with `x-` are ignored, so that they can hold YAML anchors as in a Compose file.
        for (key, _) in document.entries().into_iter().filter(|(key, _)| key.starts_with("x-")) {
            document.take(key);
        }
        let folder = path.parent().unwrap_or(path);
        #[rustfmt::skip]
        let [
            version, server, eventlog, planner, egress, mut registry, mcp, skills, telemetry, sandbox, retention,
            identity, auth, quotas, snapshots, cluster, models, presets, e2b, notify,
        ] = document.keys([
            "version", "server", "eventlog", "planner", "egress", "registry", "mcp", "skills", "telemetry", "sandbox",
            "retention", "identity", "auth", "quotas", "snapshots", "cluster", "models", "presets", "e2b", "notify",
        ]);
        let (mcp, skills) = (mcp::read(&mcp, folder), Skills::read(skills, folder));
        let (otlp, sandbox, quotas) = (Otlp::read(&telemetry), Sandbox::read(&sandbox), Quotas::read(&quotas));
        let (retention, identity) = (Retention::read(&retention, path), Identity::read(&identity));
        version.choice(&[("v1alpha", ())]);
        let [address, url, tls] = server.keys(["address", "url", "tls"]);
        unsupported::refuse(&mut registry, unsupported::REGISTRY);
        let [agents, max_depth] = registry.keys(["remote_agents", "max_depth"]);
        Self {
            address: address
                .parse(r#"":PORT" or "HOST:PORT", such as ":8494""#, |text| split_address(text).map(|_| text.into())),
            url: url.parse("a URL such as https://ax.example.com:8494", access::web_url),
            auth: Auth::read(&auth, tls.is_set(), path),
            tls: Tls::read(&tls, path),
            quotas,
            log: Log::read(&eventlog, path).unwrap_or_default(),
            bucket: None,
            cluster: None,
            planner: Planner::read(&planner, folder),
            models: models::read(&models),
            egress: Egress::read(&egress),
            identity,
            sandbox,
            retention,
            mcp,
            skills,
            agents: registry::read(&agents),
            max_depth: max_depth.integer(0..=u32::MAX),
            otlp,
            presets: preset::read(&presets, folder),
            e2b: E2b::read(&e2b, folder),
            notify_url: notify::read(&notify),
        }
        .with_cluster(&snapshots, &cluster, folder)
    }
}

impl Log {
    fn read(eventlog: &Field<'_>, config: &Path) -> Option<Self> {
        let [sqlite, postgres] = eventlog.keys(["sqlite", "postgres"]);
        let [filename] = sqlite.keys(["filename"]);
        if let Some(dsn) = Dsn::read(&postgres, config.parent().unwrap_or(config)) {
            if !sqlite.is_off() {
                sqlite.error("cannot be set together with eventlog.postgres; remove one");
            }
            return Some(Self::Postgres(dsn));
        }
        let what = r#"":memory:" or the path of a file (no "file:" URI, and "~" is not expanded)"#;
        filename.parse(what, |name| match name {
            ":memory:" => Some(Self::Memory),
            _ if name.starts_with("file:") || name.starts_with("~/") || name.ends_with('/') => None,
            _ => std::path::absolute(config.with_file_name(name)).ok().map(Self::File),
        })
    }
}

/// Reads a path and makes it absolute. A relative one starts at `folder`.
fn host_path(field: &Field<'_>, folder: &Path) -> Option<PathBuf> {
    let path = field.parse(r#"a path ("~" is not expanded)"#, |text| {
        std::path::absolute(folder.join(text)).ok().filter(|_| !text.starts_with('~'))
    })?;
    // A sandbox mounts a path as it is written, so one with ".." is resolved first.
    let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
    Some(climbs.then(|| path.canonicalize().ok()).flatten().unwrap_or_else(|| path.components().collect()))
}

fn gateway_reference(field: &Field<'_>) -> Option<Reference> {
    field.parse("the name of a Gateway", |name| {
        Kind::Gateway.check_name(name).ok().map(|()| Reference { name: name.into() })
    })
}

/// Splits `HOST:PORT`. The host may be empty.
fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(literal) => literal.parse::<Ipv6Addr>().is_ok(),
        None => host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')),
    };
    (valid && !port.starts_with('+')).then_some((host, port.parse().ok()?))
}
