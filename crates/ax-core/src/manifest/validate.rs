//! The rules that a manifest must keep, whichever way it arrives.

mod mcp;
mod model;
mod task;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use super::{Body, GatewaySpec, GitRepo, Header, Manifest, Problem, Remote, SecretData, SecretKeyRef, WorkspaceSpec};
use crate::egress::{Rule, check_host};
use crate::id::ParseError;
use crate::quantity::Quantity;
use crate::resource::{Kind, Tags};
use crate::selector::check_pair;
use crate::spec::{OnExpiry, Recovery, Resources, TaskSpec};

/// Protobuf decoders stop at 100 messages deep, and a `Struct` takes three for each level.
const MAX_FREE_DEPTH: usize = 24;

impl Manifest {
    /// Everything that is wrong with the manifest in itself.
    pub fn validate(&self) -> Vec<Problem> {
        let mut check = Check::default();
        check.name("metadata.name", self.kind(), &self.metadata.name);
        check.tags(&self.metadata.tags);
        match &self.body {
            Body::Task(task) | Body::Sandbox(task) => {
                check.task(task);
                check.0.extend(task.foreign_keys(self.kind()));
                check.task_size(&self.metadata.tags, task);
            }
            Body::Workspace(workspace) => check.workspace(workspace),
            Body::Gateway(gateway) => check.gateway(gateway),
            Body::Model(model) => check.model(model),
            Body::Secret(secret) => check.secret(secret),
            Body::Snapshot(_) | Body::Image(_) => {}
        }
        check.0
    }
}

impl TaskSpec {
    /// A problem for each key that is set, and that means nothing to a run of this kind.
    pub fn foreign_keys(&self, kind: Kind) -> Vec<Problem> {
        let of_tasks = [
            ("command", !self.command.is_empty()),
            ("debug", self.debug),
            ("recovery", self.recovery != Recovery::default()),
            ("retry", self.retry.is_some()),
            ("schedule", self.schedule.is_some()),
            ("config", self.config.is_some()),
            ("goal", self.goal.is_some()),
            ("sandbox.runner", !self.profile.sandbox.runner.is_empty()),
        ];
        let mut check = Check::default();
        for (key, is_set) in of_tasks {
            check.that(
                !is_set || kind == Kind::Task,
                format_args!("spec.{key}"),
                "only a Task can have this; leave it out",
            );
        }
        check.that(
            self.ttl.is_none() || kind == Kind::Sandbox,
            "spec.ttl",
            "only a Sandbox can have this; use budget.timeout",
        );
        for (key, is_set) in [("paused", self.paused), ("onExpiry", self.on_expiry != OnExpiry::End)] {
            let why = "only a Sandbox can have this; leave it out";
            check.that(!is_set || kind == Kind::Sandbox, format_args!("spec.{key}"), why);
        }
        check.that(self.ttl.as_ref().is_none_or(|ttl| !ttl.duration().is_zero()), "spec.ttl", "must be above zero");
        check.0
    }
}

#[derive(Default)]
struct Check(Vec<Problem>);

impl Check {
    /// Records a problem unless `holds` is true, and returns `holds`.
    fn that(&mut self, holds: bool, path: impl Display, message: impl Display) -> bool {
        if !holds {
            self.0.push(Problem { path: path.to_string(), message: message.to_string() });
        }
        holds
    }

    fn parsed<T>(&mut self, path: impl Display, result: Result<T, ParseError>) -> bool {
        result.map_or_else(|error| self.that(false, path, error), |_| true)
    }

    fn name(&mut self, path: impl Display, kind: Kind, name: &str) -> bool {
        self.that(!name.is_empty(), &path, "name is required") && self.parsed(path, kind.check_name(name))
    }

    fn tags(&mut self, tags: &Tags) {
        for (key, value) in &tags.labels {
            self.parsed(format!("metadata.labels.{}", key.escape_debug()), check_pair(key, value));
        }
        for key in tags.annotations.keys() {
            let path = format!("metadata.annotations.{}", key.escape_debug());
            self.that(check_pair(key, "").is_ok(), path, "an annotation's key has only letters, digits and - _ . /");
        }
    }

    /// Text that goes to the kernel, where a NUL would end it.
    fn no_nul(&mut self, path: impl Display, text: &str) -> bool {
        self.that(!text.contains('\0'), path, "a NUL character is not allowed")
    }

    fn arguments(&mut self, path: &str, arguments: &[String]) {
        for (index, argument) in arguments.iter().enumerate() {
            self.no_nul(format_args!("{path}[{index}]"), argument);
        }
    }

    fn plain_path(&mut self, at: &str, path: &Path) -> bool {
        let climbs = path.components().any(|part| part == Component::ParentDir);
        let fits = path.as_os_str().len() < 4096 && path.iter().all(|name| name.len() < 256);
        self.that(!path.as_os_str().is_empty(), at, "path is required")
            && self.no_nul(at, &path.to_string_lossy())
            && self.that(fits, at, "the path is over the limit of 4095 bytes, or of 255 for one name")
            && self.that(!climbs, at, format_args!("path {path:?} must not contain \"..\""))
    }

