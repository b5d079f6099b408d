//! Immutable file trees: content-addressed, chunked, compressed and deduplicated.
//!
//! Everything here blocks. `docs/reference/snapshots.md` describes the stored format.

mod archive;
mod assemble;
mod cache;
mod changes;
#[cfg(target_os = "linux")]
mod cleanup;
mod collect;
mod content;
mod database;
#[cfg(target_os = "linux")]
mod difference;
mod disk;
#[cfg(target_os = "linux")]
mod editor;
mod error;
mod extract;
mod folder;
mod git;
mod glob;
mod import;
mod index;
mod item;
mod lay;
#[cfg(target_os = "linux")]
mod layer;
mod load;
#[cfg(target_os = "linux")]
mod lowers;
#[cfg(target_os = "linux")]
mod materialize;
#[cfg(target_os = "linux")]
mod mirror;
mod object;
#[cfg(target_os = "linux")]
mod overlay;
#[cfg(target_os = "linux")]
mod owners;
mod pack;
mod parts;
mod patterns;
mod rebuild;
mod remote;
#[cfg(target_os = "linux")]
mod rootfs;
mod rules;
mod space;
mod tree;
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only the server makes such objects"))]
mod unstored;
mod usage;
mod validate;
mod wire;
#[cfg(target_os = "linux")]
mod writer;
mod xattr;

pub use archive::{SharedFiles, decompressed};
pub use changes::{
    Change, Comparison, Destination, Fate, GitRef, GitUpdate, Journal, LARGEST_IN_PATCH, Merged, Merger, StoredChange,
    UserEdits, Version, is_conflict_file,
};
#[cfg(target_os = "linux")]
pub use cleanup::{disk_usage, remove_tree};
pub use collect::{Collected, Collection};
pub use disk::Owner;
pub use error::{Error, is_disk_full};
pub use extract::Extractor;
pub use folder::Totals;
pub use git::{git_in, git_output, reader as git_reader};
pub use glob::{Exclusions, Glob};
pub use import::{Bounds, Import, Scope};
pub use item::{Item, read_items};
#[cfg(target_os = "linux")]
pub use layer::{Layer, Live};
#[cfg(target_os = "linux")]
pub use lowers::{Lowers, Stack, Wanted};
#[cfg(target_os = "linux")]
pub use mirror::{Alteration, alter};
pub use object::empty;
#[cfg(target_os = "linux")]
pub use overlay::{Overlay, REMOVED};
#[cfg(target_os = "linux")]
pub use owners::Owners;
pub use patterns::{FILES as IGNORE_FILES, lines as ignore_lines};
pub use remote::{Listing, PackStore};
#[cfg(target_os = "linux")]
pub use rootfs::{EntryKind, ImageRoot, Root, RootEditor, Tree, write_layer};
pub use rules::{RuleFiles, Withhold};
pub use space::{Barrier, Batch, Lease, Snapshots, Space};
pub use usage::Attribution;
