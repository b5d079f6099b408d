//! What a sandbox may reach: the rules, and the judgement of each connection and request by them.

mod address;
mod decision;
mod denial;
mod held;
mod path;
mod policy;
mod rule;
mod spec;
mod target;
#[cfg(test)]
mod tests;

pub use address::LocalNetwork;
pub use decision::{Decision, Tally, Verdict};
pub use denial::{Denial, tells_of_no_network};
pub(crate) use held::ID_PREFIX;
pub use held::{HeldRequest, is_for_request};
pub use ipnet::IpNet;
pub use policy::{Attempt, Permit, Policy};
pub use rule::Rule;
pub(crate) use spec::check_host;
pub use spec::{Approval, Header, HostRule, Identity};
pub use target::{HOST_LOOPBACK, Host, Target};
