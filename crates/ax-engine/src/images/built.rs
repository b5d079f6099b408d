//! Stores built images under their names, and writes them out again.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use ax_core::id::Atespace;
use ax_core::manifest::{Body, Manifest};
use ax_core::resource::{Kind, Metadata, Name, Tags};
use ax_host::Pin;
use ax_image::{Image, Images, StoredLayer};
use ax_store::Resource;
use tokio::sync::mpsc;

use super::{Catalog, RETRIES, refusal, spec_of};
use crate::actor;
use crate::caller::Caller;
use crate::clock::{new_id, now};
use crate::error::{Error, Result, blocking};
use crate::resources::Edit;

/// The most bytes in one piece of a saved image.
const PIECE_BYTES: usize = 1 << 20;

pub struct NewImage {
    pub base: Option<Image>,
    /// The layers on top of the base's, lowest first. The caller keeps them pinned.
    pub layers: Vec<StoredLayer>,
    /// The whole OCI config. Its `rootfs` is filled in.
    pub config: serde_json::Value,
    pub tags: Tags,
}

fn name_of(atespace: &Atespace, name: &str) -> Result<Name> {
    let name = ax_image::built_name(name).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(Name { atespace: atespace.clone(), kind: Kind::Image, name })
}

impl Catalog {
    /// Returns the built image that has this name, however that is spelled.
    pub async fn find(&self, caller: Caller, atespace: &Atespace, name: &str) -> Result<Option<Resource>> {
        let Ok(name) = name_of(atespace, name) else { return Ok(None) };
        let found = self.resources.store.resource(&name).await?;
        found.iter().try_for_each(|resource| caller.may_use(resource))?;
        Ok(found)
    }

    /// Stores the plain tar archive that `write` gives as a layer, which `pin` then keeps. `write` may block.
    pub async fn store_layer(
        &self,
        atespace: &Atespace,
        pin: &Pin,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<StoredLayer> {
        self.quotas.storage_left(atespace).await?.take(1)?;
        // It is garbage if no image comes to have it.
        self.files.marks.add(atespace)?;
        let (cache, space, pin) = (self.cache.clone(), self.files.space(atespace), pin.clone());
        blocking(move || cache.store_layer(&space, &pin, write)).await
    }

    /// Stores an image under `name`. Runs that have the image which had the name before keep that one.
    pub async fn store(&self, caller: Caller, atespace: &Atespace, name: &str, new: NewImage) -> Result<Resource> {
        let (name, NewImage { base, layers, config, tags }) = (name_of(atespace, name)?, new);
        self.quotas.storage_left(atespace).await?.take(1)?;
        let (cache, space, text) = (self.cache.clone(), self.files.space(atespace), name.name.clone());
        let pin = space.lease([]);
        let stored = pin.clone();
        let storing =
            move || cache.store_image((&space, &stored), &text, base.as_ref(), &layers, config).map_err(refusal);
        let named = async {
            let body = Body::Image(blocking(storing).await?);
            let metadata =
                Metadata { name: name.name.clone(), atespace: atespace.clone(), tags, ..Metadata::default() };
            self.put_patiently(caller, Manifest { metadata, body }).await
        };
        let named = named.await;
        drop(pin);
        named.or_else(|error| self.files.marks.add(atespace).map_err(Error::from).and(Err(error)))
    }

    /// Gives a built image one more name.
    pub async fn add_name(&self, caller: Caller, image: &Resource, name: &str) -> Result<Resource> {
        let mut manifest = image.manifest.clone();
        let Name { atespace, name, .. } = name_of(&manifest.metadata.atespace, name)?;
        let snapshot = spec_of(image).and_then(|spec| spec.snapshot).unwrap_or_else(ax_snapshot::empty);
        let _pin = self.files.pin_uploaded(&atespace, snapshot).await?;
        manifest.metadata.name = name;
        // A name of the owner's does not make somebody else's image the owner's.
        self.put_patiently(if image.by_owner { caller } else { Caller::User }, manifest).await
    }

    /// Writes a resource in place of any that has its name.
    pub(crate) async fn put_patiently(&self, caller: Caller, manifest: Manifest) -> Result<Resource> {
        if let Some(problem) = manifest.validate().first() {
            return Err(Error::Invalid(format!("{}: {problem}", manifest.name())));
        }
        let mut retries = RETRIES;
        loop {
            match self.put(caller, manifest.clone()).await {
                // Another build has taken the name since it was read.
                Err(Error::Exists(_) | Error::Unavailable(_)) if retries > 0 => retries -= 1,
                done => return done,
            }
        }
    }

    async fn put(&self, caller: Caller, mut manifest: Manifest) -> Result<Resource> {
        let (name, by_owner, _hold) = (manifest.name(), caller == Caller::Owner, self.files.hold());
        let old = self.resources.store.resource(&name).await?;
        if let Some(old) = &old {
            let is_same =
                (&old.manifest.body, &old.manifest.metadata.tags) == (&manifest.body, &manifest.metadata.tags);
            if is_same && (old.by_owner || !by_owner) {
                return Ok(old.clone());
            }
            caller.may_edit(old)?;
            self.files.marks.add(&name.atespace)?;
        }
        let (id, version) = old.map_or((new_id(), 1), |old| (old.id, old.version + 1));
        (manifest.metadata.uid, manifest.metadata.creation_timestamp) = (Some(id), Some(now()));
        let resource = Resource { id, version, manifest, by_owner, files: None, sealed: Default::default() };
        let shared = Arc::new(resource.clone());
        self.resources.store.commit(vec![ax_store::Write::Put(shared.clone())]).await?;
        actor::note("applied", &name);
        self.resources.publish(Edit { resource: shared, deleted: false });
        Ok(resource)
    }

    /// Sends a built image as a tar archive that is an OCI layout, in pieces.
    pub async fn save(
        &self,
        caller: Caller,
        atespace: &Atespace,
        name: &str,
        pieces: mpsc::Sender<Vec<u8>>,
    ) -> Result<()> {
        let (name, hold) = (name_of(atespace, name)?, self.files.hold());
        let spec = spec_of(&self.resources.get(caller, &name).await?).cloned().unwrap_or_default();
        let space = self.files.space(atespace);
        let _pin = space.lease(spec.snapshot);
        drop(hold);
        blocking(move || {
            let mut out = BufWriter::with_capacity(PIECE_BYTES, Pieces(pieces));
            Images::save(&space, &name.name, &spec, &mut out).map_err(refusal)?;
            Ok::<_, Error>(out.flush()?)
        })
        .await
    }
}

struct Pieces(mpsc::Sender<Vec<u8>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(piece.into()).map(|()| piece.len()).map_err(|_| io::Error::other("the client went away"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
