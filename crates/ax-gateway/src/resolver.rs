//! Resolves the host names that the policy has allowed.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use tokio::net::{UdpSocket, lookup_host};
use tokio::sync::Semaphore;
use tokio::time::timeout;

const TRIES: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Limits concurrent system lookups. Each blocks a thread of the pool that the rest of the server needs too.
static SYSTEM_LOOKUPS: Semaphore = Semaphore::const_new(64);

/// Resolves `name` with `nameserver`, or with the system's resolver if that is `None`.
pub(crate) async fn resolve(name: &str, nameserver: Option<SocketAddr>) -> io::Result<Vec<IpAddr>> {
    let addresses: Vec<IpAddr> = match nameserver {
        Some(server) => {
            let (v4, v6) = tokio::try_join!(ask(server, name, TYPE::A), ask(server, name, TYPE::AAAA))?;
            [v4, v6].concat()
        }
        None => {
            let (permit, name) = (SYSTEM_LOOKUPS.acquire().await.map_err(io::Error::other)?, name.to_owned());
            // A lookup cannot be cancelled, so it keeps its permit even after its client has gone.
            let lookup = tokio::spawn(async move {
                let _permit = permit;
                lookup_host((name, 0)).await.map(|found| found.map(|address| address.ip()).collect())
            });
            lookup.await??
        }
    };
    if addresses.is_empty() { Err(io::Error::other("the name has no address")) } else { Ok(addresses) }
}

async fn ask(server: SocketAddr, name: &str, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let [high, low, ..] = uuid::Uuid::new_v4().into_bytes();
    let mut query = Packet::new_query(u16::from_be_bytes([high, low]));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    let mut buffer = vec![0; 4096];
    for _ in 0..TRIES {
        socket.send(&query.build_bytes_vec().map_err(io::Error::other)?).await?;
        if let Ok(length) = timeout(TIMEOUT, socket.recv(&mut buffer)).await
            && let Ok(reply) = Packet::parse(&buffer[..length?])
            && reply.id() == query.id()
        {
            let addresses = reply.answers.iter().filter_map(|record| match &record.rdata {
                RData::A(a) => Some(Ipv4Addr::from(a.address).into()),
                RData::AAAA(a) => Some(Ipv6Addr::from(a.address).into()),
                _ => None,
            });
            return Ok(addresses.collect());
        }
    }
    Err(io::Error::other(format!("the nameserver {server} does not answer")))
}
