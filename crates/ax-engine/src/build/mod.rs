//! Builds images from Dockerfiles. `ax-build` reads the Dockerfile and edits the files; this runs the steps that need a
//! sandbox, and stores the result.
//!
//! A build keeps nothing that has to survive a crash. Its steps are Tasks that are named by their inputs, so the same
//! request finds them again.

mod actions;
mod downloads;
mod image;
mod keep;
mod stage;
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use ax_build::{Arguments, Dockerfile};
use ax_core::Timestamp;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::resource::{Kind, Name, Tags};
use ax_core::spec::{Budget, Profile, SandboxOptions, TaskSpec};
use ax_host::{FileStore, Pin};
use ax_snapshot::RootEditor;
use tokio::sync::mpsc;

use self::image::KnownLayers;
use self::stage::Built;
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::hosts::Hosts;
use crate::images::Catalog;
use crate::prepare::Preparations;
use crate::quota::Quotas;
use crate::resources::Resources;
use crate::run::Runs;

pub struct Builder {
    pub(crate) runs: Arc<Runs>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) images: Arc<Catalog>,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) preparations: Arc<Preparations>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) layers: KnownLayers,
}

#[derive(Clone)]
pub struct Request {
    pub atespace: Atespace,
    pub name: String,
    /// The labels and annotations of the image's record.
    pub tags: Tags,
    pub dockerfile: Dockerfile,
    pub context: Option<SnapshotId>,
    pub arguments: BTreeMap<String, String>,
    pub target: String,
    /// The network and the limits of each step.
    pub spec: TaskSpec,
    /// Once the build has come to this line, it runs every step again. Zero stands for its start.
    pub uncached_from: Option<u32>,
    /// Where the relative path in a reference such as `oci:./base` starts.
    pub folder: PathBuf,
}

#[derive(Debug, Clone)]
pub enum Update {
    Step(Step),
    Output(Vec<u8>),
    Note(String),
}

/// An instruction that begins.
#[derive(Debug, Clone, Default)]
pub struct Step {
    /// Empty if the Dockerfile has only one stage.
    pub stage: String,
    pub number: usize,
    pub count: usize,
    pub line: u32,
    pub instruction: String,
    pub is_cached: bool,
    /// The name of the Task that runs it, if any does.
    pub task: String,
}

pub struct Stored {
    pub name: String,
    pub digest: String,
}

/// Why a build has made no image.
#[derive(Debug, Clone)]
pub enum Stopped {
    /// The Dockerfile or one of its steps is at fault. `line` may be zero, and `task` empty.
    Failed { line: u32, message: String, task: String },
    /// The request was refused, or the server failed.
    Error(Error),
}

impl Stopped {
    fn because(message: impl ToString) -> Self {
        Self::Failed { line: 0, message: message.to_string(), task: String::new() }
    }

    /// Blames `line`, unless another is blamed already.
    fn at(mut self, number: u32) -> Self {
        if let Self::Failed { line: line @ 0, .. } = &mut self {
            *line = number;
        }
        self
    }
}

impl From<Error> for Stopped {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<ax_build::Mistake> for Stopped {
    fn from(mistake: ax_build::Mistake) -> Self {
        Self::because(mistake.message).at(mistake.line)
    }
}

impl From<ax_build::Error> for Stopped {
    fn from(error: ax_build::Error) -> Self {
        match error {
            ax_build::Error::Instruction(why) | ax_build::Error::Snapshot(ax_snapshot::Error::Invalid(why)) => {
                Self::because(why)
            }
            ax_build::Error::Snapshot(ax_snapshot::Error::OutOfBounds) => {
                Self::because("its files are over the disk limit; --disk changes that")
            }
            ax_build::Error::Snapshot(error) => Self::Error(error.into()),
            ax_build::Error::Io(error) => Self::Error(error.into()),
        }
    }
}

/// One build under way.
struct Build<'a> {
    all: &'a Builder,
    caller: Caller,
    request: &'a Request,
    file: &'a Dockerfile,
    arguments: Arguments,
    updates: mpsc::Sender<Update>,
    began: Timestamp,
    /// The stages that were begun, by index. One that has not ended is None.
    stages: HashMap<usize, Option<Built>>,
    /// The images that were pulled, by reference.
    pulled: HashMap<String, Built>,
    /// What the gateway has denied to steps that went on all the same.
    denials: Vec<String>,
    has_run_steps: bool,
    uses_cache: bool,
    /// Keeps all that the build makes.
    lease: Pin,
    pins: Vec<Pin>,
}

