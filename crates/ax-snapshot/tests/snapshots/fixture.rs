//! A store in a temporary folder, and a reading of trees that shares no code with it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ax_core::id::{Atespace, SnapshotId};
use ax_snapshot::{Error, Import, Layer, Owners, Snapshots, Space, empty};
use rustix::fs::{Mode, OFlags};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tempfile::TempDir;

pub(crate) struct Fixture {
    dir: TempDir,
    pub(crate) space: Space,
}

impl Fixture {
    pub(crate) fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let space = Snapshots::open(&dir.path().join("store")).unwrap().space(&Atespace::default());
        Self { dir, space }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn fresh(&self) -> PathBuf {
        tempfile::tempdir_in(&self.dir).unwrap().keep()
    }

    pub(crate) fn plain_layer(&self) -> (Layer, PathBuf) {
        let dir = self.fresh();
        (Layer::restore(&self.space, empty(), empty(), &dir, Owners::current()).unwrap(), dir)
    }

    pub(crate) fn upload(&self, dir: &Path) -> SnapshotId {
        let import = Import::scan(dir, &[]).unwrap();
        let mut batch = self.space.batch();
        for id in self.space.missing(import.objects()).unwrap() {
            assert_eq!(batch.put(&import.read(id).unwrap()).unwrap(), id);
        }
        batch.commit().unwrap();
        import.root()
    }

    pub(crate) fn materialize(&self, id: SnapshotId) -> Result<PathBuf, Error> {
        let dest = self.fresh();
        self.space.materialize(id, &dest, Owners::current()).map(|()| dest)
    }

    pub(crate) fn add(&self, base: SnapshotId, files: &[(&str, &[u8])]) -> SnapshotId {
        let files: Vec<_> = files.iter().map(|(path, bytes)| (path.into(), bytes.to_vec())).collect();
        self.space.from_files(base, &files).unwrap()
    }

    /// Oldest first.
    pub(crate) fn packs(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("store/packs/default")).unwrap();
        let mut packs: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        packs.sort();
        packs
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.packs().iter().map(|pack| pack.metadata().unwrap().len()).sum()
    }

    pub(crate) fn without_index(self) -> Self {
        self.reopened(|index| fs::remove_file(index).unwrap())
    }

    /// Closes the store, passes the path of its index to `meanwhile`, and opens it again.
    pub(crate) fn reopened(self, meanwhile: impl FnOnce(&Path)) -> Self {
        let Self { dir, space } = self;
        drop(space);
        meanwhile(&dir.path().join("store/index.db"));
        Self { space: Snapshots::open(&dir.path().join("store")).unwrap().space(&Atespace::default()), dir }
    }
}

/// Bytes that neither compress nor repeat.
pub(crate) fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

pub(crate) fn write(root: &Path, path: &str, bytes: impl AsRef<[u8]>) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Nests folders named `d`, each beside a folder `a` with a file, so that the deepest file lies `depth` levels down.
pub(crate) fn nest(root: &Path, depth: usize) {
    let mut dir = rustix::fs::open(root, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for _ in 1..depth {
        rustix::fs::mkdirat(&dir, "a", Mode::RWXU).unwrap();
        rustix::fs::openat(&dir, "a/file", OFlags::CREATE, Mode::RWXU).unwrap();
        rustix::fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
        dir = rustix::fs::openat(&dir, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
    }
}

/// Runs `test` on a thread that modes apply to, even if we are root.
pub(crate) fn unprivileged(test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut sets = capabilities(None).unwrap();
            sets.effective = CapabilitySet::empty();
            set_capabilities(None, sets).unwrap();
            test();
        });
    });
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Seen {
    mode: u32,
    contents: String,
    pub(crate) mtime: (i64, i64),
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The first of the names that its inode has in the tree.
    first_name: PathBuf,
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap();
    let names = names[..length].split(|byte| *byte == 0).filter(|name| {
        (name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")) || name.starts_with(b"system.")
    });
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_vec(), value[..length].to_vec())
    };
    names.map(read).collect()
}

/// Fails with the first path at which two trees differ.
#[track_caller]
pub(crate) fn assert_same(found: &BTreeMap<PathBuf, Seen>, expected: &BTreeMap<PathBuf, Seen>) {
    for path in found.keys().chain(expected.keys()) {
        assert_eq!(found.get(path), expected.get(path), "at {path:?}");
    }
}

/// As [`tree`], for comparing with a folder that was written at other times.
pub(crate) fn timeless_tree(root: &Path) -> BTreeMap<PathBuf, Seen> {
    tree(root).into_iter().map(|(path, seen)| (path, Seen { mtime: (0, 0), ..seen })).collect()
}

/// The files, folders, links and pipes below `root`.
pub(crate) fn tree(root: &Path) -> BTreeMap<PathBuf, Seen> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).unwrap() {
            let path = entry.unwrap().path();
            let meta = path.symlink_metadata().unwrap();
            let contents = match meta.file_type() {
                kind if kind.is_file() => blake3::hash(&fs::read(&path).unwrap()).to_string(),
                kind if kind.is_symlink() => format!("{:?}", path.read_link().unwrap()),
                kind if kind.is_dir() => {
                    pending.push(path.clone());
                    String::new()
                }
                kind if kind.is_fifo() => String::new(),
                _ => continue,
            };
            let (mtime, xattrs) = ((meta.mtime(), meta.mtime_nsec()), xattrs(&path));
            let first_name = path.strip_prefix(root).unwrap().to_owned();
            let inode = (meta.is_dir() || meta.nlink() == 1).then(|| first_name.clone()).ok_or(meta.ino());
            found.insert(first_name.clone(), (inode, Seen { mode: meta.mode(), contents, mtime, xattrs, first_name }));
        }
    }
    let mut first_names = BTreeMap::new();
    let name = |(path, (inode, seen)): (PathBuf, (_, Seen))| {
        (path, Seen { first_name: first_names.entry(inode).or_insert(seen.first_name).clone(), ..seen })
    };
    found.into_iter().map(name).collect()
}

/// A folder with one of everything that a snapshot keeps.
pub(crate) fn assorted(root: &Path) {
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::{FileExt, symlink};
    write(root, "empty", "");
    write(root, "large", noise(1, 1_500_000));
    write(root, "read-only/inner/run.sh", "#!/bin/sh\n");
    write(root, &"n".repeat(255), "longest name");
    fs::write(root.join(std::ffi::OsStr::from_bytes(b"\xff\n\x1b[2J -\\")), "odd").unwrap();
    fs::create_dir(root.join("hollow")).unwrap();
    symlink("/nowhere/at/all", root.join("dangling")).unwrap();
    symlink("..", root.join("up")).unwrap();
    let sparse = fs::File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"island", 1_000_001).unwrap();
    sparse.set_len(3_000_000).unwrap();
    sparse.set_modified(std::time::UNIX_EPOCH - std::time::Duration::new(5, 123_456_789)).unwrap();
    chmod(&root.join("read-only/inner/run.sh"), 0o555);
    chmod(&root.join("read-only/inner"), 0o500);
    chmod(&root.join("read-only"), 0o555);
    chmod(&root.join("hollow"), 0o1777);
}
