//! The provider's side: its address, its key, and the connections that are kept open to it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ax_core::egress::{Attempt, Policy, Target};
use ax_core::endpoint::{self, Access, Url};
use ax_core::model::Provider;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};

use crate::body::{self, Body};
use crate::exchange::{Link, aim, handshake};
use crate::gateway::lock;
use crate::headers;
use crate::outside::{Outside, Route};
use crate::redact::Redactor;
use crate::web::Origin;

/// Servers close idle connections, and one that does so just as a request is sent fails it.
const KEPT_FOR: Duration = Duration::from_secs(30);
const MOST_KEPT: usize = 16;
/// A shorter key is a stand-in for a server that wants none, and masking it would garble answers.
const SHORTEST_SECRET: usize = 8;
const FEATURES: &str = "anthropic-beta";
const KEY_HEADERS: [&str; 4] = ["authorization", "x-api-key", "x-goog-api-key", "api-key"];

pub(super) struct Upstream {
    outside: Arc<Outside>,
    pub(super) origin: Origin,
    base_url: Url,
    /// Allows the provider's host alone, so that its addresses are checked as any others are.
    policy: Policy,
    /// The key, and the Model's own headers.
    headers: HeaderMap,
    pub(super) redactor: Redactor,
    idle: Mutex<Vec<(Instant, Line)>>,
}

/// An open connection.
pub(super) struct Line {
    route: Route,
    pub(super) link: Link,
}

impl Upstream {
    pub(super) fn new(outside: Arc<Outside>, provider: Provider, base_url: &str, access: &Access) -> io::Result<Self> {
        let wrong = || io::Error::other(format!("the base URL {base_url:?} is not an http:// or https:// URL"));
        let url: Uri = base_url.trim().parse().map_err(|_| wrong())?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(wrong());
        };
        let secure = scheme == "https";
        let target = Target::parse(authority.as_str(), Origin::default_port(secure)).map_err(|_| wrong())?;
        let rules = vec![target.to_string().parse().map_err(|_| wrong())?];
        let mut headers = HeaderMap::new();
        for (name, value) in access.headers(provider) {
            let value = HeaderValue::try_from(value);
            let value = value.map_err(|_| io::Error::other(format!("the model's {name} is not one line of text")))?;
            headers.insert(HeaderName::try_from(name).map_err(io::Error::other)?, value);
        }
        Ok(Self {
            outside,
            origin: Origin { target, secure },
            base_url: base_url.trim().parse().map_err(|_| wrong())?,
            policy: Policy { rules, owner: true, ..Policy::default() },
            headers,
            redactor: Redactor::new(access.secrets().filter(|secret| secret.len() >= SHORTEST_SECRET)),
            idle: Mutex::default(),
        })
    }

    pub(super) async fn connect(&self) -> io::Result<Line> {
        loop {
            let Some((since, mut line)) = lock(&self.idle).pop() else { break };
            if since.elapsed() < KEPT_FOR && line.link.0.ready().await.is_ok() {
                return Ok(line);
            }
        }
        let (Origin { target, secure }, route) = (&self.origin, self.route().await?);
        let link = match secure {
            true => handshake(self.outside.secure(route.tunnel(target).await?, &target.host).await?).await,
            false => handshake(route.dial(target.port).await?).await,
        };
        Ok(Line { route, link: link.map_err(io::Error::other)? })
    }

    async fn route(&self) -> io::Result<Route> {
        let Origin { target, secure } = &self.origin;
        let (addresses, proxy) = match (self.outside.resolve(&target.host).await, self.outside.proxy(target, !secure)) {
            (Err(_), Some(proxy)) => return Ok(Route::Proxy(proxy)),
            (addresses, proxy) => (addresses?, proxy),
        };
        let around = self.outside.surroundings()?;
        for address in &addresses {
            let attempt = Attempt { address: Some(*address), ..target.clone().into() };
            let judged = self.policy.judge(&attempt, &around);
            judged.map_err(|denial| io::Error::other(self.policy.explain(&attempt, &denial)))?;
        }
        let proxy = proxy.filter(|_| !addresses.iter().any(std::net::IpAddr::is_loopback));
        Ok(proxy.map_or(Route::Direct(addresses), Route::Proxy))
    }

    /// For a connection whose response has been read to its end.
    pub(super) fn keep(&self, line: Line) {
        let mut idle = lock(&self.idle);
        idle.retain(|(since, _)| since.elapsed() < KEPT_FOR);
        if idle.len() < MOST_KEPT {
            idle.push((Instant::now(), line));
        }
    }

    /// The client's request with the real key. `target` is its path and query below the base URL.
    pub(super) fn request(
        &self,
        line: &Line,
        mut parts: Parts,
        target: &str,
        body: Bytes,
    ) -> io::Result<Request<Body>> {
        headers::next_hop(&mut parts.headers, |_| false);
        headers::remove_overrides(&mut parts.headers);
        headers::ask_for_plain(&mut parts.headers);
        KEY_HEADERS.into_iter().for_each(|name| drop(parts.headers.remove(name)));
        [CONTENT_LENGTH, TRANSFER_ENCODING, EXPECT].into_iter().for_each(|name| drop(parts.headers.remove(name)));
        // An agent may need features of its own beside the Model's.
        let features: Vec<_> = parts.headers.get_all(FEATURES).iter().cloned().collect();
        parts.headers.extend(self.headers.clone());
        if self.headers.contains_key(FEATURES) {
            for value in features {
                parts.headers.append(FEATURES, value);
            }
        }
        let url = endpoint::join(&self.base_url, target);
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        aim(&mut parts, &self.origin, &line.route, &format!("{}{query}", url.path()))?;
        Ok(Request::from_parts(parts, body::whole(body)))
    }
}
