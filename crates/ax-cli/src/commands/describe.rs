//! `ax describe`.

use anyhow::Result;
use ax_core::manifest::{Approval, Body, HostRule, McpServer, Registry};
use ax_core::resource::{Kind, RunDocument};
use ax_core::spec::TaskSpec;
use ax_core::summary::Status;
use ax_proto::v1::ListRequest;

use crate::client::{Client, Document};
use crate::exit::{self, Code};
use crate::output::{self, Structured};
use crate::reference::Many;
use crate::text;
use crate::view::columns::{self, cell, dollars, labels};
use crate::view::table::{self, Table};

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
struct Sheet(String);

impl Sheet {
    /// An empty value is left out.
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
    let (mut sheet, metadata) = (Sheet::default(), &document.metadata);
    sheet.field("Name", &metadata.name);
    sheet.field("Atespace", &metadata.atespace);
    sheet.field("Labels", labels(&metadata.tags.labels));
    sheet.field("Annotations", labels(&metadata.tags.annotations));
    sheet.field("Created", time(metadata.creation_timestamp));
    if document.kind.is_run() {
        let RunDocument { spec, mut status, .. } = document.run()?;
        if let Some(asked) = &mut status.pending_approval {
            asked.action = crate::view::approval::in_full(client, &document.pinned(), asked, usize::MAX).await?;
        }
        status_fields(&mut sheet, &status);
        sheet.field("Last Seq", document.last_seq);
        spec_fields(&mut sheet, &spec);
        status_sections(&mut sheet, &status);
        if status.children > 0 {
            sheet.section("Children", &sub_agents(client, document, "  ").await?);
        }
    } else {
        resource_fields(&mut sheet, document.manifest()?.body);
        let status: Option<Status> = serde_json::from_value(document.value()?["status"].take())?;
        status_sections(&mut sheet, &status.unwrap_or_default());
    }
    if document.kind == Kind::Conversation {
        sheet.section("Sub-agents", &sub_agents(client, document, "  ").await?);
    }
    if document.kind == Kind::Workspace {
        sheet.section("Preparation", &steps(client, document).await?);
    }
    Ok(sheet.0)
}

async fn steps(client: &Client, workspace: &Document) -> Result<String> {
    let (workspace, selector) = (workspace.pinned(), ax_core::prepare::LABEL.into());
    let list = ListRequest { atespace: workspace.atespace, parent_uid: workspace.uid, selector, ..Default::default() };
    let mut rows = vec![table::row(&["  STEP", "PHASE", "REASON", "CREATED"])];
    for kind in [Kind::Task, Kind::Conversation] {
        for step in client.list(ListRequest { kind: kind.to_string(), ..list.clone() }).await? {
            let (status, created) = (step.run()?.status, time(step.metadata.creation_timestamp));
            rows.push(vec![format!("  {}", step.reference()), status.phase.to_string(), cell(status.reason), created]);
        }
    }
    Ok(if rows.len() > 1 { Table::default().render(&rows) } else { String::new() })
}

fn time(time: Option<ax_core::Timestamp>) -> String {
    cell(time.map(|time| format!("{time:.0}")))
}

fn status_fields(sheet: &mut Sheet, status: &Status) {
    sheet.field("Phase", status.phase);
    sheet.field("Reason", cell(status.reason));
    if status.pending_approval.is_none() {
        sheet.field("Message", &status.message);
    }
    sheet.field("Worker", &status.worker);
    sheet.field("Exit Code", cell(status.exit_code));
    sheet.field("Started", time(status.started_at));
    sheet.field("Finished", time(status.finished_at));
    sheet.field("Attempts", cell(Some(status.attempts).filter(|&attempts| attempts > 1)));
    sheet.field("Agent", &status.agent);
    sheet.field("Model", cell(status.model.as_ref()));
    if status.usage != Default::default() {
        let usage = status.usage;
        sheet.field("Tokens", format!("{} prompt, {} completion", usage.prompt_tokens, usage.completion_tokens));
    }
    sheet.field("Model Calls", cell(Some(status.model_calls).filter(|calls| *calls > 0)));
    sheet.field("Cost", dollars(status.own_spend()));
    let children = status.children_spend;
    if children != Default::default() {
        let spent = format!("{} calls, {} tokens {}", children.model_calls, children.tokens(), dollars(children));
        sheet.field("Children Spent", spent.trim_end());
    }
    sheet.field("Budget Of", cell(status.shares_budget_with.as_ref().map(|holder| &holder.name)));
    sheet.field("Parent", &status.parent);
    sheet.field("Forked From", cell(status.forked_from.as_ref().map(|fork| format!("{} at {}", fork.name, fork.seq))));
}

