//! Opens the log and the snapshots that a configuration names, as their only server.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use ax_api::config::{Config, Log};
use ax_api::home::{Home, create_private, log_folder};
use ax_api::legacy;
use ax_store::{Sqlite, Store};

use crate::caller::Caller;
use crate::error::{Error, blocking};
use crate::server::Server;
use crate::transfer;

const LOG: &str = "log.sqlite";
/// The folder, in a server's own, that is emptied at each start.
pub(crate) const SCRATCH: &str = "scratch";

pub(crate) struct Storage {
    pub(crate) store: Box<dyn Store>,
    /// For snapshots, and all else that must last as long as the log.
    pub(crate) folder: PathBuf,
    /// A log of Google's AX at the configured path, whose conversations are yet to be copied.
    pub(crate) legacy: Option<PathBuf>,
    /// Keeps other servers away from a configured log.
    pub(crate) lock: Option<File>,
}

pub(crate) fn open(home: &Home, config: &Config, on_demand: bool) -> anyhow::Result<Storage> {
    let (folder, log, lock) = match &config.log {
        Log::Default => (home.folder.clone(), home.folder.join(LOG), None),
        Log::Memory => {
            let folder = home.folder.join(SCRATCH).join("memory");
            return Ok(Storage { store: Box::new(Sqlite::in_memory()?), folder, legacy: None, lock: None });
        }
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
    Ok(Storage { store: Box::new(store), folder, legacy, lock })
}

/// An ax.yaml that was merely found may write in its own folder, and nowhere else.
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

/// Writes a file that only the server's user can read. It is durable before anything is signed or encrypted with it.
pub(crate) fn write_key(path: &Path, key: &[u8]) -> std::io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(key)?;
    file.sync_all()?;
    std::fs::rename(draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

fn copied_mark(folder: &Path) -> PathBuf {
    folder.join("copied")
}

/// Copies the conversations of Google's AX into our log. It can be repeated after a crash.
pub(crate) async fn copy_legacy(server: &'static Server, old: PathBuf) -> anyhow::Result<()> {
    let path = old.clone();
    let exports = blocking(move || legacy::export(&path).map_err(|error| Error::Invalid(error.to_string()))).await?;
    let count = exports.len();
    for (id, export) in exports {
        match transfer::import(server, Caller::Owner, Default::default(), String::new(), export.as_slice()).await {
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
