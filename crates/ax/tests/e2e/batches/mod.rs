//! Many Tasks at once, grading them, and collecting what they leave.

mod data_sets;
mod each;
mod limits;
mod results;
mod verifiers;

use serde_json::Value;

use crate::rig::{Done, Rig};

/// Runs the batch `b` with `flags`, which are split at spaces, and with a verifier unless `verify` is empty.
pub(crate) fn run(rig: &Rig, flags: &str, verify: &str, script: &str) -> Done {
    let verify = if verify.is_empty() { Vec::new() } else { vec!["--verify", verify] };
    let flags = Vec::from_iter(flags.split_whitespace());
    rig.run(&[&["run", "--name", "b"], &flags[..], &verify, &["--", "sh", "-c", script]].concat())
}

/// One column of a batch's results.
pub(crate) fn column(rig: &Rig, batch: &str, key: &str) -> Value {
    rig.json(&["results", batch])["items"].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}
