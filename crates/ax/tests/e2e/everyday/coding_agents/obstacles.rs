//! What gets in a preset's way: ids that are new in each attempt, the user's own settings, and a swapped model.

use ax_scripted::{Answer, Hold, Seen};
use serde_json::json;

use super::{Agent, DONE, EDIT, crash_and_finish, greeter, released};

/// The path or id that follows `start` in the first tool result.
fn after<'a>(start: &str, seen: &'a Seen) -> Option<&'a str> {
    let (_, rest) = seen.tool_results.first()?.text.split_once(start)?;
    Some(rest.split([' ', '\n', '\\', ')']).next()?.trim_end_matches('.'))
}

/// The agent makes the `first` call, and then runs `then` with `@` replaced by what follows `start` in the result.
fn replays_and_uses_the_new_name(
    agent: Agent,
    first: fn() -> Answer,
    start: &'static str,
    then: &'static str,
    diff: &str,
) {
    let (mut rig, hold) = (greeter(), Hold::new());
    let model = agent.install(&mut rig, &hold, move |step, seen| match step {
        0 => Some(first()),
        1 => Some(agent.shell(&then.replace('@', after(start, seen)?))),
        2 => Some(agent.shell("true")),
        _ => None,
    });
    agent.start_replayable(&rig);
    crash_and_finish(&rig, &model, &hold, || {});
    let changes = rig.ax(&["diff", "a"]);
    assert!(changes.contains(diff), "{changes}\n{:?}", model.requests().pop().unwrap().tool_results.last());
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn claude_replays_a_background_command_and_reads_its_new_output() {
    let first =
        || Answer::call("Bash", json!({"command": "echo serving; tail -f /dev/null", "run_in_background": true}));
    let (mut rig, hold) = (greeter(), Hold::new());
    let model = Agent::Claude.install(&mut rig, &hold, move |step, seen| match step {
        0 => Some(first()),
        1 => Some(
            Agent::Claude
                .shell(&format!("until grep serving {} > seen; do sleep 0.1; done", after("written to: ", seen)?)),
        ),
        2 => Some(Answer::call("TaskStop", json!({"task_id": after("with ID: ", seen)}))),
        _ => None,
    });
    Agent::Claude.start_replayable(&rig);
    crash_and_finish(&rig, &model, &hold, || {});
    assert!(rig.ax(&["diff", "a"]).contains("+serving"));
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn claude_replays_a_long_output_and_reads_its_new_file() {
    let first = || Agent::Claude.shell("seq 1 20000");
    replays_and_uses_the_new_name(Agent::Claude, first, "saved to: ", "grep -x 9999 @ > seen", "+9999");
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn gemini_replays_a_long_output_and_reads_its_new_file() {
    let first = || Agent::Gemini.shell("seq 1 20000");
    replays_and_uses_the_new_name(Agent::Gemini, first, "see: ", "grep -x 9999 @ > seen", "+9999");
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn codex_replays_a_stash_and_applies_the_new_one() {
    let first = || {
        let script = "sleep 1; git commit -q --allow-empty -m x; echo kept >> greet.py; git stash; git stash drop";
        Agent::Codex.shell(&format!("{script}; git rev-parse HEAD"))
    };
    replays_and_uses_the_new_name(Agent::Codex, first, "stash@{0} (", "git stash apply -q @", "+kept");
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn each_agent_works_with_a_copy_of_the_users_own_settings() {
    for (agent, file, settings) in [
        (Agent::Gemini, "settings.json", r#"{"security": {"auth": {"selectedType": "oauth-personal"}}} // Mine."#),
        (Agent::Claude, "settings.json", r#"{"model": "haiku", "env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}"#),
        (Agent::Codex, "config.toml", "model = \"other\"\nmodel_reasoning_effort = \"low\""),
    ] {
        let (mut rig, (preset, provider, flag)) = (greeter(), agent.parts());
        let model = agent.with_commands(&mut rig, &released(), &[EDIT]);
        rig.write(&format!("../user/.{preset}/{file}"), settings);
        let copy = format!("../user/.{preset}:.{preset}");
        let out = rig.ax(&["run", "--name", "a", "--dir", ".", "--preset", preset, "--copy", &copy, "--", flag, "go"]);
        assert!(out.contains(DONE) && rig.ax(&["diff", "a"]).contains("good day"), "{preset}: {out}");
        assert_eq!(model.requests().pop().unwrap().model, provider.default_model());
        assert!(rig.events("a", "egress").is_empty(), "{preset}");
    }
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn gemini_calls_the_model_that_was_chosen() {
    let mut rig = greeter();
    let model = Agent::Gemini.with_commands(&mut rig, &released(), &[EDIT]);
    for name in ["gemini-3.5-flash", "gemini-3.1-flash-lite", "gemini-3.1-pro-preview"] {
        let (before, chosen) = (model.requests().len(), format!("google/{name}"));
        rig.ax(&["run", "--dir", ".", "--preset", "gemini", "--model", &chosen, "--", "-p", "go"]);
        let requests = model.requests().split_off(before);
        assert_eq!(Vec::from_iter(requests.iter().map(|seen| seen.model.as_str())), [name, name]);
        assert_eq!(requests[0].body["generationConfig"]["thinkingConfig"]["thinkingLevel"], "HIGH", "{name}");
    }
}
