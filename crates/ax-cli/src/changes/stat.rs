//! Sums up a comparison as `git diff --stat` does.

use anyhow::Result;
use ax_proto::v1::DiffRequest;

use super::{path_of, shown};
use crate::client::Client;
use crate::output::say;

const WIDEST_BAR: usize = 40;

#[derive(Default)]
struct Row {
    name: String,
    added: usize,
    removed: usize,
    /// The sizes before and after.
    bytes: (u64, u64),
    is_binary: bool,
    in_hunks: bool,
    /// The start of a line that goes on in the next piece.
    partial: Vec<u8>,
}

impl Row {
    fn count(&mut self, piece: &[u8]) {
        self.partial.extend_from_slice(piece);
        let rest =
            self.partial.split_off(self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        for line in std::mem::replace(&mut self.partial, rest).split(|byte| *byte == b'\n') {
            match line {
                [b'+', ..] if self.in_hunks => self.added += 1,
                [b'-', ..] if self.in_hunks => self.removed += 1,
                [b'@', b'@', ..] => self.in_hunks = true,
                b"GIT binary patch" => self.is_binary = true,
                _ if line.starts_with(b"diff ") => self.in_hunks = false,
                _ => {}
            }
        }
    }
}

pub(crate) async fn print(client: &Client, request: DiffRequest) -> Result<()> {
    let (mut pieces, mut rows) = (client.call(async |ax| ax.diff(request.clone()).await).await?, Vec::<Row>::new());
    while let Some(piece) = pieces.message().await? {
        rows.extend(piece.change.map(|change| Row {
            name: shown(path_of(&change.path)),
            bytes: (change.old.map_or(0, |old| old.size), change.new.map_or(0, |new| new.size)),
            is_binary: piece.too_large,
            ..Row::default()
        }));
        rows.last_mut().into_iter().for_each(|row| row.count(&piece.patch));
    }
    let Some(most) = rows.iter().map(|row| row.added + row.removed).max() else { return Ok(()) };
    let name_width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or_default();
    let count_width = most.to_string().len().max(if rows.iter().any(|row| row.is_binary) { 3 } else { 0 });
    let bar = |mark: &str, lines: usize| mark.repeat((lines * WIDEST_BAR).div_ceil(most.max(WIDEST_BAR)));
    for Row { name, added, removed, bytes: (old, new), is_binary, .. } in &rows {
        let change = match is_binary {
            true => format!("{:>count_width$} {old} -> {new} bytes", "Bin"),
            false => format!("{:>count_width$} {}{}", added + removed, bar("+", *added), bar("-", *removed)),
        };
        say!(" {name:<name_width$} | {}", change.trim_end())?;
    }
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (added, removed) = rows.iter().fold((0, 0), |sum, row| (sum.0 + row.added, sum.1 + row.removed));
    let lines = [(added, "insertion", '+'), (removed, "deletion", '-')].into_iter().filter(|(count, ..)| *count > 0);
    let lines: String = lines.map(|(count, noun, mark)| format!(", {}({mark})", counted(count, noun))).collect();
    say!(" {} changed{lines}", counted(rows.len(), "file"))
}
