//! Lists and deletes the images in this server's cache, and keeps that within its size.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use ax_core::Timestamp;
use ax_core::id::{Atespace, RunId};
use ax_core::manifest::{Body, ImageSpec, Manifest, split_pin};
use ax_core::quantity::Quantity;
use ax_core::resource::{Kind, Metadata, Name};
use ax_image::{Cached, Need, Needs};
use ax_store::{Filter, Resource};
use futures::TryStreamExt;

use super::{Catalog, refusal, spec_of};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::paging::records;

/// The pause after an eviction is this many times as long as that took, so a cache that stays too large costs little.
const REST: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_millis(200);
const RETRY_LATER: Duration = Duration::from_secs(60);

/// An image as clients see it.
pub struct Listed {
    pub resource: Resource,
    /// A pulled image's entry in the cache. For a built image, those of all that have had its name.
    cached: Vec<Cached>,
}

impl Listed {
    pub fn is_built(&self) -> bool {
        spec_of(&self.resource).is_some_and(|spec| spec.snapshot.is_some())
    }

    fn built(mut resource: Resource, cached: &[Cached]) -> Self {
        let name = &resource.manifest.metadata.name;
        let cached: Vec<_> = cached.iter().filter(|it| is_built(it) && it.name == *name).cloned().collect();
        if let Body::Image(spec) = &mut resource.manifest.body
            && let Some(here) = cached.iter().find(|it| it.digest == spec.pin())
        {
            (spec.bytes, spec.unshared_bytes) = (here.bytes, Some(here.own_bytes));
            spec.last_used = here.used.try_into().ok();
        }
        Self { resource, cached }
    }

    fn pulled(atespace: &Atespace, image: Cached) -> Self {
        // Like any other id, it is ordered by time, and differs for a later image of the same name.
        let millis = image.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let mut id = [0; 16];
        id[..6].copy_from_slice(&millis.to_be_bytes()[10..]);
        id[6..].copy_from_slice(&blake3::hash(format!("{} {}", image.name, image.digest).as_bytes()).as_bytes()[..10]);
        let id = RunId(uuid::Uuid::from_bytes(id));
        let metadata = Metadata {
            name: image.name.clone(),
            atespace: atespace.clone(),
            creation_timestamp: Timestamp::try_from(image.created).ok(),
            uid: Some(id),
            ..Metadata::default()
        };
        let spec = ImageSpec {
            digest: image.digest.clone(),
            bytes: image.bytes,
            unshared_bytes: Some(image.own_bytes),
            last_used: image.used.try_into().ok(),
            process: image.process.clone(),
            ..ImageSpec::default()
        };
        let manifest = Manifest { metadata, body: Body::Image(spec) };
        let resource = Resource { id, version: 1, manifest, by_owner: false, files: None, sealed: Default::default() };
        Self { resource, cached: vec![image] }
    }
}

fn is_built(image: &Cached) -> bool {
    split_pin(&image.digest).1.is_some()
}

impl Catalog {
    /// Returns the built images of one atespace or of all, and those that this server has pulled, oldest first.
    pub async fn list(&self, caller: Caller, atespace: Option<&Atespace>) -> Result<Vec<Listed>> {
        let built = self.resources.all(caller, Kind::Image, atespace).await?;
        let mut atespaces = Vec::from_iter(atespace.cloned());
        if atespace.is_none() {
            atespaces.extend(self.cache.scopes().await?.iter().filter_map(|name| name.parse::<Atespace>().ok()));
        }
        let (mut all, mut cached, mut public) = (Vec::new(), HashMap::new(), HashSet::new());
        for atespace in atespaces {
            let here = self.cached(caller, &atespace).await?;
            let is_new =
                |image: &&Cached| !image.is_public || public.insert((image.name.clone(), image.digest.clone()));
            let pulled = here.iter().filter(|image| !is_built(image)).filter(is_new);
            all.extend(pulled.map(|image| Listed::pulled(&atespace, image.clone())));
            cached.insert(atespace, here);
        }
        for resource in built {
            let here = cached.get(&resource.manifest.metadata.atespace).map_or(&[][..], Vec::as_slice);
            all.push(Listed::built(resource, here));
        }
        all.sort_by_key(|listed| listed.resource.id);
        Ok(all)
    }

