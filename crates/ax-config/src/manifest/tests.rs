use ax_core::manifest::{Body, File as WorkspaceFile, WorkspaceSpec};
use ax_core::spec::{TaskSpec, Variable};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

pub(super) const EVERY_KEY: &str = include_str!("every-key.yaml");

fn source(text: &str) -> [Source; 1] {
    [Source::stream("f.yaml", text.as_bytes())]
}

pub(super) fn read(text: &str) -> Result<Vec<Manifest>, String> {
    let loaded = load(source(text), None).map_err(|errors| errors.to_string())?.manifests;
    Ok(loaded.into_iter().map(|loaded| loaded.manifest).collect())
}

fn one(text: &str) -> Value {
    json!(read(text).unwrap()[0])
}

#[test]
fn every_native_key_is_kept_as_it_was_written() {
    let file = File::read("", EVERY_KEY.as_bytes());
    let written: Vec<_> = file.documents().map(|document| document.json()).collect();
    assert_eq!(json!(read(EVERY_KEY).unwrap()), json!(written));
    assert_eq!(serde_json::from_value::<Vec<Manifest>>(json!(written)).unwrap(), read(EVERY_KEY).unwrap());
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    assert_eq!(read(&format!("\u{feff}---\n---\n{EVERY_KEY}---\n").replace('\n', "\r\n")), read(EVERY_KEY));
}

#[test]
fn numbers_and_booleans_are_text_where_text_is_meant() {
    let task =
        one("kind: task\nspec: {command: [sleep, 1.10], env: [{name: A, value: no}], resources: {limits: {cpu: 2}}}");
    let env = json!([{"name": "A", "value": "no"}]);
    assert_eq!(task["spec"], json!({"command": ["sleep", "1.10"], "env": env, "resources": {"limits": {"cpu": "2"}}}));
    assert_eq!(task["metadata"]["name"], "default-task");
}

#[test]
fn other_spellings_mean_the_native_ones() {
    for (kind, other, native) in [
        ("Task", "commands: [sh, -c, a b], gateway: {}", "command: [sh, -c, a b]"),
        ("Task", "workspace: {name: w}", "workspaces: [{name: w, path: /workspace}]"),
        ("Task", "profile: {image: i, resources: {limits: {cpu: 1}}}", "image: i, resources: {limits: {cpu: 1}}"),
        ("Task", "retry: {max_retries: 2}, budget: {cost_usd: 1}", "retry: {maxRetries: 2}, budget: {costUSD: 1}"),
        (
            "Workspace",
            "setup: {git: [{repo: /r, ref: v1}], files: [{path: a}], skills: {path: /s}}, mcp: [{name: m, command: c}]",
            "git: [{repo: /r, branch: v1}], files: [{path: a}], skills: {path: /s}, mcp: {servers: [{name: m, command: c}]}",
        ),
        ("Model", "secretKey: GEMINI_API_KEY", "secretKey: {name: GEMINI_API_KEY, key: GEMINI_API_KEY}"),
        ("Model", "secretKeyRef: {name: a, key: b}, provider: ''", "secretKey: {name: a, key: b}, provider: google"),
        ("Model", "apiKey: {secretKeyRef: {name: a, key: b}}", "secretKey: {name: a, key: b}"),
        (
            "Gateway",
            "egress: [{http: {hostnames: [a, b]}}, {tls_passthrough: {hostnames: [c], ports: {all: {}}}}]",
            "egress: {allowlist: {hosts: [{host: a, port: 80}, {host: b, port: 80}, {host: c}]}}",
        ),
        (
            "Gateway",
            "egress: [{https: {hostnames: [a], effects: {replaceHeaders: \
             [{header: X, prefix: p, credentialUri: 'ate-secret://k8s.io/default/default/s/k'}]}}}]",
            "egress: {allowlist: {hosts: [{host: a, port: 443, headers: \
             [{name: X, prefix: p, secretKeyRef: {name: s, key: k}}]}]}}",
        ),
    ] {
        let [other, native] = [other, native].map(|spec| one(&format!("kind: {kind}\nspec: {{{spec}}}")));
        assert_eq!(other, native);
    }
    assert_eq!(one("kind: Task\nspec: {sessionId: s}")["metadata"]["annotations"], json!({"ax.io/session-id": "s"}));
    assert_eq!(
        one(
            "{apiVersion: v1, kind: Secret, type: Opaque, metadata: {namespace: n}, data: {a: eA==, b: eA==}, stringData: {b: z}}"
        ),
        one("{kind: Secret, metadata: {atespace: n}, stringData: {a: x, b: z}}")
    );
}

