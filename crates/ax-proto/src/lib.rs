//! The types, clients and servers that are generated from `proto/`, and their conversions to the core's types.

pub mod executor;
pub mod v1;

/// The services for processes and files in a Task's sandbox: package `ateenv.v1alpha`.
pub mod guest {
    tonic::include_proto!("ateenv.v1alpha");
}

/// The protocol of Google's AX orchestrator: package `ax.v1alpha1`.
pub mod orchestrator {
    tonic::include_proto!("ax.v1alpha1");
}

/// An encoded `FileDescriptorSet` of every protocol and its imports, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The header that `ax e2b` adds to each request. It is [`RELAYED_WITH_KEY`] if the request had that command's API key.
pub const RELAYED_HEADER: &str = "ax-relayed";
pub const RELAYED_WITH_KEY: &str = "with-key";
/// The header that names the atespace of a request in E2B's protocol.
pub const ATESPACE_HEADER: &str = "ax-atespace";
