//! Access for a reader whose keys and types come from a table, and are not known at compile time.

use std::fmt::Display;

use serde_json::Value as Json;

use super::Field;
use crate::yaml::tree::Value;

/// Beyond this, the doubles of `google.protobuf.Struct` and of JavaScript skip whole numbers.
const MAX_EXACT: u64 = 1 << 53;

impl<'a> Field<'a> {
    /// Makes errors name this document as if it were the value at `path` in a larger one.
    pub(crate) fn at_path(self, path: &str) -> Self {
        Self { path: path.into(), ..self }
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub(crate) fn is_mapping(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// Whether this is a scalar that is empty or only whitespace.
    pub(crate) fn is_blank(&self) -> bool {
        matches!(self.value, Value::Scalar(text) if text.trim().is_empty())
    }

    /// Notes a problem here. Unlike [`Field::error`], it does not put the field's name before `message`.
    pub(crate) fn report(&self, message: impl Display) {
        self.note(self.at, message.to_string());
    }

    /// Returns the fields of a mapping, each with the index of its key in `known`. Keys may also be in snake_case, and
    /// unknown ones are reported.
    pub(crate) fn members(&self, known: &[&str]) -> Vec<(usize, Field<'a>)> {
        let mut members: Vec<(usize, Self)> = Vec::new();
        if !self.is_mapping() {
            self.expected_keys(known);
            return members;
        }
        for (key, field) in self.entries() {
            let joined = key.contains('_').then(|| key.replace('_', ""));
            let is_key =
                |name: &&str| *name == key || joined.as_ref().is_some_and(|key| key.eq_ignore_ascii_case(name));
            match known.iter().position(is_key) {
                Some(index) if members.iter().any(|(seen, _)| *seen == index) => {
                    field.error(format_args!("repeats {:?}; keep one", known[index]));
                }
                Some(index) => members.push((index, field)),
                None if self.taken.contains(&key) => {}
                None => self.unknown(key, field.at, known),
            }
        }
        members
    }

    /// Returns any value as JSON, typed by the rules of YAML 1.2.
    pub(crate) fn json(&self) -> Json {
        match self.value {
            Value::Null => Json::Null,
            Value::Scalar(text) if self.is_text => Json::from(&**text),
            Value::Scalar(text) => match &**text {
                "true" | "True" | "TRUE" => true.into(),
                "false" | "False" | "FALSE" => false.into(),
                text => self.json_number(text).unwrap_or_else(|| text.into()),
            },
            Value::List(_) => self.elements().iter().map(Self::json).collect(),
            Value::Map(_) => self.entries().into_iter().map(|(key, field)| (key, field.json())).collect(),
        }
    }

    /// Parses a number. A whole number becomes an integer however it is spelled, because a `Struct` cannot tell `3.0`
    /// from `3`.
    #[expect(clippy::cast_possible_truncation, reason = "the number is whole and in range")]
    fn json_number(&self, text: &str) -> Option<Json> {
        let (digits, radix) = match text.split_at_checked(2) {
            Some(("0x", digits)) => (digits, 16),
            Some(("0o", digits)) => (digits, 8),
            _ => (text, 10),
        };
        if let Ok(whole) = i128::from_str_radix(digits, radix) {
            let exact = i64::try_from(whole).ok().filter(|whole| whole.unsigned_abs() <= MAX_EXACT);
            if exact.is_none() {
                self.error("is too large to be kept exactly; put it in quotes");
            }
            return exact.map(Json::from);
        }
        let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
        Some(if number.fract() == 0.0 && number.abs() <= MAX_EXACT as f64 {
            (number as i64).into()
        } else {
            number.into()
        })
    }
}
