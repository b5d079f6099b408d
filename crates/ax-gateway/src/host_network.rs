//! The host's side of every gateway: its resolver, its proxy, its trusted roots, and ax's certificate authority.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ax_core::egress::{Attempt, Host, IpNet, LocalNetwork, Policy, Rule, Target};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::authority::{Authority, HTTP2_ALPN, crypto_provider};
use crate::resolver;

/// The path inside a sandbox of the certificates from [`HostNetwork::bundle`].
pub const BUNDLE_PATH: &str = "/etc/ax/ca-bundle.crt";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_PROXY_HEAD: usize = 16 << 10;

pub struct Settings {
    /// A DNS server to ask in place of the system's resolver.
    pub nameserver: Option<SocketAddr>,
    /// Private networks that any user's rules may name.
    pub opened: Vec<IpNet>,
    /// The ports on which the ax server listens. No sandbox may reach them.
    pub server_ports: Vec<u16>,
    pub roots: Vec<CertificateDer<'static>>,
    pub proxies: Matcher,
}

impl Settings {
    /// Loads the trusted roots from the host, and the proxies from this process's environment. This blocks on file
    /// reads.
    pub fn of_host() -> Self {
        let (roots, proxies) = (rustls_native_certs::load_native_certs().certs, Matcher::from_env());
        Self { nameserver: None, opened: Vec::new(), server_ports: Vec::new(), roots, proxies }
    }
}

/// The host's network, which all gateways of a server share.
pub struct HostNetwork {
    settings: Settings,
    pub(crate) authority: Authority,
    bundle: String,
    tls: TlsConnector,
    tls_for_http2: TlsConnector,
}

/// A way to a target that the policy has allowed.
#[derive(Clone)]
pub(crate) enum Route {
    Direct(Vec<IpAddr>),
    Proxy(Intercept),
}

/// Why there is no route to a target.
pub(crate) enum RouteError {
    /// One of the target's addresses is not allowed. The text says why.
    Denied(String),
    Failed(io::Error),
}

impl HostNetwork {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let authority = Authority::new().map_err(io::Error::other)?;
        let trusted = [authority.certificate()].into_iter().chain(&settings.roots);
        let format = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        let bundle = trusted.map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), format));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(settings.roots.iter().cloned());
        let tls = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let [tls, tls_for_http2] = [b"http/1.1", HTTP2_ALPN].map(|protocol: &[u8]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = vec![protocol.into()];
            Arc::new(tls).into()
        });
        Ok(Self { bundle: bundle.collect(), settings, authority, tls, tls_for_http2 })
    }

    /// Returns ax's certificate authority and the host's roots as PEM, to be put at [`BUNDLE_PATH`].
    pub fn bundle(&self) -> &str {
        &self.bundle
    }

    /// Returns what the policy needs to know of this host. Network interfaces come and go, so they are listed on each
    /// call.
    pub(crate) fn local_network(&self) -> io::Result<LocalNetwork> {
        let own = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
        Ok(LocalNetwork { own, opened: self.settings.opened.clone(), server_ports: self.settings.server_ports.clone() })
    }

    pub(crate) async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        match host.address() {
            Some(address) => Ok(vec![address]),
            None => resolver::resolve(&host.bare(), self.settings.nameserver).await,
        }
    }

    /// Returns the proxy that the host's environment names for `target`, if any.
    pub(crate) fn proxy(&self, target: &Target, plain_http: bool) -> Option<Intercept> {
        let scheme = if plain_http { "http" } else { "https" };
        self.settings.proxies.intercept(&format!("{scheme}://{target}").parse().ok()?)
    }

    /// Returns the route for a request of the server's own, which may go wherever a rule that names `target` could.
    /// Only the addresses that were checked are dialled, so a later DNS answer changes nothing.
    pub(crate) async fn checked_route(&self, target: &Target, secure: bool, owner: bool) -> Result<Route, RouteError> {
        let rule = target.to_string().parse::<Rule>().map_err(|why| RouteError::Denied(why.to_string()))?;
        let policy = Policy { rules: vec![rule], owner, ..Policy::default() };
        let (addresses, proxy) = match (self.resolve(&target.host).await, self.proxy(target, !secure)) {
            (Err(_), Some(proxy)) => return Ok(Route::Proxy(proxy)),
            (addresses, proxy) => (addresses.map_err(RouteError::Failed)?, proxy),
        };
        let local_network = self.local_network().map_err(RouteError::Failed)?;
        for address in &addresses {
            let attempt = Attempt { address: Some(*address), ..target.clone().into() };
            policy
                .judge(&attempt, &local_network)
                .map_err(|denial| RouteError::Denied(policy.explain(&attempt, &denial)))?;
        }
        let proxy = proxy.filter(|_| !addresses.iter().any(IpAddr::is_loopback));
        Ok(proxy.map_or(Route::Direct(addresses), Route::Proxy))
    }

    pub(crate) async fn secure(&self, stream: TcpStream, host: &Host) -> io::Result<TlsStream<TcpStream>> {
        start_tls(&self.tls, stream, host).await
    }

    pub(crate) async fn secure_http2(&self, stream: TcpStream, host: &Host) -> io::Result<TlsStream<TcpStream>> {
        start_tls(&self.tls_for_http2, stream, host).await
    }
}

