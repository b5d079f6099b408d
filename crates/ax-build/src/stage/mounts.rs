//! RUN's `--mount`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{Result, refuse};

/// Files that a step sees, and that do not become part of the image.
#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    pub target: PathBuf,
    pub kind: MountKind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum MountKind {
    /// A copy of `source` in a stage or an image or, if `from` is empty, in the context.
    Bind {
        from: String,
        source: String,
    },
    /// A folder that the next step with the same id finds as this one left it.
    Cache {
        id: String,
    },
    Empty,
    /// An executable file with this text.
    Program(String),
}

/// Reads a flag's value. Returns None for a secret or an SSH agent that the step can do without, since a build has none.
pub(super) fn parse(text: &str, absolute: impl Fn(&str) -> PathBuf) -> Result<Option<Mount>> {
    let mut keys = BTreeMap::new();
    for field in text.split(',').filter(|field| !field.is_empty()) {
        let (key, value) = field.split_once('=').unwrap_or((field, "true"));
        let key = match &*key.to_lowercase() {
            "dst" | "destination" => "target".into(),
            "src" => "source".into(),
            "readonly" => "ro".into(),
            "readwrite" => "rw".into(),
            other => other.to_owned(),
        };
        keys.insert(key, value);
    }
    let mut take = |key: &str| keys.remove(key).unwrap_or_default().to_owned();
    let (kind, target) = (take("type"), take("target"));
    // Each mount is a private copy that the step's user may write, so there is nothing for these keys to change.
    let (kind, met): (_, &[&str]) = match &*kind {
        "" | "bind" => (MountKind::Bind { from: take("from"), source: take("source") }, &["ro", "rw"]),
        "cache" => {
            let id = Some(take("id")).filter(|id| !id.is_empty());
            let id = id.unwrap_or_else(|| absolute(&target).to_string_lossy().into());
            (MountKind::Cache { id }, &["sharing", "uid", "gid", "mode", "rw"])
        }
        "tmpfs" => (MountKind::Empty, &[]),
        "secret" | "ssh" if matches!(&*take("required"), "" | "false") => return Ok(None),
        "secret" | "ssh" => {
            refuse!(
                "a build has no {kind} mounts; a Gateway can add the credential outside the sandbox, with --gateway"
            )
        }
        other => refuse!("ax has no mounts of the type {other:?}; there are bind, cache and tmpfs"),
    };
    if let Some(key) = keys.keys().find(|key| !met.contains(&key.as_str())) {
        refuse!("ax has no key {key:?} for this kind of mount; leave it out");
    }
    let path = absolute(&target);
    if target.is_empty() {
        refuse!("--mount={text} has no target");
    } else if path == Path::new("/") || ["/proc", "/dev", "/sys"].iter().any(|own| path.starts_with(own)) {
        refuse!("nothing can be mounted at {}", path.display());
    }
    Ok(Some(Mount { target: path, kind }))
}
