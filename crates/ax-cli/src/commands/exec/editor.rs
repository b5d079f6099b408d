//! The prompt for a turn's input, with line editing and a saved history.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ax_config::home::Home;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

const HISTORY_LINES: usize = 1000;

pub(super) struct Editor {
    /// This is `None` while another thread reads a line with it.
    lines: Option<DefaultEditor>,
    history: Option<PathBuf>,
}

pub(super) enum Typed {
    Line(String),
    End,
    Interrupt,
}

impl Editor {
    /// Returns `None` if the terminal does not support line editing.
    pub(super) fn open() -> Option<Self> {
        let capable =
            std::env::var("TERM").is_ok_and(|name| !matches!(name.as_str(), "" | "dumb" | "emacs" | "cons25"));
        if !capable || !io::stdout().is_terminal() {
            return None;
        }
        let config = Config::builder().max_history_size(HISTORY_LINES).ok()?.history_ignore_space(true).build();
        let mut lines = DefaultEditor::with_config(config).ok()?;
        let history = Home::open(None).ok().map(|home| home.root.join("history"));
        // The chat works without a history, so errors in reading or writing it are ignored.
        let _ = history.as_ref().map(|path| lines.load_history(path));
        Some(Self { lines: Some(lines), history })
    }

    pub(super) async fn read(&mut self, prompt: &'static str) -> Result<Typed> {
        let mut lines = self.lines.take().context("the terminal is still being read")?;
        let (read, lines) = tokio::task::spawn_blocking(move || (lines.readline(prompt), lines)).await?;
        let lines = self.lines.insert(lines);
        match read {
            Ok(line) => {
                if line.trim() != "q" && lines.add_history_entry(&line)? {
                    let _ = self.history.as_ref().map(|path| lines.append_history(path));
                }
                Ok(Typed::Line(line.trim().into()))
            }
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
            Err(error) => Err(error).context("cannot read from the terminal"),
        }
    }
}
