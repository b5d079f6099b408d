//! Git works in the sandbox whatever kind of repository the folder is, and the agent's commits come back.

use super::{GIT, give_home, repository_with, sh, task};
use crate::rig::Rig;

const COMMIT: &str =
    "git fsck --no-dangling; git status --short; git log --format=%s | xargs; echo 2 > f; git commit -qam agent";

/// A rig whose `work` is what `script` makes of the repository `origin` beside it.
fn derived(script: &str) -> Rig {
    let rig = Rig::new();
    let origin = "git init -qb main origin; cd origin; echo 1 > f; git add f; git commit -qm first; cd ..";
    sh(rig.folder.path(), &format!("rmdir work; {origin}; {script}"));
    rig
}

#[test]
fn a_worktree_a_submodule_and_a_shared_clone_have_their_history_and_get_the_agents_commits() {
    for script in [
        "git -C origin worktree add -q ../work; echo staged > origin/other; git -C origin add other",
        "git clone -q --bare origin bare; git -C bare worktree add -q ../work",
        "git clone -q --shared -c commit.gpgSign=true origin work",
        "git clone -q --shared origin middle; git -C origin gc -q; git -C middle worktree add -q --detach ../work",
        "git clone -q --separate-git-dir=store origin work",
        "git init -q super; git -C super -c protocol.file.allow=always submodule -q add ../origin sub; ln -s super/sub work",
    ] {
        let rig = derived(script);
        task(&rig, "t", COMMIT);
        assert_eq!(rig.ax(&["logs", "t"]), "first", "{script}");
        assert_eq!(rig.ax(&["pull", "t"]), "modified  f\nbranch    ax/t", "{script}");
        let adopt = "git reset -q ax/t; git fsck --no-dangling; git status --short; git log --format=%s | xargs";
        assert_eq!(sh(&rig.work(), adopt), "agent first", "{script}");
    }
}

#[test]
fn a_shared_clone_brings_only_the_objects_that_it_uses() {
    let rig = derived("git clone -q --shared origin work");
    let private = sh(&rig.work(), "echo private | git -C ../origin hash-object -w --stdin");
    task(&rig, "t", &format!("git cat-file -e {private} || git show HEAD:f"));
    assert_eq!(rig.ax(&["logs", "t"]), "1");
}

#[test]
fn a_stray_git_file_does_not_bring_the_repository_that_it_names() {
    let rig = derived("mkdir -p work/stray; echo gitdir: $PWD/origin/.git > work/stray/.git");
    let done = rig.run(&["run", "--dir", ".", "--", "git", "-C", "stray", "log"]);
    assert!(done.code != 0 && done.err.contains("git worktree repair"), "{done:?}");
}

#[test]
fn no_token_in_git_settings_or_logs_reaches_the_sandbox() {
    let rig = repository_with(
        "echo 1 > f; git config user.name 'N \"n\" \\ #'; git remote add origin https://me:SECRET@example.com/a.git
        git config http.https://example.com/.extraheader 'AUTHORIZATION: basic SECRET'; git config github.token SECRET
        git config url.https://SECRET@example.com/.insteadOf x:; git config remote.origin.pushurl 'https://example.com/a?t=SECRET'
        git config credential.helper '!echo password=SECRET'; echo SECRET | tee .git/credentials .git/config.bak > .git/FETCH_HEAD",
    );
    sh(
        &rig.work(),
        "GIT_REFLOG_ACTION='pull https://SECRET@example.com/a.git' git commit -q --allow-empty -m second
        git init -q inner; git -C inner remote add origin https://SECRET@example.com/b.git; git worktree add -q tree",
    );
    let look = "! grep -r SECRET .; command git config user.name; git remote get-url origin; git reflog | wc -l";
    task(&rig, "t", look);
    assert_eq!(rig.ax(&["logs", "t"]), "N \"n\" \\ #\nhttps://example.com/a.git\n2");
}

#[test]
fn what_git_ignores_is_left_out_and_nothing_else() {
    let mut rig = repository_with(r"printf '{a,b}.txt\n{{cookie}}/\n!wanted.global\n' > .gitignore");
    let home = give_home(&mut rig, &[]);
    sh(&rig.work(), "mkdir -p .git/info ../user/.config/git; echo '*.local' > .git/info/exclude");
    sh(
        &rig.work(),
        "echo '*.global' | tee ../user/.config/git/ignore > ../user/named; echo '*.named' >> ../user/named",
    );
    for path in
        ["a.txt", "{a,b}.txt", "{{cookie}}/x", "x.local", "sub/y.local", "sub/y.global", "wanted.global", "sub/z.named"]
    {
        rig.write(path, "");
    }
    let list = "find . -type f ! -path './.git*' | cut -c3- | sort | xargs";
    let by_git = format!("HOME={home} git ls-files --others --exclude-standard | sort | xargs");
    for (setting, expected) in [
        ("true", "a.txt sub/z.named wanted.global"),
        ("git config --global core.excludesFile '~/named'", "a.txt wanted.global"),
    ] {
        sh(&rig.work(), &format!("export HOME={home}; {setting}"));
        assert_eq!([rig.ax(&["run", "--dir", ".", "--", "sh", "-c", list]), sh(&rig.work(), &by_git)], [expected; 2]);
    }
    assert_eq!(rig.ax(&["run", "--dir", "sub", "--", "sh", "-c", &format!("{GIT}; ls")]), "");
}

#[test]
fn commits_come_back_into_a_shallow_clone_and_a_reftable_repository() {
    for script in [
        "git -C origin commit -q --allow-empty -m second; git clone -q --depth 1 file://$PWD/origin work",
        "git clone -q --ref-format=reftable origin work",
    ] {
        let rig = derived(script);
        task(&rig, "t", COMMIT);
        assert_eq!(rig.ax(&["pull", "t"]), "modified  f\nbranch    ax/t", "{script}");
    }
}

#[test]
fn the_agents_commits_hold_lfs_pointers_and_the_large_files_come_along() {
    let rig = repository_with("git lfs install --local; git lfs track '*.bin'; seq 1000 | tee old.bin > kept.bin");
    let script = "git status --short; rm kept.bin; git checkout -q .; wc -l < kept.bin
        seq 2000 > old.bin; seq 3000 > new.bin; git add -A; git commit -qm second; seq 5 > new.bin";
    task(&rig, "t", script);
    assert_eq!(rig.ax(&["logs", "t"]), "1000");
    assert_eq!(rig.ax(&["pull", "t"]), "added     new.bin\nmodified  old.bin\nbranch    ax/t");
    assert_eq!(sh(&rig.work(), "git show ax/t:kept.bin ax/t:old.bin ax/t:new.bin | grep -c ^oid"), "3");
    let check = "git reset -q --hard ax/t; git lfs fsck; git status --short; cat kept.bin old.bin new.bin | wc -l";
    assert_eq!(sh(&rig.work(), check), "Git LFS fsck OK\n6000");
}

#[test]
fn a_pull_writes_no_hook_of_a_submodule() {
    let rig = derived(
        "git init -q work; cd work; git -c protocol.file.allow=always submodule -q add ../origin sub
        git -C sub config core.hooksPath hooks",
    );
    task(&rig, "t", "mkdir sub/hooks; echo 2 | tee sub/f > sub/hooks/pre-commit");
    let done = rig.run(&["pull", "t"]);
    assert!(done.out.starts_with("modified  sub/f\nskipped") && !rig.work().join("sub/hooks").exists(), "{done:?}");
}
