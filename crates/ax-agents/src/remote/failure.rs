//! Why a call of a remote agent failed, and whether another could succeed.

use std::error::Error;
use std::fmt::Display;

use ax_config::RemoteAgent;
use tonic::{Code, Status};

/// How tonic words a stream that stopped without a status. Only the words tell it from a status that the agent sent.
const CUT_SHORT: [&str; 2] = ["missing grpc-status trailer", "Unexpected EOF decoding stream"];
/// How gRPC in Go and C, in Java and in tonic words a message that is over the receiver's limit.
const TOO_LARGE: [&str; 3] = ["larger than max", "exceeds maximum size", "message length too large"];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// Names the agent and its address.
    pub message: String,
    pub code: Code,
    /// The agent was down, busy or cut off, as opposed to having refused, failed or broken the protocol.
    pub retryable: bool,
}

/// The constructors take the rest of a sentence about the agent, and [`Failure::of`] supplies its subject.
impl Failure {
    pub(super) fn of(self, agent: &RemoteAgent) -> Self {
        Self { message: format!("agent {:?} at {} {}", agent.id, agent.address, self.message), ..self }
    }

    pub(crate) fn fatal(code: Code, message: impl Into<String>) -> Self {
        Self { message: message.into(), code, retryable: false }
    }

    pub(super) fn violation(cause: impl Display) -> Self {
        Self::fatal(Code::Internal, format!("broke the protocol: {cause}"))
    }

    pub(crate) fn unreachable(error: &dyn Error) -> Self {
        Self::unavailable(format!("cannot be reached: {}; check that it is running", root_cause(error)))
    }

    fn unavailable(message: String) -> Self {
        Self { message, code: Code::Unavailable, retryable: true }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let (code, text) = (status.code(), status.message());
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        // A status that came over the wire has no source.
        if let Some(source) = status.source() {
            return Self::unavailable(format!("lost its connection: {}", root_cause(source)));
        }
        match code {
            Code::Unknown | Code::Internal if says(&CUT_SHORT) => Self::unavailable("stopped in mid-reply".into()),
            Code::ResourceExhausted | Code::OutOfRange if says(&TOO_LARGE) => Self::fatal(
                Code::ResourceExhausted,
                format!("met a size limit: {text:?}; keep replies under 16 MiB, or raise the agent's receive limit"),
            ),
            Code::Unimplemented => {
                Self::fatal(code, format!("does not serve this call: {text:?}; check its address and protocol"))
            }
            _ => Self {
                message: format!("failed with {code:?}: {text:?}"),
                code,
                retryable: matches!(code, Code::Unavailable | Code::Aborted | Code::ResourceExhausted),
            },
        }
    }
}

/// The outer errors only say "transport error".
pub(crate) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
