//! Tests that drive the real binary.
#![allow(clippy::unwrap_used)]

mod access;
mod batches;
mod builds;
mod cluster;
mod conversations;
mod disk;
mod e2b;
mod edges;
mod egress;
mod everyday;
mod faults;
mod identity;
mod manifests;
mod models;
mod prepared;
mod rig;
mod runner;
mod runtimes;
mod sandboxes;
mod spine;
mod stored;
mod time_travel;
mod tools;
