//! Copies one machine's log, snapshots and keys into PostgreSQL and a bucket. The log goes last and in one transaction,
//! so a copy that was broken off is simply made again.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ax_config::home::Home;
use ax_config::{Config, Log};
use ax_core::worker::Worker;
use ax_snapshot::Snapshots;
use ax_store::{Member, Postgres, Store};

use crate::cluster::keyring::{self, read_own};
use crate::cluster::keys::ClusterKey;
use crate::folder_lock::{instance, lock};
use crate::storage::{self, Storage};
use ax_engine::collection::bucket::{self, Bucket};
use ax_engine::collection::kept_snapshots;
use ax_engine::error::{Error, blocking};
use ax_engine::key_files::write_key;
use ax_host::FileStore;

const LEASE: Duration = Duration::from_secs(30);

pub struct Migrated {
    /// None if the log was in that PostgreSQL already.
    pub events: Option<u64>,
    pub snapshots: usize,
}

/// `to` is the home of the ax.yaml that names the database and the bucket.
pub async fn migrate(from: &Home, to: &Home) -> anyhow::Result<Migrated> {
    let load = |home: &Home| home.config.as_deref().map(Config::load).transpose().map(Option::unwrap_or_default);
    let (old, new) = (load(from)?, load(to)?);
    let (Log::Postgres(dsn), Some(_)) = (&new.log, &new.bucket) else {
        bail!("the file that --to names must set eventlog.postgres and snapshots.s3");
    };
    match &old.log {
        _ if old.bucket.is_some() => bail!("this configuration has a bucket already; name the old one with --config"),
        Log::Memory => bail!("this configuration keeps its log in memory, so there is nothing to move"),
        Log::Postgres(_) => {
            ensure!(old.log == new.log, "a log in PostgreSQL stays there; name the same database in both files")
        }
        Log::Default | Log::File(_) => {}
    }
    let _lock = lock(from, Duration::from_secs(1)).await?;
    let source = storage::open(from, &old, true).await?;
    ensure!(source.legacy.is_none(), "the log is still that of Google's AX; start ax on it once, and stop it");
    let database = storage::connect(dsn).await?;
    let worker = Worker { name: "ax migrate".into(), ..Worker::default() };
    let own = Member { id: database.id(), address: None, worker };
    if let Some(other) = database.join(&own, &instance(from)?, LEASE).await? {
        bail!("the server {:?} uses that database; stop all its servers first", other.worker.name);
    }
    let renewing = async {
        loop {
            tokio::time::sleep(LEASE / 10).await;
            if let Err(error) = database.renew(&own, LEASE).await {
                break error;
            }
        }
    };
    let scratch = from.folder.join(storage::SCRATCH);
    FileStore::discard_scratch(&scratch)?;
    let copied = tokio::select! {
        copied = copy(&source, &new, to, &database, &scratch) => copied,
        error = renewing => Err(error.into()),
    };
    ax_host::remove_folder(&scratch);
    let left = database.close().await;
    copied.and_then(|copied| Ok(left.map(|()| copied)?))
}

async fn copy(
    source: &Storage,
    new: &Config,
    to: &Home,
    database: &Postgres,
    scratch: &Path,
) -> anyhow::Result<Migrated> {
    if source.file.is_some() && !database.is_empty().await? {
        bail!("that database holds runs or resources already; name an empty one, or use `ax export` and `ax import`");
    }
    let (named, key) = (new.bucket.as_ref().context("no bucket is named")?, new.cluster.as_ref());
    let key = key.map(|cluster| ClusterKey::read(&cluster.key_file)).transpose()?;
    let pack_store = Box::new(Bucket::open(named, database).await?);
    let (old, shared) =
        (Snapshots::open(&source.folder.join("snapshots"))?, Snapshots::remote(pack_store, scratch, 0)?);
    let mut snapshots = 0;
    for atespace in old.atespaces()? {
        let (from, into) = (old.space(&atespace), shared.space(&atespace));
        let mut roots = kept_snapshots(&source.store, &atespace, from.clone()).await?;
        roots.sort_unstable();
        roots.dedup();
        snapshots += roots.len();
        let copying = blocking(move || {
            let mut batch = into.batch();
            from.closure(&roots, |_, object| batch.put(object).map(drop).map_err(std::io::Error::other))?;
            Ok::<_, Error>(batch.commit()?)
        });
        copying.await.with_context(|| format!("cannot copy the snapshots of atespace \"{atespace}\""))?;
    }
    if let Some(keys) = key {
        keyring::replace(database, &keys[0], &source.folder).await?;
    } else {
        for name in keyring::FILES {
            read_own(&source.folder.join(name))?.map(|bytes| write_key(&to.folder.join(name), &bytes)).transpose()?;
        }
    }
    database.replace_setting(storage::SNAPSHOTS, &bucket::place(named)).await?;
    let events = match &source.file {
        Some(file) => Some(database.copy_from(file).await?),
        None => None,
    };
    Ok(Migrated { events, snapshots })
}
