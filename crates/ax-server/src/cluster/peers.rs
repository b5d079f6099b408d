//! Connections between servers. Both ends present a certificate from a CA that is derived from the cluster's key.
//!
//! A connection serves one request, and starts by naming the caller. So no header carries a caller, and a dead or
//! stalled server is detected while the request can still be sent elsewhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ax_core::access::Principal;
use ax_proto::v1::MAX_FRAME_BYTES;
use ax_proto::v1::ax_client::AxClient;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::Extensions;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};

use super::keyring::Keyring;
use super::keys::ClusterKey;
use super::{Cluster, ServerId, host_name};
use crate::{connection, wire};
use ax_engine::actor;
use ax_engine::caller::Caller;
use ax_engine::error::{Error, Result};

const HANDSHAKE: Duration = Duration::from_secs(3);
const BUFFER: usize = 256 << 10;
const LONGEST_CALLER: u64 = 1 << 20;
/// What PKCS #8 has in front of the seed of an Ed25519 key.
const ED25519: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub(super) struct Peers {
    /// The address at which other servers reach this one.
    pub(super) address: String,
    listener: Mutex<Option<TcpListener>>,
    /// Replaced when the cluster's keys change.
    tls: Arc<Mutex<(TlsAcceptor, TlsConnector)>>,
    pub(super) keyring: Mutex<Arc<Keyring>>,
}

/// The caller on whose behalf one server asks another. The first server has already authorized the request.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ForwardedCaller {
    is_owner: bool,
    /// Set if the cluster has authentication.
    principal: Option<Arc<Principal>>,
    /// How many servers have passed the request on.
    pub(super) hops: u8,
}

impl ForwardedCaller {
    pub(super) fn new(caller: Caller) -> Self {
        Self { is_owner: caller == Caller::Owner, principal: actor::current(), hops: 0 }
    }

    pub(crate) fn of(request: &Extensions) -> Self {
        let arrived = request.get::<Self>().cloned();
        arrived.unwrap_or_else(|| Self::new(wire::caller(request)))
    }
}

/// Returns the name in a server's certificate. It changes at each start, so a request cannot reach another server that
/// has taken over the address.
fn name_of(server: ServerId) -> String {
    format!("{server}.servers.ax.internal")
}

impl Peers {
    pub(super) async fn bind(
        keyring: Keyring,
        me: ServerId,
        address: &str,
        advertise: Option<&str>,
    ) -> anyhow::Result<Self> {
        let (host, port) = address.rsplit_once(':').context("an address is :PORT or HOST:PORT")?;
        let port: u16 = port.parse().context("an address is :PORT or HOST:PORT")?;
        let everywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
        let listener =
            if host.is_empty() { TcpListener::bind(&everywhere[..]).await } else { TcpListener::bind(address).await }?;
        let bound = listener.local_addr()?;
        let address = match advertise.map(|given| (given, given.parse::<IpAddr>())) {
            Some((_, Ok(ip))) => SocketAddr::new(ip, bound.port()).to_string(),
            Some((given, _)) if given.contains(':') => given.into(),
            Some((given, _)) => format!("{given}:{}", bound.port()),
            None if bound.ip().is_unspecified() => format!("{}:{}", host_name(), bound.port()),
            None => bound.to_string(),
        };
        let tls = Arc::new(tls(&keyring, me)?.into());
        Ok(Self { address, listener: Some(listener).into(), tls, keyring: Arc::new(keyring).into() })
    }

    pub(super) fn use_keys(&self, keyring: Keyring, me: ServerId) -> anyhow::Result<()> {
        *self.tls.lock() = tls(&keyring, me)?;
        *self.keyring.lock() = keyring.into();
        Ok(())
    }
}

