//! Catches all that a sandbox sends to the network. Every address is routed to the loopback, where nftables redirects
//! TCP and DNS to listeners that the server accepts on. The namespace still has no interface that leads anywhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::netlink::NETFILTER;

use super::netlink::{Batch, attribute, nested, text};
use crate::egress::{DNS, PROXY};
use crate::error::{Context, Error};

/// The sandbox's own address. Programs ask for IPv4 addresses only where the machine has one besides the loopback's.
pub(super) const OWN: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
pub(super) const REDIRECT_PORT: u16 = 15001;
const DNS_PORT: u16 = DNS.port();
const BACKLOG: i32 = 1024;
const LOOPBACK_INDEX: u32 = 1;
pub(super) const IPV4: u8 = 2;
pub(super) const IPV6: u8 = 10;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

/// Returns the sockets in the order of [`Egress`](crate::Egress)'s fields.
pub(super) fn start() -> Result<Vec<OwnedFd>, Error> {
    const ACTION: &str = "listen in the sandbox";
    let mut sockets = vec![
        listen(PROXY.ip(), PROXY.port()).context(ACTION)?,
        UdpSocket::bind((Ipv4Addr::LOCALHOST, DNS_PORT)).context(ACTION)?.into(),
        listen(Ipv4Addr::LOCALHOST.into(), REDIRECT_PORT).context(ACTION)?,
    ];
    // A kernel may have no IPv6, and then there is none to catch.
    let ipv6 = listen(Ipv6Addr::LOCALHOST.into(), REDIRECT_PORT).map(|socket| sockets.push(socket)).is_ok();
    let families = if ipv6 { &[IPV4, IPV6][..] } else { &[IPV4] };
    route(families).context("route the sandbox's traffic")?;
    redirect(families).map_err(|cause| {
        Error::unavailable(
            format_args!("the kernel cannot redirect a sandbox's connections to its gateway ({cause})"),
            "it needs nftables with NAT: as root, run `modprobe -a nf_tables nft_chain_nat nft_redir`",
        )
    })?;
    Ok(sockets)
}

fn listen(address: IpAddr, port: u16) -> io::Result<OwnedFd> {
    let socket = TcpListener::bind((address, port))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

fn route(families: &[u8]) -> io::Result<()> {
    let (mut batch, device) = (Batch::default(), LOOPBACK_INDEX.to_ne_bytes());
    // An ifaddrmsg: family, prefix length, flags, scope, interface.
    let header = [[IPV4, 32, 0, libc::RT_SCOPE_UNIVERSE], device].concat();
    batch.create(libc::RTM_NEWADDR, &header, &[attribute(libc::IFA_LOCAL, &OWN.octets())]);
    for family in families {
        // An rtmsg, whose prefix length of 0 covers every address.
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
        let source = if *family == IPV4 { attribute(libc::RTA_PREFSRC, &OWN.octets()) } else { Vec::new() };
        let header = [[*family, 0, 0, 0], kind, [0; 4]].concat();
        batch.create(libc::RTM_NEWROUTE, &header, &[attribute(libc::RTA_OIF, &device), source]);
    }
    batch.send(None)
}

// The numbers from here on are those of `linux/netfilter/nf_tables.h`.
fn redirect(families: &[u8]) -> io::Result<()> {
    const NFTABLES: u8 = 10;
    const BEGIN: u16 = 16;
    const END: u16 = 17;
    const NEW_TABLE: u16 = 0xa00;
    const NEW_CHAIN: u16 = 0xa03;
    const NEW_RULE: u16 = 0xa06;
    const OUTPUT_HOOK: u32 = 3;
    const NAT_PRIORITY: i32 = -100;
    let mut batch = Batch::default();
    batch.push_unacknowledged(BEGIN, &[0, 0, 0, NFTABLES]);
    for family in families {
        let (header, table) = ([*family, 0, 0, 0], text(1, "ax"));
        let hook = nested(4, &[number(1, OUTPUT_HOOK), attribute(2, &NAT_PRIORITY.to_be_bytes())]);
        batch.create(NEW_TABLE, &header, std::slice::from_ref(&table));
        batch.create(NEW_CHAIN, &header, &[table.clone(), text(3, "out"), hook, text(7, "nat")]);
        let rules = if *family == IPV4 {
            vec![
                [protocol(TCP), not_to(16, &[127]), not_to(16, &OWN.octets()), send_to(REDIRECT_PORT)],
                [protocol(UDP), not_to(16, &[127]), to_port(DNS_PORT), send_to(DNS_PORT)],
            ]
        } else {
            vec![[protocol(TCP), not_to(24, &Ipv6Addr::LOCALHOST.octets()), Vec::new(), send_to(REDIRECT_PORT)]]
        };
        for rule in rules {
            batch.create(NEW_RULE, &header, &[table.clone(), text(2, "out"), nested(4, &rule)]);
        }
    }
    batch.push_unacknowledged(END, &[0, 0, 0, NFTABLES]);
    batch.send(Some(NETFILTER))
}

const REGISTER: u32 = 1;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;

fn protocol(protocol: u8) -> Vec<u8> {
    const TRANSPORT_PROTOCOL: u32 = 16;
    [expression("meta", &[number(1, REGISTER), number(2, TRANSPORT_PROTOCOL)]), compare(EQUAL, &[protocol])].concat()
}

/// Matches packets whose destination, at `offset` in the IP header, does not start with `prefix`.
fn not_to(offset: u32, prefix: &[u8]) -> Vec<u8> {
    const IP_HEADER: u32 = 1;
    [load(IP_HEADER, offset, prefix), compare(UNEQUAL, prefix)].concat()
}

fn to_port(port: u16) -> Vec<u8> {
    const TRANSPORT_HEADER: u32 = 2;
    [load(TRANSPORT_HEADER, 2, &port.to_be_bytes()), compare(EQUAL, &port.to_be_bytes())].concat()
}

fn send_to(port: u16) -> Vec<u8> {
    let set = expression("immediate", &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])]);
    [set, expression("redir", &[number(1, REGISTER)])].concat()
}

/// Loads as many bytes as `like` has.
fn load(header: u32, offset: u32, like: &[u8]) -> Vec<u8> {
    let length = like.len().try_into().expect("an address is short");
    expression("payload", &[number(1, REGISTER), number(2, header), number(3, offset), number(4, length)])
}

fn compare(operation: u32, value: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(1, REGISTER), number(2, operation), nested(3, &[attribute(1, value)])])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}
