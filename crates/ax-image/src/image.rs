//! An unpacked image, and its record in the cache.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ax_core::manifest::ImageProcess;
use serde::{Deserialize, Serialize};

use crate::layer::ROOT;
use crate::lease::Lease;
use crate::manifest::Process;
use crate::scope::Audience;

/// An unpacked image. It stays in the cache for as long as this, or its `lease`, is kept.
#[derive(Clone, Debug)]
pub struct Image {
    /// What pins a later pull to this image. For a built image that is more than a digest: see
    /// [`ax_core::manifest::ImageSpec::pin`].
    pub digest: String,
    /// The lower folders of an overlay that shows the image, topmost first. There are 1 to 128, and they are shared.
    pub layers: Vec<PathBuf>,
    /// The config's `User` as it is written there, or an empty string.
    pub user: String,
    pub env: Vec<(String, String)>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: Option<PathBuf>,
    /// The whole config, as JSON.
    pub config: String,
    pub lease: Lease,
    /// The folder of each layer that the config lists.
    pub(crate) unpacked: Arc<[PathBuf]>,
    pub(crate) audience: Audience,
}

/// Its paths are relative to the cache, so that the cache can be moved.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// The reference that it was first asked for by. It is empty for an image that format 1 flattened.
    pub(crate) reference: String,
    /// The atespace that first asked for it, if that is known.
    pub(crate) atespace: String,
    /// As [`Image::digest`].
    pub(crate) digest: String,
    pub(crate) config: String,
    /// The folder of each layer that the config lists, lowest first.
    pub(crate) unpacked: Vec<PathBuf>,
    /// The layers to mount, topmost first.
    pub(crate) mounted: Vec<PathBuf>,
    pub(crate) created: SystemTime,
}

impl Record {
    /// Returns all layers that the image needs, some of them twice.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &PathBuf> {
        self.unpacked.iter().chain(&self.mounted)
    }

    pub(crate) fn into_image(self, cache: &Path, audience: Audience, lease: Lease) -> Image {
        let Process { user, env, entrypoint, cmd, working_dir } = Process::of(&self.config);
        let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        Image {
            digest: self.digest,
            layers: self.mounted.iter().map(|layer| cache.join(layer).join(ROOT)).collect(),
            user: user.unwrap_or_default(),
            env: env.iter().flatten().filter_map(pair).filter(|(name, _)| !name.is_empty()).collect(),
            entrypoint: entrypoint.unwrap_or_default(),
            cmd: cmd.unwrap_or_default(),
            working_dir: working_dir.filter(|dir| !dir.is_empty()).map(|dir| Path::new("/").join(dir)),
            config: self.config,
            lease,
            unpacked: self.unpacked.iter().map(|layer| cache.join(layer)).collect(),
            audience,
        }
    }
}

/// Returns what clients are shown of a config.
pub(crate) fn shown_process(config: &str) -> ImageProcess {
    let Process { user, env, entrypoint, cmd, working_dir } = Process::of(config);
    ImageProcess {
        user: user.unwrap_or_default(),
        env: env.unwrap_or_default(),
        entrypoint: entrypoint.unwrap_or_default(),
        cmd: cmd.unwrap_or_default(),
        working_dir: working_dir.unwrap_or_default(),
    }
}
