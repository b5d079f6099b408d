//! `ax exec` as a daily tool: its file tools, and its prompt in a real terminal.

use std::process::Command;

use ax_scripted::{Answer, Hold};
use serde_json::json;

use super::{CONVERSATION, exec, give_model, read, sh};
use crate::rig::{Rig, until};

/// A shell in a tmux server of its own.
pub(super) struct Terminal<'a>(&'a Rig);

impl<'a> Terminal<'a> {
    pub(super) fn run(rig: &'a Rig, arguments: &str) -> Self {
        // `$0` is a function, so that each command gets the rig's `--config`.
        let command = rig.command(&[]);
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let ax = Vec::from_iter(words.map(|word| format!("'{}'", word.display()))).join(" ");
        let script = format!("ax() {{ {ax} \"$@\"; }}; trap : INT; \"$0\" {arguments}; echo \"exit $?\"; cat");
        let terminal = Self(rig);
        terminal.tmux(&["new-session", "-d", "-x", "200", "-y", "200", "sh", "-c", &script, "ax"]);
        terminal
    }

    pub(super) fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("tmux");
        command.args(["-f", "/dev/null", "-S"]).arg(self.0.folder.path().join("tmux")).args(arguments);
        let output = command.current_dir(self.0.work()).env_clear().envs(self.0.env.clone()).output().unwrap();
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    /// Waits until the screen ends with `text`, and returns it.
    #[track_caller]
    pub(super) fn until(&self, text: &str) -> String {
        let mut last = String::new();
        until(|| {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if screen != last {
                println!("{}", screen.strip_prefix(&last).unwrap_or(&screen));
                last.clone_from(&screen);
            }
            screen.ends_with(text).then_some(screen)
        })
    }

