//! Prints a Task's model calls as a transcript, with each message once.

use anyhow::Result;
use ax_core::Timestamp;
use ax_core::message::Content;
use ax_trajectory::{Calls, Exchange, Item, Part, Role};

use super::Window;
use crate::client::{Client, Document, Follower};
use crate::exit::{self, Code};
use crate::output::{note, say};
use crate::text;
use crate::view::transcript::describe;

pub(super) async fn show(client: &Client, run: &Document, window: &Window) -> Result<Code> {
    // A request is stored as references to earlier ones, so the log is read from its start whatever the window.
    let mut follower = Follower::new(client, run.pinned(), 0, window.reading.until()).without_stored_output();
    let (mut calls, mut thread, mut has_calls) = (Calls::default(), 0, false);
    let mut show = |exchange: Exchange, time: Timestamp| {
        has_calls = true;
        if exchange.seq.0 <= window.reading.after || Some(time) < window.since {
            return Ok(());
        }
        if std::mem::replace(&mut thread, exchange.thread) != exchange.thread {
            say!("[thread {}]", thread + 1)?;
        }
        print(&exchange)
    };
    while let Some((entry, _)) = follower.next_event().await? {
        let time = entry.time;
        calls.push(entry).map_or(Ok(()), |exchange| show(exchange, time))?;
    }
    calls.finish().into_iter().try_for_each(|exchange| show(exchange, Timestamp::now()))?;
    if !has_calls {
        note!("{} has no model calls in its log; ax sees those of a run that has --model", run.reference());
    }
    Ok(exit::DONE)
}

fn print(exchange: &Exchange) -> Result<()> {
    exchange.inputs.iter().try_for_each(print_item)?;
    say!("[{}, seq {}]", text::line(&exchange.model), exchange.seq)?;
    exchange.reply.iter().try_for_each(print_item)?;
    match (exchange.error.as_str(), &exchange.reply) {
        ("", Some(_)) => Ok(()),
        ("", None) => say!("[no answer yet]"),
        (error, _) => say!("[failed: {}]", text::line(error)),
    }
}

fn print_item(item: &Item) -> Result<()> {
    let prefix = match item.role {
        Role::System => "# ",
        Role::User => "> ",
        Role::Agent => "",
        Role::Result { .. } => "  ",
    };
    let reasoning = Some(&item.reasoning).filter(|it| !it.is_empty()).map(|it| format!("Thinking: {it}"));
    let calls = item.calls.iter().map(|call| describe(&Content::ToolCall(call.clone())));
    for paragraph in reasoning.into_iter().chain(item.parts.iter().map(Part::describe)).chain(calls) {
        text::prose(&paragraph).lines().try_for_each(|line| say!("{prefix}{line}"))?;
    }
    Ok(())
}
