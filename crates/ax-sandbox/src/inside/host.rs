//! What a sandbox is shown of the host's files: its system, and the paths that the spec mounts. All are read-only.

mod settings;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rustix::fs::{CWD, Stat, fstat, stat};
use rustix::io::Errno;

use self::settings::Filtered;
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

/// The device and the inode.
type FileId = (u64, u64);

/// The host's system as it was shown before the spec was known.
pub(super) struct System {
    /// Where each part really lies, and which file it is.
    parts: HashMap<PathBuf, (PathBuf, FileId)>,
    filtered_times: Vec<SystemTime>,
}

impl System {
    fn paths() -> impl Iterator<Item = PathBuf> {
        let folders = BESIDE_USR.into_iter().map(PathBuf::from).filter(|path| !path.is_symlink());
        folders.chain(["/usr".into()]).chain(settings::public_paths())
    }

    pub(super) fn open() -> Result<(Self, Vec<Graft>), Error> {
        let (mut parts, mut grafts) = (HashMap::new(), Vec::new());
        for path in Self::paths() {
            let Opened { real, mount } = match Opened::new(&path) {
                Err(error) if is_absent(&error) => continue,
                other => other.map_err(|cause| Error::bad_path(&path, cause))?,
            };
            parts.insert(path.clone(), (real, file_id(fstat(&mount).context("examine the host's system")?)));
            grafts.push(Graft::new(path, mount));
        }
        Ok((Self { parts, filtered_times: filtered().times() }, grafts))
    }

    /// Whether [`grafts`] would show just this for `spec`, with nothing of the spec's beneath it. That is not so once
    /// another file has taken the place of a part, as after `ldconfig`.
    pub(super) fn suits(&self, spec: &Spec) -> bool {
        let Ok(hidden) = resolve_hidden(spec) else { return false };
        let targets = || spec.volumes.iter().map(|volume| &volume.path).chain(&spec.mounts);
        let overlap = |a: &Path, b: &Path| a.starts_with(b) || b.starts_with(a);
        let is_untouched = |(path, (real, _)): (&PathBuf, &(PathBuf, _))| {
            !targets().any(|target| path.starts_with(target))
                && !spec.files.iter().chain(&spec.covers).any(|(file, _)| overlap(path, file))
                && !hidden.iter().any(|folder| overlap(real, folder))
        };
        let now: HashMap<_, _> =
            Self::paths().filter_map(|path| Some((path.clone(), file_id(stat(&path).ok()?)))).collect();
        let is_current =
            now.len() == self.parts.len() && self.parts.iter().all(|(path, (_, id))| now.get(path) == Some(id));
        is_current && self.parts.iter().all(is_untouched) && self.filtered_times == filtered().times()
    }
}

pub(super) fn filtered() -> Filtered {
    Filtered::find(Path::new("/"))
}

fn file_id(stat: Stat) -> FileId {
    (stat.st_dev, stat.st_ino)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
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

    /// A read-only file that lies over whatever other grafts show at `path`. It is kept in `root`, beneath them.
    pub(super) fn cover(root: &OwnedFd, (path, text): &(PathBuf, String)) -> Result<Self, Error> {
        let make = || {
            etc::put(root, path, text)?;
            let file = mount::make_path(root.as_fd(), path, false)?;
            mount::bind(file, "", READ_ONLY)
        };
        make().map(|mount| Self::new(path, mount)).map_err(|cause| Error::bad_path(path, cause))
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

fn resolve_hidden(spec: &Spec) -> Result<Vec<PathBuf>, Error> {
    let mut hidden = Vec::new();
    for folder in &spec.hidden {
        match fs::canonicalize(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => hidden.push(other.context(format_args!("hide {folder:?}"))?),
        }
    }
    Ok(hidden)
}

pub(super) fn grafts(spec: &Spec, with_system: bool) -> Result<Vec<Graft>, Error> {
    let (hidden, mut grafts) = (resolve_hidden(spec)?, Vec::new());
    for path in with_system.then(System::paths).into_iter().flatten() {
        // What the user mounts there takes its place.
        if spec.mounts.iter().any(|mount| path.starts_with(mount)) {
            continue;
        }
        match Opened::new(&path).and_then(|opened| Graft::from_host(&path, opened, &hidden)) {
            Err(error) if is_absent(&error) => {}
            other => grafts.push(other.map_err(|cause| Error::bad_path(&path, cause))?),
        }
    }
    for path in &spec.mounts {
        let graft = Opened::new(path).and_then(|opened| Graft::from_host(path, opened, &hidden));
        grafts.push(graft.map_err(|cause| Error::bad_path(path, cause))?);
    }
    Ok(grafts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_suits_until_a_part_is_replaced_appears_or_is_hidden() {
        let part = |path: PathBuf| Some((path.clone(), (path.canonicalize().ok()?, file_id(stat(&path).ok()?))));
        let parts = System::paths().filter_map(part).collect();
        let (mut system, spec) = (System { parts, filtered_times: filtered().times() }, Spec::default());
        assert!(system.suits(&spec));
        assert!(!system.suits(&Spec { hidden: vec!["/usr/share".into()], ..Spec::default() }));
        system.parts.insert("/usr".into(), ("/usr".into(), (0, 0)));
        assert!(!system.suits(&spec));
        system.parts.remove(Path::new("/usr"));
        assert!(!system.suits(&spec));
    }
}
