//! Packs, the index and collection.

use std::fs;
use std::path::Path;

use ax_core::id::Atespace;
use ax_snapshot::{Error, Item, Snapshots, empty};

use crate::fixture::{Fixture, noise, tree};

#[test]
fn a_corrupt_chunk_is_reported_and_never_returned() {
    let fixture = Fixture::new();
    let id = fixture.add(empty(), &[("f", &noise(1, 20_000))]);
    let pack = &fixture.packs()[0];
    let mut bytes = fs::read(pack).unwrap();
    bytes[10_000] ^= 1;
    fs::write(pack, bytes).unwrap();
    assert!(matches!(fixture.materialize(id), Err(Error::Corrupt(_))));
    let walked = fixture.space.walk(id, Path::new("f"), |item| {
        assert!(!matches!(item, Item::Data { .. }));
        Ok(())
    });
    assert!(matches!(walked, Err(Error::Corrupt(_))));
}

#[test]
fn stored_ids_never_change() {
    let fixture = Fixture::new();
    let sparse = [noise(1, 2_000_000), vec![0; 200_000], noise(2, 10)].concat();
    let names: Vec<_> = (0..2000).map(|n| format!("flat/{n}")).collect();
    let flat = fixture.add(empty(), &names.iter().map(|name| (name.as_str(), name.as_bytes())).collect::<Vec<_>>());
    let id = fixture.add(flat, &[("a/b", b"text"), ("empty", b""), ("sparse", &sparse)]);
    assert_eq!(id.to_string(), "caaf6f3d23f691419b5c5018fa85912432328779d85d25a44a9a85281451bd32");
}

#[test]
fn added_files_do_not_depend_on_order_and_stay_inside() {
    let fixture = Fixture::new();
    let id = fixture.add(empty(), &[("a/x", b"1"), ("./b", b"2")]);
    assert_eq!(fixture.add(fixture.add(empty(), &[("b", b"2"), ("a/x", b"old")]), &[("a/x", b"1")]), id);
    for path in ["", "../x", "/x", "a/../../x", "a", "b/x", "x\0"] {
        assert!(matches!(fixture.space.from_files(id, &[(path.into(), vec![])]), Err(Error::Invalid(_))), "{path}");
    }
}

#[test]
fn atespaces_share_nothing() {
    let fixture = Fixture::new();
    let id = fixture.add(empty(), &[("f", b"private")]);
    let store = Snapshots::open(&fixture.path("store")).unwrap();
    let other = store.space(&"other".parse().unwrap());
    assert_eq!(other.missing(&[empty(), id]).unwrap(), [id]);
    assert_eq!(other.collect(&[]).unwrap(), 0);
    assert!(store.space(&Atespace::default()).contains(id).unwrap());
}

#[test]
fn a_large_commit_is_split_into_packs() {
    let fixture = Fixture::new();
    let bytes = noise(1, 34 << 20);
    let id = fixture.add(empty(), &[("f", &bytes)]);
    assert_eq!(fixture.packs().len(), 2);
    assert!(fs::read(fixture.materialize(id).unwrap().join("f")).unwrap() == bytes);
}

#[test]
fn a_closure_copies_snapshots_to_another_store() {
    let (from, to) = (Fixture::new(), Fixture::new());
    let first = from.add(empty(), &[("a/f", &noise(1, 900_000)), ("b/f", &noise(1, 900_000))]);
    let second = from.add(first, &[("c", b"more")]);
    let (mut batch, mut seen) = (to.space.batch(), std::collections::HashSet::new());
    let copied = from.space.closure(&[second, first, empty()], |id, object| {
        assert!(seen.insert(id) && batch.put(object).unwrap() == id);
        Ok(())
    });
    copied.and_then(|()| batch.commit()).unwrap();
    for id in [first, second] {
        assert_eq!(tree(&to.materialize(id).unwrap()), tree(&from.materialize(id).unwrap()));
    }
}

#[test]
fn collection_frees_the_dead_part_of_a_pack_beside_a_reader() {
    let fixture = Fixture::new();
    let old = fixture.add(empty(), &[("dead", &noise(1, 500_000)), ("live", &noise(2, 2_000_000))]);
    let new = fixture.add(old, &[("dead", b"")]);
    assert!(matches!(fixture.space.collect(&[new, ax_core::id::ObjectId([1; 32])]), Err(Error::Missing(_))));
    let (before, mut freed, mut read) = (fixture.stored_bytes(), 0, Vec::new());
    let walked = fixture.space.walk(new, Path::new("live"), |item| {
        if let Item::Data { bytes, .. } = item {
            read.extend(bytes);
            freed += fixture.space.collect(&[new]).unwrap();
        }
        Ok(())
    });
    walked.unwrap();
    assert!(read == noise(2, 2_000_000));
    assert!(freed > 500_000 && before - freed == fixture.stored_bytes());
    assert!(!fixture.space.contains(old).unwrap());
    fixture.space.collect(&[]).unwrap();
    assert_eq!(fixture.stored_bytes(), 0);
}

