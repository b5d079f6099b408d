//! Records which host files a gVisor checkpoint depends on. A checkpoint names mapped files by their paths, and gVisor
//! does not notice if they have changed by the time it restores them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::program::Program;
use crate::error::{Context, Error};
use crate::spec::{Runtime, Spec, USR_SIBLINGS};

/// The file beside a checkpoint that holds its [`Record`].
const RECORD_FILE: &str = "made-with";

/// A file's size and modification time, or `None` if it is missing.
type Version = Option<(u64, i64)>;

#[derive(Serialize, Deserialize)]
struct Record {
    /// The versions of ax, its libraries, the runtime and, without an image, the linker's cache.
    system: Vec<Version>,
    /// The host's files that processes had mapped. One that changed while they ran has no version.
    mapped: Vec<(PathBuf, Version)>,
}

/// Every method blocks.
#[derive(Debug)]
pub(super) struct Dependencies {
    folder: PathBuf,
    system: Vec<Version>,
    /// The folders in which the sandbox sees the host's files, at the same paths.
    host_folders: Vec<PathBuf>,
    started: SystemTime,
}

impl Dependencies {
    /// Returns `None` if the sandbox has no folder for checkpoints.
    pub(super) fn find(runtime: &Runtime, spec: &Spec, program: &Program) -> Option<Self> {
        let folder = spec.memory.clone()?;
        let mut system: Vec<_> = program.files.iter().map(|(path, _)| version(path)).collect();
        system.push(version(&runtime.program));
        let mut host_folders = spec.mounts.clone();
        if spec.shows_host_system() {
            // Installing or upgrading a library rewrites this file.
            system.push(version(Path::new("/etc/ld.so.cache")));
            host_folders.extend(USR_SIBLINGS.into_iter().chain(["/usr", "/var/lib"]).map(PathBuf::from));
        }
        Some(Self { folder, system, host_folders, started: SystemTime::now() })
    }

    /// Writes the record of a new checkpoint. `mapped` comes from the guest, and is not trusted.
    pub(super) fn record(&self, mapped: Vec<PathBuf>) -> Result<(), Error> {
        let is_on_host = |path: &PathBuf| {
            self.host_folders.iter().any(|folder| path.starts_with(folder))
                && path.components().all(|part| part != Component::ParentDir)
        };
        let with_version = |path: PathBuf| {
            let file = fs::metadata(&path).ok()?;
            let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
            let version = version(&path).filter(|_| SystemTime::UNIX_EPOCH + changed <= self.started);
            Some((path, version))
        };
        let mapped = mapped.into_iter().filter(is_on_host).filter_map(with_version).collect();
        let text = serde_json::to_vec(&Record { system: self.system.clone(), mapped }).context("write a checkpoint")?;
        let file = File::create_new(self.folder.join(RECORD_FILE));
        file.and_then(|mut file| file.write_all(&text)).context("write a checkpoint")
    }

    /// Returns why the checkpoint in the folder cannot be restored, if a file that it depends on has changed.
    pub(super) fn find_change(&self) -> Option<String> {
        let record = fs::read(self.folder.join(RECORD_FILE)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let Some(Record { mapped, .. }) = record.filter(|record: &Record| record.system == self.system) else {
            return Some("ax, the runtime or the host's libraries have changed since the checkpoint".into());
        };
        let (path, _) = mapped.into_iter().find(|(path, recorded)| version(path) != *recorded)?;
        Some(format!("{path:?}, which a process uses, has changed on the host"))
    }
}

fn version(path: &Path) -> Version {
    fs::metadata(path).ok().map(|file| (file.size(), file.mtime()))
}
