//! Forwards an inbound HTTP request to a program in a sandbox, and streams the response back.

use std::io;

use bytes::Bytes;
use http::header::{HOST, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Body;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::body::with_guard;
use crate::headers::remove_hop_by_hop;

/// Sends `request` over `stream`, as HTTP/2 if `http2` is set and otherwise as HTTP/1.1. `guard` is dropped when the
/// response has ended or, after a protocol upgrade, when the connection has.
pub async fn forward<B>(
    mut request: Request<B>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    http2: bool,
    guard: impl Send + 'static,
) -> io::Result<Response<UnsyncBoxBody<Bytes, hyper::Error>>>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Unpin + 'static,
{
    let http2 = http2 && !request.headers().contains_key(UPGRADE);
    let (stream, client) = (TokioIo::new(stream), hyper::upgrade::on(&mut request));
    convert(&mut request, http2).map_err(io::Error::other)?;
    let sent = async {
        if http2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        } else {
            let (mut sender, connection) = http1::handshake(stream).await?;
            tokio::spawn(connection.with_upgrades());
            sender.send_request(request).await
        }
    };
    let mut response = sent.await.map_err(io::Error::other)?;
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    remove_hop_by_hop(response.headers_mut(), |_| switches);
    *response.version_mut() = Version::default();
    if switches {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (_guard, (client, server)) = (guard, tokio::try_join!(client, server).map_err(io::Error::other)?);
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await
        });
        return Ok(response.map(BodyExt::boxed_unsync));
    }
    Ok(with_guard(response, guard))
}

/// Rewrites the request for the chosen HTTP version. The host that the client named is kept: in the URI for HTTP/2, and
/// in `Host` for HTTP/1.1.
fn convert<B>(request: &mut Request<B>, http2: bool) -> Result<(), http::Error> {
    // After an upgrade to HTTP/2, later requests would bypass the router, whichever Task they name.
    remove_hop_by_hop(request.headers_mut(), |protocol| protocol != "h2c");
    let host = match (request.uri().authority(), request.headers().get(HOST)) {
        (Some(authority), _) => authority.clone(),
        (None, Some(host)) => Authority::try_from(host.as_bytes())?,
        (None, None) => Authority::from_static("localhost"),
    };
    let uri = Uri::builder().path_and_query(request.uri().path_and_query().map_or("/", |path| path.as_str()));
    if http2 {
        request.headers_mut().remove(HOST);
        (*request.uri_mut(), *request.version_mut()) =
            (uri.scheme(Scheme::HTTP).authority(host).build()?, Version::HTTP_2);
    } else {
        request.headers_mut().insert(HOST, HeaderValue::try_from(host.as_str())?);
        (*request.uri_mut(), *request.version_mut()) = (uri.build()?, Version::HTTP_11);
    }
    Ok(())
}
