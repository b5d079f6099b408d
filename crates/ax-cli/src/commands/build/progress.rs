//! Shows a build's steps and their output, a line at a time.

use anyhow::Result;
use ax_proto::v1::build_update::{Step, Update};
use serde_json::{Value, json};

use crate::output::{note, say};
use crate::text;

const LONGEST_INSTRUCTION: usize = 200;
const LONGEST_LINE: usize = 16 << 10;

pub(super) struct Progress {
    is_json: bool,
    is_quiet: bool,
    /// The start of a line of output.
    unfinished: Vec<u8>,
}

impl Progress {
    pub(super) fn new(is_json: bool, is_quiet: bool) -> Self {
        Self { is_json, is_quiet, unfinished: Vec::new() }
    }

    pub(super) fn show(&mut self, update: Update) -> Result<()> {
        match update {
            Update::Output(bytes) => bytes.split_inclusive(|byte| *byte == b'\n').try_for_each(|piece| {
                self.unfinished.extend(piece);
                if piece.ends_with(b"\n") || self.unfinished.len() > LONGEST_LINE { self.flush() } else { Ok(()) }
            }),
            Update::Note(line) => self.print(json!({"type": "note"}), format!("  ax: {line}")),
            Update::Step(Step { stage, number, count, line, instruction, cached, task }) => {
                self.flush()?;
                let place = format!("{stage} {number}/{count}");
                let shown = text::excerpt(&instruction, LONGEST_INSTRUCTION);
                let shown = format!("[{}] {shown}{}", place.trim_start(), if cached { " (cached)" } else { "" });
                let about = json!({
                    "type": "step", "stage": stage, "line": line, "instruction": instruction, "cached": cached, "task": task
                });
                self.print(about, shown)
            }
            Update::Built(_) | Update::Failed(_) => Ok(()),
        }
    }

    /// Prints the line of output that has begun, if one has.
    pub(super) fn flush(&mut self) -> Result<()> {
        let bytes = std::mem::take(&mut self.unfinished);
        if bytes.is_empty() {
            return Ok(());
        }
        // A progress meter writes over its line.
        let line = String::from_utf8_lossy(&bytes);
        let last = line.rsplit('\r').map(str::trim_end).find(|part| !part.is_empty()).unwrap_or_default();
        self.print(json!({"type": "output"}), format!("  {last}"))
    }

    fn print(&self, mut about: Value, line: String) -> Result<()> {
        if self.is_json {
            about["text"] = line.into();
            say!("{about}")?;
        } else if !self.is_quiet {
            note!("{}", text::prose(&line));
        }
        Ok(())
    }
}
