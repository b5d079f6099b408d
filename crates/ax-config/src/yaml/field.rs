//! Typed access to a YAML tree. A wrong value is noted and read as absent, so that reading goes on.

mod open;

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::tree::{Entry, Node, Value};
use super::{Position, Problem};

/// A value in a document, or the place where an absent one would be. Null and absent are the same.
#[derive(Clone)]
pub struct Field<'a> {
    value: &'a Value,
    is_text: bool,
    /// The position of the key. For an absent field, it is that of the enclosing mapping.
    at: Position,
    /// The field's path, such as `registry.remote_agents[0].id`. It is empty for a document.
    path: String,
    /// Keys that [`Field::take`] has handed out.
    taken: Vec<&'a str>,
    problems: &'a RefCell<Vec<Problem>>,
}

impl<'a> Field<'a> {
    pub(super) fn document(node: &'a Node, problems: &'a RefCell<Vec<Problem>>) -> Self {
        Self {
            value: &node.value,
            is_text: node.is_text,
            at: node.at,
            path: String::new(),
            taken: Vec::new(),
            problems,
        }
    }

    pub fn position(&self) -> Position {
        self.at
    }

    pub fn is_set(&self) -> bool {
        !matches!(self.value, Value::Null)
    }

    /// Whether this field enables nothing: it is null, empty or false, has `enabled: false`, or holds only such values.
    pub fn is_off(&self) -> bool {
        is_off(self.value)
    }

    /// Notes a problem here. `message` continues a sentence that starts with the field's name.
    pub fn error(&self, message: impl Display) {
        self.note(self.at, format!("{} {message}", self.name()));
    }

    /// Notes a problem if the field is absent or empty text.
    pub fn required(&self) -> &Self {
        if !self.is_set() || matches!(self.value, Value::Scalar(text) if text.is_empty()) {
            self.error("is required");
        }
        self
    }

    /// Returns the fields for the `known` keys of a mapping, and reports any other key.
    pub fn keys<const N: usize>(&self, known: [&str; N]) -> [Self; N] {
        if !matches!(self.value, Value::Map(_)) {
            self.expected_keys(&known);
            return known.map(|key| self.get(key));
        }
        for Entry { key, at, .. } in self.mapping() {
            if !known.contains(&&**key) && !self.taken.contains(&&**key) {
                self.unknown(key, *at, &known);
            }
        }
        known.map(|key| self.get(key))
    }

    /// Returns one field of a mapping. [`Field::keys`] then neither refuses nor suggests that key.
    pub fn take(&mut self, key: &'a str) -> Self {
        self.taken.push(key);
        self.get(key)
    }

