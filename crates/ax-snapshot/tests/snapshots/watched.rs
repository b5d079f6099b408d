//! Snapshots that learn from notifications what changed, against a full scan and against a plain folder.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use ax_core::id::SnapshotId;
use ax_snapshot::{Error, Layer, Live, Owners, disk_usage};
use proptest::prelude::*;

use crate::fixture::{Fixture, assert_same, noise, timeless_tree, write};
use crate::operations::{Change, Overlay, apply_to_both, change, check, lower_files, path, runs_in_namespace};

#[derive(Debug, Clone)]
enum Step {
    Change(PathBuf, Change),
    Map(u8, PathBuf),
    WriteMapped(u8, u8),
    Unmap(u8),
    /// Writes a file while the kernel's queue of notifications is full.
    WriteUnnoticed(PathBuf),
    /// Lets the files grow old enough for their times to be trusted.
    Age,
    Snapshot,
}

struct Mapper(Child);

impl Mapper {
    fn start() -> Self {
        let mut python = Command::new("python3");
        Self(
            python
                .args(["-c", include_str!("mapper.py")])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn ask(&mut self, request: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{request}").unwrap();
        assert_eq!(BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
    }
}

impl Drop for Mapper {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

/// A volume that is large enough to be watched, and a plain folder that gets the same changes.
struct Volume<'a> {
    fixture: &'a Fixture,
    watched: Layer,
    /// A layer that scans the same upper folder in full. A volume without an overlay has none, because that scan would
    /// open every file where the watched layer hears of it.
    scanned: Option<Layer>,
    upper: PathBuf,
    view: PathBuf,
    plain: PathBuf,
    link_calls: Cell<Option<u64>>,
    _overlay: Option<Overlay>,
}

impl<'a> Volume<'a> {
    fn new(fixture: &'a Fixture, lower: Option<&[(PathBuf, Change)]>, counts_links: bool) -> Self {
        let ((plain, base), upper) = (lower_files(fixture, lower.unwrap_or_default()), fixture.fresh());
        let layer = || Layer::restore(&fixture.space, base, base, &upper, Owners::current()).unwrap();
        let (watched, scanned) =
            (layer().with_writer_probe(ax_sandbox::may_be_open_for_writing), lower.map(|_| layer()));
        let scanned = scanned.map(|layer| layer.with_writer_probe(ax_sandbox::may_be_open_for_writing));
        let _overlay = lower.map(|_| Overlay::mount(fixture, &[&fixture.materialize(base).unwrap()], &upper));
        let view = _overlay.as_ref().map_or(&upper, |overlay| &overlay.0).clone();
        for root in [&view, &plain] {
            (0..101).for_each(|n| write(root, &format!("ballast/{n}"), ""));
        }
        let link_calls = Cell::new(counts_links.then_some(0));
        let mut volume = Self { fixture, watched, scanned, upper, view, plain, link_calls, _overlay };
        volume.checked_snapshot();
        volume
    }

    fn snapshot_within(&mut self, room: u64) -> Result<SnapshotId, Error> {
        let (open_view, link_calls) = (&|| Some(File::open(&self.view).unwrap().into()), &|| self.link_calls.get());
        self.watched.snapshot_of(&Live { moment: SystemTime::now(), room, open_view, link_calls })
    }

    /// This reads nothing through the view, since that would mark the files for the next snapshot.
    fn checked_snapshot(&mut self) {
        let id = self.snapshot_within(u64::MAX).unwrap();
        assert_same(&timeless_tree(&self.fixture.materialize(id).unwrap()), &timeless_tree(&self.plain));
        if let Some(scanned) = &mut self.scanned {
            assert_eq!(id, scanned.snapshot().unwrap());
        }
    }

    fn take(&mut self, step: &Step, mapper: &mut Mapper) {
        let mut in_both = |request: &dyn Fn(&str) -> String| {
            [&self.view, &self.plain].iter().for_each(|root| mapper.ask(&request(root.to_str().unwrap())));
        };
        match step {
            Step::Change(path, change) => {
                if matches!(change, Change::HardLink(_) | Change::WriteThroughPassingLink(_)) {
                    self.link_calls.update(|calls| calls.map(|calls| calls + 1));
                }
                apply_to_both(&self.view, &self.plain, path, change);
            }
            Step::Map(name, path) => in_both(&|root| format!("map {root}{name} {root}/{}", path.display())),
            Step::WriteMapped(name, byte) => in_both(&|root| format!("write {root}{name} {byte}")),
            Step::Unmap(name) => in_both(&|root| format!("unmap {root}{name}")),
            Step::WriteUnnoticed(path) => {
                mapper.ask(&format!("write-unnoticed {0}/ballast {0}/{1}", self.view.display(), path.display()));
                if self.plain.join(path).is_file() {
                    fs::write(self.plain.join(path), "unnoticed").unwrap();
                }
            }
            Step::Age => std::thread::sleep(Duration::from_millis(25)),
            Step::Snapshot => self.checked_snapshot(),
        }
    }
}

#[test]
fn random_operations_give_the_snapshots_of_a_full_scan() {
    if !runs_in_namespace() {
        return;
    }
    // Few paths, so that most operations find a file.
    let file = prop_oneof![3 => prop::sample::select(&["a", "b", "c/a"][..]).prop_map(PathBuf::from), 1 => path()];
    let step = prop_oneof![
        30 => change().prop_map(|(path, change)| Step::Change(path, change)),
        30 => (file.clone(), change()).prop_map(|(path, (_, change))| Step::Change(path, change)),
        8 => (0..2u8, file.clone()).prop_map(|(name, path)| Step::Map(name, path)),
        16 => (0..2u8, any::<u8>()).prop_map(|(name, byte)| Step::WriteMapped(name, byte)),
        2 => (0..2u8).prop_map(Step::Unmap),
        1 => file.prop_map(Step::WriteUnnoticed),
        3 => Just(Step::Age),
        25 => Just(Step::Snapshot),
    ];
    let lower = prop::option::weighted(0.7, prop::collection::vec(change(), 0..12));
    let cases = (lower, prop::bool::weighted(0.8), prop::collection::vec(step, 1..70));
    let (fixture, mapper) = (Fixture::new(), std::cell::RefCell::new(Mapper::start()));
    check(24, &cases, |(lower, counts_links, steps)| {
        let mut volume = Volume::new(&fixture, lower.as_deref(), counts_links);
        for step in steps.iter().chain([&Step::Snapshot, &Step::Unmap(0), &Step::Unmap(1)]) {
            volume.take(step, &mut mapper.borrow_mut());
        }
    });
}

#[test]
fn writes_that_no_notification_names_are_in_the_next_snapshot() {
    if !runs_in_namespace() {
        return;
    }
    let (fixture, mut mapper) = (Fixture::new(), Mapper::start());
    let on = |path: &str, change| Step::Change(path.into(), change);
    let write = |path, seed| on(path, Change::Write { offset: 0, seed, length: 9 });
    let (link, snapshot) = (|to: &str| Change::HardLink(to.into()), || Step::Snapshot);
    let steps = [
        [write("a/f", 1), write("b/g", 2), Step::Age, snapshot()],
        // A mapping that is first written after a snapshot, and again after the next.
        [Step::Map(0, "a/f".into()), snapshot(), Step::WriteMapped(0, 1), Step::Age],
        [snapshot(), Step::WriteMapped(0, 2), snapshot(), Step::Age],
        // The mapped file gets another name, and loses the one that it was opened by.
        [on("a/f", link("b/f")), on("a", Change::Remove), Step::Age, snapshot()],
        [Step::WriteMapped(0, 3), snapshot(), Step::Unmap(0), snapshot()],
        [on("b/g", Change::WriteThroughPassingLink(7)), snapshot(), on("b/g", link("g")), snapshot()],
        [write("g", 3), snapshot(), on("b", Change::Rename("c".into())), snapshot()],
        [write("c/g", 4), snapshot(), Step::WriteUnnoticed("c/f".into()), snapshot()],
    ];
    for (lower, counts_links) in [(Some(&[][..]), true), (Some(&[]), false), (None, true)] {
        let mut volume = Volume::new(&fixture, lower, counts_links);
        steps.as_flattened().iter().for_each(|step| volume.take(step, &mut mapper));
    }
}

#[test]
fn a_snapshot_looks_only_at_what_was_touched() {
    if !runs_in_namespace() {
        return;
    }
    let fixture = Fixture::new();
    let mut volume = Volume::new(&fixture, Some(&[]), true);
    let read = |id, path: &str| fixture.space.small_file(id, Path::new(path), 100).unwrap().unwrap();
    // No sandbox can do this. It shows whether the file is looked at.
    write(&volume.upper, "ballast/7", "behind the overlay");
    write(&volume.view, "ballast/8", "edited");
    write(&volume.view, "new/file", "made");
    let id = volume.snapshot_within(u64::MAX).unwrap();
    assert_eq!([read(id, "ballast/7"), read(id, "ballast/8"), read(id, "new/file")], [&b""[..], b"edited", b"made"]);

    volume.link_calls.set(Some(1));
    fs::hard_link(volume.view.join("new/file"), volume.view.join("link")).unwrap();
    assert_eq!(read(volume.snapshot_within(u64::MAX).unwrap(), "ballast/7"), b"behind the overlay");
}

#[test]
fn a_watched_layer_knows_its_size_and_whether_it_has_changed() {
    let fixture = Fixture::new();
    let mut volume = Volume::new(&fixture, None, false);
    write(&volume.view, "a/large", noise(1, 500_000));
    fs::hard_link(volume.view.join("a/large"), volume.view.join("same")).unwrap();
    let stored = fixture.stored_bytes();
    assert!(matches!(volume.snapshot_within(400_000), Err(Error::OutOfBounds)));
    assert_eq!(fixture.stored_bytes(), stored);

    for gone in ["a/large", "same", "ballast/0"] {
        let mut is_quiet = || {
            volume.snapshot_within(600_000).unwrap();
            fs::read(volume.view.join(gone)).unwrap();
            !volume.watched.may_have_changed()
        };
        assert!((0..100_000).any(|_| is_quiet()));
        assert_eq!(volume.watched.disk_usage(), disk_usage(&volume.upper));
        fs::remove_file(volume.view.join(gone)).unwrap();
        assert!(volume.watched.may_have_changed());
    }
}
