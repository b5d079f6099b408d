//! A request that the server makes to a URL which a user chose. It may reach what a rule of that user's could.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ax_core::egress::{Attempt, Policy, Target};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{Request, StatusCode, Uri};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use crate::outside::{Outside, Route};

const PATIENCE: Duration = Duration::from_secs(20);

pub struct Post {
    pub url: String,
    pub json: String,
    pub idempotency_key: String,
    /// Whether the URL is the owner's, and so may name a private address.
    pub owner: bool,
}

/// Neither quotes the URL's path, which often is the secret of a hook.
#[derive(Debug)]
pub enum PostError {
    /// Another try would end the same way.
    Denied(String),
    Failed(String),
}

fn denied(why: impl ToString) -> PostError {
    PostError::Denied(why.to_string())
}

/// Also where the URL leads, and whether with TLS.
fn parse(url: &str) -> Result<(Uri, Target, bool), PostError> {
    let url: Uri = url.parse().map_err(denied)?;
    let authority = url.authority().ok_or_else(|| denied("the URL names no host"))?.as_str();
    if authority.contains('@') {
        return Err(denied("the URL has a user or a password, which ax does not send; put a token in its path"));
    }
    let secure = url.scheme_str() == Some("https");
    let target = Target::parse(authority, if secure { 443 } else { 80 }).map_err(denied)?;
    Ok((url, target, secure))
}

impl Outside {
    /// The addresses that another client may dial for `url`. There are none where it is to ask the host's proxy.
    pub async fn addresses(&self, url: &str, owner: bool) -> Result<Vec<SocketAddr>, String> {
        let checked = async {
            let (_, target, secure) = parse(url)?;
            Ok(match self.checked_route(&target, secure, owner).await? {
                Route::Direct(addresses) => {
                    addresses.into_iter().map(|address| (address, target.port).into()).collect()
                }
                Route::Proxy(_) => Vec::new(),
            })
        };
        checked.await.map_err(|(PostError::Denied(why) | PostError::Failed(why))| why)
    }

    /// Succeeds on a status of 2xx. A redirect is not followed.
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
            let route = self.checked_route(&target, secure, post.owner).await?;
            if let (Route::Proxy(proxy), false) = (&route, secure) {
                request = request.uri(url.clone());
                if let Some(credentials) = proxy.basic_auth() {
                    request = request.header(PROXY_AUTHORIZATION, credentials);
                }
            }
            let request = request.body(Full::from(post.json)).map_err(denied)?;
            let sent = async {
                match secure {
                    true => send(self.secure(route.tunnel(&target).await?, &target.host).await?, request).await,
                    false => send(route.dial(target.port).await?, request).await,
                }
            };
            sent.await.map_err(|cause| PostError::Failed(format!("cannot post to {target}: {cause}")))
        };
        match tokio::time::timeout(PATIENCE, exchange).await {
            Ok(Ok(status)) if status.is_success() => Ok(()),
            Ok(Ok(status)) => Err(PostError::Failed(format!("{target} answered {status}"))),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(PostError::Failed(format!("{target} did not answer within {PATIENCE:?}"))),
        }
    }

    /// Only the addresses that were judged are dialled, so a later answer of the DNS changes nothing.
    async fn checked_route(&self, target: &Target, secure: bool, owner: bool) -> Result<Route, PostError> {
        let failed = |cause| PostError::Failed(format!("cannot reach {target}: {cause}"));
        let policy = Policy { rules: vec![target.to_string().parse().map_err(denied)?], owner, ..Policy::default() };
        let (addresses, proxy) = match (self.resolve(&target.host).await, self.proxy(target, !secure)) {
            (Err(_), Some(proxy)) => return Ok(Route::Proxy(proxy)),
            (addresses, proxy) => (addresses.map_err(failed)?, proxy),
        };
        let around = self.surroundings().map_err(failed)?;
        for address in &addresses {
            let attempt = Attempt { address: Some(*address), ..target.clone().into() };
            policy.judge(&attempt, &around).map_err(|denial| denied(policy.explain(&attempt, &denial)))?;
        }
        let proxy = proxy.filter(|_| !addresses.iter().any(IpAddr::is_loopback));
        Ok(proxy.map_or(Route::Direct(addresses), Route::Proxy))
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<StatusCode, Box<dyn Error + Send + Sync>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(crate::fence::Fenced(stream))).await?;
    let _driving = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await?.status())
}
