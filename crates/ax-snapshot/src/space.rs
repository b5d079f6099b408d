//! The store, and one atespace's objects in it.

mod batch;
mod liveness;
mod open_pack;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ax_core::id::{Atespace, ObjectId, SnapshotId};

pub use self::batch::Batch;
use self::liveness::Liveness;
pub use self::liveness::{Barrier, Lease};
use self::open_pack::OpenPack;
use crate::cache::lock;
use crate::error::{At, Error, Result, malformed};
use crate::index::{self, Index, Location, SpaceKey};
use crate::object::{self, Kind, Object, empty};
use crate::pack::{self, Draft, Packs};
use crate::remote::{PackStore, Remote, Shared};
use crate::unstored::Unstored;
use crate::{rebuild, validate};

/// The snapshots of all atespaces, in one folder or in a pack store.
#[derive(Clone)]
pub struct Snapshots {
    dir: PathBuf,
    index: Arc<Index>,
    shared: Option<Arc<Shared>>,
    spaces: Arc<Mutex<HashMap<Atespace, Space>>>,
    on_garbage: Arc<dyn Fn(&Atespace) + Send + Sync>,
}

impl Snapshots {
    fn new(dir: &Path, index: Index, shared: Option<Arc<Shared>>) -> Self {
        Self { dir: dir.into(), index: index.into(), shared, spaces: Arc::default(), on_garbage: Arc::new(|_| ()) }
    }

    /// Opens the store, creating it if need be. This takes the same time however much it holds.
    pub fn open(dir: &Path) -> Result<Self> {
        pack::create_durably(dir)?;
        let index = Index::open(&dir.join("index.db"))?;
        // A process that was killed before its sync leaves rows that SQLite recovers, and that new snapshots would depend on.
        for path in [&dir.join("index.db-wal"), dir].into_iter().filter(|path| path.exists()) {
            File::open(path).and_then(|file| file.sync_all()).at(path)?;
        }
        Ok(Self::new(dir, index, None))
    }

    /// Opens a store whose packs are in `pack_store`. `scratch` is a new folder, for the index and for at most
    /// `cache_bytes` of packs.
    pub fn remote(pack_store: Box<dyn PackStore>, scratch: &Path, cache_bytes: u64) -> Result<Self> {
        let shared = Some(Arc::new(Shared::new(pack_store, scratch.join("cache"), cache_bytes)?));
        Ok(Self::new(scratch, Index::open(&scratch.join("index.db"))?.without_syncs()?, shared))
    }

    /// Sets the function that is called when something which a collection spared is no longer in use, so that another
    /// collection is due. It must not block, and must be set before any space is opened.
    #[must_use]
    pub fn on_garbage(self, listener: impl Fn(&Atespace) + Send + Sync + 'static) -> Self {
        Self { on_garbage: Arc::new(listener), ..self }
    }

    /// Returns the atespaces that have been used.
    pub fn atespaces(&self) -> Result<Vec<Atespace>> {
        let names: Vec<String> = self.index.read(|db| {
            Ok(db.prepare("SELECT name FROM spaces")?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
        })?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Makes `dir` a store with all that this one has now. Its packs are hard links. No collection may run meanwhile.
    pub fn link_into(&self, dir: &Path) -> Result<()> {
        std::fs::create_dir_all(dir).at(dir)?;
        // The index goes first, because a pack is stored before its rows.
        self.index.copy_to(&dir.join("index.db"))?;
        let packs = self.dir.join("packs");
        for folder in packs.exists().then(|| packs.read_dir()).transpose().at(&packs)?.into_iter().flatten() {
            let folder = folder.at(&packs)?;
            let copy = dir.join("packs").join(folder.file_name());
            std::fs::create_dir_all(&copy).at(&copy)?;
            let packs = Packs { dir: folder.path() };
            for listed in packs.list()? {
                let (name, _) = listed?;
                if name.ends_with(pack::SUFFIX) {
                    std::fs::hard_link(packs.dir.join(&name), copy.join(&name)).at(&copy)?;
                }
            }
        }
        Ok(())
    }

    pub fn space(&self, atespace: &Atespace) -> Space {
        let new = || {
            let (listener, name) = (self.on_garbage.clone(), atespace.clone());
            Space {
                atespace: atespace.clone(),
                key: Arc::default(),
                index: self.index.clone(),
                packs: Packs { dir: self.dir.join("packs").join(atespace.as_str()) },
                open_pack: Arc::default(),
                remote: self.shared.as_ref().map(|shared| shared.space(atespace)),
                liveness: Arc::new(Liveness::new(move || listener(&name))),
                unstored: None,
            }
        };
        lock(&self.spaces).entry(atespace.clone()).or_insert_with(new).clone()
    }
}

/// The objects of one atespace. An object is present only if all that it refers to is.
#[derive(Clone)]
pub struct Space {
    atespace: Atespace,
    /// Set once the index has all that the packs hold.
    key: Arc<Mutex<Option<SpaceKey>>>,
    pub(crate) index: Arc<Index>,
    pub(crate) packs: Packs,
    pub(crate) open_pack: Arc<OpenPack>,
    /// The shared store, which is used in place of `packs`.
    pub(crate) remote: Option<Remote>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) unstored: Option<Arc<Unstored>>,
}

impl Space {
    pub fn atespace(&self) -> &Atespace {
        &self.atespace
    }

