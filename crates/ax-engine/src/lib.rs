//! Drives runs. ax-core decides what a run does next; this crate does it, and writes it to the log. It knows no gRPC.
//!
//! Each part is built from the few others that it uses, in [`Engine::start`]. The modules are listed from the bottom up,
//! and import only from groups above their own in this list, or from within it.
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

// What all parts share.
pub mod actor;
pub mod caller;
pub mod clock;
pub mod error;
pub mod key_files;
pub mod keys;
pub mod node;
pub mod paging;
pub mod placement;
pub mod settings;

// What a commit to the log needs, and the log.
pub mod capacity;
pub mod collection;
pub mod free_space;
pub mod quota;
pub mod run;
pub mod telemetry;

// Services that act on runs.
pub mod admission;
pub mod budget;
pub mod control;
pub mod documents;
pub mod hosts;
pub mod identity;
pub mod images;
pub mod models;
pub mod network;
mod notices;
pub mod output;
pub mod prepare;
pub mod resources;
pub mod search;
pub mod snapshots;
pub mod thinning;

// What runs do.
pub mod batches;
pub mod children;
mod driver;
mod effects;
pub mod ingress;
mod mcp;
mod skills;
pub mod subagents;
mod timers;

// What clients ask for.
pub mod apply;
pub mod backup;
pub mod build;
pub mod disk_usage;
pub mod files;
pub mod requests;
pub mod retention;
pub mod sandbox_trial;
pub mod sandboxes;
pub mod steps;
pub mod transfer;

mod engine;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Foundation};
