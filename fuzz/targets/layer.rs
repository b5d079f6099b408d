//! The archive of an image's layer, laid over itself. No file is written.
#![no_main]

#[path = "../../crates/ax-image/src/archive.rs"]
mod archive;
#[path = "../../crates/ax-image/src/budget.rs"]
mod budget;
#[path = "../../crates/ax-image/src/entries.rs"]
mod entries;
#[path = "../../crates/ax-image/src/error.rs"]
mod error;
#[path = "../../crates/ax-image/src/overlay.rs"]
mod overlay;
#[path = "../../crates/ax-image/src/skeleton.rs"]
mod skeleton;
#[path = "../../crates/ax-image/src/tree.rs"]
mod tree;

use tree::{Folder, Node};

// These stand for the snapshot store and the files on disk, which a layer that is only listed never reaches.
extern crate self as ax_snapshot;
type Error = std::fmt::Error;

fn is_disk_full(_: &std::io::Error) -> bool {
    false
}

mod staging {
    use std::io::Result;

    use crate::error::Cause;
    use crate::tree::Attributes;

    pub enum Staging {}

    impl Staging {
        pub fn add_file<T>(&self, _: u64, _: T, _: &Attributes) -> std::result::Result<(), Cause> {
            match *self {}
        }

        pub fn add_pipe(&self, _: u64, _: &Attributes) -> Result<()> {
            match *self {}
        }

        pub fn add_symlink<T>(&self, _: u64, _: T, _: &Attributes) -> Result<()> {
            match *self {}
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The fuzzer would hardly ever get a checksum right.
    let mut bytes = input.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    let budget = budget::Limits { bytes: 1 << 20, entries: 10_000, name_bytes: 1 << 20 }.budget();
    let (mut meant, mut shown) = (Folder::default(), Folder::default());
    for layer in 0..2 {
        let Ok(archive) = archive::decompress(&bytes[..]) else { return };
        let Ok(changes) = entries::read(archive, layer, None, &budget) else { return };
        let Ok(alone) = Folder::of_layer(&changes, &budget) else { return };
        check_names(&alone);
        shown.cover_with(alone);
        if meant.apply(&changes, &budget).is_err() {
            return;
        }
    }
    check_names(&meant.correction(shown));
});

/// These trees are written to disk name by name, so no name may lead elsewhere.
fn check_names(folder: &Folder) {
    for (name, node) in &folder.children {
        let name = name.as_encoded_bytes();
        assert!(!matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0), "{name:?}");
        if let Node::Folder(inner) = node {
            check_names(inner);
        }
    }
}
