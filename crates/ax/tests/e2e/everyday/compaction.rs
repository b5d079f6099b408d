//! A history that outgrows its model.

use ax_scripted::{Answer, ModelServer, Provider, Seen};

use super::{CONVERSATION, exec};
use crate::rig::Rig;

const SUMMARY: &str = "Counted a lot.";

/// Calls a wordy tool `steps` times, and refuses a request of more than `most` bytes.
fn wordy(steps: usize, most: usize) -> ModelServer {
    let mut taken = 0;
    ModelServer::start(move |seen| match taken {
        _ if seen.body.to_string().len() > most => Answer::error(400, "prompt is too long: 9 tokens > 8 maximum"),
        _ if is_for_summary(seen) => Answer::text(SUMMARY),
        _ if taken == steps => Answer::text("finished"),
        _ => {
            taken += 1;
            Answer::thought("More.").then(Answer::bash("seq 1000"))
        }
    })
}

fn is_for_summary(seen: &Seen) -> bool {
    seen.system.starts_with("Summarise")
}

#[test]
fn near_the_limit_the_history_is_summarised_once_and_the_summary_outlives_a_crash() {
    let (mut rig, model) = (Rig::new(), wordy(1, usize::MAX));
    rig.env.extend(model.env(Provider::Anthropic));
    rig.configure("planner: {context_tokens: 1500}");
    let done = rig.run(&exec("Count to a thousand"));
    assert!(
        done.out == "finished" && done.err.contains("summary") && done.err.contains("Tokens: 30 in, 15 out"),
        "{done:?}"
    );
    rig.crash();
    rig.ax(&exec("And now?"));

    let last = model.requests().pop().unwrap();
    assert!(last.user_texts[0].ends_with(SUMMARY) && last.tool_results.is_empty(), "{last:?}");
    assert_eq!(last.user_texts[1..], ["Count to a thousand", "And now?"]);
    assert_eq!(rig.events(CONVERSATION, "compacted").len(), 1);
    assert_eq!(rig.status(CONVERSATION)["usage"]["promptTokens"], 40);
    assert!(rig.ax(&["logs", CONVERSATION]).contains("999\n"));
}

#[test]
fn a_model_that_is_smaller_than_assumed_is_found_out_and_every_provider_takes_what_is_left() {
    for provider in Provider::ALL {
        let (mut rig, model) = (Rig::new(), wordy(24, 60_000));
        rig.env.extend(model.env(provider));
        assert_eq!(rig.ax(&exec("Count")), "finished");
        assert!(rig.events(CONVERSATION, "context_exceeded").len() >= 2, "{provider}");
        let requests = model.requests();
        assert_eq!(requests.iter().find_map(|seen| seen.rejection.clone()), None);
        let after = &requests[requests.iter().position(is_for_summary).unwrap() + 1];
        assert!(after.user_texts.concat().ends_with("Count") && !after.tool_results.is_empty(), "{provider}");
    }
}

#[test]
fn an_input_that_can_never_fit_fails_its_turn_but_not_the_next() {
    let (mut rig, model) = (Rig::new(), wordy(0, 20_000));
    rig.env.extend(model.env(Provider::OpenAi));
    assert!(rig.refused(&exec(&"word ".repeat(8000))).contains("say less at once"));
    assert_eq!(model.requests().len(), 1);
    assert_eq!(rig.ax(&exec("Something short")), "finished");
}
