//! A document whose values have their types, and still know where they were written.

use std::path::{Component, Path, PathBuf};

use ax_core::manifest::Problem;
use serde_json::Value as Json;

use super::keys::{Key, Shape};
use crate::yaml::Field;

const FLAGS: [(&str, bool); 6] =
    [("true", true), ("false", false), ("yes", true), ("no", false), ("on", true), ("off", false)];

#[derive(Clone)]
pub(super) struct Node<'a> {
    pub(super) field: Field<'a>,
    pub(super) value: Value<'a>,
}

#[derive(Clone)]
pub(super) enum Value<'a> {
    /// A value whose error was reported. No further error is reported for it.
    Invalid,
    Leaf(Json),
    List(Vec<Node<'a>>),
    Map(Vec<(&'a str, Node<'a>)>),
}

impl<'a> Node<'a> {
    pub(super) fn mapping(field: Field<'a>, keys: &'static [Key], folder: Option<&Path>) -> Self {
        let names: Vec<_> = keys.iter().map(|key| key.0).collect();
        let members = field.members(&names).into_iter().filter_map(|(index, member)| {
            let Key(name, shape, _) = &keys[index];
            // As in protobuf, empty text is the same as none.
            let is_empty = member.is_blank() && (!matches!(shape, Shape::Text) || member.text() == Some(""));
            let is_absent = !member.is_set() || is_empty || matches!(shape, Shape::Output);
            (!is_absent).then(|| (*name, Self::read(member, shape, folder)))
        });
        let members = members.collect();
        Self { value: if field.is_mapping() { Value::Map(members) } else { Value::Invalid }, field }
    }

    pub(super) fn read(field: Field<'a>, shape: &Shape, folder: Option<&Path>) -> Self {
        let leaf = |json: Option<Json>| json.map_or(Value::Invalid, Value::Leaf);
        let value = match shape {
            Shape::Map(keys) => return Self::mapping(field, keys, folder),
            Shape::MapOr(keys, _) if field.is_mapping() => return Self::mapping(field, keys, folder),
            Shape::MapOr(_, other) => return Self::read(field, other, folder),
            Shape::Text => leaf(field.text().map(Json::from)),
            Shape::Parsed(check) => leaf(field.text().map(str::trim).and_then(|text| {
                check(text).map(|()| text.into()).map_err(|error| field.error(format_args!("is wrong: {error}"))).ok()
            })),
            Shape::HostPath => leaf(host_path(&field, folder)),
            Shape::Repository => leaf(field.text().and_then(|repo| match ax_core::manifest::GitRepo::is_path(repo) {
                true => host_path(&field, folder),
                false => Some(repo.into()),
            })),
            Shape::Image => {
                leaf(field.text().map(|image| {
                    folder.map_or(image.into(), |folder| ax_core::spec::anchor_image(image, folder)).into()
                }))
            }
            Shape::Choice(names) => {
                leaf(field.choice(&names.iter().map(|name| (*name, *name)).collect::<Vec<_>>()).map(Json::from))
            }
            Shape::Flag => leaf(field.choice(&FLAGS).map(Json::from)),
            Shape::Whole(most) => leaf(field.parse(format_args!("a whole number from 0 to {most}"), |text| {
                // The text is parsed as a float first, so that `1e3` and `1000.0` are accepted.
                number(text)?.to_string().parse::<u64>().ok().filter(|whole| whole <= most).map(Json::from)
            })),
            Shape::Number => leaf(field.parse("a number", number).map(Json::from)),
            Shape::List(item) => Self::list(&field, item, folder),
            Shape::Secrets if !field.is_mapping() => {
                field.error("must be a mapping of keys to values");
                Value::Invalid
            }
            Shape::Texts | Shape::Secrets => {
                let entries = field.entries().into_iter().map(|(key, field)| {
                    if matches!(shape, Shape::Secrets) && !field.is_set() {
                        field.error("has no value; write \"\" for an empty one");
                    }
                    (key, Self { value: Value::Leaf(field.text().unwrap_or_default().into()), field })
                });
                Value::Map(entries.collect())
            }
            Shape::Free => Value::Leaf(field.entries().into_iter().map(|(key, field)| (key, field.json())).collect()),
            Shape::Template => {
                let member = |(key, field): (_, Field<'_>)| {
                    (key, if key == "config" { field.json() } else { as_written(&field) })
                };
                Value::Leaf(field.entries().into_iter().map(member).collect())
            }
            Shape::Refused(advice) => {
                field.error(format_args!("is not supported: {advice}"));
                Value::Invalid
            }
            Shape::Output => Value::Invalid,
        };
        Self { field, value }
    }

