//! Turns a script into the arguments of a shell.
//!
//! A session is no process. Each of its scripts gets a new shell, which reads the session's variables, functions and
//! folder from a file and writes them back when it exits. So a session is saved, forked and rewound with the files.

use std::collections::BTreeMap;

/// Restores the session in `$__ax_file`, arranges to save it, and applies the call's own variables.
/// It is one line, so that the script's own lines keep their numbers.
const SESSION: &str = concat!(
    r#"if [ -f "$__ax_file" ]; then . "$__ax_file" 2>/dev/null; cd -P .; fi; "#,
    r#"trap '{ set +eux; __ax_folder=$PWD; if [ -n "$BASH_VERSION" ]; then "#,
    r#"while IFS= read -r __ax_name; do case $__ax_name in "#,
    r#"BASH*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SRANDOM|SECONDS|"#,
    r#"SHELLOPTS|SHLVL|UID|_|__ax_name|__ax_file) ;; *) declare -p "$__ax_name";; esac; done < <(compgen -v); declare -f; "#,
    r#"else set; export -p; fi >| "$__ax_file"; } 2>/dev/null' EXIT; "#,
    r#"[ "$1" = true ] || [ -z "$__ax_folder" ] || cd -- "$__ax_folder" 2>/dev/null || { "#,
    r#"echo "the script was not run: the session cannot enter $__ax_folder, and is now in $PWD" >&2; exit 126; }; "#,
    r#"shift; [ $# = 0 ] || export "$@"; set --; "#,
);

pub(super) fn plain(shell: &str, script: &str) -> Vec<String> {
    [shell, "-c", script].map(String::from).into()
}

/// `session` has been checked to be a plain word. With `has_cwd`, the shell stays in the folder that it starts in.
pub(super) fn in_session(
    shell: &str,
    script: &str,
    session: &str,
    has_cwd: bool,
    env: &BTreeMap<String, String>,
) -> Vec<String> {
    // Other shells cannot even parse bash's process substitution.
    let prelude = if shell == "bash" { SESSION.into() } else { SESSION.replace(" < <(compgen -v)", "") };
    let script = format!("__ax_file=/tmp/.ax-session-{session}; {prelude}{script}");
    let variables = env.iter().map(|(name, value)| format!("{name}={value}"));
    [shell, "-c", &script, shell, &has_cwd.to_string()].map(String::from).into_iter().chain(variables).collect()
}
