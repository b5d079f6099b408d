//! The Unix socket and the port, and who is taken to be calling on each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, bail};
use ax_api::home::Home;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio_util::task::TaskTracker;
use tower::Layer;

use crate::api;
use crate::caller::Caller;
use crate::server::Server;

pub(crate) struct Listeners {
    socket: UnixListener,
    ports: Vec<TcpListener>,
}

impl Listeners {
    /// The caller holds the server's lock, so a socket that is there is stale.
    pub(crate) async fn bind(home: &Home, address: Option<&str>) -> anyhow::Result<Self> {
        let ports = match address {
            Some(address) => bind_loopback(address).await.with_context(|| format!("cannot listen on {address}"))?,
            None => Vec::new(),
        };
        let path = home.socket();
        let _ = std::fs::remove_file(&path);
        let socket = home
            .with_socket(|short| UnixListener::bind(short))
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        Ok(Self { socket, ports })
    }

    pub(crate) fn address(&self) -> Option<String> {
        Some(self.ports.first()?.local_addr().ok()?.to_string())
    }

    /// Accepts connections from now on, and returns the set of those that are open.
    pub(crate) fn serve(self, server: &'static Server) -> anyhow::Result<TaskTracker> {
        let acceptor = Acceptor { server, router: api::router(server)?, connections: TaskTracker::new() };
        match self.address() {
            Some(address) => tracing::info!(
                "listening on {address}, on loopback only because no authentication is configured; \
                 whoever connects there is admitted as an ordinary user"
            ),
            None => tracing::info!("listening on {}", server.home.socket().display()),
        }
        for port in self.ports {
            tokio::spawn(acceptor.clone().run(port, async |port| {
                let (stream, _) = port.accept().await?;
                stream.set_nodelay(true)?;
                Ok((stream, Caller::User))
            }));
        }
        tokio::spawn(acceptor.clone().run(self.socket, async |socket| {
            let (stream, _) = socket.accept().await?;
            let own = stream.peer_cred()?.uid() == rustix::process::getuid().as_raw();
            Ok((stream, if own { Caller::Owner } else { Caller::User }))
        }));
        Ok(acceptor.connections)
    }
}

#[derive(Clone)]
struct Acceptor {
    server: &'static Server,
    router: axum::Router,
    connections: TaskTracker,
}

impl Acceptor {
    async fn run<L, S>(self, listener: L, accept: impl AsyncFn(&L) -> std::io::Result<(S, Caller)>)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        while let Some(accepted) = self.server.stopping.run_until_cancelled(accept(&listener)).await {
            match accepted {
                Ok((stream, caller)) => drop(self.connections.spawn(self.clone().converse(stream, caller))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, caller: Caller) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        // Input that a command does not read fills its own stream's window, and must leave room for a cancel.
        builder
            .http2()
            .initial_stream_window_size(1 << 20)
            .initial_connection_window_size(8 << 20)
            .max_concurrent_streams(None);
        let service = TowerToHyperService::new(axum::Extension(caller).layer(self.router));
        let mut connection = std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
        // How a client hangs up is its own affair.
        if self.server.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

async fn bind_loopback(address: &str) -> anyhow::Result<Vec<TcpListener>> {
    let (host, port) = address.rsplit_once(':').context("an address is :PORT or HOST:PORT")?;
    let port: u16 = port.parse().context("an address is :PORT or HOST:PORT")?;
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) if ip.is_loopback() => return Ok(vec![TcpListener::bind(SocketAddr::new(ip, port)).await?]),
        Ok(ip) if ip.is_unspecified() => {}
        Err(_) if matches!(host, "" | "localhost") => {}
        _ => bail!(
            "without authentication the server listens on loopback only; use :{port}, and reach it through a tunnel"
        ),
    }
    let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    // Clients that are told "localhost" often try IPv6 first, where the host has it.
    let second = TcpListener::bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port())).await;
    Ok([first].into_iter().chain(second).collect())
}
