//! Turns a script into the arguments of a shell.
//!
//! A session is no process. Each of its scripts gets a new shell, which reads the session's variables, functions and
//! folder from a file and writes them back when it exits. So a session is saved, forked and rewound with the files.

use std::collections::BTreeMap;

/// Restores the session in `$__ax_file`, arranges to save it, and enters its folder.
/// No other user can read the file, or put one in its place. It is one line, so that the script's own lines keep their numbers.
const SESSION: &str = concat!(
    r#"if [ -O "$__ax_file" ]; then . "$__ax_file" 2>/dev/null; cd -P .; fi; "#,
    r#"trap '{ set +eux; umask 077; eval "$__ax_undo"; unset __ax_undo; __ax_folder=$PWD; if [ -n "$BASH_VERSION" ]; then "#,
    r#"while IFS= read -r __ax_name; do case $__ax_name in "#,
    r#"BASH*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SRANDOM|SECONDS|"#,
    r#"SHELLOPTS|SHLVL|UID|_|__ax_name|__ax_file) ;; *) declare -p "$__ax_name";; esac; done < <(compgen -v); declare -f; "#,
    r#"else set; export -p; fi >| "$__ax_file"; } 2>/dev/null' EXIT; "#,
    r#"[ "$1" = true ] || [ -z "$__ax_folder" ] || cd -- "$__ax_folder" 2>/dev/null || { "#,
    r#"echo "the script was not run: the session cannot enter $__ax_folder, and is now in $PWD" >&2; exit 126; }; "#,
);

/// Exports the call's own variables, whose values are the shell's arguments, until the script ends. They may be secrets,
/// so the session is saved without them.
fn export_for_one_call<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let (mut remember, mut undo) = (String::new(), String::new());
    for name in names {
        let old = format!("__ax_old_{name}");
        remember += &format!("{old}=${{{name}+x${name}}}; ");
        undo += &format!("case ${old} in x*) {name}=${{{old}#x}};; *) unset {name};; esac; unset {old}; ");
    }
    format!(r#"{remember}__ax_undo='{undo}'; shift; [ $# = 0 ] || export "$@"; set --; "#)
}

/// Whether a shell can have a variable of this name.
pub(super) fn is_variable(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

pub(super) fn plain(shell: &str, script: &str) -> Vec<String> {
    [shell, "-c", script].map(String::from).into()
}

/// `session` and the names in `env` are checked to be plain words. With `has_cwd`, the shell stays in the folder that it starts in.
pub(super) fn in_session(
    shell: &str,
    script: &str,
    session: &str,
    has_cwd: bool,
    env: &BTreeMap<String, String>,
) -> Vec<String> {
    // Other shells cannot even parse bash's process substitution.
    let prelude = if shell == "bash" { SESSION.into() } else { SESSION.replace(" < <(compgen -v)", "") };
    let exports = export_for_one_call(env.keys());
    let script = format!("__ax_file=/tmp/.ax-session-{session}; {prelude}{exports}{script}");
    let variables = env.iter().map(|(name, value)| format!("{name}={value}"));
    [shell, "-c", &script, shell, &has_cwd.to_string()].map(String::from).into_iter().chain(variables).collect()
}
