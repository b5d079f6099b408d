//! The keys for Secrets and identities, which servers share by way of the database.
//!
//! Each of the cluster's keys has a set of its own there, sealed with it, so a copy of the database opens no Secret, and
//! an old key opens nothing that was made under a new one. The database also says which key is in use. That one's set
//! holds every earlier key for Secrets too, so a rotation rewrites no Secret.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, bail};
use ax_core::resource::Kind;
use ax_core::worker::Worker;
use ax_engine::identity::{self, Identities};
use ax_engine::key_files::random;
use ax_engine::resources::{Resources, SECRETS_KEY};
use ax_store::{Postgres, Store};
use serde::{Deserialize, Serialize};

use super::keys::ClusterKey;

const SETTING: &str = "keys";
/// The files in which a server that is alone has these keys. Earlier versions had a setting of each name.
pub(crate) const FILES: [&str; 2] = [SECRETS_KEY, identity::KEYS];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct KeySet {
    /// Concatenated. The first encrypts.
    secrets: Vec<u8>,
    identity: String,
}

/// The value of the setting. It knows the cluster's keys by their names.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    in_use: String,
    sealed: BTreeMap<String, String>,
    /// The keys that were in use before. The set of each is removed once no server has that key.
    earlier: Vec<String>,
}

/// What one server holds.
#[derive(PartialEq)]
pub(crate) struct Keyring {
    pub(super) in_use: ClusterKey,
    /// In the order of the file.
    sets: Vec<(ClusterKey, KeySet)>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cluster.key_file is not the key of this database's cluster, which is {0} in `ax get workers -o wide`; give all \
     servers the same, and keep an old key on the second line until the new one is in use"
)]
pub(super) struct LacksKey(String);

impl KeySet {
    /// Makes new keys in place of those that are not given.
    fn new([secrets, identity]: [Option<Vec<u8>>; 2]) -> anyhow::Result<Self> {
        Ok(Self {
            secrets: secrets.map_or_else(|| random::<32>().map(Vec::from), Ok)?,
            identity: match identity {
                Some(bytes) => String::from_utf8(bytes)?,
                None => identity::new_keys()?,
            },
        })
    }
}

impl Stored {
    fn first(key: &ClusterKey, set: &KeySet) -> anyhow::Result<String> {
        let mut stored = Self { in_use: key.name(), sealed: BTreeMap::new(), earlier: Vec::new() };
        stored.put(key, set)?;
        Ok(serde_json::to_string(&stored)?)
    }

    fn put(&mut self, key: &ClusterKey, set: &KeySet) -> anyhow::Result<()> {
        self.sealed.insert(key.name(), key.seal(SETTING, serde_json::to_vec(set)?)?);
        Ok(())
    }

    fn open(&self, key: &ClusterKey) -> anyhow::Result<KeySet> {
        let sealed = self.sealed.get(&key.name()).context("the database has lost a set of keys")?;
        Ok(serde_json::from_slice(&key.open(SETTING, sealed)?)?)
    }

    /// Gives each of `keys` a set, takes the first into use if all `servers` have it first, and drops unused sets.
    fn advance(&mut self, keys: &[ClusterKey], in_use: &ClusterKey, servers: &[Worker]) -> anyhow::Result<()> {
        for key in keys {
            if !self.sealed.contains_key(&key.name()) {
                self.put(key, &KeySet::new([None, None])?)?;
            }
        }
        if servers.is_empty() {
            return Ok(());
        }
        let (first, name) = (&keys[0], keys[0].name());
        if first != in_use && servers.iter().all(|server| server.keys.first() == Some(&name)) {
            let (mut set, old) = (self.open(first)?, self.open(in_use)?);
            let unknown = old.secrets.chunks(32).filter(|old| !set.secrets.chunks(32).any(|own| own == *old));
            let inherited = Vec::from_iter(unknown.flatten().copied());
            set.secrets.extend(inherited);
            self.put(first, &set)?;
            self.earlier.retain(|earlier| *earlier != name);
            self.earlier.push(std::mem::replace(&mut self.in_use, name));
        }
        let is_held = |name: &String| {
            keys.iter().any(|key| key.name() == *name) || servers.iter().any(|server| server.keys.contains(name))
        };
        for name in self.earlier.extract_if(.., |name| !is_held(name)) {
            self.sealed.remove(&name);
        }
        Ok(())
    }
}

