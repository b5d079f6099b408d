//! `ax ssh` and `ax port-forward` on a conversation.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use ax_scripted::Answer;

use super::{CONVERSATION, exec, give_model, sh};
use crate::rig::{Rig, finish, until};

fn ssh(script: &str) -> [&str; 6] {
    ["ssh", CONVERSATION, "--", "sh", "-c", script]
}

#[test]
fn a_shell_joins_a_tool_call_that_is_under_way() {
    let mut rig = Rig::new();
    let waits = Answer::bash("touch begun; until [ -s answer ]; do sleep 0.05; done; cat answer");
    let model = give_model(&mut rig, vec![waits, Answer::text("done")]);
    let turn = rig.spawn(&exec("go"));
    until(|| (rig.run(&ssh("ls")).out == "begun").then_some(()));
    rig.ax(&ssh("echo from the shell > answer"));
    assert_eq!(finish(turn).code, 0);
    assert_eq!(model.requests()[1].tool_results[0].text, "from the shell\n");
}

#[test]
fn a_shell_starts_the_sandbox_of_an_idle_conversation_and_its_files_outlive_a_crash() {
    let mut rig = Rig::new();
    let answers = vec![Answer::text("hello"), Answer::bash("cat note"), Answer::text("done")];
    let model = give_model(&mut rig, answers);
    rig.ax(&[&exec("hi")[..], &["--env", "WHO=me"]].concat());
    let mut shell =
        rig.command(&ssh("read line; echo $line $WHO > note; exit 7")).stdin(Stdio::piped()).spawn().unwrap();
    until(|| rig.ax(&ssh("cat /proc/*/cmdline")).contains("read line").then_some(()));
    shell.stdin.take().unwrap().write_all(b"from\n").unwrap();
    assert_eq!(finish(shell).code, 7);
    rig.crash();
    rig.ax(&exec("read it"));
    assert_eq!(model.requests()[2].tool_results[0].text, "from me\n");
}

#[test]
fn port_forward_reaches_a_server_that_a_turn_left_running() {
    let mut rig = Rig::new();
    let serve = Answer::bash("echo page > index.html; python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &");
    let _model = give_model(&mut rig, vec![serve, Answer::text("It is up.")]);
    rig.ax(&exec("serve"));
    assert!(rig.refused(&["port-forward", CONVERSATION]).contains("by its number"));
    let (mut forward, mut line) = (rig.spawn(&["port-forward", CONVERSATION, ":8000"]), String::new());
    BufReader::new(forward.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let fetch = format!("curl -s {} || echo failed", line.split(' ').next().unwrap());
    assert_eq!(sh(&rig.work(), &fetch), "page");
    rig.crash();
    assert_eq!(sh(&rig.work(), &fetch), "failed");
    let mut errors = BufReader::new(forward.stderr.as_mut().unwrap()).lines();
    assert!(errors.any(|line| line.unwrap().contains("nothing is running in conversation/c")));
    forward.kill().and_then(|()| forward.wait()).unwrap();
}
