//! What must be settled before a sandbox starts: its runtime, its limits, its image and its user.

use ax_config::Config;
use ax_core::event::{Outcome, Reason};
use ax_core::owner::System;
use ax_core::quantity::Quantity;
use ax_image::Image;
use ax_sandbox::{Limits, Runtime};

use crate::backend::Backend;
use crate::file_store::FileStore;
use crate::spec::HostSpec;
use crate::{runtime, system};

pub struct Provision {
    pub(crate) image: Option<Image>,
    pub(crate) limits: Limits,
    pub(crate) runtime: Option<Runtime>,
    /// None if the sandbox has only the user `agent`.
    pub system: Option<System>,
    /// The reason for each limit that is not enforced.
    pub unenforced: Vec<String>,
}

impl Provision {
    pub(crate) async fn gather(
        backend: &dyn Backend,
        store: &FileStore,
        host: &HostSpec,
        config: &Config,
        is_confirmed: bool,
        image: impl Future<Output = Result<Option<Image>, Outcome>>,
        tell: impl Fn(String) + Send + Sync,
    ) -> Result<Self, Outcome> {
        let runtime = runtime::choose(config, is_confirmed, &host.atespace, &host.profile.sandbox.runtime)
            .map_err(|why| Outcome::failed(Reason::SandboxFailed, why))?;
        let (limits, unenforced) = limits(backend, config, &host.profile.resources.limits).await?;
        unenforced.iter().for_each(|why| tell(format!("going without a limit: {why}")));
        let image = image.await?;
        if image.is_some() && !ax_sandbox::can_hold_renames() {
            tell("renaming a folder of the image fails here with EXDEV; `ax doctor` on the server says why".into());
        }
        let system = system::examine(store, host, image.as_ref()).await;
        let system = system.map_err(|error| Outcome::failed(Reason::SandboxFailed, error.to_string()))?;
        Ok(Self { image, limits, runtime, system, unenforced })
    }

    /// Returns the image's digest, or an empty string if there is no image.
    pub fn image_digest(&self) -> &str {
        self.image.as_ref().map_or("", |image| &image.digest)
    }

    /// Returns the image's `Entrypoint` and `Cmd`.
    pub fn image_command(&self) -> (Vec<String>, Vec<String>) {
        self.image.as_ref().map(|image| (image.entrypoint.clone(), image.cmd.clone())).unwrap_or_default()
    }
}

/// Returns the default memory limit, which leaves a quarter of the memory to the machine and the server.
fn most_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit) / 4 * 3
}

/// Returns the limits that this machine enforces, and why it cannot enforce the others.
async fn limits(
    backend: &dyn Backend,
    config: &Config,
    asked: &ax_core::spec::Limits,
) -> Result<(Limits, Vec<String>), Outcome> {
    // Without a cgroup the built-in default is skipped silently, but a default that the operator set is not.
    let memory = asked.memory.as_ref().or(config.sandbox.default_memory_limit.as_ref());
    let [mut memory_bytes, pids, file_bytes] =
        [memory, asked.pids.as_ref(), asked.disk.as_ref()].map(|limit| limit.map(Quantity::whole));
    let (mut cpu_millis, mut unenforced) = (asked.cpu.as_ref().map(Quantity::millis), Vec::new());
    let alone = [Limits { cpu_millis, ..Limits::default() }, Limits { memory_bytes, ..Limits::default() }];
    for (limit, alone) in [&mut cpu_millis, &mut memory_bytes].into_iter().zip(alone) {
        if limit.is_some()
            && let Err(why) = backend.can_enforce(alone).await
        {
            unenforced.push(why.to_string());
            *limit = None;
        }
    }
    if memory_bytes.is_none() && backend.can_limit_memory().await {
        memory_bytes = Some(most_memory());
    }
    let limits = Limits { cpu_millis, memory_bytes, pids, file_bytes };
    if unenforced.is_empty() || config.sandbox.allow_unenforced_limits {
        return Ok((limits, unenforced));
    }
    let or = "To run without it, set sandbox.allow_unenforced_limits in ax.yaml";
    Err(Outcome::failed(Reason::LimitUnenforceable, format!("{}. {or}", unenforced.join(". "))))
}
