//! Tables as kubectl prints them.

use unicode_width::UnicodeWidthStr;

use crate::text;

const GAP: usize = 3;

/// Remembers its columns' widths, so that rows which come later line up with those before.
#[derive(Default)]
pub(crate) struct Table {
    widths: Vec<usize>,
}

impl Table {
    /// Returns a table whose columns are at least as wide as `cells`.
    pub(crate) fn fitting(cells: &[&str]) -> Self {
        Self { widths: cells.iter().map(|cell| cell.width()).collect() }
    }

    pub(crate) fn render(&mut self, rows: &[Vec<String>]) -> String {
        let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| text::line(cell)).collect()).collect();
        for row in &rows {
            self.widths.resize(self.widths.len().max(row.len()), 0);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.width().max(*width);
            }
        }
        let pad = |(cell, width): (&String, &usize)| format!("{cell}{}", " ".repeat(width - cell.width() + GAP));
        let lines = rows.iter().map(|row| row.iter().zip(&self.widths).map(pad).collect::<String>());
        lines.map(|line| format!("{}\n", line.trim_end())).collect()
    }
}

pub(crate) fn row(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|&cell| cell.into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_their_cells_hold() {
        let mut table = Table::default();
        let first = table.render(&[row(&["NAME", "AGE"]), row(&["日本語", "1s"]), row(&["a\nb", "2s"])]);
        assert_eq!(first, "NAME     AGE\n日本語   1s\na\\nb     2s\n");
        assert_eq!(table.render(&[row(&["c", "3s"])]), "c        3s\n");
    }
}
