//! How much of what a command prints is kept, and how much of it a model is shown.

use std::collections::VecDeque;

use crate::event::{Event, Stream};

/// The most that the log keeps of a Task's output, or of one tool call's, besides the tail.
pub const LOGGED_BYTES: u64 = 32 << 20;
/// What each event counts for beyond its bytes, so that a trickle is bounded as a flood is.
const EVENT_BYTES: u64 = 128;
/// How much of the end of longer output is kept too.
const TAIL_BYTES: usize = 256 << 10;
/// The most that a model is shown of one result.
pub const SHOWN_BYTES: usize = 32 << 10;

/// What `event` uses up of [`LOGGED_BYTES`].
pub fn cost(event: &Event) -> u64 {
    match event {
        Event::Output { data, .. } => data.bytes().len() as u64 + EVENT_BYTES,
        _ => 0,
    }
}

/// Turns output into events until the limit is reached, and from then on keeps only its end.
#[derive(Debug)]
pub struct Recorder {
    call: Option<String>,
    used: u64,
    dropped: u64,
    tail: VecDeque<(Stream, Vec<u8>)>,
    tail_bytes: usize,
}

impl Recorder {
    pub fn new(call: Option<String>, used: u64) -> Self {
        Self { call, used, dropped: 0, tail: VecDeque::new(), tail_bytes: 0 }
    }

    /// The event to log, or nothing past the limit.
    pub fn record(&mut self, stream: Stream, bytes: &[u8]) -> Option<Event> {
        if self.used < LOGGED_BYTES {
            let event = Event::Output { stream, call: self.call.clone(), data: bytes.to_vec().into() };
            self.used += cost(&event);
            return Some(event);
        }
        match self.tail.back_mut() {
            Some((last, held)) if *last == stream && held.len() < 4096 => held.extend_from_slice(bytes),
            _ => self.tail.push_back((stream, bytes.to_vec())),
        }
        self.tail_bytes += bytes.len();
        while self.tail.len() > 1 && (self.tail_bytes - self.tail[0].1.len() >= TAIL_BYTES || self.tail.len() > 1024) {
            let oldest = self.tail.pop_front().map_or(0, |(_, bytes)| bytes.len());
            self.tail_bytes -= oldest;
            self.dropped += oldest as u64;
        }
        None
    }

    /// The events that say what was dropped, and hold the tail.
    pub fn finish(self) -> Vec<Event> {
        let marker = (!self.tail.is_empty()).then_some(Event::OutputDropped { bytes: self.dropped });
        let output =
            |(stream, bytes): (Stream, Vec<u8>)| Event::Output { stream, call: self.call.clone(), data: bytes.into() };
        marker.into_iter().chain(self.tail.into_iter().map(output)).collect()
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

    #[test]
    fn a_flood_is_bounded_and_keeps_its_end() {
        let mut recorder = Recorder::new(None, LOGGED_BYTES - 1);
        let mut events: Vec<Event> =
            (0..1000).filter_map(|_| recorder.record(Stream::Stdout, &[b'x'; 10_000])).collect();
        assert_eq!((events.len(), recorder.record(Stream::Stderr, b"the end")), (1, None));
        events.extend(recorder.finish());
        let Event::OutputDropped { bytes: dropped } = events[1] else { panic!("{:?}", events[1]) };
        let kept: u64 = events.iter().map(|event| cost(event).saturating_sub(EVENT_BYTES)).sum();
        assert_eq!(kept + dropped, 10_000_007);
        assert!(kept < 300_000);
        assert_eq!(
            events.last(),
            Some(&Event::Output { stream: Stream::Stderr, call: None, data: b"the end".to_vec().into() })
        );
    }

    #[test]
    fn an_excerpt_has_both_ends_and_says_what_it_left_out() {
        let mut excerpt = Excerpt::default();
        [&b"start"[..], &[b'x'; SHOWN_BYTES], b"end"].iter().for_each(|bytes| excerpt.push(bytes));
        let text = excerpt.text();
        assert!(text.starts_with("startx") && text.ends_with("xend") && text.contains("8 bytes are left out"));
    }
}
