//! Pulls, verifies, unpacks and caches OCI images, and keeps built ones in a snapshot store.

mod archive;
mod blocking;
mod budget;
mod cache;
mod credentials;
mod digest;
mod download;
mod entries;
mod error;
mod eviction;
mod image;
mod images;
mod inventory;
mod job;
mod layer;
mod lease;
mod local;
mod manifest;
mod overlay;
mod pull;
mod reference;
mod registry;
mod retry;
mod scope;
mod settings;
mod shared_pulls;
mod skeleton;
mod staging;
mod stored;
#[cfg(test)]
mod tests;
mod transport;
mod tree;
mod unpacking;
mod upgrade;

pub use crate::error::Error;
pub use crate::eviction::{Need, Needs};
pub use crate::image::Image;
pub use crate::images::Images;
pub use crate::inventory::Cached;
pub use crate::job::Pull;
pub use crate::lease::Lease;
pub use crate::reference::{built_name, check_reference, familiar, name_and_digest};
pub use crate::stored::StoredLayer;
