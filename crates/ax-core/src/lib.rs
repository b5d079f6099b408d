//! Events, state machines and policy. Everything here is synchronous and pure: a run's state is a fold over its
//! log, and what to do next is a function of that state and the time.

pub mod access;
pub mod backoff;
pub mod batch;
pub mod bill;
pub mod budget;
pub mod catalog;
pub mod child;
pub mod conversation;
pub mod data;
pub mod disk_usage;
pub mod egress;
pub mod endpoint;
pub mod event;
pub mod export;
pub mod folders;
pub mod id;
mod id_table;
pub mod identity;
pub mod idle;
pub mod job;
pub mod keep_history;
pub mod manifest;
pub mod message;
pub mod model;
pub mod notice;
pub mod output;
pub mod owner;
pub mod prepare;
pub mod price;
pub mod quantity;
pub mod refusal;
pub mod replay;
pub mod resource;
pub mod sandbox;
pub mod schedule;
pub mod selector;
pub mod spec;
pub mod state;
pub mod summary;
pub mod task;
pub mod thinning;
pub mod trace;
pub mod visible;
pub mod worker;

pub use jiff::Timestamp;

/// `wait` after `time`, or the end of time if that is too far off.
pub fn later(time: Timestamp, wait: std::time::Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}
