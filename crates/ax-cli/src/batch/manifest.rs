//! A batch that a manifest describes.

use std::path::Path;

use anyhow::Result;
use ax_config::manifest::{self, BatchManifest};
use ax_proto::v1::CreateTaskRequest;
use serde_json::Value;

use super::submit::Checked;
use super::{Definition, Record, Sandbox, VerifierFlags, fields};
use crate::client::{Client, Document};
use crate::upload::Consent;

/// Reads the manifest's data set, and checks the Task of each case.
pub(crate) fn check(batch: &BatchManifest) -> Result<Checked> {
    let (spec, base) = (&batch.spec, &batch.folder);
    let mut names = Vec::from_iter(fields::names(&spec.dir).map(String::from));
    each_text(&mut spec.template.clone(), "", &mut |_, text| {
        names.extend(fields::names(text).map(String::from));
        Ok(())
    })?;
    let verifier = spec.verify.as_ref().map(|verify| VerifierFlags {
        verify: Some(verify.command.clone()),
        verify_copy: verify.copies.iter().map(|copy| (copy.path.clone(), copy.to.clone())).collect(),
        verify_timeout: verify.timeout.clone(),
    });
    let definition = Definition {
        each: spec.each.clone(),
        base: base.clone(),
        id: spec.id.clone(),
        show: spec.show.clone(),
        attempts: spec.attempts.unwrap_or(1),
        parallel: spec.parallel.unwrap_or(8),
        verifier: verifier.unwrap_or_default(),
        fields: names,
    };
    definition.check(|record| {
        let (mut template, mut dir) = (spec.template.clone(), base.join(&spec.dir));
        if let Some(record) = record {
            each_text(&mut template, "", &mut |key, text| fill(key, text, record, base).map(|filled| *text = filled))?;
            dir = fields::fill_path(&spec.dir, record, base, &[])?;
        }
        Ok(Sandbox {
            spec: manifest::template(&template.to_string(), base)?,
            labels: batch.metadata.tags.labels.clone(),
            dir: (!spec.dir.is_empty()).then_some(dir),
        })
    })
}

pub(crate) async fn start(client: &Client, batch: &BatchManifest, checked: Checked) -> Result<Document> {
    if checked.first.spec.model_resource().is_some() {
        client.add_model_keys().await?;
    }
    let (atespace, name) = (batch.metadata.atespace.to_string(), batch.metadata.name.clone());
    let task = CreateTaskRequest { atespace, name, ..CreateTaskRequest::default() };
    checked.upload(client, task, Consent::ANY_SIZE, |_| {}).await?.await
}

/// Visits each text that may have fields, with its keys, such as `.mounts.path`.
fn each_text(value: &mut Value, keys: &str, visit: &mut dyn FnMut(&str, &mut String) -> Result<()>) -> Result<()> {
    match value {
        _ if matches!(keys, ".command" | ".commands") => Ok(()),
        Value::String(text) if fields::has_any(text) => visit(keys, text),
        Value::Array(items) => items.iter_mut().try_for_each(|item| each_text(item, keys, visit)),
        Value::Object(members) => {
            members.iter_mut().try_for_each(|(key, member)| each_text(member, &format!("{keys}.{key}"), visit))
        }
        _ => Ok(()),
    }
}

fn fill(keys: &str, text: &str, record: &Record, base: &Path) -> Result<String> {
    match keys {
        ".mounts.path" | ".copies.path" => Ok(fields::fill_path(text, record, base, &[])?.to_string_lossy().into()),
        ".workspaces.git.repo" | ".workspace.git.repo" => fields::fill_repository(text, record, base),
        ".image" | ".profile.image" => fields::fill_image(text, record),
        _ => fields::fill(text, record, &[]),
    }
}
