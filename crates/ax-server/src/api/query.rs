//! The parameters and the JSON answers of plain HTTP routes.

use axum::extract::RawQuery;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::error::{Result, invalid};

/// The values of each of `known`. Any other parameter is refused.
pub(super) fn parameters<const N: usize>(RawQuery(query): &RawQuery, known: [&str; N]) -> Result<[Vec<String>; N]> {
    let mut values = known.map(|_| Vec::new());
    for (name, value) in url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes()) {
        let unknown = || invalid(format!("unknown parameter {name:?}; this takes {known:?}"));
        values[known.iter().position(|known| *known == name).ok_or_else(unknown)?].push(value.into());
    }
    Ok(values)
}

pub(super) fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], format!("{value}\n")).into_response()
}
