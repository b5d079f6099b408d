//! The only write path. A change is made durable first, and only then applied in memory and shown to followers.

use std::sync::Arc;

use ax_core::event::ConversationEvent::{StepFinished, StepStarted};
use ax_core::event::SandboxEvent::{CommandFinished, CommandStarted, FilesEdited};
use ax_core::event::{Entry, Event};
use ax_core::id::{RunId, Seq};
use ax_core::later;
use ax_core::notice::Notice;
use ax_core::resource::{Kind, Name};
use ax_core::state::State;
use ax_core::summary::{Need, Summary};
use ax_host::Pin;
use ax_store::{FIRST_EPOCH, PendingNotice, Record, Write};

use super::log::Writer;
use super::{Log, Run, Runs};
use crate::actor;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::quota::Growth;

pub enum Change {
    /// A new run. Its entries begin with `Created`.
    Create(Arc<Run>, Vec<Entry>),
    /// A new run that shares the events of another, up to a seq, and goes on with its own.
    Fork(Arc<Run>, Record, Seq, Vec<Event>),
    Append(Log, Vec<Event>),
    Delete(Log),
}

impl Change {
    pub fn create(run: &Arc<Run>, events: Vec<Event>) -> Self {
        Self::Create(run.clone(), number(&run.name, Seq(0), events))
    }
}

/// What to do in memory once a change is durable.
struct Staged {
    run: Arc<Run>,
    record: Record,
    entries: Arc<[Entry]>,
    after: After,
}

enum After {
    Install(Option<Box<State>>),
    Apply(Log),
    Forget(Log),
}

fn number(run: &Name, after: Seq, events: Vec<Event>) -> Vec<Entry> {
    let (time, by) = (now(), actor::within(&run.atespace));
    if events.contains(&Event::DeleteRequested) {
        actor::note("deleted", run);
    }
    (after.0 + 1..).zip(events).map(|(seq, event)| Entry { seq: Seq(seq), time, by: by.clone(), event }).collect()
}

impl Runs {
    /// Makes all of `changes` or none, and returns each run as it then is.
    pub async fn commit(self: &Arc<Self>, changes: Vec<Change>) -> Result<Vec<Record>> {
        self.commit_with(changes, Vec::new()).await
    }

    /// Like [`Runs::commit`], together with `writes` to resources.
    pub(crate) async fn commit_with(
        self: &Arc<Self>,
        changes: Vec<Change>,
        mut writes: Vec<Write>,
    ) -> Result<Vec<Record>> {
        let staged: Vec<Staged> =
            changes.into_iter().map(|change| stage(change, &mut writes)).collect::<Result<_>>()?;
        let mut growth = Growth::default();
        for Staged { record, entries, after, .. } in &staged {
            growth.note(record, matches!(after, After::Install(_)), entries.iter().map(|entry| &entry.event));
        }
        let counted = self.quotas.admit(growth).await?;
        // Pin the snapshots that the log is about to name, because a running collection may have read the log already.
        let pins = self.pin_snapshots(&staged, &writes);
        // This runs in its own task, so that memory matches the log even if the caller is cancelled.
        let runs = self.clone();
        let task = tokio::spawn(async move {
            let began = std::time::Instant::now();
            let has_notice = writes.iter().any(|write| matches!(write, Write::Notice(_)));
            let mut committed = runs.store.commit(writes.clone()).await;
            if matches!(committed, Err(ax_store::Error::Full)) {
                runs.free_space.release_reserve();
                committed = runs.store.commit(writes).await;
            }
            if has_notice {
                runs.outbox.added.notify_one();
            }
            drop((counted, pins));
            runs.telemetry.committed(began, &committed);
            if let Err(error) = committed {
                for Staged { after, .. } in staged {
                    // A failed write may have been stored anyway, so the state must be read again.
                    if let (After::Apply(mut log) | After::Forget(mut log), false) =
                        (after, matches!(error, ax_store::Error::Exists(_)))
                    {
                        *log.writer = None;
                    }
                }
                return Err(error.into());
            }
            Ok(staged.into_iter().map(|staged| runs.finish(staged)).collect())
        });
        task.await?
    }

    fn pin_snapshots(&self, staged: &[Staged], writes: &[Write]) -> Vec<Pin> {
        let mut pins = Vec::new();
        for Staged { record, entries, .. } in staged {
            let named = entries.iter().flat_map(|entry| entry.event.snapshots());
            pins.extend(named.map(|snapshot| self.files.pin(&record.name.atespace, snapshot)));
        }
        for write in writes {
            if let Write::Put(resource) = write {
                pins.extend(
                    resource.files.map(|snapshot| self.files.pin(&resource.manifest.metadata.atespace, snapshot)),
                );
            }
        }
        pins
    }

