//! Finds and reads the Dockerfile, and the `.dockerignore` that goes with it.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use ax_snapshot::Exclusions;

use crate::changes::shown;
use crate::exit::usage;

const NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

pub(super) struct Sources {
    pub(super) dockerfile: String,
    /// What messages call the Dockerfile.
    pub(super) name: String,
    pub(super) exclusions: Exclusions,
}

impl Sources {
    pub(super) fn read(context: &Path, file: Option<&Path>) -> Result<Self> {
        let found = || NAMES.iter().map(|name| context.join(name)).find(|path| path.is_file());
        let missing = || usage(format!("{} has no Dockerfile; name one with -f", shown(context)));
        let path = file.map(PathBuf::from).or_else(found).ok_or_else(missing)?;
        let (mut bytes, mut name) = (Vec::new(), NAMES[0].to_owned());
        if path == Path::new("-") {
            std::io::stdin().read_to_end(&mut bytes)?;
        } else {
            name = nearby(&path);
            bytes = std::fs::read(&path).with_context(|| format!("cannot read {name}"))?;
        }
        let ignore_files = [path.with_added_extension("dockerignore"), context.join(".dockerignore")];
        Ok(Self { dockerfile: decoded(&bytes, &name)?, name, exclusions: exclusions(&ignore_files)? })
    }
}

/// Returns `path` from the current folder, if it lies there.
fn nearby(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(path).display().to_string()
}

fn decoded(bytes: &[u8], name: &str) -> Result<String> {
    for (number, line) in (1..).zip(ax_snapshot::ignore_lines(bytes)) {
        if line.contains(&0) || (str::from_utf8(line).is_err() && !line.trim_ascii_start().starts_with(b"#")) {
            bail!("{name}:{number}: it is not UTF-8; save the file as UTF-8");
        }
    }
    Ok(String::from_utf8_lossy(bytes).into())
}

/// Reads the first of `files` that exists.
fn exclusions(files: &[PathBuf]) -> Result<Exclusions> {
    for file in files {
        match std::fs::read(file) {
            Ok(text) => return Exclusions::parse(&text).map_err(|error| anyhow!("{}:{error}", nearby(file))),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", nearby(file))),
        }
    }
    Ok(Exclusions::default())
}
