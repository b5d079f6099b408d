//! `ax describe`.

use anyhow::Result;
use ax_core::manifest::{Approval, Body, HostRule, McpServer, Registry};
use ax_core::resource::Kind;
use ax_core::schedule::Schedule;
use ax_core::spec::TaskSpec;
use ax_core::summary::{Occurrence, RunDocument, ScheduleStatus, Status};
use ax_proto::v1::ListRequest;

use crate::client::{Client, Document};
use crate::exit::{self, Code};
use crate::output::{self, Structured};
use crate::reference::Many;
use crate::text;
use crate::view::cause;
use crate::view::columns::{self, cell, dollars, labels};
use crate::view::sandbox::command_line;
use crate::view::table::{self, Table};

const LONGEST_COMMAND: usize = 100;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
    /// The form of the output [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.targets.or_all()?;
        let documents = selection.get(client).await?;
        if let Some(form) = self.output {
            return super::get::print_structured(form, &selection, &documents).map(|()| exit::DONE);
        }
        for (index, document) in documents.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n\n" };
            output::stdout(format!("{gap}{}", describe(client, document).await?))?;
        }
        Ok(exit::DONE)
    }
}

#[derive(Default)]
struct Description(String);

impl Description {
    /// Adds a line, unless the value is empty.
    fn field(&mut self, label: &str, value: impl ToString) {
        let value = value.to_string();
        if !value.is_empty() {
            self.0 += &format!("{:<13} {}\n", format!("{label}:"), text::line(&value));
        }
    }

    fn list(&mut self, label: &str, values: impl IntoIterator<Item = String>) {
        self.field(label, values.into_iter().collect::<Vec<_>>().join(", "));
    }

    fn section(&mut self, title: &str, lines: &str) {
        if !lines.is_empty() {
            self.0 += &format!("\n{title}:\n{lines}");
        }
    }
}

async fn describe(client: &Client, document: &Document) -> Result<String> {
    let (mut out, metadata) = (Description::default(), &document.metadata);
    out.field("Name", &metadata.name);
    out.field("Atespace", &metadata.atespace);
    out.field("Labels", labels(&metadata.tags.labels));
    out.field("Annotations", labels(&metadata.tags.annotations));
    out.field("Created", time(metadata.creation_timestamp));
    if document.kind.is_run() {
        let RunDocument { spec, mut status, .. } = document.run()?;
        if let Some(asked) = &mut status.pending_approval {
            asked.action = crate::view::approval::in_full(client, &document.pinned(), asked, usize::MAX).await?;
        }
        status_fields(&mut out, &status);
        if let Some((schedule, so_far)) = spec.schedule.as_ref().zip(status.schedule.as_deref()) {
            schedule_fields(&mut out, schedule, so_far);
        }
        out.field("Last Seq", document.last_seq);
        spec_fields(&mut out, &spec);
        status_sections(&mut out, &status);
        if document.kind == Kind::Sandbox {
            out.section("Running Commands", &running_commands(client, document).await?);
        }
        if let Some(progress) = status.progress {
            let all = client.hint(&["results", &document.metadata.name]);
            let line = format!("  {} of {} have ended; `{all}` lists them\n", progress.ended, progress.attempts);
            out.section("Attempts", &line);
        } else if status.children > 0 {
            out.section("Children", &sub_agents(client, document, "  ").await?);
        }
    } else {
        resource_fields(&mut out, document.manifest()?.body);
        let status: Option<Status> = serde_json::from_value(document.value()?["status"].take())?;
        status_sections(&mut out, &status.unwrap_or_default());
    }
    if document.kind == Kind::Conversation {
        out.section("Sub-agents", &sub_agents(client, document, "  ").await?);
    }
    if document.kind == Kind::Workspace {
        out.section("Preparation", &preparation_stages(client, document).await?);
    }
    Ok(out.0)
}

async fn running_commands(client: &Client, sandbox: &Document) -> Result<String> {
    let mut rows = vec![table::row(&["  ID", "STARTED", "COMMAND"])];
    for command in client.call(async |ax| ax.sandboxes.list_commands(sandbox.pinned()).await).await?.commands {
        let line = text::excerpt(&command_line(&command.argv, &command.script), LONGEST_COMMAND);
        rows.push(vec![format!("  {}", command.id), time(command.started_at.parse().ok()), line]);
    }
    Ok(if rows.len() > 1 { Table::default().render(&rows) } else { String::new() })
}

async fn preparation_stages(client: &Client, workspace: &Document) -> Result<String> {
    let (workspace, selector) = (workspace.pinned(), ax_core::prepare::LABEL.into());
    let list = ListRequest { atespace: workspace.atespace, parent_uid: workspace.uid, selector, ..Default::default() };
    let mut rows = vec![table::row(&["  STEP", "PHASE", "REASON", "CREATED"])];
    for kind in [Kind::Task, Kind::Conversation] {
        for stage in client.list(ListRequest { kind: kind.to_string(), ..list.clone() }).await? {
            let (status, created) = (stage.run()?.status, time(stage.metadata.creation_timestamp));
            rows.push(vec![format!("  {}", stage.reference()), status.phase.to_string(), cell(status.reason), created]);
        }
    }
    Ok(if rows.len() > 1 { Table::default().render(&rows) } else { String::new() })
}

