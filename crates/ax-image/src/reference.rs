//! Parses an image reference, which names a registry, a local path or nothing at all.

use std::path::PathBuf;

use oci_spec::distribution::Reference;

use crate::digest::Digest;
use crate::error::{Cause, Error};

const TRANSPORTS: [(&str, Format); 3] =
    [("oci:", Format::Layout), ("oci-archive:", Format::Layout), ("docker-archive:", Format::DockerArchive)];

const SCRATCH: &str = "scratch";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Registry(Reference),
    Local(Local),
    /// The image with no files, as in a Dockerfile.
    Scratch,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Local {
    pub(crate) format: Format,
    pub(crate) path: PathBuf,
    pub(crate) tag: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Layout,
    DockerArchive,
}

/// Checks how a reference is written, without touching the network or the disk.
pub fn check_reference(reference: &str) -> Result<(), Error> {
    Source::parse(reference).map(drop).map_err(|cause| Error::new(reference, &cause))
}

/// Returns the one spelling under which a reference is listed, such as `python:latest` for `docker.io/library/python`.
pub fn familiar(reference: &str) -> String {
    match Source::parse(reference) {
        Ok(Source::Registry(reference)) => shorten(&reference.whole()),
        _ => reference.into(),
    }
}

/// Checks the name for a built image, and returns its [`familiar`] form.
pub fn built_name(text: &str) -> Result<String, Error> {
    let refusal = "a built image cannot have this name; write NAME[:TAG] with NAME in lower case, such as agent:1";
    match name_and_digest(text) {
        Some((name, None)) => Ok(name),
        _ => Err(Error::new(text, &Cause::Refused(refusal.into()))),
    }
}

/// Returns the name that a built image would have if `reference` meant it, and the digest that the reference asks for.
pub fn name_and_digest(reference: &str) -> Option<(String, Option<String>)> {
    let Ok(Source::Registry(parsed)) = Source::parse(reference) else { return None };
    let name = format!("{}/{}:{}", parsed.registry(), parsed.repository(), parsed.tag().unwrap_or("latest"));
    Some((shorten(&name), parsed.digest().map(Into::into)))
}

fn shorten(whole: &str) -> String {
    let short = match whole.strip_prefix("docker.io/") {
        Some(path) => path.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(path),
        None => whole,
    };
    // What is left may read as another registry, or as a host path.
    let registry = |text| Source::parse(text).ok().map(|source| source.whole());
    if registry(short) == registry(whole) { short } else { whole }.into()
}

impl Source {
    pub(crate) fn parse(text: &str) -> Result<Self, Cause> {
        if text == SCRATCH {
            return Ok(Self::Scratch);
        }
        for (prefix, format) in TRANSPORTS {
            let Some(rest) = text.strip_prefix(prefix) else { continue };
            let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag.to_owned())));
            if !path.starts_with('/') {
                let message = format!("the server opens this path, so it must be absolute; write {prefix}/PATH[:TAG]");
                return Err(Cause::Refused(message));
            }
            return Ok(Self::Local(Local { format, path: path.into(), tag }));
        }
        let reference: Reference = text.parse().map_err(|error| {
            Cause::Refused(format!(
                "{error}; write [REGISTRY/]NAME[:TAG][@sha256:DIGEST] with NAME in lower case and no scheme, \
                 oci:/PATH[:TAG] or docker-archive:/PATH"
            ))
        })?;
        reference.digest().map(str::parse::<Digest>).transpose()?;
        Ok(Self::Registry(reference))
    }

    /// Returns the name under which the cache stores this source's image with `digest`.
    pub(crate) fn at(&self, digest: Digest) -> String {
        match self {
            Self::Registry(reference) => format!("{}/{}@{digest}", reference.registry(), reference.repository()),
            Self::Local(local) => format!("{}@{digest}", local.path.display()),
            Self::Scratch => format!("{SCRATCH}@{digest}"),
        }
    }

    /// Returns the name under which the cache notes what this source led to last.
    pub(crate) fn whole(&self) -> String {
        match self {
            Self::Registry(reference) => reference.whole(),
            Self::Local(local) => format!("{}:{}", local.path.display(), local.tag.as_deref().unwrap_or_default()),
            Self::Scratch => SCRATCH.into(),
        }
    }

    /// Returns the familiar name of the source, without a tag or a digest.
    pub(crate) fn repository(&self) -> String {
        match self {
            Self::Registry(reference) => shorten(&format!("{}/{}", reference.registry(), reference.repository())),
            Self::Local(Local { format: Format::Layout, path, .. }) => format!("oci:{}", path.display()),
            Self::Local(Local { path, .. }) => format!("docker-archive:{}", path.display()),
            Self::Scratch => SCRATCH.into(),
        }
    }
}
