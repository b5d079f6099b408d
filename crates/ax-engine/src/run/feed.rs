//! Live updates for the followers of runs. A slow follower reads from the store, so it delays no run and uses no extra
//! memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_core::event::{Entry, Event};
use ax_core::id::{RunId, Seq};
use ax_core::summary::Summary;
use ax_store::Record;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{Run, Runs};
use crate::error::{Error, Result};

const RUN_BACKLOG: usize = 128;
/// A larger event is read from the store, so that a stalled follower's backlog cannot pin many of them in memory.
const LARGEST_FED: usize = 16 << 10;
const SERVER_BACKLOG: usize = 16384;

pub struct Feeds {
    /// Has entries only for runs that have a follower.
    runs: Mutex<HashMap<RunId, broadcast::Sender<Item>>>,
    notices: Mutex<broadcast::Sender<Notice>>,
    commits: AtomicU64,
    /// Has entries only for runs whose model is replying.
    drafts: Mutex<HashMap<RunId, Draft>>,
}

/// Something that followers are shown between two events, and that is not logged.
#[derive(Clone)]
pub struct Delta {
    pub kind: DeltaKind,
    pub data: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeltaKind {
    Text,
    Thought,
    /// A line about something that takes a while, such as the pull of an image.
    Progress,
}

/// The kinds of delta that add up to a reply, in the order in which a reply has them.
const TOKENS: [DeltaKind; 2] = [DeltaKind::Thought, DeltaKind::Text];

/// The tokens since a run's latest event. They are kept so that a late follower gets the whole reply.
#[derive(Default)]
struct Draft {
    after: Seq,
    tokens: [Vec<u8>; TOKENS.len()],
}

#[derive(Clone)]
enum Item {
    Appended(Arc<Record>, Arc<[Entry]>),
    /// A delta, with the seq of the event that it follows.
    Delta(Seq, Arc<Delta>),
    /// The draft has grown.
    Tokens,
    /// Another server has written.
    Moved,
    Deleted,
}

/// A change to the summary of any run.
#[derive(Clone)]
pub struct Notice {
    pub record: Arc<Record>,
    pub deleted: bool,
}

impl Default for Feeds {
    fn default() -> Self {
        Self {
            runs: Mutex::default(),
            notices: broadcast::Sender::new(SERVER_BACKLOG).into(),
            commits: AtomicU64::default(),
            drafts: Mutex::default(),
        }
    }
}

// A send fails only if there is no receiver, so the errors are ignored.
impl Feeds {
    pub(super) fn appended(&self, record: &Record, entries: Arc<[Entry]>, is_new: bool) {
        self.commits.fetch_add(1, Ordering::Relaxed);
        self.drafts.lock().remove(&record.id);
        if is_new || entries.iter().any(|entry| Summary::is_affected_by(&entry.event)) {
            self.notify(record.clone(), false);
        }
        let fed = || if entries.iter().all(is_small) { entries } else { Arc::default() };
        self.send(record.id, || Item::Appended(Arc::new(record.clone()), fed()));
    }

    pub(super) fn deleted(&self, record: &Record) {
        self.drafts.lock().remove(&record.id);
        self.notify(record.clone(), true);
        self.send(record.id, || Item::Deleted);
    }

    pub fn notify(&self, record: Record, deleted: bool) {
        let _ = self.notices.lock().send(Notice { record: Arc::new(record), deleted });
    }

    pub fn is_watched(&self) -> bool {
        self.notices.lock().receiver_count() > 0
    }

    /// Another server has written to this run.
    pub fn moved(&self, run: RunId) {
        self.send(run, || Item::Moved);
    }

    /// Ends all watches and has followers reread the store, after this server may have missed other servers' writes.
    pub fn missed(&self) {
        *self.notices.lock() = broadcast::Sender::new(SERVER_BACKLOG);
        self.runs.lock().values().for_each(|feed| _ = feed.send(Item::Moved));
    }

    fn send(&self, run: RunId, item: impl FnOnce() -> Item) {
        if let Some(feed) = self.runs.lock().get(&run) {
            let _ = feed.send(item());
        }
    }

    /// Returns the next unseen part of the draft that follows event `after`, and advances `seen` past it.
    fn unseen_tokens(&self, run: RunId, after: Seq, seen: &mut [usize; TOKENS.len()]) -> Option<Delta> {
        let drafts = self.drafts.lock();
        let draft = drafts.get(&run).filter(|draft| draft.after == after)?;
        let index = (0..TOKENS.len()).find(|&index| draft.tokens[index].len() > seen[index])?;
        let data = draft.tokens[index][seen[index]..].to_vec();
        seen[index] += data.len();
        Some(Delta { kind: TOKENS[index], data })
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.notices.lock().subscribe()
    }

