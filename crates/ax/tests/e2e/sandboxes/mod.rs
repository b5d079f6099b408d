//! Sandboxes: runs that wait for commands.

mod cli;
mod snapshots;
