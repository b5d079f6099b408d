//! One connection from the sandbox: where it wants to go, what it speaks, and whether it still may.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ax_core::egress::{Attempt, Decision, Denial, Host, Permit, Policy, Surroundings, Target, Verdict};
use bytes::Buf;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::client::Client;
use crate::gateway::{Shared, lock};
use crate::outside::Route;
use crate::sniff::{self, Opening, ProxyRequest};
use crate::web::{self, Origin};
use crate::{http2, relay};

/// After this a silent client is taken to wait for the server, as in SMTP. What it says later is still checked.
const SERVER_SPEAKS_FIRST: Duration = Duration::from_millis(100);
/// The same where only HTTP or TLS would do, or is to be expected.
const OPENING_PATIENCE: Duration = Duration::from_secs(10);
/// A fatal `access_denied` alert.
const TLS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

pub(crate) struct Connection {
    pub(crate) shared: Arc<Shared>,
    around: Surroundings,
    /// What was last allowed, which a new policy must allow too.
    claim: Mutex<Option<Claim>>,
    /// Under HTTP/2, each request has a claim of its own.
    streams: Mutex<Vec<Weak<Self>>>,
}

#[derive(Clone)]
struct Claim {
    attempt: Attempt,
    /// Whether bytes pass that the gateway does not read.
    unread: bool,
}

/// Why the client does not get what it asked for. It has been recorded.
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) text: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, text: impl Display) -> Self {
        Self { status, text: format!("ax: {text}\n") }
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal.text)
    }
}

impl Connection {
    pub(crate) fn new(shared: Arc<Shared>) -> io::Result<Self> {
        Ok(Self { around: shared.outside.surroundings()?, shared, claim: None.into(), streams: Mutex::default() })
    }

    /// For one request of HTTP/2. While it is held, a policy that forbids the request closes this connection.
    pub(crate) fn open_stream(&self) -> Arc<Self> {
        let (shared, around) = (self.shared.clone(), self.around.clone());
        let stream = Arc::new(Self { shared, around, claim: None.into(), streams: Mutex::default() });
        let mut streams = lock(&self.streams);
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    fn claims(&self) -> Vec<Claim> {
        let streams: Vec<_> = lock(&self.streams).iter().filter_map(Weak::upgrade).collect();
        streams.iter().map(|stream| &**stream).chain([self]).filter_map(|one| lock(&one.claim).clone()).collect()
    }

    /// Without a `destination` the client came to the proxy's port.
    pub(crate) async fn serve(self, client: Client, destination: Option<SocketAddr>) -> io::Result<()> {
        let mut policy = self.shared.policy.clone();
        policy.mark_unchanged();
        let mut work = Box::pin(async {
            match destination {
                Some(to) => {
                    self.stream(client, self.named(Target { host: to.ip().into(), port: to.port() }), None).await
                }
                None => self.proxy(client).await,
            }
        });
        let closed = loop {
            tokio::select! {
                biased;
                Ok(()) = policy.changed() => {}
                result = &mut work => return result,
            }
            let policy = self.policy();
            let forbidden = |claim: Claim| self.judge_by(&policy, &claim).err().map(|denial| (claim, denial));
            if let Some((claim, denial)) = self.claims().into_iter().find_map(forbidden) {
                break Decision::new(Verdict::Closed, &claim.attempt, policy.explain(&claim.attempt, &denial));
            }
        };
        drop(work);
        self.shared.overseer.record(closed).await.map_err(io::Error::other)
    }

    async fn proxy(&self, mut client: Client) -> io::Result<()> {
        let Some(ProxyRequest::Connect { authority, length }) = client.look(sniff::proxy_request).await? else {
            return web::serve(self, client, None, false).await;
        };
        client.ahead.advance(length);
        let checked = async {
            let target = Target::parse(&authority, 443).map_err(|bad| Refusal::new(StatusCode::BAD_REQUEST, bad))?;
            let attempt = Attempt::from(self.named(target));
            // This is the last moment at which a client can be told why, so the address is checked now.
            let inspect = self.judge(&attempt, false).await?.inspect;
            let route = if inspect { None } else { Some(self.route(&attempt, false).await?) };
            Ok((attempt.target, route))
        };
        match checked.await {
            Ok((target, route)) => {
                client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                self.stream(client, target, route).await
            }
            Err(Refusal { status, text }) => {
                let head = format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", text.len());
                client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}").as_bytes()).await
            }
        }
    }

