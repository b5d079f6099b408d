//! Protocol types, manifests and ax.yaml.

pub mod config;
pub mod executor;
#[cfg(test)]
mod fuzz;
pub mod guest;
pub mod home;
pub mod installed;
pub mod legacy;
pub mod loopback;
pub mod manifest;
pub mod orchestrator;
pub mod skill;
pub mod unknown_fields;
pub mod v1;
pub mod yaml;

/// An encoded `FileDescriptorSet` of every protocol and its imports, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
