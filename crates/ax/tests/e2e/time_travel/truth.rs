//! Snapshots are true: every reader gets the files of now, of one moment, or an error.

use std::fs;

use ax_scripted::{Answer, ModelServer};
use serde_json::Value;

use super::{last_seq, look};
use crate::models::{agent, rig_for, words};
use crate::rig::{Rig, finish, until};
use crate::runtimes::on_each_runtime;

const TOO_DEEP: &str = "mkdir -p $(printf 'd/%.0s' $(seq 300))";
const SNAPSHOT: &str = "curl -fsS -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot";

/// The text of a file of a run, if `ax cp` gives it.
fn copied(rig: &Rig, source: &str) -> Option<String> {
    let copy = tempfile::tempdir_in(rig.work()).unwrap().keep();
    fs::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let done = rig.run(&["cp", source, copy.join("file").to_str().unwrap()]);
    (done.code == 0).then(|| fs::read_to_string(copy.join("file")).unwrap().trim_end().into())
}

fn start_idle(rig: &Rig, flags: &[&str]) {
    rig.ax(&[&["run", "-d", "--debug", "--name", "t"], flags, &["--", "sleep", "infinity"]].concat());
}

fn inside(rig: &Rig, run: &str, script: &str) -> String {
    rig.ax(&["ssh", run, "--", "sh", "-ec", script])
}

fn failure(rig: &Rig, run: &str) -> Option<Value> {
    let conditions = rig.status(run)["conditions"].take();
    conditions.as_array()?.iter().find(|condition| condition["type"] == "FilesSaved").cloned()
}

on_each_runtime!(a_write_through_a_shared_mapping_is_in_the_next_snapshot, |runtime| {
    // A page that is dirty takes no fault, and so the second write sets no time. The descriptor is closed.
    let program = format!(
        "import mmap, os, time
for name in 'old-file', 'new-file':
    with open(name, 'a+b') as file:
        file.truncate(3); memory = mmap.mmap(file.fileno(), 3)
    memory[:] = b'old'
    while time.time() < os.stat(name).st_ctime + 0.1: time.sleep(0.01)
    assert os.system('{SNAPSHOT}') == 0
    memory[:] = b'new'; memory.flush()"
    );
    for rig in Rig::for_each_user() {
        rig.write("app/old-file", "...");
        rig.ax(&["run", "--name", "t", "--runtime", runtime, "--dir", "app", "--", "python3", "-c", &program]);
        assert_eq!(["t:old-file", "t:new-file"].map(|file| copied(&rig, file).unwrap()), ["new", "new"]);
    }
});

