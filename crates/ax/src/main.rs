//! The `ax` command: the server, and every client of it.

mod changes;
mod client;
mod commands;
mod each;
mod exit;
mod interrupt;
mod missing;
mod output;
mod profile;
mod reference;
mod terminal;
mod turn;
mod upload;
mod view;

use clap::Parser;

fn main() {
    #[cfg(target_os = "linux")]
    ax_sandbox::become_launcher_if_asked();

    std::process::exit(commands::Cli::parse().execute());
}
