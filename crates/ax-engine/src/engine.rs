//! Builds the engine's parts, and starts and stops their work.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use ax_host::backend::Backend;
use ax_host::{FileStore, Launcher};
use ax_image::Images;
use ax_store::{Filter, Store};
use futures::TryStreamExt;
use tokio::sync::mpsc;

use crate::admission::Scheduler;
use crate::apply::Applier;
use crate::backup::Backups;
use crate::batches::Batches;
use crate::budget::Budgets;
use crate::build::Builder;
use crate::capacity::Capacity;
use crate::children::Children;
use crate::collection::Collector;
use crate::collection::bucket::Bucket;
use crate::disk_usage::DiskReporter;
use crate::driver::{ConversationDriver, JobDriver, Supervisor};
use crate::effects::{Cards, Effects, Planner, RemoteAgents, Tools};
use crate::error::Result;
use crate::files::RunFiles;
use crate::hosts::{Hosts, MetadataSocket};
use crate::identity::Identities;
use crate::images::Catalog;
use crate::ingress::Ingress;
use crate::keys::Keys;
use crate::mcp::McpServers;
use crate::models::Models;
use crate::network::Networks;
use crate::node::Node;
use crate::notices::Notifier;
use crate::placement::Placement;
use crate::prepare::Preparations;
use crate::quota::Quotas;
use crate::requests::Requests;
use crate::resources::Resources;
use crate::retention::Retention;
use crate::run::Runs;
use crate::sandbox_trial::SandboxTrial;
use crate::settings::Settings;
use crate::skills::Skills;
use crate::steps::Steps;
use crate::subagents::SubAgents;
use crate::telemetry::Telemetry;
use crate::thinning::Thinner;
use crate::timers;
use crate::transfer::Transfers;

/// What an engine is built on.
pub struct Foundation<B> {
    pub settings: Arc<Settings>,
    pub node: Arc<Node>,
    pub capacity: Arc<Capacity>,
    pub placement: Arc<dyn Placement>,
    pub store: Arc<dyn Store>,
    /// Holds the snapshots, unless those are in `bucket`, and all else that must last as long as the log.
    pub folder: PathBuf,
    pub bucket: Option<Bucket>,
    /// An empty folder for hosts.
    pub scratch: PathBuf,
    pub images: Images,
    pub backend: B,
}

/// The parts that a server needs. Only the code that puts a server together takes the whole of this.
pub struct Engine {
    pub settings: Arc<Settings>,
    pub runs: Arc<Runs>,
    pub capacity: Arc<Capacity>,
    pub quotas: Arc<Quotas>,
    pub file_store: Arc<FileStore>,
    pub collector: Arc<Collector>,
    pub resources: Arc<Resources>,
    pub images: Arc<Catalog>,
    pub identities: Arc<Identities>,
    pub networks: Arc<Networks>,
    pub preparations: Arc<Preparations>,
    pub batches: Arc<Batches>,
    pub builder: Arc<Builder>,
    pub children: Arc<Children>,
    pub ingress: Arc<Ingress>,
    pub requests: Arc<Requests>,
    pub applier: Arc<Applier>,
    pub files: Arc<RunFiles>,
    pub steps: Arc<Steps>,
    pub transfers: Arc<Transfers>,
    pub retention: Arc<Retention>,
    pub disk: Arc<DiskReporter>,
    pub backups: Arc<Backups>,
    pub sandbox_trial: Arc<SandboxTrial>,
    scheduler: Arc<Scheduler>,
    notifier: Arc<Notifier>,
}

/// Builds a part in an `Arc`. A field that is only named is a clone of the variable of that name.
macro_rules! part {
    ($part:ident { $($field:ident),* $(; $($other:ident: $value:expr),*)? }) => {
        Arc::new($part { $($field: $field.clone(),)* $($($other: $value,)*)? })
    };
}

