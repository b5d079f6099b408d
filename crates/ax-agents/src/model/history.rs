//! Reshapes a flat history, whoever wrote it, into the strict alternation that every provider accepts.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet, VecDeque};

use ax_core::message::{Content, Media, MediaKind, Message, ToolCall, ToolResult, USER};
use serde_json::{Value, json};

use super::Request;

/// The user message that is inserted where a history starts or ends with the model.
const CONTINUE_PROMPT: &str = "Continue.";
const NO_RESULT: &str = "This call has no result. It may or may not have run.";
/// The prefix of a signature that holds, as JSON, a call or a result of a tool that Anthropic ran. Such a block is
/// stored as a redacted thought.
pub(super) const SERVER_BLOCK: &str = "block:";
const MAX_NAME_CHARS: usize = 64;

/// What the user said, and then what the model said. Only the last round has nothing from the model.
#[derive(Default)]
pub(super) struct Round<'a> {
    /// One result for each call of the round before, in the same order. They are sent before `user`.
    pub(super) results: Vec<Outcome>,
    /// The user's text and media. This is empty only if there are results.
    pub(super) user: Vec<Part<'a>>,
    pub(super) model: Vec<Part<'a>>,
}

pub(super) struct Part<'a> {
    pub(super) body: Body<'a>,
    /// The part's signature, if the provider that is being called issued it.
    pub(super) signature: Option<&'a str>,
    /// The scope of that signature.
    pub(super) scope: &'a str,
}

pub(super) enum Body<'a> {
    /// The text is blank only if the part is signed.
    Text(Cow<'a, str>),
    /// A thought always has a signature.
    Thought(String),
    /// Redacted reasoning always has a signature.
    Redacted,
    /// The call's arguments are always an object.
    Call(ToolCall),
    Media(&'a Media),
}

pub(super) struct Outcome {
    pub(super) call_id: String,
    pub(super) name: String,
    /// The result, which is always an object.
    pub(super) response: Value,
}

impl Outcome {
    pub(super) fn text(&self) -> String {
        response_text(&self.response)
    }

    pub(super) fn is_error(&self) -> bool {
        sole_text(&self.response, "error").is_some()
    }
}

impl<'a> Part<'a> {
    pub(super) fn signature_within(&self, scope: &str) -> Option<&'a str> {
        self.signature.filter(|_| self.scope == scope)
    }

    fn note(text: String) -> Self {
        Self { body: Body::Text(text.into()), signature: None, scope: "" }
    }

    /// Returns whether a turn with only this part would say anything.
    fn has_content(&self) -> bool {
        match &self.body {
            Body::Text(text) => !text.trim().is_empty(),
            Body::Thought(_) => false,
            Body::Redacted => self.signature.is_some_and(|kept| kept.starts_with(SERVER_BLOCK)),
            Body::Call(_) | Body::Media(_) => true,
        }
    }
}

/// Groups the request's messages into at least one round. Call ids that fail `is_valid_id`, or that repeat, are
/// replaced.
pub(super) fn rounds<'a>(request: &Request<'a>, is_valid_id: fn(&str) -> bool) -> Vec<Round<'a>> {
    let messages: Vec<&Message> = request.messages.iter().filter(|message| is_for_models(message)).collect();
    let results = pair(&messages);
    let paired: HashSet<usize> = results.values().map(|(index, _)| *index).collect();
    let mut ids = HashSet::new();
    let mut rounds = Vec::new();
    let mut round = Round::default();
    // The results of the calls in `round.model`.
    let mut pending_results = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let signature =
            message.signature.as_ref().filter(|signature| signature.issuer == request.model.provider.name());
        let scope = signature.map_or("", |signature| signature.scope.as_str());
        let signature = signature.filter(|_| !is_user_side(message)).map(|signature| signature.data.as_str());
        let body = match &message.content {
            Content::Text { text } if text.trim().is_empty() && signature.is_none() => continue,
            Content::Text { text } => Some(Body::Text(text.into())),
            Content::Thought { .. } if signature.is_none() => continue,
            Content::Thought { redacted: true, .. } => Some(Body::Redacted),
            Content::Thought { summary, .. } => Some(Body::Thought(summary.concat())),
            Content::Media(media) => Some(Body::Media(media)),
            Content::Confirmation { .. } => continue,
            Content::ToolCall(call) if is_user_side(message) => {
                Some(Body::Text(format!("[Call of the tool {}: {}]", call.name, call.arguments).into()))
            }
            Content::ToolCall(call) => {
                let (id, name) = (unique_id(&call.id, is_valid_id, &mut ids), valid_name(&call.name, request));
                let response = results
                    .get(&index)
                    .map_or_else(|| json!({"error": NO_RESULT}), |(_, result)| as_object(&result.response, "result"));
                pending_results.push(Outcome { call_id: id.clone(), name: name.clone(), response });
                Some(Body::Call(ToolCall { id, name, arguments: as_object(&call.arguments, "arguments") }))
            }
            // The result was already placed right after its call, but it still ends the model's turn here.
            Content::ToolResult(_) if paired.contains(&index) => None,
            Content::ToolResult(result) => {
                let text = response_text(&result.response);
                Some(Body::Text(format!("[Result of the tool {}]\n{text}", result.name).into()))
            }
        };
        let part = body.map(|body| Part { body, signature, scope });
        if !is_user_side(message) {
            round.model.extend(part);
        } else if part.is_some() || !pending_results.is_empty() {
            end_model_turn(&mut rounds, &mut round, &mut pending_results);
            round.user.extend(part);
        }
    }
    end_model_turn(&mut rounds, &mut round, &mut pending_results);
    rounds.push(round);
    for round in rounds.iter_mut().filter(|round| round.results.is_empty() && round.user.is_empty()) {
        round.user.push(Part::note(CONTINUE_PROMPT.into()));
    }
    rounds
}