    fn absolute_path(&mut self, at: &str, path: &Path) -> bool {
        self.plain_path(at, path) && self.that(path.has_root(), at, format_args!("path {path:?} must be absolute"))
    }

    fn inner_path(&mut self, at: &str, path: &Path) -> bool {
        self.plain_path(at, path)
            && self.that(!path.has_root(), at, format_args!("path {path:?} must be relative to the workspace"))
    }

    /// The URL is not quoted, as it may hold a token.
    fn url(&mut self, path: &str, url: &str) {
        let valid = url.parse::<http::Uri>().is_ok_and(|url| {
            let has_host = |authority: &http::uri::Authority| {
                !authority.host().is_empty()
                    && (authority.port_u16().is_some() || authority.as_str().ends_with(authority.host()))
            };
            matches!(url.scheme_str(), Some("http" | "https")) && url.authority().is_some_and(has_host)
        });
        self.that(valid, path, "give a URL that starts with http:// or https:// and names a host");
    }

    fn image(&mut self, image: &str) {
        let plain = image.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-/:@+[]".contains(&b));
        let message = format_args!("{image:?} is not an image reference, such as python:3.12 or ghcr.io/acme/agent:1");
        self.that(plain && !image.contains("://"), "spec.image", message);
    }

    fn resources(&mut self, Resources { requests, limits }: &Resources) {
        for (key, request, limit) in [("cpu", &requests.cpu, &limits.cpu), ("memory", &requests.memory, &limits.memory)]
        {
            if let (Some(request), Some(limit)) = (request, limit) {
                let message = format_args!("the request {request} is over the limit {limit}");
                self.that(request.millis() <= limit.millis(), format_args!("spec.resources.requests.{key}"), message);
            }
        }
        let sizes =
            [("requests.memory", &requests.memory), ("limits.memory", &limits.memory), ("limits.disk", &limits.disk)];
        for (key, size) in sizes.into_iter().filter_map(|(key, size)| Some((key, size.as_ref()?))) {
            let message =
                format_args!("{size} is less than a megabyte; use a unit such as Mi or Gi (m is a thousandth)");
            self.that(size.whole() >= 1_000_000, format_args!("spec.resources.{key}"), message);
        }
        let whole = limits.pids.as_ref().map(Quantity::millis).is_none_or(|millis| millis % 1000 == 0);
        self.that(whole, "spec.resources.limits.pids", "give a whole number of processes");
    }

    fn free(&mut self, path: &str, object: &Map<String, Value>) {
        let message = format_args!("nesting is over the limit of {MAX_FREE_DEPTH} levels");
        self.that(object.values().all(|value| depth(value) < MAX_FREE_DEPTH), path, message);
    }

    fn repository(&mut self, at: &str, git: &GitRepo) -> bool {
        let (at, known) = (|key| format!("{at}.{key}"), self.0.len());
        self.that(!git.repo.is_empty(), at("repo"), "repo is required");
        for (key, text) in [("repo", &git.repo), ("branch", &git.branch)] {
            let plain = !text.starts_with('-') && !text.contains(char::is_control);
            self.that(plain, at(key), "it must not start with a hyphen or hold a control character");
        }
        match git.remote() {
            _ if self.0.len() > known => false,
            Ok(Remote::Local(path)) => self.absolute_path(&at("repo"), &path),
            remote => self.parsed(at("repo"), remote),
        };
        for (key, folder) in [("name", &git.name), ("dir", &git.dir)] {
            if !folder.is_empty() {
                self.inner_path(&at(key), Path::new(folder));
            }
        }
        self.0.len() == known
    }

    fn repositories(&mut self, at: &str, repositories: &[GitRepo]) {
        let mut checkouts = HashSet::new();
        for (index, git) in repositories.iter().enumerate() {
            let (at, folder) = (format!("{at}[{index}]"), git.folder());
            if self.repository(&at, git) && self.inner_path(&at, &Path::new(".").join(&folder)) {
                self.that(checkouts.insert(folder), at, "an earlier repository has the same folder; set dir");
            }
        }
    }

