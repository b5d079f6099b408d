//! The `ax` command line. Every command is a client of a server, and the few that need more get it from a [`Backend`].

mod backend;
mod batch;
mod changes;
mod client;
mod commands;
mod each;
mod exit;
mod interrupt;
mod mount_advice;
mod output;
mod profile;
mod reference;
mod status;
mod terminal;
mod text;
mod turn;
mod upload;
mod view;

pub use backend::{Backend, Finding, Migrated, ServeOptions};
use clap::Parser;

/// Runs the command in this process's arguments, and returns its exit code.
pub fn run(backend: &dyn Backend) -> i32 {
    commands::Cli::parse_from(commands::defer_sandbox_flags(std::env::args_os().collect())).execute(backend)
}
