//! Tests that drive the real binary.
#![allow(clippy::unwrap_used)]

mod egress;
mod rig;
mod runner;
mod spine;
