//! Labels, and kubectl's language for choosing by them.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::id::ParseError;

pub type Labels = BTreeMap<String, String>;

/// Checks that a label can be named in a selector.
pub fn check_pair(key: &str, value: &str) -> Result<(), ParseError> {
    let plain = |text: &str, more: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c));
    if !(1..=317).contains(&key.len()) || !plain(key, "-_./") {
        return Err(ParseError(format!("label key {key:?} is not valid: use letters, digits and - _ . /")));
    }
    if value.len() > 63 || !plain(value, "-_.") {
        return Err(ParseError(format!("label value {value:?} is not valid: use up to 63 letters, digits and - _ .")));
    }
    Ok(())
}

/// Terms that must all hold: `k=v`, `k!=v`, `k`, `!k`, `k in (a,b)` and `k notin (a,b)`. No terms match everything.
#[derive(Debug, Clone, Default)]
pub struct Selector(Vec<Term>);

#[derive(Debug, Clone)]
struct Term {
    key: String,
    /// Empty stands for any value.
    values: Vec<String>,
    negated: bool,
}

impl Selector {
    pub fn names(&self, key: &str) -> bool {
        self.0.iter().any(|term| term.key == key)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|term| {
            let found =
                labels.get(&term.key).is_some_and(|value| term.values.is_empty() || term.values.contains(value));
            found != term.negated
        })
    }
}

impl FromStr for Selector {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut in_set = false;
        let ends_term = |c: char| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        };
        let terms = text.split(ends_term).map(str::trim).filter(|term| !term.is_empty()).map(str::parse);
        terms
            .collect::<Result<_, _>>()
            .map(Self)
            .map_err(|error| ParseError(format!("selector {text:?}: {error}; a selector looks like key=value")))
    }
}

impl FromStr for Term {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let set = |word| {
            let (key, rest) = text.split_once(word)?;
            Some((key, rest.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').collect()))
        };
        let one = |operator| text.split_once(operator).map(|(key, value)| (key, vec![value]));
        let absent = || text.strip_prefix('!').map(|key| (key, Vec::new()));
        let negative = set(" notin").or_else(|| one("!=")).or_else(absent);
        let negated = negative.is_some();
        let (key, values) =
            negative.or_else(|| set(" in")).or_else(|| one("==")).or_else(|| one("=")).unwrap_or((text, Vec::new()));
        let key = key.trim().to_owned();
        let values: Vec<String> = values.into_iter().map(|value| value.trim().into()).collect();
        check_pair(&key, "")?;
        values.iter().try_for_each(|value| check_pair(&key, value))?;
        Ok(Self { key, values, negated })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_do_in_kubectl() {
        let labels = Labels::from([("batch".into(), "a".into()), ("tier".into(), "web".into())]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in
            ["", "batch=a", "batch==a, tier", "batch!=b", "!zone", "zone!=x", "tier in (db, web),batch notin (b,c)"]
        {
            assert!(matches(text), "{text}");
        }
        for text in ["batch=b", "batch=a,zone", "!batch", "tier notin (web)", "zone in (a)", "batch="] {
            assert!(!matches(text), "{text}");
        }
        for text in ["a b", "=x", "a in (b", "a=b=c"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
