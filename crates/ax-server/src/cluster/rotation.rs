//! Follows `cluster.key_file` while the server runs, so that the cluster's key can be changed with no restart.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ax_engine::error::{Error, blocking};
use ax_engine::identity::Identities;
use ax_engine::resources::Resources;
use tokio::time::sleep;

use super::Cluster;
use super::keyring::{Keyring, LacksKey};
use super::keys::ClusterKey;
use super::peers::Peers;

const TICK: Duration = Duration::from_secs(1);

impl Cluster {
    /// Gives the cluster's keys to the parts that use them, now and whenever they change.
    pub(crate) fn keep_keys(
        self: &Arc<Self>,
        file: PathBuf,
        resources: Arc<Resources>,
        identities: Arc<Identities>,
    ) -> anyhow::Result<()> {
        let Some(peers) = &self.peers else { return Ok(()) };
        peers.keyring.lock().give_to(&resources, &identities)?;
        let cluster = self.clone();
        tokio::spawn(async move {
            let mut last_warning = None;
            while let Some(peers) = &cluster.peers {
                sleep(TICK).await;
                let warning = match cluster.look_at_keys(peers, &file, &resources, &identities).await {
                    Ok(warning) => warning,
                    // The key was changed in the moment before this server joined.
                    Err(error) if error.is::<LacksKey>() => {
                        tracing::error!("{error}");
                        return cluster.node.draining.cancel();
                    }
                    Err(error) => Some(error),
                };
                let warning = warning.map(|warning| format!("{warning:#}"));
                if let Some(warning) = warning.as_ref().filter(|_| warning != last_warning) {
                    tracing::warn!("{warning}; until then this server keeps the keys that it has");
                }
                last_warning = warning;
            }
        });
        Ok(())
    }

    /// Returns what is wrong with the file, if the server goes on with the keys that it had.
    async fn look_at_keys(
        &self,
        peers: &Peers,
        file: &Path,
        resources: &Resources,
        identities: &Identities,
    ) -> anyhow::Result<Option<anyhow::Error>> {
        let (held, file) = (peers.keyring.lock().clone(), file.to_owned());
        let servers = Vec::from_iter(self.members.borrow().iter().map(|member| member.worker.clone()));
        let fetched = match blocking(move || Ok::<_, Error>(ClusterKey::read(&file))).await? {
            Ok(keys) => Keyring::fetch(&self.database, &keys, &servers).await,
            Err(error) => Err(error),
        };
        let (keyring, warning) = match fetched {
            Ok(keyring) => (keyring, None),
            Err(warning) => {
                let keys = Vec::from_iter(held.keys().cloned());
                (Keyring::fetch(&self.database, &keys, &servers).await?, Some(warning))
            }
        };
        if keyring != *held {
            let names = Vec::from_iter(keyring.keys().map(ClusterKey::name)).join(" and ");
            tracing::info!("the cluster's key {} is in use, and this server accepts {names}", keyring.in_use.name());
            keyring.give_to(resources, identities)?;
            peers.use_keys(keyring, self.database.id())?;
        }
        Ok(warning)
    }
}
