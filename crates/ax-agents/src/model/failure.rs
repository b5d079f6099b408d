//! Explains to the user why a model call failed.

use std::time::{Duration, SystemTime};

use ax_core::bill::Bill;
use ax_core::conversation::Diagnosis;
use ax_core::message::MAX_MESSAGE_BYTES;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use super::diagnosis::seconds;
use super::{Request, redact};
use crate::web::root_cause;

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// One line of bounded length, with secrets masked.
    pub message: String,
    pub diagnosis: Diagnosis,
    /// Whether the request was too long for the model's context.
    pub is_too_long: bool,
    /// What the provider had counted before the call failed.
    pub bill: Bill,
    /// Whether the provider had accepted the call, and so may charge for it.
    pub is_billed: bool,
}

/// The raw cause of a failure. It may contain the key, so callers only ever get it as a [`Failure`].
pub(super) enum Fault {
    Client(reqwest::Error),
    BaseUrl,
    Key,
    Unsupported(String),
    Unreachable(reqwest::Error),
    Silence,
    /// The provider sent a response that is not an event stream.
    Response {
        status: StatusCode,
        retry_after: Option<Duration>,
        body: String,
    },
    InStream(Value),
    Malformed(String),
    Cut,
    Blocked(String),
    /// The model wrote nothing usable, and a retry may do better.
    BadReply(String),
    TooLarge,
}

impl Fault {
    pub(super) async fn from_response(mut response: Response, time_limit: Duration) -> Self {
        let body = read_body(&mut response, MAX_BODY_BYTES, time_limit).await;
        Self::Response { status: response.status(), retry_after: header_delay(response.headers()), body }
    }

    pub(super) fn into_failure(self, request: &Request<'_>, bill: Bill) -> Failure {
        let is_billed = match &self {
            Self::Response { status, .. } => status.is_success(),
            Self::Silence | Self::InStream(_) | Self::Malformed(_) | Self::Cut | Self::Blocked(_) | Self::TooLarge => {
                true
            }
            _ => bill.usage().prompt_tokens > 0,
        };
        let provider = request.model.provider;
        let key_place = match request.source.filter(|source| source.has_secret || source.names_host) {
            Some(source) => format!("the secretKey and headers of model/{}", source.name),
            None => provider.key_variables().join(" or "),
        };
        let url_place = match request.source.filter(|source| source.names_host) {
            Some(source) => format!("spec.baseUrl of model/{}", source.name),
            None => provider.base_url_variable().into(),
        };
        let check_url = format!("check the base URL ({url_place})");
        let quote = |words: &str| quote(words, request);
        let (diagnosis, is_too_long, is_out_of_credit) =
            (self.diagnose(request), self.is_too_long(), self.is_out_of_credit());
        let cause = match self {
            Self::Client(error) => format!(
                "cannot set up HTTPS: {}; install ca-certificates or set SSL_CERT_FILE",
                quote(&root_cause(&error))
            ),
            Self::BaseUrl => {
                format!("the base URL is not an http or https URL; check {url_place}")
            }
            Self::Key => format!("the key has characters that a header cannot carry; check {key_place}"),
            Self::Unsupported(cause) => cause,
            Self::Unreachable(error) => {
                let origin = error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
                format!("cannot reach {origin}: {}; {check_url}", quote(&root_cause(&error)))
            }
            Self::Silence => format!("timed out: the server sent nothing for {:?}", request.timeout),
            Self::Response { status, body, .. } => {
                let advice = match status.as_u16() {
                    _ if is_out_of_credit => "; waiting will not help, so check the account's credit and limits".into(),
                    400 | 404 if body.contains("v1/responses") => {
                        "; set `api: responses` in the Model, or under planner.openai in ax.yaml".into()
                    }
                    401 | 403 => format!("; check {key_place}"),
                    // Gemini answers a wrong key with 400.
                    400 if body.contains("API_KEY_INVALID") => format!("; check {key_place}"),
                    200..300 => format!("; that is not a stream of events, so {check_url}"),
                    300..400 => format!("; ax follows no redirects, so {check_url}"),
                    404 => format!("; check the model's name and the base URL ({url_place})"),
                    _ => String::new(),
                };
                let words = quote(&serde_json::from_str(&body).map_or(body, |json| explanation(&json)));
                let colon = if words.is_empty() { "" } else { ": " };
                format!("HTTP {}{colon}{}{advice}", status.as_u16(), words.trim_end_matches('.'))
            }
            Self::InStream(event) => format!("the reply ended in an error: {}", quote(&explanation(&event))),
            Self::Malformed(data) => format!("the server sent a malformed event: {}", quote(&data)),
            Self::Cut => "the stream was cut before the reply was complete".into(),
            Self::Blocked(reason) | Self::BadReply(reason) => {
                format!("the model gave no usable reply: {}", quote(&reason))
            }
            Self::TooLarge => {
                format!("the reply is larger than {} MiB; limit its tokens", MAX_MESSAGE_BYTES >> 20)
            }
        };
        Failure { message: format!("{}: {cause}", request.model), diagnosis, is_too_long, bill, is_billed }
    }
}

/// Returns as much of the body as arrives within `time_limit`, up to about `most` bytes.
pub(super) async fn read_body(response: &mut Response, most: usize, time_limit: Duration) -> String {
    let mut body = Vec::new();
    let _ = timeout(time_limit, async {
        while body.len() < most
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend(chunk);
        }
    })
    .await;
    String::from_utf8_lossy(&body).into_owned()
}

pub(super) fn header_delay(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    header("retry-after-ms").and_then(seconds).map(|delay| delay / 1000).or_else(|| {
        let value = header(RETRY_AFTER.as_str())?;
        let date = || httpdate::parse_http_date(value).ok();
        seconds(value).or_else(|| Some(date()?.duration_since(SystemTime::now()).unwrap_or_default()))
    })
}

/// Returns an error body's message. Providers put it in `error.message`, and some compatible servers in `error` or
/// `message`.
pub(super) fn explanation(body: &Value) -> String {
    let words = [&body["error"]["message"], &body["error"], &body["message"]].into_iter().find_map(Value::as_str);
    words.map_or_else(|| body.to_string(), str::to_owned)
}

/// Makes a server's text safe for a log and a terminal: masks secrets, removes control characters and limits the
/// length.
pub(super) fn quote(words: &str, request: &Request<'_>) -> String {
    let words = redact::all(words.trim(), request.access.secrets());
    let mut chars = words.chars().map(|char| if char.is_control() { ' ' } else { char });
    let mut quoted: String = chars.by_ref().take(MAX_QUOTED_CHARS).collect();
    quoted.extend(chars.next().map(|_| '…'));
    quoted
}
