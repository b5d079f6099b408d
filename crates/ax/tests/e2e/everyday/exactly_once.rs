//! Each change arrives exactly once, whatever is forked, pulled, cut off, undone and edited on the way.
//!
//! Every change adds one `x` to a row of four, each change in a row of its own. A three-way merge cannot tell that it
//! already has such a change, so one that is offered twice shows as a sixth `x`.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};

use ax_scripted::Answer;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{give_model, read, sh, task};
use crate::rig::{Rig, finish};

const FILES: [&str; 3] = ["a", "b", "sub/c"];
const STEPS: usize = 36;

#[derive(Debug, Clone, Copy)]
enum Action {
    Turn,
    Fork,
    Pull,
    PullTwiceAtOnce,
    PullOneFile,
    PullAndUndo,
    /// Killed as it enters a system call for the nth time.
    KilledPull(&'static str, usize),
    UserAdds,
    UserRemoves,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        7 => Just(Action::Turn),
        3 => Just(Action::Fork),
        2 => Just(Action::Pull),
        1 => Just(Action::PullTwiceAtOnce),
        1 => Just(Action::PullOneFile),
        1 => Just(Action::PullAndUndo),
        2 => (1..3_usize).prop_map(|count| Action::KilledPull("renameat", count)),
        2 => (2..10_usize).prop_map(|count| Action::KilledPull("write", count)),
        2 => Just(Action::UserAdds),
        1 => Just(Action::UserRemoves),
    ]
}

