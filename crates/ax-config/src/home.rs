//! Where a local server keeps its state, and how its clients find it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::config::{Config, Dsn, Log};

/// The name of the log in a server's folder, and in a backup.
pub const LOG: &str = "log.sqlite";
const SOCKET: &str = "ax.sock";
/// The longest path that `sockaddr_un` holds on every Unix.
const MAX_SOCKET_PATH: usize = 103;

/// One server's folder. Each ax.yaml has a server of its own, so two files never meet by accident.
#[derive(Debug, Clone)]
pub struct Home {
    /// `AX_HOME`.
    pub root: PathBuf,
    /// This server's folder, which is `root` itself if there is no ax.yaml.
    pub folder: PathBuf,
    /// The ax.yaml, by its real path.
    pub config: Option<PathBuf>,
    /// Whether the user named `config`. It is false if the file was only found in the current folder.
    pub confirmed: bool,
}

impl Home {
    /// Returns `AX_HOME`, which may not exist yet.
    pub fn root() -> io::Result<PathBuf> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        variable("AX_HOME")
            .or_else(|| variable("XDG_STATE_HOME").map(|state| state.join("ax")))
            .or_else(|| std::env::home_dir().map(|home| home.join(".local/state/ax")))
            .ok_or_else(|| io::Error::other("cannot tell where to keep state: set AX_HOME"))
    }

    /// Finds the folder for `config`, or for `./ax.yaml` if there is one, and creates it.
    pub fn open(config: Option<&Path>) -> io::Result<Self> {
        let root = Self::root()?;
        create_private(&root)?;
        let root = root.canonicalize()?;
        let confirmed = config.is_some();
        let config = config.or(Some(Path::new("ax.yaml")).filter(|found| found.is_file()));
        let config =
            config.map(|path| path.canonicalize().map_err(|error| explain("cannot read", path, &error))).transpose()?;
        let folder = match &config {
            Some(path) => root.join("configs").join(&blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16]),
            None => root.clone(),
        };
        create_private(&folder)?;
        Ok(Self { root, folder, config, confirmed })
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join(SOCKET)
    }

    /// Calls `using` with a path of the socket that is short enough to bind or connect to.
    pub fn with_socket<T>(&self, using: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.socket();
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return using(&path);
        }
        let folder = File::open(&self.folder)?;
        using(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
    }

    /// Returns the file that the server keeps locked for as long as it runs.
    pub fn server_lock(&self) -> PathBuf {
        self.folder.join("server.lock")
    }

    /// Returns the file in which a server that was started on demand writes its messages.
    pub fn server_messages(&self) -> PathBuf {
        self.folder.join("server.log")
    }

    /// Returns the file that names this server's systemd unit, if `ax daemon install` has made one.
    pub fn service_name(&self) -> PathBuf {
        self.folder.join("service.name")
    }

    /// Returns the paths that no sandbox may see: `AX_HOME`, and any log, key or token that `config` keeps elsewhere.
    pub fn private_paths(&self, config: &Config) -> Vec<PathBuf> {
        let mut paths = vec![self.root.clone()];
        if let Log::File(log) = &config.log {
            paths.extend(["", "-wal", "-shm", LOG_FOLDER_SUFFIX].map(|suffix| with_suffix(log, suffix)));
        }
        paths.extend(config.auth.iter().flat_map(|auth| auth.token_files()).cloned());
        paths.extend(config.tls.iter().map(|tls| tls.key_file.clone()));
        if let Log::Postgres(Dsn::File(file)) = &config.log {
            paths.push(file.clone());
        }
        paths.extend(config.cluster.iter().map(|cluster| cluster.key_file.clone()));
        paths.retain(|path| path.exists());
        paths
    }
}

const LOG_FOLDER_SUFFIX: &str = ".ax";

/// Returns the folder beside a configured log file that holds the log's other data, such as its snapshots.
pub fn log_folder(log: &Path) -> PathBuf {
    with_suffix(log, LOG_FOLDER_SUFFIX)
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Creates a folder and its parents, accessible only to the user.
pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(|error| explain("cannot create", path, &error))
}

fn explain(what: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what} {}: {error}", path.display()))
}
