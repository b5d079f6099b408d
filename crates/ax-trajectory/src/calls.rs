//! Sorts a Task's model calls into threads, and finds what is new in each call.
//!
//! An agent sends its whole history with each call, and may have several histories: those of its sub-agents, one for a
//! title, another after a compaction or a restart. A thread is a series of calls that each go on from the one before.

use std::collections::{BTreeMap, HashMap, VecDeque};

use ax_core::Timestamp;
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::event::{Entry, Event};
use ax_core::id::Seq;
use ax_core::replay::{ModelAnswer, Piece, restore};
use serde_json::Value;

use crate::item::{Item, Role};
use crate::reply::Reply;
use crate::request::Request;

/// The ends of the paths at which a model writes a reply. The others are for embeddings, counts and the like.
const GENERATING: [&str; 5] = ["completions", "responses", "messages", "enerateContent", "interactions"];
/// A call is compared with so many threads, those that were used last.
const OPEN_THREADS: usize = 1024;

/// One model call, without the messages that earlier calls of its thread had.
pub struct Exchange {
    /// Threads are numbered from 0, in the order in which they begin.
    pub thread: usize,
    /// The event of the request.
    pub seq: Seq,
    pub model: String,
    pub inputs: Vec<Item>,
    /// None if the call failed before the model said anything, or has not ended.
    pub reply: Option<Item>,
    /// Why the reply is missing or incomplete, or why the inputs are.
    pub error: String,
    pub(crate) sent_at: Timestamp,
    pub(crate) answered: Option<(Timestamp, ModelAnswer)>,
    pub(crate) details: Reply,
    pub(crate) tools: Vec<Value>,
    pub(crate) link: Link,
}

/// How a call follows the one before it in its thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Link {
    First,
    /// It has the earlier history, but not the reply to that.
    ReplyDropped,
    /// It has the reply, but the agent has changed the history before that.
    HistoryEdited,
    /// It has the earlier history, and a reply that the agent has changed.
    ReplyEdited,
    Exact,
}

struct Thread {
    number: usize,
    /// The fingerprints of the latest request's messages, other than the model's own.
    inputs: Vec<u64>,
    /// That of its first message from a user.
    task: Option<u64>,
    reply: Option<u64>,
    reply_id: String,
    call_ids: Vec<String>,
}

#[derive(Default)]
pub struct Calls {
    bodies: HashMap<Seq, Vec<Piece>>,
    /// The time and the model of each request that has no answer yet.
    waiting: BTreeMap<Seq, (Timestamp, String)>,
    /// The one that was used last is at the back.
    threads: VecDeque<Thread>,
    thread_count: usize,
}

impl Calls {
    /// Takes each entry of a log in turn, and returns a call once it has ended.
    pub fn push(&mut self, entry: Entry) -> Option<Exchange> {
        match entry.event {
            Event::Task(ModelRequested { request, body }) => {
                self.bodies.insert(entry.seq, body);
                if !request.model.is_empty() && GENERATING.iter().any(|end| request.url.ends_with(end)) {
                    self.waiting.insert(entry.seq, (entry.time, request.model));
                }
                None
            }
            Event::Task(ModelAnswered(answer)) => self.exchange(answer.request, Some((entry.time, *answer))),
            _ => None,
        }
    }

    /// Returns the calls that have not ended.
    pub fn finish(mut self) -> Vec<Exchange> {
        let waiting: Vec<Seq> = self.waiting.keys().copied().collect();
        waiting.into_iter().filter_map(|seq| self.exchange(seq, None)).collect()
    }

