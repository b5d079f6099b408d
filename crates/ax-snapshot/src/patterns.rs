//! What `.gitignore` and `.axignore` files say of a path, whether they are on disk or in a snapshot.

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
    /// Outermost first.
    ax: Vec<Rc<Gitignore>>,
    git: Vec<Rc<Gitignore>>,
    /// From git's configuration and `.git/info/exclude`. Any `.gitignore` wins over these.
    excludes: Vec<Rc<Gitignore>>,
    pub(crate) ignores_case: bool,
    /// The folders on the way to what an `.axignore` brings back.
    ways: Vec<PathBuf>,
    pub(crate) reach: Reach,
}

/// How much of a folder is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Reach {
    #[default]
    Unignored,
    /// It is ignored, but holds files that git tracks or that an `.axignore` brings back.
    Tracked,
    /// An `.axignore` brought it back, so git's patterns are not meant for what is in it.
    Restored,
    Everything,
}

impl Patterns {
    /// Adds one of [`FILES`]. Returns the first line of an `.axignore` that makes no sense, with its number. Git passes
    /// over such a line, so working repositories have them in a `.gitignore`.
    pub(crate) fn add(&mut self, folder: &Path, name: &str, bytes: &[u8]) -> Option<(usize, ignore::Error)> {
        let (rules, bad) = self.read(folder, name == AXIGNORE, bytes);
        if name == AXIGNORE { &mut self.ax } else { &mut self.git }.extend(rules);
        bad
    }

    /// Adds rules that git applies to the whole of the repository at `top`.
    pub(crate) fn add_excludes(&mut self, top: &Path, bytes: &[u8]) {
        let (rules, _) = self.read(top, false, bytes);
        self.excludes.extend(rules);
    }

    fn read(
        &mut self,
        folder: &Path,
        is_ax: bool,
        bytes: &[u8],
    ) -> (Option<Rc<Gitignore>>, Option<(usize, ignore::Error)>) {
        let (mut builder, mut bad) = (GitignoreBuilder::new(folder), None);
        let _ = builder.case_insensitive(self.ignores_case);
        for (number, line) in (1..).zip(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').lines()) {
            let plain = with_plain_braces(line);
            match (builder.add_line(None, &plain).map(drop), line.strip_prefix('!')) {
                _ if !is_ax => continue,
                (Err(error), _) => bad = bad.or(Some((number, error))),
                (Ok(()), Some(wanted)) => {
                    let parents = Path::new(wanted.trim_start_matches('/')).parent().unwrap_or(Path::new("")).iter();
                    let plain = parents.take_while(|name| !name.to_string_lossy().contains(['*', '?', '[', '\\']));
                    self.ways.push(folder.iter().chain(plain).collect());
                }
                (Ok(()), None) => {}
            }
            // In an `.axignore`, `*.{pem,key}` is a choice as well.
            if plain != line {
                let _ = builder.add_line(None, line);
            }
        }
        (builder.build().ok().map(Rc::new), bad)
    }

    /// Whether an entry is kept and, for a folder, how much of what is in it.
    pub(crate) fn keeps(&self, path: &Path, is_folder: bool) -> Option<Reach> {
        if self.reach == Reach::Everything {
            return Some(Reach::Everything);
        }
        let ax = innermost(&self.ax, path, is_folder);
        if path.ends_with(GIT) {
            let named = matches!(ax, Match::Ignore(rule) if rule.original().trim_end_matches('/').ends_with(GIT));
            return (!named).then_some(Reach::Everything);
        }
        let git_keeps = self.reach == Reach::Unignored
            && !innermost(&self.git, path, is_folder).or(innermost(&self.excludes, path, is_folder)).is_ignore();
        match ax {
            Match::Ignore(_) => None,
            _ if git_keeps => Some(Reach::Unignored),
            Match::Whitelist(_) => Some(Reach::Restored),
            Match::None if self.reach == Reach::Restored => Some(Reach::Restored),
            Match::None => (is_folder && self.ways.iter().any(|way| way.starts_with(path))).then_some(Reach::Tracked),
        }
    }

    /// Whether an entry that is not kept is kept after all if git tracks it, or something in it.
    pub(crate) fn spares_tracked(&self, path: &Path, is_folder: bool) -> bool {
        !innermost(&self.ax, path, is_folder).is_ignore()
    }
}

/// Git reads braces as plain characters, where the library reads a choice.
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

fn innermost<'a>(files: &'a [Rc<Gitignore>], path: &Path, is_folder: bool) -> Match<&'a Glob> {
    files.iter().rev().map(|file| file.matched(path, is_folder)).find(|found| !found.is_none()).unwrap_or(Match::None)
}
