//! How much of what a command prints is kept, and how much of it a model is shown.

use serde::{Deserialize, Serialize};

use crate::event::{Entry, Event, Stream};
use crate::id::{Seq, SnapshotId};

/// How much of a Task's output, or of one tool call's, goes into the log itself. The rest is stored in chunks.
pub const LOGGED_BYTES: u64 = 32 << 20;
/// The overhead counted for each event, so that many tiny writes reach the limit just as a few large ones do.
const EVENT_BYTES: u64 = 128;
/// Even with every byte escaped, a chunk fits the 4 MiB that gRPC clients accept by default.
pub const CHUNK_BYTES: usize = 512 << 10;
/// Output that is no longer than a [`Chunk`](crate::event::Chunk)'s own event is always logged.
pub const SHORTEST_CHUNK: usize = 256;
/// How much is stored with one sync.
const PENDING_BYTES: usize = 4 << 20;
/// After this many switches between stdout and stderr, their interleaving is not preserved until the next write.
const MOST_PIECES: usize = 32;
/// The most that a model is shown of one result.
pub const SHOWN_BYTES: usize = 32 << 10;

/// What `event` uses up of [`LOGGED_BYTES`].
pub fn cost(event: &Event) -> u64 {
    match event {
        Event::Output { data, .. } => data.bytes().len() as u64 + EVENT_BYTES,
        _ => 0,
    }
}

pub fn count_newlines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// How much output a run has stored in chunks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// The bytes of all chunks so far, before compression.
    pub written: u64,
    released: u64,
    /// The chunks that are kept come after this event.
    pub kept_after: Seq,
}

impl Stored {
    pub(crate) fn apply(&mut self, entry: &Entry) {
        match &entry.event {
            Event::OutputStored(chunk) => {
                if self.written == 0 {
                    self.kept_after = Seq(entry.seq.0 - 1);
                }
                self.written = self.written.saturating_add(chunk.bytes);
            }
            Event::OutputReleased { through, bytes, .. } => {
                (self.kept_after, self.released) = (*through, self.released.saturating_add(*bytes));
            }
            _ => {}
        }
    }

    /// Plans which old output to delete if `more` bytes would exceed `limit`. It frees a little extra, since each
    /// release triggers a garbage collection.
    pub fn make_room(&self, more: u64, limit: u64) -> Option<Release> {
        let over = self.written.saturating_sub(self.released).saturating_add(more).saturating_sub(limit);
        let wanted = over.saturating_add(limit / 16);
        (over > 0).then_some(Release { wanted, through: self.kept_after, bytes: 0, snapshots: Vec::new() })
    }
}

/// Picks the oldest chunks from the events after [`Stored::kept_after`].
#[derive(Debug)]
pub struct Release {
    wanted: u64,
    pub through: Seq,
    bytes: u64,
    snapshots: Vec<SnapshotId>,
}

impl Release {
    /// Adds `entry` if it is a chunk, and returns whether more entries are needed. The chunks of one snapshot are
    /// released together.
    pub fn offer(&mut self, entry: &Entry) -> bool {
        let Event::OutputStored(chunk) = &entry.event else { return true };
        if self.snapshots.last() != Some(&chunk.snapshot) {
            if self.bytes >= self.wanted {
                return false;
            }
            self.snapshots.push(chunk.snapshot);
        }
        (self.through, self.bytes) = (entry.seq, self.bytes.saturating_add(chunk.bytes));
        true
    }

    pub fn event(self) -> Option<Event> {
        let Self { through, bytes, snapshots, .. } = self;
        (!snapshots.is_empty()).then_some(Event::OutputReleased { through, bytes, snapshots })
    }
}

/// Output that waits to be stored, in pieces of one stream each.
#[derive(Debug, Default)]
pub struct Pending {
    pub pieces: Vec<(Stream, Vec<u8>)>,
    bytes: usize,
}

