//! Reads a `spec`, or its budget or copies, that a request carries on its own. The rules and errors are those of a manifest.

use std::path::Path;

use ax_core::id::ParseError;
use ax_core::manifest::Problem;
use ax_core::resource::Tags;
use ax_core::spec::{Budget, HostCopy, Profile, TaskSpec};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::keys::{self, Shape};
use super::node::Node;
use super::spellings;
use crate::yaml::File;

/// Reads a Task's `spec` from JSON. Empty text is the default spec.
pub fn task_spec(json: &str) -> Result<TaskSpec, ParseError> {
    let part = Part { request_field: "spec_json", path: "spec", shape: &keys::TASK, rewrite: spellings::task };
    part.read(json, |spec: &TaskSpec| spec.validate(&Tags::default()))
}

/// Reads a batch's template, once a case has filled it in. Relative paths of the host start from `folder`.
pub fn template(json: &str, folder: &Path) -> Result<TaskSpec, ParseError> {
    let part = Part { request_field: "template", path: "spec", shape: &keys::TASK, rewrite: spellings::task };
    part.read_in(json, Some(folder), |spec: &TaskSpec| spec.validate(&Tags::default()))
}

/// Reads a conversation's `spec` from JSON. It may have only the keys of a sandbox, and `workspaces`.
pub fn conversation_spec(json: &str) -> Result<TaskSpec, ParseError> {
    let spec = task_spec(json)?;
    let rest = serde_json::json!(TaskSpec { profile: Profile::default(), workspaces: Vec::new(), ..spec.clone() });
    match rest.as_object().and_then(|rest| rest.keys().next()) {
        Some(key) => Err(ParseError(format!("spec.{key} is for Tasks; a conversation has only a sandbox's keys"))),
        None => Ok(spec),
    }
}

/// Reads a `spec.budget` from JSON. Empty text is a budget with no limits.
pub fn budget(json: &str) -> Result<Budget, ParseError> {
    let part = Part { request_field: "budget_json", path: "spec.budget", shape: &keys::BUDGET, rewrite: |_| {} };
    part.read(json, |budget: &Budget| Profile { budget: budget.clone(), ..Profile::default() }.validate())
}

/// Reads a `spec.copies` from JSON. Empty text is no copies.
pub fn copies(json: &str) -> Result<Vec<HostCopy>, ParseError> {
    let part = Part { request_field: "copies_json", path: "spec.copies", shape: &keys::COPIES, rewrite: |_| {} };
    part.read(json, |copies: &Vec<HostCopy>| Profile { copies: copies.clone(), ..Profile::default() }.validate())
}

/// A part of a Task's manifest.
struct Part {
    request_field: &'static str,
    /// Where the part is in a manifest. Errors name its keys by their whole path.
    path: &'static str,
    shape: &'static Shape,
    /// Rewrites other spellings to the native ones.
    rewrite: fn(&mut Node<'_>),
}

impl Part {
    fn read<T: DeserializeOwned + Default>(
        &self,
        json: &str,
        validate: impl FnOnce(&T) -> Vec<Problem>,
    ) -> Result<T, ParseError> {
        self.read_in(json, None, validate)
    }

    fn read_in<T: DeserializeOwned + Default>(
        &self,
        json: &str,
        folder: Option<&Path>,
        validate: impl FnOnce(&T) -> Vec<Problem>,
    ) -> Result<T, ParseError> {
        if json.is_empty() {
            return Ok(T::default());
        }
        // The reader would take any YAML.
        let json: &RawValue = serde_json::from_str(json)
            .map_err(|error| ParseError(format!("{} is not JSON: {error}", self.request_field)))?;
        let file = File::read("", json.get().as_bytes());
        let value = file.documents().find(|field| !field.is_blank()).and_then(|field| {
            let mut node = Node::read(field.at_path(self.path), self.shape, folder);
            (self.rewrite)(&mut node);
            let json = Some(node.json()).filter(|json| !json.is_null())?;
            let value = serde_json::from_value(json).map_err(|error| node.field.error(error)).ok()?;
            node.report(self.path, validate(&value));
            Some(value)
        });
        Ok(file.finish(value)?.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use ax_core::manifest::Body;
    use serde_json::json;

    use super::*;
    use crate::manifest::from_json;
    use crate::manifest::tests::{EVERY_KEY, read};

    fn in_a_manifest(spec: &str) -> Result<Body, ParseError> {
        from_json(&format!(r#"{{"kind":"Task","metadata":{{"name":"t"}},"spec":{spec}}}"#)).map(|task| task.body)
    }

    #[test]
    fn a_spec_alone_gives_the_value_or_the_error_that_it_gives_in_a_manifest() {
        let tasks = read(EVERY_KEY).unwrap().into_iter().filter(|manifest| matches!(manifest.body, Body::Task(_)));
        let whole: Vec<_> = tasks.map(|task| json!(task)["spec"].to_string()).collect();
        let too_large = json!({"command": ["x".repeat(130_000)]}).to_string();
        let others = [
            "{}",
            "null",
            r#""""#,
            "3",
            "[]",
            "\t\r\n{\"commands\": [\"ls\"], \"workspace\": {\"name\": \"w\"}, \"search_path\": [\"/x\"]}\n",
            r#"{"comand": ["ls"], "retry": {"maxRetries": -1}}"#,
            r#"{"command": ["a"], "commands": ["b"]}"#,
            r#"{"workspaces": [{"name": "w", "path": "rel"}], "mounts": [{"path": "rel"}], "image": "a b"}"#,
            r#"{"debug": true, "debug": false}"#,
            &too_large,
        ];
        for spec in whole.iter().map(String::as_str).chain(others) {
            assert_eq!(task_spec(spec).map(Body::Task), in_a_manifest(spec), "{spec:.200}");
        }
    }

    #[test]
    fn a_budget_alone_gives_the_value_or_the_error_that_it_gives_in_a_spec() {
        for json in ["{}", "null", "7", r#"{"tokens": 1e3, "timeout": "1h"}"#, r#"{"tokens": 0}"#, r#"{"token": 1}"#] {
            let in_a_spec = task_spec(&format!(r#"{{"budget":{json}}}"#)).map(|spec| spec.profile.budget);
            assert_eq!(budget(json), in_a_spec, "{json}");
        }
    }

    #[test]
    fn text_that_is_not_json_is_refused_under_the_name_of_its_field() {
        assert!(task_spec("command: [ls]").unwrap_err().0.starts_with("spec_json is not JSON: "));
        assert!(budget(r#"{}, "debug": true"#).unwrap_err().0.starts_with("budget_json is not JSON: "));
    }

    #[test]
    fn a_conversation_is_refused_the_keys_that_only_a_task_has() {
        assert_eq!(conversation_spec(r#"{"image": "i", "workspaces": [{"name": "w"}]}"#).unwrap().profile.image, "i");
        assert!(conversation_spec(r#"{"command": ["ls"]}"#).unwrap_err().0.starts_with("spec.command is for Tasks"));
    }
}
