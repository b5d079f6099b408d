//! What version 2 of the format adds, and that version 1 still reads as it is.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use ax_snapshot::{Error, Layer, Owners, disk_usage, empty, remove_tree};
use proptest::prelude::*;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

use crate::fixture::{Fixture, assert_same, chmod, noise, tree, unprivileged, write};
use crate::operations::check;
use crate::upload::{counted, entry, object, put};

/// An access control list with the entries that every file has, and one for `uid`.
fn acl(uid: u32) -> Vec<u8> {
    let entries = [(1, u32::MAX), (2, uid), (4, u32::MAX), (0x10, u32::MAX), (0x20, u32::MAX)];
    let entries = entries.into_iter().flat_map(|(tag, id)| [[tag, 0, 5, 0], id.to_le_bytes()]);
    [[2, 0, 0, 0]].into_iter().chain(entries).flatten().collect()
}

#[test]
fn hard_links_pipes_and_attributes_come_back_through_another_store_without_privileges() {
    unprivileged(|| {
        let (fixture, other) = (Fixture::new(), Fixture::new());
        let (mut layer, dir) = fixture.plain_layer();
        write(&dir, "a/large", noise(1, 1_000_000));
        write(&dir, "z/copy", noise(1, 1_000_000));
        symlink("nowhere", dir.join("link")).unwrap();
        mknodat(CWD, dir.join("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
        for (from, to) in [("a/large", "z/1"), ("a/large", "z/2"), ("link", "z/link"), ("pipe", "z/pipe")] {
            fs::hard_link(dir.join(from), dir.join(to)).unwrap();
        }
        let own = acl(rustix::process::geteuid().as_raw());
        for (path, name, value) in [
            ("a/large", "user.origin", &b"\0\xff"[..]),
            ("a/large", "user.empty", b""),
            ("a/large", "system.posix_acl_access", &own),
            ("z", "system.posix_acl_default", &own),
        ] {
            setxattr(dir.join(path), name, value, XattrFlags::empty()).unwrap();
        }
        chmod(&dir.join("a/large"), 0o6555);
        chmod(&dir.join("a"), 0o500);
        chmod(&dir, 0o1750);
        let id = layer.snapshot().unwrap();

        let mut batch = other.space.batch();
        fixture.space.closure(&[id], |_, object| batch.put(object).map(drop).map_err(std::io::Error::other)).unwrap();
        batch.commit().unwrap();
        let copy = other.fresh();
        let mut restored = Layer::restore(&other.space, empty(), id, &copy, Owners::current()).unwrap();
        assert_same(&tree(&copy), &tree(&dir));
        assert!(disk_usage(&copy) < 2_200_000);
        assert_eq!(restored.snapshot().unwrap(), id);

        // The root's own mode is no entry, and outlasts an edit of the snapshot.
        assert_eq!(other.space.names(id).unwrap(), ["a", "link", "pipe", "z"].map(Path::new));
        let edited = other.materialize(other.add(id, &[("z/new", b"")])).unwrap();
        assert_eq!(edited.metadata().unwrap().mode() & 0o7777, 0o1750);
        [fixture, other].iter().for_each(|fixture| remove_tree(&fixture.path("")).unwrap());
    });
}

#[test]
fn a_large_folder_has_one_id_however_it_came_about() {
    let fixture = Fixture::new();
    let round = (prop::collection::vec(0..3000u32, 0..6), 0..3000u32, prop_oneof![3 => 0..40u32, 1 => 0..3000u32]);
    check(4, &prop::collection::vec((round, any::<bool>()), 1..12), |rounds| {
        let ((mut layer, dir), mut present) = (fixture.plain_layer(), BTreeSet::new());
        for ((toggled, start, length), fills) in [((Vec::new(), 500, 2000), true)].into_iter().chain(rounds) {
            let toggled = Vec::from_iter(toggled.into_iter().map(|n| (n, !present.contains(&n))));
            for (n, is_wanted) in (start..start + length).map(|n| (n, fills)).chain(toggled) {
                let path = dir.join(format!("{n:04}"));
                if is_wanted && present.insert(n) {
                    symlink("x", path).unwrap();
                } else if !is_wanted && present.remove(&n) {
                    fs::remove_file(path).unwrap();
                }
            }
            assert_eq!(layer.snapshot().unwrap(), fixture.upload(&dir));
        }
    });
}

#[test]
fn a_large_folder_of_version_1_is_read_and_edited() {
    let fixture = Fixture::new();
    let link = |n| entry(&format!("{n:04}"), &[&[3], &counted(b"/")[..]].concat());
    let page = |start| put(&fixture, &object(2, &Vec::from_iter((start..start + 400).flat_map(link)))).unwrap().0;
    let base = put(&fixture, &object(3, [0, 400, 800].map(page).as_flattened())).unwrap();
    let upper = fixture.fresh();
    let mut layer = Layer::restore(&fixture.space, base, base, &upper, Owners::current()).unwrap();
    assert_eq!(layer.snapshot().unwrap(), base);
    write(&upper, "0500", "now a file");
    let mut expected = tree(&fixture.materialize(base).unwrap());
    expected.extend(tree(&upper));
    assert_eq!(tree(&fixture.materialize(layer.snapshot().unwrap()).unwrap()), expected);
    assert_eq!(expected.len(), 1200);
}

#[test]
fn an_upload_cannot_steer_an_overlay_or_set_the_hosts_attributes() {
    let fixture = Fixture::new();
    let with_xattr = |kind, name: &str| {
        let xattrs = counted(&[counted(name.as_bytes()), counted(b"y")].concat());
        put(&fixture, &object(kind, &entry("a", &[&[0x40], &empty().0[..], &[0; 28], &xattrs].concat())))
    };
    fixture.materialize(with_xattr(4, "user.plain").unwrap()).unwrap();
    assert!(matches!(with_xattr(2, "user.plain"), Err(Error::Invalid(_))));
    for name in ["user.overlay.opaque", "user.overlay.redirect", "trusted.x", "security.selinux", "user."] {
        assert!(matches!(with_xattr(4, name), Err(Error::Invalid(_))), "{name}");
    }
}

#[test]
fn an_index_that_misdescribes_its_pages_is_refused() {
    let fixture = Fixture::new();
    let page = |names: [&str; 2]| put(&fixture, &object(4, &names.map(|name| entry(name, &[4])).concat())).unwrap();
    let row = |last: &str, names, entries: u64| {
        let totals = [2, entries, 0, 2].map(u64::to_le_bytes);
        [&counted(last.as_bytes()), &page(names).0[..], totals.as_flattened(), &1u32.to_le_bytes(), &[0; 8]].concat()
    };
    let read = |height, second: Vec<u8>| {
        let index = put(&fixture, &object(5, &[vec![height], row("c", ["a", "c"], 2), second].concat()))?;
        fixture.materialize(index)
    };
    assert_eq!(tree(&read(1, row("e", ["d", "e"], 2)).unwrap()).len(), 4);
    let lies = [(2, row("e", ["d", "e"], 2)), (1, row("f", ["d", "e"], 2)), (1, row("e", ["d", "e"], 1))];
    for (height, row) in lies.into_iter().chain([(1, row("e", ["b", "e"], 2))]) {
        assert!(matches!(read(height, row), Err(Error::Invalid(_))));
    }
}