#[test]
fn any_writes_through_mappings_and_descriptors_are_in_the_next_snapshot() {
    let (on_disk, mut in_memory, tmpfs) = (Rig::new(), Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    in_memory.env.push(("AX_HOME", tmpfs.path().join("home").display().to_string()));
    for rig in [on_disk, in_memory] {
        let printed = rig.ax(&["run", "--name", "t", "--", "python3", "-c", include_str!("writer.py")]);
        assert_eq!(printed.lines().count(), 25);
        for line in printed.lines() {
            let (seq, checksums): (Value, String) = serde_json::from_str(line).unwrap();
            assert_eq!(look(&rig, "t", &seq, "cksum a b c"), checksums, "at {seq}");
        }
    }
}

#[test]
fn every_reader_of_a_running_task_gets_its_files_as_they_are_now() {
    let rig = Rig::new();
    rig.write("app/first", "");
    start_idle(&rig, &["--dir", "app"]);
    let write = |text: &str| inside(&rig, "t", &format!("echo {text} > f"));

    write("for-cp");
    assert_eq!(copied(&rig, "t:f").unwrap(), "for-cp");
    write("for-diff");
    assert!(rig.ax(&["diff", "t"]).contains("+for-diff"));
    assert!(rig.events("t", "files_changed").is_empty(), "a look logs nothing");
    write("for-fork");
    assert_eq!(inside(&rig, &rig.ax(&["fork", "t"]), "cat f"), "for-fork");
    write("for-forks");
    for fork in rig.ax(&["fork", "t", "--count", "2"]).lines() {
        assert_eq!(inside(&rig, fork, "cat f"), "for-forks");
    }
    write("for-export");
    rig.write("t.ndjson", rig.ax(&["export", "t", "--files"]));
    rig.ax(&["import", "t.ndjson", "--name", "imported"]);
    assert_eq!(copied(&rig, "imported:f").unwrap(), "for-export");
    write("for-pull");
    rig.ax(&["pull", "t", "--dir", "app"]);
    assert_eq!(fs::read_to_string(rig.work().join("app/f")).unwrap(), "for-pull\n");
    rig.crash();
    assert_eq!(inside(&rig, "t", "cat f"), "for-pull");
}

#[test]
fn every_reader_of_a_conversation_gets_what_its_background_process_wrote() {
    let rig_and_model = |command: &str| {
        let model = ModelServer::script(vec![Answer::bash(command), Answer::text("done")]);
        (rig_for(&model), model)
    };
    // The mounted folder lets the test tell the process when to write, with no call of ax's.
    let signals = tempfile::tempdir().unwrap();
    fs::set_permissions(&signals, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let folder = signals.path().to_str().unwrap();
    let (rig, _model) = rig_and_model(&format!(
        "for n in 1 2 3; do until [ -e {folder}/$n ]; do sleep 0.02; done; echo late-$n > f; done &"
    ));
    rig.write("app/first", "");
    rig.ax(&["exec", "--conversation", "c", "--dir", "app", "--mount", folder, "--yes", "--input", "go"]);
    let write = |number: &str| {
        fs::write(signals.path().join(number), "").unwrap();
        until(|| copied(&rig, "conversation/c:f").filter(|text| text.ends_with(number)));
    };

    write("1");
    assert!(rig.ax(&["diff", "conversation/c"]).contains("+late-1"));
    write("2");
    rig.ax(&["fork", "conversation/c", "--name", "fork"]);
    assert_eq!(copied(&rig, "conversation/fork:f").unwrap(), "late-2");
    write("3");
    rig.ax(&["pull", "conversation/c", "--dir", "app"]);
    assert_eq!(fs::read_to_string(rig.work().join("app/f")).unwrap(), "late-3\n");
}

#[test]
fn a_fork_in_the_middle_of_a_tool_call_has_its_files_and_a_crash_still_rolls_the_source_back() {
    let calls = Answer::bash("echo $(ls) $(date +%N) >> f; sleep 1000");
    let model = ModelServer::script(vec![calls, Answer::text("noted")]);
    let rig = rig_for(&model);
    let mut client = rig.spawn(&["exec", "--conversation", "c", "--yes", "--input", "go"]);
    let first = until(|| copied(&rig, "conversation/c:f").filter(|text| !text.is_empty()));

    rig.ax(&["fork", "conversation/c", "--name", "fork"]);
    assert_eq!(copied(&rig, "conversation/fork:f").unwrap(), first);
    rig.ax(&["resume", "conversation/fork"]);
    rig.ax(&["wait", "conversation/fork"]);
    assert!(model.requests()[1].tool_results[0].text.contains("forked while this call ran"));

    client.kill().unwrap();
    finish(client);
    rig.crash();
    let again = until(|| copied(&rig, "conversation/c:f").filter(|text| !text.is_empty() && *text != first));
    assert_eq!(again.lines().count(), 1, "{again}");
}

#[test]
fn a_snapshot_that_fails_is_in_the_log_and_no_reader_is_given_older_files() {
    let rig = Rig::new();
    rig.write("app/f", "first");
    start_idle(&rig, &["--dir", "app"]);
    inside(&rig, "t", &format!("echo old > f; {SNAPSHOT}; echo new > f; {TOO_DEEP}"));
    let good = last_seq(&rig, "t").to_string();
    let all_refuse = || {
        for reader in [&["cp", "t:f", "copy"][..], &["diff", "t"], &["pull", "t", "--dir", "app"], &["fork", "t"]] {
            let error = rig.refused(reader);
            assert!(error.contains("nested more than 256 deep") && error.contains("--at "), "{reader:?}: {error}");
        }
    };
    all_refuse();
    assert!(rig.refused(&["export", "t", "--files"]).contains(&format!("`--at {good}`")));
    assert_eq!(rig.events("t", "snapshot_failed").len(), 1);
    assert_eq!(failure(&rig, "t").unwrap()["status"], "False");
    let failed = last_seq(&rig, "t").to_string();
    rig.refused(&["cp", "t:f", "copy", "--at", &failed]);
    rig.refused(&["ssh", "t", "--at", &failed, "--", "true"]);
    assert!(rig.ax(&["diff", "t", "--at", &good]).contains("+old"));

    inside(&rig, "t", "rm -r d");
    assert_eq!((copied(&rig, "t:f").unwrap(), failure(&rig, "t")), ("new".into(), None));

    inside(&rig, "t", TOO_DEEP);
    rig.ax(&["cancel", "t"]);
    all_refuse();
    assert_eq!(fs::read_to_string(rig.work().join("app/f")).unwrap(), "first");
}

#[test]
fn a_snapshot_that_fails_before_a_model_call_is_in_the_log() {
    let model = ModelServer::script(vec![Answer::text("one"), Answer::text("two")]);
    let rig = rig_for(&model);
    let code = "os.makedirs('d/' * 300); ask('a'); os.system('rm -r d'); ask('b')";
    rig.ax(&words(&agent("t", "--model openai/m", code)));
    let kinds: Vec<_> = rig.log("t").iter().map(|event| event["type"].as_str().unwrap().to_owned()).collect();
    let kinds: Vec<_> =
        kinds.iter().filter(|kind| kind.starts_with("snapshot") || *kind == "model_requested").collect();
    assert_eq!(kinds, ["snapshot_failed", "model_requested", "snapshot_taken", "model_requested"]);
    assert_eq!(failure(&rig, "t"), None);
}

#[test]
fn a_conversation_that_loses_what_a_background_process_wrote_says_so_until_its_next_turn() {
    let command = format!("(sleep 1; echo late > f; {TOO_DEEP}) >/dev/null 2>&1 &");
    let model = ModelServer::script(vec![Answer::bash(&command), Answer::text("done"), Answer::text("again")]);
    let rig = rig_for(&model);
    let turn = ["exec", "--conversation", "c", "--yes", "--input", "go"];
    rig.ax(&turn);
    until(|| failure(&rig, "conversation/c"));
    assert!(rig.refused(&["diff", "conversation/c"]).contains("nested more than 256 deep"));
    rig.ax(&turn);
    assert_eq!((rig.ax(&["diff", "conversation/c"]), failure(&rig, "conversation/c")), (String::new(), None));
}

/// Counts in two files that a scan reaches far apart. At any moment `a` is equal to `z`, or one ahead.
const COUNTER: &str = "import os
for n in range(3000): open(f'm{n}', 'w').close()
a, z = (os.open(name, os.O_CREAT | os.O_WRONLY) for name in 'az')
for n in range(1, 10**12):
    os.pwrite(a, b'%12d' % n, 0); os.pwrite(z, b'%12d' % n, 0)
    if n == 1: print('counting', flush=True)";

/// Whether `ax diff` showed the files. Each pair that is counted in must then be of one moment.
fn check_counts(rig: &Rig) -> bool {
    let done = rig.run(&["diff", "t"]);
    let count = |name: &str| -> u64 {
        let patch = done.out.split_once(&format!("+++ b/{name}\n")).map_or("", |(_, patch)| patch);
        patch.lines().nth(1).map_or(0, |line| line[1..].trim().parse().unwrap())
    };
    assert!(done.code == 0 || done.err.contains("could not be saved"), "{done:?}");
    assert!(done.code != 0 || count("z") > 0, "{done:?}");
    for (first, second) in [(count("a"), count("z")), (count("b"), count("y"))] {
        assert!(first == second || first == second + 1, "{first} and {second}");
    }
    done.code == 0
}

on_each_runtime!(a_snapshot_is_of_one_moment_while_commands_write_and_start, |runtime| {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--debug", "--name", "t", "--runtime", runtime, "--", "python3", "-c", COUNTER]);
    rig.until_printed("t", "counting");
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| (0..8).for_each(|_| assert!(check_counts(&rig))));
        for count in (1..).take_while(|_| !reader.is_finished()) {
            inside(&rig, "t", &format!("for name in b y; do echo {count} > next; mv next $name; done"));
        }
    });
});

