//! Changing a folder from one snapshot to another.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use crate::fixture::{Fixture, assorted, chmod, unprivileged, write};

#[test]
fn a_folder_follows_every_kind_of_change_and_what_is_the_same_is_not_touched() {
    unprivileged(|| {
        let fixture = Fixture::new();
        let (one, other) = (fixture.fresh(), fixture.fresh());
        assorted(&one);
        for (path, text) in [("kind/inner", "a"), ("file", "a"), ("locked/old", "a"), ("same/file", "a")] {
            write(&one, path, text);
        }
        for (path, text) in [("kind", "b"), ("file/inner", "b"), ("locked/new", "b")] {
            write(&other, path, text);
        }
        symlink("kind", other.join("link")).unwrap();
        [(&one, 0o555), (&other, 0o500)].into_iter().for_each(|(top, mode)| chmod(&top.join("locked"), mode));
        let first = fixture.upload(&one);
        let same = fixture.space.subfolders(first, "".as_ref()).unwrap().into_iter().find(|(name, _)| name == "same");
        let second = fixture.space.with_folders(fixture.upload(&other), &[("same".into(), same.unwrap().1)]).unwrap();
        assert_eq!(fixture.space.small_file(second, "same/file".as_ref(), 1).unwrap().unwrap(), b"a");

        let alterations = |old, new| {
            let mut all = Vec::new();
            let keep = |alteration| {
                all.push(alteration);
                Ok(())
            };
            fixture.space.alterations(old, new, keep).unwrap();
            all
        };
        let folder = fixture.materialize(first).unwrap();
        for (old, new) in [(first, second), (second, first)] {
            assert!(!format!("{:?}", alterations(old, new)).contains("same"));
            ax_snapshot::alter(&File::open(&folder).unwrap().into(), alterations(old, new)).unwrap();
            let left = alterations(fixture.upload(&folder), new);
            assert!(left.iter().all(|left| matches!(left, ax_snapshot::Alteration::FolderMode(..))), "{left:?}");
            let mode = |top: &std::path::Path| fs::metadata(top.join("locked")).unwrap().permissions();
            assert_eq!(mode(&folder), mode(if new == first { &one } else { &other }));
        }
    });
}
