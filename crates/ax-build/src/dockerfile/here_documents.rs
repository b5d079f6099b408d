//! Finds the here-documents that an instruction opens, wherever they stand in it.

use crate::error::{Result, refuse};
use crate::words::{self, Expander, Variables};

pub(super) struct HereDocument<'a> {
    pub(super) delimiter: String,
    /// Its lines as they are written, with the one that ends it.
    pub(super) written: &'a str,
    /// Its text, without the tabs that `<<-` removes.
    pub(super) text: String,
}

/// Reads the here-documents that `header` opens from the start of `following`.
pub(super) fn read<'a>(header: &str, mut following: &'a str) -> Result<Vec<HereDocument<'a>>> {
    let mut documents = Vec::new();
    for (delimiter, strips_tabs) in openings(header) {
        let (mut text, mut length, mut lines) = (String::new(), 0, following.split_inclusive('\n'));
        loop {
            let Some(line) = lines.next() else { refuse!("no line {delimiter} ends its here-document") };
            length += line.len();
            match if strips_tabs { line.trim_start_matches('\t') } else { line } {
                line if line.trim_end_matches('\n') == delimiter => break,
                line => text += line,
            }
        }
        let written;
        (written, following) = following.split_at(length);
        documents.push(HereDocument { delimiter, written, text });
    }
    Ok(documents)
}

/// Returns each delimiter, and whether it follows `<<-`.
fn openings(header: &str) -> Vec<(String, bool)> {
    let (mut words, mut found) = (words::split(header, '\\').into_iter(), Vec::new());
    let (variables, mut arithmetic) = (Variables::new(), 0_usize);
    // A `#` word starts a comment of the shell's.
    while let Some(word) = words.next().filter(|word| !word.starts_with('#')) {
        let opening = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        // Between `((` and `))`, `<<` shifts bits.
        let opening = opening.filter(|rest| arithmetic == 0 && !rest.contains('<'));
        arithmetic = (arithmetic + word.matches("((").count()).saturating_sub(word.matches("))").count());
        let Some(rest) = opening else { continue };
        let (rest, strips_tabs) = rest.strip_prefix('-').map_or((rest, false), |rest| (rest, true));
        let rest = if rest.is_empty() { words.next().unwrap_or_default() } else { rest };
        let written = rest.split([';', '>', '|', '&', ')']).next().unwrap_or_default();
        let delimiter = Expander { variables: &variables, escape: '\\' }.word(written).unwrap_or_default();
        found.extend((!delimiter.is_empty()).then_some((delimiter, strips_tabs)));
    }
    found
}
