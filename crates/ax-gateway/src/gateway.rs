//! Starts one sandbox's gateway, and accepts its connections and DNS queries.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ax_core::egress::Policy;
use futures::future::select_all;
use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst, set_tcp_congestion};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::activity::{Activity, ActivityMeter};
use crate::client::Client;
use crate::connection::{Connection, Shared};
use crate::dispatch;
use crate::model::ModelProxy;

use crate::hooks::EgressHooks;
use crate::host_network::{BUNDLE_PATH, HostNetwork};

/// Connections beyond this number wait in the listeners' backlogs.
const MAX_CONNECTIONS: usize = 256;
/// The limit on all bodies that one gateway buffers for review or recording at a time.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The pause after a failed accept, which mostly means that the server is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Returns the environment variables that point a sandbox's programs at `proxy` and make them trust the gateway's
/// certificates.
pub fn variables(proxy: SocketAddr, hostname: &str) -> Vec<(String, String)> {
    let url = format!("http://{proxy}");
    // These names mean the sandbox itself, which the proxy cannot reach from outside.
    let own_names = format!("localhost,127.0.0.1,::1,.localhost,0.0.0.0,127.0.0.0/8,{hostname}");
    let trust = "SSL_CERT_FILE REQUESTS_CA_BUNDLE PIP_CERT CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS \
                 NPM_CONFIG_CAFILE CARGO_HTTP_CAINFO AWS_CA_BUNDLE DENO_CERT \
                 GRPC_DEFAULT_SSL_ROOTS_FILE_PATH PERL_LWP_SSL_CA_FILE HTTPLIB2_CA_CERTS NIX_SSL_CERT_FILE";
    let groups = [
        ("HTTP_PROXY HTTPS_PROXY http_proxy https_proxy", url.as_str()),
        ("NO_PROXY no_proxy", &own_names),
        (trust, BUNDLE_PATH),
    ];
    groups.iter().flat_map(|(names, value)| names.split(' ').map(|name| (name.into(), value.to_string()))).collect()
}

/// Sockets that were bound inside the sandbox.
#[derive(Debug)]
pub struct Listeners {
    /// The proxy's port, for clients that honour the proxy variables.
    pub proxy: OwnedFd,
    /// The ports to which all other TCP connections are redirected, one for each IP version.
    pub redirected: Vec<OwnedFd>,
    /// The UDP socket of the sandbox's DNS server.
    pub dns: OwnedFd,
}

/// One sandbox's gateway. Dropping it closes every connection.
pub struct Gateway {
    shared: Arc<Shared>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Gateway {
    /// Starts serving on `listeners`. Each change of `policy` applies at once, also to open connections.
    pub fn start(
        network: Arc<HostNetwork>,
        listeners: Listeners,
        policy: watch::Receiver<Arc<Policy>>,
        hooks: Arc<dyn EgressHooks>,
    ) -> io::Result<Self> {
        let unblocked = |socket: OwnedFd| rustix::io::ioctl_fionbio(&socket, true).map(|()| socket);
        let dns = UdpSocket::from_std(unblocked(listeners.dns)?.into())?;
        let tcp = [listeners.proxy].into_iter().chain(listeners.redirected);
        // The host's default congestion control may be BBR, whose pacing only slows down a link that loses no packets.
        let tcp = tcp.inspect(|socket| _ = set_tcp_congestion(socket, "reno"));
        let tcp = tcp.map(|socket| TcpListener::from_std(unblocked(socket)?.into())).collect::<io::Result<_>>()?;
        let (meter, buffer_space) = (ActivityMeter::new().into(), Semaphore::new(MAX_BUFFERED_BYTES).into());
        let (names, sent, model) = Default::default();
        let shared = Arc::new(Shared { network, policy, hooks, names, sent, model, meter, buffer_space });
        let tasks = [tokio::spawn(accept(shared.clone(), tcp)), tokio::spawn(answer_queries(shared.clone(), dns))];
        Ok(Self { shared, _tasks: tasks.map(AbortOnDropHandle::new) })
    }

    /// Serves `proxy` on the proxy's port, regardless of the policy. Only the first call has an effect.
    pub fn serve_model(&self, proxy: Arc<ModelProxy>) {
        self.shared.model.get_or_init(|| proxy);
    }

    pub fn activity(&self) -> Activity {
        self.shared.meter.read()
    }

    pub fn meter(&self) -> Arc<ActivityMeter> {
        self.shared.meter.clone()
    }
}

/// Accepts connections for ever. The first listener is the proxy's, and the others get redirected connections.
async fn accept(shared: Arc<Shared>, listeners: Vec<TcpListener>) {
    let mut connections = JoinSet::new();
    loop {
        let next = select_all(listeners.iter().map(|listener| Box::pin(listener.accept())));
        let (accepted, index) = tokio::select! {
            Some(_) = connections.join_next() => continue,
            (accepted, index, _) = next, if connections.len() < MAX_CONNECTIONS => (accepted, index),
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let shared = shared.clone();
        connections.spawn(async move {
            let destination = (index > 0).then(|| destination(&stream)).transpose()?;
            stream.set_nodelay(true)?;
            dispatch::serve(Connection::new(shared.clone())?, Client::new(stream, shared.meter.open()), destination)
                .await
        });
    }
}

/// Returns the address that a redirected connection was meant for.
fn destination(stream: &TcpStream) -> io::Result<SocketAddr> {
    Ok(if stream.local_addr()?.is_ipv4() { ip_original_dst(stream)?.into() } else { ipv6_original_dst(stream)?.into() })
}

async fn answer_queries(shared: Arc<Shared>, socket: UdpSocket) {
    let mut query = vec![0; 1500];
    loop {
        let Ok((length, asker)) = socket.recv_from(&mut query).await else { continue };
        let reply = shared.names.lock().answer(&query[..length]);
        if let Some(reply) = reply {
            // A client that gets no reply asks again.
            let _ = socket.send_to(&reply, asker).await;
        }
    }
}
