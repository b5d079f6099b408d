//! Hosts and ports, each in the one spelling that rules are matched against.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use crate::id::ParseError;

/// What a sandbox calls the host's loopback.
pub const HOST_LOOPBACK: &str = "host.ax.internal";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    /// In lower-case ASCII, without a final dot.
    Name(String),
    /// Never an IPv4 address in IPv6 form.
    Ip(IpAddr),
}

impl Host {
    /// The address, where no resolver is needed to know it.
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Ip(address) => Some(*address),
            Self::Name(name) => (name == HOST_LOOPBACK).then_some(Ipv4Addr::LOCALHOST.into()),
        }
    }

    /// Without the brackets that an IPv6 address has in a URL.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Ip(address) => address.to_string(),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Ip(address.to_canonical())
    }
}

impl FromStr for Host {
    type Err = ParseError;

    /// Reads a host as browsers do, so `0x7f.1` and `2130706433` are addresses.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Ok(IpAddr::from(address).into());
        }
        let invalid = || ParseError(format!("{text:?} is not a host name or an IP address"));
        match url::Host::parse(text).map_err(|_| invalid())? {
            url::Host::Ipv4(address) => Ok(IpAddr::from(address).into()),
            url::Host::Ipv6(address) => Ok(IpAddr::from(address).into()),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let valid = name.len() <= 253 && name.split('.').all(is_label);
                valid.then(|| Self::Name(name.into())).ok_or_else(invalid)
            }
        }
    }
}

fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len()) && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(IpAddr::V6(address)) => write!(f, "[{address}]"),
            _ => f.write_str(&self.bare()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    /// Reads `HOST[:PORT]`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port: port.unwrap_or(default_port) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// An IPv6 address has a port only after its brackets.
fn split_port(text: &str) -> Result<(&str, Option<u16>), ParseError> {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => match port.parse() {
            Ok(port @ 1..) => Ok((host, Some(port))),
            _ => Err(ParseError(format!("{port:?} in {text:?} is not a port: use 1 to 65535"))),
        },
        _ => Ok((text, None)),
    }
}
