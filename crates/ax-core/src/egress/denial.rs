//! Why something was denied, and what would allow it.

use std::net::IpAddr;

use super::policy::{Attempt, Policy};
use super::target::{Host, Target};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Denial {
    NoRule,
    /// The host has rules, but none for this method and path.
    NoRequestRule,
    AmbiguousPath(&'static str),
    /// Only a wildcard covers an address that is not public.
    Unnamed {
        address: IpAddr,
        kind: &'static str,
    },
    /// A rule names such an address, in a run that is not the owner's.
    NotOpened {
        address: IpAddr,
        kind: &'static str,
    },
    /// Only `*` covers an address that a rule with `!` takes out of it.
    Excepted(IpAddr),
    ServerPort,
    /// The client announced another name than it connected to, or none.
    OtherName(Option<Host>),
    /// A rule must read the requests, and the client sends none.
    Unreadable,
    /// A credential would cross the network in the clear.
    Cleartext,
    BeyondParent,
}

impl Policy {
    /// The cause of a denial and the way out, for the user and for the agent.
    pub fn explain(&self, attempt: &Attempt, denial: &Denial) -> String {
        let target = &attempt.target;
        match denial {
            Denial::NoRule => format!("no rule allows it; {}", self.advice(target)),
            Denial::NoRequestRule => {
                let (method, path) = attempt.request.clone().unwrap_or_default();
                let path: String = super::path::normalise(&path).unwrap_or(path).chars().take(200).collect();
                let rule = format!("{}, methods: [{method}], paths: [{path:?}]", keys(target));
                format!("no rule allows this method and path; add {{{rule}}} to {}", self.source())
            }
            Denial::AmbiguousPath(what) => {
                format!("its path has {what}, which servers read in different ways, and a rule restricts paths")
            }
            Denial::Unnamed { address, kind } => {
                let advice = self.advice(&Target { host: Host::Ip(*address), port: target.port });
                format!("{address} is {kind}, which only a rule that names it can reach; {advice}")
            }
            Denial::NotOpened { address, kind } => format!(
                "{address} is {kind}, which only the server's owner may name; the operator can open it with \
                 egress.private_networks in ax.yaml"
            ),
            Denial::Excepted(address) => format!("a rule takes {address} out of `*`; {}", self.advice(target)),
            Denial::ServerPort => "that is the ax server's own port, which no rule can open".into(),
            Denial::OtherName(Some(name)) => format!("the client asked it for {name}; connect to that name instead"),
            Denial::OtherName(None) => "the client's TLS handshake names no server; turn on SNI".into(),
            Denial::Unreadable => "its rule has methods, paths, headers or an approval, and so allows only HTTP and \
                                   HTTPS; give that rule a port, and this port a rule of its own"
                .into(),
            Denial::Cleartext => "its rule adds a credential, which is sent over TLS only; use https".into(),
            Denial::BeyondParent => "the run that started this one may not do that".into(),
        }
    }

    fn advice(&self, target: &Target) -> String {
        match &self.gateway {
            Some(_) => format!("add {{{}}} to {}", keys(target), self.source()),
            None => format!("add --allow {target}"),
        }
    }

    fn source(&self) -> String {
        self.gateway.as_ref().map_or_else(|| "a Gateway".into(), |name| format!("the hosts of Gateway {name:?}"))
    }
}

fn keys(target: &Target) -> String {
    format!("host: {:?}, port: {}", target.host.bare(), target.port)
}

/// Whether a command's output has the words in which curl, git, the C library or Node say that a name did not resolve.
pub fn tells_of_no_network(output: &str) -> bool {
    ["ould not resolve host", "failure in name resolution", "EAI_AGAIN"].iter().any(|words| output.contains(words))
}
