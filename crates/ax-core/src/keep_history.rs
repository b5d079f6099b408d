//! The rule that says which of a run's past steps keep their files.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Timestamp;
use crate::id::{ParseError, serde_as_text};
use crate::quantity::Span;

/// A rule such as `10`, `7d`, `last=10,daily=30` or `all`. It keeps its spelling.
#[derive(Debug, Clone)]
pub struct KeepHistory {
    text: String,
    /// None for `all`.
    pub(crate) parts: Option<Parts>,
}

/// A step stays if any part keeps it. All parts count back from the run's latest step, and not from now.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Parts {
    pub(crate) last: usize,
    pub(crate) within: Duration,
    pub(crate) hourly: usize,
    pub(crate) daily: usize,
}

impl KeepHistory {
    pub fn last(steps: usize) -> Self {
        Self { text: steps.to_string(), parts: Some(Parts { last: steps, ..Parts::default() }) }
    }

    pub fn keeps_all(&self) -> bool {
        self.parts.is_none()
    }
}

impl Parts {
    /// Returns a function that is given the time of each step, the latest first, and says whether that step stays.
    pub(crate) fn chooser(self, latest: Timestamp) -> impl FnMut(Timestamp) -> bool {
        let (mut last, mut periods) = (self.last, [(3600, self.hourly, None), (86_400, self.daily, None)]);
        move |time| {
            let mut stays = last > 0 || self.covers(time, latest);
            last = last.saturating_sub(1);
            for (seconds, left, previous) in &mut periods {
                let period = time.as_second().div_euclid(*seconds);
                if *left > 0 && previous.replace(period) != Some(period) {
                    (stays, *left) = (true, *left - 1);
                }
            }
            stays
        }
    }

    pub(crate) fn covers(&self, time: Timestamp, latest: Timestamp) -> bool {
        !self.within.is_zero() && crate::later(time, self.within) >= latest
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut parts, mut named) = (Self::default(), Vec::new());
        for part in text.split(',').map(str::trim) {
            let bare = if part.parse::<usize>().is_ok() { "last" } else { "within" };
            let (key, value) = part.split_once('=').map_or((bare, part), |(key, value)| (key.trim(), value.trim()));
            let count = || value.parse().ok().filter(|count| *count > 0);
            match key {
                _ if named.contains(&key) => return None,
                "last" => parts.last = count()?,
                "hourly" => parts.hourly = count()?,
                "daily" => parts.daily = count()?,
                "within" => parts.within = Some(value.parse::<Span>().ok()?.duration()).filter(|it| !it.is_zero())?,
                _ => return None,
            }
            named.push(key);
        }
        Some(parts)
    }
}

impl FromStr for KeepHistory {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let wrong = || {
            ParseError(format!(
                "{text:?} is not a rule for history: give a number of steps above zero, a duration such as 7d, `all`, or \
                 parts such as last=10,within=1d,hourly=24,daily=30"
            ))
        };
        let parts = (text != "all").then(|| Parts::parse(text).ok_or_else(wrong)).transpose()?;
        Ok(Self { text: text.into(), parts })
    }
}

impl PartialEq for KeepHistory {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts
    }
}

impl fmt::Display for KeepHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

serde_as_text!(KeepHistory);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_has_short_forms_and_refuses_what_would_keep_nothing() {
        let rule = |text: &str| text.parse::<KeepHistory>().ok();
        assert_eq!(rule("10, 7d"), rule("within=168h,last=10"));
        assert_eq!(rule("3"), Some(KeepHistory::last(3)));
        assert!(rule("all").unwrap().keeps_all());
        for bad in ["", "0", "0s", "-1", "daily=0", "weekly=2", "3,4", "all,3", "last=", "3,", "within=3"] {
            assert_eq!(rule(bad), None, "{bad}");
        }
    }
}
