//! Docker's wildcards, and the lists of them in `.dockerignore` files. Unlike git's, a pattern always starts at the top.

use std::path::Path;

use regex::{NoExpand, Regex};

use crate::error::{Error, Result};
use crate::patterns::lines;

#[derive(Debug, Clone)]
pub struct Glob {
    whole: Regex,
    anywhere: Regex,
}

impl Glob {
    /// `*` and `?` match within one name of a path, and `**` any number of names.
    pub fn of_path(pattern: &str) -> Result<Self> {
        Self::new(pattern, "[^/]")
    }

    /// `*` and `?` match slashes too.
    pub fn of_text(pattern: &str) -> Result<Self> {
        Self::new(pattern, ".")
    }

    fn new(pattern: &str, one: &str) -> Result<Self> {
        let (mut expression, mut rest, mut in_class) = (String::new(), pattern.chars().peekable(), false);
        let plain = |c: char| regex::escape(c.encode_utf8(&mut [0; 4]));
        while let Some(c) = rest.next() {
            expression += &match (c, in_class) {
                ('\\', _) => plain(rest.next().unwrap_or('\\')),
                ('[', false) if rest.next_if(|c| "^!".contains(*c)).is_some() => "[^".into(),
                ('[', false) | (']' | '-', true) => c.into(),
                ('?', false) => one.into(),
                ('*', false) if rest.next_if_eq(&'*').is_none() => format!("{one}*"),
                ('*', false) if rest.next_if_eq(&'/').is_some() => "(?:.*/)?".into(),
                ('*', false) => ".*".into(),
                _ => plain(c),
            };
            in_class = if in_class { c != ']' } else { c == '[' };
        }
        let invalid = |_| Error::Invalid(format!("{pattern:?} is not a valid pattern; write \\[ for a plain ["));
        let compile = |expression: String| Regex::new(&expression).map_err(invalid);
        Ok(Self { whole: compile(format!("(?s)^(?:{expression})$"))?, anywhere: compile(format!("(?s){expression}"))? })
    }

    pub fn matches(&self, text: &str) -> bool {
        self.whole.is_match(text)
    }

    /// Replaces the first `count` matches in `text`, or all of them if that is zero.
    pub fn replace(&self, text: &str, count: usize, replacement: &str) -> String {
        self.anywhere.replacen(text, count, NoExpand(replacement)).into()
    }
}

/// Patterns that leave paths out, and those after `!` that bring them back. The last one that matches decides.
#[derive(Debug, Clone, Default)]
pub struct Exclusions(Vec<Exclusion>);

#[derive(Debug, Clone)]
struct Exclusion {
    glob: Glob,
    /// For a pattern after `!`, its text before the first wildcard.
    brings_back: Option<String>,
}

impl Exclusions {
    /// Reads a `.dockerignore` file. An error starts with the line's number.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let mut all = Self::default();
        for (number, line) in (1..).zip(lines(text)).filter(|(_, line)| !line.starts_with(b"#")) {
            let added = match line.contains(&0) {
                true => Err(Error::Invalid("it has zero bytes, as UTF-16 text does; save the file as UTF-8".into())),
                false => all.add(&String::from_utf8_lossy(line)),
            };
            added.map_err(|error| Error::Invalid(format!("{number}: {error}")))?;
        }
        Ok(all)
    }

    pub fn add(&mut self, line: &str) -> Result<()> {
        let (pattern, is_exception) = line.trim().strip_prefix('!').map_or((line, false), |pattern| (pattern, true));
        let mut names = Vec::new();
        for name in pattern.trim().split('/') {
            match name {
                "" | "." => {}
                ".." if !names.is_empty() => drop(names.pop()),
                name => names.push(name),
            }
        }
        let pattern = names.join("/");
        let brings_back = pattern.split(['*', '?', '[', '\\']).next().filter(|_| is_exception).map(String::from);
        self.0.push(Exclusion { glob: Glob::of_path(&pattern)?, brings_back });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the relative `path` is left out, by its own name or by that of a folder above it.
    pub fn excludes(&self, path: &Path) -> bool {
        let named = || path.ancestors().filter(|path| !path.as_os_str().is_empty()).map(Path::to_string_lossy);
        let last = self.0.iter().rfind(|exclusion| named().any(|path| exclusion.glob.matches(&path)));
        last.is_some_and(|exclusion| exclusion.brings_back.is_none())
    }

    /// Whether something below a folder that is left out may be brought back.
    pub fn may_bring_back_below(&self, folder: &Path) -> bool {
        let folder = format!("{}/", folder.to_string_lossy());
        let mut starts = self.0.iter().filter_map(|exclusion| exclusion.brings_back.as_deref());
        starts.any(|start| start.starts_with(&folder) || folder.starts_with(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_start_at_the_top_and_the_last_match_decides() {
        let text = "\u{feff}# notes\r\n*.md\r\n!READ*.md\r\n\r\n /build/ \r\n**/*.pyc\r\n./a/../tmp?\r\nlogs\r\n!logs/[k-m]eep\r\n";
        let rules = Exclusions::parse(text.as_bytes()).expect("the rules are valid");
        let excluded = ["x.md", "build/a/b", "c.pyc", "a/b/c.pyc", "tmp1", "logs", "logs/beep"];
        let kept = ["README.md", "docs/x.md", "src/build", "tmp12", "logs/keep", "logs/keep/deep", "# notes"];
        assert_eq!(excluded.map(|path| rules.excludes(Path::new(path))), [true; 7]);
        assert_eq!(kept.map(|path| rules.excludes(Path::new(path))), [false; 7]);
        assert!(rules.may_bring_back_below(Path::new("logs")) && !rules.may_bring_back_below(Path::new("build")));
        assert!(Exclusions::parse(b"a\n[b").expect_err("a class is open").to_string().starts_with("2: "));
    }
}
