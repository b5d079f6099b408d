//! Workspaces, Gateways, Models and Secrets: the configuration that runs refer to by name.

mod apply;
pub(crate) mod models;
mod vault;

use std::path::Path;
use std::sync::Arc;

pub(crate) use apply::{Applied, apply};
use ax_core::id::Atespace;
use ax_core::manifest::{Body, GatewaySpec, SecretKeyRef};
use ax_core::model::Key;
use ax_core::resource::{Kind, Name};
use ax_store::{Resource, Write};
use tokio::sync::{Mutex, broadcast};
use vault::Vault;
pub(crate) use vault::{SECRETS_KEY, random};

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::prepare::Steps;
use crate::server::Server;
use crate::{network, requests, workspaces};

const BACKLOG: usize = 4096;
const PAGE: usize = 256;

pub(crate) struct Resources {
    vault: Vault,
    /// Held from reading what is stored until its replacement is announced.
    editing: Mutex<()>,
    edits: parking_lot::Mutex<broadcast::Sender<Edit>>,
}

#[derive(Clone)]
pub(crate) struct Edit {
    pub(crate) resource: Arc<Resource>,
    pub(crate) deleted: bool,
}

impl Resources {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { vault: Vault::new(folder), editing: Mutex::default(), edits: broadcast::Sender::new(BACKLOG).into() }
    }

    pub(crate) fn edits(&self) -> broadcast::Receiver<Edit> {
        self.edits.lock().subscribe()
    }

    /// Other servers may have edited anything. Watches end, as those do that fall behind.
    pub(crate) fn missed(&self) {
        *self.edits.lock() = broadcast::Sender::new(BACKLOG);
    }
}

/// The resource of that name, whoever asks.
pub(crate) async fn find(server: &Server, atespace: &Atespace, kind: Kind, name: &str) -> Result<Option<Resource>> {
    Ok(server.store.resource(&Name { atespace: atespace.clone(), kind, name: name.into() }).await?)
}

pub(crate) async fn get(server: &Server, caller: Caller, name: &Name) -> Result<Resource> {
    let resource = server.store.resource(name).await?.ok_or_else(|| Error::not_found(name))?;
    caller.may_use(&resource)?;
    Ok(resource)
}

/// All that the caller may see, oldest first.
pub(crate) async fn all(
    server: &Server,
    caller: Caller,
    kind: Kind,
    atespace: Option<&Atespace>,
) -> Result<Vec<Resource>> {
    let mut all: Vec<Resource> = Vec::new();
    loop {
        let page = server.store.resources(kind, atespace, all.last().map(|last| last.id), PAGE).await?;
        let is_last = page.len() < PAGE;
        all.extend(page);
        if is_last {
            all.retain(|resource| caller.may_use(resource).is_ok());
            return Ok(all);
        }
    }
}

/// A Gateway, and whether the owner wrote it.
pub(crate) async fn gateway(server: &Server, name: &Name) -> Result<Option<(GatewaySpec, bool)>> {
    Ok(server.store.resource(name).await?.and_then(|resource| match resource.manifest.body {
        Body::Gateway(spec) => Some((spec, resource.by_owner)),
        _ => None,
    }))
}

/// One value of a Secret. The error is `NotFound` only where the whole Secret is missing.
pub(crate) async fn secret(server: &Server, atespace: &Atespace, key: &SecretKeyRef) -> Result<Key> {
    let name = Name { atespace: atespace.clone(), kind: Kind::Secret, name: key.name.clone() };
    let stored = server.store.resource(&name).await?.ok_or_else(|| Error::not_found(&name))?;
    let value = server.resources.vault.open(&name, &stored.sealed)?.string_data.remove(&key.key);
    // A token that was saved by `echo` or in a YAML block ends in a line break, which no header can hold.
    let value = value.map(|value| Key::new(value.trim_end_matches(['\r', '\n'])));
    value.ok_or_else(|| Error::Conflict(format!("{name} has no key {:?}", key.key)))
}

/// Runs that were prepared from it keep what they got. With `uid`, no later resource of the name will do.
pub(crate) async fn delete(server: &'static Server, caller: Caller, name: Name, uid: String) -> Result<()> {
    // In a task of its own, so that running sandboxes hear of it even if the client goes away.
    let task = tokio::spawn(crate::auth::actor::inherit(async move {
        let _editing = server.resources.editing.lock().await;
        let resource = get(server, caller, &name).await?;
        if !uid.is_empty() && uid != resource.id.to_string() {
            return Err(Error::not_found(&name));
        }
        caller.may_edit(&resource)?;
        // Before, so that a crash leaves no steps without their Workspace; and after, for those still under way.
        let id = resource.id;
        Steps::prune(server, id, 0).await?;
        let _hold = server.files.hold().await;
        if resource.files.is_some() {
            server.files.mark_garbage(&name.atespace)?;
        }
        server.store.commit(vec![Write::Remove { id: resource.id, version: resource.version }]).await?;
        announce(server, vec![Edit { resource: Arc::new(resource), deleted: true }]).await?;
        Steps::forget(server, id).await
    }));
    task.await?
}

/// Tells watchers and running sandboxes.
pub(crate) async fn publish(server: &Server, edits: Vec<Edit>) -> Result<()> {
    for edit in edits {
        let name = edit.resource.manifest.name();
        // A send fails only where nobody listens.
        let _ = server.resources.edits.lock().send(edit);
        if name.kind == Kind::Gateway {
            network::refresh(server, &name).await?;
        }
    }
    Ok(())
}

/// Also tells the runs that waited.
async fn announce(server: &'static Server, edits: Vec<Edit>) -> Result<()> {
    let (mut awaited, mut has_keys) = (std::collections::BTreeSet::new(), false);
    for edit in &edits {
        let (name, deleted) = (edit.resource.manifest.name(), edit.deleted);
        crate::auth::actor::note(if deleted { "deleted" } else { "applied" }, &name);
        has_keys |= !deleted && matches!(name.kind, Kind::Model | Kind::Secret);
        if !deleted && name.kind != Kind::Secret {
            awaited.insert(name.atespace);
        }
    }
    publish(server, edits).await?;
    for atespace in awaited {
        workspaces::wake(server, Some(atespace)).await?;
    }
    if has_keys { requests::resume_with_keys(server).await } else { Ok(()) }
}