    fn exchange(&mut self, seq: Seq, mut answered: Option<(Timestamp, ModelAnswer)>) -> Option<Exchange> {
        let (sent_at, model) = self.waiting.remove(&seq)?;
        let body = restore(&self.bodies, seq).and_then(|body| serde_json::from_slice::<Value>(&body).ok());
        let Request { mut items, tools, previous } = body.as_ref().map(Request::read).unwrap_or_default();
        let (mut details, mut error) = answered.as_mut().map(|(_, answer)| read_answer(answer)).unwrap_or_default();
        let reply = Some(std::mem::take(&mut details.item)).filter(|reply| {
            // A model may really answer with nothing.
            !reply.is_empty() || (answered.is_some() && error.is_empty())
        });
        if body.is_none() && error.is_empty() {
            error = "the request is too large to be in the log, or is not JSON".into();
        }

        let prints: Vec<u64> = items.iter().map(Item::fingerprint).collect();
        let inputs: Vec<usize> = (0..items.len()).filter(|at| items[*at].role != Role::Agent).collect();
        let task = items.iter().position(|item| item.role == Role::User).map(|at| prints[at]);
        let sent = Sent { items: &items, prints: &prints, inputs: &inputs, task, previous: &previous };
        let links = self.threads.iter().enumerate().filter_map(|(at, thread)| Some((sent.link_to(thread)?, at)));
        let ((link, known), number) = match links.max_by_key(|((link, known), _)| (*known, *link)) {
            Some((link, at)) => (link, self.threads.remove(at)?.number),
            None => {
                self.thread_count += 1;
                ((Link::First, 0), self.thread_count - 1)
            }
        };
        if self.threads.len() == OPEN_THREADS {
            self.threads.pop_front();
        }
        self.threads.push_back(Thread {
            number,
            inputs: inputs.iter().map(|at| prints[*at]).collect(),
            task,
            reply: reply.as_ref().map(Item::fingerprint),
            // The retry of a call that failed names the same stored answer.
            reply_id: if reply.is_some() { details.id.clone() } else { previous },
            call_ids: reply.iter().flat_map(|reply| &reply.calls).map(|call| call.id.clone()).collect(),
        });
        let inputs = items.split_off(known);
        Some(Exchange { thread: number, seq, model, inputs, reply, error, sent_at, answered, details, tools, link })
    }
}

/// Returns the reply and why it is incomplete. It takes the body out of `answer`.
fn read_answer(answer: &mut ModelAnswer) -> (Reply, String) {
    let logged = answer.reply.take();
    let reply = logged.as_ref().and_then(|reply| reply.body().ok()).map(|body| Reply::read(&body)).unwrap_or_default();
    let error = match logged.map(|reply| reply.status) {
        _ if !answer.error.is_empty() => answer.error.clone(),
        None => "the answer is too large to be in the log".into(),
        Some(200..300) => reply.error.clone(),
        Some(status) => format!("HTTP {status} {}", reply.error).trim_end().into(),
    };
    (reply, error)
}

/// A request, as it is compared with threads.
struct Sent<'a> {
    items: &'a [Item],
    prints: &'a [u64],
    /// The positions of the items that are not the model's own.
    inputs: &'a [usize],
    task: Option<u64>,
    previous: &'a str,
}

impl Sent<'_> {
    /// Returns how the request goes on from a thread, if it does, and how many of its items that thread already has.
    fn link_to(&self, thread: &Thread) -> Option<(Link, usize)> {
        let Self { items, prints, inputs, .. } = *self;
        let count = thread.inputs.len();
        let has_history = count > 0 && inputs.iter().map(|at| &prints[*at]).take(count).eq(&thread.inputs);
        let after = has_history.then(|| inputs[count - 1] + 1);
        if !self.previous.is_empty() {
            let instructions = items.iter().take_while(|item| item.role == Role::System).count();
            let known = after.filter(|_| thread.reply.is_none()).unwrap_or(instructions);
            return (self.previous == thread.reply_id).then_some((Link::Exact, known));
        }
        let is_reply = |at: usize| Some(prints[at]) == thread.reply;
        match after.map(|after| (after, items.get(after))) {
            Some((after, _)) if thread.reply.is_none() => Some((Link::Exact, after)),
            // The same request again is another sample, or the first call after a restart.
            Some((_, None)) => None,
            Some((after, Some(next))) if next.role != Role::Agent => Some((Link::ReplyDropped, after)),
            Some((after, _)) => Some((if is_reply(after) { Link::Exact } else { Link::ReplyEdited }, after + 1)),
            None => {
                let last = items.iter().rposition(|item| item.role == Role::Agent)?;
                let has_call = items[last].calls.iter().any(|it| !it.id.is_empty() && thread.call_ids.contains(&it.id));
                // An agent that keeps only the end of its history may have dropped the task too.
                (is_reply(last) && (self.task == thread.task || has_call)).then_some((Link::HistoryEdited, last + 1))
            }
        }
    }
}
