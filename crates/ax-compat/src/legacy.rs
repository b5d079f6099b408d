//! Reads the SQLite log of Google's AX, of any generation, without writing to it or beside it.

mod export;
mod file;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ax_core::message::{Blob, Message};
use ax_core::model::Provider;
use ax_proto::executor::{ConversationEvent, State};
use jiff::Timestamp;
use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor};
use rusqlite::Connection;
use serde_json::Value;

pub use self::export::export;

#[derive(Debug, Clone, PartialEq)]
struct Conversation {
    id: String,
    events: Vec<Event>,
}

#[derive(Debug, Clone, PartialEq)]
struct Event {
    seq: u64,
    exec_id: String,
    /// The agent, from the execution log or `harness_id`. It is empty if neither names one.
    agent: String,
    config: Vec<u8>,
    /// The end of the event's execution if the event is completed, and otherwise its start. AX stores no time for an
    /// event.
    time: Option<Timestamp>,
    messages: Vec<Message>,
    completed: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {} as a log of Google's AX: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: Cause,
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What the execution log says of one `exec_id`.
#[derive(Default)]
struct Execution {
    agent: String,
    config: Vec<u8>,
    start: Option<Timestamp>,
    end: Option<Timestamp>,
}

/// Whether `path` is a SQLite file with AX's `conversation_log` table.
pub fn is_legacy(path: &Path) -> bool {
    file::open(path).is_ok_and(|database| has_column(&database, "conversation_log", "payload").unwrap_or(false))
}

/// Returns every conversation, in the order of their ids.
fn read(path: &Path) -> Result<Vec<Conversation>, Error> {
    file::read_unchanged(path, conversations).map_err(|cause| Error { path: path.into(), cause })
}

fn has_column(database: &Connection, table: &str, column: &str) -> rusqlite::Result<bool> {
    database.prepare("SELECT 1 FROM pragma_table_info(?) WHERE name = ?")?.exists([table, column])
}

fn conversations(database: &Connection) -> Result<Vec<Conversation>, Cause> {
    if !has_column(database, "conversation_log", "payload")? {
        return Err("it has no table conversation_log".into());
    }
    let seq = if has_column(database, "conversation_log", "step")? { "step" } else { "seq" };
    let executions = executions(database)?;
    let schema =
        crate::POOL.get_message_by_name("ax.ConversationEvent").ok_or("ax.ConversationEvent is not built in")?;

    let mut conversations: Vec<Conversation> = Vec::new();
    let query = format!("SELECT conversation_id, {seq}, CAST(payload AS TEXT) FROM conversation_log ORDER BY 1, 2");
    let mut statement = database.prepare(&query)?;
    for row in statement.query_map([], |row| <(String, u32, String)>::try_from(row))? {
        let (id, seq, payload) = row?;
        let mut event = event(seq.into(), &payload, &schema, &executions)
            .map_err(|cause| format!("event {seq} of conversation {id:?}: {:?}", cause.to_string()))?;
        match conversations.last_mut().filter(|last| last.id == id) {
            Some(Conversation { events, .. }) => {
                // Only the first event of a harness's turn names it.
                if let Some(previous) = events.last().filter(|_| event.agent.is_empty() && event.exec_id.is_empty()) {
                    event.agent.clone_from(&previous.agent);
                }
                events.push(event);
            }
            None => conversations.push(Conversation { id, events: vec![event] }),
        }
    }
    Ok(conversations)
}

/// Reads the execution log. Each record repeats its conversation's whole history, so SQLite extracts the few fields
/// that matter. As in AX, an unreadable record is skipped.
fn executions(database: &Connection) -> rusqlite::Result<HashMap<String, Execution>> {
    let mut executions = HashMap::new();
    if !has_column(database, "execution_log", "payload")? {
        return Ok(executions);
    }
    let mut statement = database.prepare(
        "SELECT exec_id, body ->> 'agent_id', body ->> 'agent_config', body ->> 'timestamp'
         FROM (SELECT rowid AS position, exec_id, CAST(payload AS TEXT) AS body FROM execution_log)
         WHERE json_valid(body) ORDER BY position",
    )?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        let text = |column: usize| row.get::<_, String>(column).unwrap_or_default();
        let execution: &mut Execution = executions.entry(text(0)).or_default();
        if execution.agent.is_empty() {
            execution.agent = text(1);
            execution.config = text(2).parse::<Blob>().unwrap_or_default().0;
        }
        let time = text(3).parse().ok();
        execution.start = execution.start.or(time);
        execution.end = time.or(execution.end);
    }
    Ok(executions)
}

fn event(
    seq: u64,
    payload: &str,
    schema: &MessageDescriptor,
    executions: &HashMap<String, Execution>,
) -> Result<Event, Cause> {
    let json: Value = serde_json::from_str(payload)?;
    if json.get("steps").is_some() {
        return Err("it holds steps in place of messages, a later format that ax does not read".into());
    }
    // The harness generations add fields, and number them differently, but keep these names.
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let stored: ConversationEvent =
        DynamicMessage::deserialize_with_options(schema.clone(), &json, &options)?.transcode_to()?;

    let completed = stored.state() == State::Completed;
    let (agent, config, time) = match executions.get(&stored.exec_id) {
        Some(it) => (it.agent.clone(), it.config.clone(), if completed { it.end } else { it.start }),
        None => {
            let config = json.get("harness_config").map(|config| config.to_string().into_bytes());
            (json["harness_id"].as_str().unwrap_or_default().into(), config.unwrap_or_default(), None)
        }
    };
    // AX logs whatever a client sends, also a message with no content at all.
    let messages = stored.messages.into_iter().filter(|message| message.content.is_some());
    let mut messages = messages.map(Message::try_from).collect::<Result<Vec<_>, _>>()?;
    if agent == "__planner" {
        // The planner's signatures come from Gemini, which needs them back when the conversation continues.
        for signature in messages.iter_mut().filter_map(|message| message.signature.as_mut()) {
            signature.issuer = Provider::Google.name().into();
        }
    }
    Ok(Event { seq, exec_id: stored.exec_id, agent, config, time, messages, completed })
}
