//! Starts sandboxes, each with a PID 1 that the zygote has forked.

use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::cgroup::{Cgroups, Names};
use crate::error::{Context, Error};
use crate::identity::{host_owner, owner_is_root};
use crate::runtime::cgroup_limits;
use crate::sandbox::Sandbox;
use crate::spare::Spare;
use crate::spec::{Limits, Spec};
use crate::sys::blocking;
use crate::wire::{RootKind, SpareSetup};
use crate::zygote::Zygote;

const ANY_MEMORY_LIMIT: Limits = Limits { cpu_millis: None, memory_bytes: Some(1 << 30), pids: None, file_bytes: None };

/// Starts sandboxes. The program's `main` must begin with [`become_launcher_if_asked`](crate::become_launcher_if_asked).
#[derive(Debug)]
pub struct Launcher {
    zygote: Arc<Zygote>,
    spare: Spare,
    cgroup_names: Arc<Names>,
    supports_memory_limit: OnceLock<bool>,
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
        let (zygote, spare, supports_memory_limit) = Default::default();
        Self { zygote, spare, cgroup_names: Arc::new(Names::new(name)), supports_memory_limit }
    }

    /// Removes the cgroups that earlier launchers of this name left behind. Blocks briefly for their processes to end.
    pub fn sweep(&self) -> Result<(), Error> {
        self.cgroup_names.sweep()
    }

    /// Checks that this host can enforce `limits`, by making their cgroups and removing them.
    pub async fn check_limits(&self, limits: Limits) -> Result<(), Error> {
        let names = self.cgroup_names.clone();
        blocking(move || Cgroups::create(&names, limits).map(|(cgroups, _)| cgroups.remove())).await
    }

    /// Whether this host can enforce a memory limit. The first answer is remembered.
    pub async fn supports_memory_limit(&self) -> bool {
        if let Some(known) = self.supports_memory_limit.get() {
            return *known;
        }
        let is_supported = self.check_limits(ANY_MEMORY_LIMIT).await.is_ok();
        *self.supports_memory_limit.get_or_init(|| is_supported)
    }

    /// The blocking form of [`check_limits`](Self::check_limits).
    pub fn can_enforce(&self, limits: &Limits) -> Result<(), Error> {
        Cgroups::create(&self.cgroup_names, *limits).map(|(cgroups, _)| cgroups.remove())
    }

    /// The blocking form of [`supports_memory_limit`](Self::supports_memory_limit).
    pub fn can_limit_memory(&self) -> bool {
        *self.supports_memory_limit.get_or_init(|| self.can_enforce(&ANY_MEMORY_LIMIT).is_ok())
    }

    /// Returns once the sandbox is ready for commands. Any number of starts may run at once.
    pub async fn start(&self, spec: Spec) -> Result<Sandbox, Error> {
        let spec = spec.checked()?;
        let limits = cgroup_limits(&spec);
        let root = if spec.has_own_root() { RootKind::Own(spec.users.clone()) } else { RootKind::OfHost };
        let root = (spec.runtime.is_none() && !spec.replaceable_init).then_some(root);
        let setup = SpareSetup { network: spec.network, limits, root };
        let (mut spare, mut spare_cgroups) = self.spare.take(&setup).await.unzip();
        loop {
            let (names, folders) = (self.cgroup_names.clone(), [Some(spec.dir.clone()), spec.memory.clone()]);
            let ready = spare_cgroups.take();
            let cgroups = blocking(move || {
                give_to_sandbox(folders.into_iter().flatten())?;
                ready.map_or_else(|| Cgroups::create(&names, limits), Ok)
            });
            let init = async {
                match spare.take() {
                    Some(init) => Ok(init),
                    None => self.zygote.fork(false).await,
                }
            };
            let (cgroups, init) = tokio::join!(cgroups, init);
            match Sandbox::build(cgroups?, init?, &spec).await {
                Err(Error::SpareMismatch) => {}
                built => return built.inspect(|_| self.spare.refill(&self.zygote, &self.cgroup_names, setup)),
            }
        }
    }
}

/// Makes [`host_owner`] the owner of `folders`.
fn give_to_sandbox(mut folders: impl Iterator<Item = PathBuf>) -> Result<(), Error> {
    if owner_is_root() {
        return Err(Error::unavailable(
            "ax runs as root in a user namespace that has no other user to run sandboxes as",
            "map more ids into it, or run ax as an ordinary user",
        ));
    }
    let (uid, gid) = host_owner();
    folders
        .try_for_each(|path| chown(&path, Some(uid), Some(gid)).context(format_args!("hand {path:?} to the sandbox")))
}
