//! Clones.

use serde_json::json;

use super::{bound, clones, host, printed, run, serve_app, steps, until_no_snapshots, workspace};
use crate::egress::web::Web;
use crate::manifests::{apply, contents, manifest, task, try_apply};
use crate::rig::{Rig, until};

const TOKEN: &str = "s3cret-t0ken";
/// Of `git:` and the token.
const ENCODED: &str = "Z2l0OnMzY3JldC10MGtlbg==";

#[test]
fn a_private_repository_is_cloned_once_and_its_credential_is_in_no_sandbox_or_snapshot() {
    let web = &Web::new();
    let (rig, url) = (&web.rig, serve_app(web, &format!("Basic {ENCODED}")));
    let echo = format!("curl -si https://{}/echo | tee echoed; env > env; cat /proc/*/environ > environs; true", web.a);
    let setup = json!({"gateway": {"name": "g"}, "commands": [echo]});
    workspace(rig, json!({"git": [{"repo": url, "dir": "."}], "setup": setup}));
    apply(rig, &[], &[manifest("Gateway", "g", json!({}))]);
    let refused = run(rig, &[], "true").err;
    assert!(refused.contains("fatal: could not read Username") && refused.contains("setup Gateway"), "{refused}");

    let header = json!({"name": "Authorization", "username": "git", "secretKeyRef": {"name": "s", "key": "k"}});
    let rule = json!({"host": "a.site.test", "port": web.site.port, "headers": [header]});
    let gateway = manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}));
    let mut all = vec![gateway, manifest("Secret", "s", json!({"k": TOKEN}))];
    for number in 0..20 {
        let mut spec = bound();
        spec["env"] = json!([{"name": "CASE", "value": number.to_string()}]);
        all.push(task(&format!("t{number}"), "cat a echoed; ! git fetch", spec));
    }
    apply(rig, &["--wait"], &all);
    assert_eq!((clones(web), web.site.lines().iter().filter(|line| *line == "GET /echo").count()), (1, 1));
    let output = rig.ax(&["logs", "t7"]);
    assert!(output.starts_with("two\n") && output.contains("Basic ****"), "{output}");
    assert_eq!(rig.json(&["get", "tasks"])["items"].as_array().unwrap().len(), 21);
    let reached = rig.events(&steps(rig, "clone")[0], "egress");
    assert!(reached.iter().any(|event| event["verdict"] == "allowed" && event["path"] == "/git/app/git-upload-pack"));

    rig.ax(&["cp", "t7:.", "out/"]);
    rig.ax(&["cp", "-l", "ax.io/workspace=w", ".", "out/steps"]);
    let kept = [contents(&rig.work().join("out")), contents(&rig.home())].concat();
    assert!(kept.iter().any(|file| String::from_utf8_lossy(file).contains("GIT_SSL_CAINFO")));
    for file in kept.iter().map(|file| String::from_utf8_lossy(file)) {
        assert!(!file.contains(TOKEN) && !file.contains(ENCODED));
    }

    rig.ax(&["delete", "tasks", "--all"]);
    rig.ax(&["delete", "workspace/w"]);
    assert_eq!(steps(rig, ""), [""; 0]);
    until_no_snapshots(rig);
}

#[test]
fn a_new_task_gets_the_branch_as_it_is_now_and_a_commit_is_cloned_once() {
    let web = &Web::new();
    let (rig, url) = (&web.rig, serve_app(web, ""));
    workspace(rig, json!({"git": [{"repo": url}], "files": [{"path": "app/b", "content": "over"}]}));
    let first = run(rig, &["--name", "first"], "cd app; cat a; git status -sb");
    assert_eq!(first.out, "two\n## trunk...origin/trunk\n?? b", "{first:?}");
    let commit = host(rig, "git -C app rev-parse HEAD");
    assert!(first.err.contains("[ax: workspace/w: cloning https://") && first.err.contains(&commit), "{first:?}");
    assert!(rig.ax(&["describe", "first"]).contains(&format!("{url} at {commit}")));
    rig.ax(&["daemon", "stop"]);
    let second = run(rig, &[], "cat app/a");
    assert_eq!((second.out.as_str(), clones(web)), ("two", 1));
    assert!(!second.err.contains("cloning"), "{second:?}");
    host(rig, "cd app; commit three");
    assert_eq!((printed(rig, "cat app/a").as_str(), clones(web), steps(rig, "resolve").len()), ("three", 2, 1));
}

#[test]
fn work_on_a_repository_in_a_folder_of_the_workspace_is_pulled_into_ones_own_clone() {
    let rig = &Rig::new();
    host(rig, "git init -qb trunk app; cd app; commit one");
    workspace(rig, json!({"git": [{"repo": rig.work().join("app")}]}));
    assert_eq!(run(rig, &["--name", "t"], "echo two > app/a; touch beside").code, 0);
    let pull = |folder| rig.run(&["pull", "t", "--dir", "app", "--workspace", folder]);
    assert!(pull("/workspace/w/ap").err.contains("has no folder"));
    assert_eq!(pull("/workspace/w/app").code, 0);
    assert_eq!(host(rig, "cd app; cat a; git status --short"), "two\n M a");
}

