//! Converts between ax's messages and A2A parts.

use a2a::{Part, PartContent};
use ax_core::message::{Content, Media, Message, USER};

use super::Call;
use super::marker::LoggedState;
use crate::secrets::Secrets;

pub(super) const AGENT: &str = "agent";
const JSON: &str = "application/json";

/// Returns the parts of a new request: the user's latest messages, or the whole history if the agent does not remember
/// it.
pub(super) fn request(call: &Call, logged_state: &LoggedState) -> Vec<Part> {
    let said = if call.agent.stateless || logged_state.forked { public(call) } else { latest(call) };
    said.into_iter().filter_map(to_part).collect()
}

/// Returns the parts that answer the agent's question: the user's words, or a bare yes or no.
pub(super) fn answer(call: &Call) -> Vec<Part> {
    let said = latest(call);
    let denied = said.iter().any(|said| matches!(said.content, Content::Confirmation { approved: Some(false), .. }));
    let words: Vec<Part> = said.into_iter().filter_map(to_part).collect();
    let verdict = (denied || words.is_empty()).then(|| Part::text(if denied { "no" } else { "yes" }));
    verdict.into_iter().chain(words).collect()
}

fn public(call: &Call) -> Vec<&Message> {
    call.history.iter().filter(|message| !message.internal_only).collect()
}

/// Returns the user's latest consecutive messages. Those of an earlier turn are not included, because that turn's
/// marker comes between.
fn latest(call: &Call) -> Vec<&Message> {
    let end = call.history.iter().rposition(|message| message.role == USER).map_or(0, |last| last + 1);
    let start = call.history[..end].iter().rposition(|message| message.role != USER).map_or(0, |other| other + 1);
    call.history[start..end].iter().collect()
}

fn to_part(message: &Message) -> Option<Part> {
    match &message.content {
        Content::Text { text } if !text.is_empty() => Some(Part::text(text)),
        Content::Confirmation { question, .. } if !question.is_empty() => Some(Part::text(question)),
        Content::Media(Media { data, uri, mime_type, .. }) => {
            let json =
                data.as_ref().filter(|_| mime_type == JSON).and_then(|data| serde_json::from_slice(&data.0).ok());
            let raw = || data.as_ref().map(|data| Part::raw(data.0.clone()));
            let part = json.map(Part::data).or_else(raw).or_else(|| uri.as_ref().map(Part::url))?;
            Some(part.with_media_type(if mime_type.is_empty() { "application/octet-stream" } else { mime_type }))
        }
        _ => None,
    }
}

/// Converts parts to messages. Consecutive text parts are chunks of one text, and are joined. Data becomes JSON text,
/// which people and models can read.
pub(super) fn to_messages(parts: &[Part], secrets: &Secrets) -> Vec<Message> {
    let runs = parts.chunk_by(|one, next| one.as_text().is_some() && next.as_text().is_some());
    let content = |run: &[Part]| {
        let mime_type = run[0].media_type.as_deref().unwrap_or_default();
        match &run[0].content {
            PartContent::Text(_) => {
                let text: String = run.iter().filter_map(Part::as_text).collect();
                (!text.is_empty()).then(|| Content::Text { text: secrets.redact(&text) })
            }
            PartContent::Data(value) => Some(Content::Text { text: secrets.redact_json(value.clone()).to_string() }),
            PartContent::Raw(bytes) => {
                Some(Content::Media(Media::inline(mime_type, secrets.redact_bytes(bytes.clone()))))
            }
            PartContent::Url(url) => Some(Content::Media(Media {
                data: None,
                uri: Some(secrets.redact(url)),
                ..Media::inline(mime_type, Vec::new())
            })),
        }
    };
    runs.filter_map(content).map(|content| Message::new(AGENT, content)).collect()
}
