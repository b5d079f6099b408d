//! The server's side of the zygote, which it starts when there is none.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set, set_capabilities,
};
use tokio::sync::Mutex;

use crate::error::{Context, Error};
use crate::identity::{host_owner, id_map};
use crate::sys::blocking;
use crate::wire::{Channel, LAUNCHER_ARGV};

#[derive(Debug, Default)]
pub(crate) struct Zygote(Mutex<Option<Arc<Channel>>>);

/// A PID 1 that waits for its build request. It ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Forked {
    pub(crate) control: Channel,
    pub(crate) pidfd: OwnedFd,
}

impl Zygote {
    pub(crate) async fn fork(&self, is_spare: bool) -> Result<Forked, Error> {
        match self.try_fork(is_spare).await {
            // The zygote had died. It has been forgotten, so this starts another.
            Err(Error::Stopped) => self.try_fork(is_spare).await,
            other => other,
        }
    }

    async fn try_fork(&self, is_spare: bool) -> Result<Forked, Error> {
        let zygote = self.channel().await?;
        let (control, theirs) = Channel::open()?;
        let forked = async {
            zygote.send(&(is_spare, id_map()), &[theirs.as_fd()]).await?;
            drop(theirs);
            tokio::select! {
                biased;
                pidfd = control.descriptor() => pidfd,
                // The zygote says nothing on its own socket, so this ends only with its death.
                died = zygote.descriptor() => died,
            }
        };
        let pidfd = forked.await;
        if matches!(pidfd, Err(Error::Stopped)) {
            self.0.lock().await.take_if(|current| Arc::ptr_eq(current, &zygote));
        }
        Ok(Forked { control, pidfd: pidfd? })
    }

    async fn channel(&self) -> Result<Arc<Channel>, Error> {
        let mut slot = self.0.lock().await;
        if let Some(zygote) = &*slot {
            return Ok(zygote.clone());
        }
        let (ours, theirs) = Channel::open()?;
        blocking(move || spawn(theirs).context("start the sandbox launcher")).await?;
        Ok(slot.insert(Arc::new(ours)).clone())
    }
}

/// Starts the zygote. It exits when `socket` closes, and tokio reaps it.
fn spawn(socket: OwnedFd) -> io::Result<()> {
    let program = open_program()?;
    let mut command = tokio::process::Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
    if !rustix::process::geteuid().is_root() && !id_map().is_single() {
        // SAFETY: the function only makes system calls.
        unsafe { command.pre_exec(keep_right_to_map_ids) };
    }
    command
        .arg0(LAUNCHER_ARGV[0])
        .arg(LAUNCHER_ARGV[1])
        .env_clear()
        .current_dir("/")
        .process_group(0)
        .stdin(socket)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .map(drop)
}

/// A server that is not root has its capabilities from its own user namespace, and `exec` would take them away.
fn keep_right_to_map_ids() -> io::Result<()> {
    let needed = [CapabilitySet::SETUID, CapabilitySet::SETGID];
    set_capabilities(None, CapabilitySets { inheritable: needed.into_iter().collect(), ..capabilities(None)? })?;
    Ok(needed.into_iter().try_for_each(|capability| configure_capability_in_ambient_set(capability, true))?)
}

/// Opens ax's program. A command whose interpreter is `/proc/self/exe` gets hold of that file, so where the
/// sandbox's user could change ours, this returns a sealed copy.
fn open_program() -> io::Result<File> {
    let mut program = File::open("/proc/self/exe")?;
    let metadata = program.metadata()?;
    if metadata.uid() != host_owner().0 && metadata.mode() & 0o022 == 0 {
        return Ok(program);
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut copy = File::from(match memfd_create(LAUNCHER_ARGV[0], flags | MemfdFlags::EXEC) {
        // Before Linux 6.3 there is no such flag, and no need for it.
        Err(Errno::INVAL) => memfd_create(LAUNCHER_ARGV[0], flags),
        Err(Errno::ACCESS) => {
            return Err(io::Error::other(
                "vm.memfd_noexec forbids a private copy of ax; install ax as a file of root's",
            ));
        }
        other => other,
    }?);
    io::copy(&mut program, &mut copy)?;
    fcntl_add_seals(&copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    Ok(copy)
}
