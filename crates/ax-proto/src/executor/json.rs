//! Converts `google.protobuf.Struct` to and from JSON.

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Number, Value};

use super::InvalidMessage;

pub(super) fn from_struct(object: Struct) -> Result<Value, InvalidMessage> {
    object.fields.into_iter().map(|(key, value)| Ok((key, from_value(value)?))).collect()
}

fn from_value(value: prost_types::Value) -> Result<Value, InvalidMessage> {
    Ok(match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::NumberValue(number)) => from_number(number).ok_or(InvalidMessage::NotFinite)?.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(from_value).collect::<Result<_, _>>()?,
        Some(Kind::StructValue(object)) => from_struct(object)?,
    })
}

/// Makes a whole number an integer. A `Struct` has only doubles, and a tool that takes an integer refuses `3.0`.
#[expect(clippy::cast_possible_truncation, reason = "the number is whole and in range")]
fn from_number(number: f64) -> Option<Number> {
    if number.fract() == 0.0 && number.abs() < i64::MAX as f64 {
        Some((number as i64).into())
    } else {
        Number::from_f64(number)
    }
}

/// Converts an object to a `Struct`. Any other value becomes the only field of one, under `key`.
pub(super) fn to_struct(value: &Value, key: &str) -> Struct {
    match to_value(value) {
        prost_types::Value { kind: Some(Kind::StructValue(object)) } => object,
        other => Struct { fields: [(key.into(), other)].into() },
    }
}

fn to_value(value: &Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Some(Kind::NullValue(0)),
        Value::Bool(flag) => Some(Kind::BoolValue(*flag)),
        Value::Number(number) => number.as_f64().map(Kind::NumberValue),
        Value::String(text) => Some(Kind::StringValue(text.clone())),
        Value::Array(items) => Some(Kind::ListValue(ListValue { values: items.iter().map(to_value).collect() })),
        Value::Object(object) => Some(Kind::StructValue(Struct {
            fields: object.iter().map(|(key, value)| (key.clone(), to_value(value))).collect(),
        })),
    };
    prost_types::Value { kind }
}
