//! Sandboxes from the command line.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::egress::web::Web;
use crate::manifests::apply;
use crate::rig::{Rig, finish, until};

/// Runs a script that must succeed, and returns its output.
#[track_caller]
fn sh(rig: &Rig, sandbox: &str, script: &str) -> String {
    rig.ax(&["ssh", sandbox, "--", "sh", "-c", script])
}

fn last_command(rig: &Rig, sandbox: &str) -> String {
    rig.events(sandbox, "command_finished").pop().unwrap()["seq"].to_string()
}

#[test]
fn commands_are_logged_and_a_rewind_undoes_them() {
    let rig = Rig::new();
    assert_eq!(rig.ax(&["create", "sandbox", "box", "--env", "WORD=one"]), "sandbox.ax.io/box created");
    assert!(rig.refused(&["create", "sandbox", "box"]).contains("exists"));
    sh(&rig, "box", "echo $WORD | tee file");
    let first = last_command(&rig, "box");
    let done = rig.run_with_input(&["ssh", "sandbox/box", "--", "sh", "-c", "tee file; exit 3"], "two\n");
    assert_eq!((done.code, done.out.as_str()), (3, "two"));
    let second = last_command(&rig, "box");
    assert_eq!(rig.run(&["ssh", "box", "--timeout", "200ms", "--", "sleep", "1000"]).code, 124);

    let logs = rig.run(&["logs", "box"]);
    assert_eq!(logs.out, "one\ntwo");
    assert!(logs.err.contains("$ sh -c 'tee file; exit 3'\n[exit 3]\n$ sleep 1000\n[timed out]"), "{}", logs.err);
    assert_eq!(rig.ax(&["logs", "box", "--tail", "1"]), "two");
    assert!(rig.ax(&["logs", "box", "-o", "json"]).contains("command_finished"));
    assert!(rig.ax(&["events", "box"]).contains("sleep 1000"));

    assert_eq!(rig.ax(&["rewind", "box", "--to", &first]), format!("sandbox.ax.io/box rewound to {first}"));
    assert_eq!(sh(&rig, "box", "cat file"), "one");
    assert_eq!(rig.ax(&["ssh", "box", "--at", &second, "--", "cat", "file"]), "two");
    assert!(rig.refused(&["rewind", "box", "--to", "9999"]).contains("9999"));
    assert_eq!(rig.run(&["rewind", "task/box", "--to", "1"]).code, 2);
}

#[test]
fn files_go_in_and_out_and_into_forks_and_exports() {
    let rig = Rig::new();
    rig.write("app/a", "old\n");
    rig.write("note", "mine\n");
    rig.ax(&["create", "sandbox", "box", "--dir", "app"]);
    rig.ax(&["cp", "note", "box:~"]);
    sh(&rig, "box", "cp ~/note a");
    rig.ax(&["cp", "box:~/note", "back"]);
    assert_eq!(fs::read_to_string(rig.work().join("back")).unwrap(), "mine\n");
    rig.ax(&["cp", "box:~", "."]);
    assert!(!rig.work().join("~").exists());
    assert!(rig.ax(&["diff", "box"]).ends_with("-old\n+mine"));
    rig.ax(&["pull", "box", "--dir", "app"]);
    assert_eq!(fs::read_to_string(rig.work().join("app/a")).unwrap(), "mine\n");
    rig.ax(&["pull", "box", "--undo", "--dir", "app"]);

    let changes = ["-l", "try=a", "--env", "WORD=forked", "--copy", "app/a:extra"];
    assert_eq!(rig.ax(&[&["fork", "box", "--name", "try", "--count", "2"][..], &changes].concat()), "try-1\ntry-2");
    assert_eq!(sh(&rig, "try-2", "echo $WORD | tee a; cat ~/extra ~/note"), "forked\nold\nmine");
    assert!(rig.ax(&["diff", "try-1", "try-2"]).ends_with("-mine\n+forked"));
    rig.ax(&["cp", "-l", "try=a", "a", "out"]);
    assert_eq!(fs::read_to_string(rig.work().join("out/try-2/a")).unwrap(), "forked\n");
    assert_eq!(rig.run(&["fork", "box", "--input", "hello"]).code, 2);
    assert!(rig.refused(&["fork", "box", "--live", "--count", "2"]).contains("gvisor"));

    let export = rig.ax(&["export", "try-2", "--files"]);
    assert_eq!(
        rig.run_with_input(&["import", "-", "--name", "moved"], export + "\n").out,
        "sandbox.ax.io/moved imported"
    );
    assert_eq!(sh(&rig, "moved", "cat a"), "forked");
}

