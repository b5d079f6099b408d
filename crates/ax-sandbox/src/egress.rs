//! The sockets at which a sandbox's traffic arrives.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

/// Where programs in a sandbox with [`Spec::network`](crate::Spec::network) find a proxy.
pub const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 15002);

pub(crate) const DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 53);

/// Sockets that are bound inside the sandbox, and served from outside.
#[derive(Debug)]
pub struct Egress {
    /// This listens at [`PROXY`].
    pub proxy: OwnedFd,
    /// This gets the UDP packets for port 53.
    pub dns: OwnedFd,
    /// One listener for each IP version. They get every TCP connection that is not to the sandbox itself, and
    /// `SO_ORIGINAL_DST` tells where it was meant to go.
    pub redirected: Vec<OwnedFd>,
}

impl Egress {
    pub(crate) fn from_sockets(sockets: Vec<OwnedFd>) -> Option<Self> {
        let mut sockets = sockets.into_iter();
        Some(Self { proxy: sockets.next()?, dns: sockets.next()?, redirected: sockets.collect() })
    }
}
