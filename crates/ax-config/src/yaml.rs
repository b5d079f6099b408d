//! Reads YAML files so that one pass finds every mistake, each with its line and column.
//!
//! [`File`] parses; its [`Field`]s hand out typed values and note what is wrong; [`File::finish`] returns the notes.

mod field;
#[cfg(test)]
mod tests;
mod tree;

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use ax_core::id::ParseError;
pub use field::Field;

const MAX_FILE_BYTES: usize = 64 << 20;

/// A place in a file. Both numbers count from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    /// `None` for the file as a whole.
    pub at: Option<Position>,
    pub message: String,
}

/// Everything that is wrong with a file, in the file's order. It prints as one `FILE:LINE:COLUMN: …` a line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub file: String,
    pub problems: Vec<Problem>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Problem { at, message }) in self.problems.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "\n" }, self.file)?;
            if let Some(Position { line, column }) = at {
                write!(f, ":{line}:{column}")?;
            }
            write!(f, ": {message}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// Keeps only the messages, because the sender of a request has no file in which to look up a line.
impl From<Error> for ParseError {
    fn from(error: Error) -> Self {
        Self(error.problems.into_iter().map(|problem| problem.message).collect::<Vec<_>>().join("\n"))
    }
}

/// The documents of a file, and the problems found in them so far.
pub struct File {
    name: String,
    documents: Vec<tree::Node>,
    problems: RefCell<Vec<Problem>>,
}

impl File {
    pub fn open(path: &Path) -> Self {
        let name = path.display().to_string();
        match std::fs::File::open(path) {
            Ok(file) => Self::read(&name, file),
            Err(error) => Self::unreadable(&name, &error),
        }
    }

    /// Parses a source that `name` identifies in errors. After a syntax error, the documents before it are kept.
    pub fn read(name: &str, source: impl Read) -> Self {
        match read_text(source) {
            Ok(text) => {
                let (documents, problems) = tree::parse(&escape_json(text));
                Self { name: name.into(), documents, problems: problems.into() }
            }
            Err(error) => Self::unreadable(name, &error),
        }
    }

    fn unreadable(name: &str, error: &io::Error) -> Self {
        let problem = Problem { at: None, message: format!("cannot be read: {error}") };
        Self { name: name.into(), documents: Vec::new(), problems: vec![problem].into() }
    }

    /// Returns the documents that are not empty.
    pub fn documents(&self) -> impl Iterator<Item = Field<'_>> {
        self.documents.iter().map(|node| Field::document(node, &self.problems)).filter(Field::is_set)
    }

    /// Returns `value`, which was built from this file's fields, or else all the problems that were found in them.
    pub fn finish<T>(self, value: T) -> Result<T, Error> {
        let mut problems = self.problems.into_inner();
        problems.sort_by_key(|problem| problem.at);
        problems.dedup();
        if problems.is_empty() { Ok(value) } else { Err(Error { file: self.name, problems }) }
    }
}

fn read_text(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 64 MiB for a YAML file; split it"));
    }
    String::from_utf8(bytes).map_err(|error| io::Error::other(format!("{error}; save it as UTF-8")))
}

/// Escapes the few characters that JSON allows unescaped and YAML does not. Text that is not JSON is unchanged.
fn escape_json(text: String) -> String {
    let is_unprintable = |c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}');
    if !text.contains(is_unprintable) || serde_json::from_str::<&serde_json::value::RawValue>(&text).is_err() {
        return text;
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
