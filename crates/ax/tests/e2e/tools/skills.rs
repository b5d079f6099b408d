//! Skills, from each place that they can come from.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{CONVERSATION, exec, in_turn, results};
use crate::rig::Rig;

pub(super) fn skill(name: &str, description: &str) -> String {
    format!("---\nname: {name}\ndescription: {description}\n---\nThe secret of {name}.\n")
}

/// The names that the model was last told.
pub(super) fn offered(model: &ModelServer) -> Vec<String> {
    let system = model.requests().pop().unwrap().system;
    system.split("<name>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
}

#[test]
fn a_skill_is_loaded_on_demand_and_its_script_runs_in_the_sandbox_once_approved() {
    let mut rig = Rig::new();
    rig.write(
        "../skills/count/SKILL.md",
        format!("\u{feff}{}", skill("count", "Counts <things>.").replace('\n', "\r\n")),
    );
    rig.write("../skills/count/references/more.md", "More.");
    let script = "#!/usr/bin/env python3\r\nimport os, sys\r\nopen('/workspace/out', 'a').write(f'{os.getcwd()} {sys.argv[1:]}')\r\n";
    rig.write("../skills/count/scripts/count", script);
    rig.write("../skills/nameless/SKILL.md", "---\ndescription: d\n---\n");
    rig.write("../skills/empty/README", "");
    rig.write("../skills/.git/HEAD", "");
    rig.configure("planner: {gemini: {skills_dir: skills}}");
    let run = |script: &str| {
        Answer::call("run_skill_script", json!({"skill": "count", "script": script, "args": ["a b", "$HOME"]}))
    };
    let model = in_turn(vec![
        Answer::call("activate_skill", json!({"name": "count"}))
            .then(Answer::call("activate_skill", json!({"name": "x"}))),
        Answer::call("read", json!({"path": "/skills/count/references/more.md"}))
            .then(run("../SKILL.md"))
            .then(run("count")),
        Answer::call("read", json!({"path": "out"})),
        Answer::text("Done."),
        Answer::call("activate_skill", json!({"name": "count"})),
        Answer::text("Again."),
    ]);
    rig.env.extend(model.env(Provider::Google));

    let asked = rig.run(&exec("count"));
    assert!(asked.code == 3 && asked.err.contains(r#"Can I run script "count" from skill "count"?"#), "{asked:?}");
    for cause in ["nameless/SKILL.md:2:1: name is required", "empty/SKILL.md is missing"] {
        assert!(asked.err.contains(cause) && !asked.err.contains(".git"), "{cause}: {}", asked.err);
    }
    let first = model.requests().remove(0);
    assert!(first.system.contains("Counts &lt;things&gt;.") && !first.body.to_string().contains("secret"));

    // The turn goes on with the skill that it began with, and the next has the new one.
    rig.crash();
    fs::remove_dir_all(rig.work().join("../skills")).unwrap();
    rig.write("../skills/count/SKILL.md", skill("count", "New.").replace("secret", "news"));
    rig.ax(&["approve", CONVERSATION]);
    rig.ax(&["wait", CONVERSATION]);
    assert_eq!(rig.ax(&exec("more")), "Again.");
    let results = results(&model);
    let listing =
        "This skill is in /skills/count. Read its other files when they are needed:\nreferences/more.md\nscripts/count";
    assert_eq!(results[0], format!("The secret of count.\n\n{listing}"));
    assert!(results[1].contains("only count") && results[2].contains("More.") && results[3].contains("scripts folder"));
    assert!(results[5].contains("/skills/count ['a b', '$HOME']"), "{results:?}");
    assert_eq!(results[6], "The news of count.\n\nThis skill is in /skills/count.");
}

#[test]
fn skills_come_from_the_variable_the_project_and_the_folders_that_a_file_may_name() {
    let (mut rig, model) = (Rig::on_sqlite(), ModelServer::start(|_| Answer::text("Hi.")));
    rig.env.extend(model.env(Provider::OpenAi));
    rig.ax(&exec("hi"));
    assert!(offered(&model).is_empty() && !model.requests()[0].tools.contains(&"activate_skill".into()));

    for (folder, name) in [("../outside", "far"), ("../mine", "mine"), ("near", "near"), (".agents/skills", "project")]
    {
        rig.write(&format!("{folder}/{name}/SKILL.md"), skill(name, "Helps."));
    }
    rig.write(".agents/skills/mine/SKILL.md", skill("mine", "Is another."));
    rig.env.push(("SKILLS_DIR", "../mine".into()));
    let done = rig.run(&["exec", "--input", "hi"]);
    assert!(done.err.contains(r#"an earlier skill has the name "mine""#), "{done:?}");
    assert_eq!(offered(&model), ["mine", "project"]);
    rig.ax(&["daemon", "stop"]);

    symlink(Path::new("../../outside/far"), rig.work().join("near/far")).unwrap();
    rig.write("ax.yaml", "skills: {dirs: [near, ../outside, absent]}");
    let found = rig.run(&["exec", "--input", "hi"]);
    assert!(
        found.err.matches("name it with --config").count() == 2 && found.err.contains("absent: No such"),
        "{found:?}"
    );
    assert_eq!(offered(&model), ["near", "mine", "project"]);
    rig.ax(&["--config", "ax.yaml", "exec", "--input", "hi"]);
    assert_eq!(offered(&model), ["far", "near", "mine", "project"]);
}
