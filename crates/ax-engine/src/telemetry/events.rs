//! The lines that runs' events add to the server's own log.

use ax_core::event::ConversationEvent::{TurnEnded, TurnStarted};
use ax_core::event::JobEvent::{Ended, Started};
use ax_core::event::{Entry, Event};
use ax_store::Record;

/// Logs the events that matter to an operator. No line includes text that an agent wrote.
pub(super) fn tell(record: &Record, entry: &Entry) {
    macro_rules! line {
        ($level:ident, $($rest:tt)*) => {
            tracing::$level!(
                atespace = record.name.atespace.as_str(),
                run = record.name.to_string(),
                uid = %record.id,
                seq = entry.seq.0,
                $($rest)*
            )
        };
    }
    match &entry.event {
        Event::Job(Started) | Event::Conversation(TurnStarted(_)) => line!(debug, "started"),
        Event::Waiting { reason, .. } => line!(debug, %reason, "waiting"),
        Event::Interrupted => line!(info, "interrupted; it goes on from its log"),
        Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => match outcome.reason {
            Some(reason) => line!(info, %reason, "failed"),
            None => line!(debug, "completed"),
        },
        _ => {}
    }
}
