//! Starts sandboxes by way of the zygote, and the zygote when there is none.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::cgroup::{Cgroups, Names};
use crate::error::{Context, Error};
use crate::identity::{host_owner, owner_is_root};
use crate::inside::LAUNCHER_ARGV;
use crate::sandbox::Sandbox;
use crate::spec::{Limits, Spec};
use crate::wire::Channel;

/// Starts sandboxes. The program's `main` must begin with [`become_launcher_if_asked`](crate::become_launcher_if_asked).
#[derive(Debug)]
pub struct Launcher {
    zygote: Mutex<Option<Arc<Channel>>>,
    cgroups: Names,
}

impl Default for Launcher {
    fn default() -> Self {
        Self::new()
    }
}

impl Launcher {
    /// Starts no process until the first sandbox is asked for.
    pub fn new() -> Self {
        Self::with_name(&format!("process {}", std::process::id()))
    }

    /// `name` is any text that stays the same across restarts of this server and that no other running one has.
    pub fn with_name(name: &str) -> Self {
        Self { zygote: Mutex::default(), cgroups: Names::new(name) }
    }

    /// Removes the cgroups that earlier launchers of this name left behind. Blocks briefly for their processes to end.
    pub fn sweep(&self) -> Result<(), Error> {
        self.cgroups.sweep()
    }

    /// Finds out by making the cgroups that [`start`](Self::start) would, and removing them.
    pub fn can_enforce(&self, limits: &Limits) -> Result<(), Error> {
        Cgroups::create(&self.cgroups, limits)?.entrances().map(drop)
    }

    /// Returns once the sandbox is ready for commands. Any number of starts may run at once.
    pub async fn start(&self, spec: Spec) -> Result<Sandbox, Error> {
        let spec = spec.checked()?;
        if owner_is_root() {
            return Err(Error::unavailable(
                "ax runs as root in a user namespace that has no other user to run sandboxes as",
                "map more ids into it, or run ax as an ordinary user",
            ));
        }
        let (uid, gid) = host_owner();
        chown(&spec.dir, Some(uid), Some(gid)).context(format_args!("hand {:?} to the sandbox", spec.dir))?;
        let cgroups = crate::oci::cgroups(&self.cgroups, &spec)?;
        let (control, pidfd) = match self.fork_init().await {
            // The zygote had died. It has been forgotten, so this starts another.
            Err(Error::Stopped) => self.fork_init().await,
            other => other,
        }?;
        Sandbox::build(control, pidfd, cgroups, spec).await
    }

    /// Returns the control socket and the pidfd of a new PID 1.
    async fn fork_init(&self) -> Result<(Channel, OwnedFd), Error> {
        let zygote = self.zygote().await?;
        let (control, theirs) = Channel::open()?;
        let forked = async {
            zygote.send(&(), &[theirs.as_fd()]).await?;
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
            self.zygote.lock().await.take_if(|current| Arc::ptr_eq(current, &zygote));
        }
        Ok((control, pidfd?))
    }

    async fn zygote(&self) -> Result<Arc<Channel>, Error> {
        const ACTION: &str = "start the sandbox launcher";
        let mut slot = self.zygote.lock().await;
        if let Some(zygote) = &*slot {
            return Ok(zygote.clone());
        }
        let (ours, theirs) = Channel::open()?;
        let program = spawn_blocking(open_program).await.context(ACTION)?.context(ACTION)?;
        // It exits when its socket closes, and tokio reaps it.
        tokio::process::Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
            .arg0(LAUNCHER_ARGV[0])
            .arg(LAUNCHER_ARGV[1])
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context(ACTION)?;
        Ok(slot.insert(Arc::new(ours)).clone())
    }
}

/// The program for the zygote. A command whose interpreter is `/proc/self/exe` gets hold of that file, so where the
/// sandbox's user could change ours, it is a sealed copy.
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