    fn workspace(&mut self, workspace: &WorkspaceSpec) {
        self.repositories("spec.git", &workspace.git);
        if let Some(local) = &workspace.local {
            self.absolute_path("spec.local.path", &local.path);
        }
        let (mut files, mut folders) = (HashSet::new(), HashSet::new());
        for (index, file) in workspace.files.iter().enumerate() {
            let (at, written) = (format!("spec.files[{index}].path"), &file.path);
            let path: PathBuf = Path::new(written).components().filter(|part| *part != Component::CurDir).collect();
            let is_file = path.file_name().is_some() && !written.ends_with('/');
            if self.inner_path(&at, Path::new(written))
                && self.that(is_file, &at, format_args!("path {written:?} names a folder; name a file in it"))
            {
                let clashes = folders.contains(&path) || path.ancestors().any(|above| files.contains(above));
                self.that(!clashes, &at, format_args!("path {written:?} clashes with that of an earlier file"));
                folders.extend(path.ancestors().skip(1).map(Path::to_owned));
                files.insert(path);
            }
        }
        self.arguments("spec.setup.commands", &workspace.setup.commands);
        let has_time = workspace.setup.timeout.as_ref().is_none_or(|timeout| !timeout.duration().is_zero());
        self.that(has_time, "spec.setup.timeout", "a timeout is above zero");
        if let Some(gateway) = &workspace.setup.gateway {
            self.name("spec.setup.gateway.name", Kind::Gateway, &gateway.name);
        }
        self.mcp_servers(&workspace.mcp.servers);
        self.image(&workspace.image);
        self.resources(&workspace.resources);
    }

    fn gateway(&mut self, gateway: &GatewaySpec) {
        let mut ports = HashSet::new();
        for (index, listener) in gateway.listeners.iter().enumerate() {
            let at = format!("spec.listeners[{index}].port");
            if self.that(listener.port != 0, &at, "give a port from 1 to 65535") {
                self.that(ports.insert(listener.port), &at, "an earlier listener has this port");
            }
        }
        for (index, rule) in gateway.egress.allowlist.hosts.iter().enumerate() {
            let at = format!("spec.egress.allowlist.hosts[{index}]");
            let known = self.0.len();
            self.parsed(format_args!("{at}.host"), check_host(&rule.host));
            for (index, method) in rule.methods.iter().enumerate() {
                let valid = !method.is_empty() && method.bytes().all(|b| b.is_ascii_uppercase() || b == b'-');
                let message = format_args!("{method:?} is not a method in capitals, such as POST");
                self.that(valid, format_args!("{at}.methods[{index}]"), message);
            }
            for (index, path) in rule.paths.iter().enumerate() {
                let valid = path.starts_with('/') && path.bytes().all(|b| b.is_ascii_graphic() && !b"?#".contains(&b));
                let message = format_args!("{path:?} is not a path with no query, such as /repos/*");
                self.that(valid, format_args!("{at}.paths[{index}]"), message);
            }
            for (index, header) in rule.headers.iter().enumerate() {
                self.header(&format!("{at}.headers[{index}]"), header);
            }
            let sends_secret = rule.headers.iter().any(|header| header.secret_key_ref.is_some());
            let message = "a secret goes to one host only; name it without a wildcard or a block";
            self.that(!sends_secret || !rule.host.contains(['*', '/']), format_args!("{at}.host"), message);
            if self.0.len() == known {
                self.parsed(&at, Rule::try_from(rule));
            }
        }
    }

    fn header(&mut self, at: &str, header: &Header) {
        let message = format_args!("{:?} is not a header's name", header.name);
        self.that(header.name.parse::<http::HeaderName>().is_ok(), format_args!("{at}.name"), message);
        let message = "a header cannot hold a line break or another control character";
        self.that(header.prefix.parse::<http::HeaderValue>().is_ok(), format_args!("{at}.prefix"), message);
        let is_basic = header.prefix.is_empty() && !header.username.contains(':');
        let message = "a username has no colon, and takes the place of a prefix";
        self.that(header.username.is_empty() || is_basic, format_args!("{at}.username"), message);
        match (&header.secret_key_ref, &header.identity) {
            (Some(secret), None) => self.secret_key_ref(&format!("{at}.secretKeyRef"), secret),
            (None, Some(identity)) => {
                self.that(!identity.audience.is_empty(), format_args!("{at}.identity"), "audience is required");
            }
            _ => {
                self.that(false, at, "give either secretKeyRef or identity");
            }
        }
    }

    /// The name is not held to the rule for names: AX's `secretKey: GEMINI_API_KEY` sets it, and means a variable.
    fn secret_key_ref(&mut self, at: &str, secret: &SecretKeyRef) {
        for (part, text) in [("name", &secret.name), ("key", &secret.key)] {
            let message = format_args!("give the Secret's {part}, in letters, digits and - _ .");
            self.that(is_secret_key(text), format_args!("{at}.{part}"), message);
        }
    }

    fn secret(&mut self, secret: &SecretData) {
        let message = "a Secret's key has 1 to 253 letters, digits and - _ .";
        for key in secret.string_data.keys() {
            self.that(is_secret_key(key), format_args!("stringData.{}", key.escape_debug()), message);
        }
        self.that(secret.keys.iter().all(|key| is_secret_key(key)), "keys", message);
    }
}

fn is_secret_key(key: &str) -> bool {
    (1..=253).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(object) => 1 + object.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
