//! What a gateway tells, and asks of, the run that it belongs to.

use async_trait::async_trait;
use ax_core::egress::{Decision, HeldRequest, Target};
use ax_core::manifest::Header;
use ax_core::visible;
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode};

const SHOWN_BYTES: usize = 1000;

/// Calls come concurrently, and one may be dropped when its client hangs up. An error's text goes to the sandbox.
#[async_trait]
pub trait EgressHooks: Send + Sync {
    /// What is allowed is not dialled or sent until this has returned `Ok`.
    async fn record(&self, decision: Decision) -> Result<(), String>;

    /// The secret or token that follows the header's prefix. It is asked for anew with each request.
    async fn credential(&self, header: &Header) -> Result<String, String>;

    /// Whether every request that can be read is reviewed, and not only those that need an approval. A reviewed
    /// request is held in memory whole.
    fn reviews_all(&self) -> bool {
        false
    }

    /// May take as long as it likes.
    async fn review(&self, request: &ReviewRequest) -> ReviewDecision;

    /// Comes before a connection that will pass unread, or a request that is too long to review or may switch
    /// protocols. May take as long as it likes.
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
    /// Whether a rule says that it must be approved.
    pub approval: bool,
}

impl ReviewRequest {
    /// The same for the same method, URL and body.
    pub fn digest(&self) -> String {
        let head = format!("{} {}\n", self.method, self.url);
        blake3::Hasher::new().update(head.as_bytes()).update(&self.body).finalize().to_string()
    }

    /// The same for requests that differ in nothing but the order of their headers. An approval covers this.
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

    /// All of it, for the log.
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

    /// One line for lists. It says where it leaves something out.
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
    /// Send it, and pass on the response. The client sees its end only after the recorder has returned. A recorder
    /// is dropped uncalled if the response breaks off, is longer than 16 MiB or switches protocols.
    Record(ResponseRecorder),
    /// Answer 403 with this text.
    Deny(String),
    /// Send nothing, and answer with this.
    Answer(BufferedResponse),
}

pub type ResponseRecorder = Box<dyn FnOnce(BufferedResponse) -> BoxFuture<'static, ()> + Send>;

/// A whole response, as the sandbox sees it.
#[derive(Debug, Clone)]
pub struct BufferedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}
