//! Reads manifests and `ax.yaml` into the core's types.

mod config;
#[cfg(test)]
mod fuzz;
pub mod home;
pub mod installed;
pub mod manifest;
pub mod skill;
pub mod yaml;

pub use config::*;
