//! Sandboxes: runs that wait for commands.

mod cli;
