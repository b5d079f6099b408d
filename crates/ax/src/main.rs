//! The `ax` binary: the command line, joined to the server on the systems that can run one.

#[cfg(not(target_os = "linux"))]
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