    pub fn commits(&self) -> u64 {
        self.commits.load(Ordering::Relaxed)
    }
}

/// Whether an entry is small enough to broadcast. Output is not measured, as it is frequent and already cut into
/// pieces.
fn is_small(entry: &Entry) -> bool {
    matches!(entry.event, Event::Output { .. }) || serde_json::to_writer(&mut [0; LARGEST_FED][..], entry).is_ok()
}

impl Run {
    /// Shows followers something that is not logged.
    pub fn show(&self, kind: DeltaKind, data: &[u8]) {
        let (feeds, after) = (&self.runs.feeds, self.last_seq());
        let Some(index) = TOKENS.iter().position(|&token| token == kind) else {
            return feeds.send(self.id, || Item::Delta(after, Arc::new(Delta { kind, data: data.into() })));
        };
        let mut drafts = feeds.drafts.lock();
        let draft = drafts.entry(self.id).or_default();
        if draft.after != after {
            *draft = Draft { after, ..Draft::default() };
        }
        draft.tokens[index].extend(data);
        drop(drafts);
        feeds.send(self.id, || Item::Tokens);
    }
}

pub enum Seen {
    Entry(Entry),
    Delta(Delta),
    /// The follower has seen every event up to this record.
    CaughtUp(Arc<Record>),
}

pub struct Follower {
    subscription: Subscription,
    record: Arc<Record>,
    after: Seq,
    unseen: VecDeque<Entry>,
    announced: bool,
    tokens_seen: [usize; TOKENS.len()],
}

struct Subscription {
    runs: Arc<Runs>,
    run: RunId,
    items: broadcast::Receiver<Item>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut runs = self.runs.feeds.runs.lock();
        // Unsubscribe under the lock, so that if two followers leave together, one sees that it is the last.
        self.items = broadcast::channel(1).1;
        if runs.get(&self.run).is_some_and(|feed| feed.receiver_count() == 0) {
            runs.remove(&self.run);
        }
    }
}

impl Follower {
    pub async fn new(runs: &Arc<Runs>, run: RunId, after: Seq) -> Result<Self> {
        let items =
            runs.feeds.runs.lock().entry(run).or_insert_with(|| broadcast::Sender::new(RUN_BACKLOG)).subscribe();
        let subscription = Subscription { runs: runs.clone(), run, items };
        let record = Arc::new(runs.store.get(run).await?.ok_or(ax_store::Error::NotFound)?);
        if after > record.last_seq {
            return Err(Error::OutOfRange(format!(
                "last_seq {after} not found: the log of {} ends at {}",
                record.name, record.last_seq
            )));
        }
        Ok(Self {
            subscription,
            record,
            after,
            unseen: VecDeque::new(),
            announced: false,
            tokens_seen: Default::default(),
        })
    }

    pub async fn next(&mut self) -> Result<Seen> {
        let Subscription { runs, run, items } = &mut self.subscription;
        loop {
            if let Some(entry) = self.unseen.pop_front() {
                (self.after, self.tokens_seen) = (entry.seq, Default::default());
                return Ok(Seen::Entry(entry));
            }
            if self.after < self.record.last_seq {
                let page = runs.store.read(*run, self.after).await?;
                self.unseen.extend(page.into_iter().take_while(|entry| entry.seq <= self.record.last_seq));
                if self.unseen.is_empty() {
                    let name = &runs.reread(&self.record).await?.name;
                    return Err(Error::Internal(format!("the log of {name} lacks event {}", self.after.next())));
                }
                continue;
            }
            if !std::mem::replace(&mut self.announced, true) {
                return Ok(Seen::CaughtUp(self.record.clone()));
            }
            if let Some(delta) = runs.feeds.unseen_tokens(*run, self.after, &mut self.tokens_seen) {
                return Ok(Seen::Delta(delta));
            }
            let item = tokio::select! {
                biased;
                item = items.recv() => item,
                () = runs.node.stopping.cancelled() => return Err(Error::Stopping),
            };
            match item {
                Ok(Item::Appended(record, entries)) if record.last_seq > self.after => {
                    if entries.first().is_some_and(|first| first.seq == self.after.next()) {
                        self.unseen.extend(entries.iter().cloned());
                    }
                    (self.record, self.announced) = (record, false);
                }
                Ok(Item::Delta(after, delta)) if after == self.after => return Ok(Seen::Delta((*delta).clone())),
                Ok(Item::Appended(..) | Item::Delta(..) | Item::Tokens) => {}
                Ok(Item::Deleted) => return Err(Error::deleted(&self.record.name)),
                Ok(Item::Moved) | Err(_) => {
                    self.record = Arc::new(runs.store.get(*run).await?.ok_or(ax_store::Error::NotFound)?);
                    self.announced = false;
                }
            }
        }
    }

    /// The run, no earlier than at the last event that was seen.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Like [`Follower::until`], but reads no events, so a run's output costs nothing.
    pub(crate) async fn skip_until(mut self, holds: impl Fn(&Record) -> bool) -> Result<Record> {
        while !holds(&self.record) {
            let Subscription { runs, run, items } = &mut self.subscription;
            match runs.node.stopping.run_until_cancelled(items.recv()).await.ok_or(Error::Stopping)? {
                Ok(Item::Appended(record, _)) if record.last_seq > self.record.last_seq => self.record = record,
                Ok(Item::Appended(..) | Item::Delta(..) | Item::Tokens) => {}
                Ok(Item::Deleted) => return Err(Error::deleted(&self.record.name)),
                Ok(Item::Moved) | Err(_) => {
                    *items = items.resubscribe();
                    self.record = Arc::new(runs.store.get(*run).await?.ok_or(ax_store::Error::NotFound)?);
                }
            }
        }
        Ok(Arc::unwrap_or_clone(self.record))
    }

    /// Waits until `holds` is true of the run.
    pub async fn until(mut self, holds: impl Fn(&Record) -> bool) -> Result<Record> {
        loop {
            if let Seen::CaughtUp(record) = self.next().await?
                && holds(&record)
            {
                return Ok(Arc::unwrap_or_clone(record));
            }
        }
    }
}