impl Keyring {
    /// The first server of a cluster brings the keys in `own`, its folder, or else makes new ones.
    pub(crate) async fn at_start(database: &Postgres, keys: Vec<ClusterKey>, own: &Path) -> anyhow::Result<Self> {
        // Check this before reading the keys. A cluster stores its keys before any Secret, so Secrets with no key are
        // from a lone server.
        let has_secrets = !database.resources(Kind::Secret, None, None, 1).await?.is_empty();
        if database.setting(SETTING).await?.is_none() {
            let (mut key, mut found) = (&keys[0], [None, None]);
            for (name, bytes) in FILES.into_iter().zip(&mut found) {
                *bytes = match database.setting(name).await? {
                    Some(sealed) => {
                        key = keys.iter().find(|key| key.open(name, &sealed).is_ok()).unwrap_or(key);
                        Some(key.open(name, &sealed)?)
                    }
                    None => read_own(&own.join(name))?,
                };
            }
            if has_secrets && found[0].is_none() {
                bail!(
                    "the database's Secrets were sealed by a server that was alone; start the cluster on that server \
                     first, or copy its {SECRETS_KEY} to {}",
                    own.display()
                );
            }
            database.setting_or_insert(SETTING, &Stored::first(key, &KeySet::new(found)?)?).await?;
        }
        Self::fetch(database, &keys, &[]).await
    }

    /// Opens the sets of `keys`, after whatever step of a rotation is due. `servers` are all members, or none for a
    /// server that is not one yet.
    pub(super) async fn fetch(database: &Postgres, keys: &[ClusterKey], servers: &[Worker]) -> anyhow::Result<Self> {
        loop {
            let text = database.setting(SETTING).await?.context("the database has lost the cluster's keys")?;
            let stored: Stored = serde_json::from_str(&text)?;
            let in_use = keys.iter().find(|key| key.name() == stored.in_use);
            let (in_use, mut next) = (in_use.ok_or_else(|| LacksKey(stored.in_use.clone()))?, stored.clone());
            next.advance(keys, in_use, servers)?;
            if next == stored {
                let sets = keys.iter().map(|key| Ok((key.clone(), stored.open(key)?)));
                return Ok(Self { in_use: in_use.clone(), sets: sets.collect::<anyhow::Result<_>>()? });
            } else if next.in_use != stored.in_use {
                database.remove_settings(&FILES).await?;
            }
            database.swap_setting(SETTING, &text, &serde_json::to_string(&next)?).await?;
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &ClusterKey> {
        self.sets.iter().map(|(key, _)| key)
    }

    pub(super) fn give_to(&self, resources: &Resources, identities: &Identities) -> anyhow::Result<()> {
        let mut sets = Vec::from_iter(&self.sets);
        sets.sort_by_key(|(key, _)| *key != self.in_use);
        resources.use_keys(&Vec::from_iter(sets.iter().flat_map(|(_, set)| set.secrets.iter().copied())))?;
        Ok(identities.use_keys(sets.iter().map(|(_, set)| set.identity.as_str()))?)
    }
}

/// Makes the keys in a lone server's `folder` those of the cluster. Only a server that has joined alone may call this.
pub(crate) async fn replace(database: &Postgres, key: &ClusterKey, folder: &Path) -> anyhow::Result<()> {
    let [secrets, identity] = FILES.map(|name| read_own(&folder.join(name)));
    let set = KeySet::new([secrets?, identity?])?;
    Ok(database.replace_setting(SETTING, &Stored::first(key, &set)?).await?)
}

pub(crate) fn read_own(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}