#[test]
fn a_lost_index_is_rebuilt_without_what_an_interrupted_collection_left() {
    let fixture = Fixture::new();
    // These are large enough for a pack each.
    let dead_child = fixture.add(empty(), &[("a/f", &noise(1, 300_000))]);
    let dead_parent = fixture.add(dead_child, &[("b/f", &noise(2, 300_000))]);
    let live = fixture.add(empty(), &[("c/f", b"live")]);
    let expected = tree(&fixture.materialize(live).unwrap());
    let left = fixture.packs()[1].clone();
    let bytes = fs::read(&left).unwrap();
    fixture.space.collect(&[live]).unwrap();
    fs::write(&left, bytes).unwrap();
    fs::write(left.with_extension("partial"), "half a pack").unwrap();

    let fixture = fixture.without_index();
    assert_eq!(fixture.space.missing(&[dead_child, dead_parent, live]).unwrap(), [dead_child, dead_parent]);
    fixture.space.collect(&[live]).unwrap();
    assert_eq!(fixture.packs().len(), 1);
    assert_eq!(tree(&fixture.materialize(live).unwrap()), expected);
}

#[test]
fn a_rebuild_forgets_damaged_objects_so_that_they_can_be_stored_again() {
    let fixture = Fixture::new();
    let files = [("a/f", &noise(1, 20_000)[..])];
    let id = fixture.add(empty(), &files);
    let pack = &fixture.packs()[0];
    let mut bytes = fs::read(pack).unwrap();
    bytes[10_000] ^= 1;
    fs::write(pack, bytes).unwrap();
    let fixture = fixture.without_index();
    assert!(!fixture.space.contains(id).unwrap());
    assert_eq!(fixture.add(empty(), &files), id);
    fixture.materialize(id).unwrap();
    let fixture = fixture.without_index();
    fixture.materialize(id).unwrap();
}

#[test]
fn concurrent_writers_of_the_same_data_all_succeed() {
    let fixture = Fixture::new();
    let ids = std::thread::scope(|scope| {
        let fixture = &fixture;
        let add = |n: u8| fixture.add(empty(), &[("same", &noise(0, 300_000)), ("own", &[n])]);
        [1, 2, 3, 4, 5, 6].map(|n| scope.spawn(move || add(n))).map(|thread| thread.join().unwrap())
    });
    fixture.space.collect(&ids).unwrap();
    assert!(fixture.stored_bytes() < 320_000);
    for (n, id) in (1u8..).zip(ids) {
        assert_eq!(fs::read(fixture.materialize(id).unwrap().join("own")).unwrap(), [n]);
    }
}

#[test]
fn small_commits_share_a_pack_and_outlast_a_power_cut_that_takes_their_rows() {
    let mut fixture = Fixture::new();
    let mut ids = vec![fixture.add(empty(), &[("0", b"synced")])];
    let synced = fixture.path("index-as-synced");
    let copy = format!("VACUUM INTO '{}'", synced.display());
    rusqlite::Connection::open(fixture.path("store/index.db")).unwrap().execute_batch(&copy).unwrap();
    (1..20).for_each(|n| ids.push(fixture.add(ids[n - 1], &[(&n.to_string(), &noise(1, n))])));
    let [pack] = &fixture.packs()[..] else { panic!("{:?}", fixture.packs()) };
    // The cut came in the middle of one more append.
    let bytes = fs::read(pack).unwrap();
    fs::write(pack, [&bytes[..], &bytes[..130]].concat()).unwrap();

    fixture = fixture.reopened(|index| fs::rename(&synced, index).unwrap());
    assert_eq!(fixture.space.missing(&ids).unwrap(), []);
    let next = fixture.add(ids[19], &[("next", b"in a new pack")]);
    fixture.space.collect(&[next]).unwrap();
    fixture = fixture.reopened(|_| {});
    assert_eq!(fixture.space.missing(&ids).unwrap(), ids);
    assert_eq!(tree(&fixture.materialize(next).unwrap()).len(), 21);
}

#[test]
fn a_rebuild_reads_on_past_a_damaged_segment() {
    let fixture = Fixture::new();
    let ids = [1, 2, 3].map(|seed| {
        (
            usize::try_from(fixture.space.stored_bytes().unwrap()).unwrap(),
            fixture.add(empty(), &[("f", &noise(seed, 50))]),
        )
    });
    let pack = &fixture.packs()[0];
    let mut bytes = fs::read(pack).unwrap();
    bytes[ids[1].0 + 50] ^= 1;
    fs::write(pack, bytes).unwrap();
    assert_eq!(fixture.without_index().space.missing(&ids.map(|(_, id)| id)).unwrap(), [ids[1].1]);
}

#[test]
fn a_newer_index_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    rusqlite::Connection::open(dir.path().join("index.db")).unwrap().pragma_update(None, "user_version", 3).unwrap();
    let before = tree(dir.path());
    assert!(matches!(Snapshots::open(dir.path()), Err(Error::Version { version: 3, .. })));
    assert_eq!(tree(dir.path()), before);
}
