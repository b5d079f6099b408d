//! OpenAI's Responses API, without stored state.

use serde_json::{Value, json};

use crate::openai::OpenAi;
use crate::wire::{Api, Ending, Rejection, USAGE, argument_pieces, event, list, pieces, string};
use crate::{Seen, SeenResult};

#[derive(Default)]
pub(crate) struct Responses {
    model: String,
    output: Vec<Value>,
    sent: u64,
}

impl Responses {
    fn named(&mut self, kind: &str, mut data: Value) -> String {
        (data["type"], data["sequence_number"]) = (format!("response.{kind}").into(), self.sent.into());
        self.sent += 1;
        format!("event: response.{kind}\n{}", event(&data))
    }

    pub(crate) fn response(&self, status: &str) -> Value {
        let usage = json!({
            "input_tokens": USAGE.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 2},
            "output_tokens": USAGE.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 2},
            "total_tokens": USAGE.prompt_tokens + USAGE.completion_tokens,
        });
        json!({
            "id": "resp_scripted",
            "object": "response",
            "created_at": 0,
            "status": status,
            "model": self.model,
            "output": self.output,
            "usage": (status != "in_progress").then_some(usage),
        })
    }

    /// The events of one item, which begins without its `growing` field and gets `steps` on the way.
    fn item(&mut self, mut item: Value, growing: &str, steps: Vec<(&str, Value)>) -> String {
        let index = self.output.len();
        item["id"] = format!("item_{index}").into();
        let mut begun = item.clone();
        begun[growing] = if item[growing].is_array() { json!([]) } else { json!("") };
        let mut events = self.named("output_item.added", json!({"output_index": index, "item": begun}));
        for (kind, mut step) in steps {
            (step["output_index"], step["item_id"]) = (index.into(), item["id"].clone());
            events += &self.named(kind, step);
        }
        self.output.push(item.clone());
        events + &self.named("output_item.done", json!({"output_index": index, "item": item}))
    }
}

impl Api for Responses {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        seen.key = seen.header("authorization").and_then(|value| value.strip_prefix("Bearer ")).map(Into::into);
        seen.model = string(body, "model")?.into();
        seen.system = body["instructions"].as_str().unwrap_or_default().into();
        let tools = body["tools"].as_array().into_iter().flatten();
        seen.tools = tools.filter_map(|tool| tool["name"].as_str().map(Into::into)).collect();
        if let Some(text) = body["input"].as_str() {
            seen.user_texts.push(text.into());
            return Ok(());
        }
        let items = list(body, "input")?;
        for item in items {
            let parts = item["content"].as_array().into_iter().flatten().map(|part| &part["text"]);
            let texts = parts.chain([&item["content"]]).filter_map(Value::as_str).map(str::to_owned);
            match (item["role"].as_str(), item["type"].as_str()) {
                (Some("user"), _) => seen.user_texts.extend(texts),
                (Some("assistant"), _) => {
                    seen.replies += 1;
                    seen.model_texts.extend(texts);
                }
                (_, Some("function_call_output")) => {
                    let call = items.iter().find(|call| call["call_id"] == item["call_id"]).unwrap_or(item);
                    seen.tool_results
                        .push(SeenResult { name: string(call, "name")?.into(), text: string(item, "output")?.into() });
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        OpenAi::default().error_body(status, message)
    }

    fn start(&mut self, seen: &Seen) -> String {
        self.model.clone_from(&seen.model);
        self.named("created", json!({"response": self.response("in_progress")}))
    }

    fn text(&mut self, text: &str) -> String {
        let part = |text: &str| json!({"type": "output_text", "text": text, "annotations": []});
        let mut steps = vec![("content_part.added", json!({"content_index": 0, "part": part("")}))];
        let delta = |piece| ("output_text.delta", json!({"content_index": 0, "delta": piece, "logprobs": []}));
        steps.extend(pieces(text).into_iter().map(delta));
        let message = json!({"type": "message", "role": "assistant", "status": "completed", "content": [part(text)]});
        self.item(message, "content", steps)
    }

    fn thought(&mut self, text: &str) -> String {
        self.item(
            json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}),
            "summary",
            Vec::new(),
        )
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        let (pieces, id) = (argument_pieces(arguments), format!("call_s{serial}"));
        let call = json!({"type": "function_call", "call_id": id, "name": name, "arguments": pieces.concat()});
        let deltas = pieces.iter().map(|piece| ("function_call_arguments.delta", json!({"delta": piece})));
        self.item(call, "arguments", deltas.collect())
    }

    fn finish(&mut self, ending: Ending) -> String {
        let status = if matches!(ending, Ending::Normal) { "completed" } else { "incomplete" };
        self.named(status, json!({"response": self.response(status)}))
    }
}
