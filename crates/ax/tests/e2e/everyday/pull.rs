//! `ax pull`, and the user's edits on their way to a conversation.

use ax_scripted::Answer;

use super::diff::{CHANGES, FILES, TREE};
use super::{CONVERSATION, changed, exec, give_model, read, repository_with, sh, task};
use crate::rig::Rig;

#[test]
fn every_kind_of_change_comes_home_once() {
    let rig = repository_with(FILES);
    task(&rig, "t", &format!("{CHANGES}; {TREE}"));
    assert!(rig.ax(&["pull", "t"]).contains("deleted   gone"));
    assert_eq!(sh(&rig.work(), TREE), rig.ax(&["logs", "t"]));

    rig.write("text", "mine now");
    rig.crash();
    let again = rig.run(&["pull", "t"]);
    assert_eq!((again.code, again.err.as_str(), read(&rig, "text")), (0, "Nothing new to pull.", "mine now".into()));
    assert!(changed(&rig, &["t", "--unpulled"]).is_empty());
    assert_eq!(rig.status("t")["phase"], "Completed");
}

#[test]
fn edits_on_both_sides_are_merged_and_a_conflict_overwrites_nothing() {
    let rig = repository_with("for f in apart same alike deleted dropped; do seq 9 > $f; done; chmod 600 apart");
    task(&rig, "t", "sed -i s/1/agent/ apart same alike dropped; rm deleted; echo agent > both");
    sh(&rig.work(), "sed -i s/9/user/ apart deleted; sed -i s/1/user/ same; sed -i s/1/agent/ alike; rm dropped");
    rig.write("both", "user");
    rig.write("both.ax-conflict", "older");
    let done = rig.run(&["pull", "t"]);
    let words: Vec<_> = done.out.lines().map(|line| line.split([' ', ':']).filter(|word| !word.is_empty())).collect();
    let words: Vec<_> = words.into_iter().map(|words| words.take(2).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(words, ["conflict deleted", "merged apart", "conflict both", "conflict dropped", "conflict same"]);
    assert_eq!(done.code, 1);

    assert_eq!(sh(&rig.work(), "stat -c %a apart; xargs < apart"), "600\nagent 2 3 4 5 6 7 8 user");
    assert!(read(&rig, "same").starts_with("user\n2") && read(&rig, "deleted").ends_with("user\n"));
    assert!(read(&rig, "same.ax-conflict").starts_with("<<<<<<< yours\nuser\n"), "{}", read(&rig, "same.ax-conflict"));
    assert_eq!(
        ["both", "both.ax-conflict", "both.ax-conflict-2"].map(|path| read(&rig, path)),
        ["user", "older", "agent\n"]
    );
    assert!(read(&rig, "dropped.ax-conflict").starts_with("agent") && !rig.work().join("dropped").exists());
    rig.ax(&["pull", "t"]);
}

#[test]
fn commits_become_a_branch_and_never_move_one_that_the_user_has_changed() {
    let rig = repository_with("echo 1 > f");
    let script = "echo 2 > f; git commit -qam second; git gc -q; echo 3 > f; git commit -qam third; echo loose > g";
    task(&rig, "t", script);
    assert!(rig.ax(&["pull", "t"]).ends_with("branch    ax/t"));
    assert_eq!(sh(&rig.work(), "git log --format=%s ax/t | xargs; git log --format=%s"), "third second first\nfirst");
    assert_eq!(sh(&rig.work(), "git reset -q ax/t; git fsck --no-dangling; git status --short"), "?? g");

    rig.ax(&["delete", "t"]);
    task(&rig, "t", "git commit -q --amend -m reworded");
    let branch = rig.ax(&["pull", "t"]).replace("branch    ", "");
    assert_eq!(
        sh(&rig.work(), &format!("git log -1 --format=%s ax/t; git log -1 --format=%s {branch}")),
        "third\nreworded"
    );
}

#[test]
fn nothing_is_written_through_a_link_or_where_git_looks_for_hooks_and_settings() {
    let rig = repository_with(
        "mkdir docs hooks scripts ../outside; for f in docs/a hooks/pre-push scripts/check note; do echo old > $f; done
        git config core.hooksPath hooks; git config include.path ../team.gitconfig; ln -s ../scripts/check hooks/pre-rebase",
    );
    let script = "mkdir -p .git/hooks sub/.git .GIT
        for f in docs/a docs/b note hooks/pre-push hooks/post-merge scripts/check team.gitconfig .git/hooks/pre-commit \
            sub/.git/config .GIT/config fine; do echo '# new' > $f; done; git config alias.x status";
    task(&rig, "t", script);
    sh(&rig.work(), "mv docs/a note ../outside; rmdir docs; ln -s ../outside docs; ln -s ../outside/note note");
    let guarded = "cat ../outside/* hooks/* scripts/* .git/config; ls ../outside hooks .git/hooks";
    let before = sh(&rig.work(), guarded);
    let done = rig.run(&["pull", "t"]);
    assert_eq!((done.code, done.out.matches("skipped").count()), (1, 6), "{done:?}");
    assert_eq!((sh(&rig.work(), guarded), read(&rig, "fine")), (before, "# new\n".into()));
    assert!(["sub", ".GIT", "team.gitconfig"].iter().all(|path| !rig.work().join(path).exists()));

    sh(&rig.work(), "rm docs; mkdir docs; echo old > docs/a");
    assert!(rig.run(&["pull", "t"]).out.starts_with("modified  docs/a\nadded     docs/b"));
}

#[test]
fn another_folder_has_to_be_named() {
    let rig = Rig::new();
    rig.write("one/f", "1");
    rig.write("two/f", "1");
    rig.ax(&["run", "--name", "t", "--dir", "one", "--", "sh", "-c", "echo 2 > f"]);
    let elsewhere =
        crate::rig::finish(rig.command(&["pull", "t"]).current_dir(rig.work().join("two")).spawn().unwrap());
    assert!(elsewhere.code == 1 && elsewhere.err.contains("--dir") && read(&rig, "two/f") == "1", "{elsewhere:?}");
    for folder in ["two", "one"] {
        assert_eq!(rig.ax(&["pull", "t", "--dir", folder]), "modified  f");
    }
}

#[test]
fn the_next_turn_sees_the_users_edits_and_the_next_pull_only_the_agents() {
    for mut rig in Rig::for_each_user() {
        let mut answers = Vec::new();
        for command in ["sed -i s/1/agent/ f; echo a > a", "xargs < f; ls; echo b > b", "cat b"] {
            answers.extend([Answer::bash(command), Answer::text("done")]);
        }
        let model = give_model(&mut rig, answers);
        sh(&rig.work(), "seq 5 > f; echo > old");
        assert!(
            rig.run(&exec("one")).err.contains("The agent changed a, f.\nBring that home with: ax pull conversation/c")
        );
        sh(&rig.work(), "sed -i s/5/user/ f; rm old; echo > new");
        rig.crash();
        assert!(rig.run(&exec("two")).err.starts_with("Sent your changes to old, f, new."));
        let seen = || model.requests().pop().unwrap().tool_results.pop().unwrap().text;
        assert_eq!(seen(), "agent 2 3 4 user\na\nf\nnew\n");

        rig.write("b", "mine");
        assert!(rig.run(&exec("three")).err.contains("Your changes to b conflict"));
        assert_eq!(seen(), "b\n");
        std::fs::remove_file(rig.work().join("b")).unwrap();
        assert_eq!(rig.ax(&["pull", CONVERSATION]), "added     a\nadded     b\nmodified  f");
        assert_eq!(sh(&rig.work(), "xargs < f"), "agent 2 3 4 user");

        rig.write("../export", rig.ax(&["export", CONVERSATION, "--files"]) + "\n");
        rig.ax(&["import", "../export", "--name", "copy"]);
        assert!(changed(&rig, &["conversation/copy", "--unpulled"]).is_empty());
    }
}
