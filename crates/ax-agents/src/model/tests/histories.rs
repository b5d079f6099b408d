use ax_core::message::Signature;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;

fn result_texts(seen: &Seen) -> Vec<&str> {
    seen.tool_results.iter().map(|result| result.text.as_str()).collect()
}

/// Returns a fixture whose history holds a finished turn with `provider`.
async fn after_a_turn(provider: ProviderApi) -> Fixture {
    let thoughts = Answer::thought("Private").then(Answer::redacted_thought());
    let first = thoughts.then(Answer::bash("ls")).then(Answer::bash("pwd"));
    let answers = vec![first, Answer::thought("").then(Answer::text("Finished")), Answer::text("Fine")];
    let mut fixture = Fixture::with_server(provider, ModelServer::script(answers));
    fixture.call_model().await;
    fixture.call_model().await;
    fixture.messages.push(user("Thanks"));
    fixture
}

#[tokio::test]
async fn signatures_and_thoughts_go_back_to_their_issuer_alone() {
    for (author, signatures) in APIS.into_iter().zip([2, 3, 1, 2]) {
        let fixture = after_a_turn(author).await;
        for provider in APIS {
            let own = provider == author;
            let seen = if own {
                send(fixture.request()).await.map(|_| fixture.seen()).unwrap()
            } else {
                sent(provider, &fixture.messages).await
            };
            let (body, is_google) = (seen.body.to_string(), provider.0 == Provider::Google);
            assert_eq!(seen.signatures, if own { signatures } else { 0 }, "{body}");
            assert_eq!(body.contains("Private"), own && !is_google, "{body}");
            let placeholders = body.matches("skip_thought_signature_validator").count();
            assert_eq!(placeholders, usize::from(!own && is_google), "{body}");
            assert_eq!((seen.replies, result_texts(&seen)), (2, vec!["done"; 2]));
            assert_eq!(seen.model_texts, ["Finished"]);
        }
    }
}

#[tokio::test]
async fn an_altered_signature_is_noticed_by_the_server() {
    for provider in [Provider::Google, Provider::Anthropic] {
        let mut fixture = after_a_turn(provider.into()).await;
        fixture.messages.iter_mut().flat_map(|message| &mut message.signature).for_each(|signed| signed.data.push('A'));
        assert!(send(fixture.request()).await.unwrap_err().message.contains("HTTP 400"));
    }
}

#[tokio::test]
async fn private_messages_and_confirmations_are_not_sent() {
    let question = Content::Confirmation { id: "a".into(), question: "Hidden?".into(), approved: None };
    let private = Message { internal_only: true, ..user("Hidden") };
    let history = [user("Go"), call("a"), Message::new(MODEL, question), private, call("b"), result("a", "1")];
    for provider in APIS {
        let seen = sent(provider, &history).await;
        assert!(!seen.body.to_string().contains("Hidden"));
        assert_eq!(seen.replies, 1);
    }
}

#[tokio::test]
async fn results_move_up_to_their_calls_and_stray_ones_become_text() {
    let history = [
        user("Go"),
        call("a"),
        call("b"),
        call("lost"),
        user("Hurry"),
        Message::text("agent", "Waiting"),
        result("b", ""),
        result("a", "first"),
        result("stray", "extra"),
    ];
    for provider in APIS {
        let seen = sent(provider, &history).await;
        let empty = if provider.0 == Provider::Google { "" } else { "(no output)" };
        assert_eq!(result_texts(&seen), ["first", empty, "This call has no result. It may or may not have run."]);
        assert_eq!(seen.user_texts, ["Go", "Hurry", "[Result of the tool bash]\nextra"]);
        assert_eq!(seen.model_texts, ["Waiting"]);
    }
}

#[tokio::test]
async fn a_reused_id_is_answered_in_the_turn_that_used_it_last() {
    let history = [user("Go"), call("a"), user("Again"), call("a"), call("a"), result("a", "1"), result("a", "2")];
    assert_eq!(result_texts(&sent(Provider::Anthropic, &history).await)[1..], ["1", "2"]);
}

fn any_message(signed: Vec<Message>) -> impl Strategy<Value = Message> {
    let id = || select(&["", "a", "call_1", "fn.bash:0", "an-id-that-is-longer-than-forty-characters"]);
    let name = || select(&["bash", "", "mcp/read file"]);
    let value = || select(vec![json!({}), json!("{broken"), json!(null), json!([1]), json!({"error": ""})]);
    let content = prop_oneof![
        select(&["", " \n", "words"]).prop_map(|text| Content::Text { text: text.into() }),
        any::<bool>().prop_map(|redacted| Content::Thought { summary: vec!["hm".into()], redacted }),
        (id(), name(), value()).prop_map(|(id, name, arguments)| Content::ToolCall(ToolCall {
            id: id.into(),
            name: name.into(),
            arguments
        })),
        (id(), name(), value()).prop_map(|(id, name, response)| {
            Content::ToolResult(ToolResult { call_id: id.into(), name: name.into(), response })
        }),
    ];
    let foreign = (select(&[USER, MODEL, "agent"]), content, any::<bool>()).prop_map(|(role, content, signed)| {
        Message { signature: signed.then(|| Signature::new("agent", "AAAA")), ..Message::new(role, content) }
    });
    prop_oneof![3 => foreign, 1 => select(signed)]
}

#[test]
fn every_provider_accepts_any_history() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut signed = Vec::new();
    for provider in APIS {
        for answer in
            [Answer::thought("hm").then(Answer::redacted_thought()).then(Answer::text("So")), Answer::bash("ls")]
        {
            signed.extend(runtime.block_on(outcome(provider, answer)).unwrap().messages);
        }
    }
    let fixtures = APIS.map(|provider| Fixture::new(provider, Answer::text("Fine")));
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() };
    let check = |messages: Vec<Message>| {
        for fixture in &fixtures {
            prop_assert_eq!(runtime.block_on(send(Request { messages: &messages, ..fixture.request() })).err(), None);
        }
        Ok(())
    };
    TestRunner::new(config).run(&prop::collection::vec(any_message(signed), 0..12), check).unwrap();
}
