//! The server's own log, on standard error.

use std::io::IsTerminal;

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
