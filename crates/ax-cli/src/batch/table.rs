//! Reads records from CSV, as spreadsheets and scripts write it. The first row names the fields.

use std::io::{BufRead, Cursor, Read};

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::value::to_raw_value;

use super::dataset::{NOT_UTF8, Record, next_line, repeated};

const SEPARATORS: [u8; 4] = *b"|\t;,";
/// A row that is added at the end. A quote that is never closed swallows it, and would otherwise pass unnoticed.
const LAST_ROW: &str = "\u{1}end\u{1}";

/// The separator that a header has most often outside quotes, or else a comma.
fn separator_of(header: &[u8]) -> u8 {
    let first_row = header.split(|byte| *byte == b'\r').next().unwrap_or_default();
    let unquoted = || first_row.split(|byte| *byte == b'"').step_by(2).flatten();
    SEPARATORS.into_iter().max_by_key(|separator| unquoted().filter(|byte| *byte == separator).count()).unwrap_or(b',')
}

/// `line` is kept at the line that is being read.
pub(super) fn read(
    mut text: impl BufRead,
    line: &mut u64,
    mut visit: impl FnMut(u64, Record) -> Result<()>,
) -> Result<()> {
    let (mut skipped, mut stated) = (0, None);
    let header = loop {
        let first = next_line(&mut text)?;
        match first.trim_ascii() {
            [b's', b'e', b'p', b'=', separator] => stated = Some(*separator),
            [] if !first.is_empty() => {}
            _ => break first,
        }
        skipped += 1;
    };
    let separator = stated.unwrap_or_else(|| separator_of(&header));
    let text = Cursor::new(header).chain(text).chain(Cursor::new(format!("\n{LAST_ROW}\n")));
    let mut rows = csv::ReaderBuilder::new();
    rows.has_headers(false).flexible(true).delimiter(separator);
    let (mut rows, mut row, mut names) =
        (rows.from_reader(UnixLines::new(text)), csv::ByteRecord::new(), None::<Vec<String>>);
    let mut is_spaced = false;
    while rows.read_byte_record(&mut row)? {
        // The reader is now past the row, and any empty lines came before it.
        let inner_lines = row.as_slice().iter().filter(|byte| **byte == b'\n').count() as u64;
        *line = skipped + rows.position().line() - inner_lines - u64::from(!row.as_slice().ends_with(b"\x01\n"));
        let cells = row.iter().map(|cell| Ok(str::from_utf8(cell).map_err(|_| anyhow!(NOT_UTF8))?.to_owned()));
        let mut cells: Vec<String> = cells.collect::<Result<_>>()?;
        if names.is_none() {
            // A header such as `id, name` shows that a space is part of each separator.
            is_spaced = cells.len() > 1 && cells[1..].iter().all(|name| name.starts_with(' '));
        }
        cells.iter_mut().skip(1).filter(|cell| is_spaced && cell.starts_with(' ')).for_each(|cell| _ = cell.remove(0));
        match &names {
            _ if cells == [LAST_ROW] => return Ok(()),
            _ if cells.last().is_some_and(|cell| cell.contains(LAST_ROW)) => break,
            _ if cells.iter().all(|cell| cell.trim().is_empty()) => {}
            None => names = Some(header_of(&cells)?),
            Some(names) => visit(*line, record_of(names, &cells)?)?,
        }
    }
    bail!("a quote that opens in this row is never closed")
}

fn header_of(cells: &[String]) -> Result<Vec<String>> {
    let names = Vec::from_iter(cells.iter().map(|name| name.trim().to_owned()));
    if let Some(name) = repeated(names.iter().filter(|name| !name.is_empty())) {
        bail!("two columns have the name {name:?}");
    }
    Ok(names)
}

fn record_of(names: &[String], cells: &[String]) -> Result<Record> {
    let advice = "the first row must name every column, with no title above it, and a value that holds the separator \
                  needs quotes";
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    ensure!(cells.len() >= named, "it has {} values for {named} columns; {advice}", cells.len());
    let mut record = Record::default();
    for (column, cell) in cells.iter().enumerate() {
        match names.get(column).filter(|name| !name.is_empty()) {
            Some(name) => record.0.push((name.clone(), to_raw_value(cell)?)),
            // pandas and R write their row numbers in a first column that has no name.
            None if cell.trim().is_empty() || (column == 0 && cell.parse::<u64>().is_ok()) => {}
            None => bail!("it has a value in column {}, which has no name; {advice}", column + 1),
        }
    }
    Ok(record)
}

/// Turns `\r\n` and `\r` into `\n`, so that a value of several lines is the same whichever system saved it.
struct UnixLines<R> {
    text: R,
    is_after_return: bool,
}

impl<R> UnixLines<R> {
    fn new(text: R) -> Self {
        Self { text, is_after_return: false }
    }
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            let (read, mut kept) = (self.text.read(buffer)?, 0);
            for index in 0..read {
                let byte = buffer[index];
                if !(std::mem::replace(&mut self.is_after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
