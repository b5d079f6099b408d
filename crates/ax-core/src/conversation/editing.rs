//! How the file tools read and change a file's contents. Errors are messages for the model.

use serde::Deserialize;

use crate::output::SHOWN_BYTES;

/// Leaves room for the note that says how to read on.
const PAGE_BYTES: usize = SHOWN_BYTES - 256;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Read {
    pub path: String,
    /// Counts from 1.
    first_line: Option<usize>,
    lines: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Write {
    pub path: String,
    pub content: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Edit {
    pub path: String,
    old: String,
    new: String,
    all: Option<bool>,
}

impl Read {
    pub fn page(&self, file: &[u8]) -> Result<String, String> {
        if file.contains(&0) {
            return Err(format!("It is not text, and has {} bytes. Look at it with bash.", file.len()));
        }
        let text = String::from_utf8_lossy(file);
        let lines = || text.trim_start_matches('\u{feff}').lines();
        let (first, total) = (self.first_line.unwrap_or(1).max(1), lines().count());
        if total == 0 {
            return Ok("[the file is empty]".into());
        }
        if first > total {
            return Err(format!("It has only {total} lines."));
        }
        let (mut page, mut last) = (String::new(), first - 1);
        for line in lines().skip(first - 1).take(self.lines.filter(|count| *count > 0).unwrap_or(usize::MAX)) {
            if !page.is_empty() && page.len() + line.len() >= PAGE_BYTES {
                break;
            }
            let shown = &line[..line.floor_char_boundary(PAGE_BYTES)];
            page.extend([shown, if shown.len() < line.len() { "[the line is cut here]\n" } else { "\n" }]);
            last += 1;
        }
        if last < total {
            page += &format!("[lines {first} to {last} of {total}; read on with first_line {}]", last + 1);
        }
        Ok(page)
    }
}

impl Write {
    pub fn preview(&self) -> String {
        marked('+', &self.content).trim_end_matches('\n').into()
    }
}

impl Edit {
    pub fn preview(&self) -> String {
        let scope = if self.all == Some(true) { "(wherever it occurs)" } else { "" };
        format!("{}{}{scope}", marked('-', &self.old), marked('+', &self.new)).trim_end_matches('\n').into()
    }

    /// The new contents, and the number of places that changed.
    pub fn apply(&self, file: &[u8]) -> Result<(String, usize), String> {
        let text = str::from_utf8(file).map_err(|_| "It is not UTF-8 text. Change it with bash.")?;
        if self.old.is_empty() {
            return Err("`old` is empty. Give the text to replace, or write the whole file.".into());
        }
        // `read` shows no carriage returns, so the model sends none.
        let crlf = |part: &str| part.replace("\r\n", "\n").replace('\n', "\r\n");
        let has_bare_break = self.old.contains('\n') && text.contains(&self.old);
        let (old, new) = if text.contains("\r\n") && !has_bare_break {
            (crlf(&self.old), crlf(&self.new))
        } else {
            (self.old.clone(), self.new.clone())
        };
        match text.matches(&old).count() {
            0 => Err("`old` is not in it. Read the file, and copy the text exactly.".into()),
            count @ 2.. if self.all != Some(true) => {
                Err(format!("`old` is in it {count} times. Add the lines around it, or set `all`."))
            }
            count if count.saturating_mul(new.len()) > crate::message::MAX_MESSAGE_BYTES => {
                Err("It would grow by more than 16 MiB. Change it with bash.".into())
            }
            count => Ok((text.replace(&old, &new), count)),
        }
    }
}

fn marked(mark: char, text: &str) -> String {
    text.split_terminator('\n').map(|line| format!("{mark} {line}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(file: &str, old: &str, new: &str, all: bool) -> Result<String, String> {
        let edit = Edit { path: String::new(), old: old.into(), new: new.into(), all: Some(all) };
        edit.apply(file.as_bytes()).map(|(text, _)| text)
    }

    fn read(file: &str, first_line: usize, lines: Option<usize>) -> Result<String, String> {
        Read { path: String::new(), first_line: Some(first_line), lines }.page(file.as_bytes())
    }

    #[test]
    fn an_edit_needs_one_match_unless_it_asks_for_all() {
        assert_eq!(edit("a b a", "b", "c", false), Ok("a c a".into()));
        assert_eq!(edit("a b a", "a", "c", true), Ok("c b c".into()));
        assert!(edit("a b a", "a", "c", false).is_err_and(|why| why.contains("2 times")));
        assert!(edit("a", "x", "c", false).is_err() && edit("a", "", "c", true).is_err());
    }

    #[test]
    fn what_was_read_from_a_windows_file_edits_it_and_keeps_its_line_ends() {
        let file = "\u{feff}a\r\nb\r\nc\r\n";
        assert_eq!(read(file, 1, None), Ok("a\nb\nc\n".into()));
        assert_eq!(edit(file, "a\nb", "x\ny", false), Ok("\u{feff}x\r\ny\r\nc\r\n".into()));
        assert_eq!(edit(file, "c", "c\nd", false), Ok("\u{feff}a\r\nb\r\nc\r\nd\r\n".into()));
    }

    #[test]
    fn a_long_file_is_read_in_pages_that_say_how_to_go_on() {
        assert_eq!(read("a\nb\nc", 2, Some(1)), Ok("b\n[lines 2 to 2 of 3; read on with first_line 3]".into()));
        assert!(read("a", 2, None).is_err() && read("\0", 1, None).is_err());
        for file in ["line\n".repeat(20_000), "é".repeat(50_000) + "\nend"] {
            assert!(read(&file, 1, None).is_ok_and(|page| page.len() <= SHOWN_BYTES && page.contains("read on")));
        }
    }
}
