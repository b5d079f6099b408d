//! What a person is told about a run: that it waits for them, or how its work went.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::event::Reason;
use crate::resource::{Kind, Name};
use crate::summary::{Status, Summary};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// The run cannot go on until somebody acts.
    Waiting,
    OccurrenceEnded,
    Ended,
}

/// Its JSON is stored until it has been posted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub topic: Topic,
    /// Why the run waits, or why its work failed. None where that went well.
    pub reason: Option<Reason>,
    /// The run's status at the time.
    pub status: Status,
}

/// Identifies the question that a run waits on. A remote agent may use one id for several.
fn question(status: &Status) -> Option<(&str, Timestamp)> {
    status.pending_approval.as_ref().map(|pending| (pending.id.as_str(), pending.requested_at))
}

/// What a run waits for, other than an approval, if only a person can supply that.
fn wait_for_person(run: &Summary) -> Option<Reason> {
    run.status.reason.filter(|reason| match reason {
        _ if run.status.phase.is_ended() => false,
        // The parent or the batch whose budget is used up stops too, and one notice is enough.
        Reason::BudgetExceeded => run.draws_on.is_none() || run.is_out_of_own_budget(),
        // A Sandbox goes on at its next call.
        Reason::Interrupted => run.kind == Kind::Task,
        Reason::CredentialMissing | Reason::DiskFull => true,
        Reason::WorkspaceMissing | Reason::GatewayMissing | Reason::ModelMissing => true,
        _ => false,
    })
}

impl Notice {
    /// What there is to tell of a commit that has changed a run from `before` to `after`. A Task's outcome goes to its
    /// own webhook in another way, which its log records.
    pub fn of(before: &Summary, after: &Summary) -> Option<Self> {
        let (status, has_hook) = (&after.status, after.spec.notify.is_some());
        let notice = |topic, reason| Some(Self { topic, reason, status: status.clone() });
        if let Some((earlier, schedule)) = before.status.schedule.as_ref().zip(status.schedule.as_ref()) {
            if status.phase.is_ended() {
                let is_news = !before.status.phase.is_ended() && status.reason != Some(Reason::Cancelled);
                return notice(Topic::Ended, status.reason).filter(|_| is_news && !has_hook);
            } else if let Some(last) = schedule.last.as_ref().filter(|_| schedule.last != earlier.last) {
                return notice(Topic::OccurrenceEnded, last.reason).filter(|_| has_hook || last.reason.is_some());
            }
        }
        // The conversation at the top repeats the question of a sub-agent.
        let is_sub_agent = after.parent.is_some() && after.kind == Kind::Conversation;
        if question(status).is_some() && question(status) != question(&before.status) && !is_sub_agent {
            return notice(Topic::Waiting, Some(Reason::AwaitingApproval));
        }
        let reason = wait_for_person(after).filter(|reason| Some(*reason) != wait_for_person(before))?;
        notice(Topic::Waiting, Some(reason))
    }

    /// How long the notice is held back, because such a wait often ends by itself.
    pub fn delay(&self) -> Duration {
        Duration::from_secs(match self.reason.filter(|_| self.topic == Topic::Waiting) {
            // The client that has started a server brings its keys a moment later.
            Some(Reason::CredentialMissing) => 2,
            // Manifests may be applied in any order.
            Some(Reason::WorkspaceMissing | Reason::GatewayMissing | Reason::ModelMissing) => 60,
            _ => 0,
        })
    }

    /// Whether it is about a wait that is over.
    pub fn is_outdated(&self, now: &Summary) -> bool {
        match (self.topic, self.reason) {
            (Topic::Waiting, Some(Reason::AwaitingApproval)) => question(&self.status) != question(&now.status),
            (Topic::Waiting, reason) => reason != wait_for_person(now),
            _ => false,
        }
    }

