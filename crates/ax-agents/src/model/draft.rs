//! Assembles a reply while it streams in: collects its parts within the size limit, and passes its text on with secrets
//! masked.

use std::collections::HashSet;

use ax_core::bill::Bill;
use ax_core::message::{Content, MAX_MESSAGE_BYTES, MODEL, Media, Message, Signature, ToolCall, USER};
use serde_json::{Value, json};
use uuid::Uuid;

use super::failure::Fault;
use super::redact::{self, Filter};
use super::{Delta, Reply, Request};

/// A shorter key, such as `ollama`, is a placeholder for a server that needs none. Masking it would corrupt replies.
const MIN_SECRET_BYTES: usize = 8;
/// Each part counts as this many extra bytes, so that a stream of empty parts also reaches the limit.
const PART_BYTES: usize = 128;

#[derive(PartialEq)]
pub(super) enum Kind {
    Text,
    Thought,
    /// Reasoning that only the provider can read. The signature holds all of it.
    Redacted,
    Call {
        id: String,
        name: String,
    },
    Media(Media),
}

struct Part {
    kind: Kind,
    /// The part's text or, for a call, its arguments as JSON.
    text: String,
    signature: String,
}

/// The index of a part in its draft.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PartId(usize);

pub(super) struct Draft<'a> {
    pub(super) truncated: bool,
    pub(super) paused: bool,
    /// Whether the server has said that the reply is complete.
    pub(super) complete: bool,
    request: &'a Request<'a>,
    secrets: Vec<&'a str>,
    scope: String,
    parts: Vec<Part>,
    bytes: usize,
    on_delta: &'a mut (dyn FnMut(Delta<'_>) + Send),
    /// One filter for each secret. Text passes through them in order.
    filters: Vec<Filter<'a>>,
    /// Whether the text in `filters` is a thought.
    thinking: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(
        request: &'a Request<'a>,
        scope: String,
        on_delta: &'a mut (dyn FnMut(Delta<'_>) + Send),
    ) -> Self {
        let secrets: Vec<_> = request.access.secrets().filter(|secret| secret.len() >= MIN_SECRET_BYTES).collect();
        Self {
            truncated: false,
            paused: false,
            complete: false,
            request,
            scope,
            parts: Vec::new(),
            bytes: 0,
            on_delta,
            filters: secrets.iter().map(|secret| Filter::new(secret)).collect(),
            secrets,
            thinking: false,
        }
    }

    pub(super) fn open(&mut self, kind: Kind) -> Result<PartId, Fault> {
        self.count(
            PART_BYTES
                + match &kind {
                    Kind::Call { id, name } => id.len() + name.len(),
                    Kind::Media(media) => media.mime_type.len() + media.data.as_ref().map_or(0, |data| data.0.len()),
                    _ => 0,
                },
        )?;
        self.parts.push(Part { kind, text: String::new(), signature: String::new() });
        Ok(PartId(self.parts.len() - 1))
    }

    /// Adds text from a stream that does not mark where parts begin. The text continues the last part if that has the
    /// same kind, unless both have a signature.
    pub(super) fn extend(&mut self, kind: Kind, text: &str, signature: &str) -> Result<(), Fault> {
        if text.is_empty() && signature.is_empty() {
            return Ok(());
        }
        let part = match self.parts.last() {
            Some(last) if last.kind == kind && (last.signature.is_empty() || signature.is_empty()) => {
                PartId(self.parts.len() - 1)
            }
            _ => self.open(kind)?,
        };
        self.append(part, text)?;
        self.sign(part, signature)
    }

    pub(super) fn append(&mut self, PartId(index): PartId, text: &str) -> Result<(), Fault> {
        self.count(text.len())?;
        self.parts[index].text.push_str(text);
        let thinking = match self.parts[index].kind {
            Kind::Text => false,
            Kind::Thought => true,
            _ => return Ok(()),
        };
        if thinking != self.thinking {
            self.flush();
            self.thinking = thinking;
        }
        let safe = self.filters.iter_mut().fold(text.to_owned(), |text, filter| filter.push(&text));
        self.emit(&safe);
        Ok(())
    }

    pub(super) fn sign(&mut self, PartId(index): PartId, signature: &str) -> Result<(), Fault> {
        self.count(signature.len())?;
        self.parts[index].signature.push_str(signature);
        Ok(())
    }

    /// Gives `signature` to every thought so far.
    pub(super) fn sign_thoughts(&mut self, signature: &str) {
        for part in self.parts.iter_mut().filter(|part| part.kind == Kind::Thought) {
            part.signature = signature.into();
        }
    }

    /// Returns whether the reply has anything besides reasoning and white space.
    pub(super) fn has_content(&self) -> bool {
        self.parts.iter().any(|part| match part.kind {
            Kind::Text => !part.text.trim().is_empty(),
            Kind::Thought | Kind::Redacted => false,
            Kind::Call { .. } | Kind::Media(_) => true,
        })
    }

    pub(super) fn finish(mut self, bill: Bill) -> Result<Reply, Fault> {
        if !self.complete {
            return Err(Fault::Cut);
        }
        if self.must_answer() && !(self.has_content() || self.truncated || self.paused) {
            return Err(Fault::BadReply("it was empty".into()));
        }
        self.flush();
        let earlier_ids = self.request.messages.iter().filter_map(|message| match &message.content {
            Content::ToolCall(call) => Some(call.id.clone()),
            _ => None,
        });
        let mut ids = earlier_ids.collect();
        let issuer = self.request.model.provider.name();
        let sign = |data| Signature { issuer: issuer.into(), data, scope: self.scope.clone() };
        let messages = self.parts.into_iter().filter_map(|part| part.into_message(sign, &self.secrets, &mut ids));
        Ok(Reply { messages: messages.collect(), bill, truncated: self.truncated, paused: self.paused })
    }

    /// Returns whether the user spoke last, so that an empty reply is an error. After a tool's result and its images, a
    /// model may have nothing to add.
    fn must_answer(&self) -> bool {
        let messages = self.request.messages;
        let last_words = messages.iter().rfind(|message| !matches!(message.content, Content::Media(_)));
        self.request.is_continued
            && messages.last().is_some_and(|message| message.role == USER)
            && !last_words.is_some_and(|message| matches!(message.content, Content::ToolResult(_)))
    }

    pub(super) fn count(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes += bytes;
        if self.bytes > MAX_MESSAGE_BYTES { Err(Fault::TooLarge) } else { Ok(()) }
    }

    fn flush(&mut self) {
        let rest = self.filters.iter_mut().fold(String::new(), |text, filter| filter.push(&text) + &filter.flush());
        self.emit(&rest);
    }

    fn emit(&mut self, text: &str) {
        if !text.is_empty() {
            (self.on_delta)(if self.thinking { Delta::Thought(text) } else { Delta::Text(text) });
        }
    }
}

