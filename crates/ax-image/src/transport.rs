//! The HTTP client of a pull. A registry chooses where its redirects and its token service lead, so the addresses of
//! each hop are checked, and only those are dialled.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ax_core::egress::LocalNetwork;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::{Client, Response, Url, redirect};
use tokio::net::lookup_host;
use tokio::time::timeout;
use url::{Host, Origin};

use crate::error::Cause;
use crate::manifest::MEDIA_TYPES;

const MAX_REDIRECTS: usize = 10;

/// A function that says whether an address is outside the public internet.
pub(crate) type PrivateCheck = fn(IpAddr) -> bool;

#[derive(Clone)]
pub(crate) enum Credential {
    /// A user and a password.
    Password(String, String),
    Token(String),
}

/// Each credential is sent only to its own site.
pub(crate) type Credentials = HashMap<Origin, Credential>;

pub(crate) enum Ask {
    /// The bytes from this offset.
    Get {
        from: u64,
    },
    Head,
    /// A form, which holds a secret and so follows no redirect to another site.
    Post(String),
}

pub(crate) struct Transport {
    client: Client,
    checked: Arc<CheckedAddresses>,
    stall_timeout: Duration,
    /// The check for private addresses, or `None` if this pull may reach them.
    private_check: Option<PrivateCheck>,
}

impl Transport {
    /// Builds the client. This blocks while it reads the host's certificates.
    pub(crate) fn new(
        uses_proxy: bool,
        private_check: Option<PrivateCheck>,
        stall_timeout: Duration,
    ) -> Result<Self, Cause> {
        // This fails only if a crypto provider is installed already.
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let checked = Arc::<CheckedAddresses>::default();
        let builder = Client::builder()
            .user_agent(concat!("ax/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(stall_timeout / 3)
            .redirect(redirect::Policy::none())
            .dns_resolver(checked.clone());
        let client = if uses_proxy { builder } else { builder.no_proxy() }.build().map_err(|error| {
            Cause::Refused(format!("cannot set up TLS: {}; install the host's CA certificates", root_cause(&error)))
        })?;
        Ok(Self { client, checked, stall_timeout, private_check })
    }

    /// Sends a request to `first`, and follows redirects.
    pub(crate) async fn send(&self, first: &Url, ask: &Ask, credentials: &Credentials) -> Result<Response, Cause> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            self.admit(&url).await?;
            let request = match ask {
                Ask::Get { from: 0 } => self.client.get(url.clone()),
                Ask::Get { from } => self.client.get(url.clone()).header(RANGE, format!("bytes={from}-")),
                Ask::Head => self.client.head(url.clone()),
                Ask::Post(form) => {
                    let request = self.client.post(url.clone());
                    request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.clone())
                }
            };
            let request = request.header(ACCEPT, MEDIA_TYPES.join(", ") + ", */*;q=0.1");
            let request = match credentials.get(&url.origin()) {
                Some(Credential::Password(user, password)) => request.basic_auth(user, Some(password)),
                Some(Credential::Token(token)) => request.bearer_auth(token),
                None => request,
            };
            let sent = timeout(self.stall_timeout, request.send()).await.map_err(|_| self.stalled(&url))?;
            let response = sent
                .map_err(|error| Cause::Unavailable(format!("cannot reach {}: {}", site(&url), root_cause(&error))))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) if !matches!(ask, Ask::Post(_)) || next.origin() == first.origin() => url = next,
                _ => return Ok(response),
            }
        }
        Err(Cause::Refused(format!("{} redirects more than {MAX_REDIRECTS} times; tell its operator", site(first))))
    }

    /// Returns the next chunk of the response's body.
    pub(crate) async fn chunk(&self, response: &mut Response) -> Result<Option<bytes::Bytes>, Cause> {
        let chunk = timeout(self.stall_timeout, response.chunk()).await.map_err(|_| self.stalled(response.url()))?;
        chunk.map_err(|error| {
            Cause::Unavailable(format!("the download from {} broke off: {}", site(response.url()), root_cause(&error)))
        })
    }

    async fn admit(&self, url: &Url) -> Result<(), Cause> {
        let Some(is_private) = self.private_check else { return Ok(()) };
        let addresses = addresses(url, self.stall_timeout).await;
        if addresses.iter().any(|address| is_private(*address)) {
            return Err(Cause::Refused(format!(
                "the registry leads to {}, which is on a private network; if it is trusted, the operator can add it to \
                 sandbox.open_registries",
                site(url)
            )));
        }
        self.checked.0.lock().extend(url.domain().map(|name| (name.to_owned(), addresses)));
        Ok(())
    }

    fn stalled(&self, url: &Url) -> Cause {
        Cause::Unavailable(format!("{} stalled for {:?}", site(url), self.stall_timeout))
    }
}

/// A resolver that returns the checked addresses of each name. If addresses are checked at all, only a proxy's name is
/// ever looked up here.
#[derive(Default)]
struct CheckedAddresses(Mutex<HashMap<String, Vec<IpAddr>>>);

impl Resolve for CheckedAddresses {
    fn resolve(&self, name: Name) -> Resolving {
        let checked = self.0.lock().get(name.as_str()).cloned();
        Box::pin(async move {
            let addresses: Vec<SocketAddr> = match checked {
                Some(addresses) if addresses.is_empty() => return Err("its name does not resolve".into()),
                Some(addresses) => addresses.into_iter().map(|address| (address, 0).into()).collect(),
                None => lookup_host((name.as_str(), 0)).await?.collect(),
            };
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// Resolves the URL's host. The list is empty if the name does not resolve here, in which case only a proxy can reach
/// it.
pub(crate) async fn addresses(url: &Url, time_limit: Duration) -> Vec<IpAddr> {
    match url.host() {
        Some(Host::Ipv4(address)) => vec![address.into()],
        Some(Host::Ipv6(address)) => vec![address.into()],
        Some(Host::Domain(name)) => match timeout(time_limit, lookup_host((name, 0))).await {
            Ok(Ok(found)) => found.map(|address| address.ip()).collect(),
            Ok(Err(_)) | Err(_) => Vec::new(),
        },
        None => Vec::new(),
    }
}

/// Returns whether a gateway would treat `address` as private. The host's own addresses are private too.
pub(crate) fn is_private(address: IpAddr) -> bool {
    let Ok(interfaces) = if_addrs::get_if_addrs() else { return true };
    let own = interfaces.iter().map(if_addrs::Interface::ip).collect();
    LocalNetwork { own, ..LocalNetwork::default() }.describe(address).is_some()
}

/// Returns the URL's host and port. A message must not quote more, because the query may be signed.
fn site(url: &Url) -> &str {
    &url[url::Position::BeforeHost..url::Position::AfterPort]
}

/// Returns the innermost cause of `error`. The outer errors say only that a request failed, and quote its URL.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