fn end_model_turn<'a>(rounds: &mut Vec<Round<'a>>, round: &mut Round<'a>, pending_results: &mut Vec<Outcome>) {
    if round.model.iter().any(Part::has_content) {
        rounds.push(std::mem::take(round));
        round.results.append(pending_results);
    } else {
        round.model.clear();
    }
}

fn is_for_models(message: &Message) -> bool {
    !message.internal_only && !matches!(message.content, Content::Confirmation { .. })
}

fn is_user_side(message: &Message) -> bool {
    message.role == USER || matches!(message.content, Content::ToolResult(_))
}

/// Maps the index of each answered call to its result and that result's index. Where ids repeat, a result answers
/// the first open call of the latest turn that used its id.
fn pair<'a>(messages: &[&'a Message]) -> HashMap<usize, (usize, &'a ToolResult)> {
    let mut open: HashMap<&str, VecDeque<usize>> = HashMap::new();
    let mut pairs = HashMap::new();
    let mut turn_start = 0;
    for (index, message) in messages.iter().enumerate() {
        if is_user_side(message) {
            turn_start = index + 1;
        }
        match &message.content {
            Content::ToolCall(call) if !is_user_side(message) => {
                let calls = open.entry(&call.id).or_default();
                calls.retain(|&call| call >= turn_start);
                calls.push_back(index);
            }
            Content::ToolResult(result) => {
                let call = open.get_mut(result.call_id.as_str()).and_then(VecDeque::pop_front);
                pairs.extend(call.map(|call| (call, (index, result))));
            }
            _ => {}
        }
    }
    pairs
}

/// Returns `id`, or a replacement if it is invalid or taken. Replacements are not random, so that a history looks the
/// same to the provider's cache in every request.
fn unique_id(id: &str, is_valid: fn(&str) -> bool, taken: &mut HashSet<String>) -> String {
    let mut id = id.to_owned();
    let mut number = taken.len();
    while id.is_empty() || !is_valid(&id) || !taken.insert(id.clone()) {
        id = format!("call_{number}");
        number += 1;
    }
    id
}

/// Returns whether every provider allows `char` in a name or an id.
pub(super) fn is_plain(char: char) -> bool {
    char.is_ascii_alphanumeric() || matches!(char, '_' | '-')
}

/// Returns a tool name that every provider accepts. A tool that is on offer keeps its name, because a provider that
/// rejects the name rejects the offer too.
fn valid_name(name: &str, request: &Request<'_>) -> String {
    if request.tools.iter().any(|tool| tool.name == name) {
        return name.into();
    }
    let prefix = (!name.starts_with(|char: char| char.is_ascii_alphabetic() || char == '_')).then_some('_');
    let chars = name.chars().map(|char| if is_plain(char) { char } else { '_' });
    prefix.into_iter().chain(chars).take(MAX_NAME_CHARS).collect()
}

fn as_object(value: &Value, field: &str) -> Value {
    match value {
        Value::Object(_) => value.clone(),
        Value::Null => json!({}),
        _ => json!({field: value}),
    }
}

fn sole_text<'a>(response: &'a Value, field: &str) -> Option<&'a str> {
    response.as_object().filter(|fields| fields.len() == 1)?.get(field)?.as_str()
}

fn response_text(response: &Value) -> String {
    match sole_text(response, "result").or_else(|| sole_text(response, "error")) {
        Some(text) if text.trim().is_empty() => "(no output)".into(),
        Some(text) => text.into(),
        None => response.to_string(),
    }
}

/// Returns the text that replaces media which a model cannot be sent: the contents of a text file, or else a note.
pub(super) fn describe(media: &Media) -> String {
    let kind = match media.kind {
        MediaKind::Image => "image",
        MediaKind::Audio => "audio",
        MediaKind::Document => "document",
        MediaKind::Video => "video",
    };
    // A `data:` URI would put the whole file into the prompt.
    let uri = media.uri.as_deref().filter(|uri| !uri.starts_with("data:")).unwrap_or_default();
    let label: Vec<&str> = [kind, &media.mime_type, uri].into_iter().filter(|word| !word.is_empty()).collect();
    match media.data.as_ref().filter(|_| media.mime_type.starts_with("text/")) {
        Some(data) => format!("[Attached: {}]\n{}", label.join(", "), String::from_utf8_lossy(&data.0)),
        None => format!("[Attached, but not shown to this model: {}]", label.join(", ")),
    }
}

/// Where a provider gets the bytes of some media.
pub(super) enum Source<'a> {
    Base64(String),
    Url(&'a str),
}

pub(super) fn source(media: &Media) -> Option<Source<'_>> {
    let data = media.data.as_ref().filter(|data| !data.0.is_empty()).map(|data| Source::Base64(data.to_string()));
    data.or_else(|| media.uri.as_deref().filter(|uri| uri.starts_with("https://")).map(Source::Url))
}

impl Source<'_> {
    /// Returns the media as a URL. OpenAI takes inline media as a `data:` URL.
    pub(super) fn into_url(self, mime_type: &str) -> String {
        match self {
            Self::Base64(data) => format!("data:{mime_type};base64,{data}"),
            Self::Url(url) => url.into(),
        }
    }
}

/// Returns whether every provider accepts images of this type.
pub(super) fn is_common_image(mime_type: &str) -> bool {
    matches!(mime_type, "image/png" | "image/jpeg" | "image/gif" | "image/webp")
}
