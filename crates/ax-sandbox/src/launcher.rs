//! Starts sandboxes, each with a PID 1 that the zygote has forked.

use std::os::unix::fs::chown;
use std::sync::{Arc, OnceLock};

use crate::cgroup::{Cgroups, Names};
use crate::error::{Context, Error};
use crate::identity::{host_owner, owner_is_root};
use crate::sandbox::Sandbox;
use crate::spare::Spare;
use crate::spec::{Limits, Spec};
use crate::wire::Ahead;
use crate::zygote::Zygote;

/// Starts sandboxes. The program's `main` must begin with [`become_launcher_if_asked`](crate::become_launcher_if_asked).
#[derive(Debug)]
pub struct Launcher {
    zygote: Arc<Zygote>,
    spare: Spare,
    cgroups: Names,
    limits_memory: OnceLock<bool>,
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
        Self {
            zygote: Arc::default(),
            spare: Spare::default(),
            cgroups: Names::new(name),
            limits_memory: OnceLock::new(),
        }
    }

    /// Removes the cgroups that earlier launchers of this name left behind. Blocks briefly for their processes to end.
    pub fn sweep(&self) -> Result<(), Error> {
        self.cgroups.sweep()
    }

    /// Finds out by making the cgroups that [`start`](Self::start) would, and removing them.
    pub fn can_enforce(&self, limits: &Limits) -> Result<(), Error> {
        Cgroups::create(&self.cgroups, limits)?.entrances().map(drop)
    }

    /// Whether a memory limit could be enforced when this was first asked.
    pub fn can_limit_memory(&self) -> bool {
        let any = Limits { memory_bytes: Some(1 << 30), ..Limits::default() };
        *self.limits_memory.get_or_init(|| self.can_enforce(&any).is_ok())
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
        let ahead = Ahead { network: spec.network, is_plain: spec.is_plain() };
        let mut spare = self.spare.take(ahead).await;
        loop {
            let cgroups = crate::oci::cgroups(&self.cgroups, &spec)?;
            let init = match spare.take() {
                Some(init) => init,
                None => self.zygote.fork(false).await?,
            };
            match Sandbox::build(init, cgroups, spec.clone()).await {
                Err(Error::UnsuitableSpare) => {}
                built => return built.inspect(|_| self.spare.replace(&self.zygote, ahead)),
            }
        }
    }
}
