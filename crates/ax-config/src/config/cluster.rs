//! The settings for more than one machine: PostgreSQL, a bucket for snapshots, and the cluster.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ax_core::quantity::Quantity;
use ax_core::worker::Role;

use super::access::web_url;
use super::{Config, Log, host_path, split_address};
use crate::yaml::Field;

const MIN_LEASE: Duration = Duration::from_secs(2);
const MAX_LEASE: Duration = Duration::from_secs(600);

/// PostgreSQL's connection string, or where to find it.
#[derive(Clone, PartialEq, Eq)]
pub enum Dsn {
    Text(String),
    File(PathBuf),
}

/// Hides the connection string, which may hold a password.
impl fmt::Debug for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dsn")
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bucket {
    pub name: String,
    pub prefix: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Whether credentials may come from the machine's metadata service.
    pub instance_role: bool,
    pub cache_size: Option<Quantity>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub key_file: PathBuf,
    /// Where this server listens for other servers, as `:PORT` or `HOST:PORT`.
    pub address: Option<String>,
    pub role: Option<Role>,
    pub lease: Option<Duration>,
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
}

impl Dsn {
    pub(super) fn read(postgres: &Field<'_>, folder: &Path) -> Option<Self> {
        let [dsn, file] = postgres.keys(["dsn", "dsn_file"]);
        match (dsn.string(), host_path(&file, folder)) {
            (Some(_), Some(_)) => {
                file.error("cannot be set together with dsn; remove one");
                None
            }
            (text, path) => text.map(Self::Text).or(path.map(Self::File)),
        }
    }
}

impl Bucket {
    fn read(snapshots: &Field<'_>) -> Option<Self> {
        let [s3] = snapshots.keys(["s3"]);
        let [bucket, prefix, endpoint, region, instance_role, cache_size] =
            s3.keys(["bucket", "prefix", "endpoint", "region", "instance_role", "cache_size"]);
        if !s3.is_set() {
            return None;
        }
        let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
        let is_folder = |part: &str| is_plain(part) && !matches!(part, "" | "." | "..");
        let folders =
            |text: &str| Some(text.trim_matches('/')).filter(|text| text.split('/').all(is_folder)).map(Into::into);
        let name =
            bucket.required().parse("a bucket's name, without s3://", |text| is_plain(text).then(|| text.into()));
        Some(Self {
            name: name.unwrap_or_default(),
            prefix: prefix.parse("a path of letters, digits and \"._-\", such as team/ax", folders).unwrap_or_default(),
            endpoint: endpoint.parse("a URL, such as https://s3.example.com", web_url),
            region: region.string(),
            instance_role: instance_role.flag().unwrap_or(false),
            cache_size: cache_size.parse("a size such as 10Gi", |text| text.parse().ok()),
        })
    }
}

impl Cluster {
    fn read(cluster: &Field<'_>, folder: &Path) -> Option<Self> {
        let [key_file, address, role, lease, capacity] =
            cluster.keys(["key_file", "address", "role", "lease", "capacity"]);
        if !cluster.is_set() {
            return None;
        }
        let [cpu, memory] = capacity.keys(["cpu", "memory"]);
        let length = lease.duration();
        if length.is_some_and(|length| !(MIN_LEASE..=MAX_LEASE).contains(&length)) {
            lease.error("must be from 2s to 10m");
        }
        Some(Self {
            key_file: host_path(key_file.required(), folder).unwrap_or_default(),
            address: address
                .parse(r#"":PORT" or "HOST:PORT", such as ":8495""#, |text| split_address(text).map(|_| text.into())),
            role: role.choice(&Role::ALL),
            lease: length,
            cpu: cpu.parse("a number of cores, such as 8 or 500m", |text| text.parse().ok()),
            memory: memory.parse("a size such as 32Gi", |text| text.parse().ok()),
        })
    }
}

impl Config {
    /// Reads the `snapshots` and `cluster` sections. This runs last, because they are checked against other sections.
    pub(super) fn with_cluster(mut self, snapshots: &Field<'_>, cluster: &Field<'_>, folder: &Path) -> Self {
        (self.bucket, self.cluster) = (Bucket::read(snapshots), Cluster::read(cluster, folder));
        let has_postgres = matches!(self.log, Log::Postgres(_));
        if self.bucket.is_some() && !has_postgres {
            snapshots.error("needs eventlog.postgres, which keeps the list of what is in the bucket");
        }
        if self.cluster.is_some() && !(has_postgres && self.bucket.is_some()) {
            cluster.error("needs eventlog.postgres and snapshots.s3, which are what its servers share");
        }
        if self.cluster.is_some() && self.retention.max_age.is_some() && self.retention.archive.is_none() {
            cluster.error("needs retention.archive beside retention.max_age: a folder that outlasts its servers");
        }
        self
    }
}
