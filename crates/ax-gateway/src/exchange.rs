//! Forwards one HTTP request: checks it, has it reviewed, adds credentials, records it, sends it and redacts the
//! response.

use std::io;

use ax_core::egress::{Attempt, Denial, Permit, Target};
use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};

use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;

use crate::body::{self, Body, BodyBuffer, FallibleBody, Read};
use crate::connection::Connection;
use crate::encoding::Decoder;
use crate::headers;
use crate::hooks::{ReviewDecision, ReviewRequest};
use crate::host_network::Route;
use crate::redact::Redactor;
use crate::refusal::Refusal;
use crate::upstream::{Http1Connection, Http2Upstream, Origin, connect, set_target};

/// The two ends of a connection that has switched protocols.
pub(crate) struct Upgrade {
    pub(crate) client: OnUpgrade,
    pub(crate) upstream: OnUpgrade,
    pub(crate) redactor: Redactor,
}

/// Forwards the requests of one client connection, one at a time.
pub(crate) struct Forwarder<'a> {
    connection: &'a Connection,
    /// The server that the client connected to, or `None` if the client speaks to the proxy.
    origin: Option<Origin>,
    upstream: Option<Upstream>,
    /// The shared HTTP/2 connection to the server. If it is set, `upstream` is unused and this value forwards a single
    /// request.
    multiplexed: Option<&'a Http2Upstream>,
    pub(crate) upgrade: Option<Upgrade>,
    /// Whether the last request failed on an upstream connection that had been used before.
    pub(crate) failed_on_reuse: bool,
}

struct Upstream {
    origin: Origin,
    route: Route,
    link: Http1Connection,
}

impl<'a> Forwarder<'a> {
    pub(crate) fn new(connection: &'a Connection, origin: Option<Origin>) -> Self {
        Self { connection, origin, upstream: None, multiplexed: None, upgrade: None, failed_on_reuse: false }
    }

    pub(crate) fn multiplexed(connection: &'a Connection, origin: Origin, upstream: &'a Http2Upstream) -> Self {
        Self { multiplexed: Some(upstream), ..Self::new(connection, Some(origin)) }
    }

