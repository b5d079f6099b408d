//! Pauses. A paused Sandbox loses no process, and neither its time to live nor its commands' timeouts run.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Sandbox;
use crate::event::SandboxEvent::CommandFinished;
use crate::event::TaskEvent::SuspendFailed;
use crate::event::{Command, Event};
use crate::refusal::Refusal;
use crate::spec::{OnExpiry, TaskSpec};
use crate::summary::Summary;
use crate::{Timestamp, job};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct PausedTime {
    since: Option<Timestamp>,
    /// For how long each running command was paused before `since`.
    of_commands: BTreeMap<String, Duration>,
}

fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

impl PausedTime {
    pub(super) fn apply(&mut self, event: &Event, time: Timestamp, running: &[(Timestamp, Command)]) {
        match event {
            Event::Updated { spec, .. } if spec.paused => _ = self.since.get_or_insert(time),
            Event::Updated { .. } | Event::Forked(_) | Event::Task(SuspendFailed { .. }) => {
                let Some(since) = self.since.take() else { return };
                for (_, command) in running {
                    *self.of_commands.entry(command.id.clone()).or_default() += between(since, time);
                }
            }
            Event::Sandbox(CommandFinished(result)) => _ = self.of_commands.remove(&result.id),
            _ => {}
        }
    }
}

impl Sandbox {
    /// The events that pause it: none if it is paused.
    pub fn pause(summary: &Summary) -> Result<Vec<Event>, Refusal> {
        Self::check_not_ended(summary)?;
        Ok(job::set_spec(summary, TaskSpec { paused: true, ..summary.spec.clone() }))
    }

    /// The events that pause it, if its time to live has run out and is not to end it.
    pub fn pause_if_expired(summary: &Summary, now: Timestamp) -> Option<Vec<Event>> {
        let spec = &summary.spec;
        let has_expired = summary.status.expires_at.is_some_and(|expiry| expiry <= now);
        (has_expired && !spec.paused && spec.on_expiry != OnExpiry::End).then(|| {
            let suspend = spec.suspend || spec.on_expiry == OnExpiry::Suspend;
            job::set_spec(summary, TaskSpec { paused: true, suspend, ..spec.clone() })
        })
    }

    /// How much of its timeout a running command has left, or None if it has no timeout.
    pub fn time_left(&self, id: &str, now: Timestamp) -> Option<Duration> {
        let (started, command) = self.running.iter().find(|(_, command)| command.id == id)?;
        let PausedTime { since, of_commands } = &self.paused_time;
        let paused = of_commands.get(id).copied().unwrap_or_default();
        let used = between(*started, since.unwrap_or(now)).saturating_sub(paused);
        Some(command.timeout.as_ref()?.duration().saturating_sub(used))
    }
}
