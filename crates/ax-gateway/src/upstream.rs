//! HTTP connections from the gateway to servers outside the sandbox.

use std::{fmt, io};

use ax_core::egress::Target;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::body::Body;
use crate::fence::Fenced;
use crate::host_network::{HostNetwork, Route};
use crate::refusal::Refusal;

pub(crate) const MAX_BUFFER: usize = 128 << 10;
pub(crate) const MAX_HEADERS: usize = 1000;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Origin {
    pub(crate) target: Target,
    pub(crate) secure: bool,
}

impl Origin {
    pub(crate) fn default_port(secure: bool) -> u16 {
        if secure { 443 } else { 80 }
    }

    /// Returns the host and the port as a `Host` header spells them.
    pub(crate) fn authority(&self) -> String {
        let Target { host, port } = &self.target;
        if *port == Self::default_port(self.secure) { host.to_string() } else { self.target.to_string() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.secure { "https" } else { "http" }, self.authority())
    }
}

/// An HTTP/1 connection to a server, and the task that drives it.
pub(crate) type Http1Connection = (http1::SendRequest<Body>, AbortOnDropHandle<hyper::Result<()>>);

/// Opens an HTTP/1 connection to `origin`. Also returns `route`, narrowed to the address that answered.
pub(crate) async fn connect(
    network: &HostNetwork,
    origin: &Origin,
    route: Route,
) -> io::Result<(Route, Http1Connection)> {
    let Origin { target, secure } = origin;
    let stream = if *secure { route.tunnel(target).await? } else { route.dial(target.port).await? };
    let route = route.narrowed_to(&stream)?;
    let link = match secure {
        true => handshake(network.secure(stream, &target.host).await?).await,
        false => handshake(stream).await,
    };
    Ok((route, link.map_err(io::Error::other)?))
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> hyper::Result<Http1Connection> {
    let mut client = http1::Builder::new();
    let (sender, driver) = client
        .max_buf_size(MAX_BUFFER)
        .max_headers(MAX_HEADERS)
        .preserve_header_case(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .handshake(TokioIo::new(Fenced(stream)))
        .await?;
    Ok((sender, AbortOnDropHandle::new(tokio::spawn(driver.with_upgrades()))))
}

/// Sets the request's target and `Host` header to the origin and the path that the policy checked.
pub(crate) fn set_target(parts: &mut Parts, origin: &Origin, route: &Route, path: &str) -> Result<(), Refusal> {
    parts.version = Version::HTTP_11;
    // The client's spelling of the host is kept if it is equivalent, because a request signature may cover it.
    let spellings = [origin.authority(), origin.target.to_string()];
    let is_same =
        |host: &&HeaderValue| spellings.iter().any(|ours| ours.as_bytes().eq_ignore_ascii_case(host.as_bytes()));
    let host = parts.headers.get(HOST).filter(is_same).cloned();
    parts.headers.insert(HOST, host.map_or_else(|| origin.authority().try_into(), Ok).map_err(Refusal::bad_request)?);
    parts.uri = match route {
        Route::Proxy(proxy) if !origin.secure => {
            parts.headers.extend(proxy.basic_auth().map(|credentials| (PROXY_AUTHORIZATION, credentials.clone())));
            format!("{origin}{path}").parse()
        }
        _ => path.parse(),
    }
    .map_err(Refusal::bad_request)?;
    Ok(())
}

/// A shared HTTP/2 connection to a server, with the route that it took. It closes once this value and all its streams
/// are dropped.
#[derive(Default)]
pub(crate) struct Http2Upstream(Mutex<Option<(Route, http2::SendRequest<Body>)>>);

impl Http2Upstream {
    pub(crate) async fn route(&self) -> Option<Route> {
        self.0.lock().await.as_ref().filter(|(_, sender)| !sender.is_closed()).map(|(route, _)| route.clone())
    }

    /// Sends `request` along `route`, which the policy has allowed for it. The open connection is reused if it lies on
    /// that route.
    pub(crate) async fn send(
        &self,
        network: &HostNetwork,
        origin: &Origin,
        route: Route,
        request: Request<Body>,
    ) -> io::Result<Response<Incoming>> {
        let mut open = self.0.lock().await;
        let mut sender = match open.as_ref().filter(|(taken, sender)| route.includes(taken) && !sender.is_closed()) {
            Some((_, sender)) => sender.clone(),
            None => {
                let stream = route.tunnel(&origin.target).await?;
                let route = route.narrowed_to(&stream)?;
                let sender = match origin.secure {
                    true => handshake_http2(network.secure_http2(stream, &origin.target.host).await?).await,
                    false => handshake_http2(stream).await,
                };
                open.insert((route, sender.map_err(io::Error::other)?)).1.clone()
            }
        };
        drop(open);
        sender.send_request(request).await.map_err(io::Error::other)
    }
}

async fn handshake_http2(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> hyper::Result<http2::SendRequest<Body>> {
    let (sender, driver) = http2::handshake(TokioExecutor::new(), TokioIo::new(Fenced(stream))).await?;
    tokio::spawn(driver);
    Ok(sender)
}
