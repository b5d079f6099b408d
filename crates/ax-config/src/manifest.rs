//! Reads manifests as people write them, and finds every mistake in one pass.
//!
//! A document is read by the table of `keys` into a `node` tree that knows its places. `spellings` rewrites that to
//! the native form, and the rules of `ax_core::manifest` are reported at those places.

mod batch;
mod keys;
mod node;
#[cfg(test)]
mod schema;
mod spec;
mod spellings;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use ax_core::id::{Atespace, ParseError};
pub use ax_core::manifest::to_yaml;
use ax_core::manifest::{Manifest, Warning, warnings};
use ax_core::resource::{API_VERSION, Kind, Name};

use crate::yaml::{self, Field, File, Position};
pub use batch::BatchManifest;
use node::Node;
pub use spec::{budget, conversation_spec, copies, task_spec, template};

/// YAML or JSON that holds manifests.
pub struct Source {
    name: String,
    file: File,
    /// The folder that relative host paths start from. Without one they are refused.
    folder: Option<PathBuf>,
}

impl Source {
    /// Opens a file, or the `.yaml`, `.yml` and `.json` files directly in a folder, sorted by name.
    pub fn at(path: &Path) -> io::Result<Vec<Self>> {
        if !path.is_dir() {
            return Ok(vec![Self::file(path)]);
        }
        let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| {
            // Editors' lock files and macOS's `._` files have the extension of the real one.
            let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let has = |wanted| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
            (has("yaml") || has("yml") || has("json")) && !is_hidden && !path.is_dir()
        });
        if paths.is_empty() {
            return Err(io::Error::other("the folder has no .yaml, .yml or .json file"));
        }
        paths.sort();
        Ok(paths.iter().map(|path| Self::file(path)).collect())
    }

    /// Reads a stream such as standard input. `name` identifies it in errors, and host paths start from the current
    /// folder.
    pub fn stream(name: &str, stream: impl io::Read) -> Self {
        Self { name: name.into(), file: File::read(name, stream), folder: std::env::current_dir().ok() }
    }

    fn file(path: &Path) -> Self {
        let folder = path.with_file_name(".").canonicalize().ok();
        Self { name: path.display().to_string(), file: File::open(path), folder }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Loaded {
    pub manifest: Manifest,
    pub location: Location,
    pub warnings: Vec<Warning>,
}

/// What some files hold. A batch is apart, because a server is never sent its manifest.
#[derive(Debug, Default)]
pub struct Documents {
    pub manifests: Vec<Loaded>,
    pub batches: Vec<BatchManifest>,
}

/// Where a document starts. It prints as `FILE:LINE:COLUMN`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub file: String,
    pub at: Position,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.at.line, self.at.column)
    }
}

/// Everything that is wrong, file by file. It prints as one `FILE:LINE:COLUMN: …` a line.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Errors(pub Vec<yaml::Error>);

/// Returns the manifests in `sources`, in order, if all are valid. With `atespace`, each must name that one or none.
pub fn load(sources: impl IntoIterator<Item = Source>, atespace: Option<&Atespace>) -> Result<Documents, Errors> {
    let (mut loaded, mut errors, mut seen) = (Documents::default(), Vec::new(), HashMap::<Name, Location>::new());
    let (mut empty, mut has_documents) = (Vec::new(), false);
    for Source { name, file, folder } in sources {
        if file.documents().next().is_some() {
            has_documents = true;
        } else {
            let problem = yaml::Problem { at: None, message: "holds no manifest".into() };
            empty.push(yaml::Error { file: name.clone(), problems: vec![problem] });
        }
        let documents: Vec<_> = file.documents().flat_map(listed).collect();
        for document in &documents {
            let location = Location { file: name.clone(), at: document.position() };
            let named = if document.is_mapping() && document.clone().take("kind").json() == "Batch" {
                let Some(batch) = batch::read(document, atespace, folder.as_deref(), location.clone()) else {
                    continue;
                };
                loaded.batches.push_mut(batch).name()
            } else {
                let Some(manifest) = read(document, atespace, folder.as_deref(), documents.len() == 1) else {
                    continue;
                };
                let one = Loaded { warnings: warnings(&manifest), manifest, location: location.clone() };
                loaded.manifests.push_mut(one).manifest.name()
            };
            match seen.entry(named.clone()) {
                Entry::Occupied(first) if !named.name.is_empty() => document.report(format_args!(
                    "{} {:?} is also defined at {}; rename or remove one",
                    named.kind,
                    named.name,
                    first.get()
                )),
                entry => drop(entry.or_insert(location)),
            }
        }
        errors.extend(file.finish(()).err());
    }
    // Input with no manifest at all is an error, because it may be what a failed command left in a pipe.
    if !has_documents && errors.is_empty() {
        errors = empty;
    }
    if errors.is_empty() { Ok(loaded) } else { Err(Errors(errors)) }
}

