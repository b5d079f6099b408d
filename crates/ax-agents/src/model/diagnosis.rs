//! Classifies the failures that providers report. Most kinds have no status of their own, so they are recognised by
//! their wording.

use std::time::Duration;

use ax_core::conversation::{Diagnosis, Suspect, Transient};
use serde_json::Value;

use super::failure::{Fault, explanation};
use super::{Request, items_of, text_of};

const TOO_LONG: &[&str] = &[
    "context length",
    "context_length",
    "context size",
    "context window",
    "context limit",
    "prompt is too long",
    "input is too long",
    "input token count",
    "input tokens exceed",
    "maximum prompt length",
];
const OUT_OF_CREDIT: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "credit balance is too low",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "usage_limit_exceeded",
    "api usage limits",
    "credits are depleted",
    "spending cap",
    "billing_hard_limit",
    "billing_not_active",
    "insufficient balance",
    "insufficient credits",
    // Gemini reports this quota for a model that the account's tier does not include.
    "limit: 0,",
];
/// These phrases mark an error that no change to the history can fix.
const ABOUT_SETTINGS: &[&str] =
    &["api key", "temperature", "unknown parameter", "unsupported parameter", "unsupported_parameter", "v1/responses"];
/// An error is blamed on earlier turns only if it has one of these phrases. Any other may be about the account or the
/// service.
const ABOUT_CONTENT: &[&str] = &[
    "prompt",
    "content",
    "input",
    "messages.",
    "messages[",
    "messages:",
    "messages with",
    "message with",
    "roles",
    "tool_use",
    "tool_result",
    "tool_call",
    "tool call",
    "function call",
    "function response",
    "function_response",
    "flagged",
    "safety",
    "surrogate",
    "utf-8",
];
const ABOUT_REASONING: &[&str] = &["signature", "thinking", "reasoning", "encrypted", "'rs_"];
const ABOUT_MEDIA: &[&str] = &["image", "pdf", "document", "media_type", "mime", "vision", "multimodal"];
const ABOUT_QUANTITY: &[&str] = &["many-image", "too many", "too much media", "at most"];

/// An error that the provider sent, as a response or within a stream.
struct Report {
    status: u64,
    /// The error's message, type and code, in lower case.
    words: String,
    retry_after: Option<Duration>,
}

impl Report {
    fn new(status: u64, body: &Value, retry_after: Option<Duration>) -> Self {
        let error = &body["error"];
        // A router passes on the error of the provider behind it.
        let fields = [&error["type"], &error["code"], &error["details"]["error_code"], &error["metadata"]["raw"]];
        let words = format!("{} {}", explanation(body), fields.map(text_of).join(" ")).to_ascii_lowercase();
        // Gemini sends the delay in a `google.rpc.RetryInfo`.
        let delay = |item: &Value| seconds(text_of(&item["retryDelay"]).strip_suffix('s')?);
        Self { status, words, retry_after: retry_after.or_else(|| items_of(&error["details"]).iter().find_map(delay)) }
    }

    fn has(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.words.contains(phrase))
    }

    fn is_out_of_credit(&self) -> bool {
        self.status == 402 || self.has(OUT_OF_CREDIT)
    }

    fn is_too_long(&self) -> bool {
        match self.status {
            413 => true,
            // OpenAI answers this way to a single request with more tokens than the account may use in a minute.
            429 => self.has(&["request too large"]),
            _ => self.has(TOO_LONG),
        }
    }

    /// Returns the part of the history that the error blames. The model's name is ignored, because it may contain one
    /// of the phrases.
    fn blamed(&self, model: &str) -> Option<Suspect> {
        let words = if model.contains('-') { self.words.replace(model, "") } else { self.words.clone() };
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
        match self.status {
            413 => Some(Suspect::TooMuchMedia),
            400 | 404 | 415 | 422 | 500 if has(ABOUT_REASONING) => Some(Suspect::Reasoning),
            400 | 404 | 415 | 422 | 500 if has(ABOUT_MEDIA) => {
                Some(if has(ABOUT_QUANTITY) { Suspect::TooMuchMedia } else { Suspect::Media })
            }
            _ => None,
        }
    }

    fn diagnose(&self, model: &str) -> Diagnosis {
        let (transient, suspect) = match self.status {
            _ if self.is_out_of_credit() => return Diagnosis::default(),
            _ if self.is_too_long() => (None, Some(Suspect::Unknown)),
            408 | 429 | 502..=504 | 520..600 => (Some(Transient::Outage), None),
            500..600 => (Some(Transient::ServerError), Some(Suspect::Unexplained)),
            _ if self.has(ABOUT_SETTINGS) => return Diagnosis::default(),
            400 | 415 | 422 if self.has(ABOUT_CONTENT) => (None, Some(Suspect::Content)),
            400 | 415 | 422 => (None, Some(Suspect::Unexplained)),
            // This is how OpenRouter's moderation rejects a request.
            403 if self.has(&["flagged"]) => (None, Some(Suspect::Content)),
            _ => (None, None),
        };
        Diagnosis { transient, retry_after: self.retry_after, suspect: self.blamed(model).or(suspect) }
    }
}

