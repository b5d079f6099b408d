//! What `.gitignore` and `.axignore` files say of a path, whether they are on disk or in a snapshot.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder, Glob};

pub(crate) const GIT: &str = ".git";
const AXIGNORE: &str = ".axignore";
/// The names of the files that hold a folder's ignore rules.
pub const FILES: [&str; 2] = [".gitignore", AXIGNORE];

/// The patterns in force in one folder. All paths are absolute.
#[derive(Clone, Default)]
pub(crate) struct Patterns {
    /// The rules of `.axignore` files, outermost first.
    ax: Vec<Rc<Lines>>,
    git: Vec<Rc<Lines>>,
    /// The rules from git's configuration and `.git/info/exclude`. Any `.gitignore` wins over these.
    excludes: Vec<Rc<Lines>>,
    pub(crate) ignores_case: bool,
    /// The folders on the way to what an `.axignore` brings back.
    restored_parents: Vec<PathBuf>,
    pub(crate) inclusion: Inclusion,
}

/// Consecutive lines of one file.
struct Lines {
    rules: Gitignore,
    /// Whether the lines are not UTF-8. Git compares bytes and the library takes only text, so such lines and each path
    /// are read as Latin-1.
    as_bytes: bool,
}

/// The number of a line that cannot be used, and the cause.
pub(crate) type BadLine = (usize, String);

/// How much of a folder is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Inclusion {
    #[default]
    Unignored,
    /// The folder is ignored, but holds files that git tracks or that an `.axignore` brings back.
    Tracked,
    /// An `.axignore` brought it back, so git's patterns are not meant for what is in it.
    Restored,
    Everything,
}

impl Patterns {
    /// Adds one of [`FILES`]. Returns the first line that cannot be used. Git passes over a pattern that makes no sense,
    /// so working repositories have them in a `.gitignore`, and only those of an `.axignore` count.
    pub(crate) fn add(&mut self, folder: &Path, name: &str, bytes: &[u8]) -> Option<BadLine> {
        let (rules, bad) = self.read(folder, name == AXIGNORE, bytes);
        if name == AXIGNORE { &mut self.ax } else { &mut self.git }.extend(rules);
        bad
    }

    /// Adds rules that git applies to the whole of the repository at `top`.
    pub(crate) fn add_excludes(&mut self, top: &Path, bytes: &[u8]) -> Option<BadLine> {
        let (rules, bad) = self.read(top, false, bytes);
        self.excludes.extend(rules);
        bad
    }

    fn read(&mut self, folder: &Path, is_ax: bool, bytes: &[u8]) -> (Vec<Rc<Lines>>, Option<BadLine>) {
        let lines: Vec<(usize, &[u8])> = (1..).zip(lines(bytes)).filter(|(_, line)| !line.starts_with(b"#")).collect();
        let (mut groups, mut bad) = (Vec::new(), None);
        let is_text = |line: &[u8]| str::from_utf8(line).is_ok();
        for group in lines.chunk_by(|a, b| is_text(a.1) == is_text(b.1)) {
            let as_bytes = !is_text(group[0].1);
            let mut builder = GitignoreBuilder::new(if as_bytes { latin1_path(folder) } else { folder.into() });
            let _ = builder.case_insensitive(self.ignores_case);
            for &(number, raw) in group {
                let line = if as_bytes { latin1(raw) } else { String::from_utf8_lossy(raw).into() };
                let plain = with_plain_braces(&line);
                let cause = match builder.add_line(None, &plain).err() {
                    _ if raw.contains(&0) => {
                        Some("it has zero bytes, as UTF-16 text does; save the file as UTF-8".into())
                    }
                    _ if as_bytes && line.contains(['?', '[']) => {
                        Some("a line that is not UTF-8 cannot use ? or [; use * or the whole name".into())
                    }
                    error => error.filter(|_| is_ax).map(|error| error.to_string()),
                };
                if let Some(cause) = cause {
                    bad = bad.or(Some((number, cause)));
                } else if let Some(wanted) = raw.strip_prefix(b"!").filter(|_| is_ax) {
                    let parents = Path::new(OsStr::from_bytes(wanted)).parent().unwrap_or(Path::new("")).iter();
                    let plain = parents.take_while(|name| !name.to_string_lossy().contains(['*', '?', '[', '\\']));
                    self.restored_parents.push(folder.iter().chain(plain.filter(|name| *name != "/")).collect());
                }
                // In an `.axignore`, `*.{pem,key}` is a choice as well.
                if is_ax && plain != line {
                    let _ = builder.add_line(None, &line);
                }
            }
            groups.extend(builder.build().ok().map(|rules| Rc::new(Lines { rules, as_bytes })));
        }
        (groups, bad)
    }

