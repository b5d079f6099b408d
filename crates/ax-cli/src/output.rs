//! Writes to standard output and standard error. Nothing uses `println!`, which panics once the reader has gone.

use std::io::{self, Write};

use anyhow::{Context, Result};
use ax_core::event::Stream;
use clap::ValueEnum;
use serde::Serialize;

/// The error for a standard output whose reader has gone.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct Closed;

pub(crate) fn stdout(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes to standard error and ignores a failure, because there is nowhere left to report it.
pub(crate) fn stderr(bytes: impl AsRef<[u8]>) {
    let _ = io::stderr().write_all(bytes.as_ref());
}

/// Passes on what a Task's command printed, untouched.
pub(crate) fn relay(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Stdout => stdout(bytes)?,
        Stream::Stderr => stderr(bytes),
    }
    Ok(())
}

/// Writes a line of results to standard output.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::stdout(format!($($format)*) + "\n") };
}

/// Writes a line for a person to standard error.
macro_rules! note {
    ($($format:tt)*) => { $crate::output::stderr(format!($($format)*) + "\n") };
}

pub(crate) use {note, say};

/// A form of output for programs.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Structured {
    Json,
    Yaml,
}

impl Structured {
    pub(crate) fn print(self, value: &impl Serialize) -> Result<()> {
        match self {
            Self::Json => say!("{}", serde_json::to_string_pretty(value)?),
            Self::Yaml => stdout(serde_saphyr::to_string(value)?),
        }
    }
}

/// The form for programs of output that comes as a stream.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Lines {
    /// One object a line
    Json,
}

/// The forms in which resources are listed, beside the plain table.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Listing {
    Json,
    Yaml,
    Wide,
    Name,
}
