//! The interface through which a gateway reports to its run, and asks it for credentials and decisions.

use async_trait::async_trait;
use ax_core::egress::{Decision, HeldRequest, Target};
use ax_core::manifest::Header;
use ax_core::visible;
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode};

const SHOWN_BYTES: usize = 1000;

/// What a gateway asks of its run. Calls are concurrent, and a call may be dropped when its client hangs up. The text
/// of an error is shown to the sandbox.
#[async_trait]
pub trait EgressHooks: Send + Sync {
    /// Logs a decision. The gateway does not dial or send what it has allowed until this returns `Ok`.
    async fn record(&self, decision: Decision) -> Result<(), String>;

    /// Returns the secret or the token that follows the header's prefix. The gateway asks again for each request.
    async fn credential(&self, header: &Header) -> Result<String, String>;

    /// Returns whether every readable request is reviewed, and not only those that need an approval. A reviewed request
    /// is buffered whole.
    fn reviews_all(&self) -> bool {
        false
    }

    /// Decides what to do with `request`. This may wait for as long as it needs, for example for a person.
    async fn review(&self, request: &ReviewRequest) -> ReviewDecision;

    /// Decides whether to allow traffic that cannot be reviewed: a connection that the gateway does not read, or a
    /// request that is too long, is streamed over HTTP/2 or may switch protocols. This may wait for as long as it
    /// needs.
    async fn admit_opaque(&self, _target: &Target) -> Result<(), String> {
        Ok(())
    }
}

/// A request as it would be sent, without credentials.
#[derive(Debug, Clone)]
pub struct ReviewRequest {
    pub method: Method,
    pub url: String,
    pub headers: HeaderMap,
    /// The names of the headers that the gateway sets in place of the client's.
    pub credentials: Vec<String>,
    pub body: Bytes,
    /// Whether a rule requires an approval for this request.
    pub approval: bool,
}

impl ReviewRequest {
    /// Returns a hash of the method, the URL and the body.
    pub fn digest(&self) -> String {
        let head = format!("{} {}\n", self.method, self.url);
        blake3::Hasher::new().update(head.as_bytes()).update(&self.body).finalize().to_string()
    }

    /// Returns a hash that also covers the headers, in any order. An approval applies to the requests with this hash.
    pub fn exact_digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.digest().as_bytes());
        for (name, value) in self.sent_headers() {
            hasher.update(name.as_bytes()).update(b":").update(value).update(b"\n");
        }
        hasher.finalize().to_string()
    }

    fn sent_headers(&self) -> Vec<(&str, &[u8])> {
        let is_replaced = |name: &str| self.credentials.iter().any(|added| added.eq_ignore_ascii_case(name));
        let headers = self.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let mut headers: Vec<_> = headers.filter(|(name, _)| !is_replaced(name)).collect();
        headers.sort_by_key(|(name, _)| *name);
        headers
    }

    /// Returns the whole request in the form that the log stores.
    pub fn held(&self, warning: &str) -> HeldRequest {
        let headers = self.sent_headers().into_iter().map(|(name, value)| (name.into(), visible::decoded(value)));
        HeldRequest {
            warning: warning.into(),
            method: self.method.to_string(),
            url: self.url.clone(),
            headers: headers.collect(),
            credentials: self.credentials.clone(),
            body: self.body.to_vec().into(),
        }
    }

    /// Returns a one-line description for lists, which says how much it leaves out.
    pub fn description(&self) -> String {
        let shown = |bytes: &[u8]| {
            let (start, more) = visible::start(bytes, SHOWN_BYTES);
            let text = visible::spelt_out(&visible::decoded(start));
            if more == 0 { text } else { format!("{text} (and {more} more bytes)") }
        };
        format!("{} {} {}", self.method, shown(self.url.as_bytes()), shown(&self.body)).trim_end().into()
    }
}

pub enum ReviewDecision {
    Send,
    /// Send the request, and give the recorder a copy of the response. The client sees the end of the response only
    /// after the recorder has returned. The recorder is not called if the response breaks off, is longer than 16 MiB,
    /// switches protocols or comes over HTTP/2.
    Record(ResponseRecorder),
    /// Answer 403 with this text.
    Deny(String),
    /// Send nothing, and give the client this response.
    Answer(BufferedResponse),
}

pub type ResponseRecorder = Box<dyn FnOnce(BufferedResponse) -> BoxFuture<'static, ()> + Send>;

/// A complete response, as the sandbox sees it.
#[derive(Debug, Clone)]
pub struct BufferedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}
