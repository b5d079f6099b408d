//! Sandboxes: Linux namespaces, a private file tree and a seccomp filter, with nothing to install. An OCI runtime such
//! as gVisor can run inside one, and then runs the commands (see `runtime`).
//!
//! A server has threads, so it cannot fork safely. It starts its own binary once more as a single-threaded *zygote*,
//! which forks each sandbox's PID 1. That process builds the sandbox around itself, drops its privileges and then forks
//! commands as the server asks. Everything under `inside` runs in those processes; the rest runs in the server.
//!
//! No `async fn` or `Drop` here touches a file system on the async runtime's threads.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod acting;
mod bundle;
mod cgroup;
mod control;
mod diagnose;
mod egress;
mod error;
mod identity;
mod inside;
mod launcher;
mod link;
mod load;
mod login;
mod namespace;
mod process;
mod requirements;
mod runtime;
mod sandbox;
mod spare;
mod spec;
mod stream;
mod sys;
mod wire;
mod writers;
mod zygote;

pub use diagnose::{Check, diagnose_in, trial_spec, try_runtime};
pub use egress::{Egress, PROXY};
pub use error::Error;
pub use identity::{gain_file_access, host_owner, id_map};
pub use inside::{become_launcher_if_asked, can_hold_renames, close_inherited};
pub use launcher::Launcher;
pub use load::{Load, Waits};
pub use process::{Handle, Process};
pub use runtime::{Afterwards, Checkpoint, Pause};
pub use sandbox::{Sandbox, Standstill};
pub use spec::{Command, HOME, Limits, Runtime, SUDO_FOLDER, Spec, Stdio, Users, Volume};
pub use stream::{Input, Output};
pub use writers::may_be_open_for_writing;
