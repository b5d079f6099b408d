//! E2B's templates, as built images. The template `NAME` has the images `NAME:TAG`, and each build of it is
//! `NAME:BUILD_ID`. A build's state and its uploads are Snapshots, so any server can answer for them.

mod building;
mod catalog;
mod record;
mod steps;
mod uploads;

use std::sync::Arc;

use ax_core::manifest::{Body, ImageSpec};
use ax_core::resource::Kind;
use ax_core::spec::{Limits, Profile, Resources};
use ax_engine::error::Error;
use ax_store::Resource;
use axum::Router;
use axum::routing::{get, post, put};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(super) use self::catalog::delete;
pub(super) use self::record::is_internal;
use super::account::Account;
use super::sandbox::read_annotation;
use super::template::{Defaults, Template};
use super::{E2b, Result};
use crate::error::invalid;

/// The labels of an image that hold its start and its ready command.
const START_LABEL: &str = "ax.io/e2b-start";
const READY_LABEL: &str = "ax.io/e2b-ready";
/// What E2B calls the tag that a name without one has, and what images call it.
const DEFAULT_TAGS: (&str, &str) = ("default", "latest");

pub(super) fn routes() -> Router<Arc<E2b>> {
    Router::new()
        .route("/v3/templates", post(building::request))
        .route("/v2/templates/{id}/builds/{build}", post(building::start))
        .route("/templates/{id}/builds/{build}/status", get(building::status))
        .route("/templates/{id}/files/{hash}", get(uploads::link))
        .route("/templates", get(catalog::list))
        .route("/v2/templates", get(catalog::list))
        .route("/v2/templates/{id}", get(catalog::describe))
        .route("/templates/aliases/{name}", get(catalog::alias))
        .route("/templates/{id}/builds", get(catalog::builds))
        .route("/templates/{id}/tags", get(catalog::tags))
        .route("/templates/tags", post(catalog::assign_tags).delete(catalog::remove_tags))
}

pub(super) fn upload_routes() -> Router<Arc<E2b>> {
    Router::new().route("/uploads/{atespace}/{name}/{expiry}/{signature}", put(uploads::receive))
}

/// What an image's annotation has if E2B's API built it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Made {
    build: Option<Uuid>,
    limits: Limits,
}

/// Splits `NAME[:TAG]`, and spells the name as images do.
fn split(text: &str) -> Result<(String, Option<&str>)> {
    let (name, tag) = match text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((name, tag)) => (name, Some(tag)),
        None => (text, None),
    };
    let image = image_name(&name.to_lowercase(), tag.unwrap_or(DEFAULT_TAGS.0))?;
    Ok((image.rsplit_once(':').map_or(&*image, |(name, _)| name).into(), tag))
}

fn image_name(template: &str, tag: &str) -> Result<String> {
    let tag = if tag == DEFAULT_TAGS.0 { DEFAULT_TAGS.1 } else { tag };
    let unfit = |_| invalid(format!("{template}:{tag} cannot name a template; use letters, digits, `.`, `_` and `-`"));
    Ok(ax_image::built_name(&format!("{template}:{tag}")).map_err(unfit)?)
}

fn missing(account: &Account, name: &str) -> Error {
    let atespace = &account.atespace;
    Error::NotFound(format!("the template {name:?} does not exist in atespace \"{atespace}\""))
}

/// A built image, as one tag of a template.
struct Tagged {
    template: String,
    tag: String,
    /// For an image of `ax build`, this is made from its digest.
    build: Uuid,
    limits: Limits,
    spec: ImageSpec,
    resource: Resource,
}

impl Tagged {
    fn of(resource: Resource) -> Option<Self> {
        let (Body::Image(spec), metadata) = (&resource.manifest.body, &resource.manifest.metadata) else { return None };
        let (template, tag) = metadata.name.rsplit_once(':')?;
        let Made { build, limits } = read_annotation(&metadata.tags).unwrap_or_default();
        let derived = || Uuid::from_slice(&blake3::hash(spec.digest.as_bytes()).as_bytes()[..16]).ok();
        let tag = if tag == DEFAULT_TAGS.1 { DEFAULT_TAGS.0 } else { tag }.into();
        Some(Self {
            template: template.into(),
            tag,
            build: build.or_else(derived)?,
            limits,
            spec: spec.clone(),
            resource,
        })
    }

    /// Whether its tag is one that a user chose, and not its build's id.
    fn is_named(&self) -> bool {
        self.tag != self.build.to_string()
    }

    /// All that the caller may use, or those of one template.
    async fn all(e2b: &E2b, account: &Account, template: Option<&str>) -> Result<Vec<Self>> {
        let images = e2b.resources.all(account.caller, Kind::Image, Some(&account.atespace)).await?;
        Ok(images
            .into_iter()
            .filter_map(Self::of)
            .filter(|it| template.is_none_or(|name| it.template == name))
            .collect())
    }

    /// Finds `NAME`, `NAME:TAG` or `NAME:BUILD_ID`.
    async fn find(e2b: &E2b, account: &Account, name: &str) -> Result<Option<Self>> {
        let Ok((template, tag)) = split(name) else { return Ok(None) };
        let tag = tag.unwrap_or(DEFAULT_TAGS.0);
        match (e2b.images.find(account.caller, &account.atespace, &image_name(&template, tag)?).await?, tag.parse()) {
            (None, Ok::<Uuid, _>(build)) => {
                Ok(Self::all(e2b, account, Some(&template)).await?.into_iter().find(|it| it.build == build))
            }
            (found, _) => Ok(found.and_then(Self::of)),
        }
    }

    fn name(&self) -> String {
        self.resource.manifest.metadata.name.clone()
    }
}

/// Returns the template that is the built image of this name, if there is one.
pub(super) async fn find(e2b: &E2b, account: &Account, name: &str) -> Result<Option<Template>> {
    let Some(image) = Tagged::find(e2b, account, name).await? else { return Ok(None) };
    let label = |name| image.resource.manifest.metadata.tags.annotations.get(name).cloned().unwrap_or_default();
    let process = &image.spec.process;
    let mut defaults = Defaults {
        folder: process.working_dir.clone(),
        start: label(START_LABEL),
        ready: label(READY_LABEL),
        ..Defaults::default()
    };
    if process.user.is_empty() {
        defaults = defaults.with_added_user();
    }
    let resources = Resources { limits: image.limits.clone(), ..Resources::default() };
    Ok(Some(Template { defaults, profile: Profile { image: image.name(), resources, ..Profile::default() } }))
}
