//! The user's terminal: raw mode for a command that takes it over, and prompts.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use ax_proto::v1;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::task::spawn_blocking;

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

/// Asks the user questions on the terminal.
pub(crate) struct Prompt(());

impl Prompt {
    /// Returns `None` unless standard input and standard error are both terminals.
    pub(crate) fn open() -> Option<Self> {
        (io::stdin().is_terminal() && io::stderr().is_terminal()).then_some(Self(()))
    }

    /// Drops what was typed ahead, so that it cannot answer a question that was not yet shown.
    pub(crate) fn forget_typing(&self) -> Result<()> {
        termios::tcflush(io::stdin(), QueueSelector::IFlush).context("cannot clear the terminal's input")
    }

    /// Returns the trimmed answer, or `None` at the end of input. If the future is dropped, no input is consumed.
    pub(crate) async fn ask(&mut self, question: &str) -> Result<Option<String>> {
        output::stderr(question);
        // A terminal is readable once it has a whole line, and gives one line to each read.
        spawn_blocking(|| retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None))).await??;
        let mut bytes = [0; 4096];
        let count = rustix::io::read(io::stdin(), &mut bytes).context("cannot read from the terminal")?;
        let line = String::from_utf8_lossy(&bytes[..count]);
        if !line.ends_with('\n') {
            output::stderr("\n");
        }
        Ok((!line.is_empty()).then(|| line.trim().to_owned()))
    }
}