impl Builder {
    /// Builds an image, and stores it. Dropping the future cancels the step that runs, unless another build
    /// waits for it too.
    pub async fn build(
        &self,
        caller: Caller,
        request: &Request,
        updates: mpsc::Sender<Update>,
    ) -> Result<Stored, Stopped> {
        self.check(request).await?;
        let file = &request.dockerfile;
        let (target, arguments) = (file.target(&request.target)?, Arguments::new(file, request.arguments.clone())?);
        let mut pins = Vec::new();
        if let Some(context) = request.context {
            pins.push(self.files.pin_uploaded(&request.atespace, context).await.map_err(Error::from)?);
        }
        let (stages, pulled, denials, has_run_steps) = Default::default();
        let (uses_cache, began, lease) =
            (request.uncached_from != Some(0), now(), self.files.pin(&request.atespace, ax_snapshot::empty()));
        let mut build = Build {
            all: self,
            caller,
            request,
            file,
            arguments,
            updates,
            began,
            stages,
            pulled,
            denials,
            has_run_steps,
            uses_cache,
            lease,
            pins,
        };
        for name in request.arguments.keys().filter(|name| !file.declares(name)) {
            build.tell(Update::Note(format!("no ARG declares {name}, so its value is not used"))).await;
        }
        let built = build.stage(target).await;
        if build.has_run_steps {
            self.prune(&request.atespace).await?;
        }
        build.store(built?).await
    }

    async fn check(&self, Request { atespace, name, spec, .. }: &Request) -> Result<()> {
        ax_image::built_name(name).map_err(|error| Error::Invalid(error.to_string()))?;
        let Profile { allow, gateway, resources, budget, sandbox, .. } = spec.profile.clone();
        let budget = Budget { timeout: budget.timeout, ..Budget::default() };
        let sandbox = SandboxOptions { runtime: sandbox.runtime, ..SandboxOptions::default() };
        let profile = Profile { allow, gateway, resources, budget, sandbox, ..Profile::default() };
        if *spec != (TaskSpec { profile, ..TaskSpec::default() }) {
            let keys = "allow, gateway, resources, budget.timeout and sandbox.runtime";
            return Err(Error::Invalid(format!("the spec of a build has only {keys}")));
        }
        if let Some(gateway) = &spec.profile.gateway
            && self.resources.find(atespace, Kind::Gateway, &gateway.name).await?.is_none()
        {
            let name = Name { atespace: atespace.clone(), kind: Kind::Gateway, name: gateway.name.clone() };
            return Err(Error::not_found(&name));
        }
        self.quotas.storage_left(atespace).await?.take(1)
    }
}

impl Build<'_> {
    async fn tell(&self, update: Update) {
        // Whoever has stopped listening still gets the result.
        let _ = self.updates.send(update).await;
    }

    /// Edits stored files on a thread that may block. What `work` stores is kept until the build ends.
    async fn edit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ax_build::Editor) -> Result<T, ax_build::Error> + Send + 'static,
    ) -> Result<T, Stopped> {
        let (space, lease) = (self.all.files.space(&self.request.atespace), self.lease.clone());
        let room = self.all.hosts.disk_limit_for(&self.request.spec.profile.resources);
        let editing = move || work(&mut ax_build::Editor(RootEditor::new(space, &lease, ax_host::id_map(), room)));
        Ok(tokio::task::spawn_blocking(editing).await.map_err(Error::from)??)
    }
}
