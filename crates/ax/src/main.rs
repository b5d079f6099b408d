//! The `ax` binary: the command line, joined to the server on the systems that can run one.

// This is compiled on Linux too, so that a change to `Backend` cannot break it unnoticed.
#[cfg_attr(target_os = "linux", allow(dead_code, reason = "only other systems use it"))]
mod client_only;
#[cfg(target_os = "linux")]
mod linux;

#[cfg(not(target_os = "linux"))]
use client_only::Platform;
#[cfg(target_os = "linux")]
use linux::Platform;

fn main() {
    #[cfg(target_os = "linux")]
    ax_sandbox::become_launcher_if_asked();

    std::process::exit(ax_cli::run(&Platform));
}
