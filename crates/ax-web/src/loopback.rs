//! Who is at the other end of a TCP connection on loopback. Every user of a machine can connect to such a port.

use std::io;
use std::net::SocketAddr;

/// Whether the connection from `peer` to `local` was made by this process's user, or by root.
pub fn is_own_user(local: SocketAddr, peer: SocketAddr) -> io::Result<bool> {
    Ok(socket_owner(peer, local)?.is_some_and(|user| user == 0 || user == rustix::process::geteuid().as_raw()))
}

/// The user who has the socket at `from` open that is connected to `to`, as sock_diag(7) reports it.
#[cfg(target_os = "linux")]
fn socket_owner(from: SocketAddr, to: SocketAddr) -> io::Result<Option<u32>> {
    use std::net::IpAddr;

    use rustix::io::Errno;
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const REQUEST: u16 = 1;
    const REQUEST_BYTES: u32 = 72;
    const TCP: u8 = 6;

    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family = if from.ip().to_canonical().is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let header =
        [&REQUEST_BYTES.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &REQUEST.to_ne_bytes(), &[0; 8]];
    let (any_state, any_interface, any_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let protocol = [family.as_raw().to_le_bytes()[0], TCP, 0, 0];
    let query = [&protocol[..], &any_state, &ports, &octets(from), &octets(to), &any_interface, &any_cookie];

    let kernel =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?;
    send(&kernel, &[header.concat(), query.concat()].concat(), SendFlags::empty())?;
    let mut reply = [0; 512];
    // The kernel has answered by the time that `send` returns.
    recv(&kernel, &mut reply[..], RecvFlags::DONTWAIT)?;
    let word = |at: usize| [reply[at], reply[at + 1], reply[at + 2], reply[at + 3]];
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        let error = Errno::from_raw_os_error(-i32::from_ne_bytes(word(16)));
        return if error == Errno::NOENT { Ok(None) } else { Err(error.into()) };
    }
    // Without that connection, the kernel describes a listener on the same port. A socket that its program has closed
    // has no inode, and is reported as root's.
    let (user, inode) = (u32::from_ne_bytes(word(80)), u32::from_ne_bytes(word(84)));
    Ok((word(20)[..] == ports && inode != 0).then_some(user))
}

#[cfg(not(target_os = "linux"))]
fn socket_owner(_: SocketAddr, _: SocketAddr) -> io::Result<Option<u32>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux tells who made a connection"))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_socket_that_is_open_and_connected_has_an_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(socket_owner(peer, local).unwrap(), Some(rustix::process::geteuid().as_raw()));
        assert_eq!(socket_owner(local, "127.0.0.1:1".parse().unwrap()).unwrap(), None);
        drop(client);
        assert_eq!(socket_owner(peer, local).unwrap(), None);
    }
}
