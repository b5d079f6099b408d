//! What a sandbox is shown of the host's files: its system, and the paths that the spec mounts. All are read-only.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, fstat, stat};
use rustix::io::Errno;

use super::etc;
use super::mount::{self, READ_ONLY};
use crate::error::{Context, Error};
use crate::spec::Spec;

/// Each is a symlink into `/usr` on most hosts, and a folder on older ones.
pub(super) const BESIDE_USR: [&str; 6] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

struct Opened {
    real: PathBuf,
    mount: OwnedFd,
}

impl Opened {
    fn new(path: &Path) -> io::Result<Self> {
        let real = fs::canonicalize(path)?;
        Ok(Self { mount: mount::bind(CWD, &real, READ_ONLY)?, real })
    }
}

/// The parts of the host's system that were opened before the spec was known.
#[derive(Default)]
pub(super) struct System(HashMap<PathBuf, Opened>);

impl System {
    fn paths() -> impl Iterator<Item = PathBuf> {
        let folders = BESIDE_USR.into_iter().map(PathBuf::from).filter(|path| !path.is_symlink());
        folders.chain(["/usr".into()]).chain(etc::host_paths())
    }

    pub(super) fn open() -> Self {
        Self(Self::paths().filter_map(|path| Some((path.clone(), Opened::new(&path).ok()?))).collect())
    }

    /// Opens the path anew where another file has taken its place, as after `ldconfig`.
    fn take(&mut self, path: &Path) -> io::Result<Opened> {
        let now = stat(path)?;
        let is_current = |opened: &Opened| {
            fstat(&opened.mount).is_ok_and(|then| (then.st_dev, then.st_ino) == (now.st_dev, now.st_ino))
        };
        self.0.remove(path).filter(is_current).map_or_else(|| Opened::new(path), Ok)
    }
}

/// A mount that waits for its place in the tree.
pub(super) struct Graft {
    pub(super) path: PathBuf,
    mount: OwnedFd,
    /// Folders to cover, relative to the mount.
    hidden: Vec<PathBuf>,
}

impl Graft {
    pub(super) fn new(path: impl Into<PathBuf>, mount: OwnedFd) -> Self {
        Self { path: path.into(), mount, hidden: Vec::new() }
    }

    /// `hidden` holds resolved paths.
    fn from_host(path: &Path, Opened { real, mount }: Opened, hidden: &[PathBuf]) -> io::Result<Self> {
        if let Some(folder) = hidden.iter().find(|folder| real.starts_with(folder)) {
            let cause = format!("{folder:?} is ax's own, and no sandbox may see it");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
        }
        let mut hidden: Vec<PathBuf> = hidden.iter().filter_map(|f| Some(f.strip_prefix(&real).ok()?.into())).collect();
        hidden.sort();
        hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        Ok(Self { path: path.into(), mount, hidden })
    }

    pub(super) fn attach(&self, root: &OwnedFd) -> Result<(), Error> {
        mount::attach(&self.mount, root, &self.path).map_err(|cause| match cause {
            Errno::ROFS => Error::bad_path(&self.path, "it would lie in a read-only folder; choose another path"),
            _ => Error::bad_path(&self.path, cause),
        })?;
        for folder in &self.hidden {
            mount::create("tmpfs", &["mode=0555"], READ_ONLY)
                .and_then(|cover| mount::attach(&cover, &self.mount, folder))
                .context(format_args!("hide {:?}", self.path.join(folder)))?;
        }
        Ok(())
    }
}

pub(super) fn grafts(spec: &Spec, mut system: System) -> Result<Vec<Graft>, Error> {
    let mut hidden = Vec::new();
    for folder in &spec.hidden {
        match fs::canonicalize(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => hidden.push(other.context(format_args!("hide {folder:?}"))?),
        }
    }
    let mut grafts = Vec::new();
    for path in spec.image.is_none().then(System::paths).into_iter().flatten() {
        // What the user mounts there takes its place.
        if spec.mounts.iter().any(|mount| path.starts_with(mount)) {
            continue;
        }
        match system.take(&path).and_then(|opened| Graft::from_host(&path, opened, &hidden)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {}
            other => grafts.push(other.map_err(|cause| Error::bad_path(&path, cause))?),
        }
    }
    for path in &spec.mounts {
        let graft = Opened::new(path).and_then(|opened| Graft::from_host(path, opened, &hidden));
        grafts.push(graft.map_err(|cause| Error::bad_path(path, cause))?);
    }
    Ok(grafts)
}
