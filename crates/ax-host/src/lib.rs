//! A *host* is one live sandbox: its process table, its files and its network. It knows nothing of runs, and its folders
//! are only a cache of snapshots.
//!
//! A [`Launcher`] starts a [`Host`] from a [`HostSpec`]. All hosts of a server share one [`FileStore`].
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

pub mod backend;
mod disk;
mod earlier_writes;
mod editable;
mod error;
mod file_store;
mod files;
mod host;
mod idle;
mod launcher;
mod memory;
mod mounts;
mod network;
mod process;
mod provision;
mod runtime;
mod snapshot;
mod spec;
mod system;
mod usage;
mod volumes;
mod watcher;

pub use ax_sandbox::{Checkpoint, Command, Error as SandboxError, PROXY, Stdio, id_map};
pub use error::Error;
pub use file_store::{FileStore, FilesWanted, Hold, Marks, Pin, remove_folder};
pub use files::{Access, FileApi, FileInfo, FileKind};
pub use host::{Host, Sample};
pub use launcher::Launcher;
pub use network::{GatewayHooks, NetworkSpec};
pub use process::{Handle, Input, Output, Process, Spooled};
pub use provision::Provision;
pub use runtime::diagnose_runtimes;
pub use spec::HostSpec;
pub use usage::{Usage, Use, UseGuard, UseTracker};
pub use watcher::{FileChange, Watcher};
