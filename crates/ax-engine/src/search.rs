//! Finds text in what a run printed. Output is searched line by line, however it was cut into events, without its
//! colours and without regard to case.

use std::collections::HashMap;

use ax_core::event::ConversationEvent::ToolFinished;
use ax_core::event::{Entry, Event, Stream};
use ax_core::id::Seq;

/// A longer line is searched in parts, so that it need not fit in memory.
const PART_BYTES: usize = 64 << 10;
/// How much of a part is searched again with the next one. It is more than the longest text.
const OVERLAP_BYTES: usize = 4 * LONGEST_TEXT;
/// The most bytes in a text to search for.
pub const LONGEST_TEXT: usize = 1024;
const CHARACTERS_BEFORE: usize = 60;
const EXCERPT_CHARACTERS: usize = 240;

#[derive(Debug, PartialEq, Eq)]
pub struct Match {
    /// The event in which the line ends.
    pub seq: Seq,
    /// The tool call or the Sandbox's command that printed the line. It is empty for a Task's command.
    pub call: String,
    /// The line's number in the output of that call, from 1.
    pub line: u64,
    pub excerpt: String,
}

/// Is fed a log's events in order, with their stored output fetched.
pub struct Search {
    lowercase: String,
    /// If set, only the output of this call is searched.
    only: Option<String>,
    calls: HashMap<String, Printed>,
}

#[derive(Default)]
struct Printed {
    newlines: u64,
    /// For stdout and for stderr, the line that has not ended yet and the event that last added to it.
    unfinished: [(Vec<u8>, Seq); 2],
}

impl Search {
    pub fn new(text: &str, only: Option<String>) -> Self {
        Self { lowercase: text.to_lowercase(), only, calls: HashMap::new() }
    }

    /// Whether this event has stored output that the caller has to fetch.
    pub fn needs_fetch(&self, event: &Event) -> bool {
        matches!(event, Event::OutputStored(chunk) if self.covers(chunk.call.as_deref().unwrap_or_default()))
    }

    fn covers(&self, call: &str) -> bool {
        self.only.as_deref().is_none_or(|only| only == call)
    }

    /// Returns the matches among the lines that end in `entry`. Stored output that was not fetched counts as a gap.
    pub fn add(&mut self, entry: &Entry) -> Vec<Match> {
        match &entry.event {
            Event::Output { stream, call, data } => {
                self.add_bytes(entry.seq, call.as_deref().unwrap_or_default(), *stream, data.bytes())
            }
            Event::OutputStored(chunk) => {
                let call = chunk.call.clone().unwrap_or_default();
                let mut printed = self.calls.remove(&call).unwrap_or_default();
                let found = printed.end_lines(&self.lowercase, &call);
                printed.newlines = printed.newlines.saturating_add(chunk.newlines);
                self.calls.insert(call, printed);
                found
            }
            // A tool's short output is logged only as its result.
            Event::Conversation(ToolFinished { call, output, .. }) => {
                let mut found = Vec::new();
                if !self.calls.contains_key(call) {
                    found = self.add_bytes(entry.seq, call, Stream::Stdout, output.as_bytes());
                }
                found.extend(self.calls.remove(call).unwrap_or_default().end_lines(&self.lowercase, call));
                found
            }
            _ => Vec::new(),
        }
    }

    /// Returns the matches among the last lines, which have no newline.
    pub fn finish(self) -> Vec<Match> {
        let Self { lowercase, calls, .. } = self;
        let mut found =
            Vec::from_iter(calls.into_iter().flat_map(|(call, mut printed)| printed.end_lines(&lowercase, &call)));
        found.sort_by_key(|found| found.seq);
        found
    }

    fn add_bytes(&mut self, seq: Seq, call: &str, stream: Stream, bytes: &[u8]) -> Vec<Match> {
        let mut found = Vec::new();
        if !self.covers(call) {
            return found;
        }
        let printed = self.calls.entry(call.into()).or_default();
        let (line, latest) = &mut printed.unfinished[stream as usize];
        *latest = seq;
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            let ends = part.ends_with(b"\n");
            if ends || line.len() > PART_BYTES {
                let excerpt = excerpt(line, &self.lowercase);
                let searched = if ends || excerpt.is_some() { line.len() } else { line.len() - OVERLAP_BYTES };
                line.drain(..searched);
                let number = printed.newlines.saturating_add(1);
                found.extend(excerpt.map(|excerpt| Match { seq, call: call.into(), line: number, excerpt }));
            }
            printed.newlines = printed.newlines.saturating_add(ends.into());
        }
        found
    }
}

impl Printed {
    fn end_lines(&mut self, lowercase: &str, call: &str) -> Vec<Match> {
        let line = self.newlines.saturating_add(1);
        let search = |(bytes, seq): (Vec<u8>, Seq)| {
            Some(Match { seq, call: call.into(), line, excerpt: excerpt(&bytes, lowercase)? })
        };
        std::mem::take(&mut self.unfinished).into_iter().filter_map(search).collect()
    }
}

/// Returns the part of `line` around the first match, if there is one.
fn excerpt(line: &[u8], lowercase: &str) -> Option<String> {
    let mut text = String::from_utf8_lossy(line);
    if text.contains('\x1b') {
        let stripped = anstream::adapter::strip_str(&text).to_string();
        text = stripped.into();
    }
    let lowered = text.to_lowercase();
    let before = lowered[..lowered.find(lowercase)?].chars().count();
    Some(text.trim_end().chars().skip(before.saturating_sub(CHARACTERS_BEFORE)).take(EXCERPT_CHARACTERS).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches `bytes` as events of `size` bytes each, and returns the numbers of the lines that match.
    fn lines_with(text: &str, bytes: &[u8], size: usize) -> Vec<u64> {
        let (mut search, mut found) = (Search::new(text, None), Vec::new());
        for (piece, seq) in bytes.chunks(size).zip(1..) {
            let event = Event::Output { stream: Stream::Stdout, call: None, data: piece.to_vec().into() };
            found.extend(search.add(&Entry { seq: Seq(seq), time: ax_core::Timestamp::UNIX_EPOCH, by: None, event }));
        }
        found.into_iter().chain(search.finish()).map(|found| found.line).collect()
    }

    #[test]
    fn the_same_lines_are_found_however_the_output_was_cut() {
        let output = "ok\n\x1b[1;31mÉchec\x1b[0m: one\r\n\nchec:\nlast échec: two".as_bytes();
        for size in 1..=output.len() {
            assert_eq!(lines_with("échec: ", output, size), [2, 5], "{size}");
            assert!(lines_with("31m", output, size).is_empty(), "{size}");
        }
    }

    #[test]
    fn a_match_across_two_parts_of_a_long_line_is_found_once() {
        for at in PART_BYTES - 8..PART_BYTES + 2 {
            let output = [&vec![b'x'; at][..], b"needle", &vec![b'x'; PART_BYTES * 2]].concat();
            assert_eq!(lines_with("needle", &output, PART_BYTES + 1), [1], "{at}");
        }
    }
}
