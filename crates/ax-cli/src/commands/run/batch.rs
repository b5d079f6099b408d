//! `ax run --each`: one Task for each attempt at each case of a file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use ax_core::spec::TaskSpec;
use ax_proto::v1::CreateTaskRequest;
use clap::{Args as _, FromArgMatches};

use super::input::Source;
use super::{Args, Place, settings};
use crate::batch::{self, Definition, Record, Sandbox, VerifierFlags, fields};
use crate::client::Client;
use crate::exit::Code;
use crate::profile::{UploadedFiles, check_workspace_names};

const PER_CASE: &str = "--per-case=";

#[derive(clap::Args)]
#[command(next_help_heading = "Batch")]
#[command(group = clap::ArgGroup::new("graded").arg("verify").requires("each"))]
pub(super) struct Flags {
    /// Run a Task for each case of this file, or of -: a line of text, or a record of a .jsonl or .csv file. In a sandbox
    /// flag, {{field}} is the case's field. Under the same --name again, it does only what has no result yet
    #[arg(long, value_name = "FILE")]
    pub(super) each: Option<PathBuf>,
    /// How many attempts run at once
    #[arg(long, value_name = "N", requires = "each", default_value = "8", value_parser = clap::value_parser!(u32).range(1..))]
    parallel: u32,
    /// How often each case is run
    #[arg(long, value_name = "N", requires = "each", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    attempts: u32,
    /// The field that names a case, in results and when the batch is run again
    #[arg(long, value_name = "FIELD", requires = "each")]
    id: Option<String>,
    /// A field that the agent gets in AX_INPUT [default: none with --verify, and otherwise all]
    #[arg(long, value_name = "FIELD", requires = "each", value_delimiter = ',')]
    show: Vec<String>,
    #[command(flatten)]
    verifier: VerifierFlags,
    /// A sandbox flag that is parsed for each case. See [`defer_sandbox_flags`].
    #[arg(long, hide = true, requires = "each")]
    per_case: Vec<String>,
    /// How the SDKs give more keys of a spec
    #[arg(long, hide = true, requires = "each")]
    spec_json: Option<String>,
}

/// The parser of the flags that may have fields.
fn place_parser() -> clap::Command {
    let mut parser = Place::augment_args(clap::Command::new("ax").no_binary_name(true).disable_help_flag(true));
    // Otherwise each case's copy would be built anew.
    parser.build();
    parser
}

/// A flag such as `--memory {{size}}` has no meaning until a case fills it in. If a command line with `--each` has such
/// a flag, this turns each sandbox flag into `--per-case=--FLAG=VALUE`.
pub(crate) fn defer_sandbox_flags(words: Vec<OsString>) -> Vec<OsString> {
    let flags = || words.iter().take_while(|word| *word != "--").filter_map(|word| word.to_str());
    if !flags().any(|word| word == "--each" || word.starts_with("--each=")) || !flags().any(fields::has_any) {
        return words;
    }
    let (parser, mut rest, mut deferred) = (place_parser(), words.iter(), Vec::new());
    while let Some(word) = rest.next() {
        let text = word.to_str().unwrap_or_default();
        let named = parser.get_arguments().filter(|flag| flag.get_action().takes_values()).find_map(|flag| {
            let long = flag.get_long()?;
            let after_short = flag.get_short().and_then(|short| text.strip_prefix('-')?.strip_prefix(short));
            let after_long = text.strip_prefix("--").and_then(|text| text.strip_prefix(long));
            Some((long, after_long.filter(|after| after.is_empty() || after.starts_with('=')).or(after_short)?))
        });
        match named {
            _ if text == "--" => deferred.extend([word].into_iter().chain(rest.by_ref()).cloned()),
            Some((long, "")) if let Some(value) = rest.next() => {
                deferred.push(format!("{PER_CASE}--{long}={}", value.to_string_lossy()).into());
            }
            Some((long, value)) if !value.is_empty() => {
                deferred.push(format!("{PER_CASE}--{long}={}", value.strip_prefix('=').unwrap_or(value)).into());
            }
            _ => deferred.push(word.clone()),
        }
    }
    deferred
}

