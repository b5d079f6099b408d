//! Serves a client that speaks only HTTP/2, as gRPC's do. Its requests come at once, and share a connection upstream.

use std::io;
use std::sync::Arc;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;

use crate::body::{self, Body};
use crate::connection::Connection;
use crate::exchange::Exchanges;
use crate::fence::Fenced;
use crate::outside::{Outside, Route};
use crate::web::Origin;

/// How a connection without TLS starts.
pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0";
pub(crate) const ALPN: &[u8] = b"h2";
/// More requests wait in the client.
const MAX_STREAMS: u32 = 100;

pub(crate) async fn serve(
    connection: &Connection,
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    origin: Origin,
) -> io::Result<()> {
    let upstream = Arc::new(Upstream::default());
    let service = service_fn(|request: Request<Incoming>| {
        let (stream, origin, upstream) = (connection.open_stream(), origin.clone(), upstream.clone());
        async move {
            let response = Exchanges::multiplexed(&stream, origin, &upstream).forward(request).await;
            let response = response.unwrap_or_else(|refusal| body::fallible(body::refusal(refusal)));
            // The stream is held to the rules for as long as its response lasts.
            let keep_stream = move |frame| {
                let _ = &stream;
                frame
            };
            io::Result::Ok(response.map(|body| body.map_frame(keep_stream).boxed_unsync()))
        }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.max_concurrent_streams(MAX_STREAMS).auto_date_header(false);
    server.serve_connection(TokioIo::new(client), service).await.map_err(io::Error::other)
}

/// The connection to the server, with the route that it took. It closes once this and all its streams are dropped.
#[derive(Default)]
pub(crate) struct Upstream(Mutex<Option<(Route, SendRequest<Body>)>>);

impl Upstream {
    pub(crate) async fn route(&self) -> Option<Route> {
        self.0.lock().await.as_ref().filter(|(_, sender)| !sender.is_closed()).map(|(route, _)| route.clone())
    }

    /// Connects, unless the open connection took `route`, which is the one that was judged for this request.
    pub(crate) async fn send(
        &self,
        outside: &Outside,
        origin: &Origin,
        route: Route,
        request: Request<Body>,
    ) -> io::Result<Response<Incoming>> {
        let mut open = self.0.lock().await;
        let mut sender = match open.as_ref().filter(|(taken, sender)| route.includes(taken) && !sender.is_closed()) {
            Some((_, sender)) => sender.clone(),
            None => {
                let stream = route.tunnel(&origin.target).await?;
                let route = route.taken_by(&stream)?;
                let sender = match origin.secure {
                    true => open_over(outside.secure_http2(stream, &origin.target.host).await?).await,
                    false => open_over(stream).await,
                };
                open.insert((route, sender.map_err(io::Error::other)?)).1.clone()
            }
        };
        drop(open);
        sender.send_request(request).await.map_err(io::Error::other)
    }
}

async fn open_over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> hyper::Result<SendRequest<Body>> {
    let (sender, driver) = handshake(TokioExecutor::new(), TokioIo::new(Fenced(stream))).await?;
    tokio::spawn(driver);
    Ok(sender)
}
