//! Runs in images.

use std::net::TcpListener;

use ax_scripted::registry::{Layer, Registry, TestImage};
use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{create, outcome};
use crate::rig::{Rig, until};

fn edition(text: &str) -> TestImage {
    TestImage::busybox().layer(Layer::new().file("etc/edition", text))
}

#[test]
fn an_images_settings_apply_and_its_root_is_each_tasks_own() {
    let registry = Registry::start();
    let script = "echo $A $B $(pwd) $(cat /etc/edition); echo changed > /etc/edition";
    let image = edition("one").env(&["PATH=/bin", "A=image", "B=image"]).entrypoint(&["sh", "-c"]).cmd(&[script]);
    let reference = registry.push("agent:1", &image.working_dir("/not/there"));
    for rig in Rig::for_each_user() {
        for _ in 0..2 {
            assert_eq!(rig.ax(&["run", "--image", &reference, "--env", "B=task"]), "image task /not/there one");
        }
        rig.write("a", "");
        assert_eq!(rig.ax(&["run", "--image", &reference, "--dir", ".", "--", "pwd"]), "/workspace");
    }
}

#[test]
fn a_sandbox_gets_the_images_user_owners_links_and_pipes() {
    let accounts = Layer::new().file("etc/passwd", "root:x:0:0::/root:/bin/sh\nwww:x:33:44::/srv:/bin/sh\n");
    let lower = accounts.folder("usr/lib", 0o755).symlink("lib", "usr/lib").file("workspace/old", "");
    let lower = lower.owner(33, 44).folder("srv", 0o750).setuid("srv/su", "").pipe("srv/pipe");
    let upper = Layer::new().hard_link("srv/same", "srv/su").file("lib/new", "").file(".wh.workspace", "");
    let image =
        TestImage::busybox().layer(lower).layer(upper).edit_config(|config| config["config"]["User"] = "www".into());
    let script = "test /srv/su -ef /srv/same; test -p /srv/pipe; test -L /lib; test -f /usr/lib/new; test ! -e old
        echo $HOME $(pwd) $(stat -c %a /srv /srv/su); id -u; stat -c %u:%g /srv /srv/su";
    for (index, rig) in Rig::for_each_user().iter().enumerate() {
        let image = image.write_layout(&rig.work().join("layout"), "1");
        let out = rig.ax(&["run", "--image", &image, "--", "sh", "-ec", script]);
        let (files, ids) = out.split_once('\n').unwrap();
        assert_eq!(files, "/srv /workspace 750 4755");
        // An ordinary user's server may have only one id.
        assert!(ids == "33\n33:44\n33:44" || index > 0 || !rustix::process::geteuid().is_root(), "{ids}");
    }
}

#[test]
fn many_tasks_share_one_pull() {
    let (rig, registry, image) = (Rig::new(), Registry::start(), edition("one"));
    let reference = registry.push("agent:1", &image);
    let clients: Vec<_> = (0..8).map(|_| rig.spawn(&["run", "--image", &reference, "--", "true"])).collect();
    assert!(clients.into_iter().all(|client| crate::rig::finish(client).code == 0));
    assert_eq!(registry.blob_requests(), image.blobs().len());
}

#[test]
fn a_task_keeps_its_image_when_the_tag_moves_and_the_server_crashes() {
    let (rig, registry, image) = (Rig::new(), Registry::start(), edition("one"));
    let reference = registry.push("agent:1", &image);
    rig.ax(&["run", "-d", "--name", "t", "--image", &reference, "--", "sh", "-c", "cat /etc/edition; sleep 1000"]);
    rig.until_printed("t", "one");
    registry.push("agent:1", &edition("two"));
    rig.crash();
    rig.until_printed("t", "oneone");
    assert_eq!(rig.events("t", "prepared")[0]["image"], image.digest());
    assert_eq!(rig.ax(&["run", "--image", &reference, "--", "cat", "/etc/edition"]), "two");
}

#[test]
fn a_pull_that_fails_is_named_and_one_that_hangs_can_be_cancelled() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let done = rig.run(&["run", "--name", "lost", "--image", &format!("{}/absent:1", registry.address())]);
    assert!(done.code == 125 && done.err.contains("ImagePullFailed") && done.err.contains("absent:1"), "{done:?}");
    assert!(rig.refused(&["run", "--image", "Upper/Case"]).contains("lower case"));

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    rig.ax(&["run", "-d", "--name", "slow", "--image", &format!("{}/a", silent.local_addr().unwrap())]);
    until(|| (rig.status("slow")["reason"] == "PullingImage").then_some(()));
    rig.ax(&["cancel", "slow"]);
    assert_eq!(rig.status("slow")["reason"], "Cancelled");
}