    /// One line for a log or a chat. It has nothing that an agent wrote.
    pub fn text(&self, run: &Name) -> String {
        let number = self.status.schedule.as_ref().map_or(0, |schedule| schedule.occurrences);
        let last = self.status.schedule.as_ref().and_then(|schedule| schedule.last.as_ref());
        let code = last.and_then(|last| last.exit_code).filter(|_| self.reason == Some(Reason::Error));
        let code = code.map(|code| format!(", with exit code {code}")).unwrap_or_default();
        let what = match (self.topic, self.reason) {
            (Topic::Waiting, Some(Reason::AwaitingApproval)) => "waits for `ax approve` or `ax deny`".into(),
            (Topic::Waiting, Some(Reason::BudgetExceeded)) => "is out of budget, until `ax resume --budget`".into(),
            (Topic::Waiting, Some(Reason::CredentialMissing)) => "waits for a key, which `ax describe` names".into(),
            (Topic::Waiting, Some(Reason::DiskFull)) => "waits for room on the server's disk".into(),
            (Topic::Waiting, Some(Reason::Interrupted)) => "was interrupted, and waits for `ax resume`".into(),
            (Topic::Waiting, _) => "waits for a resource to be applied, which `ax describe` names".into(),
            (Topic::OccurrenceEnded, Some(reason)) => format!("failed in occurrence {number}: {reason}{code}"),
            (Topic::OccurrenceEnded, None) => format!("completed occurrence {number}"),
            (Topic::Ended, Some(reason)) => format!("failed: {reason}{code}"),
            (Topic::Ended, None) => "completed".to_owned(),
        };
        format!("{run} in atespace {} {what}", run.atespace)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::event::{Creation, Entry, Event};
    use crate::id::{RunId, Seq};

    fn run(kind: Kind, spec: Value) -> Summary {
        let creation = Creation::new(kind, Default::default(), serde_json::from_value(spec).unwrap());
        Summary::new(&creation, Timestamp::UNIX_EPOCH)
    }

    /// What is told of `events`, each of which is a commit of its own.
    fn told(mut summary: Summary, events: Value) -> Vec<(Topic, Option<Reason>)> {
        let notices = serde_json::from_value::<Vec<Event>>(events).unwrap().into_iter().filter_map(|event| {
            let before = summary.clone();
            summary.apply(&Entry { seq: Seq(2), time: Timestamp::UNIX_EPOCH, by: None, event });
            Notice::of(&before, &summary).inspect(|notice| assert!(!notice.is_outdated(&summary)))
        });
        notices.map(|notice| (notice.topic, notice.reason)).collect()
    }

    fn waiting(reason: Reason) -> Value {
        json!(Event::waiting(reason, ""))
    }

    #[test]
    fn each_wait_for_a_person_is_told_once_for_every_kind_of_run() {
        for kind in Kind::RUNS {
            for reason in [Reason::BudgetExceeded, Reason::CredentialMissing, Reason::WorkspaceMissing] {
                let events = json!([waiting(Reason::Idle), waiting(reason), waiting(reason), {"type": "resumed"}]);
                assert_eq!(told(run(kind, json!({})), events), [(Topic::Waiting, Some(reason))]);
            }
            let events = json!([{"type": "resumed"}, {"type": "disk_full"}, {"type": "disk_freed"}]);
            assert_eq!(told(run(kind, json!({})), events), [(Topic::Waiting, Some(Reason::DiskFull))]);
        }
    }

    #[test]
    fn the_attempts_that_their_batchs_budget_stops_say_nothing() {
        let attempt = Summary { draws_on: Some(RunId(uuid::Uuid::nil())), ..run(Kind::Task, json!({})) };
        assert_eq!(told(attempt, json!([waiting(Reason::BudgetExceeded)])), []);
    }

    #[test]
    fn only_a_tasks_own_webhook_hears_of_occurrences_that_went_well() {
        let begin = json!({"type": "occurrence_started", "scheduledAt": "2027-01-01T00:00:00Z"});
        let events =
            json!([begin, {"type": "occurrence_ended"}, begin, {"type": "occurrence_ended", "reason": "Error"}]);
        let (schedule, failed) = (json!({"cron": "@daily"}), (Topic::OccurrenceEnded, Some(Reason::Error)));
        assert_eq!(told(run(Kind::Task, json!({"schedule": schedule})), events.clone()), [failed]);
        let hooked = run(Kind::Task, json!({"schedule": schedule, "notify": {"url": "http://hook.test"}}));
        assert_eq!(told(hooked, events), [(Topic::OccurrenceEnded, None), failed]);
    }
}
