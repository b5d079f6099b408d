//! Just enough netlink to configure a network namespace: requests with attributes, sent together and acknowledged.

use std::io;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER: usize = 16;
const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const CREATE_AND_APPEND: u16 = 0x400 | 0x800;
const NESTED: u16 = 0x8000;

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("attributes are short");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(super) fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &attributes.concat())
}

pub(super) fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

#[derive(Default)]
pub(super) struct Batch {
    bytes: Vec<u8>,
    awaited: usize,
}

impl Batch {
    pub(super) fn create(&mut self, kind: u16, header: &[u8], attributes: &[Vec<u8>]) {
        self.push(kind, REQUEST | ACKNOWLEDGE | CREATE_AND_APPEND, &[header, &attributes.concat()].concat());
        self.awaited += 1;
    }

    /// Adds a message that the kernel answers only if it fails.
    pub(super) fn push_unacknowledged(&mut self, kind: u16, header: &[u8]) {
        self.push(kind, REQUEST, header);
    }

    fn push(&mut self, kind: u16, flags: u16, body: &[u8]) {
        self.bytes.extend(u32::try_from(HEADER + body.len()).expect("messages are short").to_ne_bytes());
        self.bytes.extend([&kind.to_ne_bytes()[..], &flags.to_ne_bytes(), &[0; 8], body].concat());
    }

    /// Sends the batch and checks the answers. Without a protocol it goes to the routing tables.
    pub(super) fn send(self, protocol: Option<Protocol>) -> io::Result<()> {
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        send(&socket, &self.bytes, SendFlags::empty())?;
        for _ in 0..self.awaited {
            // The kernel has answered by the time that `send` returns. An answer starts with a negated errno.
            let mut answer = [0; HEADER + 4];
            recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
            let [.., a, b, c, d] = answer;
            if let code @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
                return Err(io::Error::from_raw_os_error(-code));
            }
        }
        Ok(())
    }
}
