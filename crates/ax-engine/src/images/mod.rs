//! Finds the image that a reference means: one that was built in the atespace, or else one to pull.

mod built;
mod cached;

use std::sync::Arc;
use std::time::Duration;

use ax_core::id::Atespace;
use ax_core::manifest::{Body, ImageSpec, REGISTRY_SECRET, split_pin};
use ax_core::owner::IdMap;
use ax_core::resource::{Kind, Name};
use ax_host::{FileStore, HostSpec, Pin};
use ax_image::{Image, Images, Pull};
use ax_store::Resource;

pub use self::built::NewImage;
pub use self::cached::Listed;
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::quota::Quotas;
use crate::resources::Resources;
use crate::settings::Settings;

/// How often a name is read again after it has moved on under a reader or a writer.
const RETRIES: usize = 4;
const RETRY_STORE: Duration = Duration::from_secs(1);

pub struct Catalog {
    pub cache: Images,
    pub(crate) resources: Arc<Resources>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) settings: Arc<Settings>,
}

/// Which image is wanted, and by whom.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) atespace: &'a Atespace,
    pub(crate) reference: &'a str,
    pub(crate) pin: Option<&'a str>,
    pub(crate) owner: bool,
    /// Whether the image's programs will get paths of the host, or a network.
    pub(crate) has_grants: bool,
}

/// Where an image is to be had.
struct Origin {
    pin: Option<String>,
    /// Keeps a built image until an event names it.
    stored: Option<Pin>,
    logins: Arc<[String]>,
}

fn spec_of(resource: &Resource) -> Option<&ImageSpec> {
    if let Body::Image(spec) = &resource.manifest.body { Some(spec) } else { None }
}

fn refusal(error: ax_image::Error) -> Error {
    if error.is_disk_full { Error::DiskFull(error.to_string()) } else { Error::Conflict(error.to_string()) }
}

impl Catalog {
    /// Returns the image that `--image` would, unpacked as for a new run. `tell` receives lines of progress. What the
    /// owner builds from it counts as the owner's, so it is chosen as carefully as for a run with grants.
    pub async fn pull(
        &self,
        atespace: &Atespace,
        reference: &str,
        pin: Option<&str>,
        owner: bool,
        tell: impl Fn(String) + Send + Sync,
    ) -> Result<Image> {
        self.unpack(Wanted { atespace, reference, pin, owner, has_grants: true }, ax_host::id_map(), false, tell).await
    }

    /// Returns a host's image, if it has one. A store that is away is waited for.
    pub(crate) async fn for_host(&self, host: &HostSpec, tell: impl Fn(String) + Send + Sync) -> Result<Option<Image>> {
        let wanted = Wanted {
            atespace: &host.atespace,
            reference: &host.profile.image,
            pin: host.image_digest.as_deref(),
            owner: host.is_owners_image,
            has_grants: host.profile.host_key().is_some() || host.profile.has_network(),
        };
        while !wanted.reference.is_empty() {
            match self.unpack(wanted, host.id_map(), !host.has_users(), &tell).await {
                Err(Error::Unavailable(_)) => tokio::time::sleep(RETRY_STORE).await,
                image => return image.map(Some),
            }
        }
        Ok(None)
    }

    /// Returns the pin that a run would get, and what keeps a built image until an event has that pin. Only a server
    /// that `will_run` the image unpacks it.
    pub(crate) async fn pin(
        &self,
        wanted: Wanted<'_>,
        will_run: bool,
        tell: impl Fn(String) + Send + Sync,
    ) -> Result<(String, Option<Pin>)> {
        let (origin, space) = (self.origin(wanted).await?, self.files.space(wanted.atespace));
        let request = origin.request(wanted, &space, ax_host::id_map());
        let pin = match will_run {
            true => self.cache.pull(request, tell).await.map(|image| image.digest),
            false => self.cache.look_up(request).await,
        };
        Ok((pin.map_err(refusal)?, origin.stored))
    }

    async fn unpack(
        &self,
        wanted: Wanted<'_>,
        ids: IdMap,
        is_legacy: bool,
        tell: impl Fn(String) + Send + Sync,
    ) -> Result<Image> {
        let (origin, space) = (self.origin(wanted).await?, self.files.space(wanted.atespace));
        let request = Pull { is_legacy, ..origin.request(wanted, &space, ids) };
        let image = self.cache.pull(request, tell).await.map_err(refusal)?;
        origin.stored.into_iter().for_each(|stored| image.lease.keep(stored));
        Ok(image)
    }

    async fn origin(&self, wanted: Wanted<'_>) -> Result<Origin> {
        let mut origin = Origin { pin: wanted.pin.map(Into::into), stored: None, logins: Arc::default() };
        if let Some(snapshot) = wanted.pin.and_then(|pin| split_pin(pin).1) {
            origin.stored = Some(self.files.pin(wanted.atespace, snapshot));
        } else if let Some((name, digest)) = ax_image::name_and_digest(wanted.reference) {
            let built = self.built(wanted, &name, wanted.pin.or(digest.as_deref()));
            match tokio::try_join!(built, self.logins(wanted.atespace))? {
                (Some((pin, stored)), _) => (origin.pin, origin.stored) = (Some(pin), Some(stored)),
                (None, logins) => origin.logins = logins,
            }
        }
        Ok(origin)
    }

    /// Returns the pin of the built image that has this name and, if one is given, this digest.
    async fn built(&self, wanted: Wanted<'_>, name: &str, digest: Option<&str>) -> Result<Option<(String, Pin)>> {
        for _ in 0..RETRIES {
            let Some(resource) = self.resources.find(wanted.atespace, Kind::Image, name).await? else {
                return Ok(None);
            };
            let spec = spec_of(&resource).filter(|spec| digest.is_none_or(|digest| digest == spec.digest));
            let Some((spec, snapshot)) = spec.and_then(|spec| Some((spec, spec.snapshot?))) else { return Ok(None) };
            Caller::owner_if(wanted.owner).may_use(&resource)?;
            // Anybody in the atespace can build an image under the name of a well-known one.
            if wanted.owner && wanted.has_grants && !resource.by_owner && digest.is_none() {
                return Err(Error::Denied(format!(
                    "somebody else built image/{name}, which would get what only the owner may give this run; delete \
                     it, or if you trust it, name it as {name}@{}",
                    spec.digest
                )));
            }
            let space = self.files.space(wanted.atespace);
            if let Some(stored) = blocking(move || space.lease_if_stored(snapshot)).await? {
                return Ok(Some((spec.pin(), stored)));
            }
        }
        Err(Error::Conflict(format!("the snapshot store has lost image/{name}; build it again")))
    }

    async fn logins(&self, atespace: &Atespace) -> Result<Arc<[String]>> {
        let name = Name { atespace: atespace.clone(), kind: Kind::Secret, name: REGISTRY_SECRET.into() };
        let Some(secret) = self.resources.store.resource(&name).await? else { return Ok(Arc::default()) };
        Ok(self.resources.vault.open(&name, &secret.sealed)?.string_data.into_values().collect())
    }
}

impl Origin {
    fn request<'a>(&'a self, wanted: Wanted<'a>, space: &'a ax_snapshot::Space, ids: IdMap) -> Pull<'a> {
        Pull {
            reference: wanted.reference,
            digest: self.pin.as_deref(),
            scope: wanted.atespace.as_str(),
            owner: wanted.owner,
            logins: &self.logins,
            space: Some(space),
            ids,
            is_legacy: false,
        }
    }
}