fn spec_fields(sheet: &mut Sheet, spec: &TaskSpec) {
    let (profile, resources) = (&spec.profile, &spec.profile.resources);
    sheet.field("Gateway", cell(profile.gateway.as_ref().map(|gateway| &gateway.name)));
    sheet.list(
        "Workspaces",
        spec.workspaces.iter().map(|bound| format!("{} at {}", bound.name, bound.effective_path())),
    );
    sheet.field("Image", &profile.image);
    sheet.field("Command", text::command(&spec.command));
    // Values are left out, since people pass tokens this way.
    sheet.list("Environment", profile.env.iter().map(|variable| variable.name.clone()));
    sheet.list("Mounts", profile.mounts.iter().map(|mount| mount.path.display().to_string()));
    let copies = profile.copies.iter().map(|copy| match copy.text {
        Some(_) => copy.to.clone(),
        None => format!("{} at {}", copy.path.display(), copy.to),
    });
    sheet.list("Copies", copies);
    let amount = |(name, amount): (&str, &Option<_>)| amount.as_ref().map(|amount| format!("{name}={amount}"));
    let (requests, limits) = (&resources.requests, &resources.limits);
    sheet.list("Requests", [("cpu", &requests.cpu), ("memory", &requests.memory)].into_iter().filter_map(amount));
    let limits = [("cpu", &limits.cpu), ("memory", &limits.memory), ("pids", &limits.pids), ("disk", &limits.disk)];
    sheet.list("Limits", limits.into_iter().filter_map(amount));
    sheet.field("Timeout", cell(profile.budget.timeout.as_ref()));
}

fn resource_fields(sheet: &mut Sheet, body: Body) {
    match body {
        Body::Workspace(spec) => {
            let registry = |registry: &Registry| format!("{} {}", registry.provider, registry.query);
            let server = |server: &McpServer| format!("{} ({}{})", server.name, server.endpoint, server.command);
            sheet.field("Local", cell(spec.local.as_ref().map(|local| local.path.display())));
            sheet.field("Snapshot", cell(spec.local.and_then(|local| local.snapshot)));
            sheet.list("Files", spec.files.into_iter().map(|file| file.path));
            sheet.list("Git Repositories", spec.git.into_iter().map(|git| git.repo));
            sheet.list("Setup", spec.setup.commands);
            sheet.field("Setup Gateway", cell(spec.setup.gateway.map(|gateway| gateway.name)));
            sheet.field("Image", spec.image);
            sheet.list("MCP Registries", spec.mcp.registries.iter().map(|one| registry(&one.registry)));
            sheet.list("MCP Servers", spec.mcp.servers.iter().map(server));
            sheet.list("Skill Registries", spec.skills.registries.iter().map(registry));
            sheet.field("Skills Path", spec.skills.path);
        }
        Body::Gateway(spec) => {
            sheet.list("Listeners", spec.listeners.iter().map(columns::listener));
            if !spec.egress.allowlist.hosts.is_empty() {
                let mut rows = vec![table::row(&["  HOST", "METHODS", "PATHS", "HEADERS", "APPROVAL"])];
                rows.extend(spec.egress.allowlist.hosts.iter().map(rule_cells));
                sheet.section("Egress Allowlist", &Table::default().render(&rows));
            }
        }
        Body::Model(spec) => {
            sheet.field("Provider", spec.provider);
            sheet.field("Model", spec.model);
            sheet.field("Base URL", spec.base_url);
            sheet.list("Headers", spec.headers.iter().map(|header| header.name.clone()));
            sheet.list("Parameters", spec.parameters.iter().map(|(key, value)| format!("{key}={value}")));
            sheet.field("Secret Key", cell(spec.secret_key.map(|secret| format!("{}/{}", secret.name, secret.key))));
        }
        Body::Secret(data) => sheet.list("Keys", data.keys),
        Body::Task(_) => {}
    }
}

fn rule_cells(rule: &HostRule) -> Vec<String> {
    let any = |items: &[String]| if items.is_empty() { "*".into() } else { items.join(",") };
    let headers: Vec<_> = rule.headers.iter().map(|header| header.name.as_str()).collect();
    let approval = if rule.approval == Approval::Required { "required" } else { "" };
    vec![format!("  {}", columns::host(rule)), any(&rule.methods), any(&rule.paths), headers.join(","), approval.into()]
}

fn status_sections(sheet: &mut Sheet, status: &Status) {
    if let Some(approval) = &status.pending_approval {
        sheet.section(&format!("Pending Approval {}", text::line(&approval.id)), &text::exact(&approval.action));
    }
    if !status.conditions.is_empty() {
        let mut rows = vec![table::row(&["  TYPE", "STATUS", "REASON", "MESSAGE"])];
        for condition in &status.conditions {
            let kind = format!("  {}", condition.kind);
            rows.push(table::row(&[&kind, &condition.status, &condition.reason, &condition.message]));
        }
        sheet.section("Conditions", &Table::default().render(&rows));
    }
}

async fn sub_agents(client: &Client, parent: &Document, indent: &str) -> Result<String> {
    let parent = parent.pinned();
    let list =
        ListRequest { atespace: parent.atespace, kind: parent.kind, parent_uid: parent.uid, ..Default::default() };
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
