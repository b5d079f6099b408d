//! A run's place in a trace. It follows from the log, so it is the same after a crash and on any server.

use std::fmt;
use std::str::FromStr;

use crate::id::{ParseError, RunId, Seq, serde_as_text};

/// A span and its trace. As text it is a W3C `traceparent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Context {
    pub trace: [u8; 16],
    pub span: [u8; 8],
}

impl Context {
    /// The context of the span that begins at `seq`. That is the `TurnStarted` event for a turn, and zero for a Task.
    pub fn new(run: RunId, seq: Seq, above: Option<Self>) -> Self {
        let (mut trace, mut span) = ([0; 16], [0; 8]);
        let mut hash =
            blake3::Hasher::new().update(b"span").update(run.0.as_bytes()).update(&seq.0.to_be_bytes()).finalize_xof();
        hash.fill(&mut trace);
        hash.fill(&mut span);
        Self { trace: above.map_or(trace, |above| above.trace), span }
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-01", hex::encode(self.trace), hex::encode(self.span))
    }
}

impl FromStr for Context {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (mut trace, mut span, mut parts) = ([0; 16], [0; 8], text.split('-').skip(1));
        for id in [&mut trace[..], &mut span] {
            hex::decode_to_slice(parts.next().unwrap_or_default(), id)
                .map_err(|_| ParseError(format!("{text:?} is not a traceparent")))?;
        }
        Ok(Self { trace, span })
    }
}

serde_as_text!(Context);
