//! Cases that are records, and their fields in flags and manifests.

use std::fs;

use ax_scripted::registry::{Layer, Registry, TestImage};
use serde_json::json;

use super::{column, run};
use crate::prepared::{host, workspace};
use crate::rig::Rig;

#[test]
fn a_table_gives_the_same_cases_however_it_was_saved() {
    let rig = Rig::new();
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let files = [
        ("a.jsonl", "\u{feff}{\"id\": \"é\", \"text\": \"a,;\\\"\\nb\"}\r\n\r\n{\"text\": \"\", \"id\": \"2\"}".into()),
        ("plain.csv", "id,text\né,\"a,;\"\"\nb\"\n2,\n".into()),
        ("excel.CSV", "\u{feff}sep=;\r\nid ;text;;\r\n;;;\r\né;\"a,;\"\"\r\nb\";;\r\n2;;;\r\n;;;\r\n".into()),
        ("typed.csv", "text, id\n\"a,;\"\"\nb\", é\n, 2\n".into()),
        ("pandas.csv", ",id,text\r0,é,\"a,;\"\"\rb\"\r1,2,".into()),
        ("unicode.tsv", utf16("\u{feff}id\ttext\r\né\t\"a,;\"\"\nb\"\r\n2\t\r\n")),
    ];
    // A record that differed would be refused, and a new one would run and fail.
    for (index, (name, content)) in files.into_iter().enumerate() {
        rig.write(name, content);
        let done = run(
            &rig,
            &format!("--each {name} --id id"),
            "",
            if index == 0 { "echo \"$AX_INDEX\"; cat $AX_INPUT_FILE" } else { "false" },
        );
        assert_eq!(done.out, "2 completed", "{name}: {done:?}");
    }
    assert_eq!(
        rig.ax(&["logs", "b-0"]),
        r#"0
{"id":"é","text":"a,;\"\nb"}"#
    );
}

#[test]
fn a_mistake_is_reported_with_its_line_before_anything_runs() {
    let rig = Rig::new();
    host(&rig, "mkdir -p repos/a secret; ln -s ../secret repos/link");
    let good = r#"{"id": "a", "size": "1Gi"}"#;
    for (name, content, flags, error) in [
        ("c.jsonl", format!("{good}\n\n{{\"id\": 1,}}"), "", "c.jsonl:3: it is not one JSON object"),
        ("c.jsonl", format!("[{good}]"), "", "c.jsonl:1: it starts a JSON array"),
        ("c.jsonl", format!("{good}\n{{}}"), "--env A={{size}}", "c.jsonl:2: it has no field \"size\""),
        ("c.jsonl", format!("{good}\n{{}}"), "--show size", "c.jsonl:2: it has no field \"size\""),
        ("c.jsonl", format!("{good}\n{good}"), "--id id", "c.jsonl:2: its id \"a\" is also that of line 1"),
        ("c.csv", "size\n1Gi\nmuch\n".into(), "--memory {{size}}", "c.csv:3: invalid value 'much'"),
        ("c.csv", "id\r\na\r\n\r\n../secret\r\n".into(), "--dir repos/{{id}}", "c.csv:4: repos/{{id}} is"),
        ("c.csv", "id\nlink\n".into(), "--dir=repos/{{id}}", "leads out of"),
        ("c.csv", "id\n/etc\n".into(), "--mount {{id}}", "leads out of"),
        ("c.csv", "id\n../secret\n".into(), "--verify true --verify-copy repos/{{id}}:/tests", "leads out of"),
        ("c.csv", "id\n\"a,batch=x\"\n".into(), "-l k={{id}}", "would split"),
        ("c.csv", "id\na\n".into(), "--verify {{id}}", "never becomes part of a command"),
        ("c.csv", "id\n1\n2\n".into(), "--budget tokens={{id}}", "line 3: the model, and the budget"),
        ("c.csv", "a,b\n\"1\n1\",2\n3,\"4\n5,6\n".into(), "", "c.csv:4: a quote that opens in this row"),
        ("c.csv", "My cases,\na,b\n1,2\n".into(), "", "c.csv:2: it has a value in column 2"),
        ("c.txt", "a\n".into(), "--id id", "c.txt:1: a line of text has no fields"),
    ] {
        rig.write(name, &content);
        let done = run(&rig, &format!("--each {name} {flags}"), "", "true");
        assert!(done.code != 0 && done.err.contains(error), "{content} {flags}: {done:?}");
    }
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "");
}

#[test]
fn each_case_has_its_own_image_folder_variables_and_limits_and_a_long_record_fits() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let image = |name: &str| {
        registry.push(&format!("{name}:1"), &TestImage::busybox().layer(Layer::new().file("etc/edition", name)))
    };
    let records = [
        json!({"name": "one", "image": image("one"), "text": "$(touch x) 'a' {{name}}", "time": "1m"}),
        json!({"name": "two", "image": image("two"), "text": "--privileged", "time": "2m", "long": "x".repeat(300_000)}),
    ];
    rig.write("cases.jsonl", format!("{}\n{}\n", records[0], records[1]));
    ["one", "two"].into_iter().for_each(|name| _ = rig.write(&format!("repos/{name}/file"), name));
    let flags = "--each cases.jsonl --image {{image}} --dir repos/{{name}} --env TEXT={{text}} --timeout {{time}} -l n={{name}}";
    let done =
        run(&rig, flags, "", r#"echo $(cat /etc/edition) $(cat file) "$TEXT" ${#AX_INPUT} $(wc -c < $AX_INPUT_FILE)"#);
    assert_eq!(done.out, "2 completed", "{done:?}");
    let [short, long] = records.map(|record| record.to_string().len());
    assert_eq!(rig.ax(&["logs", "b-0"]), format!("one one $(touch x) 'a' {{{{name}}}} {short} {short}"));
    assert_eq!(rig.ax(&["logs", "-l", "n=two"]), format!("[b-1] two two --privileged 0 {long}"));
    assert_eq!(rig.json(&["get", "b-1"])["spec"]["budget"]["timeout"], "2m");
}

