//! Output of any length: how it is kept, read, exported and imported.

use std::fs::{self, File};
use std::io::Write;

use ax_scripted::{Answer, ModelServer, Provider};

use crate::rig::{Rig, finish, until};

const MIB: usize = 1 << 20;
/// Of 100 bytes each, and so past what the log itself holds.
const LINES: usize = 450_000;

/// A script that prints numbered lines, and what it prints, less the last newline.
fn numbered(lines: usize) -> (String, String) {
    (format!("seq -f %099.0f {lines}"), Vec::from_iter((1..=lines).map(|line| format!("{line:099}"))).join("\n"))
}

fn peak_memory(rig: &Rig) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", rig.server_pid())).unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    kib.unwrap() << 10
}

#[test]
fn long_output_is_whole_while_it_runs_after_a_crash_in_a_fork_and_in_an_import() {
    let (rig, (print, printed)) = (Rig::new(), numbered(LINES));
    let script = format!("{print}; echo warning >&2; sleep 1000");
    rig.ax(&["run", "-d", "--name", "t", "--recovery", "manual", "--", "sh", "-c", &script]);
    until(|| {
        let end = rig.run(&["logs", "t", "--tail", "5000"]);
        (end.out.ends_with(&printed[printed.len() - 99..]) && end.err == "warning").then_some(())
    });
    assert!(rig.ax(&["logs", "t"]) == printed);
    rig.crash();
    rig.ax(&["fork", "t", "--name", "fork", "--", "true"]);
    rig.ax(&["delete", "t"]);
    rig.ax(&["gc"]);
    rig.ax(&["wait", "fork"]);
    assert!(rig.ax(&["logs", "fork"]) == printed);
    assert!(!rig.events("fork", "output_stored").is_empty());

    let (other, export) = (Rig::new(), rig.write("export", rig.ax(&["export", "fork"])));
    other.ax(&["import", export.to_str().unwrap()]);
    other.ax(&["gc"]);
    assert!(other.ax(&["logs", "fork"]) == printed);
    assert_eq!(other.status("fork"), rig.status("fork"));
    assert!(other.refused(&["import", export.to_str().unwrap()]).contains("another --name"));
    assert_eq!(other.ax(&["get", "all", "-o", "name"]), "task/fork");
    other.ax(&["delete", "fork"]);
    until(|| (!other.has_snapshots()).then_some(()));
}

#[test]
fn past_the_disk_limit_the_newest_output_is_kept_and_the_gap_is_marked() {
    let (rig, (print, printed)) = (Rig::new(), numbered(LINES + 250_000));
    let attached = rig.run(&["run", "--name", "t", "--disk", "8Mi", "--", "sh", "-c", &print]);
    assert!(attached.out == printed && attached.code == 0, "{}", attached.err);
    rig.ax(&["gc"]);
    let logs = rig.run(&["logs", "t"]);
    let gap: usize = logs.err.strip_prefix("[ax: ").unwrap().split(' ').next().unwrap().parse().unwrap();
    assert_eq!((logs.out.len() + gap, logs.err.lines().count()), (printed.len(), 1));
    assert!(logs.out.len() < 41 * MIB && logs.out.ends_with(&printed[printed.len() - 3 * MIB..]));
    assert!(rig.ax(&["export", "t"]).len() < 40 * MIB);
}

#[test]
fn a_flood_of_output_takes_little_memory_and_disk() {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "flood", "--", "sh", "-c", "yes | head -c 400000000; echo the end"]);
    rig.ax(&["wait", "flood"]);
    assert_eq!(rig.ax(&["logs", "flood", "--tail", "2"]), "y\nthe end");
    assert!(peak_memory(&rig) < 200 * MIB);
    assert!(crate::manifests::contents(&rig.home()).iter().map(Vec::len).sum::<usize>() < 150 * MIB);
}

#[test]
fn a_tool_calls_long_output_is_kept_whole() {
    let (mut rig, (print, printed)) = (Rig::new(), numbered(LINES));
    let model = ModelServer::script(vec![Answer::bash(&print), Answer::text("done")]);
    rig.env.extend(model.env(Provider::Anthropic));
    rig.ax(&["exec", "--conversation", "c", "--yes", "--input", "count"]);
    let events = rig.ax(&["logs", "conversation/c", "-o", "json"]);
    let events = events.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let output =
        events.filter(|event| event["type"] == "output").map(|event| event["text"].as_str().unwrap().to_owned());
    assert!(output.collect::<String>().trim_end() == printed);
    assert!(rig.ax(&["logs", "conversation/c", "--tail", "1"]).ends_with("done"));
}

#[test]
fn logs_start_at_the_last_lines_or_at_a_time() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", "printf 'a\\nb'; sleep .1; printf 'b\\n\\nc'"]);
    for (lines, shown) in
        [("0", ""), ("1", "c"), ("2", "\nc"), ("3", "bb\n\nc"), ("4", "a\nbb\n\nc"), ("9", "a\nbb\n\nc")]
    {
        assert_eq!(rig.ax(&["logs", "t", "--tail", lines]), shown);
    }
    rig.ax(&["fork", "t", "--name", "later", "--", "sh", "-c", "echo; echo new"]);
    let forked = rig.events("later", "forked")[0]["time"].take();
    assert_eq!(rig.ax(&["logs", "later", "-f", "--since", forked.as_str().unwrap()]), "\nnew");
    assert_eq!(rig.ax(&["logs", "later", "--since", "1h", "--tail", "2"]), "c\nnew");
    assert_eq!(rig.ax(&["logs", "later", "--since", "2999-01-01T00:00:00+02:00"]), "");
    assert!(rig.refused(&["logs", "t", "--since", "10"]).contains("such as 10m"));
}

#[test]
#[ignore = "writes gigabytes and takes minutes; run it after a change to imports"]
fn an_export_of_over_a_gibibyte_of_events_is_imported_in_little_memory() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t", "--", "true"]);
    let export = rig.ax(&["export", "t"]);
    let (header, events) = export.split_once('\n').unwrap();
    let mut header: serde_json::Value = serde_json::from_str(header).unwrap();
    let (last, more, text) = (header["lastSeq"].as_u64().unwrap(), 1100, "x".repeat(MIB));
    header["lastSeq"] = (last + more).into();
    let mut file = File::create(rig.work().join("large")).unwrap();
    writeln!(file, "{header}\n{events}").unwrap();
    for seq in last + 1..=last + more {
        let event = format!(r#""seq":{seq},"time":"2026-01-01T00:00:00Z","type":"output","stream":"stdout""#);
        writeln!(file, r#"{{{event},"text":"{text}\n"}}"#).unwrap();
    }
    let importing = rig.spawn(&["import", "large", "--name", "large"]).wait_with_output().unwrap();
    assert!(importing.status.success() && peak_memory(&rig) < 400 * MIB, "{importing:?}");
    assert!(finish(rig.spawn(&["logs", "large", "--after", &(last + more - 1).to_string()])).out == text);
}