impl Part {
    fn into_message(
        self,
        sign: impl Fn(String) -> Signature,
        secrets: &[&str],
        ids: &mut HashSet<String>,
    ) -> Option<Message> {
        // Masking a secret invalidates the signature, and the provider would then reject every later request, so the
        // signature is dropped.
        let altered = secrets.iter().any(|key| self.text.contains(key) || self.signature.contains(key));
        let signed = !self.signature.is_empty() && !altered;
        let hide = |text: &str| redact::all(text, secrets.iter().copied());
        let text = hide(&self.text);
        let content = match self.kind {
            Kind::Text | Kind::Thought | Kind::Redacted if text.is_empty() && !signed => return None,
            Kind::Text => Content::Text { text },
            Kind::Thought if text.is_empty() => Content::Thought { summary: Vec::new(), redacted: false },
            Kind::Thought => Content::Thought { summary: vec![text], redacted: false },
            Kind::Redacted => Content::Thought { summary: Vec::new(), redacted: true },
            Kind::Media(media) => Content::Media(Media { mime_type: hide(&media.mime_type), ..media }),
            Kind::Call { id, name } => {
                let mut id = hide(&id);
                // Some servers give no ids, and others number each reply's calls from zero.
                if id.is_empty() || !ids.insert(id.clone()) {
                    id = format!("call_{}", Uuid::new_v4().simple());
                }
                let arguments = match serde_json::from_str(&text) {
                    // JSON escapes may have hidden a secret from the first pass.
                    Ok(object @ Value::Object(_)) => {
                        secrets.iter().fold(object, |object, key| redact::json(object, key))
                    }
                    _ if text.trim().is_empty() => json!({}),
                    _ => text.into(),
                };
                Content::ToolCall(ToolCall { id, name: hide(&name), arguments })
            }
        };
        let signature = signed.then(|| sign(self.signature));
        Some(Message { signature, ..Message::new(MODEL, content) })
    }
}
