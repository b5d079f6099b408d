//! Reads a data set one case at a time: lines of text, JSON lines, or a table.

use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ax_core::batch::{LONGEST_RECORD, check_line};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::table;

pub(super) const NOT_UTF8: &str = "it is not UTF-8; save the file as UTF-8, which Excel calls \"CSV UTF-8\"";

/// A case's fields, in their order. Each value keeps its own JSON text, so no number is rounded.
#[derive(Debug, Default)]
pub(crate) struct Record(pub(super) Vec<(String, Box<RawValue>)>);

pub(super) enum Item {
    Line(String),
    Record(Record),
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;
        impl<'de> Visitor<'de> for Fields {
            type Value = Record;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Record, A::Error> {
                let fields: Vec<(String, _)> =
                    std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>()?;
                match repeated(fields.iter().map(|(name, _)| name)) {
                    Some(name) => Err(A::Error::custom(format_args!("the field {name:?} is there twice"))),
                    None => Ok(Record(fields)),
                }
            }
        }
        deserializer.deserialize_map(Fields)
    }
}

pub(super) fn repeated<'a>(mut names: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    let mut seen = std::collections::HashSet::new();
    names.find(|name| !seen.insert(*name))
}

impl Record {
    /// Finds a field. `a.b` is the field `b` of the object `a`, unless a field has that very name.
    pub(super) fn find(&self, name: &str) -> Option<Box<RawValue>> {
        let own = |name: &str| self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value);
        own(name).cloned().or_else(|| {
            let (outer, inner) = name.split_once('.')?;
            serde_json::from_str::<Self>(own(outer)?.get()).ok()?.find(inner)
        })
    }

    pub(super) fn get(&self, name: &str) -> Result<Box<RawValue>> {
        self.find(name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.iter().take(20).map(|(name, _)| format!("{name:.40}")));
            anyhow!("it has no field {name:?}; its fields are {}", names.join(", "))
        })
    }

    /// A field as text. Anything but a string is its JSON.
    pub(super) fn text(&self, name: &str) -> Result<String> {
        let value = self.get(name)?;
        ensure!(value.get() != "null", "its field {name:?} is null");
        if value.get().starts_with('"') { Ok(serde_json::from_str(value.get())?) } else { Ok(value.get().into()) }
    }

    pub(super) fn only(&self, names: &[String]) -> Result<Self> {
        names.iter().map(|name| Ok((name.clone(), self.get(name)?))).collect::<Result<_>>().map(Self)
    }

    pub(super) fn json(&self) -> String {
        let field =
            |(name, value): &(String, Box<RawValue>)| format!("{}:{value}", serde_json::Value::from(name.as_str()));
        format!("{{{}}}", Vec::from_iter(self.0.iter().map(field)).join(","))
    }
}

/// Calls `visit` with each case and its line. An error starts with `FILE:LINE`. A file with no telling extension has
/// lines of text, unless `may_have_records` is set and it starts with a JSON object.
pub(super) fn read(path: &Path, may_have_records: bool, mut visit: impl FnMut(u64, Item) -> Result<()>) -> Result<()> {
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?),
    };
    let text = BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source));
    let mut line = 0;
    let read = match path.extension().map(|it| it.to_string_lossy().to_ascii_lowercase()).as_deref() {
        Some("csv" | "tsv") => table::read(text, &mut line, |line, record| visit(line, Item::Record(record))),
        Some("jsonl" | "ndjson") => lines(text, Some(true), &mut line, visit),
        Some("xlsx" | "xls" | "ods" | "parquet" | "gz") => {
            Err(anyhow!("ax reads .jsonl, .csv and lines of text; convert it"))
        }
        _ => lines(text, (!may_have_records).then_some(false), &mut line, visit),
    };
    read.with_context(|| if line == 0 { path.display().to_string() } else { format!("{}:{line}", path.display()) })
}

/// Reads one line, with its end. Returns an empty one at the end of the file.
pub(super) fn next_line(text: &mut impl BufRead) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    text.take(LONGEST_RECORD as u64 + 1).read_until(b'\n', &mut bytes)?;
    ensure!(bytes.len() <= LONGEST_RECORD, "it is over {} MiB; put long data in files", LONGEST_RECORD >> 20);
    Ok(bytes)
}

fn lines(
    mut text: impl BufRead,
    mut is_json: Option<bool>,
    line: &mut u64,
    mut visit: impl FnMut(u64, Item) -> Result<()>,
) -> Result<()> {
    loop {
        *line += 1;
        let whole = String::from_utf8(next_line(&mut text)?).map_err(|_| anyhow!(NOT_UTF8))?;
        let Some(content) = whole.lines().next() else { return Ok(()) };
        // Files that were joined have a byte order mark at the start of each part.
        let start = content.trim_start_matches('\u{feff}').trim();
        if start.is_empty() {
            continue;
        }
        let is_array = start.starts_with('[') && start[1..].trim_start().chars().next().is_none_or(|next| next == '{');
        let item = match *is_json.get_or_insert(start.starts_with('{') || is_array) {
            true if is_array => bail!("it starts a JSON array; write one object on each line, as `jq -c '.[]'` does"),
            true => Item::Record(serde_json::from_str(start).map_err(|why| {
                let cause = why.to_string().replace(" at line 1 column ", ", at column ");
                anyhow!("it is not one JSON object: {cause:.200}; write each record whole on a line of its own")
            })?),
            false => check_line(content).map(|()| Item::Line(content.into())).map_err(anyhow::Error::msg)?,
        };
        visit(*line, item)?;
    }
}
