//! The image cache on disk. Each entry is built in `work/`, synced, and then renamed into a scope's folder, where it
//! never changes. `docs/reference/images.md` shows the folders.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use ax_core::owner::{ID_COUNT, IdMap};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::sync::{Notify, OwnedMutexGuard};

use crate::digest::Digest;
use crate::image::{Image, Record};
use crate::lease::{Lease, Leases};
use crate::scope::Scope;

const FORMAT: u32 = 2;
const WORK: &str = "work";
pub(crate) const LAYERS: &str = "layers";
pub(crate) const IMAGES: &str = "images";
pub(crate) const TAGS: &str = "tags";
pub(crate) const DOWNLOADS: &str = "downloads";

pub(crate) struct Cache {
    pub(crate) dir: PathBuf,
    pub(crate) leases: Arc<Leases>,
    /// Signalled when something has been added.
    pub(crate) grown: Notify,
    /// The references of all images, unless one has come or gone since they were read.
    pub(crate) references: Mutex<Option<Arc<[String]>>>,
    claims: Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>,
}

/// What a tag, or a host path, last resolved to.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tag {
    pub(crate) reference: String,
    pub(crate) digest: Digest,
}

/// Returns the end of an entry's name. The same files are kept once for each way of mapping their owners.
pub(crate) fn variant(ids: IdMap) -> String {
    let mapped = [0, 1, ID_COUNT - 1].map(|id| ids.to_host((id, id))).map(|(uid, gid)| format!("{uid}:{gid}"));
    Digest::of(mapped.join(" ")).hex()[..8].into()
}

pub(crate) fn entry_name(key: Digest, variant: &str) -> String {
    format!("{}-{variant}", key.hex())
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Returns the paths in a folder, which need not exist.
pub(crate) fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

impl Cache {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let format_of = |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix('v')?.parse::<u32>().ok();
        if children(dir)?.iter().filter_map(format_of).any(|format| format > FORMAT) {
            return Err(io::Error::other(format!("a newer ax wrote the images in {}; upgrade ax", dir.display())));
        }
        let dir = std::path::absolute(dir)?.join(format!("v{FORMAT}"));
        let (leases, grown, references, claims) = Default::default();
        let cache = Self { dir, leases, grown, references, claims };
        ax_snapshot::remove_tree(&cache.work())?;
        // Layers hold setuid files, which no other user of the host may reach.
        std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700).create(cache.work())?;
        Ok(cache)
    }

    pub(crate) fn work(&self) -> PathBuf {
        self.dir.join(WORK)
    }

    /// Runs `work` with an empty folder, which is removed afterwards.
    pub(crate) fn in_scratch<T, E: From<io::Error>>(&self, work: impl FnOnce(&Path) -> Result<T, E>) -> Result<T, E> {
        let scratch = tempfile::tempdir_in(self.work())?.keep();
        let result = work(&scratch);
        ax_snapshot::remove_tree(&scratch)?;
        result
    }

    pub(crate) fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.dir)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub(crate) fn path(&self, scope_folder: &str, kind: &str, name: &str) -> PathBuf {
        self.dir.join(scope_folder).join(kind).join(name)
    }

    pub(crate) fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.dir).unwrap_or(path).into()
    }

    /// Returns the entries of one kind in all scopes.
    pub(crate) fn all(&self, kind: &str) -> io::Result<Vec<PathBuf>> {
        let scopes = children(&self.dir)?.into_iter().filter(|scope| !scope.ends_with(WORK));
        Ok(scopes.map(|scope| children(&scope.join(kind))).collect::<io::Result<Vec<_>>>()?.concat())
    }

    /// Finds or reserves a layer. Either way `lease` keeps it.
    pub(crate) async fn claim_layer(&self, scope: &Scope, name: &str, lease: &Lease) -> Claim {
        let own = self.path(&scope.folder(), LAYERS, name);
        let lock = {
            let mut claims = self.claims.lock();
            claims.retain(|_, lock| lock.strong_count() > 0);
            let lock = claims.get(&own).and_then(Weak::upgrade).unwrap_or_default();
            claims.insert(own.clone(), Arc::downgrade(&lock));
            lock
        };
        let guard = lock.lock_owned().await;
        match scope.readable().map(|(_, folder)| self.path(&folder, LAYERS, name)).find(|path| lease.hold(path)) {
            Some(path) => Claim::Present(path),
            None => Claim::Missing(Reservation { path: own, _guard: guard, _lease: lease.clone() }),
        }
    }

    /// Returns the image whose record has this name, if all its layers are there.
    pub(crate) fn find_image(&self, scope: &Scope, name: &str) -> Option<Image> {
        scope.readable().find_map(|(audience, folder)| {
            let path = self.path(&folder, IMAGES, name);
            let (record, lease): (Record, _) = (read_json(&path)?, self.leases.new_lease());
            let is_whole = lease.hold(&path) && record.layers().all(|layer| lease.hold(&self.dir.join(layer)));
            lease.note_use_in(&path);
            is_whole.then(|| record.into_image(&self.dir, audience, lease))
        })
    }

    /// `lease` must hold the record's layers.
    pub(crate) fn add_image(&self, scope: &Scope, name: &str, record: Record, lease: Lease) -> io::Result<Image> {
        let path = self.path(&scope.folder(), IMAGES, name);
        lease.hold(&path);
        lease.note_use_in(&path);
        self.write_json(&path, &record)?;
        self.grown.notify_one();
        Ok(record.into_image(&self.dir, scope.audience, lease))
    }

    /// Returns the digest that the tag with this full name resolved to last.
    pub(crate) fn find_tag(&self, scope: &Scope, name: &str) -> Option<Digest> {
        let read = |(_, folder): (_, String)| {
            let path = self.path(&folder, TAGS, &Digest::of(name).hex());
            Some((read_json::<Tag>(&path)?.digest, path.metadata().ok()?.modified().ok()?))
        };
        scope.readable().filter_map(read).max_by_key(|(_, written)| *written).map(|(digest, _)| digest)
    }

    pub(crate) fn save_tag(&self, scope: &Scope, name: &str, tag: &Tag) -> io::Result<()> {
        self.write_json(&self.path(&scope.folder(), TAGS, &Digest::of(name).hex()), tag)
    }

    pub(crate) fn write_json(&self, path: &Path, value: &impl Serialize) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(self.work())?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.as_file().sync_all()?;
        install(path, || Ok(file.persist(path).map(drop)?))?;
        *self.references.lock() = None;
        Ok(())
    }
}

pub(crate) enum Claim {
    Present(PathBuf),
    Missing(Reservation),
}

/// The exclusive right to create one layer. Other pulls that want it wait until this is dropped.
pub(crate) struct Reservation {
    path: PathBuf,
    _guard: OwnedMutexGuard<()>,
    _lease: Lease,
}

impl Reservation {
    pub(crate) fn fill(self, layer: &Path) -> io::Result<PathBuf> {
        // One sync of the file system is far cheaper than one for each of a hundred thousand files.
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(File::open(layer)?)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        install(&self.path, || fs::rename(layer, &self.path))?;
        Ok(self.path)
    }
}

pub(crate) fn install(path: &Path, rename: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    rename()?;
    // The folders of the entry's kind, of its scope and of the cache itself may all be new, so each is synced.
    path.ancestors().skip(1).take(4).try_for_each(|folder| File::open(folder)?.sync_all())
}
