//! Shows text to somebody who is asked to approve it. Every script stays readable, and whatever has no shape of its
//! own, or would reorder its neighbours, is spelt out.

/// Replaces each character that cannot be seen, line breaks included, with its escape.
pub fn spelt_out(text: &str) -> String {
    let is_letter = |character: Option<char>| character.is_some_and(|found| !found.is_ascii() && !is_hidden(found));
    let (mut shown, mut previous, mut characters) = (String::with_capacity(text.len()), None, text.chars().peekable());
    while let Some(character) = characters.next() {
        // Persian, the Indic scripts and emoji are spelt with joiners and with the selectors of an emoji's style.
        let is_spelling = match character {
            '\u{200c}' | '\u{200d}' => is_letter(previous) && is_letter(characters.peek().copied()),
            '\u{fe0e}' | '\u{fe0f}' => is_letter(previous),
            _ => false,
        };
        if is_hidden(character) && !is_spelling {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
        previous = Some(character);
    }
    shown
}

fn is_hidden(character: char) -> bool {
    match character {
        ' '..='~' => false,
        // The marks and letters that Unicode lists as Default_Ignorable_Code_Point, and the blank Braille pattern.
        '\u{34f}'
        | '\u{115f}'
        | '\u{1160}'
        | '\u{17b4}'
        | '\u{17b5}'
        | '\u{180b}'..='\u{180f}'
        | '\u{2800}'
        | '\u{3164}'
        | '\u{fe00}'..='\u{fe0f}'
        | '\u{ffa0}'
        | '\u{e0100}'..='\u{e01ef}' => true,
        // A string escapes a combining mark only at its start, and anything unprintable everywhere.
        _ => String::from_iter(['a', character]).escape_debug().count() > 2,
    }
}

/// The text in `bytes`, with `\xNN` for each byte that is not UTF-8.
pub fn decoded(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// At most the first `longest` bytes, cut between characters, and the number of those that are left out.
pub fn start(bytes: &[u8], longest: usize) -> (&[u8], usize) {
    let is_boundary = |at: &usize| bytes.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
    let end = (longest.saturating_sub(3)..=longest).rfind(is_boundary).unwrap_or(longest).min(bytes.len());
    (&bytes[..end], bytes.len() - end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_script_stays_readable() {
        for text in
            ["नमस्ते दुनिया", "สวัสดีครับ", "می\u{200c}خواهم", "שָׁלוֹם", "e\u{301} 日本語 👩\u{200d}💻 ❤\u{fe0f}", "'\"\\"]
        {
            assert_eq!(spelt_out(text), text);
        }
    }

    #[test]
    fn what_has_no_shape_is_spelt_out() {
        for hidden in "\n\x1b\u{9b}\u{a0}\u{202e}\u{200b}\u{200d}\u{fe0f}\u{3164}\u{e0041}\u{e0100}".chars() {
            assert_eq!(spelt_out(&format!("a{hidden}b")), format!("a{}b", hidden.escape_default()));
        }
        assert_eq!(spelt_out("❤\u{fe0f}\u{fe0f}"), "❤\u{fe0f}\\u{fe0f}");
    }

    #[test]
    fn bytes_are_cut_between_characters_and_none_is_lost() {
        assert_eq!(start("aनम".as_bytes(), 5), ("aन".as_bytes(), 3));
        assert_eq!(start(b"ab", 5), (&b"ab"[..], 0));
        assert_eq!(decoded(b"a\xff\xc3\xa9"), "a\\xffé");
    }
}
