//! Finds an image in an OCI layout or in an archive from `docker save`.

use std::io::Read;
use std::path::Path;

use oci_spec::distribution::Reference;
use serde::Deserialize;

use crate::archive::{Archive, FileRange};
use crate::digest::Digest;
use crate::error::Cause;
use crate::layer::Packed;
use crate::manifest::{self, Config, Descriptor, MAX_DOCUMENT_BYTES, ManifestNode};
use crate::reference::{Format, Local};

const NAME_ANNOTATIONS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(crate) struct Found {
    pub(crate) digest: Digest,
    pub(crate) config: Config,
    pub(crate) layers: Vec<Packed>,
}

pub(crate) fn find(local: &Local, pinned: Option<Digest>, work: &Path, free_bytes: u64) -> Result<Found, Cause> {
    let archive = Archive::open(&local.path, work, free_bytes).map_err(|error| {
        Cause::Refused(format!("cannot read it: {error}; name a folder or a tar archive on the server's host"))
    })?;
    let has = |name| archive.member(name).is_ok();
    match local.format {
        Format::Layout if has("index.json") => in_layout(&archive, local.tag.as_deref(), pinned),
        Format::DockerArchive if has("manifest.json") => in_docker_archive(&archive, local.tag.as_deref(), pinned),
        Format::Layout => {
            Err(Cause::Refused("it has no index.json; if `docker save` wrote it, use docker-archive:".into()))
        }
        Format::DockerArchive => {
            Err(Cause::Refused("it has no manifest.json; if it is an OCI layout, use oci:".into()))
        }
    }
}

fn in_layout(archive: &Archive, tag: Option<&str>, pinned: Option<Digest>) -> Result<Found, Cause> {
    let blob = |digest: Digest| format!("blobs/sha256/{}", digest.hex());
    let digest = match pinned {
        Some(digest) if archive.member(&blob(digest)).is_err() => return Err(replaced(digest)),
        Some(digest) => digest,
        None => choose_in_layout(archive, tag)?,
    };
    let (mut next, mut depth) = (digest, 0);
    let manifest = loop {
        match manifest::read_node(&document(archive, &blob(next))?, next, depth)? {
            ManifestNode::Image(manifest) => break manifest,
            ManifestNode::Follow(inner) => (next, depth) = (inner, depth + 1),
        }
    };
    let config = document(archive, &blob(manifest.config.digest))?;
    let config = Config::parse(&config, manifest.config.digest, manifest.layers.len())?;
    let layers = manifest.layers.iter().map(|layer| {
        Ok(Packed { content: Box::new(member(archive, &blob(layer.digest))?), digest: Some(layer.digest) })
    });
    Ok(Found { digest, layers: layers.collect::<Result<_, Cause>>()?, config })
}

fn choose_in_layout(archive: &Archive, tag: Option<&str>) -> Result<Digest, Cause> {
    #[derive(Deserialize)]
    struct Index {
        manifests: Option<Vec<Descriptor>>,
    }
    fn names(entry: &Descriptor) -> impl Iterator<Item = &str> {
        NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotation(key))
    }
    let index: Index = manifest::parse(&document(archive, "index.json")?, "index.json")?;
    let mut entries = index.manifests.unwrap_or_default();
    entries.retain(|entry| !entry.is_attestation());
    let offered: Vec<String> = entries.iter().flat_map(names).map(str::to_owned).collect();
    entries.retain(|entry| tag.is_none_or(|tag| names(entry).any(|name| same_name(name, tag))));
    // Several entries count as one image if they are only its different tags or platforms.
    let one_image = |first: &Descriptor| {
        entries.iter().all(|entry| entry.digest == first.digest)
            || entries.iter().all(|entry| entry.platform.is_some() && names(entry).eq(names(first)))
    };
    if entries.first().is_some_and(one_image) {
        manifest::choose(&entries)
    } else {
        Err(no_single_image(tag, &offered))
    }
}

fn in_docker_archive(archive: &Archive, tag: Option<&str>, pinned: Option<Digest>) -> Result<Found, Cause> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Option<Vec<String>>,
    }
    let saved: Vec<Saved> = manifest::parse(&document(archive, "manifest.json")?, "manifest.json")?;
    // These archives need not hold a manifest, so an image is identified by its config's digest, which is also that
    // file's name.
    let id = |image: &Saved| {
        let file = image.config.rsplit(['/', ':']).next().unwrap_or_default();
        format!("sha256:{}", file.trim_end_matches(".json")).parse::<Digest>()
    };
    let is_wanted = |image: &&Saved| match (pinned, tag) {
        (Some(digest), _) => id(image).is_ok_and(|id| id == digest),
        (None, Some(tag)) => image.repo_tags.iter().flatten().any(|name| same_name(name, tag)),
        (None, None) => true,
    };
    let wanted: Vec<_> = saved.iter().filter(is_wanted).collect();
    let Some(image) = wanted.first().filter(|first| wanted.iter().all(|image| image.config == first.config)) else {
        let offered: Vec<_> = saved.iter().flat_map(|image| image.repo_tags.iter().flatten()).cloned().collect();
        return Err(pinned.map_or_else(|| no_single_image(tag, &offered), replaced));
    };
    let (digest, files) = (id(image)?, image.layers.as_deref().unwrap_or_default());
    let config = Config::parse(&document(archive, &image.config)?, digest, files.len())?;
    let layers = files.iter().map(|file| Ok(Packed { content: Box::new(member(archive, file)?), digest: None }));
    Ok(Found { digest, layers: layers.collect::<Result<_, Cause>>()?, config })
}

/// Returns whether two references name the same image, as `app:1` and `docker.io/library/app:1` do.
fn same_name(one: &str, other: &str) -> bool {
    one == other || one.parse::<Reference>().is_ok_and(|one| other.parse() == Ok(one))
}

fn no_single_image(tag: Option<&str>, offered: &[String]) -> Cause {
    let problem = tag.map_or("it does not hold exactly one image".into(), |tag| format!("it has no image {tag:?}"));
    Cause::Refused(match offered {
        [] => format!("{problem}, and no tags; save one image alone and name only the path"),
        tags => format!("{problem}; end the reference with a colon and one of: {}", tags.join(", ")),
    })
}

fn replaced(digest: Digest) -> Cause {
    Cause::Refused(format!("it no longer holds {digest}, which was used before; put that back, or start a new run"))
}

fn member(archive: &Archive, name: &str) -> Result<FileRange, Cause> {
    archive.member(name).map_err(|error| Cause::Damaged(format!("cannot read {name}: {error}")))
}

fn document(archive: &Archive, name: &str) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    match member(archive, name)?.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes) {
        Ok(size) if size as u64 <= MAX_DOCUMENT_BYTES => Ok(bytes),
        Ok(_) => Err(Cause::Damaged(format!("{name} is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20))),
        Err(error) => Err(Cause::Damaged(format!("cannot read {name}: {error}"))),
    }
}
