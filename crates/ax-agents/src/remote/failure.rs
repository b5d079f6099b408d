//! Why a call of a remote agent failed, and whether another could succeed.

use std::error::Error;
use std::fmt::Display;

use ax_config::RemoteAgent;
use tonic::Status;

use crate::web::root_cause;

/// tonic's messages for a stream that ended without a status. Only the text tells them from a status that the agent
/// sent.
const CUT_SHORT: [&str; 2] = ["missing grpc-status trailer", "Unexpected EOF decoding stream"];
/// The messages with which gRPC in Go and C, in Java and in tonic reports a message over the receiver's size limit.
const TOO_LARGE: [&str; 3] = ["larger than max", "exceeds maximum size", "message length too large"];

/// The kind of a failure. The numbers are those of gRPC's status codes, which is how the log stores them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

impl Code {
    pub const CANCELLED: Self = Self(1);
    pub const UNKNOWN: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const NOT_FOUND: Self = Self(5);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    pub const FAILED_PRECONDITION: Self = Self(9);
    pub const INTERNAL: Self = Self(13);
    pub const UNAVAILABLE: Self = Self(14);
    pub const UNAUTHENTICATED: Self = Self(16);
}

/// Why a call of a remote agent failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The message, which names the agent and its address.
    pub message: String,
    pub code: Code,
    /// Whether a retry may succeed: the agent was down, busy or cut off, and did not refuse, fail or break the
    /// protocol.
    pub retryable: bool,
}

/// The constructors take the rest of a sentence about the agent, and [`Failure::of`] puts the agent's name before it.
impl Failure {
    pub(crate) fn of(self, agent: &RemoteAgent) -> Self {
        Self { message: format!("agent {:?} at {} {}", agent.id, agent.address, self.message), ..self }
    }

    pub(crate) fn fatal(code: Code, message: impl Into<String>) -> Self {
        Self { message: message.into(), code, retryable: false }
    }

    pub(super) fn violation(cause: impl Display) -> Self {
        Self::fatal(Code::INTERNAL, format!("broke the protocol: {cause}"))
    }

    pub(crate) fn unreachable(error: &dyn Error) -> Self {
        Self::unavailable(format!("cannot be reached: {}; check that it is running", root_cause(error)))
    }

    fn unavailable(message: String) -> Self {
        Self { message, code: Code::UNAVAILABLE, retryable: true }
    }

    pub(super) fn from_status(status: Status) -> Self {
        use tonic::Code::{Aborted, Internal, OutOfRange, ResourceExhausted, Unavailable, Unimplemented, Unknown};

        let (code, text) = (status.code(), status.message());
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        // Only a local transport error has a source. A status that the agent sent has none.
        if let Some(source) = status.source() {
            return Self::unavailable(format!("lost its connection: {}", root_cause(source)));
        }
        match code {
            Unknown | Internal if says(&CUT_SHORT) => Self::unavailable("stopped in mid-reply".into()),
            ResourceExhausted | OutOfRange if says(&TOO_LARGE) => Self::fatal(
                Code::RESOURCE_EXHAUSTED,
                format!("met a size limit: {text:?}; keep replies under 16 MiB, or raise the agent's receive limit"),
            ),
            Unimplemented => Self::fatal(
                Code(code.into()),
                format!("does not serve this call: {text:?}; check its address and protocol"),
            ),
            _ => Self {
                message: format!("failed with {code:?}: {text:?}"),
                code: Code(code.into()),
                retryable: matches!(code, Unavailable | Aborted | ResourceExhausted),
            },
        }
    }
}
