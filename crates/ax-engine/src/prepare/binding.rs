//! Resolves the resources that a Task or a conversation names, once, and makes it wait for any that are missing.

use std::collections::VecDeque;
use std::sync::Arc;

use ax_core::event::ConversationEvent::TurnEnded;
use ax_core::event::{Event, Outcome, Preparation, Reason, WorkspaceDefaults};
use ax_core::id::{Atespace, RunId};
use ax_core::manifest::{Body, MCP_FILE, Manifest, Mcp, to_yaml, warnings};
use ax_core::resource::{Condition, Kind, Metadata};
use ax_core::spec::{Binding, Reference, TaskSpec};
use ax_core::summary::{Need, Summary, WORKSPACE_READY};
use ax_store::{Filter, Resource};
use futures::TryStreamExt;

use super::{Preparations, has_stages};
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::run::{Log, Run};

/// Linux allows a variable 128 KiB.
const LONGEST_YAML: usize = 127 << 10;
const LARGEST_MCP_FILE: usize = 1 << 20;
const WAKES_AT_ONCE: usize = 256;

/// What a run's spec names.
enum Lookup {
    /// The Workspaces in the order of their bindings, and then the Gateways and the Model.
    Found(Vec<Resource>),
    /// The first resource that is missing.
    Missing(Reason, String),
}

impl Preparations {
    /// Locks a run for its driver, after restarting any preparation that another server left unfinished.
    pub(crate) async fn lock(&self, run: &Arc<Run>) -> Result<Log> {
        let log = run.lock().await?;
        if !run.take_orphaned_preparation() {
            return Ok(log);
        }
        drop(log);
        self.look_again(run).await?;
        run.lock().await
    }

    /// Writes the file that lists the Workspaces' MCP servers into the Task's working folder. The caller keeps a hold
    /// on the file store.
    pub(crate) async fn add_mcp_file(&self, run: &Run, spec: &TaskSpec, preparation: &mut Preparation) -> Result<()> {
        let servers = Mcp::of(&preparation.workspaces);
        let first = spec.workspaces.first().filter(|_| run.name.kind.is_job() && !servers.servers.is_empty());
        let Some(files) = first.and_then(|binding| preparation.files.get_mut(&binding.effective_path())) else {
            return Ok(());
        };
        let (space, base) = (self.files.space(&run.name.atespace), *files);
        *files = blocking(move || {
            let existing = space.small_file(base, MCP_FILE.as_ref(), LARGEST_MCP_FILE)?.unwrap_or_default();
            Ok::<_, Error>(space.from_files(base, &[(MCP_FILE.into(), servers.file(&existing)?)])?)
        })
        .await?;
        Ok(())
    }

    /// Logs what the Task starts from, what it waits for, or why it cannot start.
    pub(crate) async fn prepare(self: &Arc<Self>, run: &Arc<Run>, log: Log) -> Result<()> {
        // The hold keeps the files of a Workspace that is deleted meanwhile, until the event names them.
        let hold = self.files.hold();
        let event = match self.look_up(&run.name.atespace, &log.summary.spec).await? {
            Lookup::Found(named) => match preparation(&log, named.clone()) {
                Ok(preparation) if has_stages(&log.summary.spec.workspaces, &named) => {
                    return self.start(run, log, preparation, named).await;
                }
                Ok(mut preparation) => match self.add_mcp_file(run, &log.summary.spec, &mut preparation).await {
                    Ok(()) => Event::Prepared(Box::new(preparation)),
                    Err(why) => failure(&log.summary, &why),
                },
                Err(why) => failure(&log.summary, &why),
            },
            Lookup::Missing(reason, message) => Event::waiting(reason, message),
        };
        let record = log.append(vec![event]).await?;
        drop(hold);
        // The missing resource may have been applied before that event was visible.
        if record.summary.need == Need::Resource { self.look_again(run).await } else { Ok(()) }
    }

    /// Resumes the runs whose missing resources now exist. With no `atespace`, it covers all of them, and also restarts
    /// preparations that a server left unfinished.
    pub(crate) async fn wake(&self, atespace: Option<Atespace>) -> Result<()> {
        let is_start = atespace.is_none();
        let waiting = self.runs.records(Filter::Needing(Need::Resource, atespace));
        let wake = |record: ax_store::Record| async move {
            let status = &record.summary.status;
            let is_under_way = || self.runs.in_memory(record.id).is_some_and(|run| run.is_claimed());
            if status.reason == Some(Reason::Preparing) && (!is_start || is_under_way()) {
                return Ok(());
            }
            match self.look_up(&record.name.atespace, &record.summary.spec).await? {
                Lookup::Missing(_, message) if message == status.message => Ok(()),
                _ => match self.look_again(&self.runs.open(&record)).await {
                    // Another server holds this run, and gets the same notification.
                    Err(Error::Deleted(_) | Error::Held(_)) => Ok(()),
                    other => other,
                },
            }
        };
        waiting.try_for_each_concurrent(WAKES_AT_ONCE, wake).await
    }

    pub(crate) async fn look_again(&self, run: &Arc<Run>) -> Result<()> {
        let log = run.lock().await?;
        if log.summary.need != Need::Resource {
            return Ok(());
        }
        let event = match self.look_up(&run.name.atespace, &log.summary.spec).await? {
            Lookup::Missing(_, message) if message == log.summary.status.message => return Ok(()),
            // If something else is missing now, the driver says so.
            _ => Event::Resumed,
        };
        log.append(vec![event]).await.map(drop)
    }

