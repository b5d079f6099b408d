//! A virtualenv in which the project is installed with `pip install -e`.

use ax_scripted::Answer;
use serde_json::json;

use crate::everyday::{exec, give_model, sh};
use crate::rig::Rig;

/// Setuptools lists a `src` folder in a .pth file, and finds a package at the top with an import hook.
const PROJECTS: &str = r#"/usr/bin/python3 -m venv --without-pip --system-site-packages .venv; echo .venv > .gitignore
    make() { mkdir -p "$1/$3"; echo "def main(): print('$2 of the host')" > "$1/$3/__init__.py"
        printf '[project]\nname = "%s"\nversion = "1"\nscripts = {%s = "%s:main"}\n' $2 $2 $2 > "$1/pyproject.toml"
        .venv/bin/python -m pip install -q --no-index --no-build-isolation --no-cache-dir -e "$1"; }
    make . app src/app; make 'the plugin' plugin plugin; make ../work-too other src/other"#;
const EDIT_AND_RUN: &str = "sed -i s/host/sandbox/ src/app/*.py */plugin/*.py; cd /tmp; app; plugin";

#[test]
fn an_editable_install_imports_the_sandboxs_copy_of_the_project() {
    let mut rig = Rig::new();
    sh(&rig.work(), PROJECTS);
    let edited = "app of the sandbox\nplugin of the sandbox";
    for mount in [".venv", "."] {
        let script = format!("PATH={}/.venv/bin:$PATH; {EDIT_AND_RUN}", rig.work().display());
        assert_eq!(rig.ax(&["run", "--dir", ".", "--mount", mount, "--", "sh", "-ec", &script]), edited);
    }
    let model = give_model(&mut rig, vec![Answer::bash(EDIT_AND_RUN), Answer::text("done")]);
    rig.ax(&[&exec("go")[..], &["--dir", ".", "--mount", ".venv"]].concat());
    assert_eq!(model.requests()[1].tool_results[0].text.trim_end(), edited);

    let venv = rig.work().join(".venv");
    let child = json!({"command": [venv.join("bin/app")], "mounts": [{"path": venv}]});
    let script = format!(
        "{EDIT_AND_RUN}; C=$AX_METADATA_URL/v1/children/c; curl -fsSo /dev/null -d '{child}' $C?wait; curl -fsS $C/stdout"
    );
    let by_child = rig.ax(&["run", "--dir", ".", "--mount", ".venv", "--", "sh", "-ec", &script]);
    assert_eq!(by_child, format!("{edited}\napp of the sandbox"));

    // A project that was not copied is still the host's, and so is the virtualenv.
    let beside = ["run", "--dir", ".", "--mount", ".venv", "--mount", "../work-too", "--", "other"];
    assert_eq!(rig.ax(&beside), "other of the host");
    assert_eq!(
        rig.ax(&["run", "--mount", ".", "--", &format!("{}/.venv/bin/app", rig.work().display())]),
        "app of the host"
    );
    assert_eq!(sh(&rig.work(), ".venv/bin/app"), "app of the host");
}
