//! Reads a model's answer on its way through: its usage, and whether it came to its end.

use std::collections::HashMap;

use ax_core::model::Usage;
use bytes::Bytes;
use serde_json::Value;

/// The fields that add up to a count, for each API.
const PROMPT: [&[&str]; 3] = [
    &["prompt_tokens"],
    &["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"],
    &["promptTokenCount", "toolUsePromptTokenCount"],
];
const COMPLETION: [&[&str]; 3] =
    [&["completion_tokens"], &["output_tokens"], &["candidatesTokenCount", "thoughtsTokenCount"]];
/// The keys under which the APIs send what a model wrote.
const WRITTEN: [&str; 8] =
    ["text", "content", "delta", "thinking", "reasoning", "reasoning_content", "arguments", "partial_json"];
/// Fewer than most text has, so that an estimate errs upwards.
const BYTES_PER_TOKEN: u64 = 3;

#[derive(Default)]
pub(super) struct Reading {
    is_stream: bool,
    hides_usage: bool,
    /// The start of the next event, and how much of that is whole lines.
    partial: Vec<u8>,
    scanned: usize,
    /// All that is for the client, and how much of it has been handed out.
    pub(super) body: Vec<u8>,
    released: usize,
    counts: HashMap<String, u64>,
    written: u64,
    /// The model has said why it stopped.
    stopped: bool,
    /// The event has come at which clients take the answer for complete. It is held back until the answer is logged.
    pub(super) is_over: bool,
    failed: bool,
}

impl Reading {
    pub(super) fn new(is_stream: bool, hides_usage: bool) -> Self {
        Self { is_stream, hides_usage, ..Self::default() }
    }

    pub(super) fn size(&self) -> usize {
        self.body.len() + self.partial.len()
    }

    /// Returns what the client may have now.
    pub(super) fn push(&mut self, data: &[u8]) -> Bytes {
        if !self.is_stream {
            self.body.extend(data);
            return self.release(self.body.len());
        }
        let (mut text, mut start, mut safe) = (std::mem::take(&mut self.partial), 0, self.released);
        text.extend(data);
        while let Some(length) = memchr::memchr(b'\n', &text[self.scanned..]) {
            let is_blank = matches!(&text[self.scanned..self.scanned + length], b"" | b"\r");
            self.scanned += length + 1;
            if is_blank {
                self.event(&text[start..self.scanned]);
                start = self.scanned;
                safe = if self.is_over { safe } else { self.body.len() };
            }
        }
        text.drain(..start);
        (self.partial, self.scanned) = (text, self.scanned - start);
        self.release(safe)
    }

    /// Returns the rest for the client.
    pub(super) fn finish(&mut self) -> Bytes {
        if self.is_stream {
            let last = std::mem::take(&mut self.partial);
            self.event(&last);
        } else {
            // Without `alt=sse`, Gemini streams a list.
            match serde_json::from_slice(&self.body) {
                Ok(Value::Array(chunks)) => chunks.iter().for_each(|chunk| self.note(chunk)),
                Ok(whole) => self.note(&whole),
                Err(_) => self.written = self.body.len() as u64,
            }
        }
        self.release(self.body.len())
    }

    fn release(&mut self, end: usize) -> Bytes {
        Bytes::copy_from_slice(&self.body[std::mem::replace(&mut self.released, end)..end])
    }

    fn event(&mut self, event: &[u8]) {
        let lines = event.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let data = lines.collect::<Vec<_>>().join(&b'\n');
        self.is_over |= data.trim_ascii() == b"[DONE]";
        if let Ok(data) = serde_json::from_slice::<Value>(&data) {
            self.note(&data);
            if self.hides_usage && data["usage"].is_object() && data["choices"].as_array().is_none_or(Vec::is_empty) {
                return;
            }
        }
        self.body.extend(event);
    }

