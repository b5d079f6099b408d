//! Derives the JSON Schema from the reader's table, and holds the published file to it.

use std::fs;

use serde_json::{Map, Value, json};

use super::keys::{BATCH, KINDS, Key, Shape};

const PUBLISHED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../schema/manifest.schema.json");

fn schema() -> Value {
    let when = |kind: &str| json!({"properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let mut cases = Vec::new();
    let documents = || KINDS.into_iter().map(|(name, _, keys)| (name, keys)).chain([("Batch", BATCH)]);
    for (name, keys) in documents() {
        let mut document = mapping(keys);
        document["properties"]["kind"] = json!({});
        document["properties"]["status"] = shape(&Shape::Output);
        cases.push(json!({"if": when(name), "then": document}));
    }
    cases.push(
        json!({"if": when("List"), "then": {"properties": {"items": {"type": "array", "items": {"$ref": "#"}}}}}),
    );
    let kinds: Vec<_> = documents().map(|kind| kind.0).chain(["List"]).collect();
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "ax manifest",
        "type": "object",
        "properties": {"kind": {"enum": kinds}},
        "anyOf": [{"required": ["kind"]}, {"required": ["items"]}],
        "allOf": cases,
    })
}

fn mapping(keys: &[Key]) -> Value {
    let mut properties = Map::new();
    for Key(name, value, description) in keys.iter().filter(|key| !matches!(key.1, Shape::Refused(_))) {
        let mut property = shape(value);
        if !description.is_empty() {
            property["description"] = json!(description);
        }
        properties.insert((*name).into(), property);
    }
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn shape(value: &Shape) -> Value {
    match value {
        Shape::Text | Shape::Image | Shape::Repository => json!({"type": ["string", "number", "boolean"]}),
        Shape::Parsed(_) | Shape::HostPath => json!({"type": ["string", "number"]}),
        Shape::Choice(names) => json!({"enum": names}),
        Shape::Flag => json!({"type": "boolean"}),
        Shape::Whole(most) => json!({"type": "integer", "minimum": 0, "maximum": most}),
        Shape::Number => json!({"type": "number"}),
        Shape::List(item) => json!({"type": "array", "items": shape(item)}),
        Shape::Map(keys) => mapping(keys),
        Shape::MapOr(keys, other) => json!({"anyOf": [mapping(keys), shape(other)]}),
        Shape::Texts | Shape::Secrets => json!({"type": "object", "additionalProperties": shape(&Shape::Text)}),
        Shape::Free | Shape::Template => json!({"type": "object"}),
        Shape::Output => json!({"readOnly": true}),
        Shape::Refused(_) => json!(false),
    }
}

#[test]
fn the_published_schema_has_the_keys_that_the_reader_takes() {
    let derived = format!("{:#}\n", schema());
    if std::env::var_os("AX_WRITE_SCHEMA").is_some() {
        fs::write(PUBLISHED, &derived).unwrap();
    }
    assert!(fs::read_to_string(PUBLISHED).unwrap() == derived, "it is stale; run this test with AX_WRITE_SCHEMA=1");
}
