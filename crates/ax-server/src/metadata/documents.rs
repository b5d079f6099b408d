//! A Task and its Workspaces as YAML, for its variables and for the endpoint.

use ax_core::manifest::to_yaml;
use ax_core::resource::Kind;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::Inside;
use crate::error::{Error, Result};
use crate::requests;
use crate::run::Log;

/// Linux refuses to start a program that has a longer `NAME=VALUE`.
const LONGEST_VARIABLE: usize = (128 << 10) - 1;

fn task_yaml(log: &Log) -> Option<String> {
    (log.summary.kind == Kind::Task).then(|| to_yaml(&json!(requests::document(&log.record()))))
}

fn workspaces_yaml(log: &Log) -> Option<String> {
    let documents: Vec<String> = log.workspaces.iter().map(|workspace| to_yaml(&json!(workspace))).collect();
    (!documents.is_empty()).then(|| documents.join("---\n"))
}

/// A document that is too long for a variable is left to the endpoint.
pub(crate) fn variables(log: &Log) -> impl Iterator<Item = (String, String)> + use<> {
    [("AX_TASK_YAML", task_yaml(log)), ("AX_WORKSPACES_YAML", workspaces_yaml(log))]
        .into_iter()
        .filter_map(|(name, yaml)| Some((name.to_owned(), yaml?)))
        .filter(|(name, yaml)| name.len() + yaml.len() < LONGEST_VARIABLE)
}

pub(super) async fn task(Inside(run): Inside) -> Result<Response> {
    answer(task_yaml(&run.lock().await?), "this sandbox is a conversation's, and has no Task")
}

pub(super) async fn workspaces(Inside(run): Inside) -> Result<Response> {
    answer(workspaces_yaml(&run.lock().await?), "no Workspace is bound")
}

fn answer(yaml: Option<String>, otherwise: &str) -> Result<Response> {
    let yaml = yaml.ok_or_else(|| Error::NotFound(otherwise.into()))?;
    Ok(([(CONTENT_TYPE, "application/yaml")], yaml).into_response())
}
