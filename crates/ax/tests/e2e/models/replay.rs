//! Tasks that are answered from a log.

use ax_scripted::{Answer, Hold, ModelServer, Provider};
use serde_json::json;

use super::{agent, echo, last_text, rig_for, usage_of_calls, words};
use crate::egress::web::Web;
use crate::rig::{Rig, finish, until};

const REPLAY: &str = "-d --model openai/m --recovery replay";

/// Echoes, but holds the answers to `text`.
fn holding(text: &'static str) -> (ModelServer, Hold) {
    let hold = Hold::new();
    let held = hold.clone();
    let script =
        move |seen: &_| if last_text(seen) == text { Answer::hold(&held).then(echo(seen)) } else { echo(seen) };
    (ModelServer::start(script), hold)
}

fn crash_at(rig: &Rig, hold: &Hold) {
    hold.wait_until_reached();
    rig.crash();
    hold.release();
}

fn asked(model: &ModelServer) -> Vec<String> {
    model.requests().iter().map(last_text).collect()
}

#[test]
fn a_killed_agent_finishes_and_no_answered_call_is_paid_for_twice() {
    let (model, hold) = holding("40");
    let rig = rig_for(&model);
    let code =
        "for n in range(1, 51): print(ask(str(n)), file=open('notes', 'a'))\nprint(open('notes').read().count('re'))";
    let client = rig.spawn(&words(&agent("a", "--model openai/m --recovery replay", code)));
    crash_at(&rig, &hold);
    let done = finish(client);
    assert_eq!((done.code, done.out.as_str()), (0, "50"), "{}", done.err);
    assert_eq!(asked(&model), (1..=40).chain(40..=50).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!((rig.events("a", "replayed").len(), rig.events("a", "replay_diverged").len()), (39, 0));
    // The call that the crash cut off is charged an estimate of its prompt.
    let (usage, answered) = (rig.status("a")["usage"].take(), usage_of_calls(50));
    assert_eq!(usage["completionTokens"], answered["completionTokens"]);
    assert!((501..550).contains(&usage["promptTokens"].as_u64().unwrap()), "{usage}");
}

#[test]
fn a_pull_is_refused_while_a_replay_has_rolled_the_files_back() {
    let (model, hold) = holding("2");
    let (rig, gate) = (rig_for(&model), tempfile::tempdir().unwrap());
    let open = gate.path().join("open");
    std::fs::set_permissions(gate.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    std::fs::write(&open, "").unwrap();
    let code = format!(
        "import time\nwhile not os.path.exists({open:?}): time.sleep(.02)
for n in '12': print(ask(n), file=open('notes', 'a'))"
    );
    rig.ax(&words(&agent("a", &format!("{REPLAY} --dir . --mount {}", gate.path().display()), &code)));
    hold.wait_until_reached();
    assert_eq!(rig.ax(&["pull", "a"]), "added     notes");
    std::fs::remove_file(&open).unwrap();
    crash_at(&rig, &hold);
    until(|| (rig.events("a", "started").len() == 2).then_some(()));

    let refusal = rig.refused(&["pull", "a"]);
    let seq = refusal.split_once("--at ").unwrap().1.trim_end_matches('`');
    assert!(rig.ax(&["diff", "a", "--at", seq]).ends_with("+re 1"));
    std::fs::write(&open, "").unwrap();
    rig.ax(&["wait", "a"]);
    assert_eq!(rig.ax(&["pull", "a"]), "modified  notes");
}

#[test]
fn a_raised_budget_starts_a_replaying_task_on_its_first_files() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.write("notes", "given\n");
    let code = "for n in '123': print(ask(n), file=open('notes', 'a'))\nprint(open('notes').read())";
    rig.refused(&words(&agent("a", "--model openai/m --recovery replay --dir . --budget modelCalls=2", code)));
    rig.ax(&["resume", "a", "--budget", "modelCalls=3"]);
    rig.ax(&["wait", "a"]);
    assert_eq!((rig.ax(&["logs", "a"]), asked(&model).concat()), ("given\nre 1\nre 2\nre 3".into(), "123".into()));
    rig.ax(&["cp", "a:/workspace/notes", "kept"]);
    assert_eq!(std::fs::read_to_string(rig.work().join("kept")).unwrap(), "given\nre 1\nre 2\nre 3\n");
}

#[test]
fn concurrent_calls_are_replayed_around_one_that_was_cut_off() {
    let (model, hold) = holding("c");
    let rig = rig_for(&model);
    rig.ax(&words(&agent("a", REPLAY, "together('abcdef')")));
    until(|| (rig.events("a", "model_answered").len() == 5).then_some(()));
    crash_at(&rig, &hold);
    rig.ax(&["wait", "a"]);
    assert_eq!(asked(&model)[6..], ["c"]);
    assert!(rig.events("a", "replay_diverged").is_empty());
}

#[test]
fn the_first_difference_is_logged_and_all_after_it_is_live() {
    let (model, hold) = holding("last");
    let rig = rig_for(&model);
    rig.ax(&words(&agent("a", REPLAY, "for text in ['a', 'nonce ' + os.urandom(8).hex(), 'b', 'last']: ask(text)")));
    crash_at(&rig, &hold);
    rig.ax(&["wait", "a"]);
    let (asked, differences) = (asked(&model), rig.events("a", "replay_diverged"));
    assert!(asked[4].starts_with("nonce") && asked[5..] == ["b", "last"] && differences.len() == 1, "{asked:?}");
    let difference = differences[0]["difference"].as_str().unwrap();
    assert!(difference.contains(&asked[1]) && difference.contains(&asked[4]), "{difference}");
    assert_eq!(differences[0]["expected"], rig.events("a", "model_requested")[1]["seq"]);
}

#[test]
fn a_request_that_changed_something_is_not_sent_again_and_an_unread_one_needs_an_approval() {
    let (model, hold) = holding("last");
    let Web { rig, site, a, .. } = &mut Web::new();
    rig.env.extend(model.env(Provider::OpenAi));
    let requests =
        format!("curl -s -d 5 http://{a}/pay; curl -s http://{a}/look; curl -s -d 6 https://{a}/unread; echo");
    rig.ax(&words(&agent("a", &format!("{REPLAY} --allow {a}"), &format!("os.system('{requests}')\nask('last')"))));
    crash_at(rig, &hold);
    let question = until(|| rig.status("a")["pendingApproval"]["action"].as_str().map(str::to_owned));
    assert!(question.starts_with(&format!("Connect to {a} again?")), "{question}");
    assert_eq!(site.lines(), ["POST /pay", "GET /look", "POST /unread", "GET /look"]);
    rig.ax(&["approve", "a"]);
    rig.ax(&["wait", "a"]);
    assert_eq!(site.lines()[4..], ["POST /unread"]);
    assert_eq!(rig.ax(&["logs", "a"]), "hellohellohello\nhellohellohello");
}

#[test]
fn a_request_is_not_sent_twice_unasked_if_only_one_attempt_sends_it_readably() {
    for (first, second) in [("http", "https"), ("https", "http")] {
        let Web { rig, site, a, .. } = &Web::new();
        site.put("scheme", first);
        let script =
            format!("curl -s -d 5 $(curl -s http://{a}/files/scheme)://{a}/pay; echo \"{{$?}}\"; sleep infinity");
        rig.ax(&["run", "-d", "--name", "a", "--recovery", "replay", "--allow", a, "--", "sh", "-c", &script]);
        rig.until_printed("a", "hello{0}");
        site.put("scheme", second);
        rig.crash();
        let payments = || site.lines().iter().filter(|line| *line == "POST /pay").count();
        until(|| (rig.status("a")["pendingApproval"].is_object() || payments() > 1).then_some(()));
        assert_eq!(payments(), 1, "{first}, then {second}");
        rig.ax(&["approve", "a"]);
        until(|| (payments() == 2).then_some(()));
    }
}

#[test]
fn a_request_whose_outcome_is_unknown_is_sent_again_only_if_approved() {
    let Web { rig, site, a, .. } = &Web::new();
    let url = format!("http://{a}/endless");
    rig.ax(&["run", "-d", "--name", "a", "--recovery", "replay", "--allow", a, "--", "curl", "-sNd", "5", &url]);
    rig.until_printed("a", "begun");
    rig.crash();
    until(|| rig.status("a")["pendingApproval"]["action"].as_str()?.contains("outcome is unknown").then_some(()));
    rig.ax(&["deny", "a"]);
    rig.until_printed("a", "declined");
    assert_eq!(site.lines(), ["POST /endless"]);
}

#[test]
fn a_command_runs_against_a_recording_with_no_model_and_fails_where_it_departs() {
    let model = ModelServer::start(echo);
    let mut rig = rig_for(&model);
    let code = "print(ask(ask('one')))";
    assert_eq!(rig.ax(&words(&agent("recorded", "--model openai/m", code))), "re re one");
    drop(model);
    rig.env.retain(|(name, _)| !name.starts_with("OPENAI_"));
    rig.ax(&["daemon", "stop"]);
    assert_eq!(rig.ax(&words(&agent("same", "--replay task/recorded", code))), "re re one");
    assert_eq!(rig.status("same")["usage"], usage_of_calls(0));
    for (name, code, why) in [
        ("other", "ask('two')", "\"two\"}]"),
        ("fewer", "ask('one')", "after 1 of the 2 model calls"),
        ("more", "ask(ask('one')); ask('one')", "has no answer in the recording"),
    ] {
        let err = rig.refused(&words(&agent(name, "--replay same", code)));
        assert!(err.contains(why), "{err}");
        assert_eq!(rig.status(name)["reason"], json!("ReplayDiverged"));
    }
}