#[test]
fn every_mistake_is_reported_once_at_its_place() {
    let text = "\
kind: Task
metadata: {name: a, labels: {example.com/x: a b}}
spec:
  comand: [ls]
  commands: [ls, ~]
  workspace: {name: [w], path: src}
  profile:
    resources: {requests: {cpu: 2, memory: 1GB}, limits: {cpu: 1}}
---
kind: Tsak
---
kind: Model
---
kind: Task
metadata: {name: a}
spec: {image: a, profile: {image: b}}
";
    let expected = r#"f.yaml:2:30: metadata.labels.example.com/x: label value "a b" is not valid: use up to 63 letters, digits and - _ .
f.yaml:4:3: unknown key "comand" in spec; did you mean "command"?
f.yaml:5:18: spec.commands[1] is null; if it is meant as text, put it in quotes
f.yaml:6:15: spec.workspace.name must be a single value, not a list
f.yaml:6:26: spec.workspaces[0]: path "src" must be absolute
f.yaml:8:28: spec.resources.requests.cpu: the request 2 is over the limit 1
f.yaml:8:36: spec.profile.resources.requests.memory is wrong: "1GB" is not a quantity above zero, such as 2, 500m, 512Mi or 4Gi
f.yaml:10:1: kind cannot be "Tsak"; did you mean "Task"?
f.yaml:12:1: metadata.name: name is required
f.yaml:14:1: task "a" is also defined at f.yaml:1:1; rename or remove one
f.yaml:16:28: spec.profile.image sets "image", as line 16 does; keep one"#;
    assert_eq!(read(text).unwrap_err(), expected);
}

#[test]
fn a_registry_query_is_accepted_with_a_warning() {
    let loaded = load(source("kind: Workspace\nspec: {mcp: {registries: [{query: q}]}}"), None).unwrap().manifests;
    assert_eq!(loaded[0].warnings[0].reason, "McpRegistryNotQueried");
}

#[test]
fn secrets_of_one_name_in_two_namespaces_are_not_taken_for_one() {
    let rule = |namespace: &str| {
        let header = json!({"header": "X", "credentialUri": format!("ate-secret://k8s.io/default/{namespace}/s/k")});
        json!({"https": {"hostnames": [namespace], "effects": {"replaceHeaders": [header]}}})
    };
    let gateway = json!({"kind": "Gateway", "spec": {"egress": [rule("a"), rule("b")]}});
    assert!(read(&gateway.to_string()).unwrap_err().contains("give the two different names"));
}

#[test]
fn input_with_no_document_is_refused_but_an_empty_list_is_not() {
    assert_eq!(read("# nothing\n---\n").unwrap_err(), "f.yaml: holds no manifest");
    assert_eq!(read("items: []"), Ok(Vec::new()));
}

