//! Programs that are installed in the user's home folder, and their configuration.

mod editable;
mod presets;

use ax_scripted::Answer;
use serde_json::json;

use super::{exec, give_home, give_model, sh};
use crate::rig::{Done, Rig};

/// Makes `~/pythons/3`, a Python that the sandbox lacks, as pyenv and uv do.
const OWN_PYTHON: &str = r#"cd ../user; mkdir -p pythons/3/bin pythons/3/lib; cp -L /usr/bin/python3 pythons/3/bin/python3.x
    ln -s python3.x pythons/3/bin/python3; echo secret > pythons/3/notes
    library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
    cp -rs "$library" pythons/3/lib"#;
const PREFIX: &str = "import sys; print(sys.base_prefix)";

/// Runs a command that must fail with advice, and then follows the advice.
#[track_caller]
fn mended(rig: &Rig, command: &[&str]) -> (String, Done) {
    let failed = rig.run(&[&["run", "--"], command].concat());
    let (_, flags) = failed.err.split_once("from this machine, add ").unwrap_or_else(|| panic!("{failed:?}"));
    assert!(matches!(failed.code, 126 | 127), "{failed:?}");
    (flags.into(), rig.run(&[&["run"], &flags.split(' ').collect::<Vec<_>>()[..], &["--"], command].concat()))
}

#[test]
fn a_program_from_npm_is_named_with_the_mount_that_makes_it_run() {
    let mut rig = Rig::new();
    let home = give_home(&mut rig, &[".npm-global/bin", "other", "runtime/bin"]);
    rig.write(
        "package/package.json",
        json!({"name": "agent", "version": "1.0.0", "bin": {"agent": "main.js"}}).to_string(),
    );
    rig.write("package/main.js", "#!/usr/bin/env node\nconsole.log(require('./package.json').name, process.env.PATH)");
    let npm = "npm install --global --offline --no-audit --install-links --cache ../cache --prefix ../user/.npm-global";
    sh(&rig.work(), &format!("{npm} ./package"));
    let (flags, done) = mended(&rig, &["agent"]);
    assert_eq!(flags, format!("--mount {home}/.npm-global"));
    assert_eq!(done.out, format!("agent {home}/.npm-global/bin:{}", rig.ax(&["run", "--", "printenv", "PATH"])));
    assert_eq!(mended(&rig, &["sh", "-c", "cd /tmp && agent"]).0, flags);
    assert!(rig.run(&["run", "-d", "--", "agent"]).err.ends_with(&flags));
    assert!(!rig.refused(&["run", "--", "nowhere"]).contains("--mount"));
    let own_path = ["run", "--mount", &home, "--env", "PATH=/usr/bin", "--", "printenv", "PATH"];
    assert_eq!(rig.ax(&own_path), "/usr/bin");

    let script = r"cd ../user; mkdir -p other runtime/bin; cp /usr/bin/echo runtime/bin/runtime
        printf '#!/usr/bin/env runtime\n' > other/helper; chmod +x other/helper";
    sh(&rig.work(), script);
    let (flags, done) = mended(&rig, &["helper"]);
    assert_eq!((flags, done.code), (format!("--mount {home}/other --mount {home}/runtime/bin"), 0));

    let _model = give_model(&mut rig, vec![Answer::bash("agent"), Answer::text("It is missing.")]);
    assert!(rig.run(&exec("go")).err.contains(&format!("add --mount {home}/.npm-global to a new conversation")));
}

#[test]
fn a_mounted_virtualenv_brings_its_interpreter_and_nothing_else() {
    let mut rig = Rig::new();
    let home = give_home(&mut rig, &[]);
    let venvs = "for flags in venv '--copies app/copied'; do pythons/3/bin/python3 -m venv --without-pip $flags; done";
    sh(&rig.work(), &format!("{OWN_PYTHON}; {venvs}"));
    let (venv, prefix) = (format!("{home}/venv"), format!("{home}/pythons/3"));
    assert_eq!(rig.ax(&["run", "--mount", &venv, "--", "python3", "-c", PREFIX]), prefix);
    assert_eq!(rig.ax(&["run", "--mount", &venv, "--", "ls", &prefix]), "bin\nlib");
    let script = format!("{home}/app/copied/bin/python -c '{PREFIX}'");
    assert_eq!(rig.ax(&["run", "--mount", &format!("{home}/app"), "--", "sh", "-c", &script]), prefix);
    let advice = rig.refused(&["run", "--", "../user/venv/bin/python"]);
    assert!(advice.contains("venv, and run it as /"), "{advice}");

    // As a cloned repository could have it.
    let script =
        "cd ../user; mkdir -p odd/bin private/bin; touch private/bin/python; ln -s $PWD/private/bin/python odd/bin
        echo home = $PWD/private/bin > odd/pyvenv.cfg";
    sh(&rig.work(), script);
    assert_eq!(rig.ax(&["run", "--mount", &format!("{home}/odd"), "--", "ls", &home]), "odd");
}

#[test]
fn the_advice_for_a_projects_virtualenv_names_it_and_works() {
    let mut rig = Rig::new();
    let home = give_home(&mut rig, &["shims"]);
    let script = "/usr/bin/python3 -m venv --without-pip .venv; echo .venv > .gitignore; mkdir -p ../user/shims
        ln -s python .venv/bin/own-python; cp /bin/true ../user/shims/own-python";
    sh(&rig.work(), script);
    let venv = rig.work().join(".venv").display().to_string();
    let prefix = |flags: &[&str], python: &str| {
        rig.run(&[&["run"], flags, &["--", python, "-c", "import sys; print(sys.prefix)"]].concat())
    };
    let (flags, python) = (["--mount", ".venv", "--dir", "."], format!("{venv}/bin/python"));
    let advice = prefix(&flags, ".venv/bin/python").err;
    assert!(advice.ends_with(&format!("from this machine, run it as {python}")), "{advice}");
    assert_eq!(prefix(&flags, &python).out, venv);

    let advice = prefix(&["--mount", "."], "own-python").err;
    assert!(advice.ends_with(&format!("add --mount {venv}")) && !advice.contains(&home), "{advice}");
    assert_eq!(prefix(&["--mount", ".", "--mount", &venv], "own-python").out, venv);
}

