//! Collections that run beside writers.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use ax_core::id::{Atespace, ObjectId, SnapshotId};
use ax_snapshot::{Collected, Item, Snapshots, Space, empty};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::fixture::{Fixture, noise};

/// A tree with a folder and a file for each number. Trees that share a number share those objects.
fn files(numbers: &[u8]) -> Vec<(PathBuf, Vec<u8>)> {
    numbers.iter().map(|n| (format!("{n}/file").into(), noise(*n, 2000))).collect()
}

fn store(space: &Space, numbers: &[u8]) -> SnapshotId {
    space.from_files(empty(), &files(numbers)).unwrap()
}

/// Reads the whole snapshot, which checks each object against its hash.
fn assert_whole(space: &Space, id: SnapshotId) {
    let walked = space.walk(id, Path::new(""), |item| {
        assert!(!matches!(item, Item::Data { bytes, .. } if bytes.len() != 2000));
        Ok(())
    });
    walked.unwrap();
}

/// The objects of a tree as a client would send them, children first.
fn objects(client: &Space, numbers: &[u8]) -> Vec<(ObjectId, Vec<u8>)> {
    let mut objects = Vec::new();
    let visited = client.closure(&[store(client, numbers)], |id, object| {
        objects.push((id, object.to_vec()));
        Ok(())
    });
    visited.unwrap();
    objects
}

#[test]
fn a_dead_object_that_a_writer_reuses_during_a_collection_stays() {
    let fixture = Fixture::new();
    let (space, dead) = (&fixture.space, store(&fixture.space, &[1, 2]));
    let (barrier, mut collection) = (space.barrier(), space.begin_collection().unwrap());
    collection.mark(&[]).unwrap();
    let reused = store(space, &[1, 3]);
    assert_eq!(collection.sweep(barrier).unwrap(), Collected::SparedSome);
    assert_whole(space, reused);
    assert!(!space.contains(dead).unwrap());
}

#[test]
fn a_dead_snapshot_that_a_writer_builds_on_during_a_collection_stays() {
    let fixture = Fixture::new();
    let (space, dead) = (&fixture.space, store(&fixture.space, &[1, 2]));
    let (barrier, collection) = (space.barrier(), space.begin_collection().unwrap());
    let extended = space.from_files(dead, &files(&[3])).unwrap();
    collection.sweep(barrier).unwrap();
    assert_whole(space, extended);
}

#[test]
fn a_stalled_upload_keeps_what_it_was_promised_and_nothing_else() {
    let (dir, client, due) = (tempfile::tempdir().unwrap(), Fixture::new(), Arc::new(AtomicUsize::new(0)));
    let counter = due.clone();
    let snapshots =
        Snapshots::open(dir.path()).unwrap().on_garbage(move |_| _ = counter.fetch_add(1, Ordering::SeqCst));
    let space = snapshots.space(&Atespace::default());
    let (dead, objects) = (store(&space, &[1, 2]), objects(&client.space, &[1, 3]));
    let lease = space.lease([]);
    let mut batch = space.leased_batch(&lease);
    let missing = batch.missing(&objects.iter().map(|(id, _)| *id).collect::<Vec<_>>()).unwrap();
    assert_eq!(missing.len(), 3);

    assert!(space.collect(&[]).unwrap() > 2000 && !space.contains(dead).unwrap());
    let sent = objects.iter().filter(|(id, _)| missing.contains(id));
    let root = sent.map(|(_, object)| batch.put(object).unwrap()).last().unwrap();
    batch.commit().unwrap();
    space.collect(&[]).unwrap();
    assert_whole(&space, root);

    assert_eq!(due.load(Ordering::SeqCst), 0);
    drop(lease);
    assert_eq!(due.load(Ordering::SeqCst), 1);
    space.collect(&[]).unwrap();
    assert_eq!(space.stored_bytes().unwrap(), 0);
}

#[test]
fn garbage_that_takes_many_transactions_goes_whole() {
    let fixture = Fixture::new();
    let many: Vec<_> = (0..2500).map(|n| (format!("{}/{n}", n % 7).into(), n.to_string().into())).collect();
    fixture.space.from_files(empty(), &many).unwrap();
    fixture.space.collect(&[]).unwrap();
    assert_eq!(fixture.stored_bytes(), 0);
    let again = fixture.space.from_files(empty(), &many).unwrap();
    fixture.space.closure(&[again], |_, _| Ok(())).unwrap();
}

