//! Reasoning goes back to a model in the form that its provider demands, and only where it is still valid.

use super::*;

fn thinking_call() -> Answer {
    Answer::thought("First a listing.").then(Answer::bash("ls"))
}

fn named(name: &str, answers: Vec<Answer>) -> Fixture {
    let mut fixture = Fixture::with_server(Provider::OpenAi, ModelServer::script(answers));
    (fixture.model.name, fixture.tools) = (name.into(), bash().into());
    fixture
}

#[tokio::test]
async fn claudes_blocks_go_back_in_their_order() {
    let answer =
        thinking_call().then(Answer::thought("And more.")).then(Answer::text("Also")).then(Answer::bash("pwd"));
    let mut fixture = Fixture::new(Provider::Anthropic, answer);
    fixture.call_model().await;
    fixture.call_model().await;
    let body = fixture.seen().body;
    let kinds: Vec<_> = body["messages"][1]["content"].as_array().unwrap().iter().map(|block| &block["type"]).collect();
    assert_eq!(kinds, ["thinking", "tool_use", "thinking", "text", "tool_use"]);
}

#[tokio::test]
async fn claudes_thinking_is_left_out_once_what_came_before_it_has_changed() {
    let changes: [fn(&mut Fixture); 2] =
        [|fixture| fixture.tools = bash().into(), |fixture| fixture.messages[0] = user("A summary")];
    for change in changes {
        let mut fixture = Fixture::new(Provider::Anthropic, thinking_call());
        fixture.call_model().await;
        fixture.call_model().await;
        change(&mut fixture);
        for _ in 0..3 {
            fixture.call_model().await;
        }
        // Going back makes the first thinking valid again, and the later thinking invalid.
        (fixture.tools, fixture.messages[0]) = (Vec::new(), user("Hello"));
        fixture.call_model().await;
        fixture.call_model().await;
        let signatures: Vec<_> = fixture.server.requests().iter().map(|seen| seen.signatures).collect();
        assert_eq!(signatures, [0, 1, 0, 1, 2, 2, 3]);
    }
}

#[tokio::test]
async fn the_server_refuses_thinking_whose_prefix_has_changed() {
    let mut fixture = Fixture::new(Provider::Anthropic, thinking_call());
    fixture.call_model().await;
    fixture.messages.iter_mut().flat_map(|message| &mut message.signature).for_each(|signed| signed.scope.clear());
    send(fixture.request()).await.unwrap();
    let failure = send(Request { tools: &bash(), ..fixture.request() }).await.unwrap_err();
    assert!(failure.message.contains("bound to a different conversation"), "{failure}");
}

#[tokio::test]
async fn openais_items_go_back_with_their_encrypted_reasoning_and_their_phase() {
    let mut fixture = Fixture::new(RESPONSES, thinking_call().then(Answer::text("Looking")));
    fixture.call_model().await;
    fixture.call_model().await;
    let seen = fixture.seen();
    assert_eq!((seen.signatures, &seen.body["store"]), (1, &json!(false)));
    assert_eq!(seen.body["input"][3]["phase"], "final_answer");
}

#[tokio::test]
async fn deepseek_gets_the_field_of_its_reasoning_on_every_reply() {
    let mut fixture = named("deepseek-flash", vec![Answer::bash("pwd"), thinking_call(), Answer::text("Done")]);
    for _ in 0..3 {
        fixture.call_model().await;
    }
    let requests = fixture.server.requests();
    // Until the server has sent the field, ax learns only from a rejection that the server wants it.
    assert_eq!(requests.iter().map(|seen| seen.rejection.is_some()).collect::<Vec<_>>(), [false, true, false, false]);
    let messages = &requests[3].body["messages"];
    assert_eq!([&messages[1]["reasoning_content"], &messages[3]["reasoning_content"]], ["", "First a listing."]);
}

#[tokio::test]
async fn another_model_does_not_get_that_field() {
    let mut fixture = named("deepseek-flash", vec![thinking_call(), Answer::text("Done")]);
    fixture.call_model().await;
    fixture.model.name = "mistral-large".into();
    fixture.call_model().await;
    assert_eq!(fixture.seen().signatures, 0);
}

#[tokio::test]
async fn openrouter_gets_its_reasoning_details_back_whole() {
    let mut fixture = named("anthropic/claude", vec![thinking_call(), Answer::text("Done")]);
    fixture.call_model().await;
    fixture.call_model().await;
    let seen = fixture.seen();
    assert_eq!(seen.signatures, 1);
    assert_eq!(seen.body["messages"][1]["reasoning_details"][0]["text"], "First a listing.");
}

#[tokio::test]
async fn a_signature_on_a_call_of_geminis_compatible_endpoint_goes_back() {
    let extra = json!({"google": {"thought_signature": "c2ln"}});
    let call = json!({"id": "a", "function": {"name": "bash", "arguments": "{}"}, "extra_content": extra});
    let first = events(&[json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "stop"}]})]);
    let mut fixture = named("gemini", vec![first, Answer::text("Done")]);
    fixture.call_model().await;
    fixture.call_model().await;
    assert_eq!(fixture.seen().body["messages"][1]["tool_calls"][0]["extra_content"], extra);
}
