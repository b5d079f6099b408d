//! A workspace behaves as a plain folder does, whatever becomes of its run.

use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{last_seq, look};
use crate::manifests::{apply, manifest};
use crate::rig::Rig;

const FIRST: &str = "mkdir -p a/a/a a/b b/c; for f in a/a/b a/c b/a c; do echo $f > $f; done; ln -s a/c d";
const LIST: &str = "find . -mindepth 1 -printf '%p %y %m %l\n' | sort; find . -type f | sort | xargs -r sha256sum";

#[derive(Debug, Clone)]
enum Step {
    Run(String),
    Suspend,
    Fork,
    /// With a change that no snapshot has, and that is therefore rolled back.
    Kill,
}

fn step() -> impl Strategy<Value = Step> {
    let path = || "[a-c](/[a-c]){0,2}";
    let operations = prop::sample::select(vec![
        "echo more >> X",
        "mkdir -p X",
        "rm -rf X",
        "rm -rf X; mkdir X",
        // Unlike `mv`, this does not fall back on a copy.
        "perl -e 'rename q(X), q(Y)'",
        "cp -R X Y.copy",
        "chmod 750 X",
        "ln -s nowhere/Y X",
        "truncate -s 300K X",
    ]);
    let run = (operations, path(), path()).prop_map(|(line, x, y)| Step::Run(line.replace('X', &x).replace('Y', &y)));
    prop_oneof![12 => run, 1 => Just(Step::Suspend), 1 => Just(Step::Fork), 1 => Just(Step::Kill)]
}

fn on_host(rig: &Rig, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("umask 22; {script}")]).current_dir(rig.work()).env("LANG", "C.UTF-8");
    String::from_utf8(shell.output().unwrap().stdout).unwrap().trim_end().into()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(7), max_shrink_iters: 0, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_operations_suspensions_forks_and_kills_leave_the_tree_of_a_plain_folder(steps in prop::collection::vec(step(), 40)) {
        let rig = Rig::new();
        on_host(&rig, FIRST);
        let spec = json!({"debug": true, "command": ["sleep", "1000"], "workspaces": [{"name": "w", "path": "/workspace"}]});
        apply(&rig, &[], &[manifest("Workspace", "w", json!({"local": {"path": "."}})), manifest("Task", "t", spec)]);
        let (mut task, mut past) = ("t".to_owned(), Vec::new());
        for step in steps {
            let inside = |script: &str| rig.run(&["ssh", &task, "--", "sh", "-c", &format!("umask 22; {script}")]).out;
            let save = || inside("curl -s -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot");
            match step {
                Step::Run(script) => drop((on_host(&rig, &script), inside(&script))),
                Step::Suspend => drop(rig.ax(&["suspend", &task])),
                Step::Fork => {
                    save();
                    past.push((task.clone(), last_seq(&rig, &task), on_host(&rig, LIST)));
                    task = rig.ax(&["fork", &task]);
                }
                Step::Kill => {
                    save();
                    inside("rm -rf a; touch unsaved");
                    rig.crash();
                }
            }
        }
        rig.ax(&["suspend", &task]);
        past.push((task.clone(), last_seq(&rig, &task), on_host(&rig, LIST)));
        for (task, seq, tree) in past {
            prop_assert_eq!(look(&rig, &task, &seq, LIST), tree);
        }
    }
}

#[test]
fn git_npm_cargo_and_sqlite_work_on_files_that_were_there_from_the_start() {
    let rig = Rig::new();
    rig.write("crate/Cargo.toml", "[package]\nname = \"demo\"\nedition = \"2021\"\n");
    rig.write("crate/src/main.rs", "fn main() { println!(\"built\") }");
    rig.write("package/package.json", r#"{"name": "demo", "version": "1.0.0"}"#);
    rig.write("node_modules/demo/stale", "");
    let database =
        "import sqlite3; db = sqlite3.connect('db', isolation_level=None); db.execute('pragma journal_mode=wal')";
    let setup = format!(
        "tar czf demo.tgz package; git init -q; git add .; python3 -c \"{database}; db.execute('create table t(n)')\""
    );
    on_host(&rig, &setup);
    let toolchain = std::path::Path::new(env!("CARGO")).ancestors().nth(2).unwrap().to_str().unwrap();
    let script = format!(
        "git mv crate renamed; npm install --silent --offline ./demo.tgz; ls node_modules/demo
         python3 -c \"{database}; db.execute('insert into t values (7)'); print(*db.execute('select n from t').fetchone())\"
         cd renamed; PATH={toolchain}/bin:$PATH cargo run -q --offline"
    );
    let printed = rig.ax(&["run", "--name", "t", "--dir", ".", "--mount", toolchain, "--", "sh", "-ec", &script]);
    assert_eq!(printed, "package.json\n7\nbuilt");
    let again = format!(
        "cd renamed; PATH={toolchain}/bin:$PATH cargo build -v --offline 2>&1 | grep -o -m1 'Fresh\\|Compiling'"
    );
    assert_eq!(look(&rig, "t", &last_seq(&rig, "t"), &again), "Fresh");
}
