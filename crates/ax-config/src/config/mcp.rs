//! The list `mcp.servers`.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use ax_core::egress::Rule;
use ax_core::manifest::{Ask, ToolApproval};
use ax_core::spec::{Limits, Mount, Profile, Resources, Variable, anchor_image};

use super::access::{Access, Scheme, variable, web_url};
use super::{gateway_reference, host_path};
use crate::yaml::Field;

const TIMEOUT: Duration = Duration::from_secs(120);
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq)]
pub struct McpServer {
    pub name: String,
    pub transport: Transport,
    pub approval: ToolApproval,
    /// The time limit of one tool call.
    pub timeout: Duration,
    /// The time limit for starting the server and for listing its tools.
    pub start_timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Transport {
    Http { endpoint: String, access: Access },
    Stdio(Box<Program>),
}

/// An MCP server that ax runs itself, and the settings of its sandbox.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Program {
    pub argv: Vec<String>,
    pub profile: Profile,
    /// The variables to pass on from the owner's environment.
    pub env_from: Vec<String>,
    pub workspace: Sharing,
}

/// The access that a program has to the conversation's workspace.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    None,
    Read,
    Write,
}

impl McpServer {
    pub fn new(name: String, transport: Transport, approval: ToolApproval) -> Self {
        Self { name, transport, approval, timeout: TIMEOUT, start_timeout: START_TIMEOUT }
    }

    pub fn variables(&self) -> Vec<&str> {
        match &self.transport {
            Transport::Http { access, .. } => access.variables().collect(),
            Transport::Stdio(program) => program.env_from.iter().map(String::as_str).collect(),
        }
    }
}

pub(super) fn read(section: &Field<'_>, folder: &Path) -> Vec<McpServer> {
    let ([servers], mut names) = (section.keys(["servers"]), HashSet::new());
    servers.items().iter().filter_map(|entry| read_server(entry, folder, &mut names)).collect()
}

fn read_server(entry: &Field<'_>, folder: &Path, names: &mut HashSet<String>) -> Option<McpServer> {
    #[rustfmt::skip]
    let [name, approval, tool_approval, timeout, start_timeout, endpoint, auth, headers, program @ ..] = entry.keys([
        "name", "approval", "tool_approval", "timeout", "start_timeout", "endpoint", "auth", "headers",
        "command", "args", "image", "mounts", "workspace", "env", "env_from", "allow", "gateway", "memory",
    ]);
    let own_name = name.required().string();
    if own_name.clone().is_some_and(|own| !names.insert(own)) {
        name.error("is also that of an earlier server; choose another");
    }
    let ask = |field: &Field<'_>| field.choice(&[("always", Ask::Always), ("never", Ask::Never)]);
    let tools = tool_approval.entries().into_iter().filter_map(|(tool, field)| Some((tool.into(), ask(&field)?)));
    let approval = ToolApproval { default: ask(&approval).unwrap_or_default(), tools: tools.collect() };
    let [timeout, start_timeout] = [(timeout, TIMEOUT), (start_timeout, START_TIMEOUT)]
        .map(|(field, default)| field.duration().filter(|time| !time.is_zero()).unwrap_or(default));
    let refuse = |fields: &[Field<'_>], kind: &str| {
        let unused = fields.iter().filter(|field| field.is_set());
        unused.for_each(|field| field.error(format_args!("is not for a server {kind} an endpoint; remove it")));
    };
    let transport = if endpoint.is_set() {
        refuse(&program, "with");
        let access = Access::read(&auth, &headers, &[("bearer", Scheme::Bearer)]);
        let endpoint = endpoint.required().parse("an http:// or https:// URL without a password", web_url)?;
        Transport::Http { endpoint, access }
    } else {
        refuse(&[auth, headers], "without");
        Transport::Stdio(Box::new(read_program(program, folder)))
    };
    Some(McpServer { name: own_name?, transport, approval, timeout, start_timeout })
}

fn read_program(fields: [Field<'_>; 10], folder: &Path) -> Program {
    let [command, args, image, mounts, workspace, env, env_from, allow, gateway, memory] = fields;
    let program = command.string();
    if program.is_none() {
        command.error("is required, unless the server has an endpoint");
    }
    let args = args.items().into_iter().filter_map(|word| word.text().map(String::from));
    let pair = |(name, value): (&str, Field<'_>)| Some(Variable { name: name.into(), value: value.text()?.into() });
    let limits = Limits { memory: memory.parse("a size such as 512Mi", |text| text.parse().ok()), ..Limits::default() };
    let profile = Profile {
        image: anchor_image(&image.string().unwrap_or_default(), folder),
        mounts: mounts.items().iter().filter_map(|path| host_path(path, folder)).map(|path| Mount { path }).collect(),
        env: env.entries().into_iter().filter_map(pair).collect(),
        allow: allow.items().iter().filter_map(rule).collect(),
        gateway: gateway_reference(&gateway),
        resources: Resources { limits, ..Resources::default() },
        ..Profile::default()
    };
    let sharing = [("none", Sharing::None), ("read", Sharing::Read), ("write", Sharing::Write)];
    Program {
        argv: program.into_iter().chain(args).collect(),
        profile,
        env_from: env_from.items().iter().filter_map(variable).collect(),
        workspace: workspace.choice(&sharing).unwrap_or_default(),
    }
}

/// Reads an item of an `allow` list.
pub(super) fn rule(field: &Field<'_>) -> Option<String> {
    field.parse("HOST or HOST:PORT", |text| text.parse::<Rule>().ok().map(|_| text.into()))
}
