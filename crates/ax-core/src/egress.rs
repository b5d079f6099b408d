//! What a sandbox may reach: the rules, and the judgement of each connection and request by them.

mod address;
mod approval;
mod decision;
mod denial;
mod path;
mod policy;
mod rule;
mod target;
#[cfg(test)]
mod tests;

pub use address::Surroundings;
pub use approval::{Approvals, HeldRequest, Hold, is_for_request};
pub use decision::{Decision, Tally, Verdict};
pub use denial::{Denial, tells_of_no_network};
pub use ipnet::IpNet;
pub use policy::{Attempt, Permit, Policy};
pub use rule::Rule;
pub use target::{HOST_LOOPBACK, Host, Target};
