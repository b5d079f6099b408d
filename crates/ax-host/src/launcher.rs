//! Starts hosts.

use std::path::PathBuf;
use std::sync::Arc;

use ax_config::Config;
use ax_core::event::Outcome;
use ax_core::owner::Account;
use ax_core::quantity::Quantity;
use ax_core::spec::{HOME, WORKSPACE};
use ax_gateway::{BUNDLE_PATH, HostNetwork};
use ax_image::Image;
use ax_sandbox::{Spec, Users};
use ax_snapshot::empty;

use crate::backend::{Backend, Sandbox};
use crate::disk::{DiskLimit, Gauge};
use crate::error::{Error, Result, blocking};
use crate::file_store::FileStore;
use crate::host::{Environment, Host};
use crate::memory::MemoryFolder;
use crate::provision::Provision;
use crate::spec::HostSpec;
use crate::usage::UseTracker;
use crate::volumes::Volumes;
use crate::{mounts, runtime};

pub struct Launcher {
    backend: Box<dyn Backend>,
    store: Arc<FileStore>,
    gauge: Arc<Gauge>,
    /// Paths that no sandbox may see, even below a mount.
    hidden: Vec<PathBuf>,
}

impl Launcher {
    pub fn new(backend: impl Backend + 'static, store: Arc<FileStore>, hidden: Vec<PathBuf>) -> Self {
        Self { backend: Box::new(backend), gauge: Gauge::start(store.scratch_folder()), store, hidden }
    }

    /// Resolves a host's runtime, limits and image. `is_confirmed` says whether the owner named the file that `config`
    /// is from, and `tell` receives lines of progress. Dropping the future stops waiting for the pull.
    pub async fn provision(
        &self,
        host: &HostSpec,
        config: &Config,
        is_confirmed: bool,
        image: impl Future<Output = Result<Option<Image>, Outcome>>,
        tell: impl Fn(String) + Send + Sync,
    ) -> Result<Provision, Outcome> {
        Provision::gather(&*self.backend, &self.store, host, config, is_confirmed, image, tell).await
    }

    /// Starts a sandbox with an overlay under the default runtime, and stops it.
    pub async fn try_sandbox(&self, config: &Config, is_confirmed: bool) -> Result<()> {
        let runtime = runtime::by_default(config, is_confirmed).map_err(Error::Invalid)?;
        let scratch = self.store.scratch();
        let folder = scratch.path().to_owned();
        let spec = blocking(move || {
            std::fs::create_dir(&folder)?;
            Ok::<_, Error>(ax_sandbox::trial_spec(&folder, true, runtime)?)
        });
        let (sandbox, _) = self.backend.start(spec.await?).await?;
        sandbox.stop().await;
        Ok(())
    }

    /// Returns the disk limit in bytes: `asked`, or else the default.
    pub fn disk_limit(&self, config: &Config, asked: Option<&Quantity>) -> u64 {
        self.gauge.limit(asked.or(config.sandbox.default_disk_limit.as_ref()))
    }

    /// Returns a host in which no command runs yet. With `outside` it is ready for [`Host::start_gateway`], and
    /// otherwise it has no network.
    pub async fn start(
        &self,
        mut host: HostSpec,
        Provision { image, limits, runtime, system, .. }: Provision,
        config: &Config,
        outside: Option<&HostNetwork>,
    ) -> Result<Host> {
        // Users have their homes in `/`, so here that volume only brings the copies.
        let copies = (system.is_some() && !host.is_home_a_workspace)
            .then(|| host.files.remove(HOME))
            .flatten()
            .filter(|copies| *copies != empty());
        if system.as_ref().is_some_and(|system| system.has_own_workspace) && !host.is_workspace_given {
            host.files.remove(WORKSPACE);
        }
        let account = system.as_ref().map(|system| system.account.clone());
        host.system = system;
        let has_single_id = host.id_map().is_single();
        let shown = mounts::gather(&host.profile, host.program.clone(), &host.folders).await?;
        let mut spec = Spec {
            hostname: host.hostname.clone(),
            mounts: shown.paths,
            covers: shown.covers,
            hidden: self.hidden.clone(),
            files: host.texts.clone(),
            image: image.iter().flat_map(|image| image.layers.clone()).collect(),
            users: account.clone().map(|account| Users { account, on_host_system: image.is_none(), has_single_id }),
            limits,
            replaceable_init: host.has_runner,
            runtime,
            ..Spec::default()
        };
        self.store.lowers.set_size(config.sandbox.layer_cache_size.as_ref().map(Quantity::whole));
        let image_lease = image.as_ref().map(|image| image.lease.clone());
        let (volumes, earlier) = Volumes::restore(&self.store, &host, &image_lease, &mut spec).await?;
        let can_keep = host.keeps_memory && spec.runtime.as_ref().is_some_and(|runtime| runtime.is_gvisor);
        let memory = match can_keep || host.memory.is_some() {
            true => Some(MemoryFolder::restore(&volumes, host.memory, &mut spec).await?),
            false => None,
        };
        let mut env = Environment::default();
        if let Some(outside) = outside {
            (spec.network, spec.authorities) = (true, (!host.keeps_trust_stores).then(|| BUNDLE_PATH.into()));
            spec.files.push((BUNDLE_PATH.into(), outside.bundle().into()));
            env.provided = ax_gateway::variables(ax_sandbox::PROXY, &spec.hostname);
        }
        let (sandbox, egress) = self.backend.start(spec).await?;
        if let Some(memory) = &memory {
            memory.clear().await?;
        }

        let (mut image_command, mut image_folder) = (Vec::new(), None);
        if let Some(image) = image {
            (env.of_image, image_command) = (image.env, [image.entrypoint, image.cmd].concat());
            image_folder = image.working_dir.filter(|_| host.starts_in_image);
        }
        env.asked =
            std::mem::take(&mut host.profile.env).into_iter().map(|variable| (variable.name, variable.value)).collect();
        if host.system.is_some() && host.profile.image.is_empty() {
            host.profile.search_path.push(ax_sandbox::SUDO_FOLDER.into());
        }
        env.asked.extend(mounts::search_path(&host.profile.search_path, env.of_image.iter().chain(&env.asked)));
        let sandbox: Arc<dyn Sandbox> = sandbox.into();
        let limit = self.disk_limit(config, host.profile.resources.limits.disk.as_ref());
        let disk = Arc::new(DiskLimit::new(volumes.folder(), earlier, limit.saturating_add(volumes.copied_bytes)));
        let maker = if has_single_id { "" } else { "0" };
        let started = Host {
            _enforcing: disk.clone().enforce(&self.gauge, sandbox.clone()),
            sandbox,
            egress,
            network: None,
            processes: Default::default(),
            env,
            account: account.unwrap_or_else(Account::agent),
            has_single_id,
            cwd: image_folder.clone().unwrap_or_else(|| host.cwd.into()),
            image_command,
            is_restored: host.memory.is_some(),
            has_runner: host.has_runner,
            has_memory_limit: host.profile.resources.limits.memory.is_some(),
            memory,
            disk,
            usage: UseTracker::new(),
            samples: Default::default(),
            volumes,
            _image: image_lease,
        };
        if let Some(folder) = image_folder {
            // Docker also creates a missing working folder. If this fails, the command's start reports the folder.
            let _ = started.files_as(maker).make_folders(&folder).await;
        }
        if let Some(copies) = copies {
            started.files().copy_to_home(copies).await?;
        }
        Ok(started)
    }
}