    /// Returns the fields of a mapping that may have any keys.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        self.mapping().iter().map(|entry| (&*entry.key, self.child(&entry.key, Some(entry)))).collect()
    }

    /// Returns the items of a list, except null ones.
    pub fn items(&self) -> Vec<Self> {
        self.elements().into_iter().filter(Self::is_set).collect()
    }

    /// Returns all items of a list, including null ones.
    pub fn elements(&self) -> Vec<Self> {
        let Value::List(items) = self.value else {
            self.expected("a list, as in [first, second]");
            return Vec::new();
        };
        let item =
            |(index, node)| Self { path: format!("{}[{index}]", self.path), ..Self::document(node, self.problems) };
        items.iter().enumerate().map(item).collect()
    }

    /// Returns any scalar as it was written.
    pub fn text(&self) -> Option<&'a str> {
        let Value::Scalar(text) = self.value else {
            self.expected("a single value");
            return None;
        };
        Some(text)
    }

    /// Like [`Field::text`], but empty text counts as absent.
    pub fn string(&self) -> Option<String> {
        self.text().filter(|text| !text.is_empty()).map(String::from)
    }

    /// Reads a scalar with `parse`. `what` describes valid values in the error. Empty text counts as absent.
    pub fn parse<T>(&self, what: impl Display, parse: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        let value = parse(self.text().map(str::trim).filter(|text| !text.is_empty())?);
        if value.is_none() {
            self.expected(what);
        }
        value
    }

    /// Returns the value for the one of `choices` that the field names, ignoring case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let text = self.parse("a name", Some)?;
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        if choice.is_none() {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.error(format_args!("cannot be {text:?}; {}", advice(text, &names)));
        }
        choice.map(|(_, value)| *value)
    }

    /// Reads `true` or `false`.
    pub fn flag(&self) -> Option<bool> {
        self.choice(&[("true", true), ("false", false)])
    }

    pub fn integer(&self, range: RangeInclusive<u32>) -> Option<u32> {
        self.parse(format_args!("a whole number from {} to {}", range.start(), range.end()), |text| {
            // The text is parsed as a float first, so that `1e3` and `1000.0` are accepted.
            number(text)?.to_string().parse().ok().filter(|number| range.contains(number))
        })
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Option<f64> {
        self.parse(format_args!("a number from {} to {}", range.start(), range.end()), |text| {
            number(text).filter(|number| range.contains(number))
        })
    }

    /// Reads a duration in Go's format.
    pub fn duration(&self) -> Option<Duration> {
        self.parse("a duration with a unit, such as 30s or 1h30m", |text| match text {
            "0" => Some(Duration::ZERO),
            _ => text.parse::<jiff::SignedDuration>().ok()?.try_into().ok(),
        })
    }

    fn unknown(&self, key: &str, at: Position, known: &[&str]) {
        let place = if self.path.is_empty() { String::new() } else { format!(" in {}", self.path) };
        self.note(at, format!("unknown key {key:?}{place}; {}", advice(key, known)));
    }

    fn mapping(&self) -> &'a [Entry] {
        let Value::Map(entries) = self.value else {
            self.expected("a mapping of keys to values");
            return &[];
        };
        entries
    }

    fn get(&self, key: &str) -> Self {
        match self.value {
            Value::Map(entries) => self.child(key, entries.iter().find(|entry| &*entry.key == key)),
            _ => self.child(key, None),
        }
    }

    fn child(&self, key: &str, entry: Option<&'a Entry>) -> Self {
        let (value, at) = entry.map_or((&Value::Null, self.at), |entry| (&entry.value.value, entry.at));
        let path = format!("{}{}{}", self.path, if self.path.is_empty() { "" } else { "." }, key.escape_debug());
        let is_text = entry.is_some_and(|entry| entry.value.is_text);
        Self { value, is_text, at, path, taken: Vec::new(), problems: self.problems }
    }

    fn expected_keys(&self, known: &[&str]) {
        self.expected(format_args!("a mapping with keys such as {}", known[..known.len().min(3)].join(", ")));
    }

    fn expected(&self, what: impl Display) {
        match self.value {
            Value::Null => {}
            Value::Scalar(text) => match text.char_indices().nth(60) {
                Some((end, _)) => self.error(format_args!("must be {what}, not {:?}…", &text[..end])),
                None => self.error(format_args!("must be {what}, not {text:?}")),
            },
            Value::List(_) => self.error(format_args!("must be {what}, not a list")),
            Value::Map(_) => self.error(format_args!("must be {what}, not a mapping")),
        }
    }

    fn name(&self) -> &str {
        if self.path.is_empty() { "the document" } else { &self.path }
    }

    fn note(&self, at: Position, message: String) {
        self.problems.borrow_mut().push(Problem { at: Some(at), message });
    }
}

fn number(text: &str) -> Option<f64> {
    text.replace('_', "").parse().ok()
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Scalar(text) => ["", "false", "no", "off"].iter().any(|word| word.eq_ignore_ascii_case(text)),
        Value::List(items) => items.iter().all(|item| is_off(&item.value)),
        Value::Map(entries) => match entries.iter().find(|entry| &*entry.key == "enabled") {
            Some(enabled) => is_off(&enabled.value.value),
            None => entries.iter().all(|entry| is_off(&entry.value.value)),
        },
    }
}

/// Suggests the known name that `wrong` is probably a typo for, or else lists all of them.
fn advice(wrong: &str, known: &[&str]) -> String {
    let fold = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let wrong = fold(wrong);
    let distances = known.iter().map(|name| (strsim::osa_distance(&wrong, &fold(name)), name));
    match distances.min().filter(|(distance, name)| *distance <= name.len().div_ceil(3)) {
        Some((_, name)) => format!("did you mean {name:?}?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
