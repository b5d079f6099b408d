//! Trees as streams of items.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use ax_snapshot::{Error, Extractor, Item, read_items, remove_tree};

use crate::fixture::{Fixture, assorted, tree, unprivileged, write};

fn extract(parent: &Path, name: &str, items: &[Item]) -> Result<(), Error> {
    let mut extractor = Extractor::new(File::open(parent).unwrap().into(), name.as_ref(), None);
    items.iter().try_for_each(|item| extractor.push(item.clone()))?;
    extractor.finish()
}

fn into(items: &mut Vec<Item>) -> impl FnMut(Item) -> std::io::Result<()> {
    |item| {
        items.push(item);
        Ok(())
    }
}

fn folder(path: &str) -> Item {
    Item::Folder { path: path.into(), mode: 0o2777, mtime_ns: 0 }
}

fn file(path: &str) -> Item {
    Item::File { path: path.into(), mode: 0o6755, mtime_ns: 0, size: 3 }
}

fn data(offset: u64) -> Item {
    Item::Data { offset, bytes: b"new".into() }
}

#[test]
fn a_folder_and_its_snapshot_give_the_same_items_which_can_be_extracted_twice() {
    unprivileged(|| {
        let fixture = Fixture::new();
        let (dir, dest) = (fixture.fresh(), fixture.fresh());
        assorted(&dir);
        let (mut local, mut stored) = (Vec::new(), Vec::new());
        read_items(&dir, into(&mut local)).unwrap();
        fixture.space.walk(fixture.upload(&dir), Path::new(""), into(&mut stored)).unwrap();
        assert!(local[1..] == stored[1..]);
        for _ in 0..2 {
            extract(&dest, "copy", &stored).unwrap();
            assert_eq!(tree(&dest.join("copy")), tree(&dir));
        }
        remove_tree(&fixture.path("")).unwrap();
    });
}

#[test]
fn a_walk_finds_one_file_but_not_through_a_link() {
    let fixture = Fixture::new();
    let dir = fixture.fresh();
    write(&dir, "a/f", "text");
    symlink("a", dir.join("link")).unwrap();
    let (id, mut items) = (fixture.upload(&dir), Vec::new());
    for path in ["link/f", "a/f/g", "b"] {
        assert!(matches!(fixture.space.walk(id, path.as_ref(), into(&mut items)), Err(Error::NotFound(_))));
    }
    fixture.space.walk(id, "a/f".as_ref(), into(&mut items)).unwrap();
    extract(&dir, "copy", &items).unwrap();
    assert_eq!(fs::read(dir.join("copy")).unwrap(), b"text");
}

#[test]
fn a_merge_replaces_files_and_links_and_grants_nothing() {
    let fixture = Fixture::new();
    let dest = fixture.fresh();
    write(&dest, "kept", "old");
    write(&dest, "replaced", "older");
    symlink("kept", dest.join("link")).unwrap();
    let mode = |path: &str| dest.join(path).symlink_metadata().unwrap().mode() & 0o7777;
    let before = mode("");
    extract(&dest, ".", &[folder(""), file("link"), data(0), file("replaced"), data(0), folder("sub")]).unwrap();
    assert_eq!(["kept", "link", "replaced"].map(|name| fs::read(dest.join(name)).unwrap()), [b"old", b"new", b"new"]);
    assert_eq!(["", "link", "sub"].map(mode), [before, 0o755, 0o777]);
}

#[test]
fn bad_items_write_nothing_outside_and_keep_the_old_file() {
    let fixture = Fixture::new();
    let root = fixture.fresh();
    write(&root, "outside/f", "old");
    write(&root, "dest/f", "old");
    let link = |path: &str| Item::Link { path: path.into(), target: root.join("outside"), mtime_ns: 0 };
    let streams = [
        ("dest", vec![folder(""), file("../outside/f")]),
        ("dest", vec![folder(""), file(root.join("outside/f").to_str().unwrap())]),
        ("dest", vec![folder(""), link("l"), file("l/f")]),
        ("dest", vec![folder(""), link("l"), folder("l"), file("l/f")]),
        ("dest", vec![folder(""), file("f"), data(1)]),
        ("dest", vec![folder(""), file("f"), data(u64::MAX)]),
        ("dest", vec![folder(""), data(0)]),
        ("dest", vec![file("f")]),
        ("dest", vec![file("")]),
        ("dest", vec![]),
        ("top", vec![link(""), file("f")]),
        ("..", vec![folder("")]),
        (".", vec![file("")]),
    ];
    let outside = tree(&root.join("outside"));
    for (name, items) in streams {
        assert!(extract(&root, name, &items).is_err(), "{items:?}");
    }
    assert_eq!(tree(&root.join("outside")), outside);
    assert_eq!(fs::read(root.join("dest/f")).unwrap(), b"old");
    assert!(tree(&root).keys().eq(["dest", "dest/f", "dest/l", "outside", "outside/f", "top"].map(Path::new)));
}