/// A file, and a row in it.
type Row = (&'static str, usize);

fn add((file, row): Row) -> String {
    format!("sed -i '/^begin {row}$/a x' {file}")
}

/// A turn changes two of the files.
fn rows_of_turn(step: usize) -> [Row; 2] {
    [step, step + 1].map(|index| (FILES[index % FILES.len()], step))
}

/// Returns whether the pull got as far as that call.
fn killed_pull(rig: &Rig, run: &str, call: &str, count: usize) -> bool {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-o", "/dev/null", "-e", &format!("inject={call}:signal=KILL:when={count}")]);
    strace.args([env!("CARGO_BIN_EXE_ax"), "pull", run]).current_dir(rig.work()).env_clear().envs(rig.env.clone());
    let configured = rig.command(&[]);
    let done =
        finish(strace.args(configured.get_args()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    assert!(matches!(done.code, 0 | 137), "{done:?}");
    done.code == 137
}

struct World {
    rig: Rig,
    /// For each conversation, the end of each of its turns, with the agent's changes up to there.
    runs: Vec<Vec<(String, BTreeSet<Row>)>>,
    /// The changes that the folder has had, and whether the user has left each in place.
    arrived: BTreeMap<Row, bool>,
    kills: usize,
}

impl World {
    /// The rows with five `x`.
    fn changed_rows(&self) -> BTreeSet<Row> {
        let mut changed = BTreeSet::new();
        for file in FILES {
            let text = read(&self.rig, file);
            for (row, lines) in text.split("begin").skip(1).enumerate() {
                let count = lines.matches('x').count();
                assert!(matches!(count, 4 | 5), "row {row} of {file} has {count} x");
                changed.extend((count == 5).then_some((file, row)));
            }
        }
        changed
    }

    fn receive(&mut self, rows: impl IntoIterator<Item = Row>) {
        for row in rows {
            self.arrived.entry(row).or_insert(true);
        }
    }

    fn act(&mut self, step: usize, action: Action, choice: usize) {
        let index = choice % self.runs.len();
        let (rig, name) = (&self.rig, format!("c{index}"));
        let (run, mut changes) =
            (format!("conversation/{name}"), self.runs[index].last().cloned().unwrap_or_default().1);
        match action {
            Action::Turn => {
                let done = rig.run(&["exec", "--conversation", &name, "--input", "go", "--yes"]);
                assert!(done.code == 0 && !done.err.contains("not sent"), "{done:?}");
                changes.extend(rows_of_turn(step));
                let seq = rig.log(&run).pop().unwrap()["seq"].to_string();
                self.runs[index].push((seq, changes));
            }
            Action::Fork => {
                let turns = self.runs[index][..=choice / 7 % self.runs[index].len()].to_vec();
                rig.ax(&["fork", &run, "--at", &turns.last().unwrap().0, "--name", &format!("c{}", self.runs.len())]);
                self.runs.push(turns);
            }
            Action::Pull => {
                rig.ax(&["pull", &run]);
                self.receive(changes);
            }
            Action::PullTwiceAtOnce => {
                for done in [(); 2].map(|()| rig.spawn(&["pull", &run])).map(finish) {
                    assert_eq!(done.code, 0, "{done:?}");
                }
                self.receive(changes);
            }
            Action::PullOneFile => {
                let file = FILES[step % FILES.len()];
                rig.ax(&["pull", &run, file]);
                self.receive(changes.into_iter().filter(|row| row.0 == file));
            }
            Action::PullAndUndo => {
                if !rig.ax(&["pull", &run]).is_empty() {
                    rig.ax(&["pull", "--undo"]);
                }
            }
            Action::KilledPull(call, count) => {
                self.kills += usize::from(killed_pull(rig, &run, call, count));
                let changed = self.changed_rows();
                self.receive(changes.intersection(&changed).copied());
            }
            Action::UserAdds => {
                let rows = FILES.map(|file| (file, step));
                sh(&rig.work(), &rows.map(add).join("; "));
                self.receive(rows);
            }
            Action::UserRemoves => {
                if let Some((file, row)) = Vec::from_iter(self.changed_rows()).into_iter().cycle().nth(choice) {
                    sh(&rig.work(), &format!("sed -i '/^begin {row}$/{{n;d}}' {file}"));
                    self.arrived.insert((file, row), false);
                }
            }
        }
        let expected: BTreeSet<_> = self.arrived.iter().filter(|(_, kept)| **kept).map(|(row, _)| *row).collect();
        assert_eq!(self.changed_rows(), expected, "after step {step}, {action:?} of {run}");
    }
}

#[test]
fn each_change_arrives_exactly_once_across_forks_killed_pulls_undos_and_the_users_edits() {
    // PROPTEST_RNG_SEED and PROPTEST_CASES search further.
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { usual.rng_seed };
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { usual.cases } else { 3 };
    let mut runner =
        TestRunner::new(Config { cases, rng_seed, max_shrink_iters: 0, failure_persistence: None, ..usual });
    let kills = Cell::new(0);
    let checked = runner.run(&prop::collection::vec((action(), 0..1000_usize), STEPS - 1), |mut plan| {
        plan.insert(0, (Action::Turn, 0));
        let turns = plan.iter().enumerate().filter(|(_, (action, _))| matches!(action, Action::Turn));
        let answers =
            turns.flat_map(|(step, _)| [Answer::bash(&rows_of_turn(step).map(add).join("; ")), Answer::text("done")]);
        let mut rig = Rig::new();
        let _model = give_model(&mut rig, answers.collect());
        for file in FILES {
            rig.write(file, (0..STEPS).map(|row| format!("begin {row}\nx\nx\nx\nx\nend {row}\n")).collect::<String>());
        }
        let mut world = World { rig, runs: vec![Vec::new()], arrived: BTreeMap::new(), kills: 0 };
        plan.into_iter().enumerate().for_each(|(step, (action, choice))| world.act(step, action, choice));
        (0..world.runs.len()).for_each(|index| world.act(STEPS, Action::Pull, index));
        assert_eq!(sh(&world.rig.work(), "find . -type f | sort | xargs"), "./a ./b ./sub/c");
        kills.set(kills.get() + world.kills);
        Ok(())
    });
    checked.unwrap();
    assert!(kills.get() > 0, "no pull was killed");
}

#[test]
fn a_task_and_its_fork_bring_a_shared_change_once_in_either_order_even_if_the_first_is_deleted() {
    for [first, second] in [["t", "fork"], ["fork", "t"]] {
        let rig = Rig::new();
        rig.write("f", "top\nx\nx\nx\nx\nend\n");
        task(&rig, "t", "[ -e done ] || sed -i '/top/a x' f; touch done");
        rig.ax(&["fork", "t", "--name", "fork"]);
        rig.ax(&["wait", "fork"]);
        sh(&rig.work(), "sed -i s/top/mine/ f");
        rig.ax(&["pull", first]);
        rig.ax(&["delete", first]);
        assert!(super::changed(&rig, &[second, "--unpulled"]).is_empty());
        rig.ax(&["pull", second]);
        assert_eq!(sh(&rig.work(), "xargs < f"), "mine x x x x x end");
    }
}

#[test]
fn a_client_that_lost_its_receipts_still_gets_nothing_twice_from_one_run() {
    let rig = Rig::new();
    rig.write("f", "top\nx\nx\nx\nx\nend\n");
    task(&rig, "t", "sed -i '/top/a x' f");
    sh(&rig.work(), "sed -i s/top/mine/ f");
    rig.ax(&["pull", "t"]);
    std::fs::remove_dir_all(rig.home().join("folders")).unwrap();
    assert_eq!((rig.ax(&["pull", "t"]), sh(&rig.work(), "xargs < f")), (String::new(), "mine x x x x x end".into()));
}