#[test]
fn a_process_that_will_not_stay_stopped_gives_no_mixed_snapshot() {
    // A `sigevent` for SIGCONT, and timers that send it every 5 ms. SIGSTOP would disarm one that repeats.
    let program = format!(
        "import ctypes, signal
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
signal.signal(signal.SIGCONT, lambda *_: None)
for n in range(1, 4000):
    assert libc.timer_create(1, (ctypes.c_int * 16)(0, 0, signal.SIGCONT), ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, *divmod(n * 5 * 10**6, 10**9)), None) == 0
{COUNTER}"
    );
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "t", "--", "python3", "-c", &program]);
    rig.until_printed("t", "counting");
    check_counts(&rig);
    // That may have failed, but the end of the process always gives a snapshot.
    rig.ax(&["cancel", "t"]);
    assert!(check_counts(&rig));
}

on_each_runtime!(neither_a_snapshot_nor_a_kill_catches_a_folder_half_renamed, |runtime| {
    const FILES: usize = 3000;
    let rig = Rig::new();
    for number in 0..FILES {
        rig.write(&format!("app/{}/{number}", ["a", "b"][number % 2]), "");
    }
    // It ends, and so has its sandbox killed, when it sees the second folder being rebuilt.
    let rename = |from: &str, to: &str| {
        format!("perl -e 'rename q({from}), q({to})' & until [ -e .ax-rename-0 ] || [ -e {to} ]; do :; done")
    };
    let script = format!("{}; {SNAPSHOT}; wait; {}", rename("a", "c"), rename("b", "d"));
    let saved = rig.ax(&["run", "--name", "t", "--runtime", runtime, "--dir", "app", "--", "sh", "-c", &script]);
    for at in [serde_json::from_str::<Value>(&saved).unwrap()["seq"].take(), last_seq(&rig, "t")] {
        let counts = look(&rig, "t", &at, "for folder in $(ls -A); do ls $folder | wc -l; done");
        assert_eq!(counts, format!("{0}\n{0}", FILES / 2));
    }
});

