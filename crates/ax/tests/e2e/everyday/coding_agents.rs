//! Claude Code and Codex from npm, run with the very commands in docs/own-tools.md.

use std::fs;
use std::process::{Command, Stdio};

use ax_scripted::{Answer, KEY, ModelServer, Provider, Seen};
use serde_json::json;

use super::{read, repository_with, sh};
use crate::rig::{finish, repository};

const COMMIT: &str = "git -c user.name=agent -c user.email=agent@example.com commit -qam 'Greet politely'";

/// Runs the guide's block of commands for the Task `name`. The model makes `calls`, one after the other.
fn follow_guide(name: &str, provider: Provider, calls: Vec<Answer>) {
    let mut rig = repository_with("echo \"print('hi')\" > greet.py");
    let model = ModelServer::start(move |seen: &Seen| {
        let call = calls.get(seen.tool_results.len()).filter(|_| !seen.tools.is_empty());
        call.cloned().unwrap_or_else(|| Answer::text("The greeting is polite now."))
    });
    rig.env.extend(model.env(provider));
    let home = fs::canonicalize(repository(".cache/coding-agents")).unwrap().display().to_string();
    let ax = std::path::Path::new(env!("CARGO_BIN_EXE_ax")).parent().unwrap().display();
    rig.env.extend([("PATH", format!("{home}/.npm-global/bin:{ax}:/usr/local/bin:/usr/bin:/bin")), ("HOME", home)]);

    let guide = fs::read_to_string(repository("docs/own-tools.md")).unwrap();
    let mut blocks = guide.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let block = blocks.find(|block| block.contains(&format!("--name {name} "))).unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-ec", block]).current_dir(rig.work()).env_clear().envs(rig.env.clone());
    let done = finish(shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let requests = model.requests();
    let last = requests.last().map(|seen| (&seen.rejection, &seen.tools, &seen.tool_results));
    println!("{}\n{}\n{last:?}", done.out, done.err);
    assert!(done.code == 0 && done.out.contains("The greeting is polite now."));

    assert_eq!(read(&rig, "greet.py"), "print('good day')\n");
    assert_eq!(
        sh(&rig.work(), &format!("git log -1 --format=%s ax/{name}; git status --short")),
        "Greet politely\n M greet.py"
    );
    assert!(requests.iter().all(|seen| seen.key.as_deref() == Some(KEY)));
    assert_eq!(rig.status(name)["modelCalls"], requests.len());
    assert!(!rig.ax(&["export", name, "--files"]).contains(KEY));
}

#[test]
#[ignore = "installs 800 MB; run scripts/test-coding-agents"]
fn claude_code_edits_a_repository_and_the_change_is_pulled_home() {
    let path = "/workspace/greet.py";
    let calls = vec![
        Answer::call("Read", json!({"file_path": path})),
        Answer::call("Edit", json!({"file_path": path, "old_string": "hi", "new_string": "good day"})),
        Answer::call("Bash", json!({"command": COMMIT})),
    ];
    follow_guide("claude", Provider::Anthropic, calls);
}

#[test]
#[ignore = "installs 800 MB; run scripts/test-coding-agents"]
fn codex_edits_a_repository_and_the_change_is_pulled_home() {
    let patch = "*** Begin Patch\n*** Update File: greet.py\n@@\n-print('hi')\n+print('good day')\n*** End Patch";
    let commands = [format!("apply_patch <<'END'\n{patch}\nEND"), COMMIT.into()];
    follow_guide(
        "codex",
        Provider::OpenAi,
        commands.map(|cmd| Answer::call("exec_command", json!({"cmd": cmd}))).into(),
    );
}
