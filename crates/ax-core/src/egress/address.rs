//! Which addresses are not on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// The addresses and ports of the machine that the server runs on.
#[derive(Debug, Clone, Default)]
pub struct LocalNetwork {
    /// The addresses of the host's interfaces.
    pub own: Vec<IpAddr>,
    /// Private networks that the operator lets everybody's rules name.
    pub opened: Vec<IpNet>,
    /// Where the server itself listens.
    pub server_ports: Vec<u16>,
}

/// Clouds serve the machine's credentials here, so not even an allowed name may lead to it.
pub(super) const LINK_LOCAL: &str = "a link-local or metadata address";
const LOOPBACK: &str = "a loopback address";
const PRIVATE: &str = "a private address";
const RESERVED: &str = "a reserved address";

/// The first range that holds an address describes it.
static RANGES: LazyLock<Vec<(IpNet, &str)>> = LazyLock::new(|| {
    let ranges = [
        (LINK_LOCAL, "169.254.0.0/16 fe80::/10 fd00:ec2::/32 100.100.100.200/32 168.63.129.16/32"),
        // Linux takes the unspecified address for the loopback.
        (LOOPBACK, "127.0.0.0/8 0.0.0.0/8 ::/127"),
        (PRIVATE, "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10"),
        ("a multicast address", "224.0.0.0/4 ff00::/8"),
        (RESERVED, "192.0.0.0/24 198.18.0.0/15 240.0.0.0/4 ::/96 64:ff9b:1::/48 100::/64 2001::/32"),
    ];
    let nets = |(kind, nets): (&'static str, &'static str)| {
        nets.split(' ').map(move |net| (net.parse().expect("a valid range"), kind))
    };
    ranges.into_iter().flat_map(nets).collect()
});

impl LocalNetwork {
    /// What kind of address this is, unless it is a public one.
    pub fn describe(&self, address: IpAddr) -> Option<&'static str> {
        let address = carried(address);
        let range = RANGES.iter().find(|(net, _)| net.contains(&address));
        range.map(|(_, kind)| *kind).or_else(|| self.own.contains(&address).then_some("an address of the host"))
    }

    pub(super) fn is_server(&self, address: IpAddr, port: u16) -> bool {
        self.server_ports.contains(&port)
            && (self.own.contains(&carried(address)) || self.describe(address) == Some(LOOPBACK))
    }
}

/// Whether `net` is meant for addresses that are not public, and does not merely include some.
pub(super) fn is_private(net: &IpNet) -> bool {
    RANGES.iter().any(|(range, _)| range.contains(net))
}

/// The IPv4 address that an IPv6 address leads to by mapping, translation, NAT64 or 6to4; else the address itself.
fn carried(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match Ipv6Addr::segments(&v6) {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}