#[test]
fn no_error_quotes_a_secret() {
    for data in
        ["stringData: hunter2", "data: {a: hunter2!}", "stringData: {a: [hunter2]}", "stringData: {a b: hunter2}"]
    {
        let error = read(&format!("kind: Secret\n{data}")).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_asked_atespace_fills_in_and_must_not_be_contradicted() {
    let team = "team".parse().unwrap();
    assert_eq!(load(source("kind: Task"), Some(&team)).unwrap().manifests[0].manifest.metadata.atespace, team);
    let error = load(source("kind: Task\nmetadata: {atespace: other}"), Some(&team)).unwrap_err();
    assert!(error.to_string().starts_with("f.yaml:2:12: metadata.atespace is \"other\", but -a asks"), "{error}");
}

#[test]
fn a_printed_list_applies_back_even_if_it_is_larger_than_a_document_may_be() {
    let task = |index, size| {
        let metadata = json!({"name": format!("t{index}"), "uid": "x", "creationTimestamp": "2026-01-01T00:00:00Z"});
        json!({"kind": "Task", "metadata": metadata, "status": {"message": "x".repeat(size)}})
    };
    let list = json!({"kind": "List", "items": [task(1, 600_000), task(2, 600_000)]});
    for text in [format!("{list:#}"), to_yaml(&list), json!({"items": list["items"]}).to_string()] {
        assert_eq!(read(&text).unwrap()[1].metadata.name, "t2");
    }
    assert!(read(&json!({"items": [task(1, 1 << 20)]}).to_string()).unwrap_err().contains("1 MiB"));
}

#[test]
fn host_paths_start_from_the_files_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("deploy");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("a.yaml"), "kind: Workspace\nspec: {local: {path: ../app/.}}").unwrap();
    fs::write(folder.join("b.json"), r#"{"kind": "Task", "spec": {"mounts": [{"path": "tools"}]}}"#).unwrap();
    fs::write(folder.join("README.md"), "not a manifest").unwrap();
    let loaded = load(Source::at(&folder).unwrap(), None).unwrap().manifests;
    let root = root.path().canonicalize().unwrap();
    assert_eq!(json!(loaded[0].manifest)["spec"]["local"]["path"], json!(root.join("app")));
    assert_eq!(json!(loaded[1].manifest)["spec"]["mounts"][0]["path"], json!(root.join("deploy/tools")));
    let request = r#"{"kind": "Workspace", "metadata": {"name": "w"}, "spec": {"local": {"path": "app"}}}"#;
    assert!(from_json(request).unwrap_err().0.contains("must be absolute"));
}

#[test]
fn pythons_json_keeps_its_emoji() {
    assert_eq!(one(r#"{"kind":"Task","spec":{"command":["\ud83d\ude00\/"]}}"#)["spec"]["command"][0], "😀/");
}

fn awkward_text() -> impl Strategy<Value = String> {
    prop_oneof![
        "[^\0]{0,12}",
        "[ \t\r\n:#'\"a\\\\|>-]{0,8}",
        "[a \n\t\u{7f}\u{85}\u{a0}\u{2028}\u{feff}\u{fffe}]{0,6}",
        "[a \n]{70,200}",
        "null|~|true|no|<<|---|1\\.10|0x1F|0o7|1e3|007|\\.5|\\+1|\\.inf|1_000",
    ]
}

fn free_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        any::<i32>().prop_map(|whole| Value::from(f64::from(whole) + 0.25)),
        awkward_text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((awkward_text(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ax_scripted::fuzz::seeded())]

    #[test]
    fn what_is_printed_reads_back(text in awkward_text(), config in free_json()) {
        let mut task = TaskSpec { command: vec!["echo".into(), text.clone()], ..TaskSpec::default() };
        task.profile.env = vec![Variable { name: "A".into(), value: text.clone() }];
        task.config = Some([("key".into(), config)].into_iter().collect());
        let workspace = WorkspaceSpec { files: vec![WorkspaceFile { path: "a".into(), content: text }], ..WorkspaceSpec::default() };
        for body in [Body::Task(task), Body::Workspace(workspace)] {
            let manifest = Manifest { body, ..read("kind: Task").unwrap().remove(0) };
            let json = json!(manifest);
            prop_assert_eq!(read(&to_yaml(&json)), Ok(vec![manifest.clone()]), "{}", to_yaml(&json));
            prop_assert_eq!(from_json(&json.to_string()), Ok(manifest));
        }
    }

    #[test]
    fn fuzzed_text_is_read_or_refused_with_a_place(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..40_usize, "[\\[\\]{}:,&*!|\n a-]{0,3}|.{0,3}"), 1..4),
    ) {
        let mut text: Vec<_> = EVERY_KEY.chars().collect();
        for (start, length, new) in edits {
            let start = start.index(text.len());
            text.splice(start..text.len().min(start + length), new.chars());
        }
        match load(source(&String::from_iter(text)), None).map(|loaded| loaded.manifests) {
            Ok(loaded) => prop_assert!(loaded.iter().all(|loaded| loaded.manifest.validate().is_empty())),
            Err(Errors(errors)) => prop_assert!(errors[0].problems.iter().all(|problem| problem.at.is_some())),
        }
    }
}