    /// Returns the image that has this name in any spelling, and `uid` unless that is empty. A built one comes first.
    pub async fn get(&self, caller: Caller, name: &Name, uid: &str) -> Result<Listed> {
        let (cached, familiar) = (self.cached(caller, &name.atespace).await?, ax_image::familiar(&name.name));
        let built = self.find(caller, &name.atespace, &name.name).await?.map(|built| Listed::built(built, &cached));
        let is_named = |image: &Cached| !is_built(image) && (image.name == familiar || image.digest == name.name);
        let pulled = cached.into_iter().rev().filter(is_named).map(|image| Listed::pulled(&name.atespace, image));
        let is_meant = |listed: &Listed| uid.is_empty() || uid == listed.resource.id.to_string();
        built.into_iter().chain(pulled).find(is_meant).ok_or_else(|| Error::not_found(name))
    }

    /// Removes an image from this server's cache. What is left of a built one that is in use goes when room is needed.
    pub async fn uncache(&self, listed: &Listed) -> Result<()> {
        for image in &listed.cached {
            let needs = async { if listed.is_built() { Ok(Needs::new()) } else { self.needs().await } };
            match self.cache.delete(image, needs).await? {
                Err(error) if !listed.is_built() => return Err(refusal(error)),
                _ => {}
            }
        }
        Ok(())
    }

    async fn cached(&self, caller: Caller, atespace: &Atespace) -> Result<Vec<Cached>> {
        let mut cached = self.cache.list(atespace.as_str(), caller == Caller::Owner).await?;
        // What other tenants pull is none of a tenant's business.
        cached.retain(|image| !image.is_public || caller == Caller::Owner || !self.settings.tenancy().has_auth);
        Ok(cached)
    }

    pub(crate) async fn evict_forever(self: Arc<Self>) {
        loop {
            let (began, limit) =
                (Instant::now(), self.settings.config().sandbox.image_cache_size.as_ref().map(Quantity::whole));
            match self.cache.shrink(limit, self.needs()).await {
                Ok(fits) => {
                    let rest = tokio::time::sleep(SHORTEST_REST.max(began.elapsed() * REST).min(RETRY_LATER));
                    tokio::join!(self.cache.until_grown(!fits), rest);
                }
                Err(error) => {
                    tracing::error!("cannot evict images: {error}");
                    tokio::time::sleep(RETRY_LATER).await;
                }
            }
        }
    }

    /// Returns the images that runs and Snapshots name.
    async fn needs(&self) -> Result<Needs> {
        let mut named = HashMap::new();
        let mut add = |who: Name, image: String, pin: &str, owner: bool, has_ended: bool| {
            if !image.is_empty() {
                let pin = Some(pin.to_owned()).filter(|pin| !pin.is_empty());
                named.entry((who.atespace.clone(), image, pin, owner, has_ended)).or_insert(who);
            }
        };
        for kind in Kind::RUNS {
            let mut runs = records(&self.resources.store, Filter::Kind(kind, None));
            while let Some(run) = runs.try_next().await? {
                let is_lent = run.summary.defaults.as_ref().is_some_and(|lent| lent.owners_image);
                let owner = is_lent || Caller::User.may_touch(&run).is_err();
                let has_ended = kind.is_job() && run.summary.status.phase.is_ended();
                add(run.name, run.summary.profile().image, &run.summary.image_digest, owner, has_ended);
            }
        }
        for Resource { manifest, .. } in self.resources.all(Caller::Owner, Kind::Snapshot, None).await? {
            if let (name, Body::Snapshot(spec)) = (manifest.name(), manifest.body) {
                add(name, spec.image, &spec.settings.image_digest, spec.settings.owners_image, false);
            }
        }
        let (mut needs, mut known) = (Needs::new(), HashMap::<Atespace, Arc<[String]>>::new());
        for ((atespace, reference, digest, owner, has_ended), who) in named {
            let logins = match known.get(&atespace) {
                Some(logins) => logins.clone(),
                // Without its logins, a private image only counts as one that cannot be had again.
                None => self.logins(&atespace).await.unwrap_or_default(),
            };
            known.insert(atespace.clone(), logins.clone());
            needs.insert(
                Need { reference, digest, scope: atespace.to_string(), owner, logins, has_ended },
                who.to_string(),
            );
        }
        Ok(needs)
    }
}
