//! A pull loses nothing of the user's, leaves nothing of the agent's out in silence, and can be undone.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use ax_scripted::Answer;

use super::diff::{CHANGES, FILES};
use super::{CONVERSATION, GIT, changed, exec, give_model, read, repository_with, sh, task};
use crate::rig::Rig;

/// Inserts a row and dies, which leaves the row in `app.db-wal` alone.
pub(super) const INSERT_AND_DIE: &str = r#"python3 -c "import os, sqlite3
db = sqlite3.connect('app.db'); db.execute('pragma journal_mode=wal'); db.execute('create table if not exists t(v)')
db.execute('insert into t values (?)', ['agent']); db.commit(); os._exit(0)""#;
pub(super) const CREATE: &str =
    "sqlite3 app.db \"pragma journal_mode=wal; create table t(v); insert into t values ('first')\"";
/// Everything about the files that an undo has to bring back.
const LISTING: &str = "find . -path ./.git -prune -o -printf '%p %y %m %l\n' | sort; find . -path ./.git -prune -o -type f -exec cksum {} + | sort";

fn rows(rig: &Rig, database: &str) -> String {
    sh(&rig.work(), &format!("sqlite3 {database} 'pragma integrity_check; select v from t' | xargs"))
}

#[test]
fn a_database_comes_with_its_log_or_conflicts_as_a_whole() {
    for ignored in ["", "*.db-wal\n*.db-shm"] {
        let rig = Rig::new();
        rig.write(".gitignore", ignored);
        sh(&rig.work(), CREATE);
        task(&rig, "t", INSERT_AND_DIE);
        assert_eq!(rig.ax(&["pull", "t", "app.db"]), "added     app.db-wal");
        assert_eq!(rows(&rig, "app.db"), "ok first agent");

        task(&rig, "u", INSERT_AND_DIE);
        sh(&rig.work(), "sqlite3 app.db \"insert into t values ('user')\"");
        let done = rig.run(&["pull", "u"]);
        assert!(done.code == 1 && done.out.starts_with("conflict  app.db:"), "{done:?}");
        assert_eq!(
            [rows(&rig, "app.db"), rows(&rig, "app.db.ax-conflict")],
            ["ok first agent user", "ok first agent agent"]
        );
    }
}

#[test]
fn the_log_of_an_ignored_database_goes_neither_in_nor_out() {
    let rig = Rig::new();
    rig.write(".gitignore", "*.db\n");
    sh(&rig.work(), &format!("{CREATE}; {}", INSERT_AND_DIE.replace("agent", "user")));
    task(&rig, "t", &format!("ls; {INSERT_AND_DIE}; {INSERT_AND_DIE}"));
    assert_eq!([rig.ax(&["logs", "t"]), rig.ax(&["pull", "t"]), rows(&rig, "app.db")], ["", "", "ok first user"]);

    task(&rig, "u", &format!("{INSERT_AND_DIE}; rm app.db"));
    assert_eq!((rig.run(&["pull", "u"]).code, rows(&rig, "app.db")), (1, "ok first user".into()));
}

