//! Random file operations through a real overlay, against a plain folder.

use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_snapshot::{Layer, Owners};
use proptest::prelude::*;

use crate::fixture::{Fixture, assert_same, timeless_tree, tree};
use crate::operations::{Change, Overlay, apply_to_both, change, check, lower_files, runs_in_namespace};

#[derive(Debug, Clone)]
enum Step {
    Change(PathBuf, Change),
    Snapshot,
    /// Takes a snapshot and goes on in a new upper folder restored from it.
    Restore,
}

struct Live {
    layer: Layer,
    overlay: Overlay,
}

impl Live {
    fn mount(fixture: &Fixture, base: SnapshotId, lower: &Path, target: SnapshotId) -> Self {
        let upper = fixture.fresh();
        let layer = Layer::restore(&fixture.space, base, target, &upper, Owners::current()).unwrap();
        Self { layer, overlay: Overlay::mount(fixture, &[lower], &upper) }
    }

    fn checked_snapshot(&mut self, fixture: &Fixture, plain: &Path) -> SnapshotId {
        let id = self.layer.snapshot().unwrap();
        let stored = fixture.materialize(id).unwrap();
        // An overlay may show two inode numbers for a lower file that was given a second name, so only its times count.
        let times = |root: &Path| Vec::from_iter(tree(root).into_iter().map(|(path, seen)| (path, seen.mtime)));
        assert_eq!(times(&stored), times(&self.overlay.0));
        assert_same(&timeless_tree(&stored), &timeless_tree(plain));
        id
    }
}

fn run(fixture: &Fixture, start: &[(PathBuf, Change)], steps: &[Step]) {
    let (plain, base) = lower_files(fixture, start);
    let lower = fixture.materialize(base).unwrap();
    let mut live = Live::mount(fixture, base, &lower, base);
    assert_eq!(live.checked_snapshot(fixture, &plain), base);
    for step in steps.iter().chain([&Step::Restore]) {
        match step {
            Step::Change(path, change) => apply_to_both(&live.overlay.0, &plain, path, change),
            Step::Snapshot => drop(live.checked_snapshot(fixture, &plain)),
            Step::Restore => {
                let id = live.checked_snapshot(fixture, &plain);
                live = Live::mount(fixture, base, &lower, id);
                assert_eq!(live.checked_snapshot(fixture, &plain), id);
            }
        }
    }
}

#[test]
fn random_operations_and_restores_match_a_plain_folder() {
    if !runs_in_namespace() {
        return;
    }
    let step = prop_oneof![
        12 => change().prop_map(|(path, change)| Step::Change(path, change)),
        1 => Just(Step::Snapshot),
        1 => Just(Step::Restore),
    ];
    let cases = (prop::collection::vec(change(), 0..30), prop::collection::vec(step, 1..50));
    let fixture = Fixture::new();
    check(64, &cases, |(start, steps)| run(&fixture, &start, &steps));
}
