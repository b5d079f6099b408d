//! `ax diff`.

use ax_scripted::Answer;

use super::{CONVERSATION, changed, exec, give_model, repository_with, sh, task};
use crate::rig::Rig;

pub(super) const FILES: &str = r"seq 100 > text; seq 5 > gone; printf 'a\r\nb\rc' > crlf; printf '\0\1' > binary
    echo x > tool; ln -s text link; echo f > was-file; mkdir was-folder; echo f > was-folder/f; echo l > to-link";
pub(super) const CHANGES: &str = r#"sed -i '1d; s/^50$/fifty/' text; echo 101 >> text; rm gone; printf 'a\r\nB\rc\n' > crlf
    seq 9000 | gzip -n > binary; chmod +x tool; ln -sfn crlf link; : > empty; ln -sf text to-link
    rm -r was-file was-folder; mkdir was-file; echo in > was-file/f; echo f > was-folder; seq 300000 > long
    for name in 'a space' 'é' 'q"uote' "$(printf 'new\nline')" "$(printf 'not\377utf8')"; do echo n > "$name"; done"#;
/// Prints the id of the tree that git sees in a folder.
pub(super) const TREE: &str = "git add -A; git write-tree";

#[test]
fn git_applies_the_patch_of_every_kind_of_change_and_takes_it_back() {
    let rig = repository_with(FILES);
    let before = sh(&rig.work(), TREE);
    task(&rig, "t", &format!("{CHANGES}; ({TREE}) > /tmp/tree; cat /tmp/tree"));
    let patch = rig.command(&["diff", "t"]).output().unwrap();
    std::fs::write(rig.folder.path().join("patch"), patch.stdout).unwrap();
    assert_eq!(sh(&rig.work(), &format!("git apply ../patch; {TREE}")), rig.ax(&["logs", "t"]));
    assert_eq!(sh(&rig.work(), &format!("git apply -R ../patch; {TREE}")), before);
}

#[test]
fn git_and_ignored_files_are_left_out_unless_they_are_tracked_or_brought_back() {
    for index_version in [2, 4] {
        let rig = repository_with(
            r"printf 'build/\n*.log\n' > .gitignore; printf 'notes\n!build/report/sum\n' > .axignore
            mkdir build; echo 1 > build/kept; git add -f build/kept",
        );
        sh(&rig.work(), &format!("git update-index --index-version {index_version}"));
        let script =
            "mkdir build/report; for f in build/kept build/new build/report/sum build/report/x a.log notes code
            do echo 2 > $f; done; touch .gitignore; git add code; git commit -qm second";
        task(&rig, "t", script);
        assert_eq!(changed(&rig, &["t"]), ["build/kept", "build/report/sum", "code"]);
    }
}

#[test]
fn two_runs_and_two_steps_of_one_are_compared() {
    let mut rig = Rig::new();
    let steps = Answer::bash("echo 1 > one").then(Answer::bash("echo 2 > two")).then(Answer::bash("echo 3 > three"));
    let _model = give_model(&mut rig, vec![steps, Answer::text("done")]);
    rig.ax(&exec("go"));
    let seqs: Vec<_> = rig.events(CONVERSATION, "tool_finished").iter().map(|step| step["seq"].to_string()).collect();
    assert_eq!(changed(&rig, &[CONVERSATION]), ["one", "three", "two"]);
    assert_eq!(changed(&rig, &[CONVERSATION, "--at", &seqs[0]]), ["one"]);
    assert_eq!(changed(&rig, &[CONVERSATION, "--at", &seqs[0], "--at", &seqs[1]]), ["two"]);
    assert_eq!(changed(&rig, &[CONVERSATION, "--at", &seqs[1], "--at", "now"]), ["three"]);

    rig.ax(&["fork", CONVERSATION, "--at", &seqs[1], "--name", "early"]);
    assert_eq!(changed(&rig, &["conversation/early", CONVERSATION]), ["three"]);
    task(&rig, "t", "echo 1 > one; echo zwei > two");
    assert!(rig.ax(&["diff", "conversation/early", "t"]).ends_with("@@ -1 +1 @@\n-2\n+zwei"));
    assert_eq!(rig.ax(&["diff", "t", "t"]), "");

    assert!(rig.refused(&["diff", "t", "--at", "999"]).contains("ends at"));
    assert!(rig.refused(&["diff", "t", "--workspace", "/nowhere"]).contains("/workspace"));
    assert_eq!(rig.run(&["diff", "t", "t", "t"]).code, 2);
}

#[test]
fn a_running_task_shows_its_files_as_they_are_and_a_huge_file_is_named() {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", "echo a > a; truncate -s 65M huge; echo ready; sleep 1000"]);
    rig.until_printed("t", "ready");
    let done = rig.run(&["diff", "t"]);
    assert!(done.code == 1 && done.out.ends_with("+a") && done.err.contains("without huge"), "{done:?}");
    rig.ax(&["pull", "t"]);
    assert_eq!(sh(&rig.work(), "cat a; stat -c %s huge"), format!("a\n{}", 65 << 20));
    rig.ax(&["delete", "t"]);
}

#[test]
fn a_selector_gives_a_patch_file_for_each_task() {
    let rig = Rig::new();
    for (name, label, script) in [
        ("a", "set=x", "echo A > r"),
        ("b", "set=x", "true"),
        ("c", "set=x", "truncate -s 65M r"),
        ("d", "set=y", "true"),
    ] {
        rig.ax(&["run", "--name", name, "-l", label, "--", "sh", "-c", script]);
    }
    assert!(rig.refused(&["diff", "-l", "set=x", "--to", "out"]).starts_with("Error: task/c: the patch is without r"));
    assert_eq!(sh(&rig.work(), "ls out | xargs; git apply out/a.patch; cat r out/b.patch"), "a.patch b.patch\nA");
    for wrong in [&["diff", "-l", "set=x"][..], &["diff", "a", "--to", "out"], &["diff", "a", "-l", "set=x"]] {
        assert_eq!(rig.run(wrong).code, 2, "{wrong:?}");
    }
}
