use ax_scripted::{Hold, USAGE};

use super::*;

fn openai_stream(deltas: &[Value]) -> Answer {
    let mut chunks: Vec<Value> = deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]})).collect();
    chunks.push(json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}));
    events(&chunks)
}

#[tokio::test]
async fn a_reply_keeps_the_models_order_with_each_signature_on_its_part() {
    let signed = [[false, false, true, false], [true, false, false, false], [true, false, false, false], [true; 4]];
    for (provider, signed) in APIS.into_iter().zip(signed) {
        let answer = Answer::thought("Let me see").then(Answer::text("Voilà 🙂, two"));
        let (reply, text, thoughts) =
            streamed(provider, answer.then(Answer::bash("ls")).then(Answer::bash("pwd"))).await;
        assert_eq!((text.as_str(), thoughts.as_str()), ("Voilà 🙂, two", "Let me see"));
        assert_eq!(reply.messages[0].content, Content::Thought { summary: vec![thoughts], redacted: false });
        assert_eq!(reply.messages[1].content, Content::Text { text });
        let calls = calls(&reply);
        assert_eq!([&calls[0].arguments["command"], &calls[1].arguments["command"]], ["ls", "pwd"]);
        assert!(!calls[0].id.is_empty() && calls[0].id != calls[1].id);
        let issuers: Vec<_> = reply.messages.iter().map(|message| Some(&*message.signature.as_ref()?.issuer)).collect();
        assert_eq!(issuers, signed.map(|signed| signed.then_some(provider.0.name())));
        assert_eq!((reply.bill.usage(), reply.truncated), (USAGE, false));
    }
}

#[tokio::test]
async fn text_is_passed_on_before_the_reply_ends() {
    for provider in APIS {
        let hold = Hold::new();
        let fixture = Fixture::new(provider, Answer::text("One").then(Answer::hold(&hold)).then(Answer::bash("ls")));
        let reply = MODELS.call(fixture.request(), |_| hold.release()).await.unwrap();
        assert_eq!(reply.messages.len(), 2);
    }
}

#[tokio::test]
async fn the_output_limit_marks_a_reply_as_truncated() {
    for provider in APIS {
        let (reply, text, _) = streamed(provider, Answer::text("And so").then(Answer::truncated())).await;
        assert!(reply.truncated);
        assert_eq!(text, "And so");
    }
}

#[tokio::test]
async fn arguments_that_are_not_an_object_are_kept_as_written() {
    for provider in [Provider::Anthropic, Provider::OpenAi] {
        let answer = Answer::call("bash", json!("{\"command\": \"l")).then(Answer::call("bash", json!("")));
        let reply = outcome(provider, answer).await.unwrap();
        let arguments: Vec<_> = calls(&reply).iter().map(|call| call.arguments.clone()).collect();
        assert_eq!(arguments, [json!("{\"command\": \"l"), json!({})]);
    }
}

#[tokio::test]
async fn an_echoed_key_is_redacted_even_when_split_between_events() {
    for provider in APIS {
        let answer = Answer::thought(format!("So {KEY}")).then(Answer::text(format!("It is {KEY}, not scripted")));
        let (reply, text, thoughts) = streamed(provider, answer.then(Answer::bash(KEY))).await;
        assert_eq!((text.as_str(), thoughts.as_str()), ("It is [redacted], not scripted", "So [redacted]"));
        assert!(!format!("{reply:?}").contains(KEY), "{reply:?}");
        assert!(reply.messages.iter().all(|message| message.signature.is_none()), "altered parts are not signed");
    }
}

#[tokio::test]
async fn a_stand_in_key_leaves_replies_alone() {
    let mut fixture = Fixture::new(Provider::OpenAi, Answer::text("Run ollama"));
    fixture.access = key("ollama");
    assert_eq!(send(fixture.request()).await.unwrap().messages, [Message::text(MODEL, "Run ollama")]);
}

#[tokio::test]
async fn calls_that_share_an_index_or_reuse_an_id_stay_apart() {
    let delta = |id| json!({"tool_calls": [{"index": 0, "id": id, "function": {"name": "bash", "arguments": "{}"}}]});
    let mut fixture = Fixture::new(Provider::OpenAi, openai_stream(&[delta("old"), delta("new")]));
    fixture.messages.extend([call("old"), result("old", "done")]);
    let reply = send(fixture.request()).await.unwrap();
    let ids: Vec<_> = calls(&reply).iter().map(|call| call.id.as_str()).collect();
    assert!(matches!(ids[..], [fresh, "new"] if fresh != "old"), "{ids:?}");
}

#[tokio::test]
async fn an_openai_refusal_is_reported_in_its_own_words() {
    let answer = openai_stream(&[json!({"refusal": "I will "}), json!({"refusal": "not"})]);
    let failure = outcome(Provider::OpenAi, answer).await.unwrap_err();
    assert!(failure.diagnosis.transient.is_none() && failure.message.ends_with("I will not"), "{failure}");
}

#[tokio::test]
async fn geminis_own_tool_work_and_images_go_back_as_they_came() {
    let parts = json!([
        {"executableCode": {"language": "PYTHON", "code": "plot()"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": ""}},
        {"inlineData": {"mimeType": "image/png", "data": "YWJj"}},
        {"text": "Here"},
    ]);
    let answer = events(&[json!({"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]})]);
    let reply = outcome(Provider::Google, answer).await.unwrap();
    assert_eq!(sent(Provider::Google, &reply.messages).await.body["contents"][1]["parts"], parts);
}

#[tokio::test]
async fn dropping_a_call_closes_its_connection() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut fixture = Fixture::new(Provider::OpenAi, Answer::default());
    fixture.base_url = format!("http://{}", listener.local_addr().unwrap());
    let mut connection = tokio::select! {
        outcome = send(fixture.request()) => panic!("the call ended by itself: {outcome:?}"),
        connection = async {
            let (connection, _) = listener.accept().await.unwrap();
            connection.peek(&mut [0]).await.unwrap();
            connection
        } => connection,
    };
    let mut sink = tokio::io::sink();
    let closed = tokio::time::timeout(Duration::from_secs(60), tokio::io::copy(&mut connection, &mut sink));
    closed.await.expect("the connection is still open").unwrap();
}
