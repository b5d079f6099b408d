//! `ax build`: has the server build a Dockerfile.

mod progress;
mod sources;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use ax_core::quantity::{Quantity, Span};
use ax_core::spec::{Budget, Limits, Profile, Reference, Resources, SandboxOptions};
use ax_proto::v1::BuildRequest;
use ax_proto::v1::build_update::{Built, Failure, Update};
use serde_json::json;
use tonic::Status;

use self::progress::Progress;
use self::sources::Sources;
use crate::client::{Client, Reconnector};
use crate::exit::{self, Code};
use crate::output::{Lines, note, say};
use crate::profile::{folder, gateway, rule};
use crate::status::cut_short;
use crate::text;
use crate::upload::{Consent, upload_context};

#[derive(clap::Args)]
#[command(after_help = "`--image NAME` then finds the image. The limits hold for each step.")]
pub(super) struct Args {
    /// The folder whose files COPY and ADD read, without those that .dockerignore names
    #[arg(value_name = "CONTEXT", value_parser = folder)]
    folder: PathBuf,
    /// The image's name
    #[arg(short, long, value_name = "NAME[:TAG]")]
    tag: String,
    /// The Dockerfile, or - for standard input [default: Dockerfile in the context]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The value of an ARG; without =V, that of your own variable K
    #[arg(long, value_name = "K[=V]", value_parser = argument)]
    build_arg: Vec<(String, Option<String>)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Do not ask before copying your home folder, or a huge one
    #[arg(long)]
    confirm_copy: bool,
    /// Print no progress
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    /// Print the progress and the result for a program
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Lines>,
    /// A host to reach, such as pypi.org:443, *.debian.org or * [default: no network]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = rule)]
    allow: Vec<String>,
    /// The Gateway whose rules say what may be reached
    #[arg(long, value_name = "NAME", value_parser = gateway)]
    gateway: Option<String>,
    /// The runtime of the steps' sandboxes [default: the server's]
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// The CPU limit, such as 2 or 500m
    #[arg(long, value_name = "CORES")]
    cpu: Option<Quantity>,
    /// The memory limit, such as 4Gi
    #[arg(long, value_name = "BYTES")]
    memory: Option<Quantity>,
    /// The limit on what a stage adds to its base, such as 50Gi [default: the server's]
    #[arg(long, value_name = "BYTES")]
    disk: Option<Quantity>,
    /// The time limit, such as 30m [default: 6h]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

fn argument(text: &str) -> Result<(String, Option<String>)> {
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
    ensure!(!name.is_empty(), "write it as KEY=VALUE");
    Ok((name.into(), value.or_else(|| std::env::var(name).ok())))
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let Sources { dockerfile, name, exclusions } = Sources::read(&self.folder, self.file.as_deref())?;
        let arguments = self.build_arg.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let mut request = BuildRequest {
            atespace: client.atespace(),
            name: self.tag.clone(),
            dockerfile,
            dockerfile_name: name,
            context: String::new(),
            arguments: HashMap::from_iter(arguments),
            target: self.target.clone().unwrap_or_default(),
            spec_json: serde_json::to_string(&self.profile())?,
            no_cache: self.no_cache,
            folder: std::env::current_dir()?.to_string_lossy().into(),
        };
        let (mut progress, mut reconnector) =
            (Progress::new(self.output.is_some(), self.quiet), Reconnector::new(client));
        let result = loop {
            let consent = Consent::to_copy(self.confirm_copy);
            let context = upload_context(client, &self.folder, exclusions.clone(), consent).await?;
            request.context.clone_from(&context.snapshot);
            let mut builds = reconnector.stub().await?.builds;
            let building = async {
                let mut updates = builds.build(request.clone()).await?.into_inner();
                loop {
                    match updates.message().await?.ok_or_else(cut_short)?.update {
                        Some(Update::Built(built)) => return anyhow::Ok(Ok(built)),
                        Some(Update::Failed(failure)) => return Ok(Err(failure)),
                        Some(update) => progress.show(update)?,
                        None => {}
                    }
                }
            };
            match building.await {
                Ok(result) => break result,
                Err(error) => reconnector.recover(error.downcast::<Status>()?).await?,
            }
            progress.show(Update::Note("the server was lost; the build goes on from its finished steps".into()))?;
        };
        progress.flush()?;
        self.report(client, result)
    }

    fn profile(&self) -> Profile {
        let (cpu, memory, disk) = (self.cpu.clone(), self.memory.clone(), self.disk.clone());
        Profile {
            allow: self.allow.clone(),
            gateway: self.gateway.clone().map(|name| Reference { name }),
            resources: Resources { limits: Limits { cpu, memory, disk, pids: None }, ..Resources::default() },
            budget: Budget { timeout: self.timeout.clone(), ..Budget::default() },
            sandbox: SandboxOptions { runtime: self.runtime.clone().unwrap_or_default(), ..SandboxOptions::default() },
            ..Profile::default()
        }
    }

    fn report(&self, client: &Client, result: Result<Built, Failure>) -> Result<Code> {
        match (result, self.output) {
            (Ok(Built { name, digest }), None) => say!("image/{} built ({digest})", text::line(&name))?,
            (Ok(Built { name, digest }), _) => say!("{}", json!({"type": "built", "name": name, "digest": digest}))?,
            (Err(Failure { message, task, .. }), None) => {
                let code = exit::report(&anyhow!(message), exit::FAILED);
                if !task.is_empty() {
                    note!("To look at the files that it left: {}", client.hint(&["ssh", &format!("task/{task}")]));
                }
                return Ok(code);
            }
            (Err(Failure { message, line, task }), _) => {
                say!("{}", json!({"type": "failed", "message": message, "line": line, "task": task}))?;
                return Ok(exit::FAILED);
            }
        }
        Ok(exit::DONE)
    }
}
