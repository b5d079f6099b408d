//! Finds what has changed in a tree by comparing it with itself. Unlike inotify, that works alike under every runtime.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use crate::files::{FileInfo, FileKind};
use crate::host::Host;

const PERIOD: Duration = Duration::from_millis(100);
const MOST_ENTRIES: usize = 100_000;

pub struct Watcher {
    user: String,
    pub path: PathBuf,
    is_recursive: bool,
    known: BTreeMap<PathBuf, FileInfo>,
    /// How long to wait before the next look.
    pub pause: Duration,
}

/// An entry that was created has nothing `before`, and one that was removed has nothing `after`.
#[derive(Debug, Clone)]
pub struct FileChange {
    /// Relative to the watched path.
    pub path: PathBuf,
    pub before: Option<FileInfo>,
    pub after: Option<FileInfo>,
}

impl Watcher {
    /// Unless it `is_recursive`, this watches only the entries of the folder `path`.
    pub async fn start(host: &Host, user: String, path: PathBuf, is_recursive: bool) -> io::Result<Self> {
        host.files_as(&user).stat(&path).await?;
        let mut watcher = Self { user, path, is_recursive, known: BTreeMap::new(), pause: PERIOD };
        watcher.look(host).await.map(|_| watcher)
    }

    /// Returns the changes since the last look. It fails with [`ErrorKind::Other`] once the host has ended.
    pub async fn look(&mut self, host: &Host) -> io::Result<Vec<FileChange>> {
        let (began, now) = (Instant::now(), self.survey(host).await);
        // A host that is being removed would seem to lose its files.
        host.process_count().await.map_err(io::Error::other)?;
        let mut before = std::mem::replace(&mut self.known, now?);
        // A large tree is looked at less often, so that watching takes at most a fifth of a core.
        self.pause = PERIOD.max(began.elapsed() * 4);
        let mut changes = Vec::new();
        for (path, info) in &self.known {
            match before.remove(path) {
                // A folder's times follow its entries, which are reported themselves.
                Some(old) if old.kind == FileKind::Folder && (&old.kind, old.mode) == (&info.kind, info.mode) => {}
                Some(old) if old == *info => {}
                before => changes.push(FileChange { path: path.clone(), before, after: Some(info.clone()) }),
            }
        }
        changes.extend(before.into_iter().map(|(path, old)| FileChange { path, before: Some(old), after: None }));
        Ok(changes)
    }

    async fn survey(&self, host: &Host) -> io::Result<BTreeMap<PathBuf, FileInfo>> {
        let by_name = |entries: Vec<FileInfo>| entries.into_iter().map(|one| (one.name.clone().into(), one)).collect();
        let found = match self.is_recursive {
            true => host.files_as(&self.user).survey(&self.path, MOST_ENTRIES).await,
            false => host.files_as(&self.user).entries(&self.path).await.map(by_name),
        };
        found.or_else(|error| match error.kind() {
            ErrorKind::NotFound => Ok(BTreeMap::new()),
            kind @ ErrorKind::FileTooLarge => {
                Err(io::Error::new(kind, format!("it has over {MOST_ENTRIES} entries, or is too deep")))
            }
            _ => Err(error),
        })
    }
}
