//! `setup.commands`.

use ax_scripted::registry::{Layer, Registry, TestImage};
use serde_json::json;

use super::{bound, printed, run, steps, until_no_snapshots, workspace};
use crate::egress::web::Web;
use crate::manifests::{apply, manifest, task};
use crate::rig::{Rig, finish, is_running, until};

#[test]
fn setup_runs_once_with_its_own_gateway_and_never_over_an_agents_work() {
    let Web { rig, site, a, b, .. } = &Web::new();
    let commands = [
        format!("curl -s https://{a}/setup > a; echo >> a"),
        format!("! curl -s https://{b}/; echo tool > ~/b; echo \"[$CASE]\""),
    ];
    workspace(rig, json!({"setup": {"commands": commands, "gateway": {"name": "g"}}}));
    let script = format!("echo work >> a; cat a ~/b; curl -s https://{a}/task; test $(wc -l < a) = 3");
    let spec =
        json!({"workspaces": [{"name": "w"}], "allow": [b], "retry": {"maxRetries": 1, "initialBackoff": "1ms"}});
    apply(rig, &[], &[task("t", &script, spec)]);
    until(|| (rig.status("t")["reason"] == "GatewayMissing").then_some(()));
    apply(
        rig,
        &[],
        &[manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [{"host": "a.site.test"}]}}}))],
    );
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "hello\nwork\ntool\nhello\nwork\nwork\ntool");
    assert_eq!(run(rig, &["--env", "CASE=2"], "cat a").out, "hello");
    assert_eq!(site.lines(), ["GET /setup"]);
    let step = &steps(rig, "setup")[0];
    assert!(rig.ax(&["logs", step]).ends_with("\n[]") && rig.ax(&["describe", "workspace/w"]).contains(step));

    // Without a Gateway of its own it has the Task's rules. Deleting a step has it done again.
    workspace(rig, json!({"setup": {"commands": [format!("curl -s https://{b}/again > a")]}}));
    for _ in 0..2 {
        rig.ax(&["delete", "tasks", "-l", "ax.io/workspace=w"]);
        assert_eq!(run(rig, &["--allow", b], "cat a").out, "hello");
    }
    assert_eq!(site.lines()[1..], ["GET /again"; 2]);
}

#[test]
fn a_failed_setup_fails_all_that_waited_in_its_own_words_and_the_next_task_tries_again() {
    let Web { rig, site, a, b, .. } = &Web::new();
    let commands = [format!("curl -s https://{b}/; curl -fsS https://{a}/files/x"), "echo never".into()];
    workspace(rig, json!({"setup": {"commands": commands}}));
    let tasks = ["a", "b"].map(|name| task(name, "true", json!({"workspaces": [{"name": "w"}], "allow": [a]})));
    apply(rig, &[], &tasks);
    assert!(rig.run(&["wait", "--all"]).out.starts_with("0 completed, 2 failed\nWorkspaceFailed (2)"));
    let status = rig.status("b");
    let why = status["message"].as_str().unwrap();
    for words in ["curl: (22)", "exit code 22 from: curl", "no rule allows it", &steps(rig, "setup")[0]] {
        assert!(why.contains(words) && !why.contains("never"), "{why}");
    }
    assert!(
        status["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .any(|one| one["type"] == "WorkspaceReady" && one["status"] == "False")
    );
    site.put("x", "there\n");
    let done = run(rig, &["--allow", a], "true");
    assert!(done.code == 0 && done.err.contains("\n  there\n"), "{done:?}");
}

#[test]
fn a_setup_that_was_cut_off_starts_over_on_clean_files() {
    let Web { rig, site, a, .. } = &Web::new();
    let wait = format!("echo half >> a; echo begun; until curl -fs https://{a}/files/go; do sleep 0.1; done");
    workspace(rig, json!({"setup": {"commands": [wait]}}));
    rig.ax(&["run", "-d", "--name", "t", "--allow", a, "-w", "w", "--", "cat", "a"]);
    let step = until(|| steps(rig, "setup").pop());
    let begun = |times| until(|| (rig.ax(&["logs", &step]).matches("\nbegun").count() == times).then_some(()));
    begun(1);
    let status = rig.status("t");
    assert!(status["reason"] == "Preparing" && status["message"].as_str().unwrap().contains(&step), "{status}");
    rig.crash();
    begun(2);
    rig.ax(&["daemon", "stop"]);
    begun(3);
    site.put("go", "");
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "half");
}

