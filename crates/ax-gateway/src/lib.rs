//! A sandbox's only way out. The gateway accepts on sockets that were bound inside the sandbox, judges each
//! connection by [`ax_core::egress`], and dials from outside.
#![cfg(target_os = "linux")]

mod activity;
mod authority;
mod body;
mod client;
mod connection;
mod encoding;
mod exchange;
mod fence;
mod gateway;
mod headers;
mod http2;
mod model;
mod names;
mod outside;
mod overseer;
mod post;
mod redact;
mod relay;
mod resolver;
mod router;
mod sniff;
mod web;

pub use activity::{Activity, Meter};
pub use fence::set_fence;
pub use gateway::{BUNDLE_PATH, Gateway, Listeners, variables};
pub use model::{Accountant, Admitted, ModelAccess, ModelCall, ModelProxy, Receipt, Rejection};
pub use outside::{Outside, Settings};
pub use overseer::{Answer, Overseer, Recorder, Review, Ruling};
pub use post::{Post, PostError};
pub use router::forward;
