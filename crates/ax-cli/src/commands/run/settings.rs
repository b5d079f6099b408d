//! Merges a preset's files with the user's own settings that `--copy` brings.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_core::spec::{HOME, HostCopy};
use serde_json::Value;

use crate::client::Client;
use crate::exit::usage;
use crate::profile::{SandboxFlags, UploadedFiles};
use crate::text;

/// Adds a preset's files. If the user copies a file to the same place, a JSON file gets the preset's values merged in,
/// and any other file is kept as it is.
pub(super) async fn add(
    client: &Client,
    flags: &SandboxFlags,
    sent: &mut UploadedFiles,
    files: &[(String, String)],
) -> Result<()> {
    for (path, needed) in files {
        let to = format!("{HOME}/{path}");
        match copied_to(&sent.profile.copies, &to) {
            None => sent.profile.copies.push(HostCopy { to, text: Some(needed.clone()), ..HostCopy::default() }),
            Some(own) if path.ends_with(".json") => {
                let name = text::word(&own.to_string_lossy()).to_string();
                let settings = std::fs::read_to_string(&own).with_context(|| format!("cannot read {name}"))?;
                let mut settings = parse(&settings).map_err(|why| {
                    usage(format!("{name} is not valid JSON ({why}); correct it, or leave it out of --copy"))
                })?;
                merge(&mut settings, parse(needed).with_context(|| format!("the preset's {path} is not valid JSON"))?);
                // The merged file is uploaded, because the user's settings may hold tokens and inline text would show
                // in the spec.
                let merged = tempfile::NamedTempFile::new()?;
                std::fs::write(&merged, format!("{settings:#}\n"))?;
                let copy = HostCopy { path: own, to, ..HostCopy::default() };
                flags.send_copy(client, sent, copy, merged.path()).await?;
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// Returns the user's file that would be copied to `to`. A link that leads out of a copied folder does not count.
fn copied_to(copies: &[HostCopy], to: &str) -> Option<PathBuf> {
    let (copy, below) =
        copies.iter().rev().find_map(|copy| Some((copy, Path::new(to).strip_prefix(&copy.to).ok()?)))?;
    let root = copy.path.canonicalize().ok()?;
    let file = root.iter().chain(below).collect::<PathBuf>().canonicalize().ok()?;
    (file.starts_with(&root) && file.is_file()).then_some(file)
}

/// Parses JSON settings, which may have comments or be empty.
fn parse(text: &str) -> Result<Value> {
    let (mut rest, mut json) = (text.trim_start_matches('\u{feff}'), String::new());
    while let Some(first) = rest.chars().next() {
        if let Some((start, end)) = [("//", "\n"), ("/*", "*/")].into_iter().find(|(start, _)| rest.starts_with(start))
        {
            rest = rest[start.len()..].split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        let mut length = first.len_utf8();
        if first == '"' {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            strings.next().transpose()?;
            length = strings.byte_offset();
        }
        json.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    Ok(serde_json::from_str(if json.trim().is_empty() { "{}" } else { json.as_str() })?)
}

fn merge(settings: &mut Value, needed: Value) {
    match (settings, needed) {
        (Value::Object(settings), Value::Object(needed)) => {
            for (key, value) in needed {
                merge(settings.entry(key).or_insert(Value::Null), value);
            }
        }
        (settings, needed) => *settings = needed,
    }
}