    fn note(&mut self, data: &Value) {
        let places = [&data["usage"], &data["message"]["usage"], &data["response"]["usage"], &data["usageMetadata"]];
        for (key, count) in places.into_iter().filter_map(Value::as_object).flatten() {
            // Counts are cumulative.
            if let Some(count) =
                count.as_u64().filter(|_| PROMPT.iter().chain(&COMPLETION).any(|keys| keys.contains(&key.as_str())))
            {
                let known = self.counts.entry(key.clone()).or_default();
                *known = count.max(*known);
            }
        }
        let kind = data["type"].as_str().unwrap_or_default();
        // The other events of a Response repeat its deltas.
        if !kind.starts_with("response.") || kind.ends_with(".delta") {
            self.written += written(data);
        }
        self.is_over |=
            matches!(kind, "message_stop" | "response.completed" | "response.incomplete" | "response.failed");
        self.failed |= matches!(kind, "error" | "response.failed") || data["error"].is_object();
        let reasons = [
            &data["choices"][0]["finish_reason"],
            &data["candidates"][0]["finishReason"],
            &data["promptFeedback"]["blockReason"],
        ];
        self.stopped |= reasons.into_iter().any(Value::is_string);
    }

    /// What is wrong with a successful response that has ended in good order.
    pub(super) fn flaw(&self) -> Option<&'static str> {
        if self.failed {
            Some("the provider sent an error within its answer")
        } else {
            (self.is_stream && !self.stopped && !self.is_over).then_some("the stream ended before the answer did")
        }
    }

    /// The usage, and whether it is an estimate.
    pub(super) fn usage(&self, is_whole: bool, request_bytes: usize) -> (Usage, bool) {
        let count = |apis: [&[&str]; 3]| {
            let sum = |keys: &[&str]| {
                keys.iter().filter_map(|key| self.counts.get(*key).copied()).reduce(u64::saturating_add)
            };
            apis.into_iter().filter_map(sum).max()
        };
        let (prompt, completion) = (count(PROMPT), count(COMPLETION).unwrap_or_default());
        let is_exact = is_whole && prompt.is_some();
        let usage = Usage {
            prompt_tokens: prompt.unwrap_or((request_bytes as u64).div_ceil(BYTES_PER_TOKEN)),
            completion_tokens: completion.max(if is_exact { 0 } else { self.written.div_ceil(BYTES_PER_TOKEN) }),
        };
        (usage, !is_exact)
    }
}

fn written(value: &Value) -> u64 {
    let field = |(key, value): (&String, &Value)| match value {
        Value::String(text) if WRITTEN.contains(&key.as_str()) => text.len() as u64,
        other => written(other),
    };
    match value {
        Value::Array(items) => items.iter().map(written).sum(),
        Value::Object(fields) => fields.iter().map(field).sum(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use ax_scripted::fuzz::{mangled, seeded};

    use super::*;

    const TEXT: &str = ": ping\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"twelve bytes\"}}]}\n\n";
    const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":2}}\n\n";
    const DONE: &str = "data: [DONE]\n\n";

    #[test]
    fn a_stream_in_any_pieces_passes_at_once_but_for_its_end_and_the_usage_that_it_did_not_ask_for() {
        let stream = [TEXT, USAGE, DONE].concat();
        for size in 1..=stream.len() {
            let mut reading = Reading::new(true, true);
            let passed: Vec<u8> = stream.as_bytes().chunks(size).flat_map(|piece| reading.push(piece)).collect();
            assert_eq!((passed, reading.finish()), (TEXT.into(), DONE.into()));
            assert_eq!(reading.usage(true, 300), (Usage { prompt_tokens: 9, completion_tokens: 2 }, false));
        }
    }

    #[test]
    fn a_stream_that_breaks_off_is_estimated() {
        let mut reading = Reading::new(true, false);
        reading.push(TEXT.as_bytes());
        reading.finish();
        assert!(reading.flaw().is_some());
        assert_eq!(reading.usage(false, 300), (Usage { prompt_tokens: 100, completion_tokens: 4 }, true));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fuzzed_streams_pass_unchanged_and_count_the_same_in_any_pieces(
            stream in mangled([[TEXT, USAGE, DONE].concat()]),
            size in 1..40_usize,
        ) {
            let [whole, in_pieces] = [usize::MAX, size].map(|size| {
                let mut reading = Reading::new(true, false);
                let mut passed: Vec<u8> = stream.chunks(size).flat_map(|piece| reading.push(piece)).collect();
                passed.extend(reading.finish());
                assert_eq!(passed, stream);
                (reading.usage(true, 300), reading.flaw())
            });
            assert_eq!(whole, in_pieces);
        }
    }
}
