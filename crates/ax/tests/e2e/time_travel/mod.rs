//! Forks with files, suspension, idleness, the router and retention.

mod files;
mod forks;
mod idleness;
mod image_files;
mod layers;
mod other_users;
mod retention;
mod router;
mod truth;
pub(crate) mod whole;

use serde_json::Value;

use crate::rig::{Rig, until};

/// Waits until a run has that `status.reason`.
#[track_caller]
fn until_reason(rig: &Rig, run: &str, reason: &str) -> Value {
    until(|| Some(rig.status(run)).filter(|status| status["reason"] == reason))
}

/// What a command prints on the files that a run had after event `at`.
#[track_caller]
fn look(rig: &Rig, run: &str, at: &Value, script: &str) -> String {
    rig.ax(&["ssh", run, "--at", &at.to_string(), "--", "sh", "-c", script])
}

fn last_seq(rig: &Rig, run: &str) -> Value {
    rig.log(run).pop().unwrap()["seq"].take()
}
