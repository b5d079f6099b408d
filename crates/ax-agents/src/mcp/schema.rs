//! Adapts the input schemas of tools. MCP allows any JSON Schema, but each provider rejects some.

use std::collections::HashSet;

use ax_core::conversation::PACKED;
use ax_core::event::ServerTool;
use serde_json::{Map, Value, json};

use super::ListedTool;
use crate::model::{Failure, Tool, items_of};

impl ListedTool {
    /// Returns the tool as it is offered to the model.
    pub fn offer(&self, offered: &ServerTool) -> Tool {
        let parameters = if offered.packed {
            let description = format!("A JSON object, as text, that fits this schema: {}", self.schema);
            let packed = json!({"type": "string", "description": description});
            json!({"type": "object", "properties": {PACKED: packed}, "required": [PACKED]})
        } else {
            portable(&self.schema)
        };
        Tool { name: offered.name.clone(), description: self.description.clone(), parameters }
    }
}

impl Failure {
    /// Returns whether the provider rejected a tool's schema. No provider has a status for that, so the message is
    /// searched.
    pub fn is_about_a_schema(&self) -> bool {
        let message = self.message.to_ascii_lowercase();
        let has = |words: &[&str]| words.iter().any(|word| message.contains(word));
        has(&["http 400", "http 422", "http 500"]) && has(&["schema", "function_declarations", "function.parameters"])
    }
}

/// Rewrites what providers commonly reject: a top level that is not a plain object, and an array without `items`. The
/// result may allow more than `schema` does, but the server checks the arguments anyway.
fn portable(schema: &Value) -> Value {
    let mut top = schema.as_object().cloned().unwrap_or_default();
    let properties = merged_properties(schema);
    top.retain(|key, _| !["$schema", "$ref", "allOf", "anyOf", "oneOf", "not", "enum"].contains(&key.as_str()));
    top.extend([("type".into(), "object".into()), ("properties".into(), properties.into())]);
    let mut top = Value::Object(top);
    add_items(&mut top);
    top
}

/// The properties of a schema and of its branches. One that has several forms gets one flat `anyOf`: nesting would let
/// a server choose how deep the result is, and so overflow our stack.
fn merged_properties(schema: &Value) -> Map<String, Value> {
    let branches = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|key| items_of(&schema[key])).chain([schema]);
    let referred = branches.map(|branch| {
        branch["$ref"].as_str().and_then(|path| schema.pointer(path.strip_prefix('#')?)).unwrap_or(branch)
    });
    let (mut visited, mut seen, mut merged) = (HashSet::new(), HashSet::new(), Map::new());
    for branch in [schema].into_iter().chain(referred).filter(|branch| visited.insert(std::ptr::from_ref(*branch))) {
        for (name, form) in branch["properties"].as_object().into_iter().flatten().filter(|pair| seen.insert(*pair)) {
            if let Value::Array(forms) = merged.entry(name).or_insert_with(|| json!([])) {
                forms.push(form.clone());
            }
        }
    }
    for forms in merged.values_mut() {
        *forms = if items_of(forms).len() == 1 { forms[0].take() } else { json!({"anyOf": forms.take()}) };
    }
    merged
}

fn add_items(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(add_items),
        Value::Object(keywords) => {
            if keywords.get("type").is_some_and(|kind| kind == "array" || items_of(kind).contains(&json!("array"))) {
                keywords.entry("items").or_insert(Map::new().into());
            }
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(add_items)
                    }
                    ("items" | "prefixItems" | "additionalProperties" | "allOf" | "anyOf" | "oneOf", inner) => {
                        add_items(inner)
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_branches_make_the_schema_no_deeper() {
        let branches = Vec::from_iter((0..10_000).map(|number| json!({"properties": {"kind": {"const": number}}})));
        let forms = &portable(&json!({"oneOf": branches}))["properties"]["kind"]["anyOf"];
        assert_eq!((items_of(forms).len(), &forms[0]), (10_000, &json!({"const": 0})));
    }

    #[test]
    fn a_union_becomes_one_object_and_lists_get_items() {
        let schema = json!({
            "$schema": "x",
            "oneOf": [{"$ref": "#/$defs/a"}, {"properties": {"kind": {"const": "b"}, "tags": {"type": "array"}}}],
            "$defs": {"a": {"properties": {"kind": {"const": "a", "default": {"type": "array"}}}}},
        });
        let kind = json!({"anyOf": [{"const": "a", "default": {"type": "array"}}, {"const": "b"}]});
        let properties = json!({"kind": kind, "tags": {"type": "array", "items": {}}});
        assert_eq!(portable(&schema), json!({"type": "object", "properties": properties, "$defs": schema["$defs"]}));
        assert_eq!(portable(&json!({})), json!({"type": "object", "properties": {}}));
    }
}
