//! Checks what a connection from the sandbox asks for against the policy, and records each decision.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use ax_core::egress::{Attempt, Decision, Denial, Host, LocalNetwork, Permit, Policy, Target, Verdict};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};

use crate::activity::ActivityMeter;
use crate::dns::Names;
use crate::hooks::EgressHooks;
use crate::host_network::{HostNetwork, Route};
use crate::model::ModelProxy;
use crate::redact::SentSecrets;
use crate::refusal::Refusal;

/// What all connections of one gateway share.
pub(crate) struct Shared {
    pub(crate) network: Arc<HostNetwork>,
    pub(crate) policy: watch::Receiver<Arc<Policy>>,
    pub(crate) hooks: Arc<dyn EgressHooks>,
    pub(crate) names: Mutex<Names>,
    pub(crate) sent: Mutex<SentSecrets>,
    pub(crate) model: OnceLock<Arc<ModelProxy>>,
    pub(crate) meter: Arc<ActivityMeter>,
    /// Has one permit for each byte of body that the gateway may still buffer.
    pub(crate) buffer_space: Arc<Semaphore>,
}

pub(crate) struct Connection {
    pub(crate) shared: Arc<Shared>,
    local_network: LocalNetwork,
    /// What the connection was last allowed to do. If a new policy forbids that, the connection is closed.
    allowed_use: Mutex<Option<AllowedUse>>,
    /// The open HTTP/2 requests of this connection, each of which is checked separately.
    streams: Mutex<Vec<Weak<Self>>>,
}

#[derive(Clone)]
struct AllowedUse {
    attempt: Attempt,
    /// Whether the gateway relays the bytes without reading them.
    opaque: bool,
}

impl Connection {
    pub(crate) fn new(shared: Arc<Shared>) -> io::Result<Self> {
        Ok(Self {
            local_network: shared.network.local_network()?,
            shared,
            allowed_use: None.into(),
            streams: Mutex::default(),
        })
    }

