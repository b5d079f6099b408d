//! Rewrites the spellings of AX's other versions, and of Kubernetes, to the native ones.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ax_core::id::Atespace;
use ax_core::manifest::SECRET_NAMESPACES;
use ax_core::resource::Kind;
use ax_core::spec::WORKSPACE;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::node::{Node, Value};

/// The limit on an `egress` list once it is expanded, counted as hosts times ports times headers.
const MAX_EGRESS_PARTS: usize = 65_536;
const CREDENTIAL_URI_START: &str = "ate-secret://k8s.io/default/";

/// For each Secret that a Gateway names in a `credentialUri`, the Kubernetes namespace that it names with it.
type Namespaces = BTreeMap<String, String>;

/// Makes sure that the document has a `metadata` mapping, and returns its atespace.
pub(super) fn metadata(document: &mut Node<'_>, wanted: Option<&Atespace>) -> Atespace {
    let written = document.within("metadata").and_then(|metadata| {
        rename(metadata, "namespace", "atespace");
        let node = metadata.take("atespace")?;
        Some((node.text()?.parse::<Atespace>().ok()?, node.field))
    });
    let Some((atespace, field)) = written else { return wanted.cloned().unwrap_or_default() };
    if let Some(wanted) = wanted.filter(|wanted| **wanted != atespace) {
        field.error(format_args!("is \"{atespace}\", but -a asks for \"{wanted}\"; remove one of them"));
    }
    atespace
}

pub(super) fn convert(kind: Kind, document: &mut Node<'_>, atespace: &Atespace) {
    if kind == Kind::Secret {
        return secret(document);
    }
    let Some(spec) = document.get("spec") else { return };
    let mut namespaces = Namespaces::new();
    match kind {
        Kind::Task | Kind::Sandbox => task(spec),
        Kind::Workspace => workspace(spec),
        Kind::Gateway => gateway(spec, &mut namespaces),
        _ => model(spec),
    }
    let others: BTreeSet<_> = namespaces.into_values().filter(|namespace| namespace != atespace.as_str()).collect();
    let others = (!others.is_empty()).then(|| spec.leaf(Vec::from_iter(others).join(", ")));
    for (key, value) in [("ax.io/session-id", spec.take("sessionId")), (SECRET_NAMESPACES, others)] {
        if value.is_some()
            && let Some(annotations) = document.get("metadata").and_then(|metadata| metadata.within("annotations"))
        {
            annotations.put(key, value);
        }
    }
}

pub(super) fn task(spec: &mut Node<'_>) {
    profile(spec);
    drop_if_empty(spec, "gateway");
    if let Some(commands) = spec.get("commands")
        && let Some(program) = commands.items().first()
        && program.text().is_some_and(|text| text.contains(' ') && !text.starts_with('/'))
    {
        program.field.error("is a program, not a line for a shell; write [sh, -c, \"…\"], or split it into arguments");
    }
    rename(spec, "commands", "command");
    drop_if_empty(spec, "workspace");
    if let Some(mut binding) = spec.take("workspace") {
        if binding.get("path").is_none() {
            binding.put("path", Some(binding.leaf(WORKSPACE)));
        }
        if matches!(binding.value, Value::Map(_)) {
            spec.put("workspaces", Some(binding.with(Value::List(vec![binding.clone()]))));
        }
    }
    spec.get("workspaces").map(Node::items).unwrap_or_default().iter_mut().for_each(repositories);
}

fn repositories(owner: &mut Node<'_>) {
    for repo in owner.get("git").map(Node::items).unwrap_or_default() {
        rename(repo, "ref", "branch");
    }
}

fn workspace(spec: &mut Node<'_>) {
    profile(spec);
    for key in ["git", "files", "skills"] {
        let node = spec.get("setup").and_then(|setup| setup.take(key));
        spec.put(key, node);
    }
    repositories(spec);
    if let Some(mcp) = spec.get("mcp").filter(|mcp| matches!(mcp.value, Value::List(_))) {
        *mcp = under("servers", mcp.clone());
    }
}

fn profile(spec: &mut Node<'_>) {
    if let Some(mut profile) = spec.take("profile") {
        spec.put("image", profile.take("image"));
        spec.put("resources", profile.take("resources"));
    }
}

fn model(spec: &mut Node<'_>) {
    drop_if_empty(spec, "secretKey");
    rename(spec, "secretKeyRef", "secretKey");
    let oldest = spec.take("apiKey").and_then(|mut key| key.take("secretKeyRef"));
    spec.put("secretKey", oldest);
    if let Some(both) = spec.get("secretKey").filter(|key| key.text().is_some()) {
        both.value = Value::Map(vec![("name", both.clone()), ("key", both.clone())]);
    }
}

/// Decodes `data` into `stringData`. As in Kubernetes, a key in `stringData` takes precedence.
fn secret(document: &mut Node<'_>) {
    let Some(Node { value: Value::Map(data), .. }) = document.take("data") else { return };
    let Some(Node { value: Value::Map(values), .. }) = document.within("stringData") else { return };
    let plain: HashSet<_> = values.iter().map(|(key, _)| *key).collect();
    for (key, node) in data.into_iter().filter(|(key, _)| !plain.contains(key)) {
        let encoded: String = node.text().unwrap_or_default().split_whitespace().collect();
        match BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok()) {
            Some(text) => values.push((key, node.leaf(text))),
            None => node.field.error("is not the base64 of UTF-8 text; put a plain value under stringData"),
        }
    }
}

