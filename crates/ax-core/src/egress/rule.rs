//! One entry of an allowlist, parsed.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::spec::{Approval, Header, HostRule};
use super::target::{HOST_LOOPBACK, Host, Target};
use super::{address, path};
use crate::id::ParseError;

/// These say where a request goes and where it ends, so the gateway alone sets them.
const FRAMING: [&str; 6] = ["host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"];

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    hosts: Hosts,
    /// Zero for any.
    port: u16,
    methods: Vec<String>,
    paths: Vec<String>,
    pub(super) approval: bool,
    pub(super) headers: Vec<Header>,
}

#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    Any,
    /// The names that end with this, which starts with a dot.
    Below(String),
    Name(String),
    Block(IpNet),
    /// No host. These addresses are taken out of [`Hosts::Any`].
    Except(IpNet),
}

impl Hosts {
    fn parse(text: &str) -> Result<Self, ParseError> {
        if text == "*" {
            return Ok(Self::Any);
        }
        if let Ok(block) = text.parse::<IpNet>() {
            return Ok(Self::Block(block.trunc()));
        }
        match (text.starts_with("*."), text.strip_prefix("*.").unwrap_or(text).parse()?) {
            (false, host) => Ok(Self::just(&host)),
            (true, Host::Name(name)) => Ok(Self::Below(format!(".{name}"))),
            (true, Host::Ip(_)) => Err(ParseError(format!("{text:?} is not a host: use a block such as 10.0.0.0/8"))),
        }
    }

    fn just(host: &Host) -> Self {
        match host {
            Host::Name(name) => Self::Name(name.clone()),
            Host::Ip(address) => Self::Block((*address).into()),
        }
    }

    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any | Self::Below(_), Self::Name(name)) if name == HOST_LOOPBACK => false,
            (Self::Any, _) => true,
            (_, Self::Except(_)) => true,
            (Self::Below(end), Self::Below(name) | Self::Name(name)) => name.ends_with(end),
            (Self::Name(ours), Self::Name(theirs)) => ours == theirs,
            (Self::Block(ours), Self::Block(theirs)) => ours.contains(theirs),
            _ => false,
        }
    }

    fn is_one_address(&self) -> bool {
        matches!(self, Self::Block(block) if block.prefix_len() == block.max_prefix_len())
    }

    fn is_private(&self) -> bool {
        matches!(self, Self::Block(block) if address::is_private(block))
    }
}

impl TryFrom<&HostRule> for Rule {
    type Error = ParseError;

    fn try_from(rule: &HostRule) -> Result<Self, ParseError> {
        let hosts = Hosts::parse(&rule.host)?;
        let open_ended = hosts == Hosts::Any || (matches!(hosts, Hosts::Block(_)) && !hosts.is_one_address());
        if open_ended && !rule.headers.is_empty() {
            let host = &rule.host;
            return Err(ParseError(format!("headers on {host:?} would go to any server there: name the host")));
        }
        if let Some(header) = rule.headers.iter().find(|header| FRAMING.contains(&&*header.name.to_lowercase())) {
            return Err(ParseError(format!("the header {:?} cannot be added: the gateway sets it", header.name)));
        }
        Ok(Self {
            hosts,
            port: rule.port,
            methods: rule.methods.iter().map(|method| method.to_uppercase()).collect(),
            paths: rule.paths.iter().map(|pattern| parse_path(pattern)).collect::<Result<_, _>>()?,
            approval: rule.approval == Approval::Required,
            headers: rule.headers.clone(),
        })
    }
}

impl FromStr for Rule {
    type Err = ParseError;

    /// `HOST[:PORT]` or `!ADDRESSES`, as `--allow` takes them.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let Some(excepted) = text.strip_prefix('!') else { return Self::try_from(&text.parse::<HostRule>()?) };
        match Self::try_from(&excepted.parse::<HostRule>()?)? {
            rule @ Self { hosts: Hosts::Block(block), .. } => Ok(Self { hosts: Hosts::Except(block), ..rule }),
            _ => Err(ParseError(format!("{text:?}: only an address or a block such as 192.0.2.0/24 can follow `!`"))),
        }
    }
}

fn parse_path(pattern: &str) -> Result<String, ParseError> {
    let normal = if pattern.contains('?') { Err("a query") } else { path::normalise(pattern) };
    normal.map_err(|what| ParseError(format!("the path {pattern:?} has {what}, so no request could match it")))
}

impl Rule {
    pub(super) fn covers(&self, target: &Target) -> bool {
        self.has_port(target.port) && self.hosts.includes(&Hosts::just(&target.host))
    }

    pub(super) fn takes_method(&self, method: &str) -> bool {
        // Some servers take `delete` for `DELETE`, which would otherwise slip past an approval.
        self.methods.is_empty() || self.methods.iter().any(|ours| ours.eq_ignore_ascii_case(method))
    }

    pub(super) fn takes_path(&self, path: &str, matches: fn(&str, &str) -> bool) -> bool {
        !self.restricts_paths() || self.paths.iter().any(|pattern| matches(pattern, path))
    }

    pub(super) fn restricts_paths(&self) -> bool {
        !self.paths.is_empty() && self.paths.iter().all(|pattern| pattern != "/*")
    }

    pub(super) fn inspects(&self) -> bool {
        self.approval || !(self.methods.is_empty() && self.paths.is_empty() && self.headers.is_empty())
    }

    pub(super) fn is_for_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    pub(super) fn excepts(&self, address: IpAddr, port: u16) -> bool {
        self.has_port(port) && matches!(self.hosts, Hosts::Except(block) if block.contains(&address))
    }

    pub(super) fn is_for_one_name(&self) -> bool {
        matches!(self.hosts, Hosts::Name(_))
    }

    /// Whether the rule explicitly names this non-public address, as opposed to covering it with a wildcard.
    pub(super) fn names(&self, address: IpAddr, port: u16) -> bool {
        (self.hosts.is_one_address() || self.hosts.is_private()) && self.covers(&Target { host: address.into(), port })
    }

    /// Whether this rule allows everything that `other` allows.
    pub(super) fn includes(&self, other: &Self) -> bool {
        let within = |ours: &[String], theirs: &[String], fits: fn(&str, &str) -> bool| {
            let fits_one = |theirs: &String| ours.iter().any(|ours| fits(ours, theirs));
            ours.is_empty() || (!theirs.is_empty() && theirs.iter().all(fits_one))
        };
        self.hosts.includes(&other.hosts)
            && (self.hosts.is_private() || !other.hosts.is_private())
            && self.has_port(other.port)
            && within(&self.methods, &other.methods, |ours, theirs| ours == theirs)
            && within(&self.paths, &other.paths, path::matches)
            && (other.approval || !self.approval)
            && other.headers.iter().all(|header| self.headers.contains(header))
    }

    fn has_port(&self, port: u16) -> bool {
        self.port == 0 || self.port == port
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Below(end) => write!(f, "*{end}"),
            Hosts::Name(name) => f.write_str(name),
            Hosts::Block(block) if self.hosts.is_one_address() => Host::Ip(block.addr()).fmt(f),
            Hosts::Block(block) => block.fmt(f),
            Hosts::Except(block) => write!(f, "!{block}"),
        }?;
        if self.port == 0 { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}
