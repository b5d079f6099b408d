//! Plain HTTP to the server, for the protocols beside gRPC.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use ax_config::home::Home;
use axum::body::Body;
use axum::http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::proxy::Dialer;
use super::remote::{Bearer, CONNECT_TIMEOUT};
use super::{Address, Client, Server};

enum Route {
    Local(Home),
    Remote(Address, Option<TlsConnector>),
}

/// Unlike a [`Client`], this can be used from any task, and it starts no server.
pub(crate) struct Http {
    route: Route,
    bearer: Bearer,
    idle: Arc<Mutex<Vec<SendRequest<Body>>>>,
}

pub(crate) struct Connection {
    sender: SendRequest<Body>,
    idle: Arc<Mutex<Vec<SendRequest<Body>>>>,
}

impl Http {
    pub(crate) fn new(client: &Client) -> Result<Self> {
        let (route, bearer) = match &client.server {
            Server::Local(home) => (Route::Local(home.clone()), Bearer::default()),
            Server::Remote(remote) => {
                remote.check()?;
                let mut tls = matches!(remote.server, Address::Tls(_)).then(|| remote.access.tls()).transpose()?;
                tls.iter_mut().for_each(|tls| tls.alpn_protocols.clear());
                let tls = tls.map(|tls| Arc::new(tls).into());
                (Route::Remote(remote.server.clone(), tls), Bearer::new(&remote.access)?)
            }
        };
        Ok(Self { route, bearer, idle: Arc::default() })
    }

    /// The value of `Authorization`, if the user has a token.
    pub(crate) fn authorization(&self) -> Result<Option<HeaderValue>> {
        Ok(self.bearer.header()?.map(|header| HeaderValue::from_bytes(header.as_bytes())).transpose()?)
    }

    /// Returns an idle connection, or else a new one.
    pub(crate) async fn connect(&self) -> io::Result<Connection> {
        let take = || self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let sender = match std::iter::from_fn(take).find(SendRequest::is_ready) {
            Some(sender) => sender,
            None => tokio::time::timeout(CONNECT_TIMEOUT, self.dial()).await??,
        };
        Ok(Connection { sender, idle: self.idle.clone() })
    }

    async fn dial(&self) -> io::Result<SendRequest<Body>> {
        let (address, tls) = match &self.route {
            Route::Local(home) => {
                let socket = home.with_socket(|path| std::os::unix::net::UnixStream::connect(path))?;
                return greet(socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket))?).await;
            }
            Route::Remote(Address::Unix(path), _) => return greet(UnixStream::connect(path).await?).await,
            Route::Remote(Address::Tcp(address) | Address::Tls(address), tls) => (address, tls),
        };
        let Some(tls) = tls else {
            let stream = TcpStream::connect(address).await?;
            return greet(stream.set_nodelay(true).map(|()| stream)?).await;
        };
        let stream = Dialer::new(address).map_err(io::Error::other)?.dial().await?;
        let host = address.rsplit_once(':').unwrap_or_default().0.trim_matches(['[', ']']);
        greet(tls.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream).await?).await
    }
}

async fn greet(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<SendRequest<Body>> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

impl Connection {
    /// The connection is used again once the response has been read.
    pub(crate) async fn send(self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        let Self { mut sender, idle } = self;
        let response = sender.send_request(request).await;
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                idle.lock().unwrap_or_else(PoisonError::into_inner).push(sender);
            }
        });
        response
    }
}