    /// Serves a client that believes that it is connected to `target`.
    async fn stream(&self, mut client: Client, target: Target, mut route: Option<Route>) -> io::Result<()> {
        let attempt = Attempt::from(target.clone());
        let Permit { inspect, approval, .. } = self.policy().judge(&attempt, &self.around).unwrap_or_default();
        let patience = if inspect || matches!(target.port, 80 | 443) { OPENING_PATIENCE } else { SERVER_SPEAKS_FIRST };
        let mut upstream = None;
        let opening = match timeout(patience, client.look(sniff::opening)).await {
            Ok(opening) => opening?,
            Err(_) => {
                let dialled = self.dial_unread(&attempt, route.take()).await.inspect_err(|_| reset(&client))?;
                self.greet(&mut client, upstream.insert(dialled)).await?
            }
        };
        let opening = opening.unwrap_or(Opening::Other);
        match &opening {
            Opening::Http => {
                drop(upstream);
                let origin = Some(Origin { target, secure: false });
                // A request that may wait for somebody must be withdrawn as soon as its client may have left.
                if approval || self.shared.overseer.reviews_all() {
                    return web::serve(self, client, origin, false).await;
                }
                let gone = client.gone()?;
                return tokio::select! {
                    served = web::serve(self, client, origin, true) => served,
                    gone = gone => gone,
                };
            }
            Opening::Other if inspect && client.ahead.starts_with(http2::PREFACE) => {
                drop(upstream);
                return http2::serve(self, client, Origin { target, secure: false }).await;
            }
            Opening::Tls(name) if inspect && name.as_ref().is_none_or(|name| *name == target.host) => {
                drop(upstream);
                return self.terminate(client, target).await;
            }
            Opening::Tls(_) | Opening::Other => {}
        }
        let opened = async {
            if let Opening::Tls(name) = &opening {
                self.check_server_name(&attempt, name.as_ref(), inspect).await?;
            }
            match upstream {
                Some(upstream) => Ok(upstream),
                None => self.dial_unread(&attempt, route).await,
            }
        };
        match opened.await {
            Ok(mut upstream) => {
                crate::fence::Fenced(&mut upstream).write_all(&std::mem::take(&mut client.ahead)).await?;
                let relayed = relay::both_ways(&mut client.stream, &mut upstream, &client.line).await;
                relayed.inspect_err(|_| reset(&client))
            }
            Err(refusal) if refusal.status == StatusCode::FORBIDDEN && opening != Opening::Other => {
                client.write_all(&TLS_DENIED).await
            }
            Err(refusal) => {
                reset(&client);
                Err(refusal.into())
            }
        }
    }

    /// Passes on what the server says until the client has said enough to tell its protocol.
    async fn greet(&self, client: &mut Client, upstream: &mut TcpStream) -> io::Result<Option<Opening>> {
        let mut greeting = Vec::with_capacity(16 << 10);
        loop {
            greeting.clear();
            tokio::select! {
                opening = client.look(sniff::opening) => return opening,
                read = upstream.read_buf(&mut greeting) => if read? == 0 {
                    client.shutdown().await?;
                    return client.look(sniff::opening).await;
                },
            }
            client.write_all(&greeting).await?;
        }
    }

    async fn terminate(&self, client: Client, target: Target) -> io::Result<()> {
        let attempt = Attempt::from(target.clone());
        self.judge(&attempt, false).await?;
        let config = self.shared.outside.authority.stand_in_for(&target.host).map_err(io::Error::other)?;
        let origin = Origin { target, secure: true };
        match timeout(OPENING_PATIENCE, TlsAcceptor::from(config).accept(client)).await? {
            Ok(client) if client.get_ref().1.alpn_protocol() == Some(http2::ALPN) => {
                http2::serve(self, client, origin).await
            }
            Ok(client) => web::serve(self, client, Some(origin), false).await,
            Err(cause) => {
                let advice = format!("the client must speak HTTP and trust {}", crate::BUNDLE_PATH);
                Err(self.fail(&attempt, format!("TLS with the gateway failed ({cause}); {advice}")).await.into())
            }
        }
    }

