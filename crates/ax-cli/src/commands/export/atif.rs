//! `ax export --format atif`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use ax_core::batch::Row;
use ax_core::event::ConversationEvent::ChildStarted;
use ax_core::event::Event;
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::resource::Kind;
use ax_proto::v1::Ref;
use ax_proto::v1::follow_request::Until;
use ax_trajectory::Trajectory;
use futures::{StreamExt, stream};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::client::{Attempts, Client, Document, Follower};
use crate::exit::{self, Code};
use crate::output::{self, note};
use crate::status::is_missing;

/// The number of logs that are read at once. Each is held in memory.
const AT_ONCE: usize = 8;
/// A conversation's id may be any text.
const ESCAPED_IN_FILE_NAMES: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

pub(super) async fn export(client: &Client, run: &Document, to: Option<&Path>) -> Result<Code> {
    if let Some(folder) = to {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let row = match client.attempts(run).await? {
        Attempts::Batch(rows) => return export_batch(client, run, &rows, to).await,
        Attempts::Single(row) => row,
    };
    let mut trajectory = read(client, run).await?.with_context(|| match run.kind {
        Kind::Conversation => format!("{} has no messages yet", run.reference()),
        _ => format!(
            "{} has no model calls in its log; ax sees those of a run that has --model and no --replay",
            run.reference()
        ),
    })?;
    row.iter().for_each(|row| trajectory.set_attempt(row));
    write(&trajectory, run, to)?;
    Ok(exit::DONE)
}

/// An attempt that cannot be read is reported, and does not stop the others.
async fn export_batch(client: &Client, batch: &Document, rows: &[Row], to: Option<&Path>) -> Result<Code> {
    let read_attempt = async |row: &Row| {
        let Some(task) = client.task_of(batch, row).await? else { return anyhow::Ok(None) };
        let Some(mut trajectory) = read(client, &task).await.with_context(|| task.reference())? else {
            return Ok(None);
        };
        trajectory.set_attempt(row);
        Ok(Some((trajectory, task)))
    };
    let mut attempts = std::pin::pin!(stream::iter(rows).map(read_attempt).buffered(AT_ONCE));
    let (mut code, mut without_calls) = (exit::DONE, 0);
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(Some((trajectory, task))) => write(&trajectory, &task, to)?,
            Ok(None) => without_calls += 1,
            Err(error) => code = exit::report(&error, exit::FAILED),
        }
    }
    if without_calls == rows.len() {
        bail!(
            "no attempt of {} has model calls in its log; ax sees those of a batch that has --model",
            batch.reference()
        );
    } else if without_calls > 0 {
        note!("{without_calls} of {} attempts have called no model, and are left out.", rows.len());
    }
    Ok(code)
}

async fn read(client: &Client, run: &Document) -> Result<Option<Trajectory>> {
    let mut follower = Follower::new(client, run.pinned(), 0, Until::Now).without_stored_output();
    let (mut log, mut subagents) = (Vec::new(), HashMap::new());
    while let Some((entry, _)) = follower.next_event().await? {
        if let Event::Conversation(ChildStarted { call, conversation, run: id, .. }) = &entry.event {
            match client.get(&Ref { name: conversation.clone(), uid: id.to_string(), ..run.pinned() }).await {
                Ok(child) => subagents.extend(Box::pin(read(client, &child)).await?.map(|it| (call.clone(), it))),
                Err(error) if is_missing(&error) => {
                    note!("A sub-agent of {} is gone, and is left out", run.reference())
                }
                Err(error) => return Err(error),
            }
        }
        if let Event::Conversation(_) | Event::Job(_) | Event::Task(ModelRequested { .. } | ModelAnswered(_)) =
            entry.event
        {
            log.push(entry);
        }
    }
    Ok(match run.kind {
        Kind::Conversation => ax_trajectory::of_conversation(&run.run()?, &log, subagents),
        _ => ax_trajectory::of_task(&run.run()?, log),
    })
}

fn write(trajectory: &Trajectory, run: &Document, to: Option<&Path>) -> Result<()> {
    let line = serde_json::to_string(trajectory)? + "\n";
    let Some(folder) = to else { return output::stdout(line) };
    let path = folder.join(format!("{}.json", utf8_percent_encode(&run.metadata.name, ESCAPED_IN_FILE_NAMES)));
    fs::write(&path, line).with_context(|| format!("cannot write {}", path.display()))
}