impl Engine {
    /// Builds the engine. From now on, a kicked run gets a driver. Also returns the metadata sockets for the server to
    /// serve.
    pub fn start(
        base: Foundation<impl Backend + 'static>,
    ) -> anyhow::Result<(Self, mpsc::UnboundedReceiver<MetadataSocket>)> {
        let Foundation { settings, node, capacity, placement, store, bucket, .. } = base;
        let pack_list = bucket.as_ref().map(|bucket| bucket.database.clone());
        let volume = rustix::fs::statvfs(&settings.home.folder).context("cannot measure the server's folder")?;
        let cache_bytes = |bucket: &Bucket| bucket.cache_bytes(volume.f_blocks.saturating_mul(volume.f_frsize));
        let remote =
            bucket.map(|bucket| (cache_bytes(&bucket), bucket)).map(|(cache, bucket)| (Box::new(bucket) as _, cache));
        let files = Arc::new(FileStore::open(&base.folder, base.scratch, remote).context("cannot open the snapshots")?);
        let launcher = Arc::new(Launcher::new(base.backend, files.clone(), settings.private_paths.clone()));
        let collector = Arc::new(Collector::new(store.clone(), files.clone(), pack_list));
        let quotas = Arc::new(Quotas::new(settings.clone(), store.clone(), files.clone()));
        let telemetry = Arc::new(Telemetry::start(&settings.config(), &settings.home, &store)?);
        let (runs, undriven) = Runs::new(store.clone(), files.clone(), node, placement, quotas.clone(), telemetry);

        let keys = Arc::new(Keys::from_environment(settings.home.confirmed));
        let resources = Arc::new(Resources::new(store, &base.folder));
        let images = part!(Catalog { resources, files, quotas, settings; cache: base.images });
        let models = part!(Models { resources, keys, settings });
        let identities = Arc::new(Identities::new(settings.clone(), &base.folder));
        let budgets = Arc::new(Budgets::new(settings.clone()));
        let networks = Arc::new(Networks::new(identities.clone(), models.clone(), budgets.clone()));
        let scheduler = Arc::new(Scheduler::new(capacity.clone(), quotas.clone(), runs.clone()));
        let sandbox_trial = part!(SandboxTrial { launcher, settings; node: runs.node.clone() });
        let (metadata, sockets) = mpsc::unbounded_channel();
        let hosts = Arc::new(Hosts::new(
            launcher,
            images.clone(),
            scheduler.clone(),
            networks.clone(),
            settings.clone(),
            metadata,
        ));
        let preparations = Arc::new(Preparations::new(runs.clone(), models.clone(), files.clone(), images.clone()));

        let batches = part!(Batches { runs, files, budgets, images });
        let ingress = part!(Ingress { runs, resources, hosts });
        let subagents = part!(SubAgents { settings, keys });
        let mcp = part!(McpServers { settings, keys, resources, networks, hosts });
        let (cards, skills) =
            (Cards::new(settings.clone(), keys.clone()), part!(Skills { settings, keys, files, preparations }));
        let effects = part!(Effects {;
            planner: part!(Planner { models, budgets, settings, mcp; providers: Default::default(), cards: cards, skills: skills }),
            tools: part!(Tools { hosts, mcp }),
            agents: part!(RemoteAgents { settings, keys, ingress })
        });
        let supervisor = part!(Supervisor {;
            jobs: part!(JobDriver { scheduler, hosts, preparations, models, budgets, networks, files, batches }),
            conversations: part!(ConversationDriver { effects, subagents, preparations, budgets, files })
        });
        tokio::spawn(supervisor.start_drivers(undriven));

        let requests = part!(Requests { runs, models, files, batches });
        let transfers = part!(Transfers { runs, files, quotas });
        let thinner = part!(Thinner { runs, settings, resources, collector });
        let retention = part!(Retention { runs, settings, transfers, thinner });
        let backups = part!(Backups { files, collector; store: runs.store.clone() });
        backups.discard_staged()?;
        let engine = Self {
            children: Arc::new(Children::new(settings.clone(), networks.clone(), capacity.clone())),
            applier: part!(Applier { runs, resources, files, networks, preparations, requests; editing: Default::default(), behind: Default::default() }),
            files: part!(RunFiles { runs, hosts; store: files.clone() }),
            builder: part!(Builder { runs, files, images, hosts, preparations, resources, quotas; layers: Default::default() }),
            steps: part!(Steps { requests, subagents, hosts }),
            disk: part!(DiskReporter { thinner, retention }),
            retention,
            backups,
            notifier: part!(Notifier { runs, networks, settings }),
            file_store: files,
            settings,
            runs,
            capacity,
            quotas,
            collector,
            resources,
            images,
            identities,
            networks,
            preparations,
            batches,
            ingress,
            requests,
            transfers,
            sandbox_trial,
            scheduler,
        };
        Ok((engine, sockets))
    }

    /// Resumes the runs that were active, and starts the background tasks. Waiting runs are not loaded. A server that
    /// shares its store must have joined the cluster first.
    pub async fn recover(&self) -> Result<()> {
        let (runs, preparations) = (&self.runs, self.preparations.clone());
        self.collector.clone().heed_others().await?;
        let mut unfinished = runs.records(Filter::Undriven);
        while runs.node.takes_runs()
            && let Some(record) = unfinished.try_next().await?
        {
            runs.open(&record).kick();
        }
        self.requests.resume_with_keys().await?;
        // A crash may have come after an apply, and before the runs that waited for it were woken.
        tokio::spawn(async move {
            if let Err(error) = preparations.wake(None).await {
                tracing::error!("cannot look at the Tasks that wait for a Workspace or Gateway: {error}");
            }
        });
        if !runs.node.is_api_only() {
            tokio::spawn(self.scheduler.clone().admit_forever());
            tokio::spawn(timers::wake_forever(runs.clone()));
        }
        tokio::spawn(self.notifier.clone().post_forever());
        tokio::spawn(runs.free_space.clone().keep_reserve_forever());
        tokio::spawn(self.applier.clone().catch_up_forever());
        tokio::spawn(self.collector.clone().collect_forever());
        tokio::spawn(self.images.clone().evict_forever());
        tokio::spawn(self.retention.clone().sweep_forever());
        tokio::spawn(self.retention.thinner.clone().thin_forever());
        Ok(())
    }

    /// Sends the last spans and tidies the files, once the drivers have ended. The store stays open.
    pub async fn close(&self) {
        self.runs.telemetry.flush().await;
        self.collector.close().await;
    }
}
