//! The part of a log that `--after`, `--since` and `--tail` choose.

use std::collections::VecDeque;

use anyhow::Result;
use ax_core::Timestamp;
use ax_core::event::{Entry, Event};
use ax_core::output::count_newlines;
use ax_core::quantity::Span;
use ax_proto::v1::follow_request::Until;

use super::visible_output;
use crate::client::{Client, Document, Follower};
use crate::commands::events::Reading;

#[derive(clap::Args)]
pub(super) struct Window {
    #[command(flatten)]
    pub(super) reading: Reading,
    /// Start with the last N lines of output; of a conversation, or with -o json, the last N events that say something
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Leave out what is older than a duration, such as 10m, or a time, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    pub(super) since: Option<Timestamp>,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago =
        text.parse().ok().map(|span: Span| Timestamp::now().checked_sub(span.duration()).unwrap_or(Timestamp::MIN));
    ago.or_else(|| text.parse().ok())
        .ok_or("use a duration with a unit, such as 10m, or a time with its zone, such as 2026-01-31T09:00:00Z")
}

impl Window {
    pub(super) fn is_json(&self) -> bool {
        self.reading.output.is_some()
    }
}

/// Reads the events of a window, and merges consecutive gaps in the output into one event.
pub(super) struct Reader<'a> {
    /// Events that were read ahead.
    ahead: VecDeque<Entry>,
    /// This is `None` once the log has ended.
    follower: Option<Follower<'a>>,
    since: Option<Timestamp>,
}

impl<'a> Reader<'a> {
    pub(super) async fn open(client: &'a Client, run: &Document, window: &Window) -> Result<Self> {
        let by_lines = run.kind.is_job() && !window.is_json();
        let (after, last) = match (window.tail, window.since) {
            (None, None) => (window.reading.after, 0),
            _ => find_start(client, run, window, by_lines).await?,
        };
        let follower = Some(Follower::new(client, run.pinned(), after, window.reading.until()));
        let mut reader = Self { ahead: VecDeque::new(), follower, since: window.since };
        if let Some(lines) = window.tail.filter(|_| by_lines && after < last) {
            while reader.read_ahead().await? && reader.ahead.back().is_some_and(|entry| entry.seq.0 < last) {}
            keep_last_lines(&mut reader.ahead, lines);
        }
        Ok(reader)
    }

    pub(super) async fn next(&mut self) -> Result<Option<Entry>> {
        let mut gap: Option<Entry> = None;
        while !self.ahead.is_empty() || self.read_ahead().await? {
            let Some(entry) = self.ahead.pop_front().filter(|entry| Some(entry.time) >= self.since) else { continue };
            match (gap.as_mut().map(|gap| &mut gap.event), &entry.event) {
                (_, Event::OutputReleased { .. }) => {}
                (Some(Event::OutputDropped { bytes }), Event::OutputDropped { bytes: more }) => *bytes += more,
                (None, Event::OutputDropped { .. }) => gap = Some(entry),
                (None, _) => return Ok(Some(entry)),
                (Some(_), _) => {
                    self.ahead.push_front(entry);
                    break;
                }
            }
        }
        Ok(gap)
    }

    /// Returns whether there was another event.
    async fn read_ahead(&mut self) -> Result<bool> {
        let Some(follower) = &mut self.follower else { return Ok(false) };
        match follower.next_event().await? {
            Some((entry, _)) => self.ahead.push_back(entry),
            None => self.follower = None,
        }
        Ok(self.follower.is_some())
    }
}

/// Returns the event after which the window starts, and the last event. It fetches no stored output.
async fn find_start(client: &Client, run: &Document, window: &Window, by_lines: bool) -> Result<(u64, u64)> {
    let mut last = window.reading.after;
    let mut follower = Follower::new(client, run.pinned(), last, Until::Now).without_stored_output();
    // The start of a line is found by the newline before it, so one extra newline is needed.
    let wanted = window.tail.map_or(u64::MAX, |tail| tail.saturating_add((by_lines && tail > 0).into()));
    let (mut kept, mut total) = (VecDeque::<(u64, u64)>::new(), 0);
    while let Some((entry, _)) = follower.next_event().await? {
        let (before, is_recent) = (std::mem::replace(&mut last, entry.seq.0), Some(entry.time) >= window.since);
        let count = match &entry.event {
            _ if !is_recent => continue,
            Event::Output { data, .. } if by_lines => count_newlines(data.bytes()),
            Event::OutputStored(chunk) if by_lines => chunk.newlines,
            _ if by_lines => 0,
            _ => visible_output(entry).is_some().into(),
        };
        kept.push_back((before, count));
        total += count;
        while let Some((_, count)) = kept.pop_front_if(|(_, count)| total - *count >= wanted) {
            total -= count;
        }
    }
    Ok((kept.front().map_or(last, |(before, _)| *before), last))
}

/// Cuts off all output before the last `lines` lines. The last line may lack its newline.
fn keep_last_lines(entries: &mut VecDeque<Entry>, mut lines: u64) {
    let mut is_end = true;
    for index in (0..entries.len()).rev() {
        let Event::Output { data, .. } = &mut entries[index].event else { continue };
        for (at, &byte) in data.bytes().iter().enumerate().rev() {
            if !std::mem::take(&mut is_end) && byte == b'\n' {
                lines -= 1;
                if lines == 0 {
                    *data = data.bytes()[at + 1..].to_vec().into();
                    entries.drain(..index);
                    return;
                }
            }
        }
    }
}
