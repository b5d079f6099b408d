//! Nothing that an agent wrote widens what a folder sends.

use super::chat::Terminal;
use super::harmless::script_turns;
use super::{CONVERSATION, exec, repository_with, sh, task};
use crate::rig::Rig;

const SETUP: &str =
    "mkdir app; printf '.env\n*.key\n' | tee .gitignore > rules; echo SECRET | tee .env > app/.env; echo 1 > app/f";
const WITHHELD: &str = "Still left out, though the ignore rules have changed";

/// The files with the secret that a new Task gets, and what `ax run` says.
fn secrets_sent(rig: &Rig, flags: &[&str]) -> (String, String) {
    let done = rig.run(&[&["run"], flags, &["--", "sh", "-c", "grep -rl SECRET . | sort | xargs"]].concat());
    assert_eq!(done.code, 0, "{done:?}");
    (done.out, done.err)
}

#[test]
fn no_rule_that_an_agent_wrote_sends_an_ignored_file_until_the_user_agrees() {
    let (pull, linked) = ("\"$AX\" pull t", "rm .gitignore; ln -s rules .gitignore");
    for (setup, agent, bring, dir) in [
        ("true", "echo '!.env' > .axignore", pull, "."),
        ("true", ": > .gitignore", pull, "app"),
        ("true", "rm .gitignore", pull, "."),
        ("true", "echo '!.env' > app/.gitignore", pull, "."),
        ("true", "ln -sf app/f .gitignore", pull, "."),
        ("true", "echo app >> .gitignore", pull, "app"),
        (linked, ": > rules", pull, "."),
        ("true", ": > .gitignore", "\"$AX\" diff t | git apply", "."),
        ("true", ": > .gitignore", "\"$AX\" cp t:.gitignore .", "."),
        (
            "true",
            "git switch -qc b; : > .gitignore; git commit -qam b; git switch -q main",
            "\"$AX\" pull t; git merge -q ax/t-b",
            ".",
        ),
        ("true", "touch .env; git add -f .env; git commit -qm b", "\"$AX\" pull t || git reset -q ax/t", "."),
    ] {
        let rig = repository_with(SETUP);
        sh(&rig.work(), setup);
        task(&rig, "t", agent);
        let configured = rig.command(&[]);
        let flags: String = configured.get_args().map(|flag| format!(" '{}'", flag.display())).collect();
        let variables: String = rig.env.iter().map(|(name, value)| format!("export {name}='{value}'; ")).collect();
        sh(
            &rig.work(),
            &format!("{variables}{}", bring.replace("\"$AX\"", &format!("{}{flags}", env!("CARGO_BIN_EXE_ax")))),
        );
        rig.write("app/later.key", "SECRET");
        let (sent, said) = secrets_sent(&rig, &["--dir", dir]);
        assert!(sent.is_empty() && said.contains(WITHHELD), "{agent}: {sent}, {said}");
        assert!(secrets_sent(&rig, &["--dir", dir, "--send-withheld"]).0.contains(".env"), "{agent}");
    }
}

#[test]
fn the_users_own_later_lines_count_and_consent_lasts() {
    let rig = repository_with(SETUP);
    rig.write("a.key", "SECRET");
    task(&rig, "t", "echo '!.env' > .axignore");
    rig.ax(&["pull", "t"]);
    sh(&rig.work(), "echo '!a.key' >> .axignore");
    assert_eq!(secrets_sent(&rig, &["--dir", "."]).0, "./a.key");
    secrets_sent(&rig, &["--dir", ".", "--send-withheld"]);
    assert_eq!(secrets_sent(&rig, &["--dir", "."]).0, "./.env ./a.key ./app/.env");
}

#[test]
fn a_conversation_asks_before_it_sends_a_file_that_it_had_withheld() {
    let mut rig = repository_with(SETUP);
    let look = "grep -rl SECRET . | sort | xargs";
    let seen = script_turns(&mut rig, &["true", look, "echo '!/.env' >> .axignore", look, look, "cat .env"]);
    rig.ax(&exec("one"));
    rig.write(".axignore", "!app/.env\n");
    assert!(rig.run(&exec("the user's rule")).err.contains(&format!("{WITHHELD}: app/.env.")));
    assert!(!seen().contains(".env"));
    rig.ax(&exec("three"));
    rig.ax(&["pull", CONVERSATION]);

    let turn = "exec --conversation c --input go --yes >/dev/null";
    let terminal = Terminal::run(&rig, &format!("{turn}; \"$0\" {turn}"));
    let question = "no longer keep out .env, app/.env.\nSend these? [y/n]";
    terminal.answer(question, &["n"]);
    crate::rig::until(|| (rig.events(CONVERSATION, "turn_started").len() == 4).then_some(()));
    terminal.until(question);
    assert!(!seen().contains(".env"));
    terminal.answer(question, &["y"]);
    terminal.until("exit 0");
    assert_eq!(seen(), "./.env ./app/.env");
    rig.write(".env", "changed");
    rig.ax(&exec("six"));
    assert_eq!(seen(), "changed");
}

#[test]
fn a_batch_withholds_the_same() {
    let rig = repository_with(SETUP);
    task(&rig, "t", ": > .gitignore");
    rig.ax(&["pull", "t"]);
    rig.write("../cases", "one\n");
    let done =
        rig.run(&["run", "--name", "b", "--each", "../cases", "--dir", ".", "--", "sh", "-c", "! grep -r SECRET ."]);
    assert!(done.code == 0 && done.err.contains(WITHHELD), "{done:?}");
}
