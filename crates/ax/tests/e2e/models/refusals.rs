//! A conversation goes on, whatever its provider refuses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::{CONVERSATION, exec, rig_with};
use crate::rig::{finish, until};

fn omitted(rig: &crate::rig::Rig) -> Vec<Value> {
    rig.events(CONVERSATION, "context_reduced").iter().map(|event| event["omitted"].clone()).collect()
}

#[test]
fn a_tool_result_that_is_refused_is_withheld_and_the_turn_goes_on_also_after_a_crash() {
    for provider in Provider::ALL {
        let model = ModelServer::start(|seen| match seen.replies {
            _ if seen.body.to_string().contains("forbidden") => Answer::refusal(),
            0 => Answer::bash("echo harmless"),
            1 => Answer::bash("echo for''bidden"),
            _ => Answer::text("Done."),
        });
        let rig = rig_with(&model, provider);
        let done = rig.run(&exec("go"));
        assert!(done.out == "Done." && done.err.contains("trying again without the latest tool results"), "{done:?}");
        rig.crash();
        assert_eq!(rig.ax(&exec("more")), "Done.");
        let results = model.requests().pop().unwrap().tool_results;
        assert!(results[0].text.contains("harmless") && results[1].text.contains("refused"), "{results:?}");
        assert_eq!(omitted(&rig), ["new_results"]);
    }
}

#[test]
fn a_history_that_is_refused_for_an_earlier_part_fails_one_turn_only() {
    let model = ModelServer::start(|seen| match seen.user_texts.len() {
        2.. if seen.user_texts[0] == "first" => Answer::error(400, "Invalid prompt"),
        _ => Answer::text("Done."),
    });
    let rig = rig_with(&model, Provider::OpenAi);
    rig.ax(&exec("first"));
    assert!(rig.refused(&exec("second")).contains("Invalid prompt"));
    assert_eq!(rig.ax(&exec("third")), "Done.");
    assert_eq!(omitted(&rig), ["earlier_turns"]);
}

#[test]
fn claude_goes_on_after_a_compaction_and_a_change_of_tools_with_no_refused_call() {
    let mut steps = 0;
    let model = ModelServer::start(move |seen| {
        if seen.system.starts_with("Summarise") {
            return Answer::text("Counted.");
        }
        steps += 1;
        let action = match steps {
            1 => Answer::bash("seq 1000"),
            4 => Answer::bash("true"),
            _ => Answer::text("Done."),
        };
        Answer::thought("So.").then(action)
    });
    let mut rig = rig_with(&model, Provider::Anthropic);
    let planner = "planner: {anthropic: {model: claude-opus-5-5}";
    rig.configure(&format!("{planner}}}"));
    rig.ax(&exec("Count"));
    rig.configure(&format!("{planner}}}\nregistry: {{remote_agents: [{{id: helper, address: task/helper}}]}}"));
    rig.ax(&exec("With another tool"));
    rig.configure(&format!("{planner}, context_tokens: 1000}}"));
    rig.ax(&exec(&"A long request. ".repeat(200)));

    let requests = model.requests();
    assert_eq!(requests.iter().find_map(|seen| seen.rejection.clone()), None);
    assert!(requests[1].signatures == 1 && requests[2].tools.contains(&"helper".into()));
    assert!(!rig.events(CONVERSATION, "compacted").is_empty());
}

#[test]
fn reasoning_that_another_account_cannot_read_is_dropped_once() {
    let model = ModelServer::start(|_| Answer::thought("So.").then(Answer::text("Done.")));
    let mut rig = rig_with(&model, Provider::OpenAi);
    rig.configure("planner: {openai: {api: responses}}");
    rig.ax(&exec("first"));
    rig.crash();
    rig.ax(&exec("second"));
    assert_eq!(model.requests()[1].signatures, 1);

    rig.env.push(("OPENAI_API_KEY", "of-another-account".into()));
    assert_eq!([rig.ax(&exec("third")), rig.ax(&exec("fourth"))], ["Done."; 2]);
    assert_eq!(omitted(&rig), ["reasoning"]);
    let last = model.requests().pop().unwrap();
    assert_eq!((last.signatures, last.model_texts.len(), last.uri.path()), (1, 3, "/v1/responses"));
}

