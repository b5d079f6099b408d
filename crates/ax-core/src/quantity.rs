//! Amounts and durations. Each keeps its spelling, so a manifest reads back as it was written.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::id::{ParseError, serde_as_text};

/// A Kubernetes quantity above zero, such as `2`, `500m`, `1.5Gi` or `1e9`.
#[derive(Debug, Clone)]
pub struct Quantity {
    text: String,
    millis: u64,
}

const SUFFIXES: [(&str, f64); 11] = [
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", 1_073_741_824.0),
    ("Ti", 1_099_511_627_776.0),
    ("Pi", 1_125_899_906_842_624.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
];

impl Quantity {
    /// In thousandths: the unit of CPU.
    pub fn millis(&self) -> u64 {
        self.millis
    }

    /// Rounded up to a whole number: the unit of bytes and processes.
    pub fn whole(&self) -> u64 {
        self.millis.div_ceil(1000)
    }
}

impl FromStr for Quantity {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (number, scale) = SUFFIXES
            .iter()
            .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, *scale)))
            .unwrap_or((text, 1.0));
        let millis = number.parse::<f64>().map(|number| (number * scale * 1000.0).round());
        match millis {
            #[expect(clippy::cast_possible_truncation, reason = "rounded, and checked to be in range")]
            Ok(millis) if (1.0..1e19).contains(&millis) => Ok(Self { text: text.into(), millis: millis as u64 }),
            _ => Err(ParseError(format!("{text:?} is not a quantity above zero, such as 2, 500m, 512Mi or 4Gi"))),
        }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.millis == other.millis
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

serde_as_text!(Quantity);

/// A duration such as `90s`, `30m` or `1h30m`.
#[derive(Debug, Clone)]
pub struct Span {
    text: String,
    duration: Duration,
}

impl Span {
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self { text: humantime::format_duration(duration).to_string().replace(' ', ""), duration }
    }
}

impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        humantime::parse_duration(text)
            .map(|duration| Self { text: text.into(), duration })
            .map_err(|_| ParseError(format!("{text:?} is not a duration with a unit, such as 90s, 30m or 1h30m")))
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        self.duration == other.duration
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

serde_as_text!(Span);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_in_kubernetes() {
        let millis = |text: &str| text.parse::<Quantity>().map(|quantity| quantity.millis()).ok();
        assert_eq!(millis("500m"), Some(500));
        assert_eq!(millis("0.1"), Some(100));
        assert_eq!(millis("1.5Ki"), Some(1_536_000));
        assert_eq!(millis("1e3"), millis("1k"));
        for bad in ["", "0", "-1", "1GB", "NaN", "inf", "1e99", "Mi"] {
            assert_eq!(millis(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_span_reads_back_from_its_own_text() {
        let span = Span::from(Duration::from_millis(5_400_250));
        assert_eq!(span.to_string().parse::<Span>().unwrap(), span);
        assert!("30".parse::<Span>().is_err());
    }
}
