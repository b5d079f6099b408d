//! What each provider's calls become in ATIF.

use ax_core::Timestamp;
use ax_core::event::JobEvent::Started;
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::event::{Entry, Event};
use ax_core::id::Seq;
use ax_core::model::Usage;
use ax_core::replay::{Chunks, ModelAnswer, Reply, Request, Stored};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    stored: Stored,
}

impl Log {
    fn push(&mut self, event: Event) -> Seq {
        let seq = Seq(self.entries.len() as u64 + 1);
        self.entries.push(Entry { seq, time: Timestamp::UNIX_EPOCH, by: None, event });
        seq
    }

    fn ask(&mut self, body: &Value) -> Seq {
        let body = body.to_string().into_bytes();
        let (request, chunks) = (Request::to_model("POST", "/v1/messages", "", "m", &body), Chunks::of(&body));
        let seq = self
            .push(Event::Task(ModelRequested { request: request.into(), body: self.stored.pieces(&body, &chunks) }));
        self.stored.learn(seq, &chunks);
        seq
    }

    fn answer(&mut self, request: Seq, status: u16, body: &str) {
        let (usage, reply) =
            (Usage { prompt_tokens: 10, completion_tokens: 1 }, Reply::new(status, vec![], body.as_bytes()));
        self.push(Event::Task(ModelAnswered(ModelAnswer { request, usage, reply, ..ModelAnswer::default() }.into())));
    }

    fn call(&mut self, request: &Value, reply: &str) -> &mut Self {
        let request = self.ask(request);
        self.answer(request, 200, reply);
        self
    }

    /// A call of Chat Completions, whose messages are the user's and the model's in turn.
    fn chat(&mut self, history: &[&str], reply: &str) -> &mut Self {
        self.call(&chat(history), &said(reply))
    }

    fn atif(&self) -> Value {
        let run = json!({
            "apiVersion": "ax.io/v1alpha1",
            "kind": "Task",
            "metadata": {"name": "fix", "atespace": "default"},
            "spec": {"command": ["/bin/agent"]},
            "status": {},
        });
        json!(ax_trajectory::of_task(&serde_json::from_value(run).expect("it is a run"), self.entries.clone()))
    }
}

