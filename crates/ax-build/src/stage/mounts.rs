//! RUN's `--mount`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ax_core::owner::{ID_COUNT, Ids};

use crate::error::{Result, refuse};

/// The keys that ask for what holds anyway, with the values for which that is so.
type Met = &'static [(&'static str, &'static [&'static str])];
const MET_BY_A_BIND: Met = &[("ro", &["true", "false"]), ("rw", &["true", "false"])];
const MET_BY_A_CACHE: Met = &[("sharing", &["shared", "private", "locked"]), ("rw", &["true"])];
const CACHE_MODE: u32 = 0o755;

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
        mode: u32,
        /// None for the step's user.
        owner: Option<Ids>,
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
    // Each mount is a private copy. So no step changes a bind's source, and no two steps use one cache folder at a time.
    let (kind, met): (_, Met) = match &*kind {
        "" | "bind" => (MountKind::Bind { from: take("from"), source: take("source") }, MET_BY_A_BIND),
        "cache" => {
            let id = Some(take("id")).filter(|id| !id.is_empty());
            let id = id.unwrap_or_else(|| absolute(&target).to_string_lossy().into());
            let (uid, gid) = (number(&take("uid"))?, number(&take("gid"))?);
            let owner = uid.or(gid).map(|_| (uid.unwrap_or(0), gid.unwrap_or(0)));
            (MountKind::Cache { id, mode: mode(&take("mode"))?, owner }, MET_BY_A_CACHE)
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
    for (key, value) in &keys {
        let Some((_, values)) = met.iter().find(|(known, _)| *known == key.as_str()) else {
            refuse!("ax has no key {key:?} for this kind of mount; leave it out");
        };
        if !values.iter().any(|known| known.eq_ignore_ascii_case(value)) {
            refuse!("ax has no mount with {key}={value}; leave it out, or write {}", values.join(" or "));
        }
    }
    let path = absolute(&target);
    if target.is_empty() {
        refuse!("--mount={text} has no target");
    } else if path == Path::new("/") || ["/proc", "/dev", "/sys"].iter().any(|own| path.starts_with(own)) {
        refuse!("nothing can be mounted at {}", path.display());
    }
    Ok(Some(Mount { target: path, kind }))
}

fn number(text: &str) -> Result<Option<u32>> {
    match text.parse() {
        Ok(id) if id < ID_COUNT => Ok(Some(id)),
        _ if text.is_empty() => Ok(None),
        _ => refuse!("a mount's uid and gid are numbers below {ID_COUNT}, not {text:?}"),
    }
}

fn mode(text: &str) -> Result<u32> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode <= 0o7777 => Ok(mode),
        _ if text.is_empty() => Ok(CACHE_MODE),
        _ => refuse!("a mount's mode is an octal number such as 0777, not {text:?}"),
    }
}
