//! The list `registry.remote_agents`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{lacking, split_address};
use crate::yaml::Field;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RemoteAgent {
    pub id: String,
    /// Empty where the file gives none, as is `description`.
    pub name: String,
    pub description: String,
    /// `HOST:PORT`.
    pub address: String,
    pub protocol: Protocol,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    /// `ax.AgentService`.
    #[default]
    Axp,
    /// `ax.HarnessService`.
    Harness,
}

pub(super) fn read(list: &Field<'_>) -> Vec<RemoteAgent> {
    let mut tools = HashMap::new();
    list.items().into_iter().filter_map(|entry| read_agent(entry, &mut tools)).collect()
}

/// `tools` has the line of each id so far, under the name that the planner gives its tool.
fn read_agent(mut entry: Field<'_>, tools: &mut HashMap<String, usize>) -> Option<RemoteAgent> {
    lacking::refuse(&mut entry, lacking::REMOTE_AGENT);
    let [id, name, description, address, protocol, metadata] =
        entry.keys(["id", "name", "description", "address", "protocol", "metadata"]);
    for (_, annotation) in metadata.entries() {
        annotation.text();
    }
    let id = read_id(&id, tools);
    let (name, description) = (name.string().unwrap_or_default(), description.string().unwrap_or_default());
    if protocol.text().is_some_and(|name| name.eq_ignore_ascii_case("a2a")) {
        protocol.error(format_args!("is \"a2a\", a protocol of Google's AX; {}", lacking::A2A));
        return None;
    }
    let protocol = protocol.choice(&[("axp", Protocol::Axp), ("harness", Protocol::Harness)]).unwrap_or_default();
    let address = address.required().parse(r#""HOST:PORT" of a gRPC server without TLS"#, dial_address);
    Some(RemoteAgent { id: id?, name, description, address: address?, protocol })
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

/// Also takes the other ways in which gRPC clients spell a plain TCP target.
fn dial_address(target: &str) -> Option<String> {
    let bare = ["dns:///", "passthrough:///", "http://"].iter().find_map(|scheme| target.strip_prefix(scheme));
    let (host, port) = split_address(bare.unwrap_or(target)).filter(|(_, port)| *port != 0)?;
    Some(format!("{}:{port}", if host.is_empty() { "localhost" } else { host }))
}
