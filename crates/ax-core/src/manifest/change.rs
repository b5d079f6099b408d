//! What may change in a Task that exists.

use serde_json::{Value, json};

use crate::spec::TaskSpec;

/// The keys that may change after a Task has started, because none of them is built into its sandbox or its files.
const CHANGEABLE: &[&str] =
    &["keepHistory", "suspend", "paused", "onExpiry", "budget", "retry", "schedule", "notify", "idle", "debug"];

impl TaskSpec {
    pub fn check_change(old: &Self, new: &Self, started: bool) -> Result<(), String> {
        let start = |spec: &Self| {
            (!spec.profile.snapshot.is_empty()).then(|| (spec.profile.snapshot.clone(), spec.profile.image.clone()))
        };
        if !started && start(old) != start(new) {
            return Err(
                "spec.snapshot, with its image, is read when a run is created; delete the run and apply it again"
                    .into(),
            );
        } else if !started && old.profile.copies != new.profile.copies {
            return Err("spec.copies is read when a Task is created; delete the Task and apply it again".into());
        } else if started && old.schedule.is_some() != new.schedule.is_some() {
            return Err("spec.schedule cannot be added or removed once a Task has started; `ax suspend` pauses a \
                        schedule, and `ax cancel` ends it"
                .into());
        } else if !started || *old == (Self { suspend: old.suspend, ..new.clone() }) {
            return Ok(());
        }
        let (before, after) = (json!(old), json!(new));
        let keys = [&before, &after].into_iter().filter_map(Value::as_object).flat_map(|spec| spec.keys());
        let mut changed: Vec<_> = keys
            .filter(|key| match key.as_str() {
                // `500m` and `0.5` are the same amount.
                "resources" => old.profile.resources != new.profile.resources,
                // A gateway takes new rules while it runs, but a sandbox cannot gain or lose its gateway.
                "allow" if old.command.is_empty() && old.profile.has_network() && new.profile.has_network() => false,
                key => !CHANGEABLE.contains(&key) && before[key] != after[key],
            })
            .map(|key| format!("spec.{key}"))
            .collect();
        changed.sort();
        changed.dedup();
        if changed.is_empty() {
            return Ok(());
        }
        Err(format!(
            "{} cannot change once a Task has started; delete the Task and apply it again, or give it another name",
            changed.join(" and ")
        ))
    }
}