fn time(time: Option<ax_core::Timestamp>) -> String {
    cell(time.map(|time| format!("{time:.0}")))
}

fn status_fields(out: &mut Description, status: &Status) {
    out.field("Phase", status.phase);
    out.field("Reason", cell(status.reason));
    if status.pending_approval.is_none() {
        out.field("Message", &status.message);
    }
    out.field("Worker", &status.worker);
    out.field("Exit Code", cell(status.exit_code));
    out.field("Started", time(status.started_at));
    out.field("Finished", time(status.finished_at));
    out.field("Expires", time(status.expires_at.filter(|_| !status.phase.is_ended())));
    out.field("Attempts", cell(Some(status.attempts).filter(|&attempts| attempts > 1)));
    out.field("Agent", &status.agent);
    out.field("Model", cell(status.model.as_ref()));
    if status.usage != Default::default() {
        let usage = status.usage;
        out.field("Tokens", format!("{} prompt, {} completion", usage.prompt_tokens, usage.completion_tokens));
    }
    out.field("Model Calls", cell(Some(status.model_calls).filter(|calls| *calls > 0)));
    out.field("Cost", dollars(status.own_spend()));
    let children = status.children_spend;
    if children != Default::default() {
        let spent = format!("{} calls, {} tokens {}", children.model_calls, children.tokens(), dollars(children));
        out.field("Children Spent", spent.trim_end());
    }
    out.field("Budget Of", cell(status.shares_budget_with.as_ref().map(|holder| &holder.name)));
    out.field("Parent", &status.parent);
    out.field("Forked From", cell(status.forked_from.as_ref().map(|fork| format!("{} at {}", fork.name, fork.seq))));
}

fn schedule_fields(out: &mut Description, schedule: &Schedule, so_far: &ScheduleStatus) {
    let zone = if schedule.time_zone.is_empty() { "UTC" } else { &schedule.time_zone };
    let name =
        |occurrence: &Occurrence| format!("{} of {}", occurrence.number, schedule.local(occurrence.scheduled_at));
    out.field("Schedule", format!("{} ({zone})", schedule.cron));
    out.field("Next", cell(so_far.next_at.map(|time| schedule.local(time))));
    out.field("Occurrence", cell(so_far.current.as_ref().map(name)));
    if let Some(last) = &so_far.last {
        let outcome = if last.reason.is_none() { "Completed".into() } else { cause(last.reason, &last.message) };
        out.field("Last", format!("occurrence {}, from seq {}: {outcome}", name(last), last.seq));
    }
    out.field(
        "Failures",
        cell((so_far.failures_in_a_row > 0).then(|| format!("{} in a row", so_far.failures_in_a_row))),
    );
}

fn spec_fields(out: &mut Description, spec: &TaskSpec) {
    let (profile, resources) = (&spec.profile, &spec.profile.resources);
    out.field("Gateway", cell(profile.gateway.as_ref().map(|gateway| &gateway.name)));
    out.list(
        "Workspaces",
        spec.workspaces.iter().map(|bound| {
            format!(
                "{} at {}",
                bound.git.first().filter(|_| bound.name.is_empty()).map_or(&bound.name, |git| &git.repo),
                bound.effective_path()
            )
        }),
    );
    out.field("Snapshot", &profile.snapshot);
    out.field("Image", &profile.image);
    out.field("Command", text::command(&spec.command));
    // Values are left out, since people pass tokens this way.
    out.list("Environment", profile.env.iter().map(|variable| variable.name.clone()));
    out.list("Mounts", profile.mounts.iter().map(|mount| mount.path.display().to_string()));
    let copies = profile.copies.iter().map(|copy| match copy.text {
        Some(_) => copy.to.clone(),
        None => format!("{} at {}", copy.path.display(), copy.to),
    });
    out.list("Copies", copies);
    let amount = |(name, amount): (&str, &Option<_>)| amount.as_ref().map(|amount| format!("{name}={amount}"));
    let (requests, limits) = (&resources.requests, &resources.limits);
    out.list("Requests", [("cpu", &requests.cpu), ("memory", &requests.memory)].into_iter().filter_map(amount));
    let limits = [("cpu", &limits.cpu), ("memory", &limits.memory), ("pids", &limits.pids), ("disk", &limits.disk)];
    out.list("Limits", limits.into_iter().filter_map(amount));
    out.field("Timeout", cell(profile.budget.timeout.as_ref()));
}

