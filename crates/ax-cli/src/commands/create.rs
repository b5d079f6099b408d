//! `ax create`.

use std::time::Duration;

use anyhow::Result;
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::spec::{Binding, ModelRef, TaskSpec};
use ax_proto::v1::CreateTaskRequest;

use crate::client::{Client, Document, random_id};
use crate::exit::{Code, usage};
use crate::output::{Structured, note};
use crate::profile::{SandboxFlags, binding};
use crate::reference::Reference;
use crate::text;
use crate::view::cause;

const SLOW: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub(super) enum What {
    /// Create a Sandbox, and wait until it can run commands
    Sandbox(Box<Sandbox>),
}

#[derive(clap::Args)]
#[command(after_help = "`ax ssh NAME -- CMD` then runs a command in it.")]
pub(super) struct Sandbox {
    /// Its name, which other commands take as sandbox/NAME
    name: String,
    /// End it after this long, such as 30m [default: it lives until it is deleted]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Span>,
    /// A Workspace to bind, at /workspace/NAME unless a path follows; commands start in the first
    #[arg(short, long, value_name = "NAME[:PATH]", value_parser = binding)]
    workspace: Vec<Binding>,
    /// A model to reach through the gateway, which keeps the key: PROVIDER/NAME, or the name of a Model
    #[arg(long)]
    model: Option<String>,
    /// Print the Sandbox
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
    #[command(flatten)]
    flags: SandboxFlags,
}

impl What {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let Self::Sandbox(sandbox) = self;
        let Sandbox { name, ttl, workspace: workspaces, model, output, flags } = *sandbox;
        Kind::Sandbox.check_name(&name).map_err(usage)?;
        flags.check_workspaces(client, &workspaces).await?;
        if model.as_ref().is_some_and(|model| !model.contains('/')) {
            client.add_model_keys().await?;
        }
        let files = flags.send(client, flags.dir.as_deref()).await?;
        let mut spec = TaskSpec { profile: files.profile.clone(), workspaces, ttl, ..TaskSpec::default() };
        spec.profile.model = model.map(|name| ModelRef { name });
        let request = CreateTaskRequest {
            atespace: client.atespace(),
            name: name.clone(),
            labels: flags.labels(),
            spec_json: serde_json::to_string(&spec)?,
            snapshot: files.snapshot.clone(),
            folder: files.folder.clone(),
            idempotency_key: random_id(),
            credentials: client.credentials(),
            ..CreateTaskRequest::default()
        };
        let created = tokio::select! {
            created = client.call(async |ax| ax.sandboxes.create(request.clone()).await) => created?,
            never = report_waits(client, &name) => never,
        };
        super::report(&Document::try_from(created)?, "created", output)
    }
}

/// Says what the Sandbox waits for, whenever that changes. It never returns.
async fn report_waits<Never>(client: &Client, name: &str) -> Never {
    let mut reported = None;
    loop {
        tokio::time::sleep(SLOW).await;
        // The call that creates the Sandbox reports any failure.
        let Ok(run) = Reference::sandbox(name).get(client).await.and_then(|found| found.run()) else { continue };
        let status = run.status;
        if status.reason.is_some() && std::mem::replace(&mut reported, status.reason) != status.reason {
            note!("sandbox/{name} is {}: {}", status.phase, text::line(&cause(status.reason, &status.message)));
        }
    }
}