    /// Returns the state for one HTTP/2 request. Until that is dropped, a policy that forbids the request closes this
    /// whole connection.
    pub(crate) fn open_stream(&self) -> Arc<Self> {
        let (shared, local_network) = (self.shared.clone(), self.local_network.clone());
        let stream = Arc::new(Self { shared, local_network, allowed_use: None.into(), streams: Mutex::default() });
        let mut streams = self.streams.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    fn allowed_uses(&self) -> Vec<AllowedUse> {
        let streams: Vec<_> = self.streams.lock().iter().filter_map(Weak::upgrade).collect();
        streams.iter().map(|stream| &**stream).chain([self]).filter_map(|one| one.allowed_use.lock().clone()).collect()
    }

    /// Runs `work` until it ends, or until a new policy forbids what the connection is doing.
    pub(crate) async fn while_allowed(&self, mut work: impl Future<Output = io::Result<()>> + Unpin) -> io::Result<()> {
        let mut policy = self.shared.policy.clone();
        policy.mark_unchanged();
        let closed = loop {
            tokio::select! {
                biased;
                Ok(()) = policy.changed() => {}
                result = &mut work => return result,
            }
            let policy = self.policy();
            let forbidden = |allowed_use: AllowedUse| {
                self.check_against(&policy, &allowed_use).err().map(|denial| (allowed_use, denial))
            };
            if let Some((allowed_use, denial)) = self.allowed_uses().into_iter().find_map(forbidden) {
                break Decision::new(
                    Verdict::Closed,
                    &allowed_use.attempt,
                    policy.explain(&allowed_use.attempt, &denial),
                );
            }
        };
        drop(work);
        self.shared.hooks.record(closed).await.map_err(io::Error::other)
    }

    /// Returns what the policy allows for `attempt`, without recording anything. A denial gives the default permit.
    pub(crate) fn preview(&self, attempt: &Attempt) -> Permit {
        self.policy().judge(attempt, &self.local_network).unwrap_or_default()
    }

    /// Checks that the server name in a TLS hello is the host that was allowed.
    pub(crate) async fn check_server_name(
        &self,
        attempt: &Attempt,
        name: Option<&Host>,
        inspect: bool,
    ) -> Result<(), Refusal> {
        let policy = self.policy();
        let checked =
            policy.judge(attempt, &self.local_network).and_then(|_| policy.check_server_name(&attempt.target, name));
        match checked {
            Ok(()) if !inspect => Ok(()),
            other => Err(self.deny(attempt, &other.err().unwrap_or(Denial::OtherName(name.cloned()))).await),
        }
    }

    /// Checks, records and opens a connection whose bytes the gateway will not read.
    pub(crate) async fn dial_opaque(&self, attempt: &Attempt, route: Option<Route>) -> Result<TcpStream, Refusal> {
        self.judge(attempt, true).await?;
        self.admit_opaque(attempt).await?;
        let route = match route {
            Some(route) => route,
            None => self.route(attempt, false).await?,
        };
        self.judge(&Attempt { address: route.address(), ..attempt.clone() }, true).await?;
        self.allow(attempt).await?;
        match route.tunnel(&attempt.target).await {
            Ok(upstream) => {
                let address = route.address().and(upstream.peer_addr().ok()).map(|peer| peer.ip());
                self.judge(&Attempt { address, ..attempt.clone() }, true).await?;
                Ok(upstream)
            }
            Err(cause) => Err(self.fail(attempt, cause).await),
        }
    }

    /// Resolves the host of an allowed attempt, and returns a route to those of its addresses that the policy allows.
    pub(crate) async fn route(&self, attempt: &Attempt, plain_http: bool) -> Result<Route, Refusal> {
        let (network, policy) = (&self.shared.network, self.policy());
        let (addresses, proxy) =
            (network.resolve(&attempt.target.host).await, network.proxy(&attempt.target, plain_http));
        let (addresses, proxy) = match (addresses, proxy) {
            (Ok(addresses), proxy) => (addresses, proxy),
            // Behind a proxy, the host often cannot resolve public names at all.
            (Err(_), Some(proxy)) => return Ok(Route::Proxy(proxy)),
            (Err(cause), None) => return Err(self.fail(attempt, cause).await),
        };
        let check = |address: &IpAddr| {
            policy.judge(&Attempt { address: Some(*address), ..attempt.clone() }, &self.local_network)
        };
        let allowed: Vec<IpAddr> = addresses.iter().copied().filter(|address| check(address).is_ok()).collect();
        // A proxy picks the address itself, so all of them must be allowed. Loopback addresses bypass the proxy,
        // because its loopback is not this host's.
        let proxy = proxy.filter(|_| !allowed.iter().any(IpAddr::is_loopback));
        match addresses.iter().find_map(|address| check(address).err()) {
            Some(denial) if allowed.is_empty() || proxy.is_some() => Err(self.deny(attempt, &denial).await),
            _ => Ok(proxy.map_or(Route::Direct(allowed), Route::Proxy)),
        }
    }

    /// Checks `attempt` against the current policy. An allowed attempt is remembered, so that a later policy is applied
    /// to it too.
    pub(crate) async fn judge(&self, attempt: &Attempt, opaque: bool) -> Result<Permit, Refusal> {
        let allowed_use = AllowedUse { attempt: attempt.clone(), opaque };
        let judged = self.check_against(&self.policy(), &allowed_use);
        *self.allowed_use.lock() = judged.is_ok().then_some(allowed_use);
        match judged {
            Ok(permit) => Ok(permit),
            Err(denial) => Err(self.deny(attempt, &denial).await),
        }
    }

    fn check_against(&self, policy: &Policy, allowed_use: &AllowedUse) -> Result<Permit, Denial> {
        let permit = policy.judge(&allowed_use.attempt, &self.local_network)?;
        if allowed_use.opaque && permit.inspect { Err(Denial::Unreadable) } else { Ok(permit) }
    }

    pub(crate) async fn admit_opaque(&self, attempt: &Attempt) -> Result<(), Refusal> {
        match self.shared.hooks.admit_opaque(&attempt.target).await {
            Ok(()) => Ok(()),
            Err(reason) => Err(self.refuse(attempt, StatusCode::FORBIDDEN, reason).await),
        }
    }

    pub(crate) async fn allow(&self, attempt: &Attempt) -> Result<(), Refusal> {
        let recorded = self.shared.hooks.record(Decision::new(Verdict::Allowed, attempt, "")).await;
        recorded.map_err(|cause| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, cause))
    }

    pub(crate) async fn deny(&self, attempt: &Attempt, denial: &Denial) -> Refusal {
        self.refuse(attempt, StatusCode::FORBIDDEN, self.policy().explain(attempt, denial)).await
    }

    pub(crate) async fn fail(&self, attempt: &Attempt, cause: impl ToString) -> Refusal {
        self.refuse(attempt, StatusCode::BAD_GATEWAY, cause.to_string()).await
    }

    pub(crate) async fn refuse(&self, attempt: &Attempt, status: StatusCode, reason: String) -> Refusal {
        let verdict = if status.is_server_error() { Verdict::Failed } else { Verdict::Denied };
        let decision = Decision::new(verdict, attempt, reason);
        let refusal = Refusal::new(status, &decision);
        // The client is refused even if the refusal cannot be recorded.
        let _ = self.shared.hooks.record(decision).await;
        refusal
    }

    /// Replaces a placeholder address from the sandbox's DNS with the name that it stands for.
    pub(crate) fn restore_name(&self, target: Target) -> Target {
        Target { host: self.shared.names.lock().name_for(target.host), port: target.port }
    }

    fn policy(&self) -> Arc<Policy> {
        self.shared.policy.borrow().clone()
    }
}