impl Cluster {
    /// Serves `router` to the other servers, which have checked each request's caller.
    pub(crate) fn serve_peers(&self, router: Router) {
        let Some(peers) = &self.peers else { return };
        let Some(listener) = peers.listener.lock().take() else { return };
        tracing::info!("other servers reach this one at {}", peers.address);
        let (tls, stopping) = (peers.tls.clone(), self.node.stopping.clone());
        tokio::spawn(async move {
            while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
                match accepted {
                    Ok((stream, _)) => {
                        let acceptor = tls.lock().0.clone();
                        tokio::spawn(answer(acceptor, stopping.clone(), router.clone(), stream));
                    }
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
    }
}

async fn answer(acceptor: TlsAcceptor, stopping: CancellationToken, router: Router, stream: TcpStream) {
    let opening = async {
        stream.set_nodelay(true)?;
        let mut stream = acceptor.accept(stream).await?;
        let (length, mut text) = (stream.read_u64().await?, Vec::new());
        (&mut stream).take(length.min(LONGEST_CALLER)).read_to_end(&mut text).await?;
        let caller: ForwardedCaller = serde_json::from_slice(&text)?;
        stream.write_u8(0).await?;
        stream.flush().await?;
        io::Result::Ok((stream, caller))
    };
    // A caller without a certificate gets no explanation.
    let Ok(Ok((stream, caller))) = timeout(HANDSHAKE, opening).await else { return };
    let router = Router::new().fallback_service(router).layer(from_fn_with_state(caller, on_behalf));
    connection::serve(&stopping, stream, router).await;
}

/// Takes the place of the guard, which the request has passed on another server.
async fn on_behalf(State(caller): State<ForwardedCaller>, mut request: Request, next: Next) -> Response {
    let principal = caller.principal.clone();
    request.extensions_mut().insert(Caller::owner_if(caller.is_owner));
    request.extensions_mut().insert(caller);
    if let Some(principal) = &principal {
        request.extensions_mut().insert(principal.clone());
    }
    actor::act_as(principal, next.run(request)).await
}

fn authority(key: &ClusterKey) -> anyhow::Result<CertifiedIssuer<'static, KeyPair>> {
    let seed = PrivatePkcs8KeyDer::from([&ED25519[..], &key.authority_seed()].concat());
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "ax servers");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    Ok(CertifiedIssuer::self_signed(params, KeyPair::from_pkcs8_der_and_sign_algo(&seed, &PKCS_ED25519)?)?)
}

/// Shows a certificate under the key in use, and accepts those under any of the server's keys.
fn tls(keyring: &Keyring, me: ServerId) -> anyhow::Result<(TlsAcceptor, TlsConnector)> {
    let issuer = authority(&keyring.in_use)?;
    let own = KeyPair::generate_for(&PKCS_ED25519)?;
    let chain = vec![CertificateParams::new([name_of(me)])?.signed_by(&own, &issuer)?.der().clone()];
    let own = || PrivatePkcs8KeyDer::from(own.serialize_der()).into();
    let mut roots = RootCertStore::empty();
    for key in keyring.keys() {
        roots.add(authority(key)?.der().clone())?;
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let (provider, roots) = (Arc::new(rustls::crypto::ring::default_provider()), Arc::new(roots));
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?,
        )
        .with_single_cert(chain.clone(), own())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, own())?;
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}

impl Cluster {
    /// A connection that breaks once the other server has lost its lease.
    pub(super) async fn connect(&self, other: ServerId, caller: &ForwardedCaller) -> Result<DuplexStream> {
        let find = || self.members.borrow().iter().find(|member| member.id == other).cloned();
        if find().is_none() {
            self.read_members().await?;
        }
        let gone = || Error::Unavailable("the server that held the run has left; try again".into());
        let (member, peers) = (find().ok_or_else(gone)?, self.peers.as_ref().ok_or_else(gone)?);
        let (name, address) = (member.worker.name, member.address.ok_or_else(gone)?);
        let text = serde_json::to_vec(&ForwardedCaller { hops: caller.hops.saturating_add(1), ..caller.clone() })?;
        let connector = peers.tls.lock().1.clone();
        let opening = async {
            let stream = TcpStream::connect(&address).await?;
            stream.set_nodelay(true)?;
            let expected = ServerName::try_from(name_of(other)).map_err(io::Error::other)?;
            let mut stream = connector.connect(expected, stream).await?;
            stream.write_all(&[&(text.len() as u64).to_be_bytes()[..], &text].concat()).await?;
            stream.flush().await?;
            stream.read_u8().await.map(|_| stream)
        };
        let mut stream =
            timeout(HANDSHAKE, opening).await.map_err(io::Error::from).flatten().map_err(|why| {
                Error::Unavailable(format!("the server {name:?} cannot be reached at {address}: {why}"))
            })?;
        let ((near, mut far), mut members) = (tokio::io::duplex(BUFFER), self.members.subscribe());
        tokio::spawn(async move {
            let has_left = async {
                let _ = members.wait_for(|members| members.iter().all(|member| member.id != other)).await;
                // The other server's last answer may still be in transit.
                sleep(Duration::from_secs(1)).await;
            };
            tokio::select! {
                _ = tokio::io::copy_bidirectional_with_sizes(&mut far, &mut stream, BUFFER / 4, BUFFER / 4) => {}
                () = has_left => {}
            }
        });
        Ok(near)
    }

    /// A client for one request to another server.
    pub(super) async fn client(&self, other: ServerId, caller: &ForwardedCaller) -> Result<AxClient<Channel>> {
        let mut stream = Some(TokioIo::new(self.connect(other, caller).await?));
        let once =
            move |_| std::future::ready(stream.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected)));
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(tower::service_fn(once)).await;
        let channel = channel.map_err(|error| Error::Unavailable(format!("another server hung up: {error}")))?;
        Ok(AxClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES))
    }
}
