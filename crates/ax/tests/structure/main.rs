//! Checks that imports point one way, between crates and between the modules of each crate.
#![allow(clippy::unwrap_used)]

mod crates;
mod cycles;
mod imports;

use std::path::Path;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}
