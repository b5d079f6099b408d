//! `ax run --preset`: a coding agent that is installed on this machine, with all that it needs.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, bail};
use ax_config::{Config, Preset};
use ax_core::model::ModelName;
use ax_core::spec::{Mount, Profile, TaskSpec};

use super::installation::Installation;
use crate::client::{Client, local};
use crate::exit::usage;
use crate::text;

/// A preset, and what this machine adds to it.
pub(super) struct ResolvedPreset {
    preset: Preset,
    installation: Installation,
    git_identity: Vec<(String, String)>,
}

impl ResolvedPreset {
    /// Looks up the preset `name` and its installed program. `flags` is the sandbox that the command line describes,
    /// and `dir` is the project's folder.
    pub(super) async fn find(client: &Client, name: &str, flags: &Profile, dir: Option<&Path>) -> Result<Self> {
        let (config, is_named) = match client.home() {
            Some(home) => (local::config(home)?, home.confirmed),
            None if Path::new("ax.yaml").is_file() => (Config::load(Path::new("ax.yaml"))?, false),
            None => (Config::default(), false),
        };
        let (mut built_in, mut configured) = (Preset::built_in()?, config.presets);
        let (preset, is_trusted) = match (configured.remove(name), built_in.remove(name)) {
            (Some(_), Some(_)) if !is_named => return Err(untrusted(name, "takes the place of the built-in one")),
            (Some(preset), _) => (preset, is_named),
            (None, Some(preset)) => (preset, true),
            (None, None) => {
                built_in.append(&mut configured);
                let names = text::line(&Vec::from_iter(built_in.into_keys()).join(", "));
                return Err(usage(format!("there is no preset {name:?}; use one of {names}, or add it to ax.yaml")));
            }
        };
        // A remote server does not have this machine's files, and an image may have the program itself.
        let installation = match client.is_local().then(|| Installation::find(&preset.command, flags)).flatten() {
            Some(installation) => installation,
            None if client.is_local() && flags.image.is_empty() => {
                bail!(
                    "the preset {name} runs {}, which is not installed or not in your PATH",
                    text::word(&preset.command)
                )
            }
            None => Installation { program: preset.command.clone(), ..Installation::default() },
        };
        if !is_trusted {
            if let Some(path) = preset.mounts.iter().chain(&installation.mounts).next() {
                return Err(untrusted(name, &format!("would mount {}", text::word(&path.to_string_lossy()))));
            } else if let Some(rule) = preset.allow.first() {
                return Err(untrusted(name, &format!("would let the sandbox reach {rule}")));
            }
        }
        Ok(Self { preset, installation, git_identity: git_identity(dir.unwrap_or(Path::new("."))).await })
    }

    /// Returns the model to use, given the value of `--model`. It refuses a provider that the preset cannot call.
    pub(super) fn model(&self, named: Option<String>) -> Result<Option<String>> {
        let provider = |model: &Option<String>| Some(model.as_ref()?.parse::<ModelName>().ok()?.provider);
        if let Some((needed, other)) = provider(&self.preset.model).zip(provider(&named))
            && needed != other
        {
            let command = text::word(&self.preset.command);
            return Err(usage(format!("{command} calls {needed}'s API, not {other}'s; write --model {needed}/NAME")));
        }
        Ok(named.or_else(|| self.preset.model.clone()))
    }

    pub(super) fn files(&self) -> &[(String, String)] {
        &self.preset.files
    }

    /// Adds the preset, except for its files, to a spec whose command holds the user's arguments. Flags take
    /// precedence.
    pub(super) fn apply(&self, spec: &mut TaskSpec) {
        let Self { preset, installation, git_identity } = self;
        spec.command.splice(0..0, command_line(&installation.program, &preset.args));
        let profile = &mut spec.profile;
        let given = std::mem::take(&mut profile.env).into_iter().map(|variable| (variable.name, variable.value));
        profile.set_variables(git_identity.iter().chain(&preset.env).cloned().chain(given));
        for path in preset.mounts.iter().chain(&installation.mounts) {
            if !profile.mounts.iter().any(|mount| path.starts_with(&mount.path)) {
                profile.mounts.push(Mount { path: path.clone() });
            }
        }
        profile.search_path.extend(installation.search_path.iter().cloned());
        profile.allow.extend(preset.allow.iter().cloned());
    }
}

/// Returns the error for a preset in an ax.yaml that the user did not name, and that may have come with a cloned
/// repository.
fn untrusted(name: &str, what: &str) -> anyhow::Error {
    usage(format!("the preset {name} in ./ax.yaml {what}; if you trust that file, name it with --config ax.yaml"))
}

/// Returns the command for a preset. If an argument has `${NAME}`, a shell in the sandbox expands that and nothing
/// else, because only the sandbox knows its variables.
fn command_line(program: &str, args: &[String]) -> Vec<String> {
    if !args.iter().any(|arg| arg.contains("${")) {
        return [program.to_owned()].into_iter().chain(args.iter().cloned()).collect();
    }
    let literal =
        |text: &str| if text.is_empty() { String::new() } else { format!("'{}'", text.replace('\'', r"'\''")) };
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let word = |arg: &String| {
        let mut pieces = arg.split("${");
        let start = literal(pieces.next().unwrap_or_default());
        let word = pieces.fold(start, |word, piece| match piece.split_once('}').filter(|(name, _)| is_name(name)) {
            Some((name, rest)) => format!("{word}\"${{{name}}}\"{}", literal(rest)),
            None => word + &literal(&format!("${{{piece}")),
        });
        if word.is_empty() { "''".into() } else { word }
    };
    let script = format!("exec \"$0\" {} \"$@\"", Vec::from_iter(args.iter().map(word)).join(" "));
    vec!["sh".into(), "-c".into(), script, program.into()]
}

/// Returns the git author and committer of the user's commits in `dir`, as variables. The git configuration is not
/// copied, because it may hold tokens and because Gemini CLI hides it from the commands that it runs.
async fn git_identity(dir: &Path) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for role in ["AUTHOR", "COMMITTER"] {
        let mut git = tokio::process::Command::new("git");
        git.args(["var", &format!("GIT_{role}_IDENT")]).current_dir(dir).stdin(Stdio::null());
        let ident = git.output().await.map(|output| output.stdout).unwrap_or_default();
        if let Some((name, rest)) = String::from_utf8_lossy(&ident).split_once(" <")
            && let Some((email, _)) = rest.split_once('>')
        {
            variables.extend([(format!("GIT_{role}_NAME"), name.into()), (format!("GIT_{role}_EMAIL"), email.into())]);
        }
    }
    variables
}
