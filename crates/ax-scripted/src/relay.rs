//! A TCP relay that a test can cut, and free ports for the programs that cannot pick their own.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;

pub struct Relay {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    is_cut: AtomicBool,
    drops_next_answer: AtomicBool,
    withholds_next_answer: AtomicBool,
    dropped: AtomicU32,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        Self::from(Ipv4Addr::LOCALHOST.into(), target)
    }

    /// Listens on a free port of `ip`, for as long as the process lives.
    pub fn from(ip: IpAddr, target: SocketAddr) -> Self {
        let listener = TcpListener::bind((ip, 0)).expect("a free port");
        let relay = Self { address: listener.local_addr().expect("a bound socket"), state: Arc::default() };
        let state = relay.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(target) else { continue };
                let (client, server) = (Arc::new(client), Arc::new(server));
                for (from, to, is_answer) in [(client.clone(), server.clone(), false), (server, client, true)] {
                    let state = state.clone();
                    thread::spawn(move || state.pass(&from, &to, is_answer));
                }
            }
        });
        relay
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Cuts or restores the relay. While it is cut, a connection breaks as soon as it carries any data.
    pub fn set_cut(&self, is_cut: bool) {
        self.state.is_cut.store(is_cut, SeqCst);
    }

    /// Drops the target's next data, and breaks the connection that carried it.
    pub fn drop_next_answer(&self) {
        self.state.drops_next_answer.store(true, SeqCst);
    }

    /// Discards the target's next data and all that follows on that connection, but keeps the connection open.
    pub fn withhold_next_answer(&self) {
        self.state.withholds_next_answer.store(true, SeqCst);
    }

    /// Returns how many connections the relay has broken.
    pub fn dropped(&self) -> u32 {
        self.state.dropped.load(SeqCst)
    }
}

impl State {
    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream, is_answer: bool) {
        let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if self.is_cut.load(SeqCst) || (is_answer && self.drops_next_answer.swap(false, SeqCst)) {
                self.dropped.fetch_add(1, SeqCst);
                break;
            }
            if is_answer && self.withholds_next_answer.swap(false, SeqCst) {
                let _ = std::io::copy(&mut from, &mut std::io::sink());
                break;
            }
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}

/// Returns a free loopback port. It lies below the kernel's ephemeral range, so it stays free while a server restarts.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next =
        || u16::try_from(10_000 + (std::process::id().wrapping_mul(997) + TRIED.fetch_add(1, SeqCst)) % 20_000).ok();
    std::iter::from_fn(next).find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).expect("a free port")
}
