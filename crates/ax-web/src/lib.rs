//! The web pages, and the bridge by which they call `ax.v1`. Nothing here decides what a caller may do: each call is
//! passed on, as gRPC, to the service that every other client calls.
#![forbid(unsafe_code)]

mod bridge;
mod guard;
pub mod loopback;
mod pages;
mod terminal;
mod trajectory;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
pub use bridge::Backend;
pub use guard::{Hosts, guard};

/// Returns the routes of the pages and of the bridge. The pages are the same for everybody, and hold no data.
pub fn routes<B: Backend>(backend: B, hosts: Hosts) -> Router {
    Router::new()
        .route("/", get(pages::index))
        .route("/ui/{file}", get(pages::file))
        .route("/ui/vendor/{file}", get(pages::bundled))
        .route("/ui/api/{method}", post(bridge::call::<B>))
        .route("/ui/terminal", get(terminal::open::<B>))
        .route_layer(from_fn_with_state(hosts, guard))
        .with_state(backend)
}
