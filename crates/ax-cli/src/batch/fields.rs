//! Puts a case's fields in the place of `{{field}}`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ax_core::manifest::{GitRepo, Remote};

use super::Record;

/// Splits `text` at its first `{{field}}`, into what comes before, the field's name, and the rest.
fn split(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices("}}").find_map(|(end, _)| {
        let start = text[..end].rfind("{{")?;
        let name = text[start + 2..end].trim();
        (!name.is_empty() && !name.contains(['{', '}'])).then(|| (&text[..start], name, &text[end + 2..]))
    })
}

/// The fields that `text` names.
pub(crate) fn names(text: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(split(text), |(.., rest)| split(rest)).map(|(_, name, _)| name)
}

pub(crate) fn has_any(text: &str) -> bool {
    split(text).is_some()
}

/// Fills in `template`. A value is never read for more fields, and must not hold any of `separators`, which would give
/// it a say over the rest of the flag.
pub(crate) fn fill(template: &str, record: &Record, separators: &[char]) -> Result<String> {
    let (mut filled, mut rest) = (String::new(), template);
    while let Some((before, name, after)) = split(rest) {
        let value = record.text(name)?;
        if let Some(separator) = value.chars().find(|letter| separators.contains(letter)) {
            anyhow::bail!("its field {name:?} has a {separator:?}, which would split {template}");
        }
        filled.extend([before, &value]);
        rest = after;
    }
    Ok(filled + rest)
}

/// Fills in a path of this machine, which starts from `base`. It has to exist, and to stay within the folder that the
/// template names before its first field, also by way of links.
pub(crate) fn fill_path(template: &str, record: &Record, base: &Path, separators: &[char]) -> Result<PathBuf> {
    let path = base.join(fill(template, record, separators)?);
    let Some((before, ..)) = split(template) else { return Ok(path) };
    for name in names(template) {
        ensure!(!record.text(name)?.is_empty(), "its field {name:?} is empty, and {template} needs it");
    }
    let folder = base.join(before.rfind('/').map_or("", |slash| &before[..=slash]));
    let real =
        |path: &Path| path.canonicalize().with_context(|| format!("{template} is {path:?}, which cannot be read"));
    ensure!(real(&path)?.starts_with(real(&folder)?), "{template} is {path:?}, which leads out of {folder:?}");
    Ok(path)
}

/// Fills in a repository. One that is a folder is a path like any other.
pub(crate) fn fill_repository(template: &str, record: &Record, base: &Path) -> Result<String> {
    let repo = fill(template, record, &[])?;
    match (GitRepo { repo: repo.clone(), ..GitRepo::default() }).remote() {
        Ok(Remote::Local(_)) if has_any(template) => {
            let path = fill_path(template.trim_start_matches("file://"), record, base, &[])?;
            Ok(path.canonicalize()?.to_string_lossy().into())
        }
        _ => Ok(repo),
    }
}

/// Fills in an image. One of this machine may end in a tag, so its fields are only kept from climbing.
pub(crate) fn fill_image(template: &str, record: &Record) -> Result<String> {
    let image = fill(template, record, &[])?;
    if let Some((before, ..)) = split(template).filter(|(before, ..)| before.contains([':', '/'])) {
        let own = &image[before.rfind([':', '/']).map_or(0, |end| end + 1)..];
        let climbs = own.starts_with('/') || own.split(['/', ':']).any(|part| part == "..");
        ensure!(!climbs, "{template} is {image:?}, which leads out of {before}");
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_put_in_as_it_is_and_never_read_again() {
        let record = r#"{"a": "{{b}} $(x)", "b": 12345678901234567890123, "c": {"d": [1]}, "e": null}"#;
        let record: Record = serde_json::from_str(record).unwrap();
        let filled = |template| fill(template, &record, &[]).map_err(|error| error.to_string());
        assert_eq!(filled("{{a}}|{{ b }}|{{{c.d}}}|{{}}").unwrap(), "{{b}} $(x)|12345678901234567890123|{[1]}|{{}}");
        assert_eq!(filled("{{e}}").unwrap_err(), r#"its field "e" is null"#);
        assert_eq!(filled("{{f}}").unwrap_err(), r#"it has no field "f"; its fields are a, b, c, e"#);
    }
}