    fn finish(self: &Arc<Self>, Staged { run, record, entries, after }: Staged) -> Record {
        let flood = |entry: &Entry| {
            matches!(
                entry.event,
                Event::Output { .. }
                    | Event::OutputStored(_)
                    | Event::Egress { .. }
                    | Event::Sandbox(CommandStarted(_) | CommandFinished(_) | FilesEdited(_))
                    | Event::Conversation(StepStarted { .. } | StepFinished { .. })
            )
        };
        let quiet = !entries.is_empty() && entries.iter().all(flood);
        run.set_last_seq(record.last_seq);
        self.telemetry.appended(&record, &entries);
        self.grown.note(&record, &entries);
        // The log stays locked until its followers have been told, so that they are told in order.
        match after {
            After::Install(state) => {
                // If another task has already claimed the run, its epoch stands. In a shared store, only a claim
                // creates a writer.
                if let (Ok(mut writer), Some(state), false) =
                    (run.writer.try_lock(), state, self.placement.holds_runs())
                {
                    writer.get_or_insert_with(|| Writer::new(&record, *state, Seq(0)));
                }
                self.feeds.appended(&record, entries, true);
                if matches!(record.summary.need, Need::Driver | Need::Admission)
                    && self.placement.starts_here(&record.summary)
                {
                    run.kick();
                }
            }
            After::Apply(mut log) => {
                if let Some(writer) = log.writer.as_mut() {
                    let had_memory = writer.state.summary.memory.is_some();
                    entries.iter().for_each(|entry| writer.state.apply(entry));
                    if had_memory
                        && record.summary.memory.is_none()
                        && let Err(error) = self.files.marks.add(&record.name.atespace)
                    {
                        tracing::warn!("the memory of {} stays until the next collection: {error}", record.name);
                    }
                    (writer.last_seq, writer.summary) = (record.last_seq, record.summary.clone());
                    self.save_if_due(record.id, writer);
                }
                self.feeds.appended(&record, entries, false);
                if !quiet {
                    run.kick();
                }
            }
            After::Forget(mut log) => {
                *log.writer = None;
                self.feeds.deleted(&record);
                run.changed.send_modify(|_| {});
            }
        }
        // Most runs leave the queue at once, so the driver of one that stays there tells the timers.
        if record.summary.need != Need::Admission && record.summary.wake_at().is_some() {
            self.timer_set.notify_one();
        }
        if let Some(parent) = record.summary.parent.as_ref().filter(|parent| !quiet && parent.task.is_empty()) {
            let name = Name {
                atespace: record.name.atespace.clone(),
                kind: Kind::Conversation,
                name: parent.conversation.clone(),
            };
            self.open_id(parent.run, &name).kick();
        }
        record
    }
}

fn stage(change: Change, writes: &mut Vec<Write>) -> Result<Staged> {
    let mut create = |run: Arc<Run>, fork: Option<(RunId, Seq)>, summary: Summary, entries: Vec<Entry>, state| {
        let (id, name, summary, entries) = (run.id, run.name.clone(), Arc::new(summary), Arc::<[Entry]>::from(entries));
        writes.push(Write::Create { run: id, name: name.clone(), fork, summary: summary.clone() });
        writes.push(Write::Append { run: id, epoch: FIRST_EPOCH, entries: entries.clone(), summary: None });
        let last_seq = entries.last().map(|entry| entry.seq).or(fork.map(|(_, seq)| seq)).unwrap_or_default();
        Staged {
            run,
            record: Record { id, name, epoch: FIRST_EPOCH, last_seq, summary },
            entries,
            after: After::Install(state),
        }
    };
    Ok(match change {
        Change::Create(run, entries) => {
            let Some((Entry { time, event: Event::Created(creation), .. }, rest)) = entries.split_first() else {
                return Err(Error::Invalid("a log begins with a `created` event".into()));
            };
            let mut state = Box::new(State::new(creation, *time));
            rest.iter().for_each(|entry| state.apply(entry));
            create(run, None, state.summary.clone(), entries, Some(state))
        }
        Change::Fork(run, source, seq, events) => {
            let (mut summary, entries) = ((*source.summary).clone(), number(&run.name, seq, events));
            entries.iter().for_each(|entry| summary.apply(entry));
            create(run, Some((source.id, seq)), summary, entries, None)
        }
        Change::Append(log, events) => {
            let mut record = log.record();
            let entries: Arc<[Entry]> = number(&record.name, record.last_seq, events).into();
            record.last_seq = Seq(record.last_seq.0 + entries.len() as u64);
            let summary = entries.iter().any(|entry| Summary::is_affected_by(&entry.event)).then(|| {
                entries.iter().for_each(|entry| Arc::make_mut(&mut record.summary).apply(entry));
                record.summary.clone()
            });
            let notice = summary.as_ref().and_then(|summary| Notice::of(&log.summary, summary));
            writes.push(Write::Append { run: record.id, epoch: record.epoch, entries: entries.clone(), summary });
            writes.extend(notice.map(|notice| {
                let due_at = later(now(), notice.delay());
                Write::Notice(Arc::new(PendingNotice {
                    run: record.id,
                    seq: record.last_seq,
                    due_at,
                    tries: 0,
                    notice,
                }))
            }));
            Staged { run: log.run.clone(), record, entries, after: After::Apply(log) }
        }
        Change::Delete(log) => {
            let record = log.record();
            writes.push(Write::Delete { run: record.id, epoch: record.epoch });
            Staged { run: log.run.clone(), record, entries: Arc::default(), after: After::Forget(log) }
        }
    })
}
