//! The quotes, escapes and variables in an instruction's words, which follow a small part of the shell's rules.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use ax_snapshot::Glob;

use crate::error::{Result, refuse};

/// How deep `${a:-${b:-…}}` may go.
const DEEPEST: usize = 32;
const LONGEST_VALUE: usize = 1 << 20;

pub(crate) type Variables = BTreeMap<String, String>;

/// Returns the word that stands for exactly `text`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Splits at the spaces that are neither quoted nor escaped. The words keep their quotes and escapes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |c: char| {
        match (std::mem::take(&mut is_escaped), quote) {
            (true, _) => {}
            (_, Some(open)) if c == open => quote = None,
            (_, Some('\'')) => {}
            _ if c == escape => is_escaped = true,
            (_, None) if matches!(c, '"' | '\'') => quote = Some(c),
            (_, None) => return c.is_whitespace(),
            _ => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

#[derive(Clone, Copy)]
pub(crate) struct Expander<'a> {
    pub(crate) variables: &'a Variables,
    pub(crate) escape: char,
}

impl Expander<'_> {
    /// Replaces the variables in `text`, and removes its quotes and escapes.
    pub(crate) fn word(self, text: &str) -> Result<String> {
        Scanner { expander: self, rest: text.chars().peekable(), keeps_quotes: false, depth: 0 }.until(None)
    }

    /// Like [`Self::word`] for the text of a here-document, in which quotes are plain characters.
    pub(crate) fn here_document(self, text: &str) -> Result<String> {
        let expander = Self { escape: '\\', ..self };
        Scanner { expander, rest: text.chars().peekable(), keeps_quotes: true, depth: 0 }.until(None)
    }
}

struct Scanner<'a> {
    expander: Expander<'a>,
    rest: Peekable<Chars<'a>>,
    keeps_quotes: bool,
    depth: usize,
}

impl Scanner<'_> {
    /// Expands up to `end`, which it consumes, or else to the end of the text.
    fn until(&mut self, end: Option<char>) -> Result<String> {
        let mut result = String::new();
        loop {
            match self.rest.next() {
                next if next == end => return Ok(result),
                None => refuse!("a `${{` is not closed"),
                Some('$') => result += &self.variable()?,
                Some('\'') if !self.keeps_quotes => self.quoted('\'', &mut result)?,
                Some('"') if !self.keeps_quotes => self.quoted('"', &mut result)?,
                Some(c) if c == self.expander.escape => result.extend(self.rest.next()),
                Some(c) => result.push(c),
            }
            if result.len() > LONGEST_VALUE {
                refuse!("a value is over {} MiB", LONGEST_VALUE >> 20);
            }
        }
    }

    fn quoted(&mut self, quote: char, result: &mut String) -> Result<()> {
        let escape = self.expander.escape;
        while result.len() <= LONGEST_VALUE {
            match self.rest.next() {
                None => refuse!("a {quote} is not closed"),
                Some(c) if c == quote => break,
                Some('$') if quote == '"' => *result += &self.variable()?,
                Some(c) if quote == '"' && c == escape => {
                    result.push(self.rest.next_if(|next| ['"', '$', escape].contains(next)).unwrap_or(c));
                }
                Some(c) => result.push(c),
            }
        }
        Ok(())
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.rest.next_if(|c| "@*#?-$!".contains(*c)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let belongs = |c: &char| if is_number { c.is_ascii_digit() } else { c.is_alphanumeric() || *c == '_' };
        std::iter::from_fn(|| self.rest.next_if(belongs)).collect()
    }

    /// Expands what follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = self.expander.variables.get(&name).cloned();
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => refuse!("`${{` needs a variable's name"),
            (true, false) if self.depth == DEEPEST => refuse!("variables are nested more than {DEEPEST} deep"),
            (true, false) => self.depth += 1,
        }
        let result = self.modified(&name, value);
        self.depth -= 1;
        result
    }

    /// Applies what follows the name in `${name…}`.
    fn modified(&mut self, name: &str, value: Option<String>) -> Result<String> {
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let set = value.clone().filter(|value| !has_colon || !value.is_empty());
        let value = value.unwrap_or_default();
        Ok(match (self.rest.next(), has_colon) {
            (Some('}'), false) => value,
            (Some('-'), _) => set.unwrap_or(self.until(Some('}'))?),
            (Some('+'), _) => set.and(Some(self.until(Some('}'))?)).unwrap_or_default(),
            (Some('?'), _) => match (set, self.until(Some('}'))?) {
                (Some(value), _) => value,
                (None, why) if why.is_empty() => refuse!("{name} has no value; give it one with --build-arg"),
                (None, why) => refuse!("{name}: {why}"),
            },
            (Some(side @ ('#' | '%')), false) => {
                let is_longest = self.rest.next_if_eq(&side).is_some();
                trimmed(&value, &Glob::of_text(&self.until(Some('}'))?)?, side == '#', is_longest).into()
            }
            (Some('/'), false) => {
                let is_each = self.rest.next_if_eq(&'/').is_some();
                let pattern = Glob::of_text(&self.until(Some('/'))?)?;
                pattern.replace(&value, usize::from(!is_each), &self.until(Some('}'))?)
            }
            (None, _) => refuse!("a `${{` is not closed"),
            (Some(other), _) => refuse!("`${{{name}` cannot go on with {other:?}; there are :- :+ :? - + ? # % and /"),
        })
    }
}

fn trimmed<'a>(value: &'a str, pattern: &Glob, at_start: bool, is_longest: bool) -> &'a str {
    let cuts = value.char_indices().map(|(index, _)| index).chain([value.len()]).map(|index| value.split_at(index));
    let mut rests = cuts.filter_map(|(start, end)| match at_start {
        true => pattern.matches(start).then_some(end),
        false => pattern.matches(end).then_some(start),
    });
    if at_start == is_longest { rests.next_back() } else { rests.next() }.unwrap_or(value)
}
