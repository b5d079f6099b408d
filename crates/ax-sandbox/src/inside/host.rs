//! What a sandbox is shown of the host's files: its system, and the paths that the spec mounts. All are read-only.

mod settings;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use rustix::io::Errno;

use self::settings::Settings;
use super::etc;
use super::mount::{self, Attacher, READ_ONLY};
use crate::error::{Context, Error};
use crate::spec::{Spec, USR_SIBLINGS};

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

/// A file's device, inode and modification time, or `None` if there is no such file.
type Version = Option<(u64, u64, i64, i64)>;

fn version(path: &Path) -> Version {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}

/// The host's system, as a spare has mounted it.
pub(super) struct System {
    /// The path of each mount, and the path that it resolves to.
    parts: Vec<(PathBuf, PathBuf)>,
    /// The paths on which the mounts depend. They are listed ahead, so that a start reads no folder.
    sources: Vec<(PathBuf, Version)>,
}

impl System {
    /// Also returns the mounts, and the settings that have yet to be filtered.
    pub(super) fn open() -> Result<(Self, Vec<PendingMount>, Settings), Error> {
        // Each version is taken before its file is used, so that no change goes unnoticed.
        let (mut sources, mut parts, mut mounts) = (Vec::new(), Vec::new(), Vec::new());
        let mut watch = |path: &Path| sources.push_mut((path.to_owned(), version(path))).1.is_some();
        let settings = Settings::find(Path::new("/"), |folder| _ = watch(folder));
        for path in system_paths(&settings).filter(|path| watch(path)) {
            let Opened { real, mount } = match Opened::new(&path) {
                Err(error) if is_absent(&error) => continue,
                other => other.map_err(|cause| Error::bad_path(&path, cause))?,
            };
            parts.push((path.clone(), real));
            mounts.push(PendingMount::new(path, mount));
        }
        settings.filtered_sources().for_each(|path| _ = watch(&path));
        Ok((Self { parts, sources }, mounts, settings))
    }

    /// Whether [`pending_mounts`] would show just this for `spec`, with nothing of the spec's beneath it. That is not
    /// so once another file has taken the place of a part, as after `ldconfig`.
    pub(super) fn matches(&self, spec: &Spec) -> bool {
        let Ok(hidden) = resolve_hidden(spec) else { return false };
        let targets = || spec.volumes.iter().map(|volume| &volume.path).chain(&spec.mounts);
        let overlap = |a: &Path, b: &Path| a.starts_with(b) || b.starts_with(a);
        let is_untouched = |(path, real): &(PathBuf, PathBuf)| {
            !is_below(path, targets())
                && !spec.files.iter().chain(&spec.covers).any(|(file, _)| overlap(path, file))
                && !hidden.iter().any(|folder| overlap(real, folder))
        };
        self.parts.iter().all(is_untouched) && self.sources.iter().all(|(path, before)| version(path) == *before)
    }
}

pub(super) fn settings() -> Settings {
    Settings::find(Path::new("/"), |_| ())
}

fn system_paths(settings: &Settings) -> impl Iterator<Item = PathBuf> {
    let folders = USR_SIBLINGS.into_iter().map(PathBuf::from).filter(|path| !path.is_symlink());
    folders.chain(["/usr".into()]).chain(settings.public.iter().cloned())
}

/// Puts the filtered settings into `root`, except below `whole`. One needs a mount only if it lies below another.
pub(super) fn add_filtered(
    root: &OwnedFd,
    settings: &Settings,
    whole: &[PathBuf],
    mounts: &mut Vec<PendingMount>,
) -> Result<(), Error> {
    for file @ (path, text) in settings.read_filtered().iter().filter(|(path, _)| !is_below(path, whole)) {
        if is_below(path, mounts.iter().map(|mount| &mount.path)) {
            mounts.push(PendingMount::cover(root, file)?);
        } else {
            etc::put(root, path, text).map_err(|cause| Error::bad_path(path, cause))?;
        }
    }
    Ok(())
}

fn is_below<'a>(path: &Path, folders: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    folders.into_iter().any(|folder| path.starts_with(folder))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
}

/// A mount that has not been attached to the tree yet.
pub(super) struct PendingMount {
    pub(super) path: PathBuf,
    mount: OwnedFd,
    /// The folders to hide, relative to the mount.
    hidden: Vec<PathBuf>,
}

impl PendingMount {
    pub(super) fn new(path: impl Into<PathBuf>, mount: OwnedFd) -> Self {
        Self { path: path.into(), mount, hidden: Vec::new() }
    }

    /// Makes a read-only file that lies over whatever other mounts show at `path`. It is kept in `root`, beneath them.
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

    pub(super) fn attach<'a>(&'a self, attacher: &mut Attacher<'a>) -> Result<(), Error> {
        attacher.attach(&self.mount, &self.path).map_err(|cause| match cause {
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

/// Opens the host paths that `spec` mounts, and with `system` also the host's system.
pub(super) fn pending_mounts(spec: &Spec, system: Option<&Settings>) -> Result<Vec<PendingMount>, Error> {
    if system.is_none() && spec.mounts.is_empty() {
        return Ok(Vec::new());
    }
    let (hidden, mut pending_mounts) = (resolve_hidden(spec)?, Vec::new());
    for path in system.into_iter().flat_map(system_paths) {
        // What the user mounts there takes its place.
        if is_below(&path, &spec.mounts) {
            continue;
        }
        match Opened::new(&path).and_then(|opened| PendingMount::from_host(&path, opened, &hidden)) {
            Err(error) if is_absent(&error) => {}
            other => pending_mounts.push(other.map_err(|cause| Error::bad_path(&path, cause))?),
        }
    }
    for path in &spec.mounts {
        let pending = Opened::new(path).and_then(|opened| PendingMount::from_host(path, opened, &hidden));
        pending_mounts.push(pending.map_err(|cause| Error::bad_path(path, cause))?);
    }
    Ok(pending_mounts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_matches_until_a_part_is_replaced_appears_or_is_hidden() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
        let system = || System {
            parts: vec![("/usr".into(), "/usr".into())],
            sources: [&old, &new].map(|path| (path.clone(), version(path))).into(),
        };
        fs::write(&old, "").unwrap();
        let (before, spec) = (system(), Spec::default());
        assert!(before.matches(&spec));
        assert!(!before.matches(&Spec { hidden: vec!["/usr/share".into()], ..Spec::default() }));
        fs::write(&new, "").unwrap();
        assert!(!before.matches(&spec));
        fs::rename(&new, &old).unwrap();
        assert!(!before.matches(&spec));
    }
}
