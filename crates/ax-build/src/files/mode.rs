//! The value of `--chmod`, which is octal or written as for `chmod`.

use crate::error::{Result, refuse};

const ALL: u32 = 0o7777;
const EXECUTABLE: u32 = 0o111;

pub(super) struct ModeChange(Vec<Clause>);

struct Clause {
    /// The bits that it concerns.
    who: u32,
    operator: char,
    bits: u32,
    /// `X`: folders, and files that somebody may run, get `x`.
    keeps_executable: bool,
}

impl ModeChange {
    /// An empty text changes nothing.
    pub(super) fn parse(text: &str) -> Result<Self> {
        if let Ok(bits @ 0..=ALL) = u32::from_str_radix(text, 8) {
            return Ok(Self(vec![Clause { who: ALL, operator: '=', bits, keeps_executable: false }]));
        }
        let mut clauses = Vec::new();
        for part in text.split(',').filter(|_| !text.is_empty()) {
            let (mut who, before) = (0, clauses.len());
            for c in part.chars() {
                match (c, clauses[before..].last_mut()) {
                    ('u', None) => who |= 0o4700,
                    ('g', None) => who |= 0o2070,
                    ('o', None) => who |= 0o1007,
                    ('a', None) => who = ALL,
                    ('+' | '-' | '=', _) => {
                        let who = if who == 0 { ALL } else { who };
                        clauses.push(Clause { who, operator: c, bits: 0, keeps_executable: false });
                    }
                    ('r', Some(Clause { bits, .. })) => *bits |= 0o444,
                    ('w', Some(Clause { bits, .. })) => *bits |= 0o222,
                    ('x', Some(Clause { bits, .. })) => *bits |= EXECUTABLE,
                    ('s', Some(Clause { bits, .. })) => *bits |= 0o6000,
                    ('t', Some(Clause { bits, .. })) => *bits |= 0o1000,
                    ('X', Some(clause)) => clause.keeps_executable = true,
                    _ => refuse!("--chmod={text} is not a mode, such as 755 or u=rwX,go=rX"),
                }
            }
            if clauses.len() == before {
                refuse!("--chmod={text} is not a mode, such as 755 or u=rwX,go=rX");
            }
        }
        Ok(Self(clauses))
    }

    pub(super) fn apply(&self, mode: u32, is_folder: bool) -> u32 {
        self.0.iter().fold(mode, |mode, clause| {
            let gets_x = clause.keeps_executable && (is_folder || mode & EXECUTABLE != 0);
            let bits = (clause.bits | if gets_x { EXECUTABLE } else { 0 }) & clause.who;
            match clause.operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !clause.who | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_are_octal_or_symbolic() {
        let changed = |text, mode, is_folder| ModeChange::parse(text).map(|change| change.apply(mode, is_folder)).ok();
        assert_eq!([changed("", 0o600, false), changed("0755", 0o4600, false)], [Some(0o600), Some(0o755)]);
        assert_eq!(
            [changed("u=rwX,go=rX", 0o600, false), changed("u=rwX,go=rX", 0o600, true)],
            [Some(0o644), Some(0o755)]
        );
        assert_eq!([changed("+x", 0o644, false), changed("u+s-w,o=", 0o755, false)], [Some(0o755), Some(0o4550)]);
        assert_eq!(["u", "8", "17777", "+q", "u+x,"].map(|text| changed(text, 0, false)), [None; 5]);
    }
}
