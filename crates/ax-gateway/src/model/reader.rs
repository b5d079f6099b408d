//! Reads a model's response as it passes, to find its token usage and whether it is complete.

use ax_core::bill::{Bill, Meter};
use ax_core::model::Usage;
use bytes::Bytes;
use serde_json::Value;

/// The keys under which the APIs send what a model wrote.
const OUTPUT_KEYS: [&str; 8] =
    ["text", "content", "delta", "thinking", "reasoning", "reasoning_content", "arguments", "partial_json"];
/// Most text has more bytes per token than this, so an estimate errs on the high side.
const BYTES_PER_TOKEN: u64 = 3;

#[derive(Default)]
pub(super) struct ResponseReader {
    is_stream: bool,
    hides_usage: bool,
    /// The incomplete event at the end of the input. Its first `scanned` bytes are complete lines.
    partial: Vec<u8>,
    scanned: usize,
    /// Everything that is meant for the client. Its first `released` bytes have been handed out.
    pub(super) body: Vec<u8>,
    released: usize,
    meter: Meter,
    written: u64,
    /// Whether the model has given a reason for stopping.
    stopped: bool,
    /// Whether the final event has arrived. Clients take it as the end of the answer, so it is held back until the
    /// answer is logged.
    pub(super) is_over: bool,
    failed: bool,
}

impl ResponseReader {
    pub(super) fn new(is_stream: bool, hides_usage: bool) -> Self {
        Self { is_stream, hides_usage, ..Self::default() }
    }

    pub(super) fn size(&self) -> usize {
        self.body.len() + self.partial.len()
    }

    /// Takes the next bytes of the response, and returns those that may go to the client now.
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

    /// Takes the end of the response, and returns the bytes that were held back.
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
        self.meter.note(data);
        let kind = data["type"].as_str().or(data["event_type"].as_str()).unwrap_or_default();
        // In the Responses API, the other events repeat the text of the deltas.
        if !kind.starts_with("response.") || kind.ends_with(".delta") {
            self.written += written(data);
        }
        self.is_over |= matches!(
            kind,
            "message_stop" | "response.completed" | "response.incomplete" | "response.failed" | "interaction.completed"
        );
        self.failed |= matches!(kind, "error" | "response.failed") || data["error"].is_object();
        let reasons = [
            &data["choices"][0]["finish_reason"],
            &data["candidates"][0]["finishReason"],
            &data["promptFeedback"]["blockReason"],
        ];
        self.stopped |= reasons.into_iter().any(Value::is_string);
    }

    /// Returns what is wrong with a response whose HTTP status and framing were fine.
    pub(super) fn flaw(&self) -> Option<&'static str> {
        if self.failed {
            Some("the provider sent an error within its answer")
        } else {
            (self.is_stream && !self.stopped && !self.is_over).then_some("the stream ended before the answer did")
        }
    }

    /// Returns what the call used, and whether that is an estimate.
    pub(super) fn bill(&self, is_whole: bool, request_bytes: usize) -> (Bill, bool) {
        let (mut bill, has_prompt) = (self.meter.bill(), self.meter.has_prompt());
        let is_exact = is_whole && has_prompt;
        bill.raise_to(Usage {
            prompt_tokens: if has_prompt { 0 } else { (request_bytes as u64).div_ceil(BYTES_PER_TOKEN) },
            completion_tokens: if is_exact { 0 } else { self.written.div_ceil(BYTES_PER_TOKEN) },
        });
        (bill, !is_exact)
    }
}

fn written(value: &Value) -> u64 {
    let field = |(key, value): (&String, &Value)| match value {
        Value::String(text) if OUTPUT_KEYS.contains(&key.as_str()) => text.len() as u64,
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
            let mut reader = ResponseReader::new(true, true);
            let passed: Vec<u8> = stream.as_bytes().chunks(size).flat_map(|piece| reader.push(piece)).collect();
            assert_eq!((passed, reader.finish()), (TEXT.into(), DONE.into()));
            assert_eq!(reader.bill(true, 300), (Usage { prompt_tokens: 9, completion_tokens: 2 }.into(), false));
        }
    }

    #[test]
    fn a_stream_that_breaks_off_is_estimated() {
        let mut reader = ResponseReader::new(true, false);
        reader.push(TEXT.as_bytes());
        reader.finish();
        assert!(reader.flaw().is_some());
        assert_eq!(reader.bill(false, 300), (Usage { prompt_tokens: 100, completion_tokens: 4 }.into(), true));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fuzzed_streams_pass_unchanged_and_count_the_same_in_any_pieces(
            stream in mangled([[TEXT, USAGE, DONE].concat()]),
            size in 1..40_usize,
        ) {
            let [whole, in_pieces] = [usize::MAX, size].map(|size| {
                let mut reader = ResponseReader::new(true, false);
                let mut passed: Vec<u8> = stream.chunks(size).flat_map(|piece| reader.push(piece)).collect();
                passed.extend(reader.finish());
                assert_eq!(passed, stream);
                (reader.bill(true, 300), reader.flaw())
            });
            assert_eq!(whole, in_pieces);
        }
    }
}
