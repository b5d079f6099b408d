//! The mapping `presets`: what `ax run --preset` needs to know to run a coding agent.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use ax_core::model::{ModelName, Provider};
use ax_core::spec::ModelRef;

use super::mcp::rule;
use super::{ConfigError, host_path};
use crate::yaml::{Field, File};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Preset {
    /// A name to look for in the user's `PATH`, or an absolute path.
    pub command: String,
    /// The arguments that come before the user's. `${NAME}` in one expands to a variable of the sandbox.
    pub args: Vec<String>,
    /// `PROVIDER/NAME`, or the name of a Model.
    pub model: Option<String>,
    pub env: Vec<(String, String)>,
    /// Paths below the sandbox's home folder, and their texts.
    pub files: Vec<(String, String)>,
    pub mounts: Vec<PathBuf>,
    pub allow: Vec<String>,
}

impl Preset {
    /// Returns the built-in presets by name.
    pub fn built_in() -> Result<BTreeMap<String, Self>, ConfigError> {
        let file = File::read("the built-in presets", include_str!("presets.yaml").as_bytes());
        let presets = file.documents().flat_map(|document| read(&document, Path::new("/"))).collect();
        file.finish(presets)
    }

    fn read(preset: &Field<'_>, folder: &Path) -> Self {
        let [command, args, model, env, files, mounts, allow] =
            preset.keys(["command", "args", "model", "env", "files", "mounts", "allow"]);
        let program = |text: &str| (text.starts_with('/') || !text.contains(['/', ' '])).then(|| text.to_owned());
        let model_name = |text: &str| match text.parse::<Provider>() {
            Ok(provider) => Some(ModelName { provider, name: provider.default_model().into() }.to_string()),
            Err(_) => text.parse::<ModelRef>().ok().map(|model| model.name),
        };
        let pair = |(name, value): (&str, Field<'_>)| Some((name.to_owned(), value.text()?.to_owned()));
        let is_in_home = |path: &str| {
            Path::new(path).components().all(|part| matches!(part, Component::Normal(name) if name != "~"))
        };
        for (_, file) in files.entries().into_iter().filter(|(path, _)| !is_in_home(path)) {
            file.error("must be relative to the sandbox's home folder, as in .config/agent.toml");
        }
        Self {
            command: command.required().parse("a name in PATH or an absolute path", program).unwrap_or_default(),
            args: args.items().iter().filter_map(|word| word.text().map(String::from)).collect(),
            model: model.parse("a provider, PROVIDER/NAME or the name of a Model", model_name),
            env: env.entries().into_iter().filter_map(pair).collect(),
            files: files.entries().into_iter().filter_map(pair).collect(),
            mounts: mounts.items().iter().filter_map(|path| host_path(path, folder)).collect(),
            allow: allow.items().iter().filter_map(rule).collect(),
        }
    }
}

pub(super) fn read(presets: &Field<'_>, folder: &Path) -> BTreeMap<String, Preset> {
    presets.entries().into_iter().map(|(name, preset)| (name.into(), Preset::read(&preset, folder))).collect()
}
