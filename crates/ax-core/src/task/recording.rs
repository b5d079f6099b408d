//! Tracks which requests a Task has made, and how far its current attempt has replayed them.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::egress::Target;
use crate::event::JobEvent::{Ended, RecordingChosen, Started};
use crate::event::TaskEvent::{
    ConnectionOpened, ModelAnswered, ModelRequested, OccurrenceEnded, ReplayDiverged, Replayed, RequestAnswered,
    RequestRepeated, RequestSent,
};
use crate::event::{Entry, Event, Files, Reason};
use crate::id::{RunId, Seq};
use crate::replay::{self, Request, Source};
use crate::spec::HOME;

/// An index of a Task's requests. Their bodies stay in the log.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Recording {
    calls: Vec<Call>,
    /// The requests that this attempt has sent, or whose recorded answers it has received.
    used: HashSet<Seq>,
    /// Earlier attempts' requests that this attempt was approved to repeat, each with whether the repeat had the same
    /// URL.
    repeated: HashMap<Seq, bool>,
    /// Whether two model calls were ever under way at once.
    concurrent: bool,
    under_way: usize,
    /// How this attempt first diverged from the recording.
    difference: Option<String>,
    /// The targets of connections that the gateway could not read, each with the event that logged it. This field has
    /// those of earlier attempts, and `unread` those of the current one.
    unread_before: HashMap<String, Seq>,
    unread: HashMap<String, Seq>,
    /// The files that the first attempt began with.
    files: Option<Files>,
    /// The last event before a replay rolled the files back, until that replay has caught up.
    rolled_back_after: Option<Seq>,
    source: Option<Source>,
    replayed_calls: u64,
    /// Requests were left out when the state was saved.
    pub(crate) is_abridged: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Call {
    seq: Seq,
    request: Request,
    /// The request may have side effects, and is not a model call.
    writes: bool,
    answer: Option<Seq>,
    /// The request was made by the fork's source, which may have used another model.
    inherited: bool,
}

/// The result of looking a request up in a recording.
#[derive(Debug, PartialEq)]
pub enum Match {
    /// The request was recorded. These are the positions of the request and of its answer.
    Answer {
        request: Seq,
        answer: Seq,
    },
    /// The request was sent before, but no answer was recorded.
    Unanswered,
    /// This is the attempt's first request that is not in the recording. `expected` is the recorded one that was due.
    Differs {
        expected: Seq,
    },
    New,
}

impl Recording {
    /// `replays` says whether a new attempt replays the earlier ones. `files` are the run's latest, which a replay
    /// rolls back.
    pub(crate) fn apply(&mut self, entry: &Entry, replays: bool, files: &mut Files) {
        match &entry.event {
            Event::Job(Started) => {
                // An attempt that does not replay, such as a retry, begins a new recording.
                match self.files.as_ref().filter(|_| replays) {
                    Some(first) if first == files => {}
                    Some(first) => {
                        self.rolled_back_after.get_or_insert(Seq(entry.seq.0 - 1));
                        files.clone_from(first);
                    }
                    None => *self = Self { files: Some(files.clone()), source: self.source.take(), ..Self::default() },
                }
                self.unread_before.extend(self.unread.drain());
                self.repeated.clear();
                (self.used, self.under_way, self.difference, self.replayed_calls) = Default::default();
            }
            Event::Waiting { reason: Reason::BackOff | Reason::Idle | Reason::Sleeping, .. } => self.files = None,
            Event::Task(OccurrenceEnded(_)) => (self.files, self.rolled_back_after) = (None, None),
            // The command has run to its own end.
            Event::Job(Ended(outcome)) if matches!(outcome.reason, None | Some(Reason::Error)) => {
                self.rolled_back_after = None;
            }
            Event::Forked(fork) if fork.afresh => *self = Self::default(),
            Event::Forked(fork) => {
                if let (Some(first), Some(home)) = (&mut self.files, fork.home) {
                    first.insert(HOME.into(), home);
                }
                self.calls.retain(|call| self.used.contains(&call.seq));
                self.calls.iter_mut().for_each(|call| call.inherited = true);
            }
            Event::Job(RecordingChosen(source)) => self.source = Some(source.clone()),
            // An imported log could name anybody's run.
            Event::Imported => self.source.iter_mut().for_each(|source| source.run = RunId(uuid::Uuid::nil())),
            Event::Task(ModelRequested { request, .. }) => {
                self.concurrent |= self.under_way > 0;
                self.under_way += 1;
                self.add(entry.seq, request, false);
            }
            Event::Task(ModelAnswered(answer)) => {
                self.under_way = self.under_way.saturating_sub(1);
                self.answered(answer.request, answer.is_lasting().then_some(entry.seq));
            }
            Event::Task(RequestSent(request)) => self.add(entry.seq, request, true),
            Event::Task(RequestAnswered { request, .. }) => self.answered(*request, Some(entry.seq)),
            Event::Task(RequestRepeated { request, same_url }) => drop(self.repeated.insert(*request, *same_url)),
            Event::Task(ConnectionOpened { target }) => drop(self.unread.insert(target.clone(), entry.seq)),
            Event::Task(Replayed { request, model }) => {
                self.used.insert(*request);
                self.replayed_calls += u64::from(!model.is_empty());
            }
            Event::Task(ReplayDiverged { difference, .. }) => {
                self.difference = Some(difference.clone());
                // Among concurrent calls, one that differs says nothing about the others.
                self.calls.retain(|call| self.concurrent || call.writes || self.used.contains(&call.seq));
            }
            _ => {}
        }
    }

    pub(crate) fn abridge(&mut self) {
        self.is_abridged |= !self.calls.is_empty();
        (self.calls, self.used) = Default::default();
    }