/// Fills in one `--FLAG=VALUE`. Whatever a field holds, the result is a value of that flag.
fn fill(flag: &str, record: &Record, base: &Path) -> Result<String> {
    let Some((name, value)) = flag.split_once('=').filter(|(_, value)| fields::has_any(value)) else {
        return Ok(flag.into());
    };
    let path = |template, separators: &[char]| {
        fields::fill_path(template, record, base, separators).map(|path| path.to_string_lossy().into_owned())
    };
    let filled = match (name, value.rsplit_once(':')) {
        ("--dir" | "--mount", _) => path(value, &[])?,
        ("--copy", Some((source, to))) => format!("{}:{}", path(source, &[':'])?, fields::fill(to, record, &[':'])?),
        ("--copy", None) => path(value, &[':'])?,
        ("--repo", _) => fields::fill_repository(value, record, base)?,
        ("--image", _) => fields::fill_image(value, record)?,
        ("--workspace", _) => fields::fill(value, record, &[':'])?,
        ("--label" | "--budget", _) => fields::fill(value, record, &[','])?,
        _ => fields::fill(value, record, &[])?,
    };
    Ok(format!("{name}={filled}"))
}

impl Args {
    fn sandbox_of(&self, parser: &clap::Command, record: Option<&Record>, base: &Path) -> Result<Sandbox> {
        let (deferred, parsed);
        let place = if self.batch.per_case.is_empty() {
            &self.place
        } else {
            let fill = |flag: &String| record.map_or_else(|| Ok(flag.clone()), |record| fill(flag, record, base));
            deferred = self.batch.per_case.iter().map(fill).collect::<Result<Vec<_>>>()?;
            let matches = parser.clone().try_get_matches_from(deferred);
            parsed = matches.and_then(|matches| Place::from_arg_matches(&matches)).map_err(|error| {
                anyhow!("{}", error.to_string().split("\n\n").next().unwrap_or_default().trim_start_matches("error: "))
            })?;
            &parsed
        };
        place.sandbox.check_workspace_paths(&place.bindings()?)?;
        let mut spec = self.spec(place, place.sandbox.profile(), Source::Nothing)?;
        if let Some(more) = &self.batch.spec_json {
            let mut keys = serde_json::to_value(&spec)?;
            for (key, value) in serde_json::from_str::<serde_json::Map<_, _>>(more)? {
                anyhow::ensure!(
                    keys.get(&key).is_none(),
                    "{key} is set both by an argument and in spec; drop one of them"
                );
                keys[key] = value;
            }
            spec = ax_config::manifest::task_spec(&keys.to_string())?;
        }
        Ok(Sandbox { spec, labels: place.sandbox.labels(), dir: place.sandbox.dir.clone() })
    }

    pub(super) async fn run_batch(mut self, client: &Client, each: PathBuf) -> Result<Code> {
        let (flags, base, parser) = (&self.batch, std::env::current_dir()?, place_parser());
        let mut show = flags.show.clone();
        let mut shown = std::collections::HashSet::new();
        show.retain(|name| shown.insert(name.clone()));
        let definition = Definition {
            each,
            base: base.clone(),
            id: flags.id.clone(),
            show,
            attempts: flags.attempts,
            parallel: flags.parallel,
            verifier: flags.verifier.clone(),
            fields: flags.per_case.iter().flat_map(|flag| fields::names(flag)).map(String::from).collect(),
        };
        let checked = definition.check(|record| self.sandbox_of(&parser, record, &base))?;
        let first = &checked.first;
        let preset = self.preset(client, &first.spec.profile, first.dir.as_deref()).await?;
        check_workspace_names(client, checked.workspaces.iter()).await?;
        // A preset's files come after the user's own copies, which are uploaded for each case.
        let (mut with_preset, own_copies) =
            (UploadedFiles::of(first.spec.profile.clone()), first.spec.profile.copies.len());
        if let Some(preset) = &preset {
            settings::add(client, &self.place.sandbox, &mut with_preset, preset.files()).await?;
        }
        let finish = |spec: &mut TaskSpec| {
            if let Some(preset) = &preset {
                spec.profile.copies.extend_from_slice(&with_preset.profile.copies[own_copies..]);
                spec.profile.model = self.model_reference();
                preset.apply(spec);
            }
        };
        self.warn_if_missing(client, &first.spec.profile);
        let (name, replay) = (self.name.clone().unwrap_or_default(), self.replayed(client)?);
        let task = CreateTaskRequest { atespace: client.atespace(), name, replay, ..CreateTaskRequest::default() };
        let start = checked.upload(client, task, self.place.sandbox.consent, finish).await?;
        batch::start_and_follow(client, start, self.detach).await
    }
}
