//! `ax run --preset`, with small programs that are laid out as the real ones are.

use ax_scripted::Provider;

use super::OWN_PYTHON;
use crate::everyday::{give_home, give_model, sh};
use crate::rig::Rig;

/// Installs `claude` as npm does under nvm, `codex` as a lone file, and logins beside both. Each runs its last argument.
const INSTALL: &str = r#"cd ../user; package=.local/lib/node_modules/agent; node=.nvm/v1
    mkdir -p $package .local/bin .local/etc $node/bin $node/lib $node/etc .codex/bin .claude
    cp /bin/sh $node/bin/runtime; echo 'for last; do :; done; eval "$last"' > $package/library
    printf '#!/usr/bin/env runtime\n. "${0%%/*}/library"' > $package/main; ln -s ../lib/node_modules/agent/main .local/bin/claude
    { echo '#!/bin/sh'; cat $package/library; } > .codex/bin/codex; chmod +x $package/main .codex/bin/codex
    for file in .local/bin/deploy .local/etc/npmrc $node/etc/npmrc .codex/auth.json .claude/.credentials.json .claude.json
    do echo SECRET > $file; done
    printf '[user]\nname = "Zoë O'"'"'Neil"\nemail = home@example.com\n[github]\ntoken = SECRET\n' > .gitconfig"#;

fn installed() -> (Rig, String) {
    install(Rig::new())
}

fn install(mut rig: Rig) -> (Rig, String) {
    let home = give_home(&mut rig, &[".local/bin", ".nvm/v1/bin", ".codex/bin"]);
    sh(&rig.work(), INSTALL);
    (rig, home)
}

#[test]
fn a_preset_brings_the_program_and_the_git_identity_and_none_of_the_users_logins() {
    let (mut rig, home) = installed();
    let model = give_model(&mut rig, Vec::new());
    rig.env.extend(model.env(Provider::OpenAi));
    sh(&rig.work(), "git init -q; git config user.email work@example.com");
    let script = format!(
        "git commit -q --allow-empty -m x; git log --format='%an <%ae> %ce'; grep -rl SECRE. {home} ~; env | grep 'SECRE[T]'
        echo $AX_MODEL"
    );
    for (preset, provider) in [("claude", Provider::Anthropic), ("codex", Provider::OpenAi)] {
        let expected = format!("Zoë O'Neil <work@example.com> work@example.com\n{}", provider.default_model());
        assert_eq!(rig.ax(&["run", "--dir", ".", "--preset", preset, "--", &script]), expected);
    }
}

#[test]
fn a_preset_runs_a_program_from_pipx_with_its_own_python() {
    let (mut rig, home) = installed();
    let script = format!(
        "{OWN_PYTHON}; pythons/3/bin/python3 -m venv --without-pip venv; echo SECRET > venv/pip.conf
        printf '#!%s/venv/bin/python\\nimport os, sys; print(sys.base_prefix, \"pip.conf\" in os.listdir(sys.prefix))' $PWD \\
            > venv/bin/agent; chmod +x venv/bin/agent; ln -s $PWD/venv/bin/agent .local/bin"
    );
    sh(&rig.work(), &script);
    rig.configure("presets: {mine: {command: agent}}");
    assert_eq!(rig.ax(&["run", "--preset", "mine"]), format!("{home}/pythons/3 False"));
}