#[test]
fn an_outage_shows_in_the_status_and_is_waited_out_across_a_crash() {
    let is_up = Arc::new(AtomicBool::new(false));
    let seen_up = is_up.clone();
    let model = ModelServer::start(move |_| match seen_up.load(Ordering::Relaxed) {
        true => Answer::text("Back."),
        false => Answer::error(529, "Overloaded"),
    });
    let rig = rig_with(&model, Provider::Anthropic);
    let mut client = rig.spawn(&exec("go"));
    until(|| (model.requests().len() > 1).then_some(()));
    let status = until(|| Some(rig.status(CONVERSATION)).filter(|status| status["reason"] == "BackOff"));
    assert!(status["message"].as_str().unwrap().contains("HTTP 529: Overloaded"), "{status}");
    assert_eq!(rig.events(CONVERSATION, "call_failed")[0]["outage"], true);
    client.kill().unwrap();
    assert!(finish(client).err.contains("retrying in"));
    rig.crash();
    is_up.store(true, Ordering::Relaxed);
    rig.ax(&["wait", CONVERSATION]);
    assert!(rig.ax(&["logs", CONVERSATION]).ends_with("Back."));
}

#[test]
fn geminis_malformed_and_empty_replies_are_asked_for_again() {
    let ending = |reason| Answer::raw(200, format!("data: {}\n\n", json!({"candidates": [{"finishReason": reason}]})));
    let mut answers = Vec::from(["MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "STOP"].map(ending));
    answers.push(Answer::text("Done."));
    let model = ModelServer::script(answers);
    assert_eq!(rig_with(&model, Provider::Google).ax(&exec("go")), "Done.");
}

#[test]
fn a_model_that_is_gone_or_takes_no_temperature_is_named_with_the_way_out() {
    let model = ModelServer::start(|_| Answer::text("Done."));
    let mut rig = rig_with(&model, Provider::OpenAi);
    let gone = rig.refused(&["exec", "--model", "openai/gpt-5", "--input", "go"]);
    assert!(gone.contains("does not exist") && gone.contains("the provider lists scripted"), "{gone}");
    assert_eq!(rig.ax(&exec("go")), "Done.");

    rig.env.extend(model.env(Provider::Anthropic));
    rig.configure("planner: {anthropic: {temperature: 0.2}}");
    assert!(rig.refused(&exec("go")).contains("anthropic/claude-opus-5 takes no temperature"));
    assert_eq!(model.requests().len(), 2);
}

#[test]
fn a_refusal_that_says_nothing_of_the_content_never_costs_the_history() {
    for (provider, status, words, is_about_credit) in [
        (Provider::Google, 429, "Your prepayment credits are depleted. Please go to AI Studio.", true),
        (Provider::Anthropic, 400, "You have reached your specified API usage limits.", true),
        (Provider::Anthropic, 400, "This organization has been disabled.", false),
    ] {
        let (done, refusal) = (Answer::text("Done."), Answer::error(status, words));
        let model = ModelServer::script(vec![done.clone(), refusal.clone(), refusal, done]);
        let rig = rig_with(&model, provider);
        rig.ax(&exec("first"));
        for _ in 0..2 {
            assert_eq!(rig.refused(&exec("refused")).contains("credit and limits"), is_about_credit, "{words}");
        }
        rig.ax(&exec("last"));
        assert_eq!(model.requests()[3].user_texts, ["first", "last"]);
    }
}

#[test]
fn a_tool_result_that_is_refused_without_a_reason_is_left_out() {
    let model = ModelServer::start(|seen| match seen.tool_results.last() {
        None => Answer::bash("echo poison"),
        Some(result) if result.text.contains("poison") => Answer::error(400, "Request contains an invalid argument."),
        Some(_) => Answer::text("Done."),
    });
    let rig = rig_with(&model, Provider::Google);
    assert_eq!(rig.ax(&exec("go")), "Done.");
}

#[test]
fn an_oversized_input_pays_for_one_summary_at_most_and_leaves_the_history_whole() {
    let model = ModelServer::start(|seen| match seen.user_texts.concat().contains("word word") {
        _ if seen.system.starts_with("Summarise") => Answer::text("A summary."),
        true => Answer::error(400, "context_length_exceeded"),
        false => Answer::text("Done."),
    });
    let rig = rig_with(&model, Provider::OpenAi);
    rig.ax(&exec("first"));
    assert!(rig.refused(&exec(&"word ".repeat(8000))).contains("say less at once"));
    assert_eq!(rig.events(CONVERSATION, "compacted").len(), 1);
    rig.crash();
    rig.ax(&exec("last"));
    assert_eq!(model.requests().pop().unwrap().user_texts, ["first", "last"]);
}
