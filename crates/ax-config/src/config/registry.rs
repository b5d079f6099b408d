//! The list `registry.remote_agents`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ax_core::resource::Kind;

use super::access::{Access, Scheme, web_url};
use super::{is_private_url, split_address};
use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RemoteAgent {
    pub id: String,
    /// This and `description` are empty if the file does not set them.
    pub name: String,
    pub description: String,
    /// `HOST:PORT`, `https://HOST[:PORT]` or, for A2A, any URL.
    pub address: String,
    /// The Task that serves this agent, in the conversation's atespace. `address` is then `task/NAME`.
    pub task: Option<String>,
    pub protocol: Protocol,
    /// This and `stateless` apply only to A2A agents.
    pub access: Access,
    /// Whether the agent gets the whole history in every turn.
    pub stateless: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    /// `ax.AgentService`.
    #[default]
    Axp,
    /// `ax.HarnessService`.
    Harness,
    A2a,
}

pub(super) fn read(list: &Field<'_>) -> Vec<RemoteAgent> {
    let mut tools = HashMap::new();
    list.items().into_iter().filter_map(|entry| read_agent(entry, &mut tools)).collect()
}

/// Reads one agent. `tools` maps the tool name of each earlier agent to the line of its id, to detect duplicates.
fn read_agent(entry: Field<'_>, tools: &mut HashMap<String, usize>) -> Option<RemoteAgent> {
    let [id, name, description, address, protocol, metadata, auth, headers, a2a] =
        entry.keys(["id", "name", "description", "address", "protocol", "metadata", "auth", "headers", "a2a"]);
    for (_, annotation) in metadata.entries() {
        annotation.text();
    }
    let id = read_id(&id, tools);
    let (name, description) = (name.string().unwrap_or_default(), description.string().unwrap_or_default());
    let protocols = [("axp", Protocol::Axp), ("harness", Protocol::Harness), ("a2a", Protocol::A2a)];
    let protocol = protocol.choice(&protocols).unwrap_or_default();
    if protocol != Protocol::A2a {
        for field in [auth, headers, a2a].iter().filter(|field| !field.is_off()) {
            field.error(r#"is only for an agent with "protocol: a2a"; remove it"#);
        }
        let what = r#""HOST:PORT" of a gRPC server without TLS, "https://HOST[:PORT]" of one with it, or "task/NAME""#;
        let (address, task) = address.required().parse(what, |text| match text.strip_prefix("task/") {
            Some(task) => Kind::Task.check_name(task).ok().map(|()| (text.into(), Some(task.into()))),
            None if text.starts_with("https://") => {
                let origin = text.trim_end_matches('/');
                Some((web_url(origin).filter(|_| origin.matches('/').count() == 2)?, None))
            }
            None => Some((dial_address(text)?, None)),
        })?;
        return Some(RemoteAgent { id: id?, name, description, address, task, protocol, ..RemoteAgent::default() });
    }
    let access = Access::read(&auth, &headers, &[("bearer", Scheme::Bearer), ("api_key", Scheme::ApiKey)]);
    let [stateless] = a2a.keys(["stateless"]);
    let stateless = stateless.flag().unwrap_or(false);
    let (field, has_credentials) = (address.required(), access.variables().next().is_some());
    let address = field.parse("an http:// or https:// URL without a password", |text| {
        let url = if text.contains("://") { text.into() } else { format!("http://{text}") };
        if has_credentials && url != text && !is_private_url(&url) {
            field.error("names no scheme, so its credentials would cross the network unencrypted; start it with https://, or with http:// if that is meant");
        }
        web_url(&url).filter(|_| !text.starts_with("task/"))
    });
    Some(RemoteAgent { id: id?, name, description, address: address?, task: None, protocol, access, stateless })
}

fn read_id(field: &Field<'_>, tools: &mut HashMap<String, usize>) -> Option<String> {
    let id = field.required().parse(r#"made of letters, digits, "_" and "-""#, |id| {
        id.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-')).then_some(id)
    })?;
    if id.starts_with("__") || id.eq_ignore_ascii_case("gemini") || id == "bash" {
        field.error(format_args!(
            r#"cannot be {id:?}: "gemini", "bash" and ids that start with "__" are built in; choose another"#
        ));
    }
    match tools.entry(id.replace('-', "_")) {
        Entry::Vacant(free) => drop(free.insert(field.position().line)),
        Entry::Occupied(first) => field.error(format_args!(
            r#"{id:?} repeats the id on line {} ("-" and "_" count as the same); choose another"#,
            first.get()
        )),
    }
    Some(id.into())
}

/// Parses a plain TCP target into `HOST:PORT`. It accepts the schemes that gRPC clients use for one.
fn dial_address(target: &str) -> Option<String> {
    let bare = ["dns:///", "passthrough:///", "http://"].iter().find_map(|scheme| target.strip_prefix(scheme));
    let (host, port) = split_address(bare.unwrap_or(target)).filter(|(_, port)| *port != 0)?;
    Some(format!("{}:{port}", if host.is_empty() { "localhost" } else { host }))
}