impl Pending {
    pub fn push(&mut self, stream: Stream, mut bytes: &[u8]) {
        self.bytes += bytes.len();
        while !bytes.is_empty() {
            let reach = if self.pieces.len() < MOST_PIECES { 1 } else { self.pieces.len() };
            match self.pieces.iter_mut().rev().take(reach).find(|(own, _)| *own == stream) {
                Some((_, piece)) if piece.len() < CHUNK_BYTES => {
                    let (fits, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - piece.len()));
                    piece.extend_from_slice(fits);
                    bytes = rest;
                }
                _ => self.pieces.push((stream, Vec::new())),
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= PENDING_BYTES
    }
}

/// The start and the end of a result, for a model.
#[derive(Debug, Default)]
pub struct Excerpt {
    kept: Vec<u8>,
    omitted: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        let over = self.kept.len().saturating_sub(SHOWN_BYTES);
        if over > 0 {
            self.kept.drain(SHOWN_BYTES / 2..SHOWN_BYTES / 2 + over);
            self.omitted += over as u64;
        }
    }

    pub fn is_whole(&self) -> bool {
        self.omitted == 0
    }

    pub fn text(&self) -> String {
        if self.is_whole() {
            return String::from_utf8_lossy(&self.kept).into();
        }
        let (head, tail) = self.kept.split_at(SHOWN_BYTES / 2);
        let (head, tail, omitted) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail), self.omitted);
        format!("{head}\n[shortened: {omitted} bytes are left out here; the user can see them with `ax logs`]\n{tail}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Chunk;

    #[test]
    fn each_stream_stays_whole_and_in_order_however_the_two_alternate() {
        let (mut pending, mut written) = (Pending::default(), [Vec::new(), Vec::new()]);
        for turn in 0..200_u8 {
            let stream = if turn % 3 == 0 { Stream::Stderr } else { Stream::Stdout };
            let bytes = vec![turn; usize::from(turn).pow(3) % 70_001];
            pending.push(stream, &bytes);
            written[stream as usize].extend(bytes);
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            let pieces = pending.pieces.iter().filter(|(own, _)| *own == stream);
            assert!(pieces.flat_map(|(_, piece)| piece).eq(&written[stream as usize]));
        }
        assert!(pending.pieces.len() < 2 * MOST_PIECES);
        assert!(pending.pieces.iter().all(|(_, piece)| (1..=CHUNK_BYTES).contains(&piece.len())));
    }

    #[test]
    fn the_oldest_snapshots_are_released_whole_so_that_the_rest_fits_the_limit() {
        let (mut stored, mut log) = (Stored::default(), Vec::<Entry>::new());
        for mark in 0..50 {
            let mut events = Vec::new();
            if let Some(mut release) = stored.make_room(30, 100) {
                log.iter().filter(|entry| entry.seq > stored.kept_after).all(|entry| release.offer(entry));
                events.extend(release.event());
            }
            let (stream, snapshot) = (Stream::Stdout, crate::id::ObjectId([mark; 32]));
            let chunk = Chunk { stream, call: None, snapshot, offset: 0, bytes: 10, newlines: 0 };
            events.extend(vec![Event::OutputStored(chunk.into()); 3]);
            for event in events {
                let entry =
                    Entry { seq: Seq(log.len() as u64 + 1), time: crate::Timestamp::UNIX_EPOCH, by: None, event };
                stored.apply(&entry);
                log.push(entry);
            }
            assert!(stored.written - stored.released <= 100 && stored.released % 30 == 0, "{stored:?}");
        }
        let released = Vec::from_iter(log.iter().flat_map(|entry| entry.event.released()).map(|id| id.0[0]));
        assert_eq!(released, Vec::from_iter(0..47));
    }

    #[test]
    fn an_excerpt_has_both_ends_and_says_what_it_left_out() {
        let mut excerpt = Excerpt::default();
        [&b"start"[..], &[b'x'; SHOWN_BYTES], b"end"].iter().for_each(|bytes| excerpt.push(bytes));
        let text = excerpt.text();
        assert!(text.starts_with("startx") && text.ends_with("xend") && text.contains("8 bytes are left out"));
    }
}
