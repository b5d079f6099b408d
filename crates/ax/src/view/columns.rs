//! The columns in which each kind is listed.

use anyhow::Result;
use ax_core::Timestamp;
use ax_core::resource::{Kind, RunDocument};
use ax_core::selector::Labels;

use super::{table, text};
use crate::client::Document;

const NONE: &str = "<none>";
const LONGEST_CELL: usize = 60;

/// The headings of a kind's own columns: those before AGE, and those that `-o wide` adds.
fn own_headings(kind: Kind) -> (&'static [&'static str], &'static [&'static str]) {
    match kind {
        Kind::Task => (&["PHASE", "EXIT", "REASON"], &["DURATION", "ATTEMPTS", "IMAGE", "COMMAND"]),
        Kind::Conversation => (&["PHASE", "AGENT", "REASON"], &["SEQ", "MODEL", "TOKENS", "PARENT"]),
        _ => (&[], &[]),
    }
}

/// The cells under [`own_headings`].
fn own_cells(document: &Document) -> Result<(Vec<String>, Vec<String>)> {
    Ok(match document.kind {
        Kind::Task => {
            let RunDocument { spec, status, .. } = document.run()?;
            let duration =
                status.started_at.map(|start| span(start, status.finished_at.unwrap_or_else(Timestamp::now)));
            let command = text::excerpt(&text::command(&spec.command), LONGEST_CELL);
            (
                vec![status.phase.to_string(), cell(status.exit_code), cell(status.reason)],
                vec![cell(duration), status.attempts.to_string(), spec.profile.image, command],
            )
        }
        Kind::Conversation => {
            let status = document.run()?.status;
            let tokens = status.usage.prompt_tokens.saturating_add(status.usage.completion_tokens);
            (
                vec![status.phase.to_string(), status.agent, cell(status.reason)],
                vec![document.last_seq.to_string(), cell(status.model), tokens.to_string(), status.parent],
            )
        }
        _ => Default::default(),
    })
}

pub(crate) fn headings(kind: Kind, wide: bool) -> Vec<String> {
    let (usual, more) = own_headings(kind);
    let mut headings = [&["NAME", "ATESPACE"], usual, &["AGE"]].concat();
    if wide {
        headings.extend(more.iter().chain(&["LABELS"]));
    }
    table::row(&headings)
}

/// Long values of the first columns, for a table that is printed before all its rows are known.
pub(crate) fn widest(kind: Kind) -> Vec<&'static str> {
    match kind {
        Kind::Task => vec!["run-0123456789", "", "Terminating", NONE, "DeadlineExceeded"],
        Kind::Conversation => vec!["", "", "Terminating", "__planner", "CredentialMissing"],
        _ => Vec::new(),
    }
}

pub(crate) fn cells(document: &Document, wide: bool) -> Result<Vec<String>> {
    let (metadata, (usual, more)) = (&document.metadata, own_cells(document)?);
    let mut cells = vec![metadata.name.clone(), metadata.atespace.to_string()];
    cells.extend(usual);
    cells.push(metadata.creation_timestamp.map_or("<unknown>".into(), |created| span(created, Timestamp::now())));
    if wide {
        cells.extend(more.into_iter().chain([labels(&metadata.tags.labels)]));
    }
    Ok(cells.into_iter().map(|cell| if cell.is_empty() { NONE.into() } else { cell }).collect())
}

pub(crate) fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub(crate) fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// In the largest unit that fits, rounded down.
fn span(from: Timestamp, to: Timestamp) -> String {
    match to.duration_since(from).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}
