//! `ax exec` with the built-in planner, against scripted providers.

use std::io::Read;

use ax_scripted::{Answer, Hold, KEY, ModelServer, Provider};
use serde_json::json;

use crate::rig::{Rig, finish};

const CONVERSATION: &str = "conversation/c";

fn with_model(provider: Provider, answers: Vec<Answer>) -> (Rig, ModelServer) {
    let (mut rig, model) = (Rig::new(), ModelServer::script(answers));
    rig.env.extend(model.env(provider));
    (rig, model)
}

fn exec(input: &str) -> [&str; 6] {
    ["exec", "--conversation", "c", "--input", input, "--yes"]
}

#[test]
fn each_provider_calls_tools_and_gets_its_signatures_back_after_a_restart() {
    for provider in Provider::ALL {
        let calls = Answer::thought("Look first.").then(Answer::bash("ls")).then(Answer::bash("cat notes; exit 3"));
        let (rig, model) = with_model(provider, vec![calls, Answer::text("One file."), Answer::text("Still one.")]);
        rig.write("notes", "hello");
        assert_eq!(rig.ax(&exec("List the files")), "One file.");
        rig.crash();
        assert_eq!(rig.ax(&exec("And now?")), "Still one.");

        let last = model.requests().pop().unwrap();
        let results: Vec<_> = last.tool_results.iter().map(|result| result.text.trim_end()).collect();
        assert!(results[0].contains("notes") && results[1].contains("Exit code 3"), "{provider}: {results:?}");
        assert_eq!((last.key.as_deref(), last.replies), (Some(KEY), 2));
        assert!(last.signatures > 0, "{provider}");
        assert!(!rig.ax(&["export", CONVERSATION, "--files"]).contains(KEY));
    }
}

#[test]
fn tokens_are_shown_before_the_reply_is_whole() {
    let hold = Hold::new();
    let answer = Answer::text("early words ").then(Answer::hold(&hold)).then(Answer::text("late"));
    let (rig, _model) = with_model(Provider::Anthropic, vec![answer]);
    let (mut client, mut early) = (rig.spawn(&exec("go")), [0; 5]);
    client.stdout.as_mut().unwrap().read_exact(&mut early).unwrap();
    assert_eq!(&early, b"early");
    hold.release();
    assert_eq!(finish(client).out, " words late");
}

#[test]
fn an_approval_keeps_across_restarts_and_the_model_sees_each_answer() {
    let calls = Answer::bash("echo yes > approved").then(Answer::bash("echo no > denied"));
    let (rig, model) = with_model(Provider::Google, vec![calls, Answer::text("Understood.")]);
    let asked = rig.run(&exec("go")[..5]);
    assert!(asked.code == 3 && asked.err.contains("echo yes > approved"), "{asked:?}");
    assert!(rig.events(CONVERSATION, "tool_started").is_empty());
    assert!(rig.refused(&exec("meanwhile")).contains("approv"));
    rig.crash();
    rig.ax(&["approve", CONVERSATION]);
    rig.ax(&["daemon", "stop"]);
    assert_eq!(rig.run(&["wait", CONVERSATION]).code, 3);
    assert_eq!(rig.ax(&["deny", CONVERSATION, "--comment", "not that one"]), "Understood.");

    assert!(model.requests()[1].tool_results[1].text.contains("not that one"));
    rig.ax(&["cp", "conversation/c:approved", "."]);
    rig.refused(&["cp", "conversation/c:denied", "."]);
}

#[test]
fn passing_faults_are_retried_and_others_fail_the_turn_but_not_the_conversation() {
    let answers = vec![
        Answer::error(429, "slow down").header("retry-after", "2"),
        Answer::error(503, "busy"),
        Answer::text("cut sh").then(Answer::cut()),
        Answer::text("whole"),
        Answer::error(400, "no such thing"),
        Answer::text("better"),
    ];
    let (rig, model) = with_model(Provider::OpenAi, answers);
    assert!(rig.ax(&exec("first")).ends_with("whole"));
    assert_eq!(rig.events(CONVERSATION, "call_failed").len(), 3);
    let calls = rig.events(CONVERSATION, "model_called");
    let time = |index: usize| calls[index]["time"].as_str().unwrap().parse::<ax_core::Timestamp>().unwrap();
    assert!(time(1).duration_since(time(0)).as_secs() >= 2);

    assert!(rig.refused(&exec("second")).contains("no such thing"));
    assert_eq!((model.requests().len(), &rig.status(CONVERSATION)["reason"]), (5, &json!("ModelFailed")));
    assert_eq!(rig.ax(&exec("third")), "better");
    assert_eq!(model.requests()[5].user_texts, ["first", "third"]);
}

#[test]
fn a_looping_model_is_stopped_at_the_step_limit() {
    let (mut rig, model) = (Rig::new(), ModelServer::start(|_| Answer::bash("true")));
    rig.env.extend(model.env(Provider::Anthropic));
    rig.configure("planner: {max_steps: 3}");
    assert!(rig.refused(&exec("go")).contains("max_steps"));
    assert_eq!(model.requests().len(), 3);
}

#[test]
fn a_tool_call_has_a_timeout_and_its_long_output_is_shortened_only_for_the_model() {
    let slow = Answer::call("bash", json!({"command": "sleep 1000", "timeout_seconds": 0.2}));
    let (rig, model) = with_model(Provider::Anthropic, vec![slow.then(Answer::bash("seq 100000")), Answer::text("ok")]);
    rig.ax(&exec("go"));
    let results = model.requests().pop().unwrap().tool_results;
    assert!(results[0].text.contains("timeout"), "{results:?}");
    assert!(results[1].text.len() < 40_000 && results[1].text.contains("shortened"));
    assert!(rig.ax(&["logs", CONVERSATION]).contains("50000\n"));
}

#[test]
fn without_a_key_the_variables_are_named_and_one_exported_later_is_used() {
    let mut rig = Rig::new();
    let error = rig.refused(&exec("go"));
    assert!(
        ["GEMINI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"].iter().all(|name| error.contains(name)),
        "{error}"
    );
    let (server, model) = (rig.server_pid(), ModelServer::script(vec![Answer::text("hello")]));
    rig.env.extend(model.env(Provider::Google));
    assert_eq!((rig.ax(&exec("go")), rig.server_pid()), ("hello".into(), server));
}

#[test]
fn a_turn_whose_key_is_gone_after_a_crash_waits_until_a_client_brings_it() {
    let hold = Hold::new();
    let (mut rig, model) = with_model(Provider::Anthropic, vec![Answer::hold(&hold), Answer::text("back")]);
    let mut client = rig.spawn(&exec("go"));
    hold.wait_until_reached();
    client.kill().and_then(|()| client.wait()).unwrap();
    rig.crash();
    rig.env.retain(|(name, _)| !name.starts_with("ANTHROPIC"));
    crate::rig::until(|| (rig.status(CONVERSATION)["reason"] == "CredentialMissing").then_some(()));
    rig.env.extend(model.env(Provider::Anthropic));
    rig.ax(&["wait", CONVERSATION]);
    assert!(rig.ax(&["logs", CONVERSATION]).contains("back"));
}
