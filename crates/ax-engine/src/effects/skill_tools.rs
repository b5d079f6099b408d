//! `activate_skill` and `run_skill_script`. Both use the skill as the sandbox has it.

use std::path::Path;

use ax_config::skill::{SKILL_FILE, split};
use ax_core::conversation::Script;
use ax_core::event::Skill;
use ax_core::message::MAX_MESSAGE_BYTES;
use ax_host::Host;

use super::file_tools::cannot;

const MOST_LISTED: usize = 100;
/// The shell script that runs a skill's script. It allows for lost execute bits, and for a `#!` line that ends in CR.
const RUNNER: &str = r##"cd "$1" || exit; script=scripts/$2; shift 2
[ -f "$script" ] || { echo "There is no $script. The skill has:" $(ls scripts 2>/dev/null); exit 127; }
IFS= read -r first < "$script"
case $first in "#!"*) set -f; exec $(printf %s "${first#??}" | tr -d '\r') "$script" "$@";; esac
case $script in
*.py) exec python3 "$script" "$@";;
*.js | *.mjs | *.cjs) exec node "$script" "$@";;
*.sh) exec sh "$script" "$@";;
esac
exec "$script" "$@""##;

pub(super) fn command(Script { skill, file, args }: Script) -> Vec<String> {
    ["sh".into(), "-c".into(), RUNNER.into(), "sh".into(), skill.folder, file].into_iter().chain(args).collect()
}

pub(super) async fn activate(host: &Host, Skill { folder, .. }: Skill) -> Result<String, String> {
    let path = format!("{folder}/{SKILL_FILE}");
    let bytes = host.files().read(path.as_ref(), MAX_MESSAGE_BYTES).await.map_err(|why| cannot("read", &path, &why))?;
    let text = String::from_utf8_lossy(&bytes);
    let instructions = split(&text).map_or(&*text, |(_, instructions)| instructions);
    let files = host.files().list(folder.as_ref(), MOST_LISTED).await.map_err(|why| cannot("list", &folder, &why))?;
    let others = files.iter().filter(|file| *file != Path::new(SKILL_FILE));
    let files: String = others.map(|file| format!("\n{}", file.display())).collect();
    let more = if files.is_empty() { "" } else { " Read its other files when they are needed:" };
    Ok(format!("{instructions}\n\nThis skill is in {folder}.{more}{files}"))
}
