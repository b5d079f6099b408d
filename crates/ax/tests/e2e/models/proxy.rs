//! What passes between a sandbox and its provider, and what is logged of it.

use std::fs;

use ax_scripted::{Answer, Hold, KEY, ModelServer, Provider};
use serde_json::json;

use super::{agent, apply, apply_priced, echo, holds, last_text, rig_for, usage_of_calls, words};
use crate::rig::{Done, Rig, finish, repository, until};

fn sdk_calls_its_model_and_never_sees_the_key(provider: Provider, calls: usize) {
    let model = ModelServer::start(|seen| match last_text(seen).as_str() {
        "echo" => Answer::error(401, format!("{KEY} is wrong")).header("x-echo", KEY),
        _ => Answer::text("Hello, sandbox ✓"),
    });
    let mut rig = Rig::new();
    rig.env.extend(model.env(provider));
    let venv = fs::canonicalize(repository(".cache/python")).unwrap();
    let (python, name) = (venv.join("bin/python3"), format!("{provider}/m"));
    let mut run = vec!["run", "--name", "sdk", "--model", &name, "--mount", venv.to_str().unwrap()];
    run.extend(["--", python.to_str().unwrap(), "-c", include_str!("sdks.py"), provider.name()]);

    let Done { code, out, err } = rig.run(&run);
    assert_eq!((code, out), (0, vec!["Hello, sandbox ✓"; calls].join("\n")), "{err}");
    assert!(err.contains(&format!("401 {} is wrong", "*".repeat(KEY.len()))) && !err.contains(KEY), "{err}");
    assert!(err.contains("403 ax: ax cannot meter this endpoint"), "{err}");
    assert!(model.requests().iter().all(|seen| seen.key.as_deref() == Some(KEY)));
    let status = rig.status("sdk");
    assert_eq!((&status["usage"], &status["modelCalls"]), (&usage_of_calls(calls as u64), &json!(calls + 1)));
    assert!(rig.events("sdk", "model_answered").iter().all(|answer| answer["estimated"].is_null()));

    rig.ax(&["cp", "sdk:/workspace/environment", "environment"]);
    assert!(holds(&rig.work(), "ax-placeholder-key") && !holds(&rig.work(), KEY));
    assert!(!rig.ax(&["export", "sdk"]).contains(KEY) && !holds(&rig.home(), KEY));
}

#[test]
fn the_openai_sdk_calls_its_model_and_never_sees_the_key() {
    sdk_calls_its_model_and_never_sees_the_key(Provider::OpenAi, 4);
}

#[test]
fn the_anthropic_sdk_calls_its_model_and_never_sees_the_key() {
    sdk_calls_its_model_and_never_sees_the_key(Provider::Anthropic, 2);
}

#[test]
fn the_google_sdk_calls_its_model_and_never_sees_the_key() {
    sdk_calls_its_model_and_never_sees_the_key(Provider::Google, 4);
}

#[test]
fn a_stream_is_not_buffered_and_is_counted_though_compressed_and_abandoned() {
    let hold = Hold::new();
    let held = Answer::text(KEY).then(Answer::hold(&hold)).then(Answer::text("more"));
    let model = ModelServer::script(vec![held.header("content-encoding", "gzip")]);
    let rig = rig_for(&model);
    let code = "r = send('hi')\nprint(r.readline())\nr.close()\nprint('left')\nthreading.Event().wait()";
    rig.ax(&words(&agent("a", "-d --model openai/m", code)));
    rig.until_printed("a", "left");
    assert!(rig.ax(&["logs", "a"]).contains("assistant"));
    let answer = until(|| rig.events("a", "model_answered").pop());
    assert!(answer["estimated"] == true && answer["usage"]["completionTokens"].as_u64() > Some(0), "{answer}");
    rig.ax(&["cancel", "a"]);
}

#[test]
fn a_stream_that_outlasts_its_sandbox_or_breaks_is_charged_an_estimate() {
    let endless = Answer::text("x".repeat(300)).then(Answer::hold(&Hold::new()));
    let model = ModelServer::script(vec![Answer::text("some").then(Answer::reset()), endless]);
    let rig = rig_for(&model);
    let code = "try: ask('hi')\nexcept http.client.IncompleteRead: print('broken')\nsend('hi').readline()";
    assert_eq!(rig.ax(&words(&agent("a", "--model openai/m", code))), "broken");
    let answers = rig.events("a", "model_answered");
    assert!(answers.len() == 2 && answers.iter().all(|answer| answer["estimated"] == true), "{answers:?}");
    assert_eq!(answers[1]["usage"]["completionTokens"], 100);
}

#[test]
fn a_growing_history_is_not_stored_again() {
    let model = ModelServer::start(|_| Answer::text("ok"));
    let rig = rig_for(&model);
    let code = "texts = [os.urandom(2500).hex() for _ in range(20)]\nfor n in range(20): ask(*texts[:n + 1])";
    rig.ax(&words(&agent("a", "--model openai/m", code)));
    let stored: usize = rig.events("a", "model_requested").iter().map(|event| event.to_string().len()).sum();
    // A megabyte was sent.
    assert!((100_000..130_000).contains(&stored), "{stored}");
}

#[test]
fn a_pinned_model_is_the_only_one_and_its_cost_is_shown() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    apply_priced(&rig, true);
    let other = format!(
        "os.system('curl -s {} --noproxy x')",
        model.base_url(Provider::OpenAi).replace("127.0.0.1", "host.ax.internal")
    );
    let out =
        rig.ax(&words(&agent("a", "--model priced", &format!("print(ask('a'), ask('b', model='dear'))\n{other}"))));
    assert!(
        out.starts_with("re a 403") && out.contains("is pinned to") && out.contains("denied GET host.ax.internal"),
        "{out}"
    );
    assert_eq!(model.requests().len(), 1);
    let row = rig.ax(&["get", "a"]);
    assert!(row.contains(" 15 ") && row.contains("$0.0200"), "{row}");
}

#[test]
fn a_task_waits_for_its_model_and_for_a_key_that_is_gone() {
    let hold = Hold::new();
    let model = ModelServer::script(vec![Answer::hold(&hold), Answer::text("back")]);
    let mut rig = Rig::new();
    assert!(rig.refused(&["run", "--model", "openai/m", "--", "true"]).contains("set OPENAI_API_KEY"));
    rig.env.extend(model.env(Provider::OpenAi));
    let command = &agent("", "", "print(ask('hi'))")[4..];
    apply(&rig, "Task", "a", json!({"command": command, "model": {"name": "priced"}}));
    until(|| (rig.status("a")["reason"] == "ModelMissing").then_some(()));
    apply_priced(&rig, false);
    hold.wait_until_reached();
    let key = rig.env.pop().unwrap();
    rig.crash();
    until(|| (rig.status("a")["reason"] == "CredentialMissing").then_some(()));
    rig.env.push(key);
    assert_eq!(finish(rig.spawn(&["wait", "a"])).code, 0);
    assert_eq!(rig.ax(&["logs", "a"]), "back");
}
