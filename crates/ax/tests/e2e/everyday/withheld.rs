//! Nothing that an agent wrote widens what a folder sends.

use super::chat::Terminal;
use super::harmless::script_turns;
use super::{CONVERSATION, exec, repository_with, sh, sh_with_ax, task};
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
    let (pull, linked) = ("ax pull t", "rm .gitignore; ln -s rules .gitignore");
    for (setup, agent, bring, dir) in [
        ("true", "echo '!.env' > .axignore", pull, "."),
        ("true", ": > .gitignore", pull, "app"),
        ("true", "rm .gitignore", pull, "."),
        ("true", "echo '!.env' > app/.gitignore", pull, "."),
        ("true", "ln -sf app/f .gitignore", pull, "."),
        ("true", "echo app >> .gitignore", pull, "app"),
        (linked, ": > rules", pull, "."),
        ("true", ": > .gitignore", "ax diff t | git apply", "."),
        ("true", ": > .gitignore", "ax cp t:.gitignore .", "."),
        (
            "true",
            "git switch -qc b; : > .gitignore; git commit -qam b; git switch -q main",
            "ax pull t; git merge -q ax/t-b",
            ".",
        ),
        ("true", "touch .env; git add -f .env; git commit -qm b", "ax pull t || git reset -q ax/t", "."),
    ] {
        let rig = repository_with(SETUP);
        sh(&rig.work(), setup);
        task(&rig, "t", agent);
        sh_with_ax(&rig, bring);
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

#[test]
fn an_agents_rules_widen_nothing_in_another_folder_of_the_project() {
    let (start, commit) =
        ("ax run --name t --dir . -- sh -c ': > .gitignore", "git -c user.name=n -c user.email=n@n commit");
    let make = "echo .env > .gitignore; echo SECRET > .env";
    let workspace = r"printf '%s\n' 'apiVersion: ax.io/v1alpha1' 'kind: Workspace' 'metadata: {name: w}' \
            'spec: {local: {path: a}}' > ../w.yaml
        ax apply -f ../w.yaml; ax run --name t --workspace w -- sh -c ': > .gitignore'";
    let repository = "git init -q; git add -A; git commit -qm first";
    for (setup, route) in [
        ("true", format!("{start}'; ax pull t; cd ..; mv a b; cd b")),
        ("true", format!("{start}'; ax pull t; cd ..; cp -a a b; cd b; echo x >> .gitignore")),
        ("true", format!("{start}'; ax pull t; cd ..; cp -r a b; cd b; echo x >> .gitignore")),
        ("true", format!("{start}'; cd ..; mv a b; ax diff t | (cd b; git apply); cd b")),
        ("true", format!("{workspace}; (cd ..; ax diff t) | git apply")),
        ("true", format!("{start}'; ax cp t:.gitignore ../rules; mv ../rules .gitignore")),
        (repository, format!("{start}'; ax pull t; cd ..; cp -r a b; cd b")),
        (repository, format!("{start}'; (cd ..; ax diff t) | git apply")),
        (
            repository,
            format!(
                "git worktree add -q ../w; cd ../w; {start}; {commit} -qam x'; ax pull t; cd ../a; git merge -q ax/t"
            ),
        ),
    ] {
        let (rig, look) = (Rig::new(), "ax run --dir . -- sh -c 'cat .env 2>/dev/null; true' 2>&1");
        let said = sh_with_ax(&rig, &format!("mkdir a; cd a; {make}; {setup}; {route}; {look}"));
        assert!(!said.contains("SECRET") && said.contains(&format!("{WITHHELD}: .env.")), "{route}: {said}");
        let other = format!("mkdir other; cd other; : > .gitignore; echo open > .env; {setup}; {look}");
        assert_eq!(sh_with_ax(&rig, &other), "open", "{route}");
    }
}

#[test]
fn an_agents_rules_widen_nothing_in_a_copy_at_any_depth() {
    let start = "mkdir -p a/app all/x/y; cd a; echo .env > app/.gitignore; echo SECRET > app/.env
        ax run --name t --dir . -- sh -c ': > app/.gitignore'; ax pull t; cd ..";
    for copy in ["cp -r a all/x/y", "cp -a a all/x/y", "cp -r a/app all/x"] {
        let rig = Rig::new();
        sh_with_ax(&rig, &format!("{start}; {copy}"));
        let (sent, said) = secrets_sent(&rig, &["--dir", "all"]);
        assert!(sent.is_empty() && said.contains(WITHHELD), "{copy}: {sent}, {said}");
    }
}

#[test]
fn a_patch_that_is_applied_out_of_sight_widens_nothing_with_a_new_ignore_file() {
    for rules in [r"!.env\n", r"#\r!.env\r", r"\n\357\273\277!.env\n!.env\n"] {
        let rig = repository_with(SETUP);
        task(&rig, "t", &format!("printf '{rules}' > app/.axignore"));
        sh_with_ax(&rig, "(cd ..; ax diff t) | git apply");
        let (sent, said) = secrets_sent(&rig, &["--dir", "."]);
        assert!(sent.is_empty() && said.contains(WITHHELD), "{rules}: {sent}, {said}");
    }
}

#[test]
fn the_users_own_rules_count_at_once_while_no_agents_have_left_a_run() {
    let rig = repository_with(SETUP);
    task(&rig, "t", "echo 2 > app/f");
    sh_with_ax(&rig, "ax diff t; ax pull t; echo '!/.env' > .axignore");
    assert_eq!(secrets_sent(&rig, &["--dir", "."]).0, "./.env");
}

#[test]
fn ignore_rules_may_end_in_carriage_returns() {
    for (file, rules) in [(".axignore", "# keys\ra\rb\rIcon?\r"), (".gitignore", "a\rb\r\nIcon[\r]\n")] {
        let rig = Rig::new();
        rig.write(file, rules);
        sh(&rig.work(), r#"touch a b c "$(printf 'Icon\r')""#);
        assert_eq!(rig.ax(&["run", "--dir", ".", "--", "ls"]), "c", "{file}");
    }
}

#[test]
fn a_file_that_is_left_out_but_is_in_the_sent_history_is_named() {
    let rig = repository_with(SETUP);
    for (rules, dir, is_named) in [("f", ".", true), ("f\n.git", ".", false), ("f", "app", false), ("", ".", false)] {
        rig.write(".axignore", rules);
        let said = secrets_sent(&rig, &["--dir", dir]).1;
        assert_eq!([said.contains("history"), said.contains("still has app/f.")], [is_named; 2], "{rules}: {said}");
    }
}

#[test]
fn a_copied_repository_has_no_credentials_and_keeps_its_ignored_files() {
    let rig = repository_with("echo ignored > .gitignore; echo kept > ignored");
    sh(&rig.work(), "git config http.extraheader SECRET; git remote add origin https://me:SECRET@host.invalid/r");
    for (copy, expected) in [(".:r", "first\nkept"), (".git:r/.git", "first")] {
        let look = "cd ~/r; grep -rl SECRET .; git log --format=%s; cat ignored 2>/dev/null; true";
        assert_eq!(rig.ax(&["run", "--copy", copy, "--", "sh", "-c", look]), expected);
    }
}

#[test]
fn rules_that_are_not_utf8_match_as_in_git_or_are_refused() {
    let rig = Rig::new();
    let files = r#"for f in 'contrase\361a' 'b\351.key' 'c\351.key' 'b\350.key'; do echo > "$(printf "$f")"; done"#;
    sh(&rig.work(), &format!(r"git init -q; printf 'contrase\361a\n*\351.key\n!c*.key\n' > .gitignore; {files}"));
    let by_git = sh(&rig.work(), "git ls-files -o --exclude-standard | grep -v gitignore | wc -l");
    assert_eq!([rig.ax(&["run", "--dir", ".", "--", "sh", "-c", "ls | wc -l"]), by_git], ["2", "2"]);

    rig.write(".axignore", b"\xff\xfe.\0e\0n\0v\0\r\0\n\0");
    let done = rig.run(&["run", "--dir", ".", "--", "true"]);
    assert!(done.code != 0 && done.err.contains(".axignore") && done.err.contains("UTF-16"), "{done:?}");
}

#[test]
fn neither_an_empty_databases_journal_nor_a_bare_repositorys_token_is_sent() {
    let rig = Rig::new();
    sh(
        &rig.work(),
        "echo '*.db' > .gitignore; touch a.db; echo SECRET > a.db-journal
        git init -q --bare m.git; git init -q --separate-git-dir store tree
        for r in m.git tree; do git -C $r config http.extraheader SECRET; done",
    );
    task(&rig, "t", "grep -rl SECRET . || git --git-dir m.git config core.bare");
    assert_eq!(rig.ax(&["logs", "t"]), "true");
}
