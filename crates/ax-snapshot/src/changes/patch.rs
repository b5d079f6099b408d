//! A change in the form that `git apply` takes.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::{StoredChange, contents};
use crate::Space;
use crate::error::{Error, Result};
use crate::folder::{Entry, Node};

/// The size of the largest file in a patch. Both sides of a file are in memory while its patch is made.
pub const LARGEST_IN_PATCH: u64 = 64 << 20;
const CONTEXT_LINES: usize = 3;
/// The time limit for one file's diff. After it, the patch is still right, but may be longer than it need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(5);
const LINK: u32 = 0o120_000;
const BASE85: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A version as git knows it. Mode 0 stands for none.
#[derive(Default)]
struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

impl StoredChange {
    /// Returns the change as a patch, or `None` if a side is larger than [`LARGEST_IN_PATCH`].
    pub fn patch(&self, space: &Space) -> Result<Option<Vec<u8>>> {
        let sides = [self.old.as_ref(), self.new.as_ref()];
        if sides.into_iter().filter_map(contents).any(|content| content.size() > LARGEST_IN_PATCH) {
            return Ok(None);
        }
        let (old, new, mut out) = (Blob::of(space, sides[0])?, Blob::of(space, sides[1])?, Vec::new());
        if old.mode != 0 && new.mode != 0 && (old.mode == LINK) != (new.mode == LINK) {
            let none = Blob::default();
            write(&mut out, &self.path, &old, &none).and_then(|()| write(&mut out, &self.path, &none, &new))
        } else {
            write(&mut out, &self.path, &old, &new)
        }
        .map_err(Error::Visit)?;
        Ok(Some(out))
    }
}

impl Blob {
    fn of(space: &Space, entry: Option<&Entry>) -> Result<Self> {
        Ok(match entry {
            Some(Entry { node: Node::File(content), mode, .. }) => {
                Self { mode: if mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 }, bytes: space.whole(content)? }
            }
            Some(Entry { node: Node::Link(target), .. }) => {
                Self { mode: LINK, bytes: target.as_os_str().as_bytes().into() }
            }
            _ => Self::default(),
        })
    }

    /// Returns git's id for the contents. Git applies a binary patch only to the file with that id.
    fn id(&self) -> String {
        if self.mode == 0 {
            return "0".repeat(40);
        }
        hex::encode(
            Sha1::new().chain_update(format!("blob {}\0", self.bytes.len())).chain_update(&self.bytes).finalize(),
        )
    }
}

fn write(out: &mut Vec<u8>, path: &Path, old: &Blob, new: &Blob) -> io::Result<()> {
    let (a, b) = (quoted("a/", path), quoted("b/", path));
    writeln!(out, "diff --git {a} {b}")?;
    match (old.mode, new.mode) {
        (0, mode) => writeln!(out, "new file mode {mode:o}")?,
        (mode, 0) => writeln!(out, "deleted file mode {mode:o}")?,
        (from, to) if from != to => writeln!(out, "old mode {from:o}\nnew mode {to:o}")?,
        _ => {}
    }
    let (from, to) = (old.id(), new.id());
    if from != to {
        let mode = if old.mode == new.mode { format!(" {:o}", new.mode) } else { String::new() };
        writeln!(out, "index {from}..{to}{mode}")?;
    }
    if old.bytes == new.bytes {
        return Ok(());
    }
    if old.bytes.contains(&0) || new.bytes.contains(&0) {
        writeln!(out, "GIT binary patch")?;
        return literal(out, &new.bytes).and_then(|()| literal(out, &old.bytes));
    }
    for (mark, name, side) in [("---", a, old), ("+++", b, new)] {
        let name = if side.mode == 0 { "/dev/null" } else { &name };
        writeln!(out, "{mark} {name}{}", if name.contains(' ') { "\t" } else { "" })?;
    }
    hunks(out, &old.bytes, &new.bytes)
}

/// Formats the hunks of a text patch. The library's own printer would also end a line at a lone carriage return, which
/// git does not.
fn hunks(out: &mut Vec<u8>, old: &[u8], new: &[u8]) -> io::Result<()> {
    let [old, new] = [old, new].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let steps = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + DIFF_TIMEOUT));
    let range = |start: usize, count: usize| match count {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{count}", start + 1),
    };
    for hunk in group_diff_ops(steps, CONTEXT_LINES) {
        // A hunk opens with context, unless it is at the very start.
        let context = hunk.first().filter(|step| step.tag() == DiffTag::Equal);
        let (from, to) = context.map_or((0, 0), |step| (step.old_range().start, step.new_range().start));
        let from = range(from, hunk.iter().map(|step| step.old_range().len()).sum());
        let to = range(to, hunk.iter().map(|step| step.new_range().len()).sum());
        writeln!(out, "@@ -{from} +{to} @@")?;
        for step in hunk {
            let marked = match step.tag() {
                DiffTag::Equal => [(b' ', &old[step.old_range()]), (b' ', &[][..])],
                DiffTag::Delete => [(b'-', &old[step.old_range()]), (b'+', &[][..])],
                DiffTag::Insert => [(b'-', &[][..]), (b'+', &new[step.new_range()])],
                DiffTag::Replace => [(b'-', &old[step.old_range()]), (b'+', &new[step.new_range()])],
            };
            for (mark, line) in marked.into_iter().flat_map(|(mark, lines)| lines.iter().map(move |line| (mark, *line)))
            {
                out.push(mark);
                out.extend(line);
                if !line.ends_with(b"\n") {
                    out.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
    Ok(())
}

fn literal(out: &mut Vec<u8>, bytes: &[u8]) -> io::Result<()> {
    writeln!(out, "literal {}", bytes.len())?;
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    for line in encoder.finish()?.chunks(52) {
        // The letters count the line's bytes, from A for one.
        out.push(BASE85[9 + line.len()]);
        for group in line.chunks(4) {
            let value = u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
            out.extend((0..5).rev().map(|place| BASE85[(value / 85_u32.pow(place) % 85) as usize]));
        }
        out.push(b'\n');
    }
    writeln!(out)
}

fn quoted(prefix: &str, path: &Path) -> String {
    let escape = |byte: &u8| match *byte {
        b'"' | b'\\' | b'\t' | b'\n' | b'\r' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let name: String = path.as_os_str().as_bytes().iter().map(escape).collect();
    if name.contains('\\') || name.ends_with(' ') { format!("\"{prefix}{name}\"") } else { format!("{prefix}{name}") }
}