#[test]
fn a_sandbox_is_listed_controlled_and_awaited_like_other_runs() {
    let rig = Rig::new();
    rig.write("note", "mine\n");
    let spec = json!({"ttl": "1h", "copies": [{"path": "note", "to": "/home/agent/note"}]});
    let manifest =
        json!({"apiVersion": "ax.io/v1alpha1", "kind": "Sandbox", "metadata": {"name": "box"}, "spec": spec});
    rig.write("box.json", manifest.to_string());
    assert_eq!(rig.ax(&["apply", "-f", "box.json"]), "sandbox.ax.io/box created");
    assert_eq!(sh(&rig, "box", "cat ~/note"), "mine");
    for words in [&["get", "box"], &["get", "sandboxes"], &["get", "all"]] {
        let table = rig.ax(words);
        assert!(table.lines().count() == 2 && table.contains("EXPIRES") && table.contains("59m"), "{table}");
    }
    assert!(rig.ax(&["describe", "box"]).contains("Expires:"));
    assert_eq!(rig.ax(&["suspend", "box"]), "sandbox.ax.io/box suspended");
    assert_eq!(rig.ax(&["resume", "box"]), "sandbox.ax.io/box resumed");

    rig.ax(&["create", "sandbox", "other"]);
    assert!(rig.run(&["wait", "other", "--timeout", "10ms"]).out.contains("it has no ttl"));
    let followers =
        [&["watch", "box"][..], &["logs", "-f", "box"], &["wait", "box", "other"]].map(|words| rig.spawn(words));
    assert!(rig.ax(&["extend", "box", "--ttl", "100ms"]).starts_with("sandbox.ax.io/box extended until"));
    assert_eq!(rig.ax(&["cancel", "other"]), "sandbox.ax.io/other cancelled");
    let [watch, logs, wait] = followers.map(finish);
    assert!(watch.out.contains("Completed") && logs.out == "mine", "{watch:?} {logs:?}");
    assert!(wait.out.starts_with("1 completed, 1 failed"), "{wait:?}");
    assert_eq!(rig.run(&["ssh", "box", "--", "true"]).code, 125);

    rig.ax(&["run", "--name", "box", "--", "true"]);
    assert_eq!(rig.ax(&["get", "box", "-o", "name"]), "task/box");
    rig.ax(&["delete", "sandboxes", "--all"]);
    assert_eq!(rig.ax(&["get", "all", "-o", "name"]), "task/box");
}

#[test]
fn a_server_that_a_command_left_running_is_reached_through_a_forwarded_port() {
    let rig = Rig::new();
    rig.ax(&["create", "sandbox", "box"]);
    sh(&rig, "box", "echo served > page; setsid python3 -m http.server 8000 --bind 127.0.0.1 > /dev/null 2>&1 &");
    let (mut forward, mut line) = (rig.spawn(&["port-forward", "box", ":8000"]), String::new());
    BufReader::new(forward.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let address = line.trim_start_matches("http://").split(' ').next().unwrap();
    until(|| {
        let (mut connection, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        connection.write_all(b"GET /page HTTP/1.0\r\n\r\n").ok()?;
        connection.read_to_string(&mut answer).ok()?;
        answer.ends_with("served\n").then_some(())
    });
    forward.kill().unwrap();
    forward.wait().unwrap();
}

#[test]
fn a_named_snapshot_outlives_its_sandbox_and_starts_other_runs() {
    let rig = Rig::new();
    rig.ax(&["create", "sandbox", "box"]);
    sh(&rig, "box", "echo one > file");
    let first = last_command(&rig, "box");
    sh(&rig, "box", "echo two > file");
    assert_eq!(rig.ax(&["snapshot", "box", "early", "--at", &first]), "snapshot.ax.io/early created");
    assert_eq!(rig.json(&["snapshot", "sandbox", "box", "late", "-l", "a=b"])["metadata"]["labels"]["a"], "b");
    rig.ax(&["delete", "box"]);
    assert_eq!(rig.ax(&["get", "all", "-o", "name"]), "snapshot/early\nsnapshot/late");
    assert_eq!(rig.ax(&["run", "--snapshot", "early", "--", "cat", "file"]), "one");
    rig.ax(&["create", "sandbox", "next", "--snapshot", "late"]);
    assert_eq!(sh(&rig, "next", "cat file"), "two");
    assert!(rig.refused(&["create", "sandbox", "none", "--snapshot", "absent"]).contains("absent"));
}

#[test]
fn a_manifest_pauses_a_sandbox_and_changes_its_rules_and_no_process_is_lost() {
    let Web { rig, a, b, .. } = &Web::new();
    let set = |spec| {
        apply(
            rig,
            &[],
            &[json!({"apiVersion": "ax.io/v1alpha1", "kind": "Sandbox", "metadata": {"name": "box"}, "spec": spec})],
        );
    };
    set(json!({"allow": [a], "ttl": "1h"}));
    let pid = sh(rig, "sandbox/box", "setsid sleep 600 > /dev/null 2>&1 & echo $!");
    set(json!({"allow": [b], "ttl": "1h", "paused": true}));
    until(|| (rig.status("sandbox/box")["reason"] == "Paused").then_some(()));
    assert!(rig.status("sandbox/box")["expiresAt"].is_null());
    let script = format!("kill -0 {pid} && curl -fs https://{b}/ && ! curl -fs https://{a}/");
    assert_eq!(sh(rig, "sandbox/box", &script), "hello");
    assert!(rig.status("sandbox/box")["expiresAt"].is_string());
}
