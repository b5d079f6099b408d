//! `activate_skill` and `run_skill_script`. Both use the skill as the sandbox has it.

use ax_config::skill::{SKILL_FILE, split};
use ax_core::conversation::{Script, Skill};

use super::file_tools;
use crate::sandbox::RunSandbox;

const MOST_LISTED: usize = 100;
/// Folders lose their execute bits on many journeys, and files from Windows end their first line in CR.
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

pub(super) async fn activate(sandbox: &RunSandbox, Skill { folder, .. }: Skill) -> Result<String, String> {
    let text = file_tools::whole(sandbox, format!("{folder}/{SKILL_FILE}")).await?;
    let instructions = split(&text).map_or(text.as_str(), |(_, instructions)| instructions);
    let mut files = file_tools::list(sandbox, folder.clone(), MOST_LISTED).await?;
    files = files.lines().filter(|file| *file != SKILL_FILE).map(|file| format!("\n{file}")).collect();
    let more = if files.is_empty() { "" } else { " Read its other files when they are needed:" };
    Ok(format!("{instructions}\n\nThis skill is in {folder}.{more}{files}"))
}
