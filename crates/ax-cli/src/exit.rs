//! Exit codes, and how an error becomes a message and an exit code.

use crate::output::{Closed, note};
use crate::status::is_broken;
use crate::text;

pub(crate) type Code = i32;

pub(crate) const DONE: Code = 0;
pub(crate) const FAILED: Code = 1;
pub(crate) const USAGE: Code = 2;
pub(crate) const AWAITING_APPROVAL: Code = 3;
/// The code for a failure of ax itself, in commands that otherwise exit with the code of what they ran.
pub(crate) const AX_FAILED: Code = 125;
pub(crate) const INTERRUPTED: Code = by_signal(2);
pub(crate) const OUTPUT_CLOSED: Code = by_signal(13);

/// Returns the exit code that a shell reports for a process that `signal` ended.
pub(crate) const fn by_signal(signal: i32) -> Code {
    128 + signal
}

/// A mistake in the command line that clap cannot detect.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(String);

pub(crate) fn usage(message: impl ToString) -> anyhow::Error {
    Usage(message.to_string()).into()
}

/// Prints `error`, and returns its exit code. That is `otherwise`, except for a usage error or a closed output.
pub(crate) fn report(error: &anyhow::Error, otherwise: Code) -> Code {
    if error.is::<Closed>() {
        return OUTPUT_CLOSED;
    }
    note!("Error: {}", explain(error));
    if error.is::<Usage>() { USAGE } else { otherwise }
}

/// Formats an error and its causes as one message. A gRPC status contributes only its message.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<tonic::Status>() else {
            parts.push(cause.to_string());
            continue;
        };
        parts.push(match status.message() {
            _ if is_broken(status) => "the connection to the server was lost".into(),
            "" if status.code() == tonic::Code::Unimplemented => "the server does not speak ax.v1".into(),
            "" => status.code().description().into(),
            message => message.into(),
        });
        break;
    }
    text::prose(&parts.join(": "))
}
