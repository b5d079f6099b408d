//! `spec.schedule`: the times that a cron expression stands for in a time zone.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::ZonedDateTime;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::id::ParseError;
use crate::message::is_default;

/// An expression that lists every value of every field is shorter than this.
const LONGEST_CRON: usize = 1000;
/// From the last field to the first: what it counts, how many of those there are, and their values.
const FIELDS: [(&str, u64, &str); 6] = [
    ("weekdays", 7, "0 to 7, or sun to sat"),
    ("months", 12, "1 to 12, or jan to dec"),
    ("days", 31, "1 to 31"),
    ("hours", 24, "0 to 23"),
    ("minutes", 60, "0 to 59"),
    ("seconds", 60, "0 to 59"),
];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Schedule {
    pub cron: String,
    /// An IANA name. Empty for UTC.
    #[serde(skip_serializing_if = "is_default")]
    pub time_zone: String,
}

impl Schedule {
    /// The first of its times after `time`. None for a schedule that is not valid, or that has no more.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let next = parse_cron(&self.cron).ok()?.find_next_occurrence(&self.zoned(time)?, false);
        Some(next.ok()?.timestamp())
    }

    /// The last of its times that is not after `time`.
    pub fn latest_until(&self, time: Timestamp) -> Option<Timestamp> {
        let latest = parse_cron(&self.cron).ok()?.find_previous_occurrence(&self.zoned(time)?, true);
        Some(latest.ok()?.timestamp())
    }

    /// `time` as the clocks of the schedule's zone show it, for people to read.
    pub fn local(&self, time: Timestamp) -> String {
        self.zoned(time).map_or_else(|| format!("{time:.0}"), |time| time.strftime("%Y-%m-%d %H:%M:%S %Z").to_string())
    }

    /// Drops the fraction of a second, which no expression names.
    fn zoned(&self, time: Timestamp) -> Option<ZonedDateTime> {
        Some(Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(parse_zone(&self.time_zone).ok()?))
    }
}

/// Accepts an expression that has at least one time.
pub fn check_cron(text: &str) -> Result<(), ParseError> {
    let start = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
    match parse_cron(text)?.find_next_occurrence(&start, false) {
        Ok(_) => Ok(()),
        Err(_) => Err(ParseError(format!("{text:?} names a day that no year has; check the day and the month"))),
    }
}

pub fn check_zone(name: &str) -> Result<(), ParseError> {
    parse_zone(name).map(drop)
}

fn parse_cron(text: &str) -> Result<Cron, ParseError> {
    if text.len() > LONGEST_CRON {
        return Err(ParseError(format!("a cron expression has at most {LONGEST_CRON} bytes")));
    }
    check_steps(text)?;
    let parse = |rule| {
        let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).fixed_time_rule(rule).build();
        parser.parse(text).map_err(|_| {
            let usual = || "give minute, hour, day, month and weekday, such as \"0 3 * * *\"".into();
            ParseError(format!("{text:?} is not a cron expression; {}", bad_field(&parser, text).unwrap_or_else(usual)))
        })
    };
    // A time of day comes once a day, even where the clocks skip or repeat it. What runs in every hour keeps its pace.
    let by_time_of_day = parse(FixedTimeRule::All)?;
    match (0..24).all(|hour| matches!(by_time_of_day.pattern.hour_match(hour), Ok(true))) {
        true => parse(FixedTimeRule::SingleValue),
        false => Ok(by_time_of_day),
    }
}

/// Says which field is wrong, by parsing each among wildcards. The parser's own errors name none.
fn bad_field(parser: &CronParser, text: &str) -> Option<String> {
    let given = Some(Vec::from_iter(text.split_whitespace().rev())).filter(|given| matches!(given.len(), 5 | 6))?;
    given.into_iter().zip(FIELDS).enumerate().find_map(|(index, (field, (unit, _, values)))| {
        let alone = format!("{}{field}{}", "* ".repeat(FIELDS.len() - 1 - index), " *".repeat(index));
        parser.parse(&alone).is_err().then(|| format!("{field:?} is not valid for the {unit}, which are {values}"))
    })
}

/// Cron starts a step anew in each hour, day and so on. So `*/90` minutes would mean every hour, which nobody intends.
fn check_steps(text: &str) -> Result<(), ParseError> {
    for (field, (unit, most, _)) in text.split_whitespace().rev().zip(FIELDS) {
        let mut steps = field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u64>().ok());
        if let Some(step) = steps.find(|step| *step > most) {
            let way = "list the times, or put the step in a larger field";
            return Err(ParseError(format!(
                "{text:?} has a step of {step} {unit}, and cron counts only {most}; {way}"
            )));
        }
    }
    Ok(())
}

/// The zones are those built into ax, so that all servers of a cluster agree, and none needs tzdata.
fn parse_zone(name: &str) -> Result<TimeZone, ParseError> {
    let zone = if name.is_empty() { Some(TimeZone::UTC) } else { TimeZoneDatabase::bundled().get(name).ok() };
    let unknown = || ParseError(format!("{name:?} is not a time zone; give an IANA name, such as Europe/Berlin"));
    zone.filter(|zone| !zone.is_unknown()).ok_or_else(unknown)
}

#[cfg(test)]
mod tests;