    /// Types `keys` at `prompt`, and waits until the screen has moved on.
    #[track_caller]
    pub(super) fn answer(&self, prompt: &str, keys: &[&str]) -> String {
        let screen = self.until(prompt);
        self.tmux(&[&["send-keys"], keys, &["Enter"]].concat());
        until(|| (self.tmux(&["capture-pane", "-p"]) != screen).then_some(()));
        screen
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

fn edit(old: &str, new: &str) -> Answer {
    Answer::call("edit", json!({"path": "greet.py", "old": old, "new": new}))
}

fn look() -> Answer {
    Answer::call("read", json!({"path": "greet.py"}))
}

#[test]
fn a_chat_in_a_terminal_edits_a_file_pulls_and_survives_a_conflicting_local_edit() {
    let mut rig = Rig::new();
    let turns = [look().then(edit("hi", "hello")), edit("hello", "howdy"), look()];
    let model = give_model(&mut rig, turns.into_iter().flat_map(|calls| [calls, Answer::text("Done.")]).collect());
    rig.write("greet.py", "print('hi')\n");
    let terminal = Terminal::run(&rig, "exec --agent coding --conversation c");

    terminal.answer(">", &["polite", "C-a", "Be "]);
    let screen = terminal.answer("Approve? [y/n/a]", &["a"]);
    assert!(screen.contains("read greet.py\nedit greet.py\n  - hi\n  + hello\n  [1 line]"), "{screen}");
    assert!(terminal.answer("[y/n/d]", &["d"]).contains("Tokens: 20 in, 10 out"));
    terminal.until(&format!("+print('hello')\nPull into {}? [y/n/d]", rig.work().display()));
    assert_eq!(read(&rig, "greet.py"), "print('hi')\n");
    terminal.answer("[y/n/d]", &["y"]);

    terminal.answer("modified  greet.py\n>", &["Up", " again"]);
    terminal.until("[y/n/d]");
    assert_eq!(read(&rig, "greet.py"), "print('hello')\n");
    rig.write("greet.py", "print('good day')\n");
    terminal.answer("[y/n/d]", &["n"]);
    terminal.answer("\n>", &["/pull"]);
    assert!(terminal.until("then delete it.\n>").contains("conflict  greet.py"));
    assert!(read(&rig, "greet.py") == "print('good day')\n" && read(&rig, "greet.py.ax-conflict").contains("howdy"));

    sh(&rig.work(), "echo \"print('good day, howdy')\" > greet.py; rm greet.py.ax-conflict");
    terminal.answer("\n>", &["Look"]);
    assert!(terminal.answer("\n>", &["q"]).contains("Sent your changes to greet.py."));
    terminal.until(&format!("Go on with: ax exec --conversation c{}\nexit 0", rig.config_flag()));
    let last = model.requests().pop().unwrap();
    assert_eq!(last.user_texts, ["Be polite", "Be polite again", "Look"]);
    assert_eq!(last.tool_results.last().unwrap().text, "print('good day, howdy')\n");
}

#[test]
fn ctrl_c_cancels_only_the_turn_and_the_history_lasts_to_the_next_chat() {
    let (mut rig, hold) = (Rig::new(), Hold::new());
    let _model = give_model(&mut rig, vec![Answer::hold(&hold), Answer::text("Still here.")]);
    let terminal = Terminal::run(&rig, "exec --conversation c; \"$0\" exec --conversation c");
    terminal.answer(">", &["Think hard"]);
    hold.wait_until_reached();
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.answer("The turn was cancelled.\n>", &["q"]);
    terminal.answer(&format!("--conversation c{}\n>", rig.config_flag()), &["Up"]);
    assert!(terminal.answer("\n>", &["q"]).contains("> Think hard\nConversation: c\nStill here."));
}

#[test]
fn reading_needs_no_approval_and_always_lasts_for_the_file_tools_alone() {
    let mut rig = Rig::new();
    let write = Answer::call("write", json!({"path": "new/notes", "content": "text"}));
    let answers =
        vec![look().then(write), Answer::text("one"), edit("hi", "ho").then(edit("no", "x")).then(Answer::bash("ls"))];
    let model = give_model(&mut rig, answers);
    rig.write("greet.py", "hi\r\n");
    let asked = rig.run(&exec("go")[..5]);
    assert!(asked.code == 3 && asked.err.contains("Can I write \"new/notes\"?\n  | + text"), "{asked:?}");
    assert_eq!(rig.ax(&["approve", CONVERSATION, "--always"]), "one");
    assert_eq!(model.requests()[1].tool_results[0].text, "hi\n");
    rig.crash();
    let asked = rig.run(&exec("more")[..5]);
    assert!(
        asked.code == 3 && asked.err.contains("`old` is not in it") && asked.err.contains("Can I run"),
        "{asked:?}"
    );
    rig.ax(&["pull", CONVERSATION]);
    assert_eq!([read(&rig, "greet.py"), read(&rig, "new/notes")], ["ho\r\n", "text"]);
}

#[test]
fn the_coding_agent_has_the_file_tools_and_no_agents_to_delegate_to() {
    let mut rig = Rig::new();
    let model = give_model(&mut rig, vec![Answer::text("one"), Answer::text("two"), Answer::text("three")]);
    let never_called = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let agent =
        json!({"id": "other", "name": "Other", "description": "d", "address": never_called.local_addr().unwrap()});
    rig.configure(&json!({"registry": {"remote_agents": [agent]}}).to_string());
    rig.ax(&exec("plan"));
    rig.ax(&[&exec("code")[..], &["--agent", "coding"]].concat());
    rig.ax(&exec("go on"));
    let requests = model.requests();
    assert!(requests[0].tools.contains(&"other".into()));
    assert_eq!(requests[2].tools, ["bash", "read", "write", "edit"]);
    assert!(requests[2].system.contains("programmer"));
}

#[test]
fn a_chat_that_goes_on_elsewhere_can_name_its_own_folder_and_no_other() {
    let mut rig = Rig::new();
    let _model = give_model(&mut rig, vec![Answer::bash("touch made"), Answer::text("one"), Answer::text("two")]);
    let in_project = [&exec("go")[..], &["--dir", "project"]].concat();
    rig.write("project/f", "1");
    assert!(rig.run(&in_project).err.contains(&format!("--dir {}/project", rig.work().display())));
    rig.write("project/f", "2");
    assert!(rig.run(&in_project).err.contains("Sent your changes to f."));
    assert_eq!(rig.run(&[&exec("go")[..], &["--dir", "."]].concat()).code, 2);
}