    /// Returns this space with room for objects that can be read like its own, but last only as long as its clones.
    #[must_use]
    pub fn with_unstored_objects(self) -> Self {
        Self { unstored: Some(Arc::default()), ..self }
    }

    /// Returns whether an object is stored now. To build on one that may be garbage, use [`Self::lease_if_stored`].
    pub fn contains(&self, id: ObjectId) -> Result<bool> {
        Ok(self.knows(id)? || (self.catch_up()? && self.knows(id)?))
    }

    /// Returns whether the local index has an object. The index may not know yet what another server has stored.
    pub(crate) fn knows(&self, id: ObjectId) -> Result<bool> {
        Ok(id == empty() || self.locate(id)?.is_some())
    }

    /// Returns those of `ids` that are not stored now, in their order. A writer asks [`Batch::missing`] instead.
    pub fn missing(&self, ids: &[ObjectId]) -> Result<Vec<ObjectId>> {
        let mut missing = Vec::new();
        if !ids.is_empty() {
            self.catch_up()?;
        }
        for &id in ids {
            if !self.knows(id)? {
                missing.push(id);
            }
        }
        Ok(missing)
    }

    /// Starts a batch for short work that a collection waits for.
    pub fn batch(&self) -> Batch {
        Batch::new(self.clone(), None)
    }

    /// Starts a batch that may take any time. Each object that it stores or finds present joins `lease`, which must be
    /// a lease of this space.
    pub fn leased_batch(&self, lease: &Lease) -> Batch {
        Batch::new(self.clone(), Some(lease.clone()))
    }

    /// Visits each object that `roots` reach once, children first, in transfer form.
    pub fn closure(&self, roots: &[SnapshotId], visit: impl FnMut(ObjectId, &[u8]) -> io::Result<()>) -> Result<()> {
        visit_closure(roots, |id| self.read(id), visit)
    }

    pub(crate) fn key(&self) -> Result<SpaceKey> {
        if let Some(remote) = &self.remote {
            return remote.key(&self.index);
        }
        let mut ready = lock(&self.key);
        if let Some(key) = *ready {
            return Ok(key);
        }
        let name = self.atespace.as_str();
        let known = self.index.read(|db| index::find_space(db, name))?;
        let key = known.map_or_else(|| rebuild::index_space(&self.index, name, &self.packs), Ok)?;
        // A backup has no empty folders.
        pack::create_durably(&self.packs.dir)?;
        rebuild::recover_open_pack(&self.index, key, &self.packs)?;
        Ok(*ready.insert(key))
    }

    pub(crate) fn locate(&self, id: ObjectId) -> Result<Option<Location>> {
        let key = self.key()?;
        self.index.read(|db| index::locate(db, key, id))
    }

    /// Locates an object, and fails if it is not stored.
    pub(crate) fn find(&self, id: ObjectId) -> Result<Location> {
        match self.locate(id)? {
            None if self.catch_up()? => self.locate(id)?,
            known => known,
        }
        .ok_or(Error::Missing(id))
    }