    pub(crate) async fn forward(&mut self, request: Request<Incoming>) -> Result<Response<FallibleBody>, Refusal> {
        let connection = self.connection;
        let (mut parts, body) = request.into_parts();
        let (origin, attempt) = self.address(&parts).await?;
        let permit = connection.judge(&attempt, false).await?;
        let query = parts.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = format!("{}{query}", permit.path.as_deref().unwrap_or(parts.uri.path()));
        let review = ReviewRequest {
            method: parts.method.clone(),
            url: format!("{origin}{path}"),
            headers: Default::default(),
            credentials: permit.headers.iter().map(|header| header.name.clone()).collect(),
            body: Default::default(),
            approval: permit.approval,
        };
        let (body, recorder) = match self.review(&attempt, review, &parts, body).await? {
            (body, ReviewDecision::Send) => (body, None),
            // A recording does not store trailers, and gRPC cannot be replayed without them, so an HTTP/2 response is
            // not recorded. Its outcome stays unknown, and a later attempt asks before it sends the request again.
            (body, ReviewDecision::Record(recorder)) => (body, self.multiplexed.is_none().then_some(recorder)),
            (_, ReviewDecision::Deny(reason)) => {
                return Err(connection.refuse(&attempt, StatusCode::FORBIDDEN, reason).await);
            }
            (_, ReviewDecision::Answer(answer)) => return Ok(body::fallible(body::answer(answer))),
        };

        // The gateway declines upgrades to HTTP/2. The client then goes on with HTTP/1, whose requests can still be
        // read.
        if parts.headers.get(UPGRADE).is_some_and(|protocol| protocol == "h2c") {
            parts.headers.remove(UPGRADE);
        }
        if parts.headers.contains_key(UPGRADE) {
            connection.admit_opaque(&attempt).await?;
        }
        let (route, open) = match self.reusable(&origin).await {
            Some(reusable) => reusable,
            None => (connection.route(&attempt, !origin.secure && self.multiplexed.is_none()).await?, None),
        };
        // The request is checked again, because the policy may have changed during the review, and the rules that match
        // it may not allow the resolved address.
        let now = connection.judge(&Attempt { address: route.address(), ..attempt.clone() }, false).await?;
        if (now.approval && !permit.approval) || now.path != permit.path {
            let reason = "the rules changed meanwhile; send it again".into();
            return Err(connection.refuse(&attempt, StatusCode::CONFLICT, reason).await);
        }
        let credentials = self.credentials(&attempt, &now, origin.secure || route.is_loopback()).await?;
        let redactor = connection.shared.sent.lock().redactor(&origin.target.host);
        let unchecked = !now.inspect && redactor.is_empty();
        headers::remove_hop_by_hop(&mut parts.headers, |to| {
            unchecked || to.as_bytes().eq_ignore_ascii_case(b"websocket")
        });
        if now.inspect {
            headers::remove_overrides(&mut parts.headers);
        }
        if !redactor.is_empty() {
            headers::ask_for_uncompressed(&mut parts.headers);
        }
        credentials.into_iter().rev().for_each(|(name, value)| drop(parts.headers.insert(name, value)));
        let client = parts.extensions.remove::<OnUpgrade>();
        if self.multiplexed.is_some() {
            parts.headers.remove(HOST);
            parts.uri = format!("{origin}{path}").parse().map_err(Refusal::bad_request)?;
        } else {
            set_target(&mut parts, &origin, &route, &path)?;
        }

        connection.allow(&attempt).await?;
        let is_reused = open.is_some();
        let (mut parts, body) = match self.send(origin, route, open, Request::from_parts(parts, body)).await {
            Ok(response) => response.into_parts(),
            Err(cause) => {
                self.failed_on_reuse = is_reused;
                return Err(connection.fail(&attempt, cause).await);
            }
        };

        let mut length = body.size_hint().exact();
        let ends_at_close =
            length.is_none() && self.multiplexed.is_none() && !parts.headers.contains_key(TRANSFER_ENCODING);
        let mut decoder = Decoder::Plain;
        if !redactor.is_empty() {
            let taken = if body.is_end_stream() { Ok(decoder) } else { Decoder::take(&mut parts.headers) };
            let Some(taken) = taken.ok().filter(|_| headers::is_uncompressed(&parts.headers)) else {
                let cause = "the response is compressed in a way that ax cannot undo, and could hide the credential";
                return Err(connection.fail(&attempt, cause).await);
            };
            decoder = taken;
            if !matches!(decoder, Decoder::Plain) {
                parts.headers.remove(CONTENT_LENGTH);
                length = None;
            }
            if let Some(reason) = parts.extensions.remove::<ReasonPhrase>()
                && let Ok(masked) = ReasonPhrase::try_from(redactor.fresh().push(reason.into(), true))
            {
                parts.extensions.insert(masked);
            }
            redactor.headers(&mut parts.headers);
        }
        let body = body::received(body, ends_at_close);
        let switches = parts.status == StatusCode::SWITCHING_PROTOCOLS;
        headers::remove_hop_by_hop(&mut parts.headers, |_| switches);
        parts.version = Version::HTTP_11;
        if let (true, Some(client), Some(upstream)) = (switches, client, parts.extensions.remove()) {
            self.upgrade = Some(Upgrade { client, upstream, redactor });
            return Ok(Response::from_parts(parts, body));
        }
        let response = Response::from_parts(parts, body::redacted(body, decoder, redactor));
        Ok(match recorder {
            Some(recorder) => {
                body::recorded(response, length, BodyBuffer::new(&connection.shared.buffer_space), recorder).await
            }
            None => response,
        })
    }

    /// Returns the request's destination. The URL and each `Host` header must name the host that the client connected
    /// to.
    async fn address(&mut self, parts: &Parts) -> Result<(Origin, Attempt), Refusal> {
        let connection = self.connection;
        let parse = |authority: &str, secure| {
            Target::parse(authority, Origin::default_port(secure))
                .map(|target| connection.restore_name(target))
                .map_err(Refusal::bad_request)
        };
        if parts.method == Method::CONNECT {
            return Err(Refusal::bad_request("CONNECT must be the first request on a connection to the proxy"));
        }
        let in_url = match (parts.uri.scheme_str(), parts.uri.authority()) {
            (Some(scheme @ ("http" | "https")), Some(authority)) => {
                let without_user = authority.as_str().rsplit('@').next().unwrap_or_default();
                Some(Origin { target: parse(without_user, scheme == "https")?, secure: scheme == "https" })
            }
            _ => None,
        };
        let origin = self.origin.as_ref().or(in_url.as_ref());
        let origin = origin
            .ok_or_else(|| Refusal::bad_request("this is a proxy: ask it for a whole http:// or https:// URL"))?
            .clone();
        let request = Some((parts.method.to_string(), parts.uri.path().into()));
        let attempt = Attempt { target: origin.target.clone(), request, address: None };
        let mut named_hosts: Vec<_> = in_url.into_iter().map(|origin| origin.target.host).collect();
        for value in parts.headers.get_all(HOST) {
            named_hosts.push(parse(value.to_str().map_err(Refusal::bad_request)?, origin.secure)?.host);
        }
        match named_hosts.into_iter().find(|host| *host != origin.target.host) {
            Some(other) => Err(connection.deny(&attempt, &Denial::OtherName(Some(other))).await),
            None => Ok((origin, attempt)),
        }
    }