#[test]
fn a_program_that_is_laid_out_as_pipx_does_it_runs_with_the_mounts_that_are_named() {
    let mut rig = Rig::new();
    let (home, venv) = (give_home(&mut rig, &[".local/bin"]), ".local/share/pipx/venvs/agent");
    let script = format!(
        "{OWN_PYTHON}; pythons/3/bin/python3 -m venv --without-pip {venv}; mkdir -p .local/bin .local/lib
        printf '#!%s/{venv}/bin/python\\n{PREFIX}' $PWD > {venv}/bin/agent; chmod +x {venv}/bin/agent
        ln -s $PWD/{venv}/bin/agent .local/bin"
    );
    sh(&rig.work(), &script);
    let (flags, done) = mended(&rig, &["agent"]);
    assert_eq!(flags, format!("--mount {home}/.local/bin --mount {home}/{venv}"));
    assert_eq!(done.out, format!("{home}/pythons/3"));
    assert_eq!(rig.ax(&["run", "--mount", &format!("{home}/.local"), "--", "agent"]), done.out);
}

#[test]
fn copies_seed_a_home_that_may_change_and_is_kept_while_the_users_stays_as_it_is() {
    let mut rig = Rig::new();
    let home = give_home(&mut rig, &[]);
    let script =
        "cd ../user; mkdir -p .config/agent dotfiles; echo '*' > .config/agent/.gitignore; echo one > .config/agent/rc
        echo two > dotfiles/key; chmod 600 dotfiles/key; ln -s dotfiles/key .key; echo three > ../work/local";
    sh(&rig.work(), script);
    let (folder, link) = (format!("{home}/.config/agent"), format!("{home}/.key"));
    let copies = ["--copy", &folder, "--copy", &link, "--copy", "local:~/.config/agent/", "--copy", "local:renamed"];
    let script = "cd; cat .config/agent/rc .key .config/agent/local renamed | xargs; stat -c %a .key; echo new > .key";
    assert_eq!(
        rig.ax(&[&["run", "--name", "t"], &copies[..], &["--", "sh", "-c", script]].concat()),
        "one two three three\n600"
    );
    rig.ax(&["cp", "t:/home/agent/.key", "kept"]);
    assert_eq!((sh(&rig.work(), "cat kept ../user/.key"), rig.ax(&["diff", "t"])), ("new\ntwo".into(), String::new()));

    let model = give_model(&mut rig, vec![Answer::bash("cat ~/.key"), Answer::text("done")]);
    rig.ax(&[&exec("go")[..], &copies].concat());
    assert_eq!(model.requests()[1].tool_results[0].text, "two\n");

    for (copy, why) in [
        ("absent", "No such file"),
        ("local:/etc/rc", "--mount"),
        ("local:../x", "--mount"),
        ("../home", "state of ax"),
    ] {
        assert!(rig.refused(&["run", "--copy", copy, "--", "true"]).contains(why), "{copy}");
    }
}

#[test]
fn a_manifests_copies_are_read_once_and_are_for_the_owner() {
    let rig = Rig::new();
    let address = rig.serve();
    let manifest = |to: &str| {
        let spec = json!({"suspend": true, "command": ["cat", to], "copies": [{"path": "rc", "to": to}]});
        let task = json!({"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": "t"}, "spec": spec});
        rig.write("task.json", task.to_string());
        ["apply", "-f", "task.json"]
    };
    rig.write("rc", "first");
    assert!(rig.refused(&manifest("/etc/rc")).contains("below /home/agent"));
    assert!(rig.refused(&[&manifest("/home/agent/.rc")[..], &["--server", &address]].concat()).contains("owner"));
    assert!(rig.refused(&["--server", &address, "run", "--copy", "rc", "--", "true"]).contains("owner"));
    rig.ax(&manifest("/home/agent/.rc"));
    rig.write("rc", "second");
    assert!(rig.ax(&manifest("/home/agent/.rc")).ends_with("unchanged"));
    assert!(rig.refused(&manifest("/home/agent/.other")).contains("delete the Task"));
    rig.ax(&["resume", "t"]);
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "first");
}

#[test]
fn tools_in_the_hosts_usr_find_their_settings_and_not_the_files_that_hold_logins() {
    let script = r#"cd /tmp; mvn --batch-mode -v | grep -o 'Apache Maven'
        Rscript -e 'cat(stats::median(1:5), "\n", sep = "")'
        php -r 'echo ctype_digit("1") ? "extensions" : "", "\n";'
        pdflatex -interaction=batchmode '\documentclass{article}\begin{document}x\end{document}' >/dev/null; ls *.pdf
        test ! -e /etc/maven/settings.xml; test ! -e /etc/R/Rprofile.site
        ! grep -i 'password\|default_pw' /etc/php/*/cli/php.ini /etc/java*/net.properties"#;
    for rig in Rig::for_each_user() {
        // The second sandbox is one that was built ahead.
        for _ in 0..2 {
            assert_eq!(rig.ax(&["run", "--", "sh", "-ec", script]), "Apache Maven\n3\nextensions\ntexput.pdf");
        }
        rig.ax(&["run", "--mount", "/etc/maven", "--", "test", "-s", "/etc/maven/settings.xml"]);
    }
}
