//! Does in gVisor's network what `capture` does in the kernel's. gVisor has no nftables and cannot add a route, but
//! it has the older iptables, and its loopback answers for the whole subnet of each of its addresses.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;

use rustix::net::netdevice::name_to_index;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use crate::egress::DNS;
use crate::inside::capture::{IPV4, IPV6, OWN, REDIRECT_PORT, TCP, UDP};
use crate::inside::netlink::{Batch, attribute};
use crate::sys::checked;

const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd61, 0x7800, 0, 0, 0, 0, 0, 1);

pub(super) fn start() -> io::Result<()> {
    for (family, own) in [(IPV4, OWN.octets().as_slice()), (IPV6, &OWN_IPV6.octets())] {
        let domain = if family == IPV4 { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::TCP))?;
        let mut batch = Batch::default();
        // An ifaddrmsg, whose prefix length of 0 covers every address.
        let header = [[family, 0, 0, 0], name_to_index(&socket, "lo")?.to_ne_bytes()].concat();
        batch.create(libc::RTM_NEWADDR, &header, &[attribute(libc::IFA_LOCAL, own)]);
        match batch.send(None) {
            // A release that restores its network still has this address.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other?,
        }
        let (level, table) = (if family == IPV4 { libc::SOL_IP } else { libc::SOL_IPV6 }, table(family));
        // SAFETY: the table outlives the call, and the length is its own.
        checked(unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, SET_REPLACE, table.as_ptr().cast(), length(&table))
        })?;
    }
    Ok(())
}

// The numbers and layouts from here on are those of `linux/netfilter_ipv4/ip_tables.h` and its IPv6 twin.
const SET_REPLACE: i32 = 64;
const ACCEPT: i32 = -2;
/// Before routing, input, output and after routing.
const NAT_HOOKS: u32 = 0b11011;
const HAS_PORTS: u32 = 2;

/// Returns an `ipt_replace` for the NAT table, with rules in its output chain only.
fn table(family: u8) -> Vec<u8> {
    let accept = target("", &ACCEPT.to_ne_bytes());
    let any = |protocol, target: &[u8]| rule(family, &[], protocol, target);
    let output = if family == IPV4 {
        vec![
            rule(family, &[127], 0, &accept),
            rule(family, &OWN.octets(), 0, &accept),
            any(TCP, &send_to(family, REDIRECT_PORT)),
            any(UDP, &send_to(family, DNS.port())),
        ]
    } else {
        vec![rule(family, &Ipv6Addr::LOCALHOST.octets(), 0, &accept), any(TCP, &send_to(family, REDIRECT_PORT))]
    };
    let (policy, end) = (any(0, &accept), any(0, &target("ERROR", &padded(b"ERROR", 30))));
    let (one, chain, count) = (length::<u32>(&policy), length::<u32>(&output.concat()), length::<u32>(&output) + 5);
    let rules = [&policy[..], &policy, &output.concat(), &policy, &policy, &end].concat();
    let (starts, policies) = ([0, one, 0, 2 * one, 3 * one + chain], [0, one, 0, 2 * one + chain, 3 * one + chain]);
    let numbers = [NAT_HOOKS, count, length(&rules)].into_iter().chain(starts).chain(policies).chain([0; 3]);
    padded(b"nat", 32).into_iter().chain(numbers.flat_map(u32::to_ne_bytes)).chain(rules).collect()
}

/// Returns an `ipt_entry` for packets of `protocol`, or of any with 0, whose destination starts with `prefix`.
fn rule(family: u8, prefix: &[u8], protocol: u8, target: &[u8]) -> Vec<u8> {
    const INTERFACES: usize = 64;
    let (address, filter, size) = if family == IPV4 { (4, 84, 112) } else { (16, 136, 168) };
    let addresses = [&[][..], prefix, &[], &vec![0xff; prefix.len()]].map(|bytes| padded(bytes, address)).concat();
    let flags = [0, u8::from(family == IPV6 && protocol != 0)];
    let matched = [&addresses[..], &[0; INTERFACES], &u16::from(protocol).to_ne_bytes(), &flags].concat();
    let offsets = [size, size + length::<u16>(target)].map(u16::to_ne_bytes).concat();
    [&padded(&[padded(&matched, filter + 4), offsets].concat(), size.into()), target].concat()
}

fn send_to(family: u8, port: u16) -> Vec<u8> {
    let (count, addresses) = if family == IPV4 { (&1u32.to_ne_bytes()[..], 8) } else { (&[][..], 32) };
    let port = port.to_be_bytes();
    target("REDIRECT", &[count, &padded(&HAS_PORTS.to_ne_bytes(), 4 + addresses), &port, &port].concat())
}

/// Returns an `xt_entry_target`.
fn target(name: &str, data: &[u8]) -> Vec<u8> {
    let body = [padded(name.as_bytes(), 30), padded(data, data.len().next_multiple_of(8))].concat();
    [&(length::<u16>(&body) + 2).to_ne_bytes()[..], &body].concat()
}

fn padded(bytes: &[u8], size: usize) -> Vec<u8> {
    [bytes, &vec![0; size - bytes.len()]].concat()
}

fn length<N: TryFrom<usize>>(items: &[impl Sized]) -> N {
    items.len().try_into().unwrap_or_else(|_| unreachable!("the table is small"))
}