/// What a server does around a store: it has roots, and counts the work that a collection must wait for.
#[derive(Default)]
struct Roots {
    named: Mutex<HashMap<u32, SnapshotId>>,
    holds: Mutex<Arc<()>>,
}

impl Roots {
    fn hold(&self) -> Arc<()> {
        self.holds.lock().unwrap().clone()
    }

    fn wait_for_holds(&self) {
        let earlier = std::mem::take(&mut *self.holds.lock().unwrap());
        while Arc::strong_count(&earlier) > 1 {
            std::thread::yield_now();
        }
    }

    fn name(&self, space: &Space, slot: u32, id: SnapshotId) {
        let _lease = space.lease([id]);
        self.named.lock().unwrap().insert(slot, id);
    }

    fn all(&self) -> Vec<SnapshotId> {
        self.named.lock().unwrap().values().copied().collect()
    }

    /// Makes one random change, and checks the snapshot that comes of it.
    fn change(&self, space: &Space, client: &Space, random: &mut TestRng) {
        let mut below = |limit: u8| u8::try_from(random.next_u32() % u32::from(limit)).unwrap();
        let (numbers, slot, other) = ([below(6), 6 + below(6)], below(4).into(), below(4).into());
        let lease = match below(5) {
            0 => return self.named.lock().unwrap().retain(|named, _| *named != slot),
            1 => {
                let (lease, objects) = (space.lease([]), objects(client, &numbers));
                let mut batch = space.leased_batch(&lease);
                let missing = batch.missing(&objects.iter().map(|(id, _)| *id).collect::<Vec<_>>()).unwrap();
                for (_, object) in objects.iter().filter(|(id, _)| missing.contains(id)) {
                    std::thread::yield_now();
                    batch.put(object).unwrap();
                }
                batch.commit().unwrap();
                let root = objects.last().unwrap().0;
                (root, space.lease_if_stored(root).unwrap().unwrap())
            }
            2 => {
                let root = objects(client, &numbers).last().unwrap().0;
                let Some(lease) = space.lease_if_stored(root).unwrap() else { return };
                (root, lease)
            }
            kind => {
                let _hold = self.hold();
                let base = self.named.lock().unwrap().remove(&other).filter(|_| kind == 3);
                std::thread::yield_now();
                let id = space.from_files(base.unwrap_or_else(empty), &files(&numbers)).unwrap();
                (id, space.lease([id]))
            }
        };
        assert_whole(space, lease.0);
        self.name(space, slot, lease.0);
    }
}

/// Runs a writer on each of `spaces` beside as many collections as fit. Each collection must leave the roots whole.
fn race(seed: u8, spaces: &[Space], collect: impl Fn(&Roots) + Sync) {
    let (roots, client, is_done) = (Roots::default(), Fixture::new(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                collect(&roots);
                let _hold = roots.hold();
                roots.all().into_iter().for_each(|root| assert_whole(&spaces[0], root));
            }
        });
        let write = |(number, space)| {
            let (roots, client) = (&roots, &client.space);
            let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[[seed; 16], [number; 16]].concat());
            scope.spawn(move || (0..60).for_each(|_| roots.change(space, client, &mut random)))
        };
        let writers: Vec<_> = (0..).zip(spaces).map(write).collect();
        let results: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
        is_done.store(true, Ordering::SeqCst);
        assert!(results.iter().all(Result::is_ok), "seed {seed}");
    });
    collect(&roots);
    roots.all().into_iter().for_each(|root| spaces.iter().for_each(|space| assert_whole(space, root)));
    roots.named.lock().unwrap().clear();
    collect(&roots);
    assert_eq!(spaces[0].stored_bytes().unwrap(), 0, "seed {seed}");
}

#[test]
fn writers_uploads_and_deletions_beside_collections_lose_nothing_and_leak_nothing() {
    for seed in 0..4 {
        let fixture = Fixture::new();
        let space = &fixture.space;
        race(seed, &[space.clone(), space.clone(), space.clone()], |roots| {
            let (barrier, mut collection) = (space.barrier(), space.begin_collection().unwrap());
            collection.mark(&roots.all()).unwrap();
            roots.wait_for_holds();
            collection.sweep(barrier).unwrap();
        });
    }
}
