//! The model proxy's connections to the provider, with the provider's address and key.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::egress::{Rule, Target};
use ax_core::endpoint::{self, Access, Url};
use ax_core::model::Provider;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use parking_lot::Mutex;

use crate::body::{self, Body};

use crate::headers;
use crate::host_network::{HostNetwork, Route, RouteError};
use crate::redact::Redactor;
use crate::upstream::{Http1Connection, Origin, connect, set_target};

/// How long an idle connection is kept. Servers close idle connections, and a request that is sent at that moment
/// fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE: usize = 16;
/// A shorter key is a placeholder for a server that needs none, and masking it would garble answers.
const MIN_SECRET_BYTES: usize = 8;
const BETA_HEADER: &str = "anthropic-beta";
const KEY_HEADERS: [&str; 4] = ["authorization", "x-api-key", "x-goog-api-key", "api-key"];

pub(super) struct Upstream {
    network: Arc<HostNetwork>,
    pub(super) origin: Origin,
    base_url: Url,
    /// The header with the key, and the Model's own headers.
    headers: HeaderMap,
    pub(super) redactor: Redactor,
    idle: Mutex<Vec<(Instant, PooledConnection)>>,
}

/// An open connection to the provider, with the route that it took.
pub(super) struct PooledConnection {
    route: Route,
    pub(super) link: Http1Connection,
}

impl Upstream {
    pub(super) fn new(
        network: Arc<HostNetwork>,
        provider: Provider,
        base_url: &str,
        access: &Access,
    ) -> io::Result<Self> {
        let wrong = || io::Error::other(format!("the base URL {base_url:?} is not an http:// or https:// URL"));
        let url: Uri = base_url.trim().parse().map_err(|_| wrong())?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(wrong());
        };
        let secure = scheme == "https";
        let target = Target::parse(authority.as_str(), Origin::default_port(secure)).map_err(|_| wrong())?;
        target.to_string().parse::<Rule>().map_err(|_| wrong())?;
        let mut headers = HeaderMap::new();
        for (name, value) in access.headers(provider) {
            let value = HeaderValue::try_from(value);
            let value = value.map_err(|_| io::Error::other(format!("the model's {name} is not one line of text")))?;
            headers.insert(HeaderName::try_from(name).map_err(io::Error::other)?, value);
        }
        Ok(Self {
            network,
            origin: Origin { target, secure },
            base_url: base_url.trim().parse().map_err(|_| wrong())?,

            headers,
            redactor: Redactor::new(access.secrets().filter(|secret| secret.len() >= MIN_SECRET_BYTES)),
            idle: Mutex::default(),
        })
    }

    pub(super) async fn connect(&self) -> io::Result<PooledConnection> {
        loop {
            let Some((since, mut connection)) = self.idle.lock().pop() else { break };
            if since.elapsed() < IDLE_TIMEOUT && connection.link.0.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        let route = match self.network.checked_route(&self.origin.target, self.origin.secure, true).await {
            Ok(route) => route,
            Err(RouteError::Denied(why)) => return Err(io::Error::other(why)),
            Err(RouteError::Failed(cause)) => return Err(cause),
        };
        connect(&self.network, &self.origin, route).await.map(|(route, link)| PooledConnection { route, link })
    }

    /// Keeps a connection for reuse. Its last response must have been read to the end.
    pub(super) fn keep(&self, connection: PooledConnection) {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < IDLE_TIMEOUT);
        if idle.len() < MAX_IDLE {
            idle.push((Instant::now(), connection));
        }
    }

    /// Returns the client's request with the real key in it. `target` is the path and the query below the base URL.
    pub(super) fn request(
        &self,
        connection: &PooledConnection,
        mut parts: Parts,
        target: &str,
        body: Bytes,
    ) -> io::Result<Request<Body>> {
        headers::remove_hop_by_hop(&mut parts.headers, |_| false);
        headers::remove_overrides(&mut parts.headers);
        headers::ask_for_uncompressed(&mut parts.headers);
        KEY_HEADERS.into_iter().for_each(|name| drop(parts.headers.remove(name)));
        [CONTENT_LENGTH, TRANSFER_ENCODING, EXPECT].into_iter().for_each(|name| drop(parts.headers.remove(name)));
        // The agent's own beta features are kept beside those of the Model.
        let features: Vec<_> = parts.headers.get_all(BETA_HEADER).iter().cloned().collect();
        parts.headers.extend(self.headers.clone());
        if self.headers.contains_key(BETA_HEADER) {
            for value in features {
                parts.headers.append(BETA_HEADER, value);
            }
        }
        let url = endpoint::join(&self.base_url, target);
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        set_target(&mut parts, &self.origin, &connection.route, &format!("{}{query}", url.path()))?;
        Ok(Request::from_parts(parts, body::whole(body)))
    }
}
