//! Opens the log and the snapshots that a configuration names.

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use ax_compat::legacy;
use ax_config::home::{Home, LOG, create_private, log_folder};
use ax_config::{Config, Dsn, Log};
use ax_store::{Postgres, Sqlite, Store};

use crate::cluster::keyring::{Keyring, read_own};
use crate::cluster::keys::ClusterKey;
use ax_engine::caller::Caller;
use ax_engine::collection::bucket::{self, Bucket};
use ax_engine::error::{Error, blocking};
use ax_engine::key_files::write_key;
use ax_engine::transfer::Transfers;

/// The folder, in a server's own, that is emptied at each start.
pub(crate) const SCRATCH: &str = "scratch";
/// The setting in which PostgreSQL remembers where the snapshots of its log are.
pub(crate) const SNAPSHOTS: &str = "snapshots";

pub(crate) struct Storage {
    pub(crate) store: Arc<dyn Store>,
    /// The folder for snapshots, and for all else that must last as long as the log.
    pub(crate) folder: PathBuf,
    /// A log of Google's AX at the configured path, whose conversations are yet to be copied.
    pub(crate) legacy: Option<PathBuf>,
    /// Keeps other servers away from a configured log.
    pub(crate) lock: Option<File>,
    /// The log's file, if the log is in SQLite.
    pub(crate) file: Option<PathBuf>,
    /// The same database as `store`, if the log is in PostgreSQL.
    pub(crate) database: Option<Postgres>,
    pub(crate) bucket: Option<Bucket>,
    /// A cluster's keys for Secrets and identities. Those of a server that is alone are in `folder`.
    pub(crate) keyring: Option<Keyring>,
}

impl Storage {
    fn new(store: impl Store + 'static, folder: PathBuf) -> Self {
        let (legacy, lock, file, database, bucket, keyring) = Default::default();
        Self { store: Arc::new(store), folder, legacy, lock, file, database, bucket, keyring }
    }
}

pub(crate) async fn open(home: &Home, config: &Config, on_demand: bool) -> anyhow::Result<Storage> {
    let (folder, log, lock) = match &config.log {
        Log::Default => (home.folder.clone(), home.folder.join(LOG), None),
        Log::Memory => {
            let folder = home.folder.join(SCRATCH).join("memory");
            return Ok(Storage::new(Sqlite::in_memory()?, folder));
        }
        Log::Postgres(dsn) => return open_postgres(home, config, dsn, on_demand).await,
        Log::File(path) => {
            if on_demand && !home.confirmed {
                check_within_project(home, path)?;
            }
            create_private(&log_folder(path))?;
            (log_folder(path), path.clone(), Some(lock_log(path)?))
        }
    };
    let (log, legacy) = match legacy::is_legacy(&log) || (lock.is_some() && folder.join(LOG).exists()) {
        true => (folder.join(LOG), Some(log).filter(|old| legacy::is_legacy(old) && !copied_mark(&folder).exists())),
        false => (log, None),
    };
    let private = File::options().mode(0o600).append(true).create(true).open(&log);
    drop(private.with_context(|| format!("cannot open {}", log.display()))?);
    let store = Sqlite::open(&log).with_context(|| format!("cannot open {}", log.display()))?;
    Ok(Storage { legacy, lock, file: Some(log), ..Storage::new(store, folder) })
}

pub(crate) async fn connect(dsn: &Dsn) -> anyhow::Result<Postgres> {
    let text = match dsn {
        Dsn::Text(text) => text.clone(),
        Dsn::File(path) => std::fs::read_to_string(path)
            .with_context(|| format!("cannot read eventlog.postgres.dsn_file {}", path.display()))?,
    };
    Postgres::connect(&text).await.context("cannot open eventlog.postgres")
}

