//! Workspaces, Gateways, Models, Secrets and Snapshots: the configuration that runs refer to by name.

mod vault;

use std::path::Path;
use std::sync::Arc;

use ax_core::id::Atespace;
use ax_core::manifest::{Body, GatewaySpec, SecretKeyRef};
use ax_core::model::Key;
use ax_core::resource::{Kind, Name};
use ax_store::{Resource, Store};
use tokio::sync::broadcast;
pub use vault::SECRETS_KEY;
use vault::Vault;

use crate::caller::Caller;
use crate::error::{Error, Result};

const BACKLOG: usize = 4096;
const PAGE: usize = 256;

pub struct Resources {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) vault: Vault,
    edits: parking_lot::Mutex<broadcast::Sender<Edit>>,
}

#[derive(Clone)]
pub struct Edit {
    pub resource: Arc<Resource>,
    pub deleted: bool,
}

impl Resources {
    /// The key for Secrets is kept in `folder`.
    pub(crate) fn new(store: Arc<dyn Store>, folder: &Path) -> Self {
        Self { store, vault: Vault::new(folder), edits: broadcast::Sender::new(BACKLOG).into() }
    }

    /// Encrypts Secrets with the first of a cluster's keys, which are concatenated, and decrypts them with any.
    pub fn use_keys(&self, keys: &[u8]) -> Result<()> {
        self.vault.use_keys(keys)
    }

    pub fn edits(&self) -> broadcast::Receiver<Edit> {
        self.edits.lock().subscribe()
    }

    /// Tells the watchers, if there are any.
    pub(crate) fn publish(&self, edit: Edit) {
        let _ = self.edits.lock().send(edit);
    }

    /// Ends all watches, as if they had fallen behind, after this server may have missed other servers' edits.
    pub fn missed(&self) {
        *self.edits.lock() = broadcast::Sender::new(BACKLOG);
    }

    /// Returns the resource of that name, without checking access.
    pub async fn find(&self, atespace: &Atespace, kind: Kind, name: &str) -> Result<Option<Resource>> {
        Ok(self.store.resource(&Name { atespace: atespace.clone(), kind, name: name.into() }).await?)
    }

    pub async fn get(&self, caller: Caller, name: &Name) -> Result<Resource> {
        let resource = self.store.resource(name).await?.ok_or_else(|| Error::not_found(name))?;
        caller.may_use(&resource)?;
        Ok(resource)
    }

    /// All that the caller may see, oldest first.
    pub async fn all(&self, caller: Caller, kind: Kind, atespace: Option<&Atespace>) -> Result<Vec<Resource>> {
        let mut all: Vec<Resource> = Vec::new();
        loop {
            let page = self.store.resources(kind, atespace, all.last().map(|last| last.id), PAGE).await?;
            let is_last = page.len() < PAGE;
            all.extend(page);
            if is_last {
                all.retain(|resource| caller.may_use(resource).is_ok());
                return Ok(all);
            }
        }
    }

    /// A Gateway, and whether the owner wrote it.
    pub async fn gateway(&self, name: &Name) -> Result<Option<(GatewaySpec, bool)>> {
        Ok(self.store.resource(name).await?.and_then(|resource| match resource.manifest.body {
            Body::Gateway(spec) => Some((spec, resource.by_owner)),
            _ => None,
        }))
    }

    /// Returns one value of a Secret. The error is `NotFound` only if the whole Secret is missing.
    pub(crate) async fn secret(&self, atespace: &Atespace, key: &SecretKeyRef) -> Result<Key> {
        let name = Name { atespace: atespace.clone(), kind: Kind::Secret, name: key.name.clone() };
        let stored = self.store.resource(&name).await?.ok_or_else(|| Error::not_found(&name))?;
        let value = self.vault.open(&name, &stored.sealed)?.string_data.remove(&key.key);
        // A token that was saved by `echo` or in a YAML block ends in a line break, which no header can hold.
        let value = value.map(|value| Key::new(value.trim_end_matches(['\r', '\n'])));
        value.ok_or_else(|| Error::Conflict(format!("{name} has no key {:?}", key.key)))
    }
}