    async fn check_server_name(&self, attempt: &Attempt, name: Option<&Host>, inspect: bool) -> Result<(), Refusal> {
        let policy = self.policy();
        let checked = policy.judge(attempt, &self.around).and_then(|_| policy.check_server_name(&attempt.target, name));
        match checked {
            Ok(()) if !inspect => Ok(()),
            other => Err(self.deny(attempt, &other.err().unwrap_or(Denial::OtherName(name.cloned()))).await),
        }
    }

    async fn dial_unread(&self, attempt: &Attempt, route: Option<Route>) -> Result<TcpStream, Refusal> {
        self.judge(attempt, true).await?;
        self.admit_unread(attempt).await?;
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

    /// Resolves the name of an attempt that was allowed, and keeps the addresses that are allowed too.
    pub(crate) async fn route(&self, attempt: &Attempt, plain_http: bool) -> Result<Route, Refusal> {
        let (outside, policy) = (&self.shared.outside, self.policy());
        let (addresses, proxy) =
            (outside.resolve(&attempt.target.host).await, outside.proxy(&attempt.target, plain_http));
        let (addresses, proxy) = match (addresses, proxy) {
            (Ok(addresses), proxy) => (addresses, proxy),
            // Behind a proxy, the host often cannot resolve public names at all.
            (Err(_), Some(proxy)) => return Ok(Route::Proxy(proxy)),
            (Err(cause), None) => return Err(self.fail(attempt, cause).await),
        };
        let check =
            |address: &IpAddr| policy.judge(&Attempt { address: Some(*address), ..attempt.clone() }, &self.around);
        let allowed: Vec<IpAddr> = addresses.iter().copied().filter(|address| check(address).is_ok()).collect();
        // A proxy chooses among the addresses itself, so all must be allowed. Its loopback is not the host's.
        let proxy = proxy.filter(|_| !allowed.iter().any(IpAddr::is_loopback));
        match addresses.iter().find_map(|address| check(address).err()) {
            Some(denial) if allowed.is_empty() || proxy.is_some() => Err(self.deny(attempt, &denial).await),
            _ => Ok(proxy.map_or(Route::Direct(allowed), Route::Proxy)),
        }
    }

    /// Judges by the present policy, and from now on holds the connection to `attempt` when that changes.
    pub(crate) async fn judge(&self, attempt: &Attempt, unread: bool) -> Result<Permit, Refusal> {
        let claim = Claim { attempt: attempt.clone(), unread };
        let judged = self.judge_by(&self.policy(), &claim);
        *lock(&self.claim) = judged.is_ok().then_some(claim);
        match judged {
            Ok(permit) => Ok(permit),
            Err(denial) => Err(self.deny(attempt, &denial).await),
        }
    }

    fn judge_by(&self, policy: &Policy, claim: &Claim) -> Result<Permit, Denial> {
        let permit = policy.judge(&claim.attempt, &self.around)?;
        if claim.unread && permit.inspect { Err(Denial::Unreadable) } else { Ok(permit) }
    }

    pub(crate) async fn admit_unread(&self, attempt: &Attempt) -> Result<(), Refusal> {
        match self.shared.overseer.admit_unread(&attempt.target).await {
            Ok(()) => Ok(()),
            Err(reason) => Err(self.refuse(attempt, StatusCode::FORBIDDEN, reason).await),
        }
    }

    pub(crate) async fn allow(&self, attempt: &Attempt) -> Result<(), Refusal> {
        let recorded = self.shared.overseer.record(Decision::new(Verdict::Allowed, attempt, "")).await;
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
        // The answer is no, whether or not that can be recorded.
        let _ = self.shared.overseer.record(decision).await;
        refusal
    }

    /// Puts the name back where the client used an address from the sandbox's DNS.
    pub(crate) fn named(&self, target: Target) -> Target {
        Target { host: lock(&self.shared.names).behind(target.host), port: target.port }
    }

    fn policy(&self) -> Arc<Policy> {
        self.shared.policy.borrow().clone()
    }
}

/// Makes the close an error for the client, which would take a plain one for the end of the data.
fn reset(client: &Client) {
    let _ = rustix::net::sockopt::set_socket_linger(&client.stream, Some(Duration::ZERO));
}