#[test]
fn a_database_that_a_program_has_open_is_not_replaced() {
    let rig = Rig::new();
    sh(&rig.work(), CREATE);
    task(
        &rig,
        "t",
        &format!(
            "{INSERT_AND_DIE}; python3 -c \"import sqlite3; db = sqlite3.connect('app.db'); db.execute('select 1 from t').fetchall(); db.close()\""
        ),
    );
    let mut command = Command::new("sqlite3");
    let mut shell =
        command.arg("app.db").current_dir(rig.work()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (shell.stdin.take().unwrap(), BufReader::new(shell.stdout.take().unwrap()).lines());
    writeln!(input, "select v from t;").unwrap();
    output.next().unwrap().unwrap();
    let done = rig.run(&["pull", "t"]);
    assert!(done.code == 1 && done.out.contains("has this database open"), "{done:?}");

    writeln!(input, "insert into t values ('user'); select 1;").unwrap();
    output.next().unwrap().unwrap();
    assert!(rig.run(&["pull", "t"]).out.starts_with("conflict  app.db:"));
    drop(input);
    shell.wait().unwrap();
    assert_eq!([rows(&rig, "app.db"), rows(&rig, "app.db.ax-conflict")], ["ok first user", "ok first agent"]);
}

/// Has each turn run one command, and returns what gives the last one's output.
pub(super) fn script_turns(rig: &mut Rig, commands: &[&str]) -> impl Fn() -> String + use<> {
    let answers =
        commands.iter().flat_map(|command| [Answer::bash(&format!("{GIT}; {command}")), Answer::text("done")]);
    let model = give_model(rig, answers.collect());
    move || model.requests().pop().unwrap().tool_results.pop().unwrap().text.trim_end().into()
}

#[test]
fn the_agent_gets_the_users_commits_and_cannot_clean_away_their_other_work() {
    let mut rig = repository_with("seq 9 | tee committed edited > both");
    let clean =
        "git log --format=%s | xargs; git status --short; git checkout -q .; git clean -fdq; sed -i s/1/agent/ both";
    let seen = script_turns(&mut rig, &["true", clean, "git status --short"]);
    rig.ax(&exec("one"));
    sh(&rig.work(), "echo user >> committed; git commit -qam second; echo user | tee -a edited both > untracked");
    let before = sh(&rig.work(), "cat committed edited both untracked");
    assert!(rig.run(&exec("two")).err.contains("Sent your commits on main."));
    assert_eq!(seen(), "second first\n M both\n M edited\n?? untracked");

    let done = rig.run(&["pull", CONVERSATION]);
    assert_eq!((done.code, done.out.matches("conflict  ").count(), done.out.lines().count()), (1, 3, 3), "{done:?}");
    assert_eq!(sh(&rig.work(), "cat committed edited both untracked"), before);
    rig.ax(&exec("three"));
    assert_eq!(seen(), " M both\n M edited\n?? untracked");
}

#[test]
fn the_users_commits_never_displace_the_agents_unpulled_ones() {
    let mut rig = repository_with("echo 1 > f");
    let log = "git log --format=%s | xargs; git status --short; git fsck --no-dangling";
    let commit = "echo a > a; git add a; git commit -qm agent";
    let seen = script_turns(
        &mut rig,
        &[commit, "git log --format=%s main | xargs; git log -1 --format=%s user/main", log, log],
    );
    rig.ax(&exec("one"));
    sh(&rig.work(), "echo 2 > f; git commit -qam user");
    assert!(rig.run(&exec("two")).err.contains("sees yours as user/main"));
    assert_eq!(seen(), "agent first\nuser");

    assert_eq!(rig.ax(&["pull", CONVERSATION]), "added     a\nbranch    ax/c");
    sh(&rig.work(), "rm a; git merge -q -m merge ax/c; git branch -qd ax/c; git gc -q");
    rig.ax(&exec("three"));
    assert!(seen().starts_with("merge ") && seen().ends_with(" first"), "{}", seen());
    sh(&rig.work(), "git switch -qc topic HEAD~2; git commit -q --allow-empty -m topic");
    rig.ax(&exec("four"));
    assert_eq!((seen(), rig.ax(&["pull", CONVERSATION])), ("topic first".into(), String::new()));
}

#[test]
fn an_edit_to_a_file_that_the_agent_then_ignored_arrives_and_new_ignored_files_are_named() {
    let rig = Rig::new();
    sh(&rig.work(), "mkdir conf; echo 1 | tee notes conf/a > conf/gone; echo '*.log' > .gitignore");
    task(
        &rig,
        "t",
        "echo 2 | tee notes conf/a conf/new > x.log; rm conf/gone; mkdir out; touch out/x; printf 'notes\nconf\nout\n' >> .gitignore",
    );
    assert_eq!(changed(&rig, &["t"]), [".gitignore", "conf/a", "conf/gone", "notes"]);
    let done = rig.run(&["pull", "t"]);
    assert!(done.err.contains("that the agent wrote: conf/new, out/."), "{done:?}");
    assert_eq!([read(&rig, "notes"), read(&rig, "conf/a")], ["2\n"; 2]);
}

#[test]
fn commits_come_back_from_every_branch_stash_and_submodule() {
    let rig = repository_with(
        "echo 1 > f; git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
        git -c protocol.file.allow=always submodule -q add ../lib lib",
    );
    let script = "git switch -qc left; echo 2 > f; git commit -qam left; git tag v1; git switch -q main
        for n in older newer; do echo $n > f; git stash -q; done; git -C lib commit -q --allow-empty -m inner";
    task(&rig, "t", script);
    let done = rig.run(&["pull", "t"]);
    assert_eq!(done.out.replace("branch    ", ""), "ax/t-left\nax/t-stash\nax/t-stash-1\nax/t in lib", "{done:?}");
    assert!(done.err.contains("left out the agent's: v1"), "{done:?}");
    let look = "git show ax/t-left:f ax/t-stash:f ax/t-stash-1:f; git -C lib log -1 --format=%s ax/t";
    assert_eq!(sh(&rig.work(), look), "2\nnewer\nolder\ninner");
    assert_eq!(rig.ax(&["pull", "t"]), "");
}

#[test]
fn private_files_stay_private_and_roots_pull_changes_no_owner() {
    let rig = repository_with("echo 1 | tee old narrowed > shared; chmod 664 shared");
    let script = "echo 2 | tee old > shared; chmod 600 narrowed; mkdir new; echo n > new/f
        (umask 077; mkdir keys; echo k | tee keys/k > key; cp /bin/true tool); git add -A; git commit -qm second";
    if rustix::process::geteuid().is_root() {
        sh(&rig.work(), "chmod 755 ..; chown -R 4321:4321 .; chown 4322:4323 old");
    }
    let owners = "find . ! -name old -printf '%U:%G\n' | sort -u; stat -c %u:%g old";
    let before = sh(&rig.work(), owners);
    task(&rig, "t", script);
    assert!(rig.ax(&["pull", "t"]).ends_with("branch    ax/t"));
    assert_eq!(sh(&rig.work(), "stat -c %a key keys keys/k tool narrowed shared | xargs"), "600 700 600 700 600 664");
    assert_eq!(sh(&rig.work(), owners), before);
}

#[test]
fn undo_brings_back_all_that_a_pull_replaced_and_the_next_pull_offers_it_again() {
    let rig = repository_with(&format!("{FILES}; chmod 640 gone; chmod 700 was-folder; ln binary ../other-name"));
    task(&rig, "t", &format!("{CHANGES}; echo agent > both"));
    sh(&rig.work(), "sed -i s/^80$/mine/ text; echo user > both");
    assert!(rig.refused(&["pull", "--undo"]).contains("no pull to undo"));
    let (before, first) = (sh(&rig.work(), LISTING), rig.run(&["pull", "t"]));
    rig.ax(&["pull", "t"]);
    assert!(rig.refused(&["pull", "--undo", "other"]).contains("was of task/t"));
    rig.ax(&["daemon", "stop"]);
    rig.ax(&["pull", "--undo", "t"]);
    assert_eq!(sh(&rig.work(), LISTING), before);
    assert_eq!(rig.run(&["pull", "t"]).out, first.out);
}

#[test]
fn undo_goes_back_pull_by_pull_and_keeps_what_the_user_changed_since() {
    let rig = Rig::new();
    sh(&rig.work(), "echo 0 | tee f > g");
    task(&rig, "t", "echo 1 | tee f g > new");
    rig.ax(&["pull", "t"]);
    task(&rig, "u", "echo 2 > f");
    rig.ax(&["pull", "u"]);
    sh(&rig.work(), "echo mine | tee g > new");
    assert_eq!((rig.ax(&["pull", "--undo"]), read(&rig, "f")), ("modified  f".into(), "1\n".into()));
    assert_eq!(rig.run(&["pull", "--undo"]).code, 1);
    assert_eq!(sh(&rig.work(), "cat f g g.ax-conflict new | xargs"), "0 mine 0 mine");
    assert_eq!(rig.ax(&["pull", "t"]), "modified  f");
}

#[test]
fn an_undo_is_not_sent_to_the_agent_as_the_users_edit() {
    let mut rig = Rig::new();
    let seen = script_turns(&mut rig, &["echo agent > f", "cat f"]);
    rig.write("f", "first\n");
    rig.ax(&exec("one"));
    rig.ax(&["pull", CONVERSATION]);
    rig.ax(&["pull", "--undo"]);
    rig.ax(&exec("two"));
    assert_eq!([seen(), read(&rig, "f"), rig.ax(&["pull", CONVERSATION])], ["agent", "first\n", "modified  f"]);
}

#[test]
fn diff_and_pull_take_paths_and_diff_counts_lines() {
    let rig = repository_with(r"mkdir src docs; seq 3 | tee src/a docs/b > same; printf '\0' > bin");
    task(
        &rig,
        "t",
        r"sed -i 's/2/--two/; $d' src/a; seq 80 > src/new; rm docs/b; printf '\0\1' > bin; git commit -qam second",
    );
    for words in [&["t", "src/", "bin"][..], &["task", "t", "./src", "bin"], &["t", "--", "bin", "src"]] {
        assert_eq!(changed_in(&rig, words), ["bin", "src/a", "src/new"]);
    }
    assert!(changed(&rig, &["t", "same"]).is_empty());
    let stat = format!(
        " bin     | Bin 1 -> 2 bytes\n docs/b  |   3 --\n src/a   |   3 +-\n src/new |  80 {}\n 4 files changed, 81 insertions(+), 5 deletions(-)",
        "+".repeat(40)
    );
    assert_eq!(rig.ax(&["diff", "t", "--stat"]), stat);
    for command in ["diff", "pull"] {
        assert!(rig.refused(&[command, "t", "typo"]).contains("\"typo\" is not"));
        assert!(rig.refused(&[command, "t", "../x"]).contains("outside the workspace"));
    }
    assert_eq!(
        rig.ax(&["pull", "t", "docs", rig.work().join("src/a").to_str().unwrap()]),
        "deleted   docs/b\nmodified  src/a"
    );
    assert_eq!(rig.ax(&["pull", "t"]), "modified  bin\nadded     src/new\nbranch    ax/t");
}

/// The paths in the patch's headers.
fn changed_in(rig: &Rig, words: &[&str]) -> Vec<String> {
    let patch = rig.ax(&[&["diff"], words].concat());
    patch.lines().filter_map(|line| Some(line.strip_prefix("diff --git a/")?.split_once(' ')?.0.into())).collect()
}
