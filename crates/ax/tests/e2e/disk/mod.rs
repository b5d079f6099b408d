//! Disk that levels off: thinning, `ax df`, deleting by age, archives, the caches' sizes and backups.

mod archives;
mod backup;
mod deleting;
mod thinning;

use std::path::Path;

use crate::rig::Rig;

/// The size of the file that each step writes anew.
const SIZE: u64 = 300_000;
const OVERWRITE: &str = "head -c 300000 /dev/urandom > data; sha256sum data > sum";

/// The bytes of all files below a folder.
fn bytes_in(folder: &Path) -> u64 {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_in(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    entries.map(size).sum()
}

/// How many of the files that [`OVERWRITE`] writes would fit into the stored snapshots.
fn stored_copies(rig: &Rig) -> u64 {
    rig.json(&["df"])["snapshots"]["bytes"].as_u64().unwrap() / SIZE
}

/// Runs a script in a Sandbox, and returns the event that saved its files.
#[track_caller]
fn step(rig: &Rig, sandbox: &str, script: &str) -> String {
    rig.ax(&["ssh", sandbox, "--", "sh", "-c", script]);
    rig.events(sandbox, "files_changed").pop().unwrap()["seq"].to_string()
}

/// Checks the file that [`OVERWRITE`] wrote, on the files after an event, and returns the file `step`.
#[track_caller]
fn step_at(rig: &Rig, run: &str, at: &str) -> String {
    rig.ax(&["ssh", run, "--at", at, "--", "sh", "-c", "sha256sum -c --quiet sum && cat step"])
}

fn last_seq(rig: &Rig, run: &str) -> String {
    rig.log(run).pop().unwrap()["seq"].to_string()
}