#[test]
fn a_step_stops_when_nobody_waits_for_it_or_its_workspace_goes() {
    let (rig, marker) = (&Rig::new(), format!("setup-{}", std::process::id()));
    workspace(
        rig,
        json!({"files": [{"path": "a"}], "setup": {"commands": [format!("echo begun; sleep 1000; echo {marker}")]}}),
    );
    let running = || {
        until(|| {
            steps(rig, "setup").pop().filter(|step| {
                rig.run(&["logs", step]).out.ends_with("\nbegun") && rig.status(step)["phase"] == "Running"
            })
        })
    };
    apply(rig, &[], &["a", "b"].map(|name| task(name, "true", bound())));
    let step = running();
    rig.ax(&["cancel", "a"]);
    rig.ax(&["suspend", "b"]);
    assert!(rig.run(&["wait", &step]).out.contains("Cancelled") && !is_running(&marker));

    // Cancelling the step itself fails those who wait.
    let client = rig.spawn(&["run", "-w", "w", "--", "true"]);
    rig.ax(&["cancel", &running()]);
    assert!(finish(client).err.contains("running its setup commands was cancelled"));

    rig.ax(&["resume", "b"]);
    running();
    rig.ax(&["delete", "workspace/w"]);
    until(|| (rig.status("b")["reason"] == "WorkspaceMissing").then_some(()));
    assert!(steps(rig, "").is_empty() && !is_running(&marker));
    until_no_snapshots(rig);
    assert!(run(rig, &[], "true").err.contains("workspace \"w\" not found"));
}

#[test]
fn what_setup_installs_in_an_image_stays_with_that_image_and_is_done_again_when_the_tag_moves() {
    let (rig, registry) = (&Rig::new(), Registry::start());
    let edition = |text| TestImage::busybox().layer(Layer::new().file("etc/edition", text));
    let image = registry.push("agent:1", &edition("one"));
    workspace(
        rig,
        json!({"image": image, "setup": {"commands": ["echo installed in $(cat /etc/edition) > /etc/tool"]}}),
    );
    assert_eq!(printed(rig, "cat /etc/tool /etc/edition; rm /etc/tool"), "installed in one\none");
    assert_eq!(printed(rig, "cat /etc/tool"), "installed in one");
    registry.push("agent:1", &edition("two"));
    // A server remembers a tag for a minute.
    rig.ax(&["daemon", "stop"]);
    assert_eq!(printed(rig, "cat /etc/tool /etc/edition"), "installed in two\ntwo");
    assert_eq!(steps(rig, "setup").len(), 2);
}

#[test]
fn setup_finds_the_programs_that_a_mount_puts_on_the_path() {
    let rig = &Rig::new();
    super::host(rig, "python3 -m venv --without-pip venv");
    workspace(rig, json!({"setup": {"commands": ["command -v python > found"]}}));
    assert!(run(rig, &["--mount", "venv"], "cat found").out.ends_with("/venv/bin/python"));
}

#[test]
fn a_workspace_keeps_only_its_newest_steps() {
    let rig = &Rig::new();
    for number in 0..10 {
        workspace(rig, json!({"setup": {"commands": [format!("echo {number} > a")]}}));
        assert_eq!(printed(rig, "cat a"), number.to_string());
    }
    let kept = until(|| Some(steps(rig, "setup")).filter(|kept| kept.len() == 8));
    assert_eq!(rig.ax(&["logs", &kept[0]]), "+ echo 2 > a");
}
