//! A run as clients see it, and as its own command does.

use ax_core::manifest::to_yaml;
use ax_core::resource::{API_VERSION, Kind, Metadata, Name};
use ax_core::summary::RunDocument;
use ax_store::Record;
use serde_json::json;

use crate::run::Log;

/// The longest `NAME=VALUE` with which Linux starts a program.
const LONGEST_VARIABLE: usize = (128 << 10) - 1;

pub fn document(record: &Record) -> RunDocument {
    let (Name { atespace, kind, name }, summary) = (record.name.clone(), &record.summary);
    let metadata = Metadata {
        name,
        atespace,
        creation_timestamp: Some(summary.created),
        uid: Some(record.id),
        tags: summary.tags.clone(),
    };
    let mut status = summary.status.clone();
    if let Some(schedule) = &mut status.schedule {
        schedule.next_at = summary.next_occurrence();
    }
    RunDocument { api_version: API_VERSION.into(), kind, metadata, spec: summary.spec.clone(), status }
}

pub fn task_yaml(log: &Log) -> Option<String> {
    (log.summary.kind == Kind::Task && !log.summary.is_build_step()).then(|| to_yaml(&json!(document(&log.record()))))
}

pub fn workspaces_yaml(log: &Log) -> Option<String> {
    let documents: Vec<String> = log.workspaces.iter().map(|workspace| to_yaml(&json!(workspace))).collect();
    (!documents.is_empty()).then(|| documents.join("---\n"))
}

/// Returns the variables that describe the run. A document that is too long is only at the metadata endpoint.
pub(crate) fn variables(log: &Log) -> impl Iterator<Item = (String, String)> + use<> {
    let occurrence = log.summary.occurrence();
    [
        ("AX_TASK_YAML", task_yaml(log)),
        ("AX_WORKSPACES_YAML", workspaces_yaml(log)),
        ("AX_OCCURRENCE", occurrence.map(|it| it.number.to_string())),
        ("AX_SCHEDULED_AT", occurrence.map(|it| it.scheduled_at.to_string())),
    ]
    .into_iter()
    .filter_map(|(name, yaml)| Some((name.to_owned(), yaml?)))
    .filter(|(name, yaml)| name.len() + yaml.len() < LONGEST_VARIABLE)
}