    async fn look_up(&self, atespace: &Atespace, spec: &TaskSpec) -> Result<Lookup> {
        let gateway = |gateway: &Reference| (Kind::Gateway, gateway.name.clone(), Reason::GatewayMissing);
        let workspace = |binding: &Binding| (Kind::Workspace, binding.name.clone(), Reason::WorkspaceMissing);
        let mut names: VecDeque<_> = spec.workspaces.iter().map(workspace).collect();
        names.extend(spec.profile.gateway.as_ref().map(gateway));
        names.extend(spec.model_resource().map(|name| (Kind::Model, name.clone(), Reason::ModelMissing)));
        let mut found = Vec::new();
        while let Some((kind, name, reason)) = names.pop_front() {
            let resource = match name.as_str() {
                "" => Some(unnamed_workspace(atespace)),
                name => self.models.resources.find(atespace, kind, name).await?,
            };
            match resource {
                Some(mut resource) => {
                    if let Body::Workspace(workspace) = &mut resource.manifest.body {
                        if let Some(binding) = spec.workspaces.get(found.len()).filter(|it| !it.git.is_empty()) {
                            workspace.git.clone_from(&binding.git);
                        }
                        names.extend(workspace.setup.gateway.as_ref().map(gateway));
                    }
                    found.push(resource);
                }
                None => {
                    return Ok(Lookup::Missing(
                        reason,
                        format!("waiting for {kind} {name:?} to be applied in atespace \"{atespace}\""),
                    ));
                }
            }
        }
        Ok(Lookup::Found(found))
    }
}

/// The empty Workspace of the bindings that name only repositories. It is not stored, and holds their clones.
pub(super) fn unnamed_workspace(atespace: &Atespace) -> Resource {
    let mut id = uuid::Bytes::default();
    blake3::Hasher::new().update(atespace.as_str().as_bytes()).finalize_xof().fill(&mut id);
    let metadata = Metadata { name: "git".into(), atespace: atespace.clone(), ..Metadata::default() };
    Resource {
        id: RunId(uuid::Builder::from_custom_bytes(id).into_uuid()),
        version: 1,
        manifest: Manifest { metadata, body: Body::Workspace(Default::default()) },
        // It has nothing but what the run's own author wrote.
        by_owner: true,
        files: None,
        sealed: Default::default(),
    }
}

/// Returns the event that fails a Task or a conversation's turn. The next turn tries the preparation again.
pub(crate) fn failure(run: &Summary, why: &Error) -> Event {
    let outcome = Outcome::failed(Reason::WorkspaceFailed, why.to_string());
    if run.kind.is_job() { run.ending(outcome) } else { Event::Conversation(TurnEnded(outcome)) }
}

fn preparation(log: &Log, named: Vec<Resource>) -> Result<Preparation> {
    let spec = &log.summary.spec;
    let mut preparation = Preparation { files: log.files.clone(), bound: true, ..Preparation::default() };
    let (mut profile, mut yaml_bytes) = (spec.profile.clone(), 0);
    let (mut bindings, mut owners_image, mut others_servers) = (spec.workspaces.iter(), false, None);
    for mut resource in named {
        Caller::owner_if(log.summary.by_owner).may_use(&resource)?;
        preparation.names_host |= resource.manifest.host_key().is_some();
        for warning in warnings(&resource.manifest) {
            let message = format!("{}: {}", resource.manifest.name(), warning.message);
            preparation.conditions.push(Condition::new(warning.reason, true, "Unsupported", message));
        }
        if let (Body::Workspace(workspace), Some(binding)) = (&mut resource.manifest.body, bindings.next()) {
            preparation.files.insert(binding.effective_path(), resource.files.unwrap_or_else(ax_snapshot::empty));
            if !workspace.mcp.servers.is_empty() && !resource.by_owner {
                others_servers = Some(binding.name.clone());
            }
            let had_image = !profile.image.is_empty();
            workspace.apply_defaults(&mut profile);
            owners_image |= !had_image && !profile.image.is_empty() && resource.by_owner && log.summary.by_owner;
            workspace.files.iter_mut().for_each(|file| file.content.clear());
            yaml_bytes += to_yaml(&serde_json::to_value(&resource.manifest)?).len() + "---\n".len();
            preparation.workspaces.push(resource.manifest);
        }
    }
    if yaml_bytes > LONGEST_YAML {
        return Err(Error::Invalid(format!(
            "its Workspaces are over the {} KiB that AX_WORKSPACES_YAML holds, even without their files' content; \
             move the files to a `local` folder",
            LONGEST_YAML >> 10
        )));
    }
    preparation.names_host |= owners_image;
    if let Some(name) = others_servers.as_ref().filter(|_| preparation.names_host || spec.profile.host_key().is_some())
    {
        return Err(Error::Denied(format!(
            "workspace/{name}: somebody else wrote its MCP servers, which would get what only the owner may give this \
             run; check the Workspace, and apply it yourself"
        )));
    }
    let servers = Mcp::of(&preparation.workspaces).servers;
    for server in &servers {
        preparation.mcp_egress.rules.extend(server.rules()?);
    }
    preparation.mcp_egress.by_owner = !servers.is_empty() && others_servers.is_none();
    // The MCP servers may be at private addresses, so only the owner may touch the run.
    preparation.names_host |=
        log.summary.by_owner && preparation.mcp_egress.by_owner && !preparation.mcp_egress.rules.is_empty();
    preparation.defaults = (profile != spec.profile).then_some(WorkspaceDefaults {
        image: profile.image,
        owners_image,
        resources: profile.resources,
    });
    if !spec.workspaces.is_empty() {
        preparation.conditions.push(Condition::new(WORKSPACE_READY, true, "SetupComplete", ""));
    }
    if spec.profile.gateway.is_some() {
        preparation.conditions.push(Condition::new("GatewayReady", true, "PoliciesApplied", ""));
    }
    Ok(preparation)
}