#[test]
fn the_attempts_at_a_case_start_from_one_preparation_of_its_repository_and_commit() {
    let rig = Rig::new();
    let first =
        host(&rig, "git init -q repos/app; cd repos/app; commit one; git rev-parse HEAD; commit two; git tag v2");
    workspace(&rig, json!({"setup": {"commands": ["head -c8 /dev/urandom | od -x > random"]}}));
    rig.write("cases.csv", format!("repo,commit\napp,{first}\napp,v2\n"));
    let flags = "--each cases.csv --attempts 3 -w w --repo repos/{{repo}} --commit {{commit}}";
    let done = run(&rig, flags, "", "echo $AX_ATTEMPT; cat a random; echo changed > a");
    assert_eq!(done.out, "6 completed", "{done:?}");
    for (case, text) in [("b-0", "one"), ("b-1", "two")] {
        let first = rig.ax(&["logs", case]);
        assert!(first.starts_with(&format!("1\n{text}\n0000000 ")), "{first}");
        for attempt in ["2", "3"] {
            assert_eq!(rig.ax(&["logs", &format!("{case}-{attempt}")]), first.replacen('1', attempt, 1));
        }
    }
    assert_eq!(rig.ax(&["run", "--repo", "repos/app", "--commit", &first, "--", "cat", "/workspace/a"]), "one");
    let by_user = rig.run(&["--server", &rig.serve(), "run", "--repo", "repos/app", "--", "true"]);
    assert!(by_user.err.contains("only the server's owner"), "{by_user:?}");
}

#[test]
fn with_ids_a_reordered_or_shortened_file_goes_on_where_the_batch_was() {
    let rig = Rig::new();
    let again = |cases: &str, flags: &str, script| {
        rig.write("cases.csv", format!("id,n\n{}\n", cases.replace(' ', "\n")));
        run(&rig, &format!("--each cases.csv --id id --env ID={{{{id}}}} {flags}"), "", script)
    };
    assert_eq!(again("a,1 b,2 c,3", "", "echo first $ID; test $ID != b").code, 1);
    assert_eq!(again("d,4 b,2", "", "echo second $ID").code, 0);
    assert_eq!(again("c,3 d,4 b,2 a,1", "", "false").code, 0);
    assert_eq!(column(&rig, "b", "index"), json!([2, 3, 1, 0]));
    let logs = ["b-0", "b-1", "b-2", "b-3"].map(|task| rig.ax(&["logs", task]));
    assert_eq!(logs, ["first a", "second b", "first c", "second d"]);
    assert!(again("a,9", "", "true").err.contains("task/b-0 was started for another input"));
    assert_eq!(again("a,1", "--attempts 2", "echo third").out, "2 completed");
    assert_eq!(["b-0", "b-0-2"].map(|task| rig.ax(&["logs", task])), ["first a", "third"]);
}

#[test]
fn a_manifest_makes_a_batch_with_paths_that_start_from_its_folder() {
    let rig = Rig::new();
    host(
        &rig,
        "mkdir -p e/repos/a e/repos/b e/tests; echo 1 > e/repos/a/n; echo 2 > e/repos/b/n; echo 'test $(cat out) = 1-1.10-x' > e/tests/run",
    );
    rig.write("e/cases.csv", "id,size,hint\na,1000,x\nb,2000,y\n");
    let manifest = r#"
kind: Batch
metadata: {name: b, labels: {team: x}}
spec:
  each: cases.csv
  id: id
  attempts: 2
  dir: repos/{{id}}
  verify: {command: sh /tests/run, copies: [{path: tests, to: /tests}]}
  template:
    command: [sh, -c, "echo $(cat n)-$V-$HINT > out"]
    env: [{name: V, value: 1.10}, {name: HINT, value: "{{hint}}"}]
    resources: {limits: {pids: "{{size}}"}}
"#;
    rig.write("e/wrong.yaml", manifest.replace("{{size}}", "{{hint}}"));
    assert!(rig.refused(&["apply", "-f", "e/wrong.yaml"]).contains("cases.csv:2: spec.resources.limits.pids"));
    fs::write(rig.work().join("e/batch.yaml"), manifest).unwrap();
    assert_eq!(rig.ax(&["apply", "-f", "e/batch.yaml"]), "batch.ax.io/b created");
    assert_eq!(rig.ax(&["wait", "-l", "batch=b,team=x"]), "4 completed");
    assert_eq!(column(&rig, "b", "score"), json!([1.0, 1.0, 0.0, 0.0]));
    rig.ax(&["delete", "-f", "e/batch.yaml"]);
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "");
}
