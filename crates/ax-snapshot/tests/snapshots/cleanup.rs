//! Measuring and removing what a sandbox leaves.

use std::os::unix::fs::symlink;

use ax_snapshot::{disk_usage, remove_tree};

use crate::fixture::{Fixture, chmod, nest, noise, unprivileged, write};

#[test]
fn any_depth_and_mode_is_removed_without_following_links() {
    unprivileged(|| {
        let fixture = Fixture::new();
        let (dir, outside) = (fixture.fresh(), fixture.fresh());
        write(&outside, "kept", "");
        nest(&dir, 3000);
        write(&dir, "locked/inner/f", "");
        symlink(&outside, dir.join("locked/link")).unwrap();
        ["locked/inner", "locked", ""].iter().for_each(|path| chmod(&dir.join(path), 0));
        remove_tree(&dir).unwrap();
        assert!(!dir.exists() && outside.join("kept").exists());
        remove_tree(&dir).unwrap();
    });
}

#[test]
fn usage_counts_deep_data_once_and_nothing_behind_links() {
    let fixture = Fixture::new();
    let (dir, outside) = (fixture.fresh(), fixture.fresh());
    write(&outside, "f", noise(1, 1 << 20));
    symlink(&outside, dir.join("link")).unwrap();
    nest(&dir, 100);
    let (before, deep) = (disk_usage(&dir), format!("{}a/data", "d/".repeat(80)));
    assert!(before < 1 << 20);
    write(&dir, &deep, noise(1, 1 << 20));
    std::fs::hard_link(dir.join(&deep), dir.join(deep + "-again")).unwrap();
    assert_eq!((disk_usage(&dir) - before) >> 20, 1);
}
