//! Requests that the server itself makes to a URL which a user chose. They may reach only what a rule of that user
//! could.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ax_core::egress::Target;
use http::header::{CONTENT_TYPE, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{Request, Uri};

use crate::body;
use crate::host_network::{HostNetwork, Route, RouteError};
use crate::upstream::{Origin, connect};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Post {
    pub url: String,
    pub json: String,
    pub idempotency_key: String,
    /// Whether the server's owner chose the URL, which may then lead to a private address.
    pub owner: bool,
}

/// Why a POST failed. The text never quotes the URL's path, which is often a webhook's secret.
#[derive(Debug)]
pub enum PostError {
    /// The URL is not allowed, so a retry would fail in the same way.
    Denied(String),
    Failed(String),
}

fn denied(why: impl ToString) -> PostError {
    PostError::Denied(why.to_string())
}

/// Returns the parsed URL, its host and port, and whether it uses TLS.
fn parse(url: &str) -> Result<(Uri, Target, bool), PostError> {
    let url: Uri = url.parse().map_err(denied)?;
    let authority = url.authority().ok_or_else(|| denied("the URL names no host"))?.as_str();
    if authority.contains('@') {
        return Err(denied("the URL has a user or a password, which ax does not send; put a token in its path"));
    }
    let secure = url.scheme_str() == Some("https");
    let target = Target::parse(authority, Origin::default_port(secure)).map_err(denied)?;
    Ok((url, target, secure))
}

impl HostNetwork {
    /// Returns the checked addresses that another HTTP client may dial for `url`. The list is empty if that client must
    /// use the host's proxy.
    pub async fn addresses(&self, url: &str, owner: bool) -> Result<Vec<SocketAddr>, String> {
        let checked = async {
            let (_, target, secure) = parse(url)?;
            Ok(match self.route_for_user(&target, secure, owner).await? {
                Route::Direct(addresses) => {
                    addresses.into_iter().map(|address| (address, target.port).into()).collect()
                }
                Route::Proxy(_) => Vec::new(),
            })
        };
        checked.await.map_err(|(PostError::Denied(why) | PostError::Failed(why))| why)
    }

    /// Sends the request, and succeeds if the status is 2xx. Redirects are not followed.
    pub async fn post(&self, post: Post) -> Result<(), PostError> {
        let (url, target, secure) = parse(&post.url)?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request = Request::post(format!("{}{query}", url.path()))
            .header(HOST, authority)
            .header(USER_AGENT, concat!("ax/", env!("CARGO_PKG_VERSION")))
            .header(CONTENT_TYPE, "application/json")
            .header("idempotency-key", post.idempotency_key);
        let exchange = async {
            let route = self.route_for_user(&target, secure, post.owner).await?;
            if let (Route::Proxy(proxy), false) = (&route, secure) {
                request = request.uri(url.clone());
                if let Some(credentials) = proxy.basic_auth() {
                    request = request.header(PROXY_AUTHORIZATION, credentials);
                }
            }
            let request = request.body(body::whole(post.json.into())).map_err(denied)?;
            let sent = async {
                let (_, mut link) = connect(self, &Origin { target: target.clone(), secure }, route).await?;
                link.0.send_request(request).await.map(|response| response.status()).map_err(io::Error::other)
            };
            sent.await.map_err(|cause| PostError::Failed(format!("cannot post to {target}: {cause}")))
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Ok(status)) if status.is_success() => Ok(()),
            Ok(Ok(status)) => Err(PostError::Failed(format!("{target} answered {status}"))),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(PostError::Failed(format!("{target} did not answer within {TIMEOUT:?}"))),
        }
    }

    async fn route_for_user(&self, target: &Target, secure: bool, owner: bool) -> Result<Route, PostError> {
        self.checked_route(target, secure, owner).await.map_err(|error| match error {
            RouteError::Denied(why) => PostError::Denied(why),
            RouteError::Failed(cause) => PostError::Failed(format!("cannot reach {target}: {cause}")),
        })
    }
}
