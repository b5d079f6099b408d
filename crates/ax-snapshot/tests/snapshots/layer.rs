//! Snapshots of a plain folder: what they keep and what they cost.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering};

use ax_snapshot::{Error, Layer, Live, Owners, disk_usage, empty, remove_tree};

use crate::fixture::{Fixture, assorted, chmod, nest, noise, tree, unprivileged, write};

/// Takes snapshots until one needs to read no file, which it shows by reading under a tenth of `size` bytes.
fn settle(layer: &mut Layer, size: u64) {
    let read = || {
        let io = fs::read_to_string("/proc/thread-self/io").unwrap();
        io.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let settled = (0..10_000).any(|_| {
        let before = read();
        layer.snapshot().unwrap();
        read() - before < size / 10
    });
    assert!(settled, "unchanged files are read again and again");
}

#[test]
fn a_tree_comes_back_as_it_was_without_privileges() {
    unprivileged(|| {
        let fixture = Fixture::new();
        let (mut layer, dir) = fixture.plain_layer();
        assorted(&dir);
        chmod(&dir.join("large"), 0o4750);
        let id = layer.snapshot().unwrap();
        assert_eq!(tree(&fixture.materialize(id).unwrap()), tree(&dir));
        assert_eq!(fixture.upload(&dir), id);
        remove_tree(&fixture.path("")).unwrap();
    });
}

#[test]
fn an_unchanged_tree_keeps_its_id_and_writes_nothing() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    assert_eq!(layer.snapshot().unwrap(), empty());
    write(&dir, "a/b", noise(1, 1_000_000));
    let id = layer.snapshot().unwrap();
    let before = tree(&fixture.path("store"));
    settle(&mut layer, 1_000_000);
    assert_eq!(layer.snapshot().unwrap(), id);
    let after = tree(&fixture.path("store"));
    assert!(before.iter().all(|(path, seen)| path.ends_with("index.db-shm") || after[path] == *seen));
    assert_eq!(fixture.packs().len(), 1);
}

#[test]
fn a_change_after_the_moment_of_a_snapshot_fails_it() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    write(&dir, "a/b", "later");
    let earlier = std::time::SystemTime::now() - std::time::Duration::from_secs(1);
    assert!(matches!(layer.snapshot_of(&Live::at(earlier)), Err(Error::Changed(path)) if path.ends_with("a/b")));
    assert!(layer.may_have_changed());

    let mut is_quiet = || layer.snapshot().is_ok() && !layer.may_have_changed();
    assert!((0..100_000).any(|_| is_quiet()));
    fs::remove_file(dir.join("a/b")).unwrap();
    assert!(layer.may_have_changed());
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    let file = File::create(dir.join("f")).unwrap();
    file.write_all_at(&noise(1, 100_000), 0).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    settle(&mut layer, 100_000);
    let mut ids = std::collections::HashSet::from([layer.snapshot().unwrap()]);
    for round in 0..30u64 {
        file.write_all_at(&round.to_le_bytes(), 0).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(ids.insert(layer.snapshot().unwrap()));
    }
}

#[test]
fn an_insertion_in_a_large_file_or_folder_stores_little() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    let mut bytes = noise(1, 8 << 20);
    write(&dir, "large", &bytes);
    (0..5000).for_each(|n| write(&dir, &format!("flat/{n}"), n.to_string()));
    layer.snapshot().unwrap();
    let first = fixture.stored_bytes();
    write(&dir, "flat/2500a", "new");
    layer.snapshot().unwrap();
    // The ids alone of the whole folder take 160,000 bytes.
    assert!(fixture.stored_bytes() - first < 80_000);
    bytes.insert(1000, 7);
    write(&dir, "large", &bytes);
    let id = layer.snapshot().unwrap();
    assert!(fixture.stored_bytes() - first < 1 << 20);
    assert_eq!(tree(&fixture.materialize(id).unwrap()), tree(&dir));
}

#[test]
fn holes_cost_nothing() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    let file = File::create(dir.join("disk")).unwrap();
    // More islands than one list of extents holds.
    (0..1500).for_each(|n| file.write_all_at(b"island", (n << 29) + 5).unwrap());
    file.set_len(1 << 40).unwrap();
    let copy = fixture.materialize(layer.snapshot().unwrap()).unwrap();
    assert!(fixture.stored_bytes() < 100_000 && disk_usage(&copy) < 8 << 20);
    let (copy, mut bytes) = (File::open(copy.join("disk")).unwrap(), [1; 8]);
    copy.read_exact_at(&mut bytes, (1499 << 29) + 4).unwrap();
    assert_eq!((&bytes, copy.metadata().unwrap().size()), (b"\0island\0", 1 << 40));
}

#[test]
fn nesting_works_up_to_the_limit_and_is_an_error_beyond() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    nest(&dir, 256);
    let id = layer.snapshot().unwrap();
    assert_eq!(fixture.upload(&fixture.materialize(id).unwrap()), id);
    write(&dir, &format!("{}d/f", "d/".repeat(255)), "");
    assert!(matches!(layer.snapshot(), Err(Error::Limit(_))));
    assert!(matches!(ax_snapshot::Import::scan(&dir, &[]), Err(Error::Limit(_))));
    assert!(matches!(ax_snapshot::read_items(&dir, |_| Ok(())), Err(Error::Limit(_))));
}

#[test]
fn entries_that_turn_into_links_during_a_scan_are_not_followed() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    let outside = fixture.fresh();
    write(&outside, "secret", "secret");
    write(&dir, "folder/file", "");
    write(&dir, "file", "");
    symlink(&outside, dir.join("to-folder")).unwrap();
    symlink(outside.join("secret"), dir.join("to-file")).unwrap();
    let done = AtomicBool::new(false);
    let ids: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            let (root, swap) = (File::open(&dir).unwrap(), rustix::fs::RenameFlags::EXCHANGE);
            while !done.load(Ordering::Relaxed) {
                rustix::fs::renameat_with(&root, "folder", &root, "to-folder", swap).unwrap();
                rustix::fs::renameat_with(&root, "file", &root, "to-file", swap).unwrap();
            }
        });
        // With a moment that is still to come, no change cuts a scan short.
        let later = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
        let ids = (0..2000).map(|_| layer.snapshot_of(&Live::at(later))).collect();
        done.store(true, Ordering::Relaxed);
        ids
    });
    assert!(ids.into_iter().all(|id| fixture.space.totals(id.unwrap()).unwrap().bytes == 0));
}

#[test]
fn a_layer_survives_the_collection_of_its_last_snapshot() {
    let fixture = Fixture::new();
    let (mut layer, dir) = fixture.plain_layer();
    write(&dir, "f", noise(1, 100_000));
    settle(&mut layer, 100_000);
    fixture.space.collect(&[]).unwrap();
    assert_eq!(tree(&fixture.materialize(layer.snapshot().unwrap()).unwrap()), tree(&dir));
}

#[test]
fn a_restore_writes_only_the_difference() {
    let fixture = Fixture::new();
    let base = fixture.add(empty(), &[("same/a", b"1"), ("src/a", b"2"), ("src/b", b"3")]);
    let upper = fixture.path("upper");
    Layer::restore(&fixture.space, base, fixture.add(base, &[("src/b", b"4")]), &upper, Owners::current()).unwrap();
    assert!(tree(&upper).keys().eq(["src", "src/b"].map(std::path::Path::new)));
    assert!(Layer::restore(&fixture.space, base, base, &upper, Owners::current()).is_err());
}
