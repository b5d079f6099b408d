//! The user's terminal: raw mode for a command that takes it over, and prompts.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use ax_api::v1;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::task::JoinHandle;

use crate::output;

/// Keeps the terminal raw until it is dropped.
pub(crate) struct Raw(Termios);

impl Raw {
    pub(crate) fn enter() -> Result<Self> {
        let before = termios::tcgetattr(io::stdin()).context("cannot read the terminal's mode")?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).context("cannot set the terminal's mode")?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

pub(crate) fn size() -> v1::Terminal {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            v1::Terminal { rows: size.ws_row.into(), cols: size.ws_col.into() }
        }
        _ => v1::Terminal { rows: 24, cols: 80 },
    }
}

/// Asks a person for lines.
pub(crate) struct Prompt {
    /// A read cannot be stopped, so one that was given up serves the next question.
    reading: Option<JoinHandle<io::Result<String>>>,
}

impl Prompt {
    /// `None` where there is nobody to ask.
    pub(crate) fn open() -> Option<Self> {
        (io::stdin().is_terminal() && io::stderr().is_terminal()).then_some(Self { reading: None })
    }

    /// Drops what was typed ahead, so that it cannot answer a question that was not yet shown.
    pub(crate) fn forget_typing(&self) -> Result<()> {
        termios::tcflush(io::stdin(), QueueSelector::IFlush).context("cannot clear the terminal's input")
    }

    /// The answer without the space around it, or `None` at the end of input.
    pub(crate) async fn ask(&mut self, question: &str) -> Result<Option<String>> {
        output::stderr(question);
        let read = || {
            let mut line = String::new();
            io::stdin().read_line(&mut line).map(|_| line)
        };
        let line = self.reading.get_or_insert_with(|| tokio::task::spawn_blocking(read)).await;
        self.reading = None;
        let line = line?.context("cannot read from the terminal")?;
        if !line.ends_with('\n') {
            output::stderr("\n");
        }
        Ok((!line.is_empty()).then(|| line.trim().to_owned()))
    }
}