    /// Returns whether an entry is kept and, for a folder, how much of what is in it.
    pub(crate) fn keeps(&self, path: &Path, is_folder: bool) -> Option<Inclusion> {
        if self.inclusion == Inclusion::Everything {
            return Some(Inclusion::Everything);
        }
        let ax = innermost(&self.ax, path, is_folder);
        if path.ends_with(GIT) {
            let named = matches!(ax, Match::Ignore(rule) if rule.original().trim_end_matches('/').ends_with(GIT));
            return (!named).then_some(Inclusion::Everything);
        }
        let git_keeps = self.inclusion == Inclusion::Unignored
            && !innermost(&self.git, path, is_folder).or(innermost(&self.excludes, path, is_folder)).is_ignore();
        match ax {
            Match::Ignore(_) => None,
            _ if git_keeps => Some(Inclusion::Unignored),
            Match::Whitelist(_) => Some(Inclusion::Restored),
            Match::None if self.inclusion == Inclusion::Restored => Some(Inclusion::Restored),
            Match::None => (is_folder && self.restored_parents.iter().any(|parent| parent.starts_with(path)))
                .then_some(Inclusion::Tracked),
        }
    }

    /// Returns whether an entry that is not kept is kept after all if git tracks it, or something in it.
    pub(crate) fn keeps_if_tracked(&self, path: &Path, is_folder: bool) -> bool {
        !innermost(&self.ax, path, is_folder).is_ignore()
    }
}

/// Splits an ignore file into lines, which may end in LF, CRLF or CR, and drops a byte order mark.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    text.split(|byte| *byte == b'\n').flat_map(|line| {
        let mut rest = Some(line.strip_suffix(b"\r").unwrap_or(line));
        std::iter::from_fn(move || {
            let line = rest?;
            // The rules `Icon\r` and `Icon[\r]` name a file that macOS makes, so those carriage returns end no line.
            let end = line.windows(2).position(|pair| pair[0] == b'\r' && pair[1] != b']');
            rest = end.map(|end| &line[end + 1..]);
            Some(&line[..end.unwrap_or(line.len())])
        })
    })
}

/// Escapes braces. Git reads them as plain characters, where the library reads a choice.
fn with_plain_braces(line: &str) -> String {
    let (mut escaped, mut in_class, mut plain) = (false, false, String::new());
    for c in line.chars() {
        match c {
            _ if escaped => {}
            '[' | ']' => in_class = c == '[',
            '{' | '}' if !in_class => plain.push('\\'),
            _ => {}
        }
        escaped = c == '\\' && !escaped;
        plain.push(c);
    }
    plain
}

fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

fn latin1_path(path: &Path) -> PathBuf {
    latin1(path.as_os_str().as_bytes()).into()
}

fn innermost<'a>(groups: &'a [Rc<Lines>], path: &Path, is_folder: bool) -> Match<&'a Glob> {
    let matched = |lines: &'a Rc<Lines>| match lines.as_bytes {
        true => lines.rules.matched(latin1_path(path), is_folder),
        false => lines.rules.matched(path, is_folder),
    };
    groups.iter().rev().map(matched).find(|found| !found.is_none()).unwrap_or(Match::None)
}
