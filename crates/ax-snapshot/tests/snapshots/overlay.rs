//! Random file operations through a real overlay, against a plain folder.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use ax_core::id::SnapshotId;
use ax_snapshot::{Layer, Owners};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::fixture::{Fixture, noise, tree};

const INSIDE: &str = "AX_TEST_IN_NAMESPACE";

#[derive(Debug, Clone)]
enum Change {
    Write { offset: u64, seed: u8, length: usize },
    Truncate(u64),
    MakeFolders,
    Remove,
    Recreate,
    Rename(PathBuf),
    HardLink(PathBuf),
    Symlink,
    Pipe,
    Chmod(u32),
}

#[derive(Debug, Clone)]
enum Step {
    Change(PathBuf, Change),
    Snapshot,
    /// Takes a snapshot and goes on in a new upper folder restored from it.
    Restore,
}

fn path() -> impl Strategy<Value = PathBuf> {
    prop::collection::vec(prop::sample::select(&["a", "b", "c"][..]), 1..=3).prop_map(|names| names.iter().collect())
}

fn change() -> impl Strategy<Value = (PathBuf, Change)> {
    let offset = prop_oneof![3 => Just(0), 1 => 0..400_000u64];
    let length = prop_oneof![9 => 0..20usize, 1 => 0..300_000usize];
    let change = prop_oneof![
        8 => (offset, any::<u8>(), length).prop_map(|(offset, seed, length)| Change::Write { offset, seed, length }),
        1 => (0..200_000u64).prop_map(Change::Truncate),
        4 => Just(Change::MakeFolders),
        3 => Just(Change::Remove),
        2 => Just(Change::Recreate),
        4 => path().prop_map(Change::Rename),
        1 => path().prop_map(Change::HardLink),
        1 => Just(Change::Symlink),
        1 => Just(Change::Pipe),
        2 => (0..0o2000u32).prop_map(Change::Chmod),
    ];
    (path(), change)
}

fn apply(root: &Path, path: &Path, change: &Change) -> io::Result<()> {
    let path = root.join(path);
    let remove = || fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    let open = || {
        fs::create_dir_all(path.parent().unwrap())?;
        OpenOptions::new().write(true).create(true).truncate(false).open(&path)
    };
    match change {
        Change::Write { offset, seed, length } => open()?.write_all_at(&noise(*seed, *length), *offset),
        Change::Truncate(size) => open()?.set_len(*size),
        Change::MakeFolders => fs::create_dir_all(&path),
        Change::Remove => remove(),
        Change::Recreate => remove().and_then(|()| fs::create_dir(&path)),
        Change::Rename(to) => fs::rename(&path, root.join(to)),
        // Snapshots turn hard links into copies, so the second name replaces the first at once.
        Change::HardLink(to) => fs::hard_link(&path, root.join(to)).and_then(|()| remove()),
        Change::Symlink => symlink("no/such/place", &path),
        // Snapshots drop pipes, so this one lasts only until the next step. See `Live::change`.
        Change::Pipe => remove().and_then(|()| Ok(rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0)?)),
        Change::Chmod(mode) => fs::set_permissions(&path, fs::Permissions::from_mode(*mode)),
    }
}

struct Live {
    layer: Layer,
    merged: PathBuf,
}

impl Live {
    fn mount(fixture: &Fixture, base: SnapshotId, lower: &Path, target: SnapshotId) -> Self {
        let [upper, work, merged] = [(); 3].map(|()| fixture.fresh());
        let layer = Layer::restore(&fixture.space, base, target, &upper, Owners::current()).unwrap();
        let [lower, upper, work] = [lower, &upper, &work].map(Path::display);
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile");
        let options = std::ffi::CString::new(options).unwrap();
        mount("overlay", &merged, "overlay", MountFlags::empty(), options.as_c_str()).unwrap();
        Self { layer, merged }
    }

    fn change(&mut self, fixture: &Fixture, plain: &Path, path: &Path, change: &Change) {
        let result = apply(&self.merged, path, change);
        // An overlay refuses to rename a folder of its lower layer.
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::CrossesDevices) {
            return;
        }
        assert_eq!(result.is_ok(), apply(plain, path, change).is_ok());
        if matches!(change, Change::Pipe) && result.is_ok() {
            self.checked_snapshot(fixture, plain);
            [&self.merged, plain].iter().for_each(|root| fs::remove_file(root.join(path)).unwrap());
        }
    }

    fn checked_snapshot(&mut self, fixture: &Fixture, plain: &Path) -> SnapshotId {
        let id = self.layer.snapshot().unwrap();
        let stored = tree(&fixture.materialize(id).unwrap());
        assert_eq!(stored, tree(&self.merged));
        let [stored, expected] = [stored, tree(plain)].map(|mut tree| {
            tree.values_mut().for_each(|seen| seen.mtime = (0, 0));
            tree
        });
        assert_eq!(stored, expected);
        id
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        unmount(&self.merged, UnmountFlags::DETACH).unwrap();
    }
}

fn run(fixture: &Fixture, start: &[(PathBuf, Change)], steps: &[Step]) {
    let plain = fixture.fresh();
    for (path, change) in start.iter().filter(|(_, change)| !matches!(change, Change::Pipe)) {
        let _ = apply(&plain, path, change);
    }
    let base = fixture.upload(&plain);
    let lower = fixture.materialize(base).unwrap();
    let mut live = Live::mount(fixture, base, &lower, base);
    assert_eq!(live.checked_snapshot(fixture, &plain), base);
    for step in steps.iter().chain([&Step::Restore]) {
        match step {
            Step::Change(path, change) => live.change(fixture, &plain, path, change),
            Step::Snapshot => drop(live.checked_snapshot(fixture, &plain)),
            Step::Restore => {
                let id = live.checked_snapshot(fixture, &plain);
                live = Live::mount(fixture, base, &lower, id);
                assert_eq!(live.checked_snapshot(fixture, &plain), id);
            }
        }
    }
}

/// Runs the calling test again in namespaces where it may mount, unless this is that run.
pub(crate) fn has_run_in_namespace() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return false;
    }
    let output = Command::new("unshare")
        .arg("-Urm")
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
    true
}

#[test]
fn random_operations_and_restores_match_a_plain_folder() {
    if has_run_in_namespace() {
        return;
    }
    let step = prop_oneof![
        12 => change().prop_map(|(path, change)| Step::Change(path, change)),
        1 => Just(Step::Snapshot),
        1 => Just(Step::Restore),
    ];
    let cases = (prop::collection::vec(change(), 0..30), prop::collection::vec(step, 1..50));
    let config = Config {
        cases: 64,
        max_shrink_iters: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let fixture = Fixture::new();
    TestRunner::new(config)
        .run(&cases, |(start, steps)| {
            run(&fixture, &start, &steps);
            Ok(())
        })
        .unwrap();
}