fn resource_fields(out: &mut Description, body: Body) {
    match body {
        Body::Workspace(spec) => {
            let registry = |registry: &Registry| format!("{} {}", registry.provider, registry.query);
            let server = |server: &McpServer| format!("{} ({}{})", server.name, server.endpoint, server.command);
            out.field("Local", cell(spec.local.as_ref().map(|local| local.path.display())));
            out.field("Snapshot", cell(spec.local.and_then(|local| local.snapshot)));
            out.list("Files", spec.files.into_iter().map(|file| file.path));
            out.list("Git Repositories", spec.git.into_iter().map(|git| git.repo));
            out.list("Setup", spec.setup.commands);
            out.field("Setup Gateway", cell(spec.setup.gateway.map(|gateway| gateway.name)));
            out.field("Image", spec.image);
            out.list("MCP Registries", spec.mcp.registries.iter().map(|one| registry(&one.registry)));
            out.list("MCP Servers", spec.mcp.servers.iter().map(server));
            out.list("Skill Registries", spec.skills.registries.iter().map(registry));
            out.field("Skills Path", spec.skills.path);
        }
        Body::Gateway(spec) => {
            out.list("Listeners", spec.listeners.iter().map(columns::listener));
            if !spec.egress.allowlist.hosts.is_empty() {
                let mut rows = vec![table::row(&["  HOST", "METHODS", "PATHS", "HEADERS", "APPROVAL"])];
                rows.extend(spec.egress.allowlist.hosts.iter().map(rule_cells));
                out.section("Egress Allowlist", &Table::default().render(&rows));
            }
        }
        Body::Model(spec) => {
            out.field("Provider", spec.provider);
            out.field("Model", spec.model);
            out.field("Base URL", spec.base_url);
            out.list("Headers", spec.headers.iter().map(|header| header.name.clone()));
            out.list("Parameters", spec.parameters.iter().map(|(key, value)| format!("{key}={value}")));
            out.field("Secret Key", cell(spec.secret_key.map(|secret| format!("{}/{}", secret.name, secret.key))));
        }
        Body::Snapshot(spec) => {
            out.field("Source", format!("{} at {}", spec.source, spec.seq));
            out.list("Volumes", spec.volumes.into_keys());
            out.field("Size", columns::size(spec.bytes));
            out.field("Image", spec.image);
            out.field("Image Digest", spec.settings.image_digest);
            out.field("Working Folder", spec.settings.working_folder);
        }
        Body::Image(spec) => {
            out.field("Digest", spec.digest);
            out.field("Size", columns::size(spec.bytes));
            out.field("User", spec.process.user);
            out.field("Working Folder", spec.process.working_dir);
            out.field("Entrypoint", text::command(&spec.process.entrypoint));
            out.field("Command", text::command(&spec.process.cmd));
            out.list("Environment", spec.process.env);
        }
        Body::Secret(data) => out.list("Keys", data.keys),
        Body::Task(_) | Body::Sandbox(_) => {}
    }
}

fn rule_cells(rule: &HostRule) -> Vec<String> {
    let any = |items: &[String]| if items.is_empty() { "*".into() } else { items.join(",") };
    let headers: Vec<_> = rule.headers.iter().map(|header| header.name.as_str()).collect();
    let approval = if rule.approval == Approval::Required { "required" } else { "" };
    vec![format!("  {}", columns::host(rule)), any(&rule.methods), any(&rule.paths), headers.join(","), approval.into()]
}

fn status_sections(out: &mut Description, status: &Status) {
    if let Some(approval) = &status.pending_approval {
        out.section(&format!("Pending Approval {}", text::line(&approval.id)), &text::exact(&approval.action));
    }
    if !status.conditions.is_empty() {
        let mut rows = vec![table::row(&["  TYPE", "STATUS", "REASON", "MESSAGE"])];
        for condition in &status.conditions {
            let kind = format!("  {}", condition.kind);
            rows.push(table::row(&[&kind, &condition.status, &condition.reason, &condition.message]));
        }
        out.section("Conditions", &Table::default().render(&rows));
    }
}

async fn sub_agents(client: &Client, parent: &Document, indent: &str) -> Result<String> {
    // A Sandbox's children are Tasks.
    let kind = if parent.kind.is_job() { Kind::Task } else { parent.kind }.to_string();
    let parent = parent.pinned();
    let list = ListRequest { atespace: parent.atespace, kind, parent_uid: parent.uid, ..Default::default() };
    let children = client.list(list).await?;
    let mut tree = String::new();
    for (index, child) in children.iter().enumerate() {
        let (branch, below) = if index + 1 == children.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let status = child.run()?.status;
        let reason = cell(status.reason.map(|reason| format!(" ({reason})")));
        let agent = cell((!status.agent.is_empty()).then(|| format!("{}   ", text::line(&status.agent))));
        tree += &format!("{indent}{branch} {agent}{}{reason}   {}\n", status.phase, child.reference());
        tree += &Box::pin(sub_agents(client, child, &format!("{indent}{below}"))).await?;
    }
    Ok(tree)
}
