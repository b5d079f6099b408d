//! Data folders that released versions wrote, by way of the script `write`.

mod images;

use std::fs;
use std::process::Command;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::Value;

use crate::rig::{Rig, repository};

/// Later versions may show more.
fn has_all_of(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => fields.iter().all(|(key, then)| has_all_of(&now[key], then)),
        Value::Array(items) => items.iter().enumerate().all(|(index, then)| has_all_of(&now[index], then)),
        _ => now == then,
    }
}

#[test]
fn a_folder_of_format_1_opens_whole_and_its_runs_go_on() {
    let rig = Rig::on_sqlite();
    let archive = repository("crates/ax/tests/e2e/stored/format-1.tar.gz");
    let unpacked = Command::new("tar").arg("-xf").arg(archive).current_dir(&rig.folder).status();
    assert!(unpacked.unwrap().success());

    for run in ["task/done", "task/forked", "task/asleep", "conversation/steps"] {
        let shown = fs::read_to_string(rig.folder.path().join("shown").join(run.replace('/', "."))).unwrap();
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
}
