//! A server's part among those that share a PostgreSQL. The database does the coordinating: it times their leases,
//! says which of them holds a run, and carries their news. A server without a `cluster` section is the only member.

pub(crate) mod keys;
mod lease;
mod news;
mod peers;
pub(crate) mod routing;
mod targets;

use std::time::Duration;

use anyhow::{Context, bail};
use ax_config::Config;
use ax_core::Timestamp;
use ax_core::id::RunId;
use ax_core::worker::{Role, Worker};
use ax_store::{Member, Postgres, RunLocation, ServerId};
pub(crate) use lease::{Lease, is_rejoining, reap_orphans};
pub(crate) use peers::Errand;
use peers::Peers;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::server::Server;

const DEFAULT_LEASE: Duration = Duration::from_secs(20);
const DEFAULT_ADDRESS: &str = ":8495";

/// What may differ between servers that have the same ax.yaml.
#[derive(Default, PartialEq)]
pub struct Membership {
    pub role: Option<Role>,
    pub name: Option<String>,
    /// Takes the place of `cluster.address`.
    pub address: Option<String>,
    /// `HOST` or `HOST:PORT`, as other servers reach this one.
    pub advertise: Option<String>,
}

/// What every server says of itself, also one that shares nothing.
pub(crate) struct Card {
    name: String,
    pub(crate) role: Role,
    started_at: Timestamp,
}

pub(crate) struct Cluster {
    pub(crate) database: Postgres,
    pub(crate) lease: Lease,
    /// Nothing for a server that is alone.
    peers: Option<Peers>,
    /// As the database last listed them.
    members: watch::Sender<Vec<Member>>,
    /// A run may be there for the taking.
    work: Notify,
    /// A collection may have begun or ended.
    pub(crate) collections: Notify,
}

