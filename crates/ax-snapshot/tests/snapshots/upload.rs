//! Objects that a client made by hand, following `docs/reference/snapshots.md`.

use ax_core::id::ObjectId;
use ax_snapshot::{Error, empty};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fixture::{Fixture, assorted};

pub(crate) fn counted(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat()
}

pub(crate) fn object(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[if kind < 4 { 1 } else { 2 }, kind, 0], &counted(body)[..]].concat()
}

pub(crate) fn entry(name: &str, node: &[u8]) -> Vec<u8> {
    [&counted(name.as_bytes())[..], &0o755u32.to_le_bytes(), &[0; 8], node].concat()
}

fn link(name: &str) -> Vec<u8> {
    entry(name, &[&[3], &counted(b"/")[..]].concat())
}

fn folder(name: &str, id: ObjectId, entries: u64, listing: u64, depth: u32) -> Vec<u8> {
    let totals = [entries, 0, listing].map(u64::to_le_bytes);
    entry(name, &[&[0], &id.0[..], totals.as_flattened(), &depth.to_le_bytes()].concat())
}

pub(crate) fn put(fixture: &Fixture, object: &[u8]) -> Result<ObjectId, Error> {
    let mut batch = fixture.space.batch();
    let id = batch.put(object)?;
    batch.commit().map(|()| id)
}

#[test]
fn names_that_escape_or_repeat_are_refused() {
    let fixture = Fixture::new();
    let page = put(&fixture, &object(2, &[link("a"), link("b")].concat())).unwrap();
    fixture.materialize(page).unwrap();
    let bad = ["", ".", "..", "a/b", "a\0", &"n".repeat(256)].map(link);
    for body in bad.into_iter().chain([[link("a"), folder("a", empty(), 0, 0, 0)].concat()]) {
        assert!(matches!(put(&fixture, &object(2, &body)), Err(Error::Invalid(_))));
    }
    let twice = put(&fixture, &object(3, &[page.0, page.0].concat())).unwrap();
    assert!(matches!(fixture.materialize(twice), Err(Error::Invalid(_))));
}

#[test]
fn an_object_is_refused_before_its_children() {
    let fixture = Fixture::new();
    let absent = ObjectId([7; 32]);
    assert!(
        matches!(put(&fixture, &object(2, &folder("a", absent, 0, 0, 0))), Err(Error::Missing(id)) if id == absent)
    );
}

#[test]
fn a_tree_that_unfolds_without_end_is_refused_whether_it_admits_it_or_not() {
    let fixture = Fixture::new();
    let double = |id, entries, depth| {
        put(&fixture, &object(2, &["a", "b"].map(|name| folder(name, id, entries, entries, depth)).concat()))
    };
    let honest = (0..40).try_fold(empty(), |id, depth| double(id, (2 << depth) - 2, depth));
    assert!(matches!(honest, Err(Error::Limit(_))));
    let lying = (0..40).try_fold(empty(), |id, _| double(id, 2, 1)).unwrap();
    assert!(matches!(fixture.materialize(lying), Err(Error::Invalid(_))));
}

#[test]
fn an_object_cannot_decompress_beyond_its_limit_or_come_from_the_future() {
    let fixture = Fixture::new();
    let packed = zstd::bulk::compress(&vec![0; 5 << 20], 1).unwrap();
    for declared in [5u32 << 20, 4 << 20] {
        let bomb = [&[1, 0, 1], &declared.to_le_bytes()[..], &packed].concat();
        assert!(matches!(put(&fixture, &bomb), Err(Error::Invalid(_))));
    }
    assert!(matches!(put(&fixture, &[3, 0, 0, 0, 0, 0, 0]), Err(Error::Version { version: 3, .. })));
}

#[test]
fn a_mangled_folder_is_refused_or_yields_no_more_than_it_declares() {
    let fixture = Fixture::new();
    let dir = fixture.fresh();
    assorted(&dir);
    let mut root = Vec::new();
    let copied = fixture.space.closure(&[fixture.upload(&dir)], |_, object| {
        root = object.to_vec();
        Ok(())
    });
    copied.unwrap();
    let body = zstd::bulk::decompress(&root[7..], 1 << 20).unwrap();
    let config = Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&(0..body.len(), any::<u8>()), |(at, byte)| {
        let mut body = body.clone();
        body[at] = byte;
        let Ok(id) = put(&fixture, &object(2, &body)) else { return Ok(()) };
        let mut yielded = 0;
        let walked = fixture.space.walk(id, "".as_ref(), |item| {
            if let ax_snapshot::Item::Data { bytes, .. } = item {
                yielded += bytes.len() as u64;
            }
            Ok(())
        });
        let declared = fixture.space.totals(id).unwrap().bytes;
        prop_assert!(yielded == declared || walked.is_err() && yielded < declared);
        Ok(())
    });
    outcome.unwrap();
    ax_snapshot::remove_tree(&dir).unwrap();
}
