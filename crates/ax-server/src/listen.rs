//! Listens on the Unix socket and the port, and identifies the peer of each connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use ax_config::Config;
use ax_config::home::Home;
use ax_web::loopback;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio_util::task::TaskTracker;
use tower::Layer;

use crate::auth::{self, Gatekeeper, Guard, Peer};
use crate::cluster::routing::only_probes;
use crate::connection;
use ax_core::worker::Role;
use ax_engine::node::Node;
use ax_engine::settings::Settings;
use tokio_util::sync::CancellationToken;

/// The time limit for a client's TLS handshake.
const HANDSHAKE: Duration = Duration::from_secs(10);

pub(crate) struct Listeners {
    socket: UnixListener,
    ports: Vec<TcpListener>,
    /// Whether a server without authentication admits everybody who reaches its port.
    insecure: bool,
}

impl Listeners {
    /// The caller holds the server's lock, so a socket that is there is stale.
    pub(crate) async fn bind(
        home: &Home,
        address: Option<&str>,
        config: &Config,
        insecure: bool,
    ) -> anyhow::Result<Self> {
        let lacking = match (&config.auth, &config.tls) {
            _ if insecure => None,
            (None, _) => Some("authentication"),
            (_, None) => Some("TLS"),
            _ => None,
        };
        let ports = match address {
            Some(address) => bind(address, lacking).await.with_context(|| format!("cannot listen on {address}"))?,
            None => Vec::new(),
        };
        let path = home.socket();
        let _ = std::fs::remove_file(&path);
        let socket = home
            .with_socket(|short| UnixListener::bind(short))
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        Ok(Self { socket, ports, insecure })
    }

    pub(crate) fn address(&self) -> Option<String> {
        Some(self.ports.first()?.local_addr().ok()?.to_string())
    }

    /// Accepts connections from now on, and returns the set of those that are open.
    pub(crate) fn serve(self, guard: &Guard, api: axum::Router, settings: &Settings, node: &Node) -> TaskTracker {
        let (gatekeeper, stopping) = (guard.gatekeeper.clone(), node.stopping.clone());
        let acceptor = Acceptor {
            gatekeeper,
            stopping,
            router: guard.protect(api),
            is_port: false,
            connections: TaskTracker::new(),
        };
        self.announce(settings);
        tokio::spawn(guard.gatekeeper.clone().look_for_edits());
        let insecure = self.insecure;
        for port in self.ports {
            let (mut router, gatekeeper) = (acceptor.router.clone(), guard.gatekeeper.clone());
            if node.role == Role::Worker {
                router = router.layer(axum::middleware::from_fn(only_probes));
            }
            tokio::spawn(Acceptor { router, is_port: true, ..acceptor.clone() }.run(port, async move |port| {
                let (stream, from) = port.accept().await?;
                stream.set_nodelay(true)?;
                let is_checked = !insecure && gatekeeper.policy().auth.is_none();
                let is_other_user = is_checked && !loopback::is_own_user(stream.local_addr()?, from)?;
                Ok((stream, Peer { is_other_user, ..Peer::default() }))
            }));
        }
        tokio::spawn(acceptor.clone().run(self.socket, async |socket| {
            let (stream, _) = socket.accept().await?;
            let is_owner = stream.peer_cred()?.uid() == rustix::process::getuid().as_raw();
            Ok((stream, Peer { is_owner, ..Peer::default() }))
        }));
        acceptor.connections
    }

    fn announce(&self, settings: &Settings) {
        let Some(address) = self.ports.first().and_then(|port| port.local_addr().ok()) else {
            return tracing::info!("listening on {}", settings.home.socket().display());
        };
        let config = settings.config();
        let tls = if config.tls.is_some() { "with TLS" } else { "without TLS" };
        match (&config.auth, self.insecure) {
            (None, false) => tracing::info!(
                "listening on {address}, on loopback only because no authentication is configured; \
                 the port is for this user alone, who is admitted there as an ordinary user"
            ),
            (None, true) => tracing::warn!(
                "listening on {address}, {tls} and without authentication; \
                 whoever connects there is admitted as an ordinary user, and can run commands"
            ),
            (Some(_), _) => tracing::info!("listening on {address}, {tls}, for callers who authenticate"),
        }
    }
}

#[derive(Clone)]
struct Acceptor {
    gatekeeper: Arc<Gatekeeper>,
    stopping: CancellationToken,
    router: axum::Router,
    /// Only the port speaks TLS.
    is_port: bool,
    connections: TaskTracker,
}

impl Acceptor {
    async fn run<L, S>(self, listener: L, accept: impl AsyncFn(&L) -> std::io::Result<(S, Peer)>)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        while let Some(accepted) = self.stopping.run_until_cancelled(accept(&listener)).await {
            match accepted {
                Ok((stream, peer)) => drop(self.connections.spawn(self.clone().greet(stream, peer))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn greet(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, peer: Peer) {
        let identity = self.gatekeeper.policy().identity.clone();
        let Some(identity) = identity.filter(|_| self.is_port) else {
            return self.converse(stream, peer).await;
        };
        match tokio::time::timeout(HANDSHAKE, identity.acceptor.accept(stream)).await {
            Ok(Ok(stream)) => {
                let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                let subjects = certificate.map(auth::tls::subjects).unwrap_or_default().into();
                self.converse(stream, Peer { subjects, ..peer }).await;
            }
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                tracing::info!("a TLS handshake failed: {error}");
            }
            // Other failures are not worth logging. A probe that only connects causes one.
            _ => {}
        }
    }

    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, peer: Peer) {
        let stream = peer.standings.watch(stream, self.gatekeeper);
        connection::serve(&self.stopping, stream, axum::Extension(peer).layer(self.router)).await;
    }
}

/// Binds the port. If the server is `lacking` authentication or TLS, only loopback is allowed.
async fn bind(address: &str, lacking: Option<&str>) -> anyhow::Result<Vec<TcpListener>> {
    let (host, port) = address.rsplit_once(':').context("an address is :PORT or HOST:PORT")?;
    let (host, port) =
        (host.trim_matches(['[', ']']), port.parse::<u16>().context("an address is :PORT or HOST:PORT")?);
    match (host, lacking) {
        ("localhost", _) | ("", Some(_)) => {}
        ("", None) => {
            let everywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
            return Ok(vec![TcpListener::bind(&everywhere[..]).await?]);
        }
        (_, Some(lacking)) if !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) => bail!(
            "without {lacking} the server listens on loopback only; use :{port}, set auth and server.tls in ax.yaml, \
             or pass --insecure"
        ),
        _ => return Ok(vec![TcpListener::bind((host, port)).await?]),
    }
    let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    // Clients that are told "localhost" often try IPv6 first, where the host has it.
    let second = TcpListener::bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port())).await;
    Ok([first].into_iter().chain(second).collect())
}