impl Card {
    pub(crate) fn new(config: &Config, membership: &Membership) -> anyhow::Result<Self> {
        if config.cluster.is_none() && *membership != Membership::default() {
            bail!("--role, --name, --cluster-addr and --advertise need a cluster section in ax.yaml");
        }
        let role = membership.role.or(config.cluster.as_ref().and_then(|cluster| cluster.role)).unwrap_or_default();
        Ok(Self { name: membership.name.clone().unwrap_or_else(host_name), role, started_at: crate::run::now() })
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl Cluster {
    pub(crate) async fn new(database: Postgres, config: &Config, membership: &Membership) -> anyhow::Result<Self> {
        let peers = match &config.cluster {
            Some(cluster) => {
                let address = membership.address.as_deref().or(cluster.address.as_deref()).unwrap_or(DEFAULT_ADDRESS);
                let key = keys::ClusterKey::read(&cluster.key_file)?;
                let bound = Peers::bind(&key, database.id(), address, membership.advertise.as_deref()).await;
                Some(bound.with_context(|| format!("cannot listen for other servers on {address}"))?)
            }
            None => None,
        };
        let lease = Lease::new(config.cluster.as_ref().and_then(|cluster| cluster.lease).unwrap_or(DEFAULT_LEASE));
        let (members, work, collections) = Default::default();
        Ok(Self { database, lease, peers, members, work, collections })
    }

    /// Takes a lease, and keeps it from now on. `instance` is the same for a server and for the one that replaces it.
    pub(crate) async fn join(&'static self, server: &'static Server, instance: &str) -> anyhow::Result<()> {
        let news = self.database.listen().await?;
        // One that is in the way may be dead, with a lease that has yet to run out.
        let (patience, mut has_told) = (Instant::now() + self.lease.length + Duration::from_secs(1), false);
        loop {
            let asked = lease::clock();
            let Some(other) = self.database.join(&self.member(server), instance, self.lease.length).await? else {
                break self.lease.begin(server, self, asked);
            };
            let why = format!(
                "the server {:?} uses this database, and one of the two is not set up to share it",
                other.worker.name
            );
            if Instant::now() > patience {
                bail!("{why}; stop it, or give both a cluster section in ax.yaml");
            } else if !std::mem::replace(&mut has_told, true) {
                tracing::warn!("{why}; waiting {:?} in case it is dead", self.lease.length);
            }
            sleep(Duration::from_millis(500)).await;
        }
        server.files.heed_collections(self).await;
        self.look_at_members().await?;
        news::start(server, self, news);
        match &self.peers {
            Some(peers) => peers.serve(server),
            None => Ok(()),
        }
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.peers.is_some()
    }

    fn address(&self) -> Option<String> {
        self.peers.as_ref().map(|peers| peers.address.clone())
    }

    fn member(&self, server: &Server) -> Member {
        Member { id: self.database.id(), address: self.address(), worker: server.describe() }
    }

    async fn look_at_members(&self) -> Result<()> {
        self.members.send_replace(self.database.members().await?);
        Ok(())
    }

    /// Whether any other server is as `holds` wants it.
    pub(crate) fn any_other(&self, holds: impl Fn(&Worker) -> bool) -> bool {
        self.members.borrow().iter().any(|member| member.id != self.database.id() && holds(&member.worker))
    }

    /// For work that one server is enough for.
    pub(crate) fn is_oldest(&self, server: &Server) -> bool {
        !self.any_other(|other| other.started_at < server.card.started_at)
    }

    /// The worker for one more run: the one that has its files, or else the least busy. It is counted as busier at
    /// once, so that a burst spreads.
    fn choose(&self, server: &Server, prefers: Option<ServerId>) -> Option<ServerId> {
        let (me, mut chosen) = (self.database.id(), None);
        self.members.send_if_modified(|members| {
            let takers = members.iter_mut().filter(|member| match member.id == me {
                true => server.takes_runs(),
                false => member.worker.takes_runs(),
            });
            let best = takers.min_by_key(|Member { id, worker, .. }| {
                (worker.is_full(), Some(*id) != prefers, worker.busyness(), *id != me)
            });
            if let Some(member) = best {
                member.worker.runs += 1;
                chosen = Some(member.id);
            }
            false
        });
        chosen
    }

    /// The other server that holds a run.
    pub(crate) async fn holder(&self, run: RunId) -> Result<Option<ServerId>> {
        Ok(match self.database.locate(run).await? {
            RunLocation::Held(holder) if holder != self.database.id() => Some(holder),
            _ => None,
        })
    }

    /// Empty where no server holds the run.
    pub(crate) async fn holder_name(&self, run: RunId) -> Result<String> {
        let RunLocation::Held(holder) = self.database.locate(run).await? else { return Ok(String::new()) };
        let members = self.members.borrow();
        Ok(members.iter().find(|member| member.id == holder).map(|held| held.worker.name.clone()).unwrap_or_default())
    }
}

impl Server {
    /// Set where there can be other servers.
    pub(crate) fn peers(&self) -> Option<&Cluster> {
        self.cluster.as_ref().filter(|cluster| cluster.has_peers())
    }

    /// Whether it starts no sandbox, and calls no model or agent.
    pub(crate) fn is_api_only(&self) -> bool {
        self.card.role == Role::Api
    }

    pub(crate) fn takes_runs(&self) -> bool {
        !self.is_api_only() && !self.draining.is_cancelled()
    }

    fn describe(&self) -> Worker {
        let (capacity, load) = if self.is_api_only() { Default::default() } else { self.scheduler.capacity_and_load() };
        Worker {
            name: self.card.name.clone(),
            address: self.cluster.as_ref().and_then(Cluster::address).unwrap_or_default(),
            role: self.card.role,
            draining: self.draining.is_cancelled(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.card.started_at,
            capacity,
            load,
            runs: self.drivers.len() as u64,
        }
    }

    /// All servers, by name. The others are as they were when they last renewed their leases.
    pub(crate) async fn workers(&self) -> Result<Vec<Worker>, Error> {
        let mut workers = vec![self.describe()];
        if let Some(Cluster { database, .. }) = &self.cluster {
            let others = database.members().await?.into_iter().filter(|member| member.id != database.id());
            workers.extend(others.map(|member| member.worker));
        }
        workers.sort_by(|a, b| (&a.name, a.started_at).cmp(&(&b.name, b.started_at)));
        Ok(workers)
    }
}
