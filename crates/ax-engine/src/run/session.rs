//! Tracks which stream may record durable steps in a conversation.

use ax_core::conversation::ToldToWait;
use ax_core::id::RunId;

#[derive(Default)]
pub struct Session {
    /// The secret of the call to a remote agent that is under way.
    token: Option<String>,
    /// The number of the latest stream. Only that stream may record, which fences off abandoned attempts.
    stream: u64,
    /// Whether a client that is itself the agent is connected.
    pub attached: bool,
    /// Set while the latest reply told the agent that it may exit.
    pub told_to_wait: Option<ToldToWait>,
}

impl Session {
    /// Returns the token for a new call. It is valid until the call ends.
    pub(crate) fn begin_call(&mut self, run: RunId) -> String {
        self.end_call();
        self.token.insert(format!("{run}.{}", uuid::Uuid::new_v4().simple())).clone()
    }

    pub(crate) fn end_call(&mut self) -> Option<ToldToWait> {
        (self.token, self.attached, self.stream) = (None, false, self.stream + 1);
        self.told_to_wait.take()
    }

    pub fn run_of(token: &str) -> Option<RunId> {
        token.split_once('.')?.0.parse().ok()
    }

    pub(crate) fn accepts(&self, token: &str) -> bool {
        // Hashes compare in constant time.
        self.token.as_ref().is_some_and(|own| blake3::hash(own.as_bytes()) == blake3::hash(token.as_bytes()))
    }

    pub(crate) fn open_stream(&mut self) -> u64 {
        self.stream += 1;
        self.stream
    }

    pub(crate) fn is_current(&self, stream: u64) -> bool {
        self.stream == stream
    }
}
