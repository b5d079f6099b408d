//! Converts the orchestrator's messages to and from manifests. A message's JSON form is a manifest, except for the keys
//! in `more`.

#[cfg(test)]
mod tests;

use std::cell::OnceCell;

use ax_config::manifest::from_json;
use ax_core::id::ParseError;
use ax_core::manifest::Manifest;
use ax_core::resource::Kind;
use ax_core::summary::RunDocument;
use ax_proto::orchestrator::{Gateway, Model, Task, Workspace};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor};
use serde_json::{Map, Value, json};

use crate::POOL;

const MORE: &str = "more";

/// A message of the orchestrator that stands for a manifest.
pub trait ManifestMessage: Message + Default {
    const KIND: Kind;

    /// Reads the message by the same rules as a manifest's file, and drops its status.
    fn to_manifest(&self) -> Result<Manifest, ParseError> {
        to_manifest(Self::KIND, self)
    }

    fn from_manifest(manifest: &Manifest) -> Result<Self, ParseError> {
        to_message(Self::KIND, json!(manifest))
    }
}

impl ManifestMessage for Task {
    const KIND: Kind = Kind::Task;
}

impl ManifestMessage for Workspace {
    const KIND: Kind = Kind::Workspace;
}

impl ManifestMessage for Gateway {
    const KIND: Kind = Kind::Gateway;
}

impl ManifestMessage for Model {
    const KIND: Kind = Kind::Model;
}

/// Returns the message for a Task's run, with its status. The server fills in `status.worker_ip`.
pub fn task(run: &RunDocument) -> Result<Task, ParseError> {
    let (name, usage) = (&run.metadata.name, run.status.usage);
    let created = run.metadata.creation_timestamp.map_or(0, |time| time.as_second());
    let fit = |count: u64| i32::try_from(count).unwrap_or(i32::MAX);
    let mut document = json!(run);
    let status = &mut document["status"];
    status["id"] = format!("task-{name}-{created}").into();
    status["actor"] = name.as_str().into();
    status["usage"] =
        json!({"promptTokens": fit(usage.prompt_tokens), "completionTokens": fit(usage.completion_tokens)});
    to_message(Kind::Task, document)
}

fn to_manifest(kind: Kind, message: &impl Message) -> Result<Manifest, ParseError> {
    let descriptor = descriptor(kind);
    let mut dynamic = DynamicMessage::new(descriptor.clone());
    dynamic.transcode_from(message).map_err(|error| invalid(kind, error))?;
    // The RPC determines the kind, and AX reads neither `api_version` nor `kind`.
    for field in ["api_version", "kind", "status"] {
        dynamic.clear_field_by_name(field);
    }
    let mut document = serde_json::to_value(&dynamic).map_err(|error| invalid(kind, error))?;
    let twice = OnceCell::new();
    each_message(&mut document, &descriptor, &|object, _| {
        if let Some(Value::Object(more)) = object.shift_remove(MORE) {
            for (key, value) in more {
                if object.insert(key.clone(), value.clone()).is_some_and(|own| own != value) {
                    twice.get_or_init(|| key);
                }
            }
        }
    });
    if let Some(key) = twice.get() {
        return Err(invalid(kind, format_args!("{key:?} is set both as a field and in `more`; drop one of them")));
    }
    document["kind"] = json!(kind);
    from_json(&document.to_string())
}

fn to_message<M: Message + Default>(kind: Kind, mut document: Value) -> Result<M, ParseError> {
    if document["kind"] != json!(kind) {
        return Err(ParseError(format!("a {} is not a {kind}", document["kind"])));
    }
    let descriptor = descriptor(kind);
    each_message(&mut document, &descriptor, &|object, descriptor| {
        let (own, more): (Map<_, _>, Map<_, _>) =
            std::mem::take(object).into_iter().partition(|(key, _)| descriptor.get_field_by_json_name(key).is_some());
        *object = own;
        if !more.is_empty() {
            object.insert(MORE.into(), more.into());
        }
    });
    let dynamic = DynamicMessage::deserialize(descriptor, document).map_err(|error| invalid(kind, error))?;
    dynamic.transcode_to().map_err(|error| invalid(kind, error))
}

/// Visits the objects in `value` that are messages of this package, and not those that are maps or `Struct`s.
fn each_message(
    value: &mut Value,
    message: &MessageDescriptor,
    visit: &impl Fn(&mut Map<String, Value>, &MessageDescriptor),
) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_message(item, message, visit)),
        Value::Object(object) if message.package_name() == "ax.v1alpha1" && !message.is_map_entry() => {
            for field in message.fields() {
                if let (Some(value), Some(message)) = (object.get_mut(field.json_name()), field.kind().as_message()) {
                    each_message(value, message, visit);
                }
            }
            visit(object, message);
        }
        _ => {}
    }
}

fn descriptor(kind: Kind) -> MessageDescriptor {
    POOL.get_message_by_name(&format!("ax.v1alpha1.{kind:?}")).expect("only kinds with a message are converted")
}

fn invalid(kind: Kind, error: impl std::fmt::Display) -> ParseError {
    ParseError(format!("the {kind} is not valid: {error}"))
}
