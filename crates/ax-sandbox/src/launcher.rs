//! Starts sandboxes by way of the zygote, and the zygote when there is none.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::chown;
use std::process::Stdio;
use std::sync::Arc;

use tokio::sync::Mutex;

use crate::error::{Context, Error};
use crate::identity::{host_owner, owner_is_root};
use crate::inside::LAUNCHER_ARGV;
use crate::sandbox::Sandbox;
use crate::spec::Spec;
use crate::wire::Channel;

/// Starts sandboxes. The program's `main` must begin with [`become_launcher_if_asked`](crate::become_launcher_if_asked).
#[derive(Debug, Default)]
pub struct Launcher {
    zygote: Mutex<Option<Arc<Channel>>>,
}

impl Launcher {
    /// Starts no process until the first sandbox is asked for.
    pub fn new() -> Self {
        Self::default()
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
        let (control, pidfd) = match self.fork_init().await {
            // The zygote had died. It has been forgotten, so this starts another.
            Err(Error::Stopped) => self.fork_init().await,
            other => other,
        }?;
        Sandbox::build(control, pidfd, &spec).await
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
        let mut slot = self.zygote.lock().await;
        if let Some(zygote) = &*slot {
            return Ok(zygote.clone());
        }
        let (ours, theirs) = Channel::open()?;
        // It exits when its socket closes, and tokio reaps it.
        tokio::process::Command::new("/proc/self/exe")
            .arg0(LAUNCHER_ARGV[0])
            .arg(LAUNCHER_ARGV[1])
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("start the sandbox launcher")?;
        Ok(slot.insert(Arc::new(ours)).clone())
    }
}