/// Returns the least time to wait after a provider's refusal, which is zero if it names none. Returns None if waiting is
/// of no use, as when the account is out of credit.
pub fn wait_after(status: reqwest::StatusCode, headers: &reqwest::header::HeaderMap, body: &[u8]) -> Option<Duration> {
    let body = serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into());
    let diagnosis = Report::new(status.as_u16().into(), &body, super::failure::header_delay(headers)).diagnose("");
    diagnosis.transient.map(|_| diagnosis.retry_after.unwrap_or_default())
}

/// Whether a provider's refusal says that the account is out of credit.
pub fn is_out_of_credit(status: reqwest::StatusCode, body: &[u8]) -> bool {
    let body = serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into());
    Report::new(status.as_u16().into(), &body, None).is_out_of_credit()
}

impl Fault {
    fn report(&self) -> Option<Report> {
        match self {
            Self::Response { status, retry_after, body } => {
                let body = serde_json::from_str(body).unwrap_or_else(|_| body.as_str().into());
                Some(Report::new(status.as_u16().into(), &body, *retry_after))
            }
            Self::InStream(event) => Some(Report::new(status_in_stream(&event["error"]), event, None)),
            _ => None,
        }
    }

    pub(super) fn mentions(&self, phrase: &str) -> bool {
        self.report().is_some_and(|report| report.has(&[phrase]))
    }

    pub(super) fn is_too_long(&self) -> bool {
        self.report().is_some_and(|report| report.is_too_long())
    }

    pub(super) fn is_out_of_credit(&self) -> bool {
        self.report().is_some_and(|report| report.is_out_of_credit())
    }

    pub(super) fn is_about_a_missing_model(&self, request: &Request<'_>) -> bool {
        self.report().is_some_and(|report| {
            (matches!(report.status, 404 | 410) || report.has(&["model_not_found", "model_decommissioned"]))
                && report.blamed(&request.model.name).is_none()
        })
    }

    pub(super) fn diagnose(&self, request: &Request<'_>) -> Diagnosis {
        if let Some(report) = self.report() {
            let is_gone = self.is_about_a_missing_model(request);
            return if is_gone { Diagnosis::default() } else { report.diagnose(&request.model.name) };
        }
        let (transient, suspect) = match self {
            Self::Unreachable(error) if !error.is_builder() => (Some(Transient::Connection), None),
            Self::Silence => (Some(Transient::Connection), None),
            // The provider had begun to answer, so it is up, and each retry costs money.
            Self::Cut => (Some(Transient::BrokenStream), None),
            Self::BadReply(_) => (Some(Transient::BadReply), Some(Suspect::Unknown)),
            Self::Blocked(reason) if reason.contains("SIGNATURE") => (None, Some(Suspect::Reasoning)),
            Self::Blocked(_) => (None, Some(Suspect::Content)),
            _ => (None, None),
        };
        Diagnosis { transient, retry_after: None, suspect }
    }
}

/// Returns the HTTP status that matches an error within a stream, where Anthropic and OpenAI give only a name.
fn status_in_stream(error: &Value) -> u64 {
    let named = |field: &str| match text_of(&error[field]) {
        "rate_limit_error" | "rate_limit_exceeded" | "slow_down" => Some(429),
        "overloaded_error" | "server_is_overloaded" | "timeout_error" => Some(503),
        "api_error" | "server_error" => Some(500),
        _ => None,
    };
    error["code"].as_u64().or_else(|| named("code")).or_else(|| named("type")).unwrap_or(400)
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}
