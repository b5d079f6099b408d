//! Finds out where a connection from the sandbox leads and which protocol it speaks, and serves it accordingly.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ax_core::egress::{Attempt, Permit, Target};
use bytes::Buf;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::authority::HTTP2_ALPN;
use crate::client::Client;
use crate::connection::Connection;
use crate::fence::Fenced;
use crate::host_network::{BUNDLE_PATH, Route};
use crate::refusal::Refusal;
use crate::sniff::{self, Protocol, ProxyRequest};
use crate::upstream::Origin;
use crate::{http1, http2, relay};

/// A client that is silent for this long is assumed to wait for the server's greeting, as in SMTP. What it sends later
/// is still checked.
const SERVER_SPEAKS_FIRST: Duration = Duration::from_millis(100);
/// The longer wait for a client's first bytes, used where only HTTP or TLS is allowed or expected.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(10);
/// A TLS record with the fatal alert `access_denied`.
const TLS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// Serves one connection. `destination` is where a redirected client meant to connect, and `None` on the proxy's port.
pub(crate) async fn serve(connection: Connection, client: Client, destination: Option<SocketAddr>) -> io::Result<()> {
    let work = Box::pin(async {
        let Some(to) = destination else { return serve_proxy(&connection, client).await };
        let target = connection.restore_name(Target { host: to.ip().into(), port: to.port() });
        serve_target(&connection, client, target, None).await
    });
    connection.while_allowed(work).await
}

async fn serve_proxy(connection: &Connection, mut client: Client) -> io::Result<()> {
    let Some(ProxyRequest::Connect { authority, length }) = client.peek(sniff::proxy_request).await? else {
        return http1::serve(connection, client, None, false).await;
    };
    client.buffered.advance(length);
    let checked = async {
        let target = Target::parse(&authority, 443).map_err(Refusal::bad_request)?;
        let attempt = Attempt::from(connection.restore_name(target));
        // After the reply to CONNECT the client can no longer be given a reason, so the address is checked now.
        let inspect = connection.judge(&attempt, false).await?.inspect;
        let route = if inspect { None } else { Some(connection.route(&attempt, false).await?) };
        Ok((attempt.target, route))
    };
    match checked.await {
        Ok((target, route)) => {
            client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
            serve_target(connection, client, target, route).await
        }
        Err(Refusal { status, text }) => {
            let head = format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", text.len());
            client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}").as_bytes()).await
        }
    }
}

/// Serves a client that believes it is connected to `target`. `route` is set if the target's addresses were already
/// checked.
async fn serve_target(
    connection: &Connection,
    mut client: Client,
    target: Target,
    mut route: Option<Route>,
) -> io::Result<()> {
    let attempt = Attempt::from(target.clone());
    let Permit { inspect, approval, .. } = connection.preview(&attempt);
    let time_limit = if inspect || matches!(target.port, 80 | 443) { FIRST_BYTES_TIMEOUT } else { SERVER_SPEAKS_FIRST };
    let mut upstream = None;
    let protocol = match timeout(time_limit, client.peek(sniff::protocol)).await {
        Ok(protocol) => protocol?,
        Err(_) => {
            let dialled = connection.dial_opaque(&attempt, route.take()).await.inspect_err(|_| reset(&client))?;
            relay_greeting(&mut client, upstream.insert(dialled)).await?
        }
    };
    let protocol = protocol.unwrap_or(Protocol::Other);
    match &protocol {
        Protocol::Http => {
            drop(upstream);
            let origin = Some(Origin { target, secure: false });
            // A request that may wait for an approval must be withdrawn as soon as its client may have left, so
            // half-closing is not supported for it.
            if approval || connection.shared.hooks.reviews_all() {
                return http1::serve(connection, client, origin, false).await;
            }
            let gone = client.gone()?;
            return tokio::select! {
                served = http1::serve(connection, client, origin, true) => served,
                gone = gone => gone,
            };
        }
        Protocol::Other if inspect && client.buffered.starts_with(http2::PREFACE) => {
            drop(upstream);
            return http2::serve(connection, client, Origin { target, secure: false }).await;
        }
        Protocol::Tls(name) if inspect && name.as_ref().is_none_or(|name| *name == target.host) => {
            drop(upstream);
            return terminate_tls(connection, client, target).await;
        }
        Protocol::Tls(_) | Protocol::Other => {}
    }
    let opened = async {
        if let Protocol::Tls(name) = &protocol {
            connection.check_server_name(&attempt, name.as_ref(), inspect).await?;
        }
        match upstream {
            Some(upstream) => Ok(upstream),
            None => connection.dial_opaque(&attempt, route).await,
        }
    };
    match opened.await {
        Ok(mut upstream) => {
            Fenced(&mut upstream).write_all(&std::mem::take(&mut client.buffered)).await?;
            let relayed = relay::both_ways(&mut client.stream, &mut upstream, &client.activity).await;
            relayed.inspect_err(|_| reset(&client))
        }
        Err(refusal) if refusal.status == StatusCode::FORBIDDEN && protocol != Protocol::Other => {
            client.write_all(&TLS_DENIED).await
        }
        Err(refusal) => {
            reset(&client);
            Err(refusal.into())
        }
    }
}

/// Relays the server's greeting to the client until the client has sent enough to identify its protocol.
async fn relay_greeting(client: &mut Client, upstream: &mut TcpStream) -> io::Result<Option<Protocol>> {
    let mut greeting = Vec::with_capacity(16 << 10);
    loop {
        greeting.clear();
        tokio::select! {
            protocol = client.peek(sniff::protocol) => return protocol,
            read = upstream.read_buf(&mut greeting) => if read? == 0 {
                client.shutdown().await?;
                return client.peek(sniff::protocol).await;
            },
        }
        client.write_all(&greeting).await?;
    }
}

async fn terminate_tls(connection: &Connection, client: Client, target: Target) -> io::Result<()> {
    let attempt = Attempt::from(target.clone());
    connection.judge(&attempt, false).await?;
    let config = connection.shared.network.authority.server_config_for(&target.host).map_err(io::Error::other)?;
    let origin = Origin { target, secure: true };
    match timeout(FIRST_BYTES_TIMEOUT, TlsAcceptor::from(config).accept(client)).await? {
        Ok(client) if client.get_ref().1.alpn_protocol() == Some(HTTP2_ALPN) => {
            http2::serve(connection, client, origin).await
        }
        Ok(client) => http1::serve(connection, client, Some(origin), false).await,
        Err(cause) => {
            let advice = format!("the client must speak HTTP and trust {BUNDLE_PATH}");
            Err(connection.fail(&attempt, format!("TLS with the gateway failed ({cause}); {advice}")).await.into())
        }
    }
}

/// Makes the socket close with a reset. The client would mistake an orderly close for the end of the data.
fn reset(client: &Client) {
    let _ = rustix::net::sockopt::set_socket_linger(&client.stream, Some(Duration::ZERO));
}