async fn open_postgres(home: &Home, config: &Config, dsn: &Dsn, on_demand: bool) -> anyhow::Result<Storage> {
    ensure!(
        !on_demand || config.cluster.is_none(),
        "this ax.yaml is that of a cluster, whose servers do not start on demand; run `ax serve`, or name one with --server"
    );
    ensure!(
        !on_demand || home.confirmed,
        "ax.yaml sends its log to a database; if you trust that file, pass --config ax.yaml"
    );
    let keys = config.cluster.as_ref().map(|cluster| ClusterKey::read(&cluster.key_file)).transpose()?;
    let database = connect(dsn).await?;
    let mut storage = Storage::new(database.clone(), home.folder.clone());
    // The bucket is opened first, so that a misspelt name is not saved in the database.
    let own = match &config.bucket {
        Some(named) => {
            storage.bucket = Some(Bucket::open(named, &database).await?);
            bucket::place(named)
        }
        None => folder_place(&home.folder)?,
    };
    let known = database.setting_or_insert(SNAPSHOTS, &own).await?;
    ensure!(
        known.split(" (").last() == own.split(" (").last(),
        "this database's snapshots are in {known}, and not in {own}; name that place, or move them with `ax migrate`"
    );
    if let Some(keys) = keys {
        storage.keyring = Some(Keyring::at_start(&database, keys, &home.folder).await?);
    }
    Ok(Storage { database: Some(database), ..storage })
}

/// Describes the local snapshot folder. The id at the end stays the same if the folder is moved.
fn folder_place(folder: &Path) -> anyhow::Result<String> {
    let path = folder.join("snapshots.id");
    if read_own(&path)?.is_none() {
        write_key(&path, uuid::Uuid::new_v4().to_string().as_bytes())?;
    }
    let id = std::fs::read_to_string(&path)?;
    Ok(format!("the folder {} on {} ({id})", folder.display(), crate::cluster::host_name()))
}

/// Checks that the log is inside the folder of ax.yaml. A file that was found, not named, may write nowhere else.
fn check_within_project(home: &Home, log: &Path) -> anyhow::Result<()> {
    let project = home.config.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
    let inside = |path: &Path| {
        let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
        let plain = !path.components().any(|part| part == std::path::Component::ParentDir);
        plain && existing.and_then(|path| path.canonicalize().ok()).is_some_and(|real| real.starts_with(project))
    };
    let has_link =
        |folder: &Path| folder.read_dir().into_iter().flatten().flatten().any(|entry| entry.path().is_symlink());
    if !inside(log) || !inside(&log_folder(log)) || has_link(&log_folder(log)) {
        bail!(
            "ax.yaml keeps its log at {}, outside its own folder; if you trust that file, pass --config ax.yaml",
            log.display()
        );
    }
    Ok(())
}

fn lock_log(log: &Path) -> anyhow::Result<File> {
    let file = File::create(log_folder(log).join("server.lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!(
            "the server of another ax.yaml is using the log {}; stop it, or give this one an eventlog.sqlite.filename of its own",
            log.display()
        ),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn copied_mark(folder: &Path) -> PathBuf {
    folder.join("copied")
}

/// Copies the conversations of Google's AX into our log. It can be repeated after a crash.
pub(crate) async fn copy_legacy(transfers: &Transfers, old: PathBuf) -> anyhow::Result<()> {
    let path = old.clone();
    let exports = blocking(move || legacy::export(&path).map_err(|error| Error::Invalid(error.to_string()))).await?;
    let count = exports.len();
    for (id, export) in exports {
        match transfers.import(Caller::Owner, Default::default(), String::new(), export.as_slice()).await {
            Ok(_) | Err(Error::Exists(_)) => {}
            Err(error) => bail!("cannot copy conversation {id:?} from {}: {error}", old.display()),
        }
    }
    let folder = log_folder(&old);
    File::create(copied_mark(&folder))?;
    tracing::info!(
        "{} is a log of Google's AX and stays as it is; its {count} conversations go on in {}",
        old.display(),
        folder.display()
    );
    Ok(())
}
