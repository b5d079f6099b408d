//! The trajectory of an agent that ax knows only by its model calls.

use ax_core::event::JobEvent::Started;
use ax_core::event::{Entry, Event};
use ax_core::id::Seq;
use ax_core::summary::RunDocument;
use serde_json::json;

use crate::atif::{Metrics, Trajectory, extra};
use crate::calls::{Calls, Exchange, Link};
use crate::item::Role;

const SEVERAL_THREADS: &str = "The agent had several histories. `steps` has the one with the most replies since the \
    command last started, and `subagent_trajectories` has the others. `extra.seq` orders the steps of them all.";

/// Returns None if the gateway saw no model call with a message.
pub fn of_task(run: &RunDocument, log: impl IntoIterator<Item = Entry>) -> Option<Trajectory> {
    let (mut calls, mut exchanges, mut starts) = (Calls::default(), Vec::new(), Vec::new());
    for entry in log {
        starts.extend(matches!(entry.event, Event::Job(Started)).then_some(entry.seq));
        exchanges.extend(calls.push(entry));
    }
    exchanges.extend(calls.finish());

    let program = run.spec.command.first().map_or("agent", |path| path.rsplit('/').next().unwrap_or(path));
    // Each thread with the start of the command in which it was last used, and its number of replies.
    let mut threads: Vec<(Trajectory, Option<Seq>, usize)> = Vec::new();
    for exchange in exchanges {
        if exchange.thread == threads.len() {
            threads.push((Trajectory::new(run, program), None, 0));
        }
        let (trajectory, start, replies) = &mut threads[exchange.thread];
        *start = starts.iter().rfind(|start| **start < exchange.seq).copied();
        *replies += usize::from(exchange.reply.is_some());
        add(trajectory, exchange);
    }
    threads.retain(|(trajectory, ..)| !trajectory.steps.is_empty());
    // The score is that of the last start's files, however long an earlier start was.
    let main = (0..threads.len()).max_by_key(|at| (threads[*at].1, threads[*at].2))?;
    let (mut root, ..) = threads.remove(main);
    for (number, (mut other, ..)) in (1..).zip(threads) {
        other.trajectory_id = format!("{}-{number}", root.trajectory_id);
        other.sum_steps();
        root.subagent_trajectories.push(other);
        root.notes = SEVERAL_THREADS.into();
    }
    root.sum_steps();
    root.describe(run);
    Some(root)
}

fn add(trajectory: &mut Trajectory, exchange: Exchange) {
    let Exchange { seq, model, inputs, reply, error, sent_at, answered, details, tools, link, .. } = exchange;
    trajectory.offer(tools);
    if trajectory.agent.model_name.is_empty() {
        trajectory.agent.model_name.clone_from(&model);
    }
    if let Some(earlier) = trajectory.steps.iter_mut().rfind(|step| step.source == "agent") {
        match link {
            Link::ReplyDropped => earlier.note("dropped", true),
            Link::ReplyEdited => earlier.note("edited", true),
            Link::First | Link::HistoryEdited | Link::Exact => {}
        }
    }
    // No call of this thread wrote these replies: they are examples, or come from another thread.
    let copied = inputs.iter().rposition(|item| item.role == Role::Agent).map_or(0, |last| last + 1);
    for (at, item) in inputs.into_iter().enumerate() {
        trajectory.add(item, seq.0, sent_at).is_copied_context |= at < copied;
    }
    let (Some(reply), Some((time, answer))) = (reply, answered) else {
        if !error.is_empty() {
            let failures = trajectory.extra.entry("failed_calls").or_insert(json!([]));
            failures.as_array_mut().into_iter().for_each(|list| list.push(json!({"seq": seq, "error": error})));
        }
        return;
    };
    let step = trajectory.add(reply, seq.0, time);
    let mut metrics = Metrics::new(answer.usage, answer.cost_usd);
    (metrics.cached_tokens, metrics.logprobs) = (Some(details.cached_tokens), details.logprobs);
    (metrics.prompt_token_ids, metrics.completion_token_ids) = (details.prompt_token_ids, details.completion_token_ids);
    (step.model_name, step.metrics, step.llm_call_count) = (model, Some(metrics), 1);
    step.extra.extend(extra(json!({
        "stop_reason": details.stop_reason,
        "error": error,
        "usage_is_estimated": answer.estimated.then_some(true),
        "history_edited": (link == Link::HistoryEdited).then_some(true),
    })));
}