    pub(crate) fn get_range(&self, pack: &str, offset: u32, length: u32) -> Result<Vec<u8>> {
        match &self.remote {
            Some(remote) => remote.get_range(pack, offset.into(), length as usize),
            None => self.packs.get_range(pack, offset.into(), length as usize),
        }
    }

    /// Reads and verifies an object. Returns it and its transfer form.
    pub(crate) fn read(&self, id: ObjectId) -> Result<(Object, Vec<u8>)> {
        if id == empty() {
            return Ok((Object { kind: Kind::Page, body: Vec::new() }, object::encode(Kind::Page, &[])?));
        } else if let Some(object) = self.unstored.as_ref().and_then(|unstored| unstored.read(id)).transpose()? {
            return object::encode(object.kind, &object.body).map(|transfer| (object, transfer));
        }
        let mut location = self.find(id)?;
        loop {
            let error = match fetch(self, id, &location) {
                Ok(found) => return Ok(found),
                Err(error) => error,
            };
            // A collection may have moved the object since it was looked up.
            self.catch_up()?;
            match self.find(id)? {
                now if now == location => return Err(error),
                now => location = now,
            }
        }
    }

    pub(crate) fn body(&self, id: ObjectId, kind: Kind) -> Result<Vec<u8>> {
        let (object, _) = self.read(id)?;
        if object.kind == kind { Ok(object.body) } else { Err(malformed("it refers to an object of the wrong kind")) }
    }

    /// Marks the local index as stale. Call it after any server's collection of a shared space, even one that failed,
    /// and before the next write, which could otherwise leave out an object that is no longer stored.
    pub(crate) fn forget_index(&self) {
        if let Some(remote) = &self.remote {
            remote.forget_cursor();
        }
    }

    /// Indexes what other servers have stored. Returns whether the store is shared.
    pub(crate) fn catch_up(&self) -> Result<bool> {
        self.remote.as_ref().map_or(Ok(false), |remote| remote.catch_up(&self.index).map(|()| true))
    }

    /// Makes the objects of `draft` durable and then visible.
    pub(crate) fn publish(&self, draft: &Draft) -> Result<()> {
        if draft.is_empty() {
            return Ok(());
        }
        let name = pack::new_name();
        self.liveness.write_pack(&name, draft.ids(), || {
            if let Some(remote) = &self.remote {
                return remote.publish(&self.index, &name, draft);
            }
            let key = self.key()?;
            if OpenPack::takes(draft) {
                return self.open_pack.add(&self.index, key, &self.packs, &name, draft);
            }
            let slots = draft.write(&self.packs, &name)?;
            self.index.write(|db| index::add_pack(db, key, &name, slots.len(), &slots))
        })
    }
}

pub(crate) fn visit_closure(
    roots: &[SnapshotId],
    read: impl Fn(ObjectId) -> Result<(Object, Vec<u8>)>,
    mut visit: impl FnMut(ObjectId, &[u8]) -> io::Result<()>,
) -> Result<()> {
    enum Visit {
        Enter(ObjectId),
        Leave(ObjectId, Vec<u8>),
    }
    let mut seen = HashSet::from([empty()]);
    let mut pending: Vec<_> = roots.iter().rev().copied().map(Visit::Enter).collect();
    while let Some(next) = pending.pop() {
        match next {
            Visit::Enter(id) if seen.insert(id) => {
                let (object, transfer) = read(id)?;
                pending.push(Visit::Leave(id, transfer));
                pending.extend(validate::references(&object)?.into_iter().rev().map(Visit::Enter));
            }
            Visit::Enter(_) => {}
            Visit::Leave(id, transfer) => visit(id, &transfer).map_err(Error::Visit)?,
        }
    }
    Ok(())
}

fn fetch(space: &Space, id: ObjectId, location: &Location) -> Result<(Object, Vec<u8>)> {
    let transfer = space.get_range(&location.pack, location.offset, location.length)?;
    let damaged = || Error::Corrupt(format!("snapshot object {id} in pack {}", location.pack));
    Ok((Object::verified(id, &transfer).ok_or_else(damaged)?, transfer))
}
