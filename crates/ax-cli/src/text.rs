//! Makes text from users and agents safe to print: none of it reaches a terminal as a control sequence.

fn escape(text: &str, needs_it: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_it(character) { escaped.extend(character.escape_default()) } else { escaped.push(character) }
    }
    escaped
}

/// Escapes control characters in running text. Newlines and tabs are kept.
pub(crate) fn prose(text: &str) -> String {
    escape(&text.replace('\r', ""), |character| character.is_control() && !matches!(character, '\n' | '\t'))
}

/// Escapes text that shares a line with other text, so that it can neither break nor reorder the line.
pub(crate) fn line(text: &str) -> String {
    escape(text, |character| {
        character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    })
}

/// Like [`line`], cut to `longest` characters.
pub(crate) fn excerpt(text: &str, longest: usize) -> String {
    match text.char_indices().nth(longest) {
        Some((end, _)) => line(&text[..end]) + "…",
        None => line(text),
    }
}

/// Formats text that the user is asked to approve. Invisible characters are escaped, and each line is marked as quoted.
pub(crate) fn exact(text: &str) -> String {
    text.split('\n').map(|line| format!("  | {}\n", ax_core::visible::spelt_out(line))).collect()
}

/// Quotes `text` as one word of a shell command.
pub(crate) fn word(text: &str) -> String {
    let plain = |character: char| character.is_ascii_alphanumeric() || "-_./:=,@+%".contains(character);
    if !text.is_empty() && text.chars().all(plain) {
        return text.into();
    }
    format!("'{}'", line(text).replace('\'', r"'\''"))
}

pub(crate) fn command(words: &[impl AsRef<str>]) -> String {
    words.iter().map(|text| word(text.as_ref())).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_lets_a_control_sequence_through() {
        for form in [prose, line, exact, word] {
            let shown = form("a\x1b[2J\u{9b}31m\x07\x08\r\x7fb");
            assert!(!shown.trim_end().contains(char::is_control), "{shown:?}");
        }
    }

    #[test]
    fn prose_keeps_its_lines_and_scripts() {
        assert_eq!(prose("é\r\n\tनमस्ते 👩‍💻"), "é\n\tनमस्ते 👩‍💻");
    }

    #[test]
    fn a_question_shows_what_would_be_hidden() {
        assert_eq!(exact("rm 'é'\r\u{202e}\u{200b}\nls \\"), "  | rm 'é'\\r\\u{202e}\\u{200b}\n  | ls \\\n");
    }

    #[test]
    fn a_command_is_quoted_for_a_shell() {
        assert_eq!(command(&["sh", "-c", "echo 'a' $B", ""]), r"sh -c 'echo '\''a'\'' $B' ''");
    }
}
