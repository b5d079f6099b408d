use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn schedule(cron: &str, time_zone: &str) -> Schedule {
    Schedule { cron: cron.into(), time_zone: time_zone.into() }
}

fn times(schedule: &Schedule, after: Timestamp) -> impl Iterator<Item = Timestamp> {
    std::iter::successors(schedule.next_after(after), |time| schedule.next_after(*time))
}

fn in_berlin(cron: &str, after: &str, count: usize) -> Vec<String> {
    let schedule = schedule(cron, "Europe/Berlin");
    times(&schedule, after.parse().unwrap()).take(count).map(|time| schedule.local(time)[5..].to_owned()).collect()
}

#[test]
fn a_time_of_day_comes_once_where_the_clocks_skip_or_repeat_it() {
    let (spring, autumn) = ("2027-03-27T12:00:00Z", "2027-10-30T12:00:00Z");
    assert_eq!(in_berlin("30 2 * * *", spring, 2), ["03-28 03:00:00 CEST", "03-29 02:30:00 CEST"]);
    assert_eq!(in_berlin("30 2 * * *", autumn, 2), ["10-31 02:30:00 CEST", "11-01 02:30:00 CET"]);
    assert_eq!(in_berlin("*/30 2 * * *", spring, 2), ["03-28 03:00:00 CEST", "03-29 02:00:00 CEST"]);
    assert_eq!(in_berlin("0 2,14 * * *", autumn, 2), ["10-31 02:00:00 CEST", "10-31 14:00:00 CET"]);
}

#[test]
fn what_runs_every_hour_keeps_its_pace_when_the_clocks_change() {
    let hourly = ["10-31 02:15:00 CEST", "10-31 02:15:00 CET", "10-31 03:15:00 CET"];
    assert_eq!(in_berlin("15 * * * *", "2027-10-30T23:30:00Z", 3), hourly);
    assert_eq!(in_berlin("15 * * * *", "2027-03-28T00:00:00Z", 2), ["03-28 01:15:00 CET", "03-28 03:15:00 CEST"]);
}

#[test]
fn the_usual_spellings_are_read_and_mistakes_are_named() {
    for cron in ["@daily", "@hourly", " 0 9 * * mon-fri\r", "5/15 * * * *", "*/2 * * * * *", "0 0 29 2 *", "0 0 * * 7"]
    {
        assert!(check_cron(cron).is_ok(), "{cron}");
    }
    for cron in ["", "* * * *", "60 * * * *", "*/0 * * * *", "@reboot", "0 0 0 * * * 2030", "daily", "é * * * *"] {
        assert!(check_cron(cron).unwrap_err().0.contains("is not a cron expression"), "{cron}");
    }
    for (cron, field) in [("0 24 * * *", "hours"), ("0 3 * * mo", "weekdays"), ("61 0 3 * 1 *", "seconds")] {
        assert!(check_cron(cron).unwrap_err().0.contains(&format!("is not valid for the {field}")), "{cron}");
    }
    for (cron, step) in
        [("*/90 * * * *", "90 minutes"), ("0 */48 * * *", "48 hours"), ("0,*/61 * * * * *", "61 seconds")]
    {
        assert!(check_cron(cron).unwrap_err().0.contains(step), "{cron}");
    }
    assert!(check_cron("*/60 */24 * * *").is_ok());
    assert!(check_cron("0 0 30 2 *").unwrap_err().0.contains("no year has"));
    assert!(check_zone("america/new_york").is_ok());
    for zone in ["CEST", "+02:00", "Etc/Unknown", "../etc/passwd"] {
        assert!(check_zone(zone).is_err(), "{zone}");
    }
}

/// Among them are clocks that change at midnight, and by half an hour.
const ZONES: [&str; 6] =
    ["", "Europe/Berlin", "America/New_York", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"];

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_daily_schedule_has_one_time_on_each_day_of_a_year(
        zone in prop::sample::select(ZONES.to_vec()),
        minute in 0..60_u8,
        hour in 0..4_u8,
    ) {
        let daily = schedule(&format!("{minute} {hour} * * *"), zone);
        let year = Vec::from_iter(times(&daily, "2027-01-01T12:00:00Z".parse().unwrap()).take(365));
        for pair in year.windows(2) {
            let [earlier, later] = [pair[0], pair[1]].map(|time| daily.zoned(time).unwrap().date());
            prop_assert_eq!(earlier.tomorrow().unwrap(), later);
            prop_assert_eq!(daily.latest_until(pair[1] - Duration::from_millis(1)), Some(pair[0]));
            prop_assert_eq!(daily.latest_until(pair[1]), Some(pair[1]));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzzed_expressions_are_refused_or_have_a_next_time(cron in "([0-9*/,?#LW+é-]{1,4} ){4,5}[0-7*L#]{1,3}") {
        let next = schedule(&cron, "").next_after(Timestamp::UNIX_EPOCH);
        prop_assert_eq!(check_cron(&cron).is_ok(), next.is_some());
    }
}