#[test]
fn other_users_get_no_host_path_and_only_the_private_registries_that_are_open() {
    let (mut rig, open, closed) = (Rig::new(), Registry::start(), Registry::start());
    rig.configure(&format!("sandbox: {{open_registries: [\"{}\"]}}", open.address()));
    let (address, image) = (rig.serve(), edition("one"));
    let run = |image: &str| rig.run(&["--server", &address, "run", "--image", image, "--", "cat", "/etc/edition"]);
    assert_eq!(run(&open.push("agent:1", &image)).out, "one");
    assert!(run(&closed.push("agent:1", &image)).err.contains("ImagePullFailed"));
    assert!(run(&image.write_layout(&rig.work().join("layout"), "1")).err.contains("owner"));
    assert_eq!(rig.ax(&["run", "--image", "oci:./layout:1", "--", "cat", "/etc/edition"]), "one");
}

#[test]
fn a_conversations_tools_run_in_its_image() {
    let mut rig = Rig::new();
    let reference = edition("one").write_layout(&rig.folder.path().join("layout"), "1");
    let model = ModelServer::script(vec![Answer::bash("cat /etc/edition"), Answer::text("done")]);
    rig.env.extend(model.env(Provider::Anthropic));
    rig.ax(&["exec", "--conversation", "c", "--yes", "--image", &reference, "--input", "go"]);
    assert_eq!(rig.events("conversation/c", "tool_finished")[0]["output"], "one");
    assert_eq!(rig.events("conversation/c", "prepared").len(), 1);
}

#[test]
fn an_images_own_runner_is_pid_1_and_is_asked_to_stop() {
    let rig = Rig::new();
    let runner = "#!/bin/sh\ntrap 'exit 3' TERM; echo \"pid $$\"; echo \"$AX_TASK_YAML\" | grep for-the-runner
        sleep 1000 & wait";
    let image = TestImage::busybox().layer(Layer::new().executable("runner", runner));
    let image = image.write_layout(&rig.work().join("layout"), "1");
    let spec = json!({"image": image, "command": ["for-the-runner"], "sandbox": {"runner": "/runner"}});
    create(&rig, None, "t", spec);
    rig.until_printed("t", "for-the-runner");
    assert!(rig.ax(&["logs", "t"]).starts_with("pid 1\n"));
    rig.ax(&["cancel", "t"]);
    assert_eq!(outcome(&rig, "t")["exitCode"], 3);
}

#[test]
fn a_workspace_lends_its_image_and_the_command_reads_its_workspaces() {
    let rig = Rig::new();
    edition("one").write_layout(&rig.work().join("deploy/layout"), "1");
    let manifests = r#"
kind: Task
metadata: {name: t}
spec:
  workspaces: [{name: second}, {name: first}]
  command:
    - sh
    - -c
    - wget -qO- $AX_METADATA_URL/metadata/v1alpha1/ax/workspaces > /tmp/served;
      printf %s "$AX_WORKSPACES_YAML" | cmp - /tmp/served && grep -e '^---' -e '^  name' /tmp/served; cat /etc/edition a
---
{kind: Workspace, metadata: {name: first}}
---
{kind: Workspace, metadata: {name: second}, spec: {image: "oci:layout:1", files: [{path: a, content: " file"}]}}
"#;
    rig.ax(&["apply", "--wait", "-f", rig.write("deploy/all.yaml", manifests).to_str().unwrap()]);
    assert_eq!(rig.ax(&["logs", "t"]), "  name: second\n---\n  name: first\none file");
}

#[test]
fn changes_to_the_root_outlast_a_suspend() {
    let layer = Layer::new().file("srv/gone", "").file("srv/stays", "").file("opt/old", "").file("var/dir/a", "");
    let script = "if [ ! -e /srv/new ]; then
            rm -r /srv/gone /opt /var/dir; mkdir /opt; echo written > /srv/new; touch /opt/fresh /opt/.wh.plain
            echo ready; sleep 1000
        fi; find /opt /srv /var | sort | xargs; grep -c localhost.ip6 /etc/hosts";
    for rig in Rig::for_each_user() {
        let image = TestImage::busybox().layer(layer.clone()).write_layout(&rig.work().join("layout"), "1");
        rig.ax(&["run", "-d", "--name", "t", "--image", &image, "--", "sh", "-c", script]);
        rig.until_printed("t", "ready");
        rig.ax(&["suspend", "t"]);
        until(|| (rig.status("t")["phase"] == "Suspended").then_some(()));
        rig.ax(&["resume", "t"]);
        rig.ax(&["wait", "t"]);
        assert_eq!(rig.ax(&["logs", "t"]), "ready\n/opt /opt/.wh.plain /opt/fresh /srv /srv/new /srv/stays /var\n1");
        rig.ax(&["cp", "task/t:/srv", "."]);
        assert_eq!(std::fs::read_dir(rig.work().join("srv")).unwrap().count(), 2);
        assert_eq!(std::fs::read_to_string(rig.work().join("srv/new")).unwrap(), "written\n");
        assert!(rig.refused(&["cp", "task/t:/srv/gone", "."]).contains("has no file"));
    }
}
