//! A DNS server that resolves every name outside `.invalid` to 127.0.0.1, and records the names that it is asked for.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, ResourceRecord, TYPE};

pub struct Nameserver {
    pub address: SocketAddr,
    asked: Arc<Mutex<BTreeSet<String>>>,
}

impl Nameserver {
    pub fn start() -> Self {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let server = Self { address: socket.local_addr().expect("a bound socket"), asked: Arc::default() };
        let asked = server.asked.clone();
        thread::spawn(move || {
            let mut buffer = [0; 512];
            while let Ok((length, asker)) = socket.recv_from(&mut buffer) {
                let mut reply = Packet::parse(&buffer[..length]).expect("a DNS query").into_reply();
                let question = reply.questions[0].clone();
                asked.lock().expect("no panic").insert(question.qname.to_string());
                if question.qtype == TYPE::A.into() && !question.qname.to_string().ends_with(".invalid") {
                    let data = RData::A(Ipv4Addr::LOCALHOST.into());
                    reply.answers.push(ResourceRecord::new(question.qname, CLASS::IN, 0, data));
                }
                socket.send_to(&reply.build_bytes_vec().expect("a valid reply"), asker).expect("a loopback asker");
            }
        });
        server
    }

    /// Returns the names that were asked for, sorted and without duplicates.
    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().expect("no panic").iter().cloned().collect()
    }
}
