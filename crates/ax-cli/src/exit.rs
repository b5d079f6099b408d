//! Exit codes, and how errors become a line of text and one of them.

use crate::output::{Closed, note};
use crate::status::is_broken;
use crate::text;

pub(crate) type Code = i32;

pub(crate) const DONE: Code = 0;
pub(crate) const FAILED: Code = 1;
pub(crate) const USAGE: Code = 2;
pub(crate) const AWAITING_APPROVAL: Code = 3;
/// For commands that otherwise exit with the code of what they ran.
pub(crate) const AX_FAILED: Code = 125;
pub(crate) const INTERRUPTED: Code = by_signal(2);
pub(crate) const OUTPUT_CLOSED: Code = by_signal(13);

/// What a shell reports for a process that `signal` ended.
pub(crate) const fn by_signal(signal: i32) -> Code {
    128 + signal
}

/// A command line that makes no sense, in a way that its parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(String);

pub(crate) fn usage(message: impl ToString) -> anyhow::Error {
    Usage(message.to_string()).into()
}

/// Prints `error`, and returns its code: `otherwise`, unless it has one of its own.
pub(crate) fn report(error: &anyhow::Error, otherwise: Code) -> Code {
    if error.is::<Closed>() {
        return OUTPUT_CLOSED;
    }
    note!("Error: {}", explain(error));
    if error.is::<Usage>() { USAGE } else { otherwise }
}

/// An error and its causes. Of a gRPC status only the message is shown.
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