async fn start_tls(tls: &TlsConnector, stream: TcpStream, host: &Host) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(host.bare()).map_err(io::Error::other)?;
    timeout(CONNECT_TIMEOUT, tls.connect(name, stream)).await?
}

impl Route {
    /// Returns the first address to try, or `None` if a proxy chooses the address.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Direct(addresses) => addresses.first().copied(),
            Self::Proxy(_) => None,
        }
    }

    /// Narrows the route to the address that `stream` is connected to.
    pub(crate) fn narrowed_to(self, stream: &TcpStream) -> io::Result<Self> {
        Ok(if self.address().is_some() { Self::Direct(vec![stream.peer_addr()?.ip()]) } else { self })
    }

    /// Returns whether every address of `other`, a route to the same target, is also on this route.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Direct(ours), Self::Direct(theirs)) => theirs.iter().all(|address| ours.contains(address)),
            (ours, theirs) => ours.address().is_none() && theirs.address().is_none(),
        }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        matches!(self, Self::Direct(addresses) if addresses.iter().all(IpAddr::is_loopback))
    }

    /// Connects to the target or, if the route has one, to the proxy.
    pub(crate) async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        crate::fence::check()?;
        let connect = async {
            match self {
                Self::Direct(addresses) => first_to_answer(addresses, port).await,
                Self::Proxy(proxy) if proxy.uri().scheme_str() == Some("http") => {
                    let address =
                        format!("{}:{}", proxy.uri().host().unwrap_or(""), proxy.uri().port_u16().unwrap_or(80));
                    let stream = TcpStream::connect(&address).await;
                    stream.map_err(|cause| io::Error::other(format!("the host's proxy at {address}: {cause}")))
                }
                Self::Proxy(_) => {
                    Err(io::Error::other("the host's proxy is not an http:// one, the only kind ax uses"))
                }
            }
        };
        let stream = timeout(CONNECT_TIMEOUT, connect).await??;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Connects to the target, through a CONNECT tunnel if the route has a proxy.
    pub(crate) async fn tunnel(&self, target: &Target) -> io::Result<TcpStream> {
        let mut stream = self.dial(target.port).await?;
        if let Self::Proxy(proxy) = self {
            timeout(CONNECT_TIMEOUT, ask_for_tunnel(&mut stream, proxy, target)).await??;
        }
        Ok(stream)
    }
}

async fn first_to_answer(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let (mut waiting, mut tries) = (addresses.iter(), FuturesUnordered::new());
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        tries.extend(waiting.next().map(|address| TcpStream::connect((*address, port))));
        tokio::select! {
            tried = tries.next() => match tried {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

async fn ask_for_tunnel(stream: &mut TcpStream, proxy: &Intercept, target: &Target) -> io::Result<()> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
    if let Some(credentials) = proxy.basic_auth() {
        request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
    }
    stream.write_all(&[&request, &b"\r\n"[..]].concat()).await?;
    // The head is read byte by byte, because the bytes after it come from the target and must stay in the stream.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_HEAD {
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(io::Error::other)?;
    match response.code.unwrap_or_default() {
        200..300 => Ok(()),
        code => Err(io::Error::other(format!("the host's proxy answered {code}"))),
    }
}