/// Reads one manifest from a request, by the same rules as a file. It must have a name and absolute host paths.
pub fn from_json(json: &str) -> Result<Manifest, ParseError> {
    let file = File::read("", json.as_bytes());
    let manifest = match &file.documents().collect::<Vec<_>>()[..] {
        [document] => read(document, None, None, false),
        _ => None,
    };
    file.finish(manifest)?.ok_or_else(|| ParseError("send exactly one manifest".into()))
}

/// Reads as much of `document` as it can, and records every problem in the document's file.
fn read(document: &Field<'_>, atespace: Option<&Atespace>, folder: Option<&Path>, is_lone: bool) -> Option<Manifest> {
    let mut document = document.clone();
    let (kind, keys) = read_kind(&mut document)?;
    // `ax get` adds a status, which is ignored here.
    document.take("status");
    let mut node = Node::mapping(document, keys, folder);
    let atespace = spellings::metadata(&mut node, atespace);
    spellings::convert(kind, &mut node, &atespace);

    let mut json = node.json();
    json["kind"] = serde_json::json!(kind);
    json["metadata"]["atespace"] = atespace.as_str().into();
    let mut manifest: Manifest = serde_json::from_value(json).map_err(|error| node.field.error(error)).ok()?;
    if is_lone && manifest.metadata.name.is_empty() {
        manifest.metadata.name = format!("default-{kind}");
    }
    node.report("", manifest.validate());
    Some(manifest)
}

/// Returns the items of a list of documents, as `ax get` and jq print them, or else the document itself.
fn listed(mut document: Field<'_>) -> Vec<Field<'_>> {
    if document.is_list() {
        return document.items();
    }
    let whole = document.clone();
    let kind = document.take("kind");
    if kind.json() != "List" && (kind.is_set() || !document.take("items").is_set()) {
        return vec![whole];
    }
    let [_, _, items] = document.keys(["apiVersion", "metadata", "items"]);
    items.items()
}

fn read_kind(document: &mut Field<'_>) -> Option<(Kind, &'static [keys::Key])> {
    if !document.is_mapping() {
        document.error(format_args!("must be a mapping, such as one that starts with \"apiVersion: {API_VERSION}\""));
        return None;
    }
    let kind = document.take("kind");
    if kind.json() == "Conversation" {
        kind.error("cannot be Conversation; start one with `ax exec`, or bring one in with `ax import`");
        return None;
    }
    if kind.json() == "Snapshot" {
        kind.error("cannot be Snapshot; make one from a run with `ax snapshot`");
        return None;
    }
    if kind.json() == "Image" {
        kind.error("cannot be Image; make one with `ax build`");
        return None;
    }
    if kind.json() == "Batch" {
        kind.error("cannot be Batch in a request; apply it with `ax apply`, or call StartBatch");
        return None;
    }
    kind.required().choice(&keys::KINDS.map(|(name, kind, keys)| (name, (kind, keys))))
}
