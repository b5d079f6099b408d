//! Membership among the servers that share a PostgreSQL. The database coordinates them: it times their leases, says
//! which of them holds a run, and carries their notifications. A server without a `cluster` section is the only member.

mod follow;
pub(crate) mod keyring;
pub(crate) mod keys;
mod lease;
mod notifications;
mod peers;
mod placement;
mod rotation;
pub(crate) mod routing;
pub(crate) mod stop_signals;
mod targets;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use ax_config::Config;
use ax_core::worker::{Role, Worker};
use ax_engine::capacity::Capacity;
use ax_engine::error::Result;
use ax_engine::node::Node;
use ax_store::{Member, Notification, Postgres, ServerId};
pub(crate) use lease::{Lease, is_rejoining, reap_orphans};
pub(crate) use notifications::Subscribers;
pub(crate) use peers::ForwardedCaller;
use peers::Peers;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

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

impl Membership {
    pub(crate) fn node(&self, config: &Config) -> anyhow::Result<Node> {
        if config.cluster.is_none() && *self != Self::default() {
            bail!("--role, --name, --cluster-addr and --advertise need a cluster section in ax.yaml");
        }
        let role = self.role.or(config.cluster.as_ref().and_then(|cluster| cluster.role)).unwrap_or_default();
        let node = Node::new(self.name.clone().unwrap_or_else(host_name), role);
        Ok(Node { is_in_cluster: config.cluster.is_some(), ..node })
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub(crate) struct Cluster {
    database: Postgres,
    node: Arc<Node>,
    capacity: Arc<Capacity>,
    pub(crate) lease: Arc<Lease>,
    /// None for a server that has the database to itself.
    peers: Option<Peers>,
    /// The servers, as the database last listed them.
    members: watch::Sender<Vec<Member>>,
}

impl Cluster {
    pub(crate) async fn new(
        database: Postgres,
        keyring: Option<keyring::Keyring>,
        node: Arc<Node>,
        capacity: Arc<Capacity>,
        config: &Config,
        membership: &Membership,
        on_demand: bool,
    ) -> anyhow::Result<Self> {
        let peers = match config.cluster.as_ref().zip(keyring) {
            Some((cluster, keyring)) => {
                let address = membership.address.as_deref().or(cluster.address.as_deref()).unwrap_or(DEFAULT_ADDRESS);
                let bound = Peers::bind(keyring, database.id(), address, membership.advertise.as_deref()).await;
                Some(bound.with_context(|| format!("cannot listen for other servers on {address}"))?)
            }
            None => None,
        };
        let length = config.cluster.as_ref().and_then(|cluster| cluster.lease).unwrap_or(DEFAULT_LEASE);
        let lease = Arc::new(Lease::new(length, !on_demand));
        Ok(Self { database, node, capacity, lease, peers, members: Default::default() })
    }

    /// Takes a lease, keeps it from now on, and returns what other servers have done since. `instance` is the same for
    /// a server and for the one that replaces it.
    pub(crate) async fn join(
        self: &Arc<Self>,
        instance: &str,
    ) -> anyhow::Result<mpsc::UnboundedReceiver<Notification>> {
        let notifications = self.database.listen().await?;
        // A conflicting server may be dead, with a lease that has not expired yet.
        let (patience, mut has_told) = (Instant::now() + self.lease.length + Duration::from_secs(1), false);
        let asked = loop {
            let asked = lease::clock();
            let Some(other) = self.database.join(&self.member(), instance, self.lease.length).await? else {
                break asked;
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
        };
        let cluster = self.clone();
        self.lease.clone().begin(self.database.clone(), self.node.clone(), move || cluster.member(), asked);
        self.read_members().await?;
        Ok(notifications)
    }

    /// Whether there can be other servers.
    pub(crate) fn has_peers(&self) -> bool {
        self.peers.is_some()
    }

    fn member(&self) -> Member {
        let address = self.peers.as_ref().map(|peers| peers.address.clone());
        let mut worker = self.node.describe(self.capacity.total_and_load());
        if let Some(keyring) = self.peers.as_ref().map(|peers| peers.keyring.lock().clone()) {
            (worker.keys, worker.key_in_use) = (keyring.keys().map(|key| key.name()).collect(), keyring.in_use.name());
        }
        Member {
            id: self.database.id(),
            worker: Worker { address: address.clone().unwrap_or_default(), ..worker },
            address,
        }
    }

    async fn read_members(&self) -> Result<()> {
        self.members.send_replace(self.database.members().await?);
        Ok(())
    }

    /// The time by which a server that is dead now has lost its runs.
    fn patience(&self) -> Instant {
        Instant::now() + self.lease.length + Duration::from_secs(5)
    }

    /// Chooses a worker for a run: the one that has its files, or else the least busy. The choice is counted at once,
    /// so that a burst of runs spreads over the workers.
    fn choose_worker(&self, prefers: Option<ServerId>) -> Option<ServerId> {
        let (me, mut chosen) = (self.database.id(), None);
        self.members.send_if_modified(|members| {
            let takers = members.iter_mut().filter(|member| match member.id == me {
                true => self.node.takes_runs(),
                false => member.worker.takes_runs(),
            });
            let best = takers.min_by_key(|Member { id, worker, .. }| {
                (worker.is_full(), Some(*id) != prefers, worker.load_rank(), *id != me)
            });
            if let Some(member) = best {
                member.worker.runs += 1;
                chosen = Some(member.id);
            }
            false
        });
        chosen
    }
}
