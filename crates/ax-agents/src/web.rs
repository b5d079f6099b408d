//! HTTP clients for models, agents and tool servers.

use std::error::Error;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, redirect};
use tokio::sync::OnceCell;

pub fn builder() -> ClientBuilder {
    // This fails only if a crypto provider is installed already.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // A redirect would carry the key to a host that nobody chose.
    Client::builder().redirect(redirect::Policy::none()).user_agent(concat!("ax/", env!("CARGO_PKG_VERSION")))
}

/// Returns the client for A2A agents. It is built once, because loading the system's certificates is slow.
pub(crate) async fn shared() -> reqwest::Result<Client> {
    static CLIENT: OnceCell<Client> = OnceCell::const_new();
    let client = || builder().redirect(crate::redirects::within_origin(|_| {}));
    CLIENT.get_or_try_init(|| async { client().connect_timeout(Duration::from_secs(5)).build() }).await.cloned()
}

/// Returns the innermost cause of `error`. The outer errors only say that a request or a transport failed.
pub(crate) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
