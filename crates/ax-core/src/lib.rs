//! Events, state machines and policy. Everything here is synchronous and pure.

pub mod id;
pub mod message;
pub mod model;
