//! The texts of the systemd unit and of its file of variables.

use std::path::Path;

use anyhow::{Context, Result};
use ax_config::home::Home;

/// The unit's name. Each folder and each ax.yaml has a server, and so a unit, of its own.
pub(super) fn name(home: &Home) -> String {
    let usual = std::env::home_dir().and_then(|user| user.join(".local/state/ax").canonicalize().ok());
    match usual.as_ref() == Some(&home.folder) {
        true => "ax.service".into(),
        false => format!("ax-{}.service", &blake3::hash(home.folder.as_os_str().as_encoded_bytes()).to_hex()[..8]),
    }
}

/// Returns a path with systemd's specifiers escaped. The characters that are refused have no escape in some settings.
fn escaped(path: &Path) -> Result<String> {
    let is_plain = |text: &&str| !text.contains(|c: char| c.is_control() || "\"'\\$*?[".contains(c));
    let text = path.to_str().filter(is_plain).with_context(|| {
        format!("a systemd unit cannot name {path:?}; use a path without quotes, backslashes, `$`, `*`, `?` and `[`")
    })?;
    Ok(text.replace('%', "%%"))
}

pub(super) fn text(home: &Home, program: &Path, variables: &Path) -> Result<String> {
    let config = home.config.as_deref().map(escaped).transpose()?;
    let config = config.map(|path| format!(" --config \"{path}\"")).unwrap_or_default();
    let (program, root, variables) = (escaped(program)?, escaped(&home.root)?, escaped(variables)?);
    Ok(format!(
        r#"# Written by `ax daemon install`, which replaces it. Use `systemctl --user edit` for changes of your own.
[Unit]
Description=ax server
# It keeps trying, because a full disk or a database that is away may last for hours.
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart="{program}" serve --service{config}
Environment="AX_HOME={root}"
EnvironmentFile=-{variables}
# An ax.yaml in the home folder must not be taken for this server's.
WorkingDirectory=/
# `ax daemon stop` stops it until the next command or boot.
Restart=on-failure
RestartSec=5
# The server divides its cgroup among the sandboxes, to enforce their limits.
Delegate=yes
TasksMax=infinity
OOMPolicy=continue
# Only the server gets SIGTERM, so that it can stop its sandboxes in order.
KillMode=mixed
TimeoutStopSec=100

[Install]
WantedBy=default.target
"#
    ))
}

/// Returns the text of a file of variables in which `variables` are set, and the other lines of `earlier` are kept.
pub(super) fn with_variables(earlier: &str, variables: &[(String, String)]) -> String {
    let is_replaced =
        |line: &str| line.split_once('=').is_some_and(|(set, _)| variables.iter().any(|(name, _)| name == set));
    let kept = earlier.lines().filter(|line| !is_replaced(line)).map(|line| format!("{line}\n"));
    let quoted = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$").replace('`', r"\`");
    kept.chain(variables.iter().map(|(name, value)| format!("{name}=\"{}\"\n", quoted(value.trim_end())))).collect()
}
