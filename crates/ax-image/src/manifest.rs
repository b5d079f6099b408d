//! The JSON documents of an image, in their Docker and OCI spellings, and the choice of a platform.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::digest::Digest;
use crate::error::Cause;

pub(crate) const MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
pub(crate) const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
const MAX_LAYERS: usize = 256;
const MAX_INDEX_DEPTH: usize = 4;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn is_attestation(&self) -> bool {
        self.annotation("vnd.docker.reference.type") == Some("attestation-manifest")
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn runs_here(&self) -> bool {
        ["linux", ""].contains(&self.os.as_str()) && [architecture(), ""].contains(&self.architecture.as_str())
    }

    fn name(&self) -> String {
        let variant = self.variant.as_ref().map(|variant| format!("/{variant}")).unwrap_or_default();
        format!("{}/{}{variant}", self.os, self.architecture)
    }
}

pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn wrong_platform(offered: &[String]) -> Cause {
    let here = format!("linux/{}", architecture());
    let offered = if offered.is_empty() { "no platform".into() } else { offered.join(", ") };
    Cause::Refused(format!("it is built for {offered}, and this host is {here}; build it with --platform {here}"))
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T, Cause> {
    serde_json::from_slice(bytes).map_err(|error| Cause::Damaged(format!("{what} is not valid: {error}")))
}

pub(crate) struct Manifest {
    pub(crate) config: Descriptor,
    pub(crate) layers: Vec<Descriptor>,
}

/// What a document holds for this host: an image's manifest, or the digest of the next document to read.
pub(crate) enum ManifestNode {
    Image(Box<Manifest>),
    Follow(Digest),
}

/// Verifies and parses a manifest or an index, which was reached through `depth` other indexes.
pub(crate) fn read_node(bytes: &[u8], digest: Digest, depth: usize) -> Result<ManifestNode, Cause> {
    #[derive(Deserialize)]
    struct Document {
        manifests: Option<Vec<Descriptor>>,
        config: Option<Descriptor>,
        layers: Option<Vec<Descriptor>>,
    }
    digest.verify(Digest::of(bytes), "the manifest")?;
    match parse(bytes, "the manifest")? {
        Document { manifests: Some(_), .. } if depth >= MAX_INDEX_DEPTH => {
            Err(Cause::Damaged(format!("its indexes are nested more than {MAX_INDEX_DEPTH} deep")))
        }
        Document { manifests: Some(entries), .. } => choose(&entries).map(ManifestNode::Follow),
        Document { config: Some(config), layers, .. } => {
            let layers = layers.unwrap_or_default();
            let is_tar = |kind: &str| {
                ["tar", "tar+gzip", "tar.gzip", "tar+zstd", "tar.zstd"].iter().any(|end| kind.ends_with(end))
            };
            let odd_config = Some(&config).filter(|config| !CONFIG_TYPES.contains(&config.media_type.as_str()));
            if let Some(odd) = odd_config.or(layers.iter().find(|layer| !is_tar(&layer.media_type))) {
                let kind = &odd.media_type;
                return Err(Cause::Refused(format!("it holds {kind:?}, which cannot be run; name a container image")));
            }
            if config.size > MAX_DOCUMENT_BYTES {
                return Err(Cause::Damaged(format!("its config is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20)));
            }
            Ok(ManifestNode::Image(Box::new(Manifest { config, layers })))
        }
        _ => Err(Cause::Refused("its manifest is not OCI or Docker schema 2; push it with a current tool".into())),
    }
}

pub(crate) fn choose(entries: &[Descriptor]) -> Result<Digest, Cause> {
    let images = || entries.iter().filter(|entry| !entry.is_attestation());
    images()
        .filter(|entry| entry.platform.as_ref().is_none_or(Platform::runs_here))
        // The lowest variant runs on every processor of its architecture.
        .min_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(|platform| &platform.variant)))
        .map(|entry| entry.digest)
        .ok_or_else(|| {
            wrong_platform(&images().flat_map(|entry| &entry.platform).map(Platform::name).collect::<Vec<_>>())
        })
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    /// It is read only so that a wrong one is refused.
    #[serde(rename = "config")]
    _process: Option<Process>,
    pub(crate) rootfs: Rootfs,
    #[serde(skip)]
    pub(crate) text: String,
}

#[derive(Deserialize)]
pub(crate) struct Rootfs {
    #[serde(default, deserialize_with = "null_as_default")]
    pub(crate) diff_ids: Vec<Digest>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Process {
    pub(crate) user: Option<String>,
    pub(crate) env: Option<Vec<String>>,
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) cmd: Option<Vec<String>>,
    pub(crate) working_dir: Option<String>,
}

impl Process {
    /// `config` has passed [`Config::parse`].
    pub(crate) fn of(config: &str) -> Self {
        #[derive(Deserialize)]
        struct Outer {
            config: Option<Process>,
        }
        serde_json::from_str::<Outer>(config).ok().and_then(|outer| outer.config).unwrap_or_default()
    }
}

fn null_as_default<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Digest>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Config {
    /// Returns the digest and the config of the image that has no layers.
    pub(crate) fn of_scratch() -> Result<(Digest, Self), Cause> {
        let rootfs = json!({"type": "layers", "diff_ids": []});
        let text = json!({"architecture": architecture(), "os": "linux", "config": {}, "rootfs": rootfs}).to_string();
        Ok((Digest::of(&text), Self::parse(text.as_bytes(), Digest::of(&text), 0)?))
    }

    pub(crate) fn parse(bytes: &[u8], digest: Digest, layers: usize) -> Result<Self, Cause> {
        digest.verify(Digest::of(bytes), "the config")?;
        let config = Self { text: String::from_utf8_lossy(bytes).into(), ..parse(bytes, "the config")? };
        let listed = config.rootfs.diff_ids.len();
        if !config.platform.runs_here() {
            Err(wrong_platform(&[config.platform.name()]))
        } else if listed != layers {
            Err(Cause::Damaged(format!("its manifest lists {layers} layers and its config {listed}")))
        } else if layers > MAX_LAYERS {
            Err(Cause::Refused(format!("it has {layers} layers; merge them into at most {MAX_LAYERS}")))
        } else {
            Ok(config)
        }
    }
}
