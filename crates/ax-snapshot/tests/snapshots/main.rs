//! The snapshot store against real folders and real overlays.
#![allow(clippy::unwrap_used)]

mod cleanup;
mod collection;
mod copy;
mod fixture;
mod format;
mod image_root;
mod import;
mod layer;
mod lowers;
mod mirror;
mod operations;
mod overlay;
mod store;
mod upload;
mod watched;
