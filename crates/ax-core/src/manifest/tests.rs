use serde_json::{Value, json};

use super::*;

fn manifest(kind: &str, spec: &Value) -> Manifest {
    serde_json::from_value(json!({"kind": kind, "metadata": {"name": "a"}, "spec": spec})).unwrap()
}

fn refused(kind: &str, spec: &Value) -> Vec<String> {
    manifest(kind, spec).validate().into_iter().map(|problem| problem.path).collect()
}

#[test]
fn each_broken_rule_is_one_problem_at_its_path() {
    let hosts = |rule| json!({"egress": {"allowlist": {"hosts": [rule]}}});
    let secret = json!({"name": "X-Key", "secretKeyRef": {"name": "s", "key": "k"}});
    let deep = (0..25).fold(json!(1), |inner, _| json!({"a": inner}));
    for (kind, spec, path) in [
        ("Task", json!({"workspaces": [{}]}), "workspaces[0].name"),
        ("Task", json!({"workspaces": [{"name": "a"}, {"name": "a"}]}), "workspaces[1].name"),
        (
            "Task",
            json!({"workspaces": [{"name": "a"}, {"name": "b", "path": "/workspace/./a/"}]}),
            "workspaces[1].path",
        ),
        ("Task", json!({"workspaces": [{"name": "a", "path": "src"}]}), "workspaces[0].path"),
        ("Task", json!({"workspaces": [{"name": "a", "path": "/a/../proc"}]}), "workspaces[0].path"),
        ("Task", json!({"workspaces": [{"name": "a", "path": "//."}]}), "workspaces[0].path"),
        ("Task", json!({"workspaces": [{"name": "a", "path": "/usr/src/a"}]}), "workspaces[0].path"),
        (
            "Task",
            json!({"workspaces": [{"name": "a", "path": "/o"}], "mounts": [{"path": "/o/"}]}),
            "workspaces[0].path",
        ),
        ("Task", json!({"mounts": [{"path": "/etc/"}]}), "mounts[0].path"),
        ("Task", json!({"image": "busybox", "mounts": [{"path": "/sys/fs"}]}), "mounts[0].path"),
        ("Task", json!({"command": ["echo", "a\0"]}), "command[1]"),
        ("Task", json!({"env": [{"name": "A=b"}]}), "env[0].name"),
        ("Task", json!({"env": [{"name": "AX_TASK_YAML"}]}), "env[0].name"),
        ("Task", json!({"resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}}), "resources.requests.cpu"),
        ("Task", json!({"resources": {"limits": {"memory": "512m"}}}), "resources.limits.memory"),
        ("Task", json!({"retry": {"initialBackoff": "6m"}}), "retry.initialBackoff"),
        ("Task", json!({"retry": {"backoffMultiplier": 0.5}}), "retry.backoffMultiplier"),
        ("Task", json!({"notify": {"url": "example.com/hook"}}), "notify.url"),
        ("Task", json!({"notify": {"url": "http://example.com:99999/"}}), "notify.url"),
        ("Task", json!({"sandbox": {"runner": "/runner"}}), "sandbox.runner"),
        ("Task", json!({"budget": {"timeout": "0s"}}), "budget.timeout"),
        ("Task", json!({"allow": ["example.com:0"]}), "allow[0]"),
        ("Task", json!({"model": {"name": "acme/large"}}), "model.name"),
        ("Task", json!({"config": deep}), "config"),
        ("Workspace", json!({"files": [{"path": "../a"}]}), "files[0].path"),
        ("Workspace", json!({"files": [{"path": "/a"}]}), "files[0].path"),
        ("Workspace", json!({"files": [{"path": "a"}, {"path": "./a/b"}]}), "files[1].path"),
        ("Workspace", json!({"files": [{"path": "a/b"}, {"path": "a"}]}), "files[1].path"),
        ("Workspace", json!({"git": [{"repo": "--help"}]}), "git[0].repo"),
        ("Workspace", json!({"git": [{"repo": "git@a.io:b"}]}), "git[0].repo"),
        ("Workspace", json!({"git": [{"repo": "https://a.io/.."}]}), "git[0]"),
        ("Workspace", json!({"git": [{"repo": "https://a.io/b"}, {"repo": "/srv/b"}]}), "git[1]"),
        ("Gateway", hosts(json!({"host": "https://example.com"})), "egress.allowlist.hosts[0].host"),
        ("Gateway", hosts(json!({"host": "*.example.com", "headers": [secret]})), "egress.allowlist.hosts[0].host"),
        ("Gateway", hosts(json!({"host": "a", "headers": [{"name": "A"}]})), "egress.allowlist.hosts[0].headers[0]"),
        ("Model", json!({"secretKey": {"name": "a"}}), "secretKey.key"),
    ] {
        assert_eq!(refused(kind, &spec), [format!("spec.{path}")], "{spec}");
    }
}

#[test]
fn with_an_image_usr_and_etc_may_be_covered_and_bindings_may_nest() {
    let bindings = json!([{"name": "a", "path": "/usr/src"}, {"name": "b", "path": "/usr/src/b"}]);
    let spec = json!({"image": "python:3.12", "workspaces": bindings, "mounts": [{"path": "/etc"}]});
    assert_eq!(refused("Task", &spec), [""; 0]);
}

#[test]
fn a_bindings_problem_has_the_prefix_that_axs_clients_know() {
    let problems = manifest("Task", &json!({"workspaces": [{"name": "a"}, {"path": "/b"}]})).validate();
    assert_eq!(problems[0].to_string(), "spec.workspaces[1]: name is required");
}

#[test]
fn a_task_is_measured_as_the_yaml_that_its_command_gets() {
    let script = |text: String| json!({"command": ["sh", "-c", text]});
    assert_eq!(refused("Task", &script("x".repeat(110 << 10))), [""; 0]);
    assert_eq!(refused("Task", &script("x\n".repeat(50 << 10))), ["spec"]);
}

#[test]
fn a_rule_is_a_host_with_an_optional_port() {
    let rule = |text: &str| text.parse::<HostRule>().ok().map(|rule| format!("{} {}", rule.host, rule.port));
    for (text, read) in [("*", "* 0"), ("*.a.io:443", "*.a.io 443"), ("::1", "::1 0"), ("[fd00::/8]:22", "fd00::/8 22")]
    {
        assert_eq!(rule(text).as_deref(), Some(read));
    }
    for text in ["", "a.*.io", "a..io", "10.0.0.0/33", "1.2.3", "a.io/path", "a.io:http", "a b"] {
        assert_eq!(rule(text), None, "{text}");
    }
}

#[test]
fn a_started_task_may_change_only_in_what_its_sandbox_does_not_hold() {
    let spec = |spec| serde_json::from_value::<TaskSpec>(spec).unwrap();
    let old = spec(json!({"command": ["a"], "resources": {"limits": {"cpu": "500m"}}}));
    let tuned = json!({"command": ["a"], "resources": {"limits": {"cpu": "0.5"}}, "debug": true, "retry": {}});
    assert_eq!(TaskSpec::check_change(&old, &spec(tuned), true), Ok(()));
    let other = spec(json!({"command": ["b"]}));
    assert_eq!(TaskSpec::check_change(&old, &other, false), Ok(()));
    let error = TaskSpec::check_change(&old, &other, true).unwrap_err();
    assert!(error.starts_with("spec.command and spec.resources cannot change"), "{error}");
}

#[test]
fn a_secret_shows_only_its_keys_and_what_it_shows_applies_back() {
    let stored = SecretData { string_data: [("token".into(), "hunter2".into())].into(), ..SecretData::default() };
    assert!(!format!("{stored:?}").contains("hunter2"));
    assert_eq!(json!(stored.redacted()), json!({"keys": ["token"]}));
    assert_eq!(stored.redacted().over(Some(&stored)).as_ref(), Ok(&stored));
    assert!(stored.redacted().over(None).unwrap_err().contains("\"token\""));
}
