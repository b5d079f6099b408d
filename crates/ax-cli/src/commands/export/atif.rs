//! `ax export --format atif`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ax_core::event::ConversationEvent::ChildStarted;
use ax_core::event::Event;
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::resource::Kind;
use ax_proto::v1::Ref;
use ax_proto::v1::follow_request::Until;
use ax_trajectory::Trajectory;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::client::{Client, Document, Follower};
use crate::exit::{self, Code};
use crate::output::{self, note};
use crate::status::is_missing;

/// A conversation's id may be any text.
const ESCAPED_IN_FILE_NAMES: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

pub(super) async fn export(client: &Client, run: &Document, to: Option<&Path>) -> Result<Code> {
    if let Some(folder) = to {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let trajectory = read(client, run).await?.with_context(|| match run.kind {
        Kind::Conversation => format!("{} has no messages yet", run.reference()),
        _ => format!(
            "{} has no model calls in its log; ax sees those of a run that has --model and no --replay",
            run.reference()
        ),
    })?;
    write(&trajectory, run, to)?;
    Ok(exit::DONE)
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