    fn add(&mut self, seq: Seq, request: &Request, writes: bool) {
        self.rolled_back_after = None;
        self.used.insert(seq);
        self.calls.push(Call { seq, request: request.clone(), writes, answer: None, inherited: false });
    }

    fn answered(&mut self, request: Seq, answer: Option<Seq>) {
        if let Some(call) = self.calls.iter_mut().rfind(|call| call.seq == request) {
            call.answer = answer;
        }
    }

    /// Looks `request` up among what this attempt has not used of `recorded`, which may be this recording itself.
    pub fn find(&self, recorded: &Self, request: &Request) -> Match {
        let unused = || recorded.calls.iter().filter(|call| !self.used.contains(&call.seq));
        let is_same =
            |call: &&Call| call.request.matches(request) && (call.inherited || call.request.model == request.model);
        let same = || unused().filter(is_same);
        let identical = same().filter(|call| call.request.digest == request.digest);
        if let Some((request, answer)) = identical.chain(same()).find_map(|call| Some((call.seq, call.answer?))) {
            return Match::Answer { request, answer };
        }
        if same().next().is_some() {
            return Match::Unanswered;
        }
        let left = || unused().filter(|call| call.answer.is_some() && (call.writes || !call.request.model.is_empty()));
        match left().find(|call| call.request.url == request.url).or_else(|| left().next()) {
            Some(call) if self.difference.is_none() => Match::Differs { expected: call.seq },
            _ => Match::New,
        }
    }

    /// The recorded answer to the request at `seq`, rewritten to use the ids in `live`. None if it needs no rewriting.
    pub fn renumbered(&self, seq: Seq, live: &Request, answer: &[u8]) -> Option<String> {
        let recorded = &self.calls.iter().find(|call| call.seq == seq)?.request.sessions;
        let answer = (*recorded != live.sessions).then(|| str::from_utf8(answer))?.ok()?;
        Some(replay::rename(answer, recorded, &live.sessions))
    }

    /// Returns the requests that changed something in earlier attempts, and that this attempt has not come to.
    fn earlier_writes(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| call.writes && !self.used.contains(&call.seq))
    }

    /// Checks whether `request`, which is not in the log, may repeat one that an earlier attempt sent to the same host.
    /// If so, returns the event to log once somebody has approved the repeat. Each earlier request is matched with one
    /// new request at most. The same holds for an earlier unreadable connection, unless this attempt has opened it
    /// again.
    pub fn repetition(&self, request: &Request) -> Option<Event> {
        let earlier = || self.earlier_writes();
        let has_url = |call: &&Call| (&call.request.method, &call.request.url) == (&request.method, &request.url);
        let has_host = |call: &&Call| call.request.url.split('/').take(3).eq(request.url.split('/').take(3));
        let same_url = earlier().filter(has_url).find(|call| self.repeated.get(&call.seq) != Some(&true));
        let unread = target_of(&request.url).filter(|target| !self.has_opened(target));
        let unread = unread.and_then(|target| self.unread_before.get(&target).copied());
        let mut others = earlier().filter(has_host).map(|call| call.seq).chain(unread);
        let seq = same_url.map(|call| call.seq).or_else(|| others.find(|seq| !self.repeated.contains_key(seq)))?;
        Some(Event::Task(RequestRepeated { request: seq, same_url: same_url.is_some() }))
    }

    /// Keeps only the requests of the latest attempt, which are the ones that another Task replays.
    #[must_use]
    pub fn of_last_attempt(mut self) -> Self {
        self.calls.retain(|call| self.used.contains(&call.seq));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn answered_model_calls(&self) -> u64 {
        self.calls.iter().filter(|call| call.answer.is_some() && !call.request.model.is_empty()).count() as u64
    }

    /// A counter that grows with each request of the current attempt.
    pub fn progress(&self) -> usize {
        self.used.len()
    }

    pub fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }

    /// While a replay is still redoing earlier work, returns the last event whose files have that work. The replay has
    /// caught up once it makes a live request or its command ends.
    pub fn rolled_back_after(&self) -> Option<Seq> {
        self.rolled_back_after
    }

    pub fn has_diverged(&self) -> bool {
        self.difference.is_some()
    }

    pub(crate) fn first_files(&self) -> Option<&Files> {
        self.files.as_ref()
    }

    /// Whether this attempt has already opened a connection to `target` that passed unread.
    pub fn has_opened(&self, target: &str) -> bool {
        self.unread.contains_key(target)
    }

    /// Returns whether an unread connection to `target` may repeat what an earlier attempt sent there, either unread
    /// too or as a recorded request that this attempt has not accounted for.
    pub fn opened_before(&self, target: &str) -> bool {
        let mut pending = self.earlier_writes().filter(|call| !self.repeated.contains_key(&call.seq));
        self.unread_before.contains_key(target)
            || pending.any(|call| target_of(&call.request.url).as_deref() == Some(target))
    }

    /// Why a Task that runs against another's recording has failed to follow it. `done` says that it exited with 0.
    pub(crate) fn departure(&self, done: bool) -> Option<String> {
        let Source { task, model_calls, .. } = self.source.as_ref()?;
        let made = self.replayed_calls;
        let short = || format!("the command ended after {made} of the {model_calls} model calls that task/{task} made");
        self.difference.clone().or_else(|| (done && made < *model_calls).then(short))
    }
}

/// Returns the `HOST:PORT` of a recorded URL.
fn target_of(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let target = Target::parse(rest.split('/').next()?, if scheme == "https" { 443 } else { 80 });
    Some(target.ok()?.to_string())
}

#[cfg(test)]
mod tests;
