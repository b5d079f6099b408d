//! Why a call failed, in words for the user, and whether another attempt could succeed.

use std::error::Error;
use std::time::{Duration, SystemTime};

use ax_core::message::MAX_MESSAGE_BYTES;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use super::{Request, items_of, redact, text_of};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// One line of bounded length, without the key.
    pub message: String,
    pub retryable: bool,
    /// How long the server asked us to wait. It may ask for any length of time.
    pub retry_after: Option<Duration>,
}

impl Failure {
    /// Whether the request did not fit the model's context. No provider has a status for that, only words.
    pub fn is_too_long(&self) -> bool {
        const WORDS: [&str; 9] = [
            "context length",
            "context_length",
            "context size",
            "context window",
            "context limit",
            "prompt is too long",
            "input is too long",
            "input token count",
            "http 413",
        ];
        let message = self.message.to_ascii_lowercase();
        !message.contains("http 429") && WORDS.iter().any(|words| message.contains(words))
    }
}

/// A failure as it was found. It may hold the key, so it leaves this module only as a [`Failure`].
pub(super) enum Fault {
    Client(reqwest::Error),
    BaseUrl,
    Key,
    Unsupported(String),
    Unreachable(reqwest::Error),
    Silence,
    /// An answer that is not a stream of events.
    Response {
        status: StatusCode,
        retry_after: Option<Duration>,
        body: String,
    },
    InStream(Value),
    Malformed(String),
    Cut,
    Blocked(String),
    TooLarge,
}

impl Fault {
    pub(super) async fn from_response(mut response: Response, patience: Duration) -> Self {
        let mut body = Vec::new();
        // The status says enough where the body does not arrive.
        let _ = timeout(patience, async {
            while body.len() < MAX_BODY_BYTES
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend(chunk);
            }
        })
        .await;
        let body = String::from_utf8_lossy(&body).into_owned();
        Self::Response { status: response.status(), retry_after: header_delay(response.headers()), body }
    }

    pub(super) fn into_failure(self, request: &Request<'_>) -> Failure {
        let provider = request.model.provider;
        let key_variables = provider.key_variables().join(" or ");
        let check_url = format!("check the base URL ({})", provider.base_url_variable());
        let quote = |words: &str| quote(words, request.secret());
        let (retryable, retry_after) = self.retry();
        let cause = match self {
            Self::Client(error) => format!(
                "cannot set up HTTPS: {}; install ca-certificates or set SSL_CERT_FILE",
                quote(&root_cause(&error))
            ),
            Self::BaseUrl => {
                format!("the base URL is not an http or https URL; check {}", provider.base_url_variable())
            }
            Self::Key => format!("the key has characters that a header cannot carry; check {key_variables}"),
            Self::Unsupported(cause) => cause,
            Self::Unreachable(error) => {
                let origin = error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
                format!("cannot reach {origin}: {}; {check_url}", quote(&root_cause(&error)))
            }
            Self::Silence => format!("timed out: the server sent nothing for {:?}", request.timeout),
            Self::Response { status, body, .. } => {
                let advice = match status.as_u16() {
                    401 | 403 => format!("; check {key_variables}"),
                    // Gemini's answer to a wrong key.
                    400 if body.contains("API_KEY_INVALID") => format!("; check {key_variables}"),
                    200..300 => format!("; that is not a stream of events, so {check_url}"),
                    300..400 => format!("; ax follows no redirects, so {check_url}"),
                    404 => format!("; check the model's name and the base URL ({})", provider.base_url_variable()),
                    _ => String::new(),
                };
                let words = quote(&serde_json::from_str(&body).map_or(body, |json| explanation(&json)));
                let colon = if words.is_empty() { "" } else { ": " };
                format!("HTTP {}{colon}{}{advice}", status.as_u16(), words.trim_end_matches('.'))
            }
            Self::InStream(event) => format!("the reply ended in an error: {}", quote(&explanation(&event))),
            Self::Malformed(data) => format!("the server sent a malformed event: {}", quote(&data)),
            Self::Cut => "the stream was cut before the reply was complete".into(),
            Self::Blocked(reason) => format!("the model gave no usable reply: {}", quote(&reason)),
            Self::TooLarge => {
                format!("the reply is larger than {} MiB; limit its tokens", MAX_MESSAGE_BYTES >> 20)
            }
        };
        Failure { message: format!("{}: {cause}", request.model), retryable, retry_after }
    }

    fn retry(&self) -> (bool, Option<Duration>) {
        match self {
            Self::Unreachable(error) => (!error.is_builder(), None),
            Self::Silence | Self::Cut => (true, None),
            Self::Response { status, retry_after, body } if is_transient(status.as_u16().into()) => {
                (true, retry_after.or_else(|| retry_info(&serde_json::from_str(body).ok()?)))
            }
            Self::InStream(event) => {
                let error = &event["error"];
                let transient = error["code"].as_u64().map_or_else(|| has_transient_name(error), is_transient);
                (transient, retry_info(event))
            }
            _ => (false, None),
        }
    }
}

fn is_transient(status: u64) -> bool {
    matches!(status, 408 | 429 | 500..600)
}

/// In a stream, Anthropic and OpenAI give a name in place of a status.
fn has_transient_name(error: &Value) -> bool {
    const NAMES: [&str; 7] = [
        "api_error",
        "overloaded_error",
        "rate_limit_error",
        "rate_limit_exceeded",
        "server_error",
        "server_is_overloaded",
        "timeout_error",
    ];
    NAMES.contains(&text_of(&error["type"])) || NAMES.contains(&text_of(&error["code"]))
}

fn header_delay(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    header("retry-after-ms").and_then(seconds).map(|delay| delay / 1000).or_else(|| {
        let value = header(RETRY_AFTER.as_str())?;
        let date = || httpdate::parse_http_date(value).ok();
        seconds(value).or_else(|| Some(date()?.duration_since(SystemTime::now()).unwrap_or_default()))
    })
}

/// Gemini's `google.rpc.RetryInfo`.
fn retry_info(body: &Value) -> Option<Duration> {
    items_of(&body["error"]["details"]).iter().find_map(|item| seconds(text_of(&item["retryDelay"]).strip_suffix('s')?))
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

/// The providers put their words in `error.message`; some compatible servers, in `error` or `message`.
fn explanation(body: &Value) -> String {
    let words = [&body["error"]["message"], &body["error"], &body["message"]].into_iter().find_map(Value::as_str);
    words.map_or_else(|| body.to_string(), str::to_owned)
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Makes a server's words fit for a log and a terminal.
fn quote(words: &str, key: Option<&str>) -> String {
    let words = redact::text(words.trim(), key);
    let mut chars = words.chars().map(|char| if char.is_control() { ' ' } else { char });
    let mut quoted: String = chars.by_ref().take(MAX_QUOTED_CHARS).collect();
    quoted.extend(chars.next().map(|_| '…'));
    quoted
}
