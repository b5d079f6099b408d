//! Sandboxes: runs that wait for commands.
