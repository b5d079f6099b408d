//! The operator's settings for every sandbox's gateway.

use std::net::{IpAddr, SocketAddr};

use ax_core::egress::IpNet;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Egress {
    /// The DNS server to use in place of the system's resolver.
    pub nameserver: Option<SocketAddr>,
    /// The private networks that any user's rules may name.
    pub private_networks: Vec<IpNet>,
}

impl Egress {
    pub(super) fn read(egress: &Field<'_>) -> Self {
        let [nameserver, networks] = egress.keys(["nameserver", "private_networks"]);
        let address = |text: &str| text.parse().ok().or_else(|| Some((text.parse::<IpAddr>().ok()?, 53).into()));
        let block = |network: &Field<'_>| network.parse("a block such as 10.0.0.0/8", |text| text.parse().ok());
        Self {
            nameserver: nameserver.parse("an address such as 10.0.0.2 or 10.0.0.2:53", address),
            private_networks: networks.items().iter().filter_map(block).collect(),
        }
    }
}
