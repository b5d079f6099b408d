//! Runtimes with runc's command line, whose containers share the host's kernel. The guest gets its control socket as
//! its standard input, and from then on is used like a native PID 1.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::Started;
use super::oci::{self, Container};
use super::program::Program;
use crate::bundle::CONTAINER_GUEST;
use crate::cgroup::Membership;
use crate::control::Control;
use crate::error::Error;
use crate::process::Process;
use crate::spec::{Runtime, Spec};
use crate::sys::blocking;
use crate::wire::{BuildRequest, Channel, Request};

pub(super) async fn start(
    outer: &Control,
    cgroups: &Membership,
    runtime: &Runtime,
    spec: &Spec,
) -> Result<Started, Error> {
    let program = blocking(Program::own).await?;
    // The guest maps the container's ids into a user namespace of its own.
    let mut capabilities = vec!["CAP_SETFCAP"];
    capabilities.extend(["CAP_SETUID", "CAP_SETGID"].iter().filter(|_| spec.has_id_range()));
    let container = Container { guest_flag: CONTAINER_GUEST, capabilities, mounts: Vec::new() };
    let sockets = outer.build(&oci::outer_sandbox(spec, program, container, cgroups), &[]).await?;
    let (guest, theirs) = Channel::open()?;
    let command = oci::command(runtime, &["run", "--detach", "--no-new-keyring"], false);
    let stdio = command.stdio;
    let channel = outer.request(Request::Spawn { command, as_init: false }, &[theirs.as_fd()]).await?;
    drop(theirs);
    let process = Process::started(channel, stdio).await.map_err(|error| oci::explain_spawn(runtime, error))?;
    let guest = Control(guest);
    let built =
        guest.build(&BuildRequest { spec: spec.clone(), bundle: None, cgroups: Vec::new() }, &cgroups.files).await;
    oci::check_start(runtime, "start", built.map(drop), process.stderr).await?;
    Ok((Arc::new(guest), sockets))
}
