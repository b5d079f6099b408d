//! Translates the formats of Google's AX: its SQLite logs and its orchestrator's messages. It also finds the fields of
//! a request that come from another version of a protocol.

pub mod legacy;
pub mod orchestrator;
pub mod unknown_fields;

use std::sync::LazyLock;

use prost_reflect::DescriptorPool;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(ax_proto::DESCRIPTORS).expect("the build wrote valid descriptors"));
