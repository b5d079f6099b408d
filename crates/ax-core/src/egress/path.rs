//! Paths, and the different ways in which servers read them.
//!
//! Some servers take `%2F` for a slash, or decode twice, and others do not. A pattern allows a path only if it matches
//! under both readings, and holds it for an approval if it matches under either.

use percent_encoding::{percent_decode, percent_decode_str};

/// How many times the most eager chain of servers is taken to decode a path.
const MOST_DECODINGS: usize = 3;

/// Resolves dot segments, doubled slashes and needless escapes. An error names what servers disagree about.
pub(super) fn normalise(path: &str) -> Result<String, &'static str> {
    let unescaped = unescape(path.strip_prefix('/').ok_or("no slash at its start")?)?;
    let mut segments = Vec::new();
    for segment in unescaped.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop().ok_or("a \"..\" that leaves the root")?),
            _ => {
                check_segment(segment)?;
                segments.push(segment);
            }
        }
    }
    if matches!(unescaped.rsplit('/').next(), Some("" | "." | "..")) {
        segments.push("");
    }
    Ok(format!("/{}", segments.join("/")))
}

/// Refuses a segment that could lead elsewhere once a server has decoded it.
fn check_segment(segment: &str) -> Result<(), &'static str> {
    let decoded = eagerly(segment);
    if decoded.iter().any(u8::is_ascii_control) {
        return Err("a control character");
    } else if percent_decode(&decoded).count() != decoded.len() {
        return Err("an escape that is escaped again and again");
    }
    decoded.split(|byte| *byte == b'/').try_for_each(|part| match part {
        // Java's servers drop what follows a semicolon, and Windows drops final dots and spaces.
        b"." | b".." | [b'.', b'.', b';' | b' ' | b'%' | 0x80.., ..] => Err("a disguised \".\" or \"..\""),
        [b';', ..] | [b'.', b';', ..] => Err("a parameter without a segment"),
        _ => Ok(()),
    })
}

fn unescape(path: &str) -> Result<String, &'static str> {
    let mut plain = String::new();
    let mut rest = path.as_bytes();
    while let [first, after @ ..] = rest {
        let escaped = *first == b'%';
        let byte = if escaped { hex_byte(after).ok_or("a broken escape")? } else { *first };
        rest = if escaped { &after[2..] } else { after };
        match byte {
            _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => plain.push(byte.into()),
            _ if !escaped && b"/:@!$&'()*+,;=".contains(&byte) => plain.push(byte.into()),
            _ => plain.push_str(&format!("%{byte:02X}")),
        }
    }
    Ok(plain)
}

fn hex_byte(text: &[u8]) -> Option<u8> {
    let mut byte = [0];
    hex::decode_to_slice(text.get(..2)?, &mut byte).ok().map(|()| byte[0])
}

/// Normalised text as a server reads it that keeps escaped separators apart from real ones.
fn strictly(text: &str) -> Vec<u8> {
    percent_decode_str(&text.replace("%25", "%2525").replace("%2F", "%252F").replace("%5C", "%255C")).collect()
}

/// Text as a server reads it that decodes all it can, takes a backslash for a slash, and merges slashes.
fn eagerly(text: &str) -> Vec<u8> {
    let mut bytes = (0..MOST_DECODINGS).fold(Vec::from(text), |bytes, _| percent_decode(&bytes).collect());
    bytes.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
    bytes.dedup_by(|next, last| *next == b'/' && *last == b'/');
    bytes
}

/// Whether every server takes the normalised `path` for one that `pattern` covers.
pub(super) fn matches(pattern: &str, path: &str) -> bool {
    matches_as(strictly, pattern, path) && matches_as(eagerly, pattern, path)
}

/// Whether any server might.
pub(super) fn may_match(pattern: &str, path: &str) -> bool {
    matches_as(strictly, pattern, path) || matches_as(eagerly, pattern, path)
}

/// Whether `path` matches byte for byte, without being normalised.
pub(super) fn matches_as_written(pattern: &str, path: &str) -> bool {
    matches_as(|text| text.into(), pattern, path)
}

pub(super) fn has_dot_segment(path: &str) -> bool {
    eagerly(path).split(|byte| *byte == b'/').any(|segment| matches!(segment, b"." | b".."))
}

/// A `*` in `pattern` stands for any text, slashes included.
fn matches_as(read: fn(&str) -> Vec<u8>, pattern: &str, path: &str) -> bool {
    let (path, mut pieces) = (read(path), pattern.split('*').map(read));
    let Some(mut rest) = path.strip_prefix(pieces.next().unwrap_or_default().as_slice()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    for piece in pieces.filter(|piece| !piece.is_empty()) {
        let Some(start) = rest.windows(piece.len()).position(|window| window == piece) else { return false };
        rest = &rest[start + piece.len()..];
    }
    rest.ends_with(&last)
}
