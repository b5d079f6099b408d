//! Replies that end without an answer.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::{CONVERSATION, exec, rig_with};

fn stream(events: &[Value]) -> Answer {
    Answer::raw(200, events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>())
}

#[test]
fn a_paused_turn_goes_on_with_the_blocks_of_anthropics_own_tools() {
    let call =
        |id: &str, input: Value| json!({"type": "server_tool_use", "id": id, "name": "web_search", "input": input});
    let result = json!({"type": "web_search_tool_result", "tool_use_id": "s1", "content": []});
    let start =
        |index: u32, block: &Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let stop = |index: u32| json!({"type": "content_block_stop", "index": index});
    let paused = stream(&[
        start(0, &call("s1", json!({}))),
        json!({"type": "content_block_delta", "index": 0, "delta": {"partial_json": r#"{"query": "ax"}"#}}),
        stop(0),
        start(1, &result),
        stop(1),
        start(2, &call("s2", json!({}))),
        stop(2),
        json!({"type": "message_delta", "delta": {"stop_reason": "pause_turn"}}),
        json!({"type": "message_stop"}),
    ]);
    let model = ModelServer::script(vec![paused, Answer::text("Found."), Answer::text("Yes.")]);
    let rig = rig_with(&model, Provider::Anthropic);
    assert_eq!([rig.ax(&exec("Search")), rig.ax(&exec("Sure?"))], ["Found.", "Yes."]);

    let (requests, first) = (model.requests(), call("s1", json!({"query": "ax"})));
    let messages = requests[1].body["messages"].as_array().unwrap();
    assert_eq!(messages[1..], [json!({"role": "assistant", "content": [first, result, call("s2", json!({}))]})]);
    // The second search never got a result, so a later turn cannot show it.
    assert_eq!(requests[2].body["messages"][1]["content"], json!([first, result, {"type": "text", "text": "Found."}]));
}

#[test]
fn a_reply_that_deepseek_had_no_resources_for_is_asked_for_again() {
    let choice = json!({"delta": {}, "finish_reason": "insufficient_system_resource"});
    let model = ModelServer::script(vec![stream(&[json!({"choices": [choice]})]), Answer::text("Done.")]);
    let rig = rig_with(&model, Provider::OpenAi);
    assert_eq!(rig.ax(&exec("go")), "Done.");
    assert_eq!(rig.events(CONVERSATION, "call_failed")[0]["outage"], true);
}

#[test]
fn an_empty_reply_is_asked_for_again_unless_it_follows_a_tools_result() {
    for provider in [Provider::Anthropic, Provider::OpenAi] {
        let model = ModelServer::script(vec![Answer::default(), Answer::bash("true"), Answer::default()]);
        let rig = rig_with(&model, provider);
        rig.ax(&exec("go"));
        assert_eq!((model.requests().len(), rig.events(CONVERSATION, "call_failed").len()), (3, 1), "{provider}");
    }
}
