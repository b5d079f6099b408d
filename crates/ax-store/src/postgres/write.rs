//! Group commit: all commits that arrive while one statement runs go into the next.

use std::collections::VecDeque;

use ax_core::id::{Epoch, RunId};
use ax_core::resource::Name;
use ax_core::summary::Summary;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::notifications::{self, Notification};
use super::pool::Pool;
use crate::{Error, ServerId, Write, need_column};

const MAX_GROUP: usize = 8 << 20;

/// One commit that waits for the writer.
pub(super) struct Job {
    /// Each write as the JSON that `commit_group` takes, with the name to report if that is taken.
    writes: Vec<(String, Option<Name>)>,
    notifications: Vec<Notification>,
    done: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Job {
    pub(super) fn commit(writes: &[Write], done: oneshot::Sender<Result<(), Error>>) -> Result<Self, Error> {
        let notifications = writes.iter().flat_map(Notification::of).collect();
        Ok(Self { writes: writes.iter().map(encode).collect::<Result<_, _>>()?, notifications, done: Some(done) })
    }

    pub(super) fn release(run: RunId, epoch: Epoch, idle: bool) -> Self {
        let write = json!({"do": "release", "run": run, "epoch": epoch.0, "idle": idle});
        Self { writes: vec![(write.to_string(), None)], notifications: Vec::new(), done: None }
    }

    fn bytes(&self) -> usize {
        self.writes.iter().map(|(write, _)| write.len()).sum()
    }

    fn answer(self, result: Result<(), Error>) {
        // A caller that has gone away needs no answer.
        self.done.map(|done| done.send(result));
    }
}

fn encode(write: &Write) -> Result<(String, Option<Name>), Error> {
    let summarize = |mut write: Value, summary: &Summary| {
        let (need, wake_at) = (need_column(summary.need), summary.wake_at());
        write["need"] = need.into();
        write["wakeAt"] = wake_at.map(|time| time.as_microsecond()).into();
        write["summary"] = serde_json::to_string(summary)?.into();
        Ok::<_, Error>(write)
    };
    let (write, name) = match write {
        Write::Create { run, name, fork, summary } => {
            let write = json!({
                "do": "create", "run": run, "atespace": name.atespace, "kind": name.kind.name(), "name": name.name,
                "parent": summary.belongs_to(), "above": crate::family_parent(summary),
                "fork": fork.map(|fork| fork.0), "forkSeq": fork.map(|fork| fork.1), "stays": crate::starts_on_creator(summary),
                "prefers": summary.attempt.as_ref().and_then(|attempt| attempt.worker),
            });
            (summarize(write, summary)?, Some(name.clone()))
        }
        Write::Append { run, epoch, entries, summary } => {
            if !entries.is_sorted_by(|earlier, later| earlier.seq.next() == later.seq) {
                return Err(Error::Stale);
            }
            let (mut events, mut snapshots, mut released) = (Vec::new(), Vec::new(), Vec::new());
            for entry in entries.iter() {
                events.push(json!([entry.seq, entry.time.as_microsecond(), entry.body()?]));
                snapshots.extend(entry.event.snapshots().map(|snapshot| json!([snapshot, entry.seq])));
                released.extend(entry.event.released().iter().map(|snapshot| json!(snapshot)));
            }
            let mut write = json!({"do": "append", "run": run, "epoch": epoch.0});
            (write["events"], write["snapshots"], write["released"]) =
                (events.into(), snapshots.into(), released.into());
            (if let Some(summary) = summary { summarize(write, summary)? } else { write }, None)
        }
        Write::Rename { run, epoch, name } => {
            (json!({"do": "append", "run": run, "epoch": epoch.0, "events": [], "name": name.name}), Some(name.clone()))
        }
        Write::Delete { run, epoch } => (json!({"do": "delete", "run": run, "epoch": epoch.0}), None),
        Write::Put(resource) => {
            let name = resource.manifest.name();
            let write = json!({
                "do": "put", "id": resource.id, "atespace": name.atespace, "kind": name.kind.name(), "name": name.name,
                "version": resource.version, "body": serde_json::to_string(resource)?,
                "snapshots": resource.snapshots().map(|snapshot| snapshot.to_string()).collect::<String>(),
            });
            (write, Some(name))
        }
        Write::Remove { id, version } => (json!({"do": "remove", "id": id, "version": version}), None),
        Write::Notice(pending) => {
            let write = json!({
                "do": "notice", "run": pending.run, "seq": pending.seq, "dueAt": pending.due_at.as_microsecond(),
                "tries": pending.tries, "body": serde_json::to_string(&pending.notice)?,
            });
            (write, None)
        }
        Write::Noticed { run, seq } => (json!({"do": "noticed", "run": run, "seq": seq}), None),
    };
    Ok((write.to_string(), name))
}

pub(super) async fn write_forever(pool: Pool, me: ServerId, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut number = 0_i64;
    while let Some(first) = jobs.recv().await {
        let (mut bytes, mut group) = (first.bytes(), vec![first]);
        while bytes < MAX_GROUP
            && let Ok(job) = jobs.try_recv()
        {
            bytes += job.bytes();
            group.push(job);
        }
        let mut groups = VecDeque::from([group]);
        while let Some(mut group) = groups.pop_front() {
            number += 1;
            match attempt(&pool, me, number, &group).await {
                Ok(None) => group.into_iter().for_each(|job| job.answer(Ok(()))),
                Ok(Some((0, refusal))) => {
                    group.remove(0).answer(Err(refusal));
                    groups.push_front(group);
                }
                // The refusal may depend on earlier jobs of the group, so those are committed first and the job is
                // tried again.
                Ok(Some((index, _))) => {
                    groups.push_front(group.split_off(index));
                    groups.push_front(group);
                }
                // The group is split, so that a job which the database rejects does not fail the others.
                Err(Error::Storage(_)) if group.len() > 1 => {
                    groups.push_front(group.split_off(group.len() / 2));
                    groups.push_front(group);
                }
                Err(error) => group.into_iter().for_each(|job| job.answer(Err(error.clone()))),
            }
            groups.retain(|group| !group.is_empty());
        }
    }
}

/// Commits the whole group, or returns the first job that is refused.
async fn attempt(pool: &Pool, me: ServerId, number: i64, group: &[Job]) -> Result<Option<(usize, Error)>, Error> {
    let writes =
        || group.iter().enumerate().flat_map(|(index, job)| job.writes.iter().map(move |write| (index, write)));
    let text = format!("[{}]", writes().map(|(_, (write, _))| write.as_str()).collect::<Vec<_>>().join(","));
    let notifications = notifications::encode(me, group.iter().flat_map(|job| &job.notifications));
    let sql = "SELECT refused, why FROM commit_group($1, $2, $3::text::jsonb, $4)";
    let receipt = pool.query(sql, &[&me.0, &number, &text, &notifications]).await?.swap_remove(0);
    let Some(refused) = receipt.try_get::<_, Option<i32>>(0)? else { return Ok(None) };
    let refused = usize::try_from(refused).ok().and_then(|refused| writes().nth(refused));
    let (index, (_, name)) = refused.ok_or_else(|| crate::storage("it refused a write that was not sent"))?;
    let refusal = match (receipt.try_get(1)?, name) {
        ("exists", Some(name)) => Error::Exists(name.clone()),
        ("missing", _) => Error::NotFound,
        _ => Error::Stale,
    };
    Ok(Some((index, refusal)))
}