/// Expands an `egress` list into one rule for each host and port.
fn gateway(spec: &mut Node<'_>, namespaces: &mut Namespaces) {
    let Some(egress) = spec.get("egress").filter(|egress| matches!(egress.value, Value::List(_))) else { return };
    let (mut hosts, mut parts) = (Vec::new(), 0);
    for entry in egress.items() {
        let mut rules: Vec<_> = [("http", Some(80)), ("https", Some(443)), ("tlsPassthrough", None)]
            .into_iter()
            .filter_map(|(key, port)| Some((entry.take(key)?, port)))
            .collect();
        let [(rule, usual_port)] = &mut rules[..] else {
            entry.field.error("must have exactly one of http, https and tlsPassthrough");
            continue;
        };
        let ports = ports(rule, *usual_port);
        let mut headers = rule.take("effects").and_then(|mut effects| effects.take("replaceHeaders"));
        let count = headers.as_mut().map_or(0, |headers| {
            headers.items().iter_mut().for_each(|header| credential(header, namespaces));
            headers.items().len()
        });
        let names = rule.take("hostnames").map(|mut names| names.items().to_vec()).unwrap_or_default();
        if names.is_empty() {
            rule.field.error("needs hostnames");
        }
        parts += names.len() * ports.len() * (1 + count);
        if parts > MAX_EGRESS_PARTS {
            return drop_with_error(spec, "egress", "has too many hosts and ports; split the Gateway");
        }
        for (name, port) in names.iter().flat_map(|name| ports.iter().map(move |port| (name, port))) {
            let mut host = name.with(Value::Map(vec![("host", name.clone()), ("port", port.clone())]));
            host.put("headers", headers.clone());
            hosts.push(host);
        }
    }
    *egress = under("allowlist", under("hosts", egress.with(Value::List(hosts))));
}

fn ports<'a>(rule: &mut Node<'a>, usual: Option<u16>) -> Vec<Node<'a>> {
    let mut ports = rule.take("ports").unwrap_or_else(|| rule.with(Value::Invalid));
    let numbers = ports.take("numbers").map(|mut numbers| numbers.items().to_vec()).unwrap_or_default();
    for zero in numbers.iter().filter(|number| number.json() == 0) {
        zero.field.error("cannot be 0; for any port, write \"all: {}\" in place of numbers");
    }
    match (ports.take("all"), numbers.is_empty(), usual) {
        (Some(all), true, _) => return vec![all.leaf(0)],
        (None, true, Some(usual)) => return vec![rule.leaf(usual)],
        (Some(all), false, _) => all.field.error("and numbers exclude each other; keep one"),
        (None, true, None) => rule.field.error("needs ports"),
        (None, false, _) => {}
    }
    numbers
}

/// Whatever namespace the URI has, the Secret is the one of that name in the Gateway's own atespace.
fn credential(header: &mut Node<'_>, namespaces: &mut Namespaces) {
    rename(header, "header", "name");
    let Some(uri) = header.take("credentialUri") else { return };
    let path = uri.text().and_then(|uri| uri.strip_prefix(CREDENTIAL_URI_START)).unwrap_or_default();
    let value = match path.split('/').collect::<Vec<_>>()[..] {
        [namespace, name, key] if namespace.parse::<Atespace>().is_ok() => {
            let first = namespaces.entry(name.into()).or_insert_with(|| namespace.into());
            if first.as_str() != namespace {
                uri.field.error(format_args!(
                    "names a Secret {name:?} in {namespace:?}, and another URI names one in {first:?}; a Gateway uses \
                     the Secrets of its own atespace, so give the two different names"
                ));
            }
            Value::Map(vec![("name", uri.leaf(name)), ("key", uri.leaf(key))])
        }
        _ => {
            uri.field.error(format_args!("must be {CREDENTIAL_URI_START}NAMESPACE/SECRET/KEY"));
            // This placeholder keeps the header from also being reported for having no secret.
            Value::Map(vec![("name", uri.with(Value::Invalid)), ("key", uri.with(Value::Invalid))])
        }
    };
    header.put("secretKeyRef", Some(uri.with(value)));
}

fn rename<'a>(map: &mut Node<'a>, from: &str, to: &'a str) {
    let node = map.take(from);
    map.put(to, node);
}

fn under<'a>(key: &'a str, node: Node<'a>) -> Node<'a> {
    Node { field: node.field.clone(), value: Value::Map(vec![(key, node)]) }
}

/// Removes an empty mapping, because AX treats a reference with no name as absent.
fn drop_if_empty(map: &mut Node<'_>, key: &str) {
    if map.get(key).is_some_and(|node| matches!(&node.value, Value::Map(members) if members.is_empty())) {
        map.take(key);
    }
}

fn drop_with_error(map: &mut Node<'_>, key: &str, message: &str) {
    if let Some(node) = map.take(key) {
        node.field.error(message);
    }
}
