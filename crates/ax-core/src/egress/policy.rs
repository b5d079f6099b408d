//! Judges connections and requests. The order of rules does not matter: one that matches is enough to allow a
//! request, and one is enough to hold it for an approval.

use std::net::IpAddr;
use std::sync::Arc;

use super::address::{LINK_LOCAL, LocalNetwork};
use super::denial::Denial;
use super::path;
use super::rule::Rule;
use super::spec::Header;
use super::target::{Host, Target};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Policy {
    pub rules: Vec<Rule>,
    /// Whether the run is the owner's, whose rules may name private addresses.
    pub owner: bool,
    /// The Gateway to which a denial tells the user to add a rule. Without one it suggests a flag.
    pub gateway: Option<String>,
    /// The policy of the run that started this one, which must agree to everything.
    pub parent: Option<Arc<Policy>>,
}

/// What is known so far about a connection or a request that a sandbox attempts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    pub target: Target,
    /// The method, and the path without its query.
    pub request: Option<(String, String)>,
    /// What the target's name resolved to.
    pub address: Option<IpAddr>,
}

impl From<Target> for Attempt {
    fn from(target: Target) -> Self {
        Self { target, request: None, address: None }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Permit {
    /// Each request to this target must be judged, so nothing may pass unread.
    pub inspect: bool,
    /// The path to send in place of the client's, where only its normalised form was matched.
    pub path: Option<String>,
    /// The request must be approved. Without a request, some may have to be.
    pub approval: bool,
    pub headers: Vec<Header>,
}

impl Policy {
    pub fn judge(&self, attempt: &Attempt, around: &LocalNetwork) -> Result<Permit, Denial> {
        let target = &attempt.target;
        let mut rules: Vec<&Rule> = self.rules.iter().filter(|rule| rule.covers(target)).collect();
        if rules.is_empty() {
            return Err(Denial::NoRule);
        }
        let (inspect, approval) = (rules.iter().any(|rule| rule.inspects()), rules.iter().any(|rule| rule.approval));
        let mut permit = Permit { inspect, approval, ..Permit::default() };
        if let Some((method, written)) = &attempt.request {
            let normal = rules.iter().any(|rule| rule.restricts_paths()).then(|| path::normalise(written));
            let normal = normal.transpose().map_err(Denial::AmbiguousPath)?;
            let judged = normal.as_ref().unwrap_or(written);
            rules.retain(|rule| rule.takes_method(method));
            permit.approval = rules.iter().filter(|rule| rule.approval).any(|rule| {
                rule.takes_path(judged, path::may_match) || rule.takes_path(written, path::matches_as_written)
            });
            rules.retain(|rule| rule.takes_path(judged, path::matches));
            if rules.is_empty() {
                return Err(Denial::NoRequestRule);
            }
            // A signature may cover the path, so it is rewritten only where it would not match otherwise.
            let fits = |rule: &&Rule| rule.takes_path(written, path::matches_as_written);
            permit.path = normal.filter(|_| path::has_dot_segment(written) || !rules.iter().all(fits));
            permit.headers = rules.iter().flat_map(|rule| rule.headers.clone()).collect();
        }
        if let Some(address) = attempt.address.or(target.host.address()) {
            self.check_address(&rules, address.to_canonical(), target.port, around)?;
        }
        let Some(parent) = &self.parent else { return Ok(permit) };
        let above = parent.judge(attempt, around).map_err(|_| Denial::BeyondParent)?;
        if !permit.headers.iter().all(|header| above.headers.contains(header)) {
            return Err(Denial::BeyondParent);
        }
        Ok(Permit {
            inspect: permit.inspect || above.inspect,
            path: permit.path.or(above.path),
            approval: permit.approval || above.approval,
            headers: permit.headers,
        })
    }

    fn check_address(
        &self,
        matched: &[&Rule],
        address: IpAddr,
        port: u16,
        around: &LocalNetwork,
    ) -> Result<(), Denial> {
        if around.is_server(address, port) {
            return Err(Denial::ServerPort);
        }
        if matched.iter().all(|rule| rule.is_for_any_host())
            && self.rules.iter().any(|rule| rule.excepts(address, port))
        {
            return Err(Denial::Excepted(address));
        }
        let Some(kind) = around.describe(address) else { return Ok(()) };
        // A host name may resolve to a private address that another rule allows, but only if that rule has no
        // conditions, since they would not be checked.
        let mut lenders = matched.iter().copied().chain(self.rules.iter().filter(|rule| !rule.inspects()));
        let by_name = kind != LINK_LOCAL && matched.iter().any(|rule| rule.is_for_one_name());
        if !by_name && !lenders.any(|rule| rule.names(address, port)) {
            Err(Denial::Unnamed { address, kind })
        } else if self.owner || around.opened.iter().any(|net| net.contains(&address)) {
            Ok(())
        } else {
            Err(Denial::NotOpened { address, kind })
        }
    }

    /// Checks the name in a TLS handshake that passes unread. One address may serve many names, allowed or not.
    pub fn check_server_name(&self, target: &Target, name: Option<&Host>) -> Result<(), Denial> {
        let fits = match (&target.host, name) {
            (host, Some(name)) if host == name => true,
            (Host::Name(_), _) => false,
            (Host::Ip(_), None) => true,
            (Host::Ip(_), Some(name)) => {
                let named = Target { host: name.clone(), port: target.port };
                self.judge(&named.into(), &LocalNetwork::default()).is_ok_and(|permit| !permit.inspect)
            }
        };
        fits.then_some(()).ok_or_else(|| Denial::OtherName(name.cloned()))
    }

    /// The first of `rules` that asks for more than this policy gives, if any does.
    pub fn exceeded_by<'a>(&self, rules: &'a [Rule]) -> Option<&'a Rule> {
        rules.iter().find(|rule| !self.rules.iter().any(|ours| ours.includes(rule)))
    }
}
