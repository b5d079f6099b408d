//! The image cache on disk. Each entry is built in `work/`, synced, and then renamed into a scope's folder, where it
//! never changes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::sync::OwnedMutexGuard;

use crate::Image;
use crate::digest::Digest;
use crate::manifest::Process;

const FORMAT: &str = "v1";
const PUBLIC: &str = "public";

pub(crate) struct Cache {
    dir: PathBuf,
    claims: Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>,
}

/// The part of the cache that a pull writes to. A pull may also read the public scope.
///
/// Knowing a digest proves no right to the content, because anyone can publish a manifest that lists another user's
/// layer. So even layers and unpacked roots stay in the scope of whoever could fetch them.
#[derive(Clone)]
pub(crate) struct CacheScope(PathBuf);

impl CacheScope {
    pub(crate) fn new(private_to: Option<&str>) -> Self {
        Self(private_to.map_or(PUBLIC.into(), |scope| Digest::of(scope).hex()).into())
    }

    fn paths(&self, kind: &str, key: Digest) -> [PathBuf; 2] {
        [self.0.as_path(), Path::new(PUBLIC)].map(|cache_scope| cache_scope.join(kind).join(key.hex()))
    }
}

/// What a tag or a digest resolved to.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) digest: Digest,
    /// The unpacked root, relative to the cache, so that the cache can be moved.
    root: PathBuf,
    process: Process,
}

impl Cache {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let is_other_format =
            |name: &str| name != FORMAT && name.strip_prefix('v').is_some_and(|n| n.parse::<u32>().is_ok());
        for entry in fs::read_dir(dir)? {
            if entry?.file_name().to_str().is_some_and(is_other_format) {
                return Err(io::Error::other(format!("a newer ax wrote the images in {}; upgrade ax", dir.display())));
            }
        }
        let cache = Self { dir: std::path::absolute(dir)?.join(FORMAT), claims: Mutex::default() };
        ax_snapshot::remove_tree(&cache.work())?;
        fs::create_dir_all(cache.work())?;
        Ok(cache)
    }

    pub(crate) fn work(&self) -> PathBuf {
        self.dir.join("work")
    }

    /// Returns how many bytes a pull may still write. A tenth of the free space is left to the rest of the server.
    pub(crate) fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.dir)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize) / 10 * 9)
    }

    pub(crate) async fn claim_blob(&self, cache_scope: &CacheScope, digest: Digest) -> Claim {
        self.claim(cache_scope.paths("blobs", digest)).await
    }

    /// Finds or reserves the unpacked root of these layers. Images that differ only in their config or compression
    /// share one root.
    pub(crate) async fn claim_root(&self, cache_scope: &CacheScope, diff_ids: &[Digest]) -> Claim {
        self.claim(cache_scope.paths("roots", Digest::of(diff_ids.iter().map(|id| id.hex()).collect::<String>()))).await
    }

    async fn claim(&self, paths: [PathBuf; 2]) -> Claim {
        let [own, public] = paths.map(|path| self.dir.join(path));
        let lock = {
            let mut claims = self.claims.lock();
            claims.retain(|_, lock| lock.strong_count() > 0);
            let lock = claims.get(&own).and_then(Weak::upgrade).unwrap_or_default();
            claims.insert(own.clone(), Arc::downgrade(&lock));
            lock
        };
        let guard = lock.lock_owned().await;
        match [own.clone(), public].into_iter().find(|path| path.exists()) {
            Some(path) => Claim::Present(path),
            None => Claim::Missing(Reservation { path: own, _guard: guard }),
        }
    }

    /// Returns the latest record of `name` whose root still exists.
    pub(crate) fn find_record(&self, cache_scope: &CacheScope, name: &str) -> Option<Record> {
        let read = |path: PathBuf| {
            let path = self.dir.join(path);
            let record: Record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            self.dir.join(&record.root).is_dir().then_some((path.metadata().ok()?.modified().ok()?, record))
        };
        let found = cache_scope.paths("names", Digest::of(name)).into_iter().filter_map(read);
        found.max_by_key(|(written, _)| *written).map(|(_, record)| record)
    }

    pub(crate) fn record(&self, digest: Digest, root: &Path, process: Option<Process>) -> Record {
        let root = root.strip_prefix(&self.dir).unwrap_or(root).to_owned();
        Record { digest, root, process: process.unwrap_or_default() }
    }

    pub(crate) fn save_record(&self, cache_scope: &CacheScope, name: &str, record: &Record) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(self.work())?;
        file.write_all(&serde_json::to_vec(record)?)?;
        let [path, _] = cache_scope.paths("names", Digest::of(name));
        install_file(file, &self.dir.join(path))
    }

    pub(crate) fn image(&self, record: Record) -> Image {
        let Process { env, entrypoint, cmd, working_dir } = record.process;
        let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        Image {
            digest: record.digest.to_string(),
            root: self.dir.join(record.root),
            env: env.iter().flatten().filter_map(pair).filter(|(name, _)| !name.is_empty()).collect(),
            entrypoint: entrypoint.unwrap_or_default(),
            cmd: cmd.unwrap_or_default(),
            working_dir: working_dir.filter(|dir| !dir.is_empty()).map(|dir| Path::new("/").join(dir)),
        }
    }
}

pub(crate) enum Claim {
    Present(PathBuf),
    Missing(Reservation),
}

/// The exclusive right to create one cache entry. Other pulls that want the entry wait until this is dropped.
pub(crate) struct Reservation {
    path: PathBuf,
    _guard: OwnedMutexGuard<()>,
}

impl Reservation {
    pub(crate) fn fill_with_file(self, file: NamedTempFile) -> io::Result<PathBuf> {
        install_file(file, &self.path)?;
        Ok(self.path)
    }

    pub(crate) fn fill_with_tree(self, tree: &Path) -> io::Result<PathBuf> {
        // One sync of the file system is far cheaper than one for each of a hundred thousand files.
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(File::open(tree)?)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        install(&self.path, || fs::rename(tree, &self.path))?;
        Ok(self.path)
    }
}

fn install_file(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    install(path, || Ok(file.persist(path).map(drop)?))
}

fn install(path: &Path, rename: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    rename()?;
    // The folders of the entry's kind, of its scope and of the cache itself may all be new, so each is synced.
    path.ancestors().skip(1).take(4).try_for_each(|folder| File::open(folder)?.sync_all())
}
