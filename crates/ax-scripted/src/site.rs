//! A web site on loopback, for what a sandbox reaches through its gateway. It answers for every `*.site.test`.
//!
//! | Path | Response |
//! |---|---|
//! | `/echo` | The `Authorization` header: in a header, and in the body a byte at a time. |
//! | `/gzip` | A body that claims to be compressed. |
//! | `/endless` | One line, and then nothing, for ever. |
//! | `/socket` | A WebSocket that sends the `Authorization` header, and then returns what it gets. |
//! | `/files/…` | What [`Site::put`] put there. |
//! | `/git/…` | The repositories of [`Site::serve_git`]. |
//! | any other | `hello` |

mod git;

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request, Response};
use futures::{StreamExt, stream};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

/// The site, which speaks both TLS and plain HTTP on one port.
pub struct Site {
    pub port: u16,
    /// The authority that signed the site's certificate.
    pub root: CertificateDer<'static>,
    pub root_pem: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    connections: usize,
    visits: Vec<Visit>,
    files: HashMap<String, Vec<u8>>,
    git: Option<(PathBuf, String)>,
}

#[derive(Debug, Clone)]
pub struct Visit {
    /// The method and the target, such as `GET /a?b`.
    pub line: String,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Site {
    pub fn start() -> Self {
        let (root, tls) = certify().expect("a certificate");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let port = listener.local_addr().expect("a bound socket").port();
        let site = Self { port, root: root.der().clone(), root_pem: root.pem(), state: Arc::default() };
        let state = site.state.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        thread::spawn(move || runtime.block_on(accept(listener, tls, state)));
        site
    }

    /// Serves `content` at `/files/PATH`.
    pub fn put(&self, path: &str, content: impl Into<Vec<u8>>) {
        lock(&self.state).files.insert(format!("/files/{path}"), content.into());
    }

    /// Serves the repositories in `folder` to clients whose `Authorization` header is `authorization`. An empty one
    /// means no header.
    pub fn serve_git(&self, folder: PathBuf, authorization: &str) {
        lock(&self.state).git = Some((folder, authorization.into()));
    }

    pub fn visits(&self) -> Vec<Visit> {
        lock(&self.state).visits.clone()
    }

    pub fn lines(&self) -> Vec<String> {
        self.visits().into_iter().map(|visit| visit.line).collect()
    }

    pub fn connections(&self) -> usize {
        lock(&self.state).connections
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("no panic")
}

fn certify() -> Result<(CertifiedIssuer<'static, KeyPair>, TlsAcceptor), Box<dyn std::error::Error>> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "site authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (root, key) = (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
    let leaf = CertificateParams::new(["*.site.test".into()])?.signed_by(&key, &root)?;
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let config = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config =
        config.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(vec![leaf.into()], key)?;
    Ok((root, Arc::new(config).into()))
}

async fn accept(listener: TcpListener, tls: TlsAcceptor, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (stream, tls, state) = (listener.accept().await?.0, tls.clone(), state.clone());
        lock(&state).connections += 1;
        tokio::spawn(async move {
            let mut first = [0];
            stream.peek(&mut first).await?;
            if first == [0x16] { serve(tls.accept(stream).await?, &state).await } else { serve(stream, &state).await }
        });
    }
}

async fn serve(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, state: &Mutex<State>) -> std::io::Result<()> {
    let service = service_fn(|request| respond(request, state));
    http1::Builder::new()
        .serve_connection(TokioIo::new(io), service)
        .with_upgrades()
        .await
        .map_err(std::io::Error::other)
}

async fn respond(mut request: Request<Incoming>, state: &Mutex<State>) -> axum::http::Result<Response<Body>> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (parts, body) = request.into_parts();
    let body = to_bytes(Body::new(body), usize::MAX).await.unwrap_or_default().into();
    let token = parts.headers.get("authorization").map(|value| value.as_bytes().to_vec()).unwrap_or_default();
    let visit = Visit { line: format!("{} {}", parts.method, parts.uri), headers: parts.headers, body };
    lock(state).visits.push(visit.clone());
    let response = Response::builder();
    match parts.uri.path() {
        "/echo" => {
            let bytes = stream::iter(token.clone()).map(|byte| Ok::<_, Infallible>(vec![byte]));
            response.header("x-echo", token).body(Body::from_stream(bytes))
        }
        "/gzip" => response.header("content-encoding", "gzip").body(token.into()),
        "/endless" => {
            response.body(Body::from_stream(stream::iter([Ok::<_, Infallible>("begun\n")]).chain(stream::pending())))
        }
        "/socket" => {
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.map_err(std::io::Error::other)?));
                to.write_all(&[&[0x81, token.len().try_into().expect("a short token")], &token[..]].concat()).await?;
                tokio::io::copy(&mut from, &mut to).await
            });
            response.status(101).header("upgrade", "websocket").header("connection", "upgrade").body(Body::empty())
        }
        path if path.starts_with("/files/") => match lock(state).files.get(path) {
            Some(content) => response.body(content.clone().into()),
            None => response.status(404).body(Body::empty()),
        },
        path if path.starts_with("/git/") => match lock(state).git.clone() {
            Some((folder, wanted)) if token == wanted.as_bytes() => git::respond(&folder, &visit),
            _ => response.status(401).header("www-authenticate", "Basic realm=git").body(Body::empty()),
        },
        _ => response.body("hello".into()),
    }
}
