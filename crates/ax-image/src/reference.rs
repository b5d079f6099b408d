//! Parses an image reference, which names either a registry or a local path.

use std::path::PathBuf;

use oci_spec::distribution::Reference;

use crate::digest::Digest;
use crate::error::{Cause, Error};

const TRANSPORTS: [(&str, Format); 3] =
    [("oci:", Format::Layout), ("oci-archive:", Format::Layout), ("docker-archive:", Format::DockerArchive)];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Registry(Reference),
    Local(Local),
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

/// Returns whether the reference names a file or a folder of the host, which only the owner may do.
pub fn names_host_path(reference: &str) -> bool {
    TRANSPORTS.iter().any(|(prefix, _)| reference.starts_with(prefix))
}

impl Source {
    pub(crate) fn parse(text: &str) -> Result<Self, Cause> {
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
        }
    }
}