    fn list(field: &Field<'a>, shape: &Shape, folder: Option<&Path>) -> Value<'a> {
        let mut items = Vec::new();
        for item in field.elements() {
            if item.is_blank() && !matches!(shape, Shape::Text) {
                item.error("is empty; remove it");
            } else if item.is_set() {
                items.push(Self::read(item, shape, folder));
            } else if matches!(shape, Shape::Text) {
                // Dropping the `~` of `[ls, ~]` would run a different command.
                item.error("is null; if it is meant as text, put it in quotes");
            }
        }
        items.retain(|item| !matches!(item.value, Value::Invalid));
        if field.is_list() { Value::List(items) } else { Value::Invalid }
    }

    /// Returns a new node whose errors are reported at the same place.
    pub(super) fn with(&self, value: Value<'a>) -> Self {
        Self { field: self.field.clone(), value }
    }

    pub(super) fn leaf(&self, json: impl Into<Json>) -> Self {
        self.with(Value::Leaf(json.into()))
    }

    pub(super) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Leaf(json) => json.as_str(),
            _ => None,
        }
    }

    pub(super) fn items(&mut self) -> &mut [Self] {
        match &mut self.value {
            Value::List(items) => items,
            _ => &mut [],
        }
    }

    pub(super) fn get(&mut self, key: &str) -> Option<&mut Self> {
        let Value::Map(members) = &mut self.value else { return None };
        members.iter_mut().find(|(name, _)| *name == key).map(|(_, node)| node)
    }

    pub(super) fn take(&mut self, key: &str) -> Option<Self> {
        let Value::Map(members) = &mut self.value else { return None };
        Some(members.remove(members.iter().position(|(name, _)| *name == key)?).1)
    }

    /// Adds `node`, if there is one. If the key is there already, that is reported.
    pub(super) fn put(&mut self, key: &'a str, node: Option<Self>) {
        let (Some(node), Value::Map(members)) = (node, &mut self.value) else { return };
        match members.iter().find(|(name, _)| *name == key) {
            Some((_, first)) => {
                node.field.error(format_args!("sets {key:?}, as line {} does; keep one", first.field.position().line));
            }
            None => members.push((key, node)),
        }
    }

    /// Returns the mapping under `key`, and creates it if it is absent.
    pub(super) fn within(&mut self, key: &'a str) -> Option<&mut Self> {
        if self.get(key).is_none() {
            self.put(key, Some(self.with(Value::Map(Vec::new()))));
        }
        self.get(key)
    }

    pub(super) fn json(&self) -> Json {
        match &self.value {
            Value::Invalid => Json::Null,
            Value::Leaf(json) => json.clone(),
            Value::List(items) => items.iter().map(Self::json).collect(),
            Value::Map(members) => {
                members.iter().map(|(key, node)| (*key, node.json())).filter(|(_, json)| !json.is_null()).collect()
            }
        }
    }

    /// Reports each problem at the place where its value was written. `path` is this node's own path in a manifest.
    pub(super) fn report(&self, path: &str, problems: Vec<Problem>) {
        for problem in problems {
            if let Some(field) = self.place(problem.path.strip_prefix(path).unwrap_or_default()) {
                field.report(problem);
            }
        }
    }

    /// Returns the field at `path`, or else the nearest one above it. Returns `None` if it was already reported.
    fn place(&self, path: &str) -> Option<&Field<'a>> {
        let below = match &self.value {
            Value::Invalid => return None,
            Value::Leaf(_) => None,
            Value::List(items) => (path.strip_prefix('[').and_then(|path| path.split_once(']')))
                .and_then(|(index, rest)| Some((items.get(index.parse::<usize>().ok()?)?, rest))),
            // A label's key may contain dots, so the longest matching key wins.
            Value::Map(members) => (members.iter())
                .filter_map(|(key, node)| Some((node, path.strip_prefix('.').unwrap_or(path).strip_prefix(key)?)))
                .filter(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '[']))
                .min_by_key(|(_, rest)| rest.len()),
        };
        below.map_or(Some(&self.field), |(node, rest)| node.place(rest))
    }
}

/// JSON in which each scalar is the text that was written.
fn as_written(field: &Field<'_>) -> Json {
    if field.is_mapping() {
        field.entries().into_iter().map(|(key, field)| (key, as_written(&field))).collect()
    } else if field.is_list() {
        field.elements().iter().map(as_written).collect()
    } else {
        field.is_set().then(|| field.text()).flatten().into()
    }
}

fn number(text: &str) -> Option<f64> {
    text.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

fn host_path(field: &Field<'_>, folder: Option<&Path>) -> Option<Json> {
    let text = field.text()?;
    if text == "~" || text.starts_with("~/") {
        field.error("starts with \"~\", which is not expanded; write the folder out");
        return None;
    }
    let Some(folder) = folder else { return Some(text.into()) };
    let mut path = PathBuf::new();
    for part in folder.join(text).components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            part => path.push(part),
        }
    }
    if path.to_str().is_none() {
        field.error("lies in a folder whose name is not UTF-8; rename that");
    }
    path.to_str().map(Json::from)
}
