//! Reads a manifest of the kind `Batch`. It names files of the client's, so only `ax apply` takes it.

use std::path::{Path, PathBuf};

use ax_core::id::Atespace;
use ax_core::quantity::Span;
use ax_core::resource::{Kind, Metadata, Name};
use serde::Deserialize;

use super::node::Node;
use super::{Location, keys, spellings};
use crate::yaml::Field;

#[derive(Debug, Clone, PartialEq)]
pub struct BatchManifest {
    pub metadata: Metadata,
    pub spec: BatchSpec,
    /// The folder that its relative paths start from.
    pub folder: PathBuf,
    pub location: Location,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BatchSpec {
    pub each: PathBuf,
    pub id: Option<String>,
    pub show: Vec<String>,
    pub attempts: Option<u32>,
    pub parallel: Option<u32>,
    pub dir: String,
    pub verify: Option<Verify>,
    /// A Task's spec, whose values may have `{{field}}`. [`super::template`] reads it once those are filled in.
    pub template: serde_json::Value,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Verify {
    pub command: String,
    pub timeout: Option<Span>,
    pub copies: Vec<VerifyCopy>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VerifyCopy {
    pub path: String,
    pub to: String,
}

impl BatchManifest {
    /// Clients see a batch as a Task.
    pub fn name(&self) -> Name {
        Name { atespace: self.metadata.atespace.clone(), kind: Kind::Task, name: self.metadata.name.clone() }
    }
}

pub(super) fn read(
    document: &Field<'_>,
    atespace: Option<&Atespace>,
    folder: Option<&Path>,
    location: Location,
) -> Option<BatchManifest> {
    let mut document = document.clone();
    document.take("kind");
    let mut node = Node::mapping(document, keys::BATCH, folder);
    let atespace = spellings::metadata(&mut node, atespace);
    let (mut json, field) = (node.json(), &node.field);
    let metadata = serde_json::from_value(json["metadata"].take()).map_err(|error| field.error(error)).ok()?;
    let spec: Option<BatchSpec> =
        serde_json::from_value(json["spec"].take()).map_err(|error| field.error(error)).ok()?;
    let (metadata, spec) = (Metadata { atespace, ..metadata }, spec.unwrap_or_default());
    let verify = spec.verify.as_ref();
    let is_whole = |copy: &VerifyCopy| !copy.path.is_empty() && copy.to.starts_with('/');
    let problems = [
        (
            Kind::Task.check_name(&metadata.name).is_err(),
            "metadata.name: use 1 to 63 lower-case letters, digits and inner hyphens",
        ),
        (!metadata.tags.annotations.is_empty(), "metadata.annotations: a batch has none; use labels"),
        (spec.each.as_os_str().is_empty(), "spec.each: name the file of cases"),
        (!spec.template.is_object(), "spec.template: give the spec of each case's Task"),
        (spec.attempts == Some(0) || spec.parallel == Some(0), "spec.attempts and spec.parallel must be above zero"),
        (verify.is_some_and(|verify| verify.command.is_empty()), "spec.verify.command: give a line for the shell"),
        (
            verify.is_some_and(|verify| !verify.copies.iter().all(is_whole)),
            "spec.verify.copies: each needs a path, and an absolute path as `to`",
        ),
    ];
    problems.into_iter().filter(|(is_wrong, _)| *is_wrong).for_each(|(_, problem)| field.report(problem));
    Some(BatchManifest { metadata, spec, folder: folder.unwrap_or(Path::new("")).into(), location })
}
