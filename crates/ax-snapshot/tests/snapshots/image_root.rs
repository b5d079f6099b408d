//! An image's layers and a snapshot of changes, read without a mount, against a real overlay of them.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ax_snapshot::{Change as Difference, Error, Extractor, ImageRoot, Layer, Owners, Space, empty};
use proptest::prelude::*;

use crate::fixture::{Fixture, timeless_tree, write};
use crate::operations::{Change, Overlay, apply_to_both, change, check, lower_files, runs_in_namespace};

fn differences(space: &Space, [old, new]: [ax_core::id::SnapshotId; 2]) -> Vec<(Difference, Option<Vec<u8>>)> {
    let changes = space.changes(old, new).unwrap().into_iter().filter(|change| change.alters_contents());
    changes.map(|change| (change.change(), change.patch(space).unwrap())).collect()
}

#[test]
fn a_copy_and_a_comparison_agree_with_the_mounted_root() {
    if !runs_in_namespace() {
        return;
    }
    let fixture = Fixture::new();
    // Small files, since the patches are compared too. A copy has no pipes, hard links or attributes.
    let is_copied = |(_, change): &(_, Change)| match change {
        Change::Write { offset, length, .. } => *offset == 0 && *length < 20,
        other => !matches!(other, Change::Pipe | Change::HardLink(_) | Change::Xattr(_) | Change::Truncate(_)),
    };
    let changes = || prop::collection::vec(change().prop_filter("", is_copied), 0..25);
    check(24, &(changes(), changes(), changes()), |(first, second, own)| {
        let (plain, bottom) = lower_files(&fixture, &first);
        let (bottom, top, upper) = (fixture.materialize(bottom).unwrap(), fixture.fresh(), fixture.fresh());
        let change_in = |overlay: Overlay, changes: &[(PathBuf, Change)]| {
            changes.iter().for_each(|(path, change)| apply_to_both(&overlay.0, &plain, path, change));
            fixture.upload(&plain)
        };
        let before = change_in(Overlay::mount(&fixture, &[&bottom], &top), &second);
        let image = Some(vec![top.clone(), bottom.clone()]);
        let on_image = ax_snapshot::Overlay { space: fixture.space.clone(), owners: Owners::current(), image };
        let mut layer = Layer::restore_in(&on_image, empty(), empty(), &upper).unwrap();
        let after = change_in(Overlay::mount(&fixture, &[&top, &bottom], &upper), &own);
        let space = fixture.space.clone().with_unstored_objects();
        let image = ImageRoot { space: space.clone(), layers: vec![top, bottom], changes: empty() };
        let root = ImageRoot { changes: layer.snapshot().unwrap(), ..image.clone() };

        let copy = fixture.fresh();
        let mut extractor = Extractor::new(File::open(&copy).unwrap().into(), ".".as_ref(), None);
        root.walk(Path::new("/"), &[], |item| extractor.push(item).map_err(std::io::Error::other)).unwrap();
        extractor.finish().unwrap();
        assert_eq!(timeless_tree(&copy), timeless_tree(&plain));

        let stored = fixture.stored_bytes();
        let excerpts = space.excerpts([(&image, Path::new("/")), (&root, Path::new("/"))], &[]).unwrap().unwrap();
        assert_eq!(differences(&space, excerpts), differences(&space, [before, after]));
        assert_eq!(fixture.stored_bytes(), stored);
    });
}

#[test]
fn links_are_resolved_inside_the_root() {
    let fixture = Fixture::new();
    let layer = fixture.fresh();
    write(&layer, "usr/bin/sh", "the image's");
    for (name, target) in [("bin", "usr/bin"), ("out", "../../../etc"), ("work", "/workspace/x"), ("loop", "loop")] {
        symlink(target, layer.join(name)).unwrap();
    }
    let root = ImageRoot { space: fixture.space.clone(), layers: vec![layer], changes: empty() };
    let resolve = |path: &str, follows_last| root.resolve(Path::new(path), follows_last, &["/workspace".into()]);
    for (path, resolved) in
        [("/bin/sh", "/usr/bin/sh"), ("/bin", "/bin"), ("/out/passwd", "/etc/passwd"), ("/work/y", "/workspace/x/y")]
    {
        assert_eq!(resolve(path, false).unwrap(), Path::new(resolved));
    }
    assert_eq!(resolve("/bin", true).unwrap(), Path::new("/usr/bin"));
    assert!(matches!(resolve("/loop/x", false), Err(Error::Invalid(_))));
    for path in ["/etc/passwd", "/out/passwd"] {
        assert!(matches!(root.walk(Path::new(path), &[], |_| Ok(())), Err(Error::NotFound(_))));
    }
}
