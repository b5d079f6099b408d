//! What the server is told to answer, in terms that fit every provider.

use serde_json::{Value, json};

use crate::Hold;

/// A scripted answer: a list of actions, joined with [`Answer::then`]. The stream ends normally unless an action ends
/// it otherwise.
#[derive(Debug, Clone, Default)]
pub struct Answer {
    pub(crate) actions: Vec<Action>,
    pub(crate) headers: Vec<(String, String)>,
}

#[derive(Debug, Clone)]
pub(crate) enum Action {
    Text(String),
    Thought(String),
    RedactedThought,
    Call { name: String, arguments: Value },
    Hold(Hold),
    Error { status: u16, message: String },
    Raw { status: u16, body: String },
    Truncated,
    Refusal,
    Cut,
    Reset,
}

impl Answer {
    /// Sends text, a few characters at a time.
    pub fn text(text: impl Into<String>) -> Self {
        Self::of(Action::Text(text.into()))
    }

    /// Sends a thought. Anthropic signs the thought itself. Gemini signs the first call, or else the text, of every
    /// reply.
    pub fn thought(text: impl Into<String>) -> Self {
        Self::of(Action::Thought(text.into()))
    }

    /// Sends a redacted thought. Only Anthropic has these, so the other providers send nothing.
    pub fn redacted_thought() -> Self {
        Self::of(Action::RedactedThought)
    }

    /// Sends a tool call. If the API streams arguments as text, a string in `arguments` is sent as it is, and need not
    /// be JSON.
    pub fn call(name: &str, arguments: Value) -> Self {
        Self::of(Action::Call { name: name.into(), arguments })
    }

    pub fn bash(command: &str) -> Self {
        Self::call("bash", json!({"command": command}))
    }

    /// Waits until `hold` is released. As the first action, it holds back the response's headers too.
    pub fn hold(hold: &Hold) -> Self {
        Self::of(Action::Hold(hold.clone()))
    }

    /// Sends an HTTP error in the provider's format or, after some content, an error event in the stream.
    pub fn error(status: u16, message: impl Into<String>) -> Self {
        Self::of(Action::Error { status, message: message.into() })
    }

    /// Sends exactly this body. With status 200 its type is an event stream, unless [`Answer::header`] says otherwise.
    pub fn raw(status: u16, body: impl Into<String>) -> Self {
        Self::of(Action::Raw { status, body: body.into() })
    }

    /// Ends at the output limit.
    pub fn truncated() -> Self {
        Self::of(Action::Truncated)
    }

    /// Ends as blocked by the provider.
    pub fn refusal() -> Self {
        Self::of(Action::Refusal)
    }

    /// Ends the HTTP response cleanly, but without the provider's closing events.
    pub fn cut() -> Self {
        Self::of(Action::Cut)
    }

    /// Drops the connection in mid-response.
    pub fn reset() -> Self {
        Self::of(Action::Reset)
    }

    pub fn then(mut self, next: Self) -> Self {
        self.actions.extend(next.actions);
        self.headers.extend(next.headers);
        self
    }

    /// Adds a response header. With `content-encoding: gzip`, the body is compressed too.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    fn of(action: Action) -> Self {
        Self { actions: vec![action], headers: Vec::new() }
    }
}
