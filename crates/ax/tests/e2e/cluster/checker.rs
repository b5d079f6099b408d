//! What must hold after faults, judged by what clients, a site and the database itself saw.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

pub(super) const AUDIT: &str = include_str!("audit.sql");
pub(super) const WRITES: &str = "SELECT run, epoch, writer, holder FROM public.audit ORDER BY run, seq";

#[derive(Clone, Default)]
pub(super) struct History {
    /// By run: every event that any client was shown.
    pub(super) shown: BTreeMap<String, Vec<Value>>,
    /// By run: its log afterwards.
    pub(super) logs: BTreeMap<String, Vec<Value>>,
    /// The rows of [`WRITES`].
    pub(super) writes: String,
    /// The requests that sandboxes got through to a site, in order, as a Task's name and an id of its attempt.
    pub(super) beats: Vec<(String, String)>,
}

impl History {
    pub(super) fn violations(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (run, shown) in &self.shown {
            let log = self.logs.get(run).map_or(&[][..], Vec::as_slice);
            found.extend(shown.iter().filter(|event| !log.contains(event)).map(|event| format!("{run} lost {event}")));
            if !log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq) {
                found.push(format!("{run} has a gap"));
            }
            let ends: Vec<_> = log.iter().filter(|event| is_end(event)).collect();
            if !matches!(ends[..], [end] if end["reason"].is_null()) {
                found.push(format!("{run} did not end once and well: {ends:?}"));
            }
        }
        let rows: Vec<Vec<&str>> = self.writes.lines().map(|line| line.split('|').collect()).collect();
        // Epoch 1 is a run's creation, which needs no lease.
        let unleased = rows.iter().filter(|row| row[1] != "1" && row[2] != row[3]);
        found.extend(unleased.map(|row| format!("{} had a writer without the lease: {row:?}", row[0])));
        for pair in rows.windows(2).filter(|pair| pair[0][0] == pair[1][0]) {
            let [before, after] = [0, 1].map(|index| pair[index][1].parse::<u64>().unwrap());
            if after < before || (after == before && pair[0][2] != pair[1][2]) {
                found.push(format!("{} had two writers: {pair:?}", pair[0][0]));
            }
        }
        let mut attempts = HashMap::<_, Vec<_>>::new();
        for (task, attempt) in &self.beats {
            let seen = attempts.entry(task).or_default();
            if !seen.contains(&attempt) {
                seen.push(attempt);
            } else if seen.last() != Some(&attempt) {
                found.push(format!("{task} had two sandboxes: {attempt} spoke after its successor"));
            }
        }
        found
    }
}

pub(super) fn is_end(event: &Value) -> bool {
    event["type"] == "ended" || event["type"] == "turn_ended"
}

#[test]
fn the_checker_finds_each_kind_of_violation() {
    let log = vec![json!({"seq": 1, "type": "created"}), json!({"seq": 2, "type": "ended"})];
    let logs = BTreeMap::from([("t".to_owned(), log)]);
    let beats = ["a", "a", "b"].map(|attempt| ("t".into(), attempt.into())).into();
    let sound = History { shown: logs.clone(), logs, writes: "t|1|x|\nt|2|y|y".into(), beats };
    assert_eq!(sound.violations(), [""; 0]);
    let finds = |words: &str, spoil: fn(&mut History)| {
        let mut history = sound.clone();
        spoil(&mut history);
        assert!(history.violations().iter().any(|found| found.contains(words)), "{words}");
    };
    finds("lost", |history| history.shown.get_mut("t").unwrap()[1]["time"] = "another".into());
    finds("gap", |history| _ = history.logs.get_mut("t").unwrap().remove(0));
    finds("did not end", |history| _ = history.logs.get_mut("t").unwrap().pop());
    finds("without the lease", |history| history.writes += "\nt|3|x|y");
    finds("two writers", |history| history.writes += "\nt|2|x|x");
    finds("two sandboxes", |history| history.beats.push(("t".into(), "a".into())));
}
