//! Paths in a form that the gateway and the server behind it read alike.

use percent_encoding::percent_decode_str;

/// Resolves dot segments, doubled slashes and needless escapes. An error names what servers disagree about.
pub(super) fn normalise(path: &str) -> Result<String, &'static str> {
    let unescaped = unescape(path.strip_prefix('/').ok_or("no slash at its start")?)?;
    let mut segments = Vec::new();
    for segment in unescaped.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop().ok_or("a \"..\" that leaves the root")?),
            // Java's servers drop what follows a semicolon, and Windows drops final dots and spaces.
            _ if segment.starts_with("..") && matches!(segment.as_bytes()[2], b';' | b'%') => {
                return Err("a disguised \"..\"");
            }
            _ if segment.starts_with(';') || segment.starts_with(".;") => return Err("a parameter without a segment"),
            _ => segments.push(segment),
        }
    }
    if matches!(unescaped.rsplit('/').next(), Some("" | "." | "..")) {
        segments.push("");
    }
    Ok(format!("/{}", segments.join("/")))
}

fn unescape(path: &str) -> Result<String, &'static str> {
    let mut plain = String::new();
    let mut rest = path.as_bytes();
    while let [first, after @ ..] = rest {
        let escaped = *first == b'%';
        let byte = if escaped { hex_byte(after).ok_or("a broken escape")? } else { *first };
        rest = if escaped { &after[2..] } else { after };
        match byte {
            b'/' if escaped => return Err("an escaped slash"),
            b'\\' => return Err("a backslash"),
            _ if byte.is_ascii_control() => return Err("a control character"),
            _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => plain.push(byte.into()),
            _ if !escaped && b"/:@!$&'()*+,;=".contains(&byte) => plain.push(byte.into()),
            _ => plain.push_str(&format!("%{byte:02X}")),
        }
    }
    if plain.split("%25").skip(1).any(|after| hex_byte(after.as_bytes()).is_some()) {
        return Err("an escaped escape");
    }
    Ok(plain)
}

fn hex_byte(text: &[u8]) -> Option<u8> {
    let mut byte = [0];
    hex::decode_to_slice(text.get(..2)?, &mut byte).ok().map(|()| byte[0])
}

/// A `*` in `pattern` stands for any text, slashes included. Both are compared with their escapes decoded.
pub(super) fn matches(pattern: &str, path: &str) -> bool {
    let path: Vec<u8> = percent_decode_str(path).collect();
    let mut pieces = pattern.split('*').map(|piece| percent_decode_str(piece).collect::<Vec<u8>>());
    let Some(mut rest) = path.strip_prefix(pieces.next().unwrap_or_default().as_slice()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    for piece in pieces.filter(|piece| !piece.is_empty()) {
        let Some(start) = rest.windows(piece.len()).position(|window| window == piece) else { return false };
        rest = &rest[start + piece.len()..];
    }
    rest.ends_with(&last)
}
