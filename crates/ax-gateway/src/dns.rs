//! The sandbox's DNS server. It resolves nothing: each name gets a placeholder address, from which the gateway recovers
//! the name when a connection arrives. So no query leaves the machine, and a denial can name the host and the port.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};

use ax_core::egress::Host;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

/// The first placeholder address. 198.18.0.0/16 is reserved for benchmarks, so it hides no real host.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
/// The number of names that are remembered. It is far below the number of addresses, so an evicted name's address is
/// not reused soon.
const MAX_REMEMBERED: usize = 4096;
const TTL_SECONDS: u32 = 60;

/// The names that have a placeholder address, with the most recently used last.
#[derive(Debug, Default)]
pub(crate) struct Names {
    known: VecDeque<(Ipv4Addr, Host)>,
    last: u16,
}

impl Names {
    /// Returns the name that `host` stands for if it is a placeholder address, and otherwise `host` itself.
    pub(crate) fn name_for(&mut self, host: Host) -> Host {
        let Host::Ip(IpAddr::V4(address)) = host else { return host };
        self.find_and_touch(|known| known.0 == address).map_or(host, |known| known.1)
    }

    /// Returns the reply to a DNS query, or `None` if the bytes are not a query.
    pub(crate) fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let question = query.questions.first()?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        match question.qname.to_string().parse() {
            Ok(host @ Host::Name(_)) if question.qtype == TYPE::A.into() => {
                let data = RData::A(self.address_for(host).into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data));
            }
            Ok(Host::Name(_)) => {}
            _ => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_for(&mut self, host: Host) -> Ipv4Addr {
        if let Some((address, _)) = self.find_and_touch(|known| known.1 == host) {
            return address;
        }
        if self.known.len() == MAX_REMEMBERED {
            self.known.pop_front();
        }
        loop {
            self.last = self.last.wrapping_add(1);
            let address = Ipv4Addr::from(FIRST + u32::from(self.last));
            if self.known.iter().all(|known| known.0 != address) {
                self.known.push_back((address, host));
                return address;
            }
        }
    }

    fn find_and_touch(&mut self, wanted: impl Fn(&(Ipv4Addr, Host)) -> bool) -> Option<(Ipv4Addr, Host)> {
        let found = self.known.remove(self.known.iter().rposition(wanted)?)?;
        self.known.push_back(found.clone());
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use ax_scripted::fuzz::{mangled, seeded};

    use super::*;

    #[test]
    fn a_flood_of_names_evicts_only_those_not_in_use() {
        let mut names = Names::default();
        let [used, unused] = ["used.test", "unused.test"].map(|name| Host::Name(name.into()));
        let [kept, lost] = [&used, &unused].map(|host| Host::Ip(names.address_for(host.clone()).into()));
        for index in 0..MAX_REMEMBERED {
            names.address_for(Host::Name(format!("n{index}")));
            assert_eq!(names.name_for(kept.clone()), used);
        }
        assert_eq!((names.known.len(), names.name_for(lost.clone())), (MAX_REMEMBERED, lost));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fuzzed_queries_get_no_answer_or_a_made_up_address(
            query in mangled([b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x01a\x04test\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0"]),
        ) {
            if let Some(reply) = Names::default().answer(&query) {
                assert_eq!(reply[..2], query[..2]);
                for answer in Packet::parse(&reply).unwrap().answers {
                    assert!(matches!(answer.rdata, RData::A(a) if a.address == FIRST + 1));
                }
            }
        }
    }
}