#[test]
fn a_task_that_calls_no_model_keeps_its_files_through_a_crash_and_an_idle_one_logs_nothing() {
    let mut rig = Rig::new();
    rig.configure("sandbox: {snapshot_interval: 100ms}");
    start_idle(&rig, &[]);
    rig.ax(&["run", "-d", "--name", "idle", "--", "sleep", "infinity"]);
    for (index, script) in ["mkdir a; echo one > a/f", "echo two > a/f", "rm a/f; echo three > ~/g"].iter().enumerate()
    {
        inside(&rig, "t", script);
        let saved = || look(&rig, "t", &last_seq(&rig, "t"), "cat a/f ~/g 2>/dev/null; true");
        until(|| (saved() == ["one", "two", "three"][index]).then_some(()));
    }
    rig.crash();
    assert_eq!(inside(&rig, "t", "ls a; cat ~/g"), "three");
    assert!(rig.events("idle", "files_changed").is_empty());
}

#[test]
fn a_link_that_looks_like_the_mark_of_a_removed_file_is_copied() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t", "--", "sh", "-ec", "ln -s /dev/null/removed link; touch -h -d @0 link"]);
    rig.ax(&["cp", "t:/workspace", "copy"]);
    assert_eq!(fs::read_link(rig.work().join("copy/link")).unwrap().to_str(), Some("/dev/null/removed"));
}