#[test]
fn flags_win_over_a_preset_and_a_mistake_is_named() {
    let (mut rig, _) = installed();
    let _model = give_model(&mut rig, Vec::new());
    let flags = "run --preset claude --model anthropic/other --env GIT_AUTHOR_NAME=me --";
    let script = "echo $1 $AX_MODEL $GIT_AUTHOR_NAME";
    let arguments: Vec<_> = flags.split(' ').chain([script]).collect();
    assert_eq!(rig.ax(&arguments), "--dangerously-skip-permissions other me");
    for (flags, why) in [
        ("--preset clod", "use one of claude, codex, gemini"),
        ("--preset gemini", "not installed or not in your PATH"),
        ("--preset claude --model openai/m", "--model anthropic/NAME"),
        ("--preset claude --recovery replay", "what you type is not recorded"),
        ("--preset codex", "set OPENAI_API_KEY"),
    ] {
        let error = rig.refused(&Vec::from_iter(["run"].into_iter().chain(flags.split(' '))));
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn what_a_preset_needs_is_added_to_the_settings_that_the_user_copies() {
    let mut rig = Rig::new();
    let files = r#"{c/a.json: '{"x": {"needed": 1}}', c/lacking: preset, c/own: preset, c/link.json: '{}'}"#;
    rig.configure(&format!("presets: {{mine: {{command: sh, args: [-c], files: {files}}}}}"));
    rig.write("c/a.json", "\u{feff}{\"x\": {\"needed\": 0, \"url\": \"a://SECRET\"}} // Mine.\r\n");
    rig.write("c/own", "user");
    sh(&rig.work(), "echo '{\"key\": 1}' > outside; ln -s ../outside c/link.json");
    let run =
        ["run", "--preset", "mine", "--copy", "c:c", "--", "cd ~/c; cat a.json lacking own link.json | tr -d ' \n'"];
    assert_eq!(rig.ax(&run), r#"{"x":{"needed":1,"url":"a://SECRET"}}presetuser{}"#);
    assert!(!rig.ax(&["get", "tasks", "-o", "json"]).contains("SECRET"));
    rig.write("c/a.json", "{");
    assert!(rig.refused(&run).contains("a.json is not valid JSON"));
}

#[test]
fn a_preset_in_ax_yaml_gets_host_paths_and_a_network_only_if_the_file_is_named() {
    let (rig, _) = install(Rig::on_sqlite());
    rig.write("data/note", "shown");
    let yaml = r#"presets:
      plain:
        command: printf
        args: ["[%s]", "${WHO}'s `id` $(id) $WHO ${no name}", ""]
        env: {WHO: "a b"}
      settings: {command: cat, args: ["${HOME}/.config/rc"], files: {.config/rc: text}}
      mounted: {command: cat, mounts: [data]}
      installed: {command: codex}
      connected: {command: "true", allow: [site.test]}
      claude: {command: echo, args: [mine]}"#;
    rig.write("ax.yaml", yaml);
    assert_eq!(rig.ax(&["run", "--preset", "plain", "--", "${WHO}"]), "[a b's `id` $(id) $WHO ${no name}][][${WHO}]");
    assert_eq!(rig.ax(&["run", "--preset", "settings"]), "text");
    let note = rig.work().join("data/note").display().to_string();
    for (preset, argument, output) in [
        ("mounted", &*note, "shown"),
        ("installed", "echo ran", "ran"),
        ("connected", "", ""),
        ("claude", "too", "mine too"),
    ] {
        let arguments = ["run", "--preset", preset, "--", argument];
        assert!(rig.refused(&arguments).contains("name it with --config ax.yaml"), "{preset}");
        assert_eq!(rig.ax(&[&["--config", "ax.yaml"], &arguments[..]].concat()), output);
    }
    rig.write("bad.yaml", "presets:\n  bad: {comand: x, model: a b, files: {../rc: x}}");
    let errors = rig.refused(&["--config", "bad.yaml", "run", "--preset", "bad"]);
    let expected = ["did you mean \"command\"", "command is required", "PROVIDER/NAME", "sandbox's home folder"];
    assert!(expected.iter().all(|error| errors.contains(error)), "{errors}");
}

#[test]
fn a_preset_with_files_works_on_a_server_that_is_not_the_users_own() {
    let rig = Rig::new();
    let address = rig.serve();
    let project =
        rig.write("project/ax.yaml", "presets: {mine: {command: cat, args: [/home/agent/rc], files: {rc: text}}}");
    let mut command = rig.command(&["--server", &address, "run", "--preset", "mine"]);
    let done = crate::rig::finish(command.current_dir(project.parent().unwrap()).spawn().unwrap());
    assert_eq!((done.code, done.out.as_str()), (0, "text"), "{}", done.err);
}
