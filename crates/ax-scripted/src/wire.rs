//! What the three APIs have in common: reading requests, signing, and the events of a stream.

use std::hash::{DefaultHasher, Hash, Hasher};

use ax_core::model::Usage;
use serde_json::Value;

use crate::{Provider, Seen};

/// What every reply is said to cost. Each provider reports it in its own pieces.
pub const USAGE: Usage = Usage { prompt_tokens: 10, completion_tokens: 5 };

/// One provider's API. Each value writes one stream, and each method returns the stream's next events.
pub(crate) trait Api {
    /// Checks a request, and fills in the parsed fields of `seen`.
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection>;
    fn error_body(&self, status: u16, message: &str) -> Value;
    fn start(&mut self, seen: &Seen) -> String;
    fn text(&mut self, text: &str) -> String;
    fn thought(&mut self, text: &str) -> String;
    fn redacted_thought(&mut self) -> String {
        String::new()
    }
    /// Returns the events of a tool call. `serial` is unique among all calls of this server.
    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String;
    fn error(&mut self, status: u16, message: &str) -> String {
        event(&self.error_body(status, message))
    }
    fn finish(&mut self, ending: Ending) -> String;
}

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Normal,
    Truncated,
    Refusal,
}

pub(crate) struct Rejection {
    pub(crate) status: u16,
    pub(crate) message: String,
}

pub(crate) fn invalid(message: &str) -> Rejection {
    Rejection { status: 400, message: message.into() }
}

pub(crate) fn require(condition: bool, message: &str) -> Result<(), Rejection> {
    if condition { Ok(()) } else { Err(invalid(message)) }
}

pub(crate) fn string<'a>(object: &'a Value, field: &str) -> Result<&'a str, Rejection> {
    object[field].as_str().ok_or_else(|| invalid(&format!("{field} must be a string")))
}

pub(crate) fn list<'a>(object: &'a Value, field: &str) -> Result<&'a [Value], Rejection> {
    let items = object[field].as_array().filter(|items| !items.is_empty());
    items.map(Vec::as_slice).ok_or_else(|| invalid(&format!("{field} must be a list that is not empty")))
}

pub(crate) fn optional_list<'a>(object: &'a Value, field: &str) -> Result<&'a [Value], Rejection> {
    if object[field].is_null() { Ok(&[]) } else { list(object, field) }
}

/// Returns a field that must be a valid tool name or Anthropic id.
pub(crate) fn identifier<'a>(object: &'a Value, field: &str) -> Result<&'a str, Rejection> {
    let text = string(object, field)?;
    let valid = !text.is_empty() && text.chars().all(|char| char.is_ascii_alphanumeric() || "_-".contains(char));
    require(valid, &format!("{field} must match ^[a-zA-Z0-9_-]+$")).map(|()| text)
}

/// Returns a fake signature. It depends only on its arguments, so one server can check what another has signed.
pub(crate) fn signature(provider: Provider, content: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (provider, content).hash(&mut hasher);
    // Hex digits are valid in both base64 alphabets. Google's SDK decodes a signature in one, and sends it back in the
    // other.
    format!("{:016x}", hasher.finish())
}

pub(crate) fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

/// Splits text as a model's tokens would, into at most about 64 pieces.
pub(crate) fn pieces(text: &str) -> Vec<String> {
    let chars: Vec<char> = text.chars().collect();
    chars.chunks((chars.len() / 64).max(4)).map(String::from_iter).collect()
}

pub(crate) fn argument_pieces(arguments: &Value) -> Vec<String> {
    pieces(&arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned))
}

/// Returns the start of a PNG file, up to and including its dimensions.
pub fn png(width: u32, height: u32) -> Vec<u8> {
    [&b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"[..], &width.to_be_bytes(), &height.to_be_bytes(), &[8, 0, 0, 0, 0]].concat()
}
