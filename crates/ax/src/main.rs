//! The `ax` binary: the command line, joined to the server on the systems that can run one.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "client_only.rs")]
mod platform;

fn main() {
    #[cfg(target_os = "linux")]
    ax_sandbox::become_launcher_if_asked();

    std::process::exit(ax_cli::run(&platform::Platform));
}
