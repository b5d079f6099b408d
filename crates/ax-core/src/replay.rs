//! What the gateway logs of a Task's requests and their answers, so that a later attempt can be answered from the log.

mod body;
mod names;
#[cfg(test)]
mod tests;
mod volatile;

use std::borrow::Cow;
use std::collections::BTreeMap;

pub use body::{Chunks, Piece, Stored, restore};
pub(crate) use names::rename;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::data::Data;
use crate::id::{RunId, Seq};
use crate::message::is_default;
use crate::model::Usage;

/// Keys of a model request that tell sessions apart, and have no bearing on the answer.
const INCIDENTAL: [&str; 5] = ["client_metadata", "metadata", "prompt_cache_key", "safety_identifier", "user"];
/// Keeps an event, in base64, below the limit for one message.
const MOST_STORED: usize = 8 << 20;
/// A stream repeats its framing for each token, so all but short ones are compressed.
const COMPRESSED_FROM: usize = 16 << 10;
const SHOWN_BEFORE: usize = 30;
const SHOWN_AFTER: usize = 50;

/// What identifies a request across attempts. Its id is the `seq` of the event that logs it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    /// Without the query. For a model, it is the path below the base URL.
    pub url: String,
    /// Set only for a call that spends tokens. It is no part of the digest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: String,
    pub digest: String,
    /// The digest of a model request without what differs from run to run. Empty where it has nothing of that kind.
    #[serde(default, rename = "stableDigest", skip_serializing_if = "is_default")]
    pub stable_digest: String,
    /// The ids that are new in each attempt and that an answer may refer to, such as those of running commands.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sessions: Vec<String>,
}

impl Request {
    pub fn to_model(method: &str, path: &str, query: &str, model: &str, body: &[u8]) -> Self {
        let head = format!("{method} {}?{query}\n", path.replace(&format!("/{model}:"), "/:"));
        let hash = |body: &[u8]| blake3::Hasher::new().update(head.as_bytes()).update(body).finalize().to_string();
        let body = significant_part(body);
        let (stable_digest, sessions) =
            volatile::mask(&body).map(|masked| (hash(&masked.body), masked.sessions)).unwrap_or_default();
        Self {
            method: method.into(),
            url: path.into(),
            model: model.into(),
            digest: hash(&body),
            stable_digest,
            sessions,
        }
    }

    /// Whether the two ask the same, whichever models they name.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.digest == other.digest || (!self.stable_digest.is_empty() && self.stable_digest == other.stable_digest)
    }

    /// How this request differs from one that was recorded. A body is empty where it is not known.
    pub fn difference(&self, body: &[u8], recorded: &Self, recorded_body: &[u8]) -> String {
        let (line, other) = (format!("{} {}", self.method, self.url), format!("{} {}", recorded.method, recorded.url));
        let [ours, theirs] = [body, recorded_body]
            .map(significant_part)
            .map(|body| volatile::mask(&body).map_or(body, |masked| masked.body.into()));
        if self.model != recorded.model && self.matches(recorded) {
            format!("{line} names the model {:?}, where the recording has {:?}", self.model, recorded.model)
        } else if line != other {
            format!("{line} came where the recording has {other}")
        } else if ours.is_empty() || theirs.is_empty() || ours == theirs {
            format!("{line} has another query or body than the recording")
        } else {
            let at = ours.iter().zip(theirs.iter()).take_while(|(one, other)| one == other).count();
            let near = |text: &[u8]| {
                String::from_utf8_lossy(&text[at.saturating_sub(SHOWN_BEFORE)..text.len().min(at + SHOWN_AFTER)])
                    .into_owned()
            };
            format!("{line} has `{}` where the recording has `{}`", near(&ours), near(&theirs))
        }
    }
}

/// The part of a model request's body that must match.
fn significant_part(body: &[u8]) -> Cow<'_, [u8]> {
    let Ok(mut fields) = serde_json::from_slice::<BTreeMap<String, &RawValue>>(body) else { return body.into() };
    fields.retain(|key, _| key != "model" && !INCIDENTAL.contains(&key.as_str()));
    serde_json::to_vec(&fields).map_or(body.into(), Into::into)
}

/// A whole response, as the sandbox saw it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// Whether `body` is compressed with Zstandard.
    #[serde(default, skip_serializing_if = "is_default")]
    zstd: bool,
    #[serde(flatten)]
    body: Data,
}

impl Reply {
    /// Returns None if the body is too long for the log.
    pub fn new(status: u16, headers: Vec<(String, String)>, body: &[u8]) -> Option<Self> {
        let zstd = body.len() >= COMPRESSED_FROM;
        let body = if zstd { zstd::bulk::compress(body, 3).ok()? } else { body.into() };
        (body.len() <= MOST_STORED).then(|| Self { status, headers, zstd, body: body.into() })
    }

    pub fn body(&self) -> std::io::Result<Vec<u8>> {
        use std::io::Read;
        if !self.zstd {
            return Ok(self.body.bytes().into());
        }
        // An imported log is untrusted, so the decompressed size is limited.
        let mut body = Vec::new();
        zstd::Decoder::new(self.body.bytes())?.take(8 * MOST_STORED as u64).read_to_end(&mut body).map(|_| body)
    }
}

/// How a sandbox's request to a model ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelAnswer {
    pub request: Seq,
    pub usage: Usage,
    /// The provider did not report all of the usage.
    #[serde(skip_serializing_if = "is_default")]
    pub estimated: bool,
    #[serde(rename = "costUSD", skip_serializing_if = "is_default")]
    pub cost_usd: Option<f64>,
    /// Why the answer is missing or incomplete.
    #[serde(skip_serializing_if = "is_default")]
    pub error: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reply: Option<Reply>,
}

impl ModelAnswer {
    /// Whether the answer is replayed. A failure that a retry might not meet again is not.
    pub(crate) fn is_lasting(&self) -> bool {
        let lasts = |reply: &Reply| matches!(reply.status, 200..300 | 400 | 404 | 413 | 422);
        self.error.is_empty() && self.reply.as_ref().is_some_and(lasts)
    }
}

/// The Task whose log answers in place of a model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    pub task: String,
    pub run: RunId,
    /// The last event of that Task's log that belongs to the recording.
    pub until: Seq,
    pub model_calls: u64,
}