fn chat(history: &[&str]) -> Value {
    let roles = ["user", "assistant"].iter().cycle();
    json!({"messages": roles.zip(history).map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
}

fn said(text: &str) -> String {
    json!({"choices": [{"message": {"content": text}}]}).to_string()
}

fn stream(events: Value) -> String {
    list(&events).iter().map(|event| format!("event: any\r\ndata: {event}\r\n\r\n")).collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn messages(trajectory: &Value) -> Value {
    list(&trajectory["steps"]).iter().map(|step| step["message"].clone()).collect()
}

/// The first request of one episode, the reply to it whole and as a stream, and the request with the tool's result.
fn episodes() -> Vec<(&'static str, Value, Value, Value, Value)> {
    let (schema, arguments) = (json!({"type": "object"}), json!({"command": "ls"}));
    let (whole, start, end) = (arguments.to_string(), r#"{"comm"#, r#"and":"ls"}"#);
    let with = |request: &Value, key: &str, more: Value| {
        let mut request = request.clone();
        request[key] = [list(&request[key]), list(&more)].concat().into();
        request
    };
    let mut episodes = Vec::new();

    let function = json!({"name": "bash", "description": "Runs.", "parameters": schema});
    let first = json!({
        "messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "List."}],
        "tools": [{"type": "function", "function": function}],
    });
    let calls = json!([{"id": "c1", "type": "function", "function": {"name": "bash", "arguments": whole}}]);
    let reply =
        json!({"choices": [{"message": {"content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls}}]});
    let deltas = [
        json!({"reasoning_content": "Hm."}),
        json!({"content": "Look"}),
        json!({"content": "ing.", "tool_calls": [{"index": 0, "id": "c1", "function": {"name": "bash", "arguments": start}}]}),
        json!({"content": null, "tool_calls": [{"index": 0, "function": {"arguments": end}}]}),
    ];
    let events = deltas.map(|delta| json!({"choices": [{"index": 0, "delta": delta}]}));
    let more = json!([{"role": "assistant", "content": null, "tool_calls": calls}, {"role": "tool", "tool_call_id": "c1", "content": "a.py"}]);
    episodes.push(("chat", first.clone(), reply, json!(events), with(&first, "messages", more)));

    let first = json!({
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "List."}]}],
        "tools": [{"name": "bash", "description": "Runs.", "input_schema": schema}],
    });
    let blocks = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "c1", "name": "bash", "input": arguments},
    ]);
    let events = json!([
        {"type": "message_start", "message": {"id": "m", "content": []}},
        {"index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"index": 0, "delta": {"thinking": "Hm."}},
        {"index": 0, "delta": {"signature": "s"}},
        {"index": 1, "content_block": {"type": "text", "text": ""}},
        {"index": 1, "delta": {"text": "Looking."}},
        {"index": 2, "content_block": {"type": "tool_use", "id": "c1", "name": "bash", "input": {}}},
        {"index": 2, "delta": {"partial_json": start}},
        {"index": 2, "delta": {"partial_json": end}},
    ]);
    let result = json!({"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "a.py"}]});
    let more = json!([{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]);
    episodes.push(("anthropic", first.clone(), json!({"content": blocks}), events, with(&first, "messages", more)));

    let tools = json!([{"type": "function", "name": "bash", "description": "Runs.", "parameters": schema}]);
    let first = json!({"instructions": "Be brief.", "input": "List.", "tools": tools});
    let output = json!([
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "id": "item", "call_id": "c1", "name": "bash", "arguments": whole},
    ]);
    let events = json!([
        {"response": {"id": "r1", "output": []}},
        {"output_index": 0, "item": {"type": "reasoning", "summary": []}},
        {"output_index": 0, "delta": "Hm."},
        {"output_index": 0, "item": output[0]},
        {"output_index": 1, "item": {"type": "message", "role": "assistant", "content": []}},
        {"output_index": 1, "delta": "Looking."},
        {"output_index": 2, "item": output[2]},
    ]);
    let (reply, result) = (
        json!({"id": "r1", "output": output}),
        json!({"type": "function_call_output", "call_id": "c1", "output": "a.py"}),
    );
    let input = json!([{"role": "user", "content": "List."}, output[0], output[1], output[2], result]);
    episodes.push((
        "responses",
        first.clone(),
        reply.clone(),
        events.clone(),
        json!({"instructions": "Be brief.", "input": input}),
    ));
    let stored = json!({"instructions": "Be brief.", "previous_response_id": "r1", "input": [result]});
    episodes.push(("stored responses", first, reply, events, stored));

    let first = json!({
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "List."}]}],
        "tools": [{"functionDeclarations": [function]}],
    });
    let parts = json!([{"text": "Hm.", "thought": true}, {"text": "Look"}, {"text": "ing."}, {"functionCall": {"name": "bash", "args": arguments}}]);
    let candidate = |parts: Value| json!({"candidates": [{"content": {"role": "model", "parts": parts}}]});
    let result = json!({"functionResponse": {"id": "made-up", "name": "bash", "response": {"output": "a.py"}}});
    let more = json!([{"role": "model", "parts": parts}, {"role": "user", "parts": [result]}]);
    let events = list(&parts).iter().map(|part| candidate(json!([part]))).collect();
    episodes.push(("gemini", first.clone(), candidate(parts), events, with(&first, "contents", more)));

    let steps = json!([
        {"type": "thought", "summary": [{"type": "text", "text": "Hm."}]},
        {"type": "model_output", "content": [{"type": "text", "text": "Looking."}]},
        {"type": "function_call", "id": "c1", "name": "bash", "arguments": arguments},
    ]);
    let events = json!([
        {"interaction": {"id": "i1"}},
        {"index": 0, "step": {"type": "thought"}},
        {"index": 0, "delta": {"type": "thought_summary", "content": {"type": "text", "text": "Hm."}}},
        {"index": 1, "step": {"type": "model_output"}},
        {"index": 1, "delta": {"type": "text", "text": "Looking."}},
        {"index": 2, "step": {"type": "function_call", "id": "c1", "name": "bash", "arguments": {}}},
        {"index": 2, "delta": {"type": "arguments_delta", "arguments": whole}},
    ]);
    let first = json!({"system_instruction": "Be brief.", "input": "List.", "tools": tools});
    let second = json!({"previous_interaction_id": "i1", "input": [{"type": "function_result", "call_id": "c1", "result": "a.py"}]});
    episodes.push(("interactions", first, json!({"id": "i1", "steps": steps}), events, second));
    episodes
}

#[test]
fn every_api_gives_the_same_steps_whole_or_streamed() {
    for (api, first, whole, events, second) in episodes() {
        for reply in [whole.to_string(), stream(events)] {
            let atif = Log::default().call(&first, &reply).call(&second, &said("Done.")).atif();
            assert_eq!(messages(&atif), json!(["Be brief.", "List.", "Looking.", "Done."]), "{api}: {atif}");
            let (step, id) = (&atif["steps"][2], if api == "gemini" { "call-3-0" } else { "c1" });
            let call = json!({"tool_call_id": id, "function_name": "bash", "arguments": {"command": "ls"}});
            assert_eq!((&step["tool_calls"], &step["reasoning_content"]), (&json!([call]), &json!("Hm.")), "{api}");
            assert_eq!(step["observation"]["results"], json!([{"source_call_id": id, "content": "a.py"}]), "{api}");
            assert_eq!((&atif["steps"][0]["source"], &step["extra"]), (&json!("system"), &json!({"seq": 1})), "{api}");
            let function = json!({"name": "bash", "description": "Runs.", "parameters": {"type": "object"}});
            assert_eq!(atif["agent"]["tool_definitions"], json!([{"type": "function", "function": function}]), "{api}");
            assert_eq!(atif["final_metrics"]["total_prompt_tokens"], 20, "{api}");
        }
    }
}

#[test]
fn a_retry_repeats_no_message_and_a_last_call_without_an_answer_keeps_its_inputs() {
    let mut log = Log::default();
    let refused = log.ask(&chat(&["a"]));
    log.answer(refused, 429, r#"{"error": {"message": "slow down"}}"#);
    log.chat(&["a"], "b").ask(&chat(&["a", "b", "c"]));
    let atif = log.atif();
    assert_eq!(messages(&atif), json!(["a", "b", "c"]));
    assert_eq!(atif["extra"]["failed_calls"], json!([{"seq": 1, "error": "HTTP 429 slow down"}]));
}

#[test]
fn the_main_thread_is_the_longest_of_the_last_start() {
    let mut log = Log::default();
    log.push(Event::Job(Started));
    log.chat(&["a"], "x").chat(&["a", "x", "c"], "y").chat(&["a", "x", "c", "y", "e"], "z").push(Event::Job(Started));
    let atif = log.chat(&["a"], "b").chat(&["a", "b", "c"], "d").chat(&["title?"], "T").atif();
    assert_eq!(messages(&atif), json!(["a", "b", "c", "d"]));
    let others: Vec<_> = list(&atif["subagent_trajectories"]).iter().map(messages).collect();
    assert_eq!(others, [json!(["a", "x", "c", "y", "e", "z"]), json!(["title?", "T"])]);
    assert_eq!(atif["final_metrics"]["total_completion_tokens"], 6);
}

#[test]
fn what_an_agent_changes_in_its_history_is_marked() {
    let mut log = Log::default();
    log.chat(&["example", "answer", "a"], "b").chat(&["example", "answer", "a", "b", "c"], "d");
    log.chat(&["example", "answer", "[cut]", "b", "c", "d", "e"], "<think/>f");
    log.chat(&["example", "answer", "[cut]", "b", "c", "d", "e", "f", "g"], "nonsense");
    let mut request = chat(&["example", "answer", "[cut]", "b", "c", "d", "e", "f", "g", "again"]);
    request["messages"][9]["role"] = "user".into();
    let atif = log.call(&request, &said("h")).atif();
    let expected = ["example", "answer", "a", "b", "c", "d", "e", "<think/>f", "g", "nonsense", "again", "h"];
    assert_eq!(messages(&atif), json!(expected));
    let marked = |path: &str| {
        let steps = list(&atif["steps"]).iter().filter(|step| step.pointer(path).is_some());
        steps.map(|step| step["message"].clone()).collect::<Value>()
    };
    assert_eq!(marked("/is_copied_context"), json!(["example", "answer"]));
    assert_eq!(marked("/extra/history_edited"), json!(["<think/>f"]));
    assert_eq!(marked("/extra/edited"), json!(["<think/>f"]));
    assert_eq!(marked("/extra/dropped"), json!(["nonsense"]));
}

#[test]
fn images_token_ids_and_arguments_that_are_not_json_are_kept() {
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}});
    let file = json!({"type": "file", "file": {"file_data": "data:application/pdf;base64,AA=="}});
    let message = json!({"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{oops"}}]});
    let choice = json!({"message": message, "token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}});
    let usage = json!({"prompt_tokens_details": {"cached_tokens": 4}});
    let reply = json!({"choices": [choice], "prompt_token_ids": [5, 6], "usage": usage}).to_string();
    let atif = Log::default().call(&json!({"messages": [{"role": "user", "content": [image, file]}]}), &reply).atif();
    let image = json!({"type": "image", "source": {"media_type": "image/png", "path": "data:image/png;base64,AA=="}});
    assert_eq!(atif["steps"][0]["message"], json!([image, {"type": "text", "text": "[application/pdf]"}]));
    assert_eq!(atif["steps"][1]["tool_calls"][0]["arguments"], json!({"input": "{oops"}));
    let metrics = json!({
        "prompt_tokens": 10,
        "completion_tokens": 1,
        "cached_tokens": 4,
        "prompt_token_ids": [5, 6],
        "completion_token_ids": [7],
        "logprobs": [-0.5],
    });
    assert_eq!(atif["steps"][1]["metrics"], metrics);
}

/// Replaces the `target`th value of a tree.
fn mangle(value: &mut Value, target: &mut i32, other: &Value) {
    *target -= 1;
    match value {
        _ if *target == 0 => *value = other.clone(),
        Value::Array(items) => items.iter_mut().for_each(|item| mangle(item, target, other)),
        Value::Object(fields) => fields.values_mut().for_each(|item| mangle(item, target, other)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(21), ..ProptestConfig::default() })]

    #[test]
    fn interleaved_threads_are_told_apart(order in prop::collection::vec(0..4_usize, 1..20)) {
        let (mut log, mut histories) = (Log::default(), [const { Vec::new() }; 4]);
        for thread in order {
            // Only the first message differs between threads.
            let history = &mut histories[thread];
            history.push(if history.is_empty() { ["A", "B", "C", "D"][thread] } else { "go on" });
            log.chat(history, "yes");
            history.push("yes");
        }
        let atif = log.atif();
        let mut found: Vec<_> = list(&atif["subagent_trajectories"]).iter().chain([&atif]).map(messages).collect();
        found.sort_by_key(Value::to_string);
        prop_assert_eq!(json!(found), json!(histories.iter().filter(|it| !it.is_empty()).collect::<Vec<_>>()));
    }

    #[test]
    fn a_malformed_call_still_gives_steps_that_atif_allows(api in 0..6_usize, mut target in 1..150, other in 0..6_usize) {
        let (_, first, whole, events, second) = episodes().swap_remove(api);
        let mut parts = json!([first, whole, second, events]);
        mangle(&mut parts, &mut target, &json!([null, 7, "assistant", "tool", [[]], {"role": "system"}])[other]);
        let atif = Log::default().call(&parts[0], &parts[1].to_string()).call(&parts[2], &stream(parts[3].clone())).atif();
        for thread in list(&atif["subagent_trajectories"]).iter().chain([&atif]) {
            for step in list(&thread["steps"]) {
                let calls = list(&step["tool_calls"]);
                prop_assert!(step["source"] == "agent" || (calls.is_empty() && step["reasoning_content"].is_null()));
                prop_assert!(calls.iter().all(|call| call["arguments"].is_object()));
                for id in list(&step["observation"]["results"]).iter().filter_map(|it| it.get("source_call_id")) {
                    prop_assert!(calls.iter().any(|call| call["tool_call_id"] == *id));
                }
            }
        }
    }
}
