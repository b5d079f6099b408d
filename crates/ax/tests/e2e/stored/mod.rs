//! Data folders that released versions wrote, by way of the script `write`.

mod images;

use std::fs;
use std::process::Command;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::Value;

use crate::rig::{Rig, repository};
use crate::time_travel::whole::details;

/// Later versions may show more.
fn has_all_of(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => fields.iter().all(|(key, then)| has_all_of(&now[key], then)),
        Value::Array(items) => items.iter().enumerate().all(|(index, then)| has_all_of(&now[index], then)),
        _ => now == then,
    }
}

fn shown(rig: &Rig, name: &str) -> String {
    fs::read_to_string(rig.folder.path().join("shown").join(name)).unwrap()
}

#[test]
fn a_folder_of_format_1_opens_whole_and_its_runs_go_on() {
    open(1, &[]);
}

#[test]
fn a_folder_of_format_2_opens_whole_and_its_runs_go_on() {
    let rig = open(2, &["sandbox/box", "sandbox/branch"]);
    let results = rig.json(&["results", "graded"]);
    assert!(has_all_of(&results, &serde_json::from_str(&shown(&rig, "results")).unwrap()), "{results}");

    // Only a root server is sure to have more than one id, so for any other just the modes and the links are compared.
    let fields = |details: &str| -> Vec<String> {
        let is_compared = |index| rustix::process::geteuid().is_root() || [0, 1, 3].contains(&index);
        let words = details.lines().flat_map(|line| line.split(' ').enumerate());
        words.filter(|(index, _)| is_compared(*index)).map(|(_, word)| word.into()).collect()
    };
    assert_eq!(fields(&details(&rig, &["box"], "show")), fields(&shown(&rig, "details")));
    let script = "cat db/data; echo again >db/data; cat same; ls many | wc -l";
    assert_eq!(rig.ax(&["run", "--snapshot", "kept", "--", "sh", "-c", script]), "branched\nagain\n299");
    assert_eq!(rig.ax(&["ssh", "branch", "--", "sh", "-c", script]), "branched\nagain\n299");

    rig.ax(&["create", "sandbox", "built", "--image", "tiny"]);
    rig.ax(&["cp", "built:/note", "note"]);
    assert_eq!(fs::read_to_string(rig.work().join("note")).unwrap(), "built\n");
}

/// Opens the folder of a format, and tries what the folders of all formats have. `later_runs` are those that format 1 lacks.
fn open(format: u32, later_runs: &[&str]) -> Rig {
    let rig = Rig::on_sqlite();
    let archive = repository(&format!("crates/ax/tests/e2e/stored/format-{format}.tar.gz"));
    let unpacked = Command::new("tar").arg("-xf").arg(archive).current_dir(&rig.folder).status();
    assert!(unpacked.unwrap().success());

    for run in ["task/done", "task/forked", "task/asleep", "conversation/steps"].iter().chain(later_runs) {
        let shown = shown(&rig, &run.replace('/', "."));
        let then: Value = shown.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
        let now = rig.log(run).into();
        assert!(has_all_of(&now, &then), "{now}");
    }
    assert_eq!(rig.ax(&["get", "tasks", "-l", "from=fixture", "-o", "name"]).lines().next(), Some("task/done"));
    assert_eq!(rig.status("forked")["exitCode"], 3);
    assert_eq!(rig.ax(&["get", "gateways", "-o", "name"]), "gateway/site");

    rig.ax(&["gc"]);
    rig.ax(&["cp", "conversation/steps:/workspace/file", "file"]);
    assert_eq!(fs::read_to_string(rig.work().join("file")).unwrap(), "made\n");
    rig.ax(&["fork", "forked", "--name", "again", "--", "sh", "-c", "cat link; seq 20000 | cmp - numbers"]);
    rig.ax(&["resume", "asleep"]);
    rig.ax(&["wait", "again", "asleep"]);
    assert!(rig.ax(&["logs", "again"]).ends_with("first\nsecond\nthird"));
    assert!(rig.ax(&["logs", "asleep"]).ends_with("kept"));

    // The scripted server takes only its own key, which is the Secret's value.
    let model = ModelServer::script(vec![Answer::text("unsealed")]);
    let url = model.base_url(Provider::OpenAi);
    let spec = format!("{{provider: openai, model: m, baseUrl: '{url}', secretKey: {{name: token, key: value}}}}");
    rig.write("model.yaml", format!("kind: Model\nmetadata: {{name: default}}\nspec: {spec}"));
    rig.ax(&["apply", "-f", "model.yaml"]);
    assert!(rig.ax(&["exec", "--model", "default", "--input", "hello"]).contains("unsealed"));
    rig
}
