//! Turns a stage into an image: its base's layers, and one for the changes up to each RUN and after the last.

use std::collections::HashMap;
use std::io;

use ax_core::id::{Atespace, SnapshotId};
use ax_core::manifest::Body;
use ax_image::StoredLayer;
use ax_store::Resource;
use parking_lot::Mutex;

use super::stage::{Built, key_of};
use super::{Build, Stopped, Stored, Update};
use crate::caller::Caller;
use crate::error::{Error, blocking};
use crate::images::NewImage;

/// Later steps share the last layer, so that images can be built on one another.
const MOST_LAYERS: usize = 24;
const MOST_KNOWN_LAYERS: usize = 10_000;
/// The annotation with a hash of all that an image was made from.
const MADE_FROM: &str = "ax.io/made-from";

/// The layers that this server has written, by the changes before and after each.
#[derive(Default)]
pub(crate) struct KnownLayers(Mutex<HashMap<(Atespace, SnapshotId, SnapshotId), StoredLayer>>);

impl Build<'_> {
    pub(super) async fn store(&mut self, built: Built) -> Result<Stored, Stopped> {
        let Built { base, settings, changes, mut milestones, .. } = built;
        milestones.truncate(MOST_LAYERS - 1);
        let mut ends = [vec![ax_snapshot::empty()], milestones, vec![changes]].concat();
        ends.dedup();
        let (request, config, mut tags) = (self.request, settings.configuration(), self.request.tags.clone());
        let made_from = key_of(&[&base.digest, &serde_json::json!([ends, config]).to_string()]);
        // A template's commands can then be read without the image's configuration.
        let labels = config["config"]["Labels"].as_object().into_iter().flatten();
        let own = labels.filter(|(name, _)| name.starts_with("ax.io/e2b-"));
        tags.annotations.extend(own.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))));
        tags.annotations.insert(MADE_FROM.into(), made_from);
        // An image that the caller may not read is for `store` to refuse.
        let earlier = self.all.images.find(self.caller, &request.atespace, &request.name).await.ok().flatten();
        if let Some(same) = earlier.filter(|earlier| earlier.manifest.metadata.tags == tags) {
            return stored(same);
        }
        let mut layers = Vec::new();
        for pair in ends.windows(2) {
            layers.push(self.layer(pair[0], pair[1]).await?);
        }
        let image = NewImage { base: Some(base), layers, config, tags };
        let stored = stored(self.all.images.store(self.caller, &request.atespace, &request.name, image).await?)?;
        // Unpacking it now spares its first run the wait, which E2B's SDKs would not sit out. The image is stored, so a
        // failure is for that run to report.
        self.tell(Update::Note("unpacking the image".into())).await;
        let is_owner = self.caller == Caller::Owner;
        let _ = self.all.images.pull(&request.atespace, &stored.name, None, is_owner, drop::<String>).await;
        Ok(stored)
    }

    async fn layer(&mut self, from: SnapshotId, to: SnapshotId) -> Result<StoredLayer, Stopped> {
        let (atespace, known) = (&self.request.atespace, &self.all.layers.0);
        let (key, space) = ((atespace.clone(), from, to), self.all.files.space(atespace));
        let earlier = known.lock().get(&key).cloned();
        if let Some(layer) = earlier {
            let (space, snapshot) = (space.clone(), layer.snapshot);
            if let Some(pin) = blocking(move || space.lease_if_stored(snapshot)).await? {
                self.pins.push(pin);
                return Ok(layer);
            }
        }
        let write =
            move |out: &mut dyn io::Write| ax_snapshot::write_layer(&space, from, to, out).map_err(io::Error::other);
        let layer = self.all.images.store_layer(atespace, &self.lease, write).await?;
        self.tell(Update::Note(format!("stored a layer of {} MB", layer.bytes.div_ceil(1_000_000)))).await;
        let mut known = known.lock();
        if known.len() == MOST_KNOWN_LAYERS {
            known.clear();
        }
        known.insert(key, layer.clone());
        Ok(layer)
    }
}

fn stored(Resource { manifest, .. }: Resource) -> Result<Stored, Stopped> {
    match manifest.body {
        Body::Image(image) => Ok(Stored { name: manifest.metadata.name, digest: image.digest }),
        _ => Err(Error::Internal(format!("{} is no image", manifest.name())).into()),
    }
}
