//! How runs, resources and events are shown to people.

pub(crate) mod approval;
pub(crate) mod columns;
mod draft;
pub(crate) mod preparation;
pub(crate) mod progress;
pub(crate) mod results;
pub(crate) mod sandbox;
pub(crate) mod table;
pub(crate) mod transcript;
pub(crate) mod workers;

use ax_core::event::Reason;

/// Formats `Reason: message`, leaving out a part that is missing.
pub(crate) fn cause(reason: Option<Reason>, message: &str) -> String {
    // `Error` says nothing that a message does not.
    let reason = reason.filter(|&reason| reason != Reason::Error || message.is_empty());
    let parts = [reason.map(|reason| reason.to_string()).unwrap_or_default(), message.into()];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

/// Returns the notice that is shown in place of dropped output.
pub(crate) fn gap(bytes: u64) -> String {
    format!("{bytes} bytes of output were past the run's limit, and are left out here")
}
