//! Converts the conversations of Google's AX into ax's events, in the form of an export.

use std::path::Path;

use ax_core::Timestamp;
use ax_core::conversation::question_in;
use ax_core::event::ConversationEvent::{AgentOutput, TurnEnded, TurnStarted};
use ax_core::event::{Agent, Creation, Entry, Event, Outcome, Question, Reason, TurnStart};
use ax_core::export::{FORMAT, Header, line};
use ax_core::id::Seq;
use ax_core::message::Blob;
use ax_core::resource::Kind;

use super::{Conversation, Error, read};

/// Returns the id and the export of each conversation in the log at `path`.
pub fn export(path: &Path) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let export = |conversation: Conversation| {
        let entries = to_entries(&conversation);
        let header = Header {
            format: FORMAT.into(),
            name: conversation.id,
            last_seq: Seq(entries.len() as u64),
            files: false,
            thinned_steps: 0,
        };
        let lines: serde_json::Result<Vec<_>> = [line(&header)].into_iter().chain(entries.iter().map(line)).collect();
        Ok((header.name, lines.map_err(|cause| Error { path: path.into(), cause: cause.into() })?.concat()))
    };
    read(path)?.into_iter().map(export).collect()
}

fn to_entries(conversation: &Conversation) -> Vec<Entry> {
    let mut time = conversation.events.iter().find_map(|event| event.time).unwrap_or_else(Timestamp::now);
    let creation = Creation::new(Kind::Conversation, Default::default(), Default::default());
    let mut events = vec![(time, Event::Created(Box::new(creation)))];
    // The agent of the turn that is open, and the question that it waits on.
    let (mut open, mut question): (Option<&str>, Option<Question>) = (None, None);
    for old in &conversation.events {
        time = old.time.unwrap_or(time);
        let mut push = |event| events.push((time, event));
        let messages = old.messages.clone();
        if open.is_none() {
            open = Some(if old.agent.is_empty() { Agent::PLANNER } else { &old.agent });
            let agent = Agent::Remote { id: open.unwrap_or_default().into(), config: Blob(old.config.clone()) };
            push(Event::Conversation(TurnStarted(Box::new(TurnStart {
                agent,
                inputs: messages,
                approve_all: false,
                idempotency_key: String::new(),
            }))));
        } else if let Some(last) = messages.last() {
            question = question_in(last);
            push(Event::Conversation(AgentOutput { messages, step: None }));
        }
        if old.completed {
            (open, question) = (None, None);
            push(Event::Conversation(TurnEnded(Outcome::default())));
        }
    }
    match (open, question) {
        (Some(Agent::PLANNER | Agent::GEMINI), _) => {
            events.push((
                time,
                Event::Conversation(TurnEnded(Outcome::failed(
                    Reason::Interrupted,
                    "Google's AX left this turn unfinished",
                ))),
            ));
        }
        (Some(_), Some(question)) => events.push((time, Event::ApprovalRequested(Box::new(question)))),
        _ => {}
    }
    (1..).zip(events).map(|(seq, (time, event))| Entry { by: None, seq: Seq(seq), time, event }).collect()
}