    async fn review(
        &mut self,
        attempt: &Attempt,
        mut review: ReviewRequest,
        parts: &Parts,
        body: Incoming,
    ) -> Result<(Body, ReviewDecision), Refusal> {
        let (connection, shared) = (self.connection, &self.connection.shared);
        if !review.approval && !shared.hooks.reviews_all() {
            return Ok((body.boxed_unsync(), ReviewDecision::Send));
        }
        if !review.approval && self.multiplexed.is_some() {
            // An HTTP/2 body may be a stream that ends only after the response has begun, so it cannot be buffered for
            // a review. The request is admitted like an opaque connection.
            return connection.admit_opaque(attempt).await.map(|()| (body.boxed_unsync(), ReviewDecision::Send));
        }
        review.headers = parts.headers.clone();
        headers::remove_hop_by_hop(&mut review.headers, |_| true);
        match body::read(body, BodyBuffer::new(&shared.buffer_space)).await.map_err(Refusal::bad_request)? {
            Read::Whole(body) => {
                Ok((body::whole(body.clone()), shared.hooks.review(&ReviewRequest { body, ..review }).await))
            }
            Read::TooLong(_) if review.approval => {
                let reason = "a request that needs an approval may have 16 MiB, and all that wait together 64 MiB";
                Err(connection.refuse(attempt, StatusCode::PAYLOAD_TOO_LARGE, reason.into()).await)
            }
            Read::TooLong(body) => connection.admit_opaque(attempt).await.map(|()| (body, ReviewDecision::Send)),
        }
    }

    async fn credentials(
        &mut self,
        attempt: &Attempt,
        permit: &Permit,
        private: bool,
    ) -> Result<Vec<(HeaderName, HeaderValue)>, Refusal> {
        let (connection, mut credentials) = (self.connection, Vec::new());
        for header in &permit.headers {
            if !private {
                return Err(connection.deny(attempt, &Denial::Cleartext).await);
            }
            let credential = connection.shared.hooks.credential(header).await.and_then(|secret| {
                // A token that was saved in a file mostly ends with a newline.
                let secret = secret.trim();
                let (prefix, encoded) = header.value(secret);
                let value = HeaderValue::try_from(format!("{prefix}{encoded}")).ok();
                let credential = HeaderName::try_from(&header.name).ok().zip(value).filter(|_| !secret.is_empty());
                let credential = credential.ok_or("its value is empty, or is not one line of text")?;
                for spelling in [secret, &encoded] {
                    connection.shared.sent.lock().remember(&attempt.target.host, spelling);
                }
                Ok(credential)
            });
            match credential {
                Ok(credential) => credentials.push(credential),
                Err(cause) => {
                    return Err(connection
                        .fail(attempt, format!("cannot add the header {}: {cause}", header.name))
                        .await);
                }
            }
        }
        Ok(credentials)
    }

    /// Returns the route of the open connection to `origin`, if there is one, and under HTTP/1 the connection too.
    async fn reusable(&mut self, origin: &Origin) -> Option<(Route, Option<Http1Connection>)> {
        if let Some(upstream) = self.multiplexed {
            return upstream.route().await.map(|route| (route, None));
        }
        let mut upstream = self.upstream.take().filter(|upstream| upstream.origin == *origin)?;
        upstream.link.0.ready().await.ok().map(|()| (upstream.route, Some(upstream.link)))
    }

    async fn send(
        &mut self,
        origin: Origin,
        route: Route,
        open: Option<Http1Connection>,
        request: Request<Body>,
    ) -> io::Result<Response<Incoming>> {
        let (route, mut link) = match (self.multiplexed, open) {
            (Some(upstream), _) => {
                return upstream.send(&self.connection.shared.network, &origin, route, request).await;
            }
            (None, Some(open)) => (route, open),
            (None, None) => connect(&self.connection.shared.network, &origin, route).await?,
        };
        let response = link.0.send_request(request).await.map_err(io::Error::other)?;
        self.upstream = Some(Upstream { origin, route, link });
        Ok(response)
    }
}
