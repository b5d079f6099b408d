//! What the property tests share: random file operations, and real overlays to make them in.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use ax_core::id::SnapshotId;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{CWD, FileType, Mode, OFlags, RenameFlags, XattrFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::fixture::{Fixture, noise};

const INSIDE: &str = "AX_TEST_IN_NAMESPACE";

#[derive(Debug, Clone)]
pub(crate) enum Change {
    Write {
        offset: u64,
        seed: u8,
        length: usize,
    },
    Truncate(u64),
    MakeFolders,
    Remove,
    Recreate,
    Rename(PathBuf),
    Exchange(PathBuf),
    HardLink(PathBuf),
    /// Writes through a hard link in a new folder, and removes both again.
    WriteThroughPassingLink(u8),
    Symlink,
    Pipe,
    Chmod(u32),
    Xattr(u8),
}

pub(crate) fn path() -> impl Strategy<Value = PathBuf> + Clone {
    prop::collection::vec(prop::sample::select(&["a", "b", "c"][..]), 1..=3).prop_map(|names| names.iter().collect())
}

pub(crate) fn change() -> impl Strategy<Value = (PathBuf, Change)> {
    let offset = prop_oneof![3 => Just(0), 1 => 0..400_000u64];
    let length = prop_oneof![9 => 0..20usize, 1 => 0..300_000usize];
    let link =
        prop_oneof![3 => path().prop_map(Change::HardLink), 1 => any::<u8>().prop_map(Change::WriteThroughPassingLink)];
    let rare = prop_oneof![(0..200_000u64).prop_map(Change::Truncate), Just(Change::Symlink), Just(Change::Pipe)];
    let change = prop_oneof![
        9 => (offset, any::<u8>(), length).prop_map(|(offset, seed, length)| Change::Write { offset, seed, length }),
        3 => Just(Change::MakeFolders),
        3 => Just(Change::Remove),
        2 => Just(Change::Recreate),
        4 => path().prop_map(Change::Rename),
        1 => path().prop_map(Change::Exchange),
        6 => link,
        3 => rare,
        2 => (0..0o2000u32).prop_map(Change::Chmod),
        2 => any::<u8>().prop_map(Change::Xattr),
    ];
    (path(), change)
}

fn apply(root: &Path, path: &Path, change: &Change) -> io::Result<()> {
    let path = root.join(path);
    let remove = || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    let open = |path: &Path| {
        fs::create_dir_all(path.parent().unwrap())?;
        let waits_for_no_reader = OFlags::NONBLOCK.bits().cast_signed();
        OpenOptions::new().write(true).create(true).truncate(false).custom_flags(waits_for_no_reader).open(path)
    };
    match change {
        Change::Write { offset, seed, length } => open(&path)?.write_all_at(&noise(*seed, *length), *offset),
        Change::Truncate(size) => open(&path)?.set_len(*size),
        Change::MakeFolders => fs::create_dir_all(&path),
        Change::Remove => remove(),
        Change::Recreate => remove().and_then(|()| fs::create_dir(&path)),
        Change::Rename(to) => fs::rename(&path, root.join(to)),
        Change::Exchange(with) => {
            Ok(rustix::fs::renameat_with(CWD, &path, CWD, root.join(with), RenameFlags::EXCHANGE)?)
        }
        Change::HardLink(to) => fs::hard_link(&path, root.join(to)),
        Change::WriteThroughPassingLink(byte) => {
            let (folder, link) = (root.join("passing"), root.join("passing/link"));
            fs::create_dir(&folder)?;
            let written = fs::hard_link(&path, &link).and_then(|()| open(&link)?.write_all_at(&[*byte], 0));
            fs::remove_dir_all(folder).and(written)
        }
        Change::Symlink => symlink("no/such/place", &path),
        Change::Pipe => remove().and_then(|()| Ok(rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0)?)),
        Change::Chmod(mode) => fs::set_permissions(&path, fs::Permissions::from_mode(*mode)),
        Change::Xattr(value) => Ok(rustix::fs::setxattr(&path, "user.mark", &[*value], XattrFlags::empty())?),
    }
}

/// Makes a change in a folder that may be an overlay, and in a plain one that holds the same.
pub(crate) fn apply_to_both(view: &Path, plain: &Path, path: &Path, change: &Change) {
    let result = apply(view, path, change);
    // An overlay refuses to rename a folder of its lower layer.
    if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::CrossesDevices) {
        assert_eq!(result.is_ok(), apply(plain, path, change).is_ok(), "{path:?} {change:?} {result:?}");
    }
}

/// Returns a new folder with those of `changes` that an upload keeps, and its snapshot.
pub(crate) fn lower_files(fixture: &Fixture, changes: &[(PathBuf, Change)]) -> (PathBuf, SnapshotId) {
    let plain = fixture.fresh();
    for (path, change) in changes {
        if !matches!(change, Change::Pipe | Change::HardLink(_) | Change::Xattr(_)) {
            let _ = apply(&plain, path, change);
        }
    }
    let base = fixture.upload(&plain);
    (plain, base)
}

/// The place at which an overlay is mounted, until this is dropped.
pub(crate) struct Overlay(pub(crate) PathBuf);

impl Overlay {
    pub(crate) fn mount(fixture: &Fixture, lowers: &[&Path], upper: &Path) -> Self {
        let [work, merged] = [(); 2].map(|()| fixture.fresh());
        let lowers = Vec::from_iter(lowers.iter().map(|lower| lower.to_str().unwrap())).join(":");
        let options =
            format!("lowerdir={lowers},upperdir={},workdir={},userxattr,volatile", upper.display(), work.display());
        let options = std::ffi::CString::new(options).unwrap();
        mount("overlay", &merged, "overlay", MountFlags::empty(), options.as_c_str()).unwrap();
        Self(merged)
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

/// Returns true in a process that may mount. In any other, it runs the calling test in such a process.
pub(crate) fn runs_in_namespace() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let mut command = Command::new("unshare");
    command.arg("-Urm").arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    let output = command.env(INSIDE, "1").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
    false
}

/// Runs `test` on the same `cases` values each time.
pub(crate) fn check<S: Strategy>(cases: u32, strategy: &S, test: impl Fn(S::Value)) {
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases, max_shrink_iters: 200, rng_seed, failure_persistence: None, ..Config::default() };
    let passes = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(strategy, passes).unwrap();
}
