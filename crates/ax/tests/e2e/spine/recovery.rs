//! `kill -9` of the server.

use std::fs;
use std::io::{BufRead, BufReader};

use ax_scripted::{Answer, Hold, ModelServer, Provider};
use rustix::process::Signal;

use crate::rig::{Rig, finish, is_running, signal, until};

const CONVERSATION: &str = "conversation/c";
const EXEC: [&str; 6] = ["exec", "--conversation", "c", "--input", "go", "--yes"];

/// A turn of three model calls and three tool calls. Each tool call appends its number to `f`, then runs `after`.
fn answer(replies: usize, after: impl Fn(usize) -> String) -> Answer {
    let call = |number| Answer::bash(&format!("echo {number} >> f; {}", after(number)));
    match replies {
        0 => Answer::thought("Two at once.").then(call(0)).then(call(1)),
        1 => call(2),
        _ => Answer::text("done"),
    }
}

/// Checks that the turn completed with each effect once, and returns how often the model was asked.
fn check_finished(rig: &Rig, model: &ModelServer) -> usize {
    rig.ax(&["wait", CONVERSATION]);
    rig.ax(&["cp", "conversation/c:f", "result"]);
    assert_eq!(fs::read_to_string(rig.work().join("result")).unwrap(), "0\n1\n2\n");
    let log = rig.log(CONVERSATION);
    assert!(log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
    let count = |kind: &str| log.iter().filter(|event| event["type"] == kind).count();
    assert_eq!((count("model_replied"), count("tool_finished"), count("turn_ended")), (3, 3, 1));
    let requests = model.requests();
    assert!(requests.len() <= count("model_called") && requests.iter().all(|seen| seen.rejection.is_none()));
    requests.len()
}

#[test]
fn a_kill_within_each_model_call_repeats_that_call_alone() {
    for cut in 0..3 {
        let hold = Hold::new();
        let mut first_try = Some(hold.clone());
        let model = ModelServer::start(move |seen| {
            let answer = answer(seen.replies, |_| "true".into());
            match first_try.take_if(|_| seen.replies == cut) {
                Some(hold) => answer.then(Answer::hold(&hold)),
                None => answer,
            }
        });
        let mut rig = Rig::new();
        rig.env.extend(model.env(Provider::Anthropic));
        let client = rig.spawn(&EXEC);
        hold.wait_until_reached();
        rig.crash();
        let done = finish(client);
        assert_eq!((done.code, &*done.out), (0, "done"), "{}", done.err);
        assert_eq!(check_finished(&rig, &model), 4);
    }
}

#[test]
fn a_kill_within_each_tool_call_rolls_its_files_back_and_asks_the_model_nothing_twice() {
    for cut in 0..3 {
        let mut rig = Rig::new();
        let (gate, marker) =
            (rig.write("gate", "").display().to_string(), format!("1000.{}2{cut}", std::process::id()));
        // The marker is put together inside, so that only the `sleep` has it in its command line.
        let wait = format!("m=1000; test -s {gate} || sleep ${{m}}{}", &marker[4..]);
        let model = ModelServer::start(move |seen| {
            answer(seen.replies, |number| if number == cut { wait.clone() } else { "true".into() })
        });
        rig.env.extend(model.env(Provider::Google));
        let client = rig.spawn(&[&EXEC[..], &["--mount", &gate]].concat());
        until(|| is_running(&marker).then_some(()));
        rig.write("gate", "open");
        rig.crash();
        assert_eq!(finish(client).code, 0);
        assert_eq!((check_finished(&rig, &model), rig.events(CONVERSATION, "tool_started").len()), (3, 4));
        assert!(!is_running(&marker));
    }
}

#[test]
fn a_kill_just_after_each_event_costs_at_most_one_model_call() {
    for seq in 1.. {
        let start = Hold::new();
        let held = start.clone();
        let model = ModelServer::start(move |seen| Answer::hold(&held).then(answer(seen.replies, |_| "true".into())));
        let mut rig = Rig::new();
        rig.env.extend(model.env(Provider::OpenAi));
        let client = rig.spawn(&EXEC);
        start.wait_until_reached();
        let (server, mut follower) = (rig.server_pid(), rig.spawn(&["events", CONVERSATION, "-f", "-o", "json"]));
        let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
        let mut shown = vec![lines.next().unwrap().unwrap()];
        start.release();
        while shown.len() < seq && !shown[shown.len() - 1].contains("turn_ended") {
            shown.push(lines.next().unwrap().unwrap());
        }
        signal(server, Signal::KILL);
        follower.kill().and_then(|()| follower.wait()).unwrap();
        assert_eq!(finish(client).code, 0);
        assert!(check_finished(&rig, &model) <= 4);
        assert!(rig.ax(&["events", CONVERSATION, "-o", "json"]).starts_with(&shown.join("\n")));
        if shown[shown.len() - 1].contains("turn_ended") {
            break;
        }
    }
}

#[test]
fn a_call_beside_a_background_process_is_not_repeated() {
    let marker = format!("1000.{}3", std::process::id());
    let calls = Answer::bash("sleep 1000 &").then(Answer::bash(&format!("sleep {marker}")));
    let (mut rig, model) = (Rig::new(), ModelServer::script(vec![calls, Answer::text("noted")]));
    rig.env.extend(model.env(Provider::Anthropic));
    let client = rig.spawn(&EXEC);
    until(|| is_running(&marker).then_some(()));
    rig.crash();
    let done = finish(client);
    assert!(done.code == 0 && done.err.contains("unknown"), "{done:?}");
    assert!(model.requests()[1].tool_results[1].text.contains("Outcome unknown"));
}

#[test]
fn a_task_restarts_after_a_crash_unless_its_recovery_is_manual() {
    let rig = Rig::new();
    let gate = rig.write("gate", "").display().to_string();
    let script = format!("echo x >> f; test -s {gate} || {{ echo up; sleep 1000; }}; cat f");
    for recovery in ["restart", "manual"] {
        rig.ax(&["run", "-d", "--name", recovery, "--recovery", recovery, "--mount", &gate, "--", "sh", "-c", &script]);
        rig.until_printed(recovery, "up");
    }
    rig.write("gate", "open");
    rig.crash();
    rig.ax(&["wait", "restart"]);
    until(|| (rig.status("manual")["reason"] == "Interrupted").then_some(()));
    rig.ax(&["resume", "manual"]);
    rig.ax(&["wait", "manual"]);
    for name in ["restart", "manual"] {
        assert_eq!((rig.ax(&["logs", name]), rig.status(name)["attempts"].as_u64()), ("up\nx".into(), Some(2)));
    }
}

#[test]
fn a_clean_stop_lets_a_tool_call_end_and_leaves_the_next_step_to_the_next_server() {
    let model = ModelServer::script(vec![Answer::bash("echo once >> f; sleep 4.321; cat f"), Answer::text("done")]);
    let mut rig = Rig::new();
    rig.env.extend(model.env(Provider::Anthropic));
    let mut client = rig.spawn(&EXEC);
    until(|| is_running("sleep 4.321").then_some(()));
    client.kill().unwrap();
    finish(client);
    rig.ax(&["daemon", "stop"]);
    assert_eq!(model.requests().len(), 1);
    rig.ax(&["wait", CONVERSATION]);
    assert_eq!(model.requests()[1].tool_results[0].text.trim(), "once");
    assert_eq!(rig.events(CONVERSATION, "tool_started").len(), 1);
}
