//! The server's own log, on standard error.

use std::io::IsTerminal;

use ax_core::event::{Entry, Event};
use ax_store::Record;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Debug, Clone, Copy)]
pub struct Logging {
    /// One JSON object a line, in place of text.
    pub json: bool,
    pub level: Level,
}

pub(crate) fn start(Logging { json, level }: Logging) {
    // A target matches by its prefix, so this one covers all our crates.
    let filter =
        Targets::new().with_default(level.min(Level::WARN)).with_target("ax", level).with_target("axum", Level::WARN);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match json {
        true => lines.json().flatten_event(true).boxed(),
        false => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}

/// Tells of the events that an operator looks for. No line has anything that an agent wrote.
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
        Event::Started | Event::TurnStarted(_) => line!(debug, "started"),
        Event::Waiting { reason, .. } => line!(debug, %reason, "waiting"),
        Event::Interrupted => line!(info, "interrupted; it goes on from its log"),
        Event::Ended(outcome) | Event::TurnEnded(outcome) => match outcome.reason {
            Some(reason) => line!(info, %reason, "failed"),
            None => line!(debug, "completed"),
        },
        _ => {}
    }
}
