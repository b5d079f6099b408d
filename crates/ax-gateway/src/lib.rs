//! A sandbox's only way out. The gateway accepts on sockets that were bound inside the sandbox, judges each
//! connection by [`ax_core::egress`], and dials from outside.
#![cfg(target_os = "linux")]

mod activity;
mod authority;
mod body;
mod client;
mod connection;
mod dispatch;
mod dns;
mod encoding;
mod exchange;
mod fence;
mod gateway;
mod headers;
mod hooks;
mod host_network;
mod http1;
mod http2;
mod model;
mod post;
mod redact;
mod refusal;
mod relay;
mod resolver;
mod router;
mod sniff;
mod upstream;

pub use activity::{Activity, ActivityMeter};
pub use body::with_guard;
pub use fence::set_fence;
pub use gateway::{Gateway, Listeners, variables};
pub use hooks::{BufferedResponse, EgressHooks, ResponseRecorder, ReviewDecision, ReviewRequest};
pub use host_network::{BUNDLE_PATH, HostNetwork, Settings};
pub use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
pub use model::{ModelAccess, ModelCall, ModelDecision, ModelHooks, ModelProxy, Rejection, UsageRecorder};
pub use post::{Post, PostError};
pub use router::forward;