#[test]
fn a_branch_a_tag_or_a_commit_is_checked_out_to_its_depth() {
    let web = &Web::new();
    let (rig, url) = (&web.rig, serve_app(web, ""));
    let tag = "git -c user.name=a -c user.email=a@b.test tag -am v1 v1";
    let second = host(
        rig,
        &format!(
            "cd app; {tag}; git rev-parse HEAD; git checkout -qb 'a/$b'; commit side; git checkout -q trunk; commit three"
        ),
    );
    let git = [("a/$b", 0), ("v1", 1), (&second, 0), (&second[..8], 1), ("trunk", 2)];
    let git = git
        .iter()
        .zip(0..)
        .map(|((name, depth), dir)| json!({"repo": url, "ref": name, "depth": depth, "dir": format!("x/{dir}")}));
    workspace(rig, json!({"git": Vec::from_iter(git)}));
    let show = "for d in x/*; do (cd $d; echo $(cat a) $(git rev-list --count HEAD) $(git tag) $(git branch --show-current)); done";
    assert_eq!(printed(rig, show), "side 3 v1 a/$b\ntwo 1 v1\ntwo 2 v1\ntwo 1 v1\nthree 2 v1 trunk");

    for (git, words) in [
        (json!({"repo": url, "branch": "absent"}), "couldn't find remote ref absent"),
        (json!({"repo": url, "branch": "0123abc"}), "has no commit 0123abc"),
        (json!({"repo": format!("{url}2")}), "fatal: repository"),
        (json!({"repo": "nowhere"}), "nowhere is not a git repository"),
    ] {
        workspace(rig, json!({"git": [git]}));
        let done = run(rig, &[], "echo ran");
        assert!(done.code == 125 && done.out.is_empty(), "{done:?}");
        assert!(
            done.err.split_once("WorkspaceFailed: workspace/w: ").is_some_and(|(_, why)| why.contains(words)),
            "{done:?}"
        );
    }
    let leaky = try_apply(
        rig,
        &[],
        &[manifest("Workspace", "w", json!({"git": [{"repo": "https://me:t0ken@a.site.test/b"}]}))],
    );
    assert!(leaky.code == 1 && leaky.err.contains("Secret") && !leaky.err.contains("t0ken"), "{leaky:?}");
}

#[test]
fn the_owner_clones_what_a_local_repository_or_worktree_has_committed() {
    for rig in &Rig::for_each_user() {
        host(
            rig,
            "git init -qb main app; cd app; commit one; git worktree add -qb side ../linked; echo dirty > a; cd ../linked; commit side",
        );
        workspace(
            rig,
            json!({"git": [{"repo": "./app"}, {"repo": format!("file://{}/linked", rig.work().display()), "depth": 1}]}),
        );
        assert_eq!(printed(rig, "cat app/a linked/a; git -C linked rev-list --count HEAD"), "one\nside\n1");
    }
}

#[test]
fn nobody_else_gets_the_owners_clone_a_private_network_or_a_folder() {
    let web = &Web::new();
    let (rig, url) = (&web.rig, serve_app(web, ""));
    let remote = ["--server", &rig.serve()];
    let commit = host(rig, "git -C app rev-parse HEAD");
    let spec = json!({"git": [{"repo": url, "dir": ".", "branch": commit}]});
    workspace(rig, spec.clone());
    rig.ax(&["run", "--name", "mine", "-w", "w", "--", "true"]);
    for hidden in ["mine", &steps(rig, "clone")[0]] {
        assert!(rig.refused(&[&["logs", hidden], &remote[..]].concat()).contains("only the server's owner"));
    }
    let theirs = run(rig, &remote, "cat a");
    assert!(theirs.code == 125 && theirs.err.contains("only the server's owner may name"), "{theirs:?}");
    for (name, spec) in [("w", json!({})), ("x", json!({"git": [{"repo": "./app"}]}))] {
        assert!(try_apply(rig, &remote, &[manifest("Workspace", name, spec)]).err.contains("only the server's owner"));
    }
    assert_eq!(clones(web), 1);

    // Another atespace makes its own.
    apply(rig, &["--wait"], &[manifest("Workspace", "other/w", spec.clone()), task("other/t", "true", bound())]);
    assert_eq!(clones(web), 2);

    // The owner's Task lends nothing to a Workspace that somebody else wrote.
    apply(rig, &remote, &[manifest("Workspace", "third/w", spec)]);
    assert!(run(rig, &["-a", "third"], "true").err.contains("only the server's owner may name"));
    apply(rig, &remote, &[manifest("Workspace", "third/w", json!({"setup": {"commands": ["true"]}}))]);
    assert!(run(rig, &["-a", "third", "--mount", "app"], "true").err.contains("apply it yourself"));
    assert_eq!((run(rig, &["-a", "third"], "true").code, clones(web)), (0, 2));
}

#[test]
fn a_clone_that_a_crash_cut_off_is_made_again_and_one_that_hangs_times_out() {
    let web = &Web::new();
    let (rig, url) = (&web.rig, serve_app(web, ""));
    let rule = json!({"host": "a.site.test", "methods": ["POST"], "approval": "required"});
    let gateway = |hosts| manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": hosts}}}));
    let git = json!([{"repo": url, "dir": ".", "branch": host(rig, "git -C app rev-parse HEAD")}]);
    workspace(rig, json!({"git": git, "setup": {"timeout": "300ms"}}));
    apply(rig, &[], &[gateway(json!([rule]))]);
    let late = run(rig, &["--gateway", "g"], "true").err;
    assert!(late.contains("timeout of 300ms; setup.timeout"), "{late}");

    workspace(rig, json!({"git": git, "setup": {"timeout": "5m"}}));
    rig.ax(&["run", "-d", "--name", "t", "--gateway", "g", "-w", "w", "--", "cat", "a"]);
    until(|| Some(rig.status(&steps(rig, "clone")[0])).filter(|status| status["reason"] == "AwaitingApproval"));
    rig.crash();
    apply(rig, &[], &[gateway(json!([]))]);
    rig.run(&["approve", "-d", &steps(rig, "clone")[0]]);
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "two");
}
