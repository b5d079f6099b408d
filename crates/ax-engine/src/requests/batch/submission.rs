//! Reads a client's cases as a stream, checks each, matches it with those that the batch had before, and stores it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Cursor};
use std::path::{Component, Path};

use ax_core::batch::{self, Batch, Case, LONGEST_RECORD, NewCase, OwnSandbox, Slot, Template};
use ax_core::event::BatchEvent::CaseFilesAdded;
use ax_core::event::{Creation, Event, HiddenCopy};
use ax_core::id::SnapshotId;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::summary::Phase;
use ax_snapshot::{Item, Space};
use ax_store::Record;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::batches::{CaseWriter, Cases, find_task, verifier};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::requests::{self, NewRun, Requests};

/// A line has a record and an input, and escaping can make each six times as long.
const LONGEST_LINE: usize = 13 * LONGEST_RECORD;
const LONGEST_ID: usize = 512;
const SNAPSHOTS_IN_EVENT: usize = 1024;

pub enum NewCases {
    /// One case for each line of text.
    Lines(Vec<String>),
    /// An upload of one file, which has a [`NewCase`] on each line.
    Uploaded(SnapshotId),
}

impl NewCases {
    pub(super) fn read(self, space: Space) -> BoxStream<'static, Result<NewCase>> {
        let snapshot = match self {
            Self::Uploaded(snapshot) => snapshot,
            Self::Lines(lines) => {
                let case = |(line, input): (u64, String)| match batch::check_line(&input) {
                    Ok(()) => Ok(NewCase { line, input, ..NewCase::default() }),
                    Err(why) => Err(Error::Invalid(format!("line {line}: {why}"))),
                };
                return stream::iter((1..).zip(lines).map(case)).boxed();
            }
        };
        let (sender, mut pieces) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let send = |piece| sender.blocking_send(piece).map_err(|_| io::Error::other("nobody reads the cases"));
            let walked = space.walk(snapshot, Path::new(""), |item| match item {
                Item::Data { bytes, .. } => send(Ok(Cursor::new(bytes))),
                _ => Ok(()),
            });
            walked.or_else(|error| send(Err(io::Error::other(error.to_string()))))
        });
        let text = StreamReader::new(stream::poll_fn(move |context| pieces.poll_recv(context)));
        let wrong = |why: String| Error::Invalid(format!("the uploaded cases cannot be read: {why}"));
        let lines = FramedRead::new(text, LinesCodec::new_with_max_length(LONGEST_LINE));
        let parse = move |line: String| serde_json::from_str(&line).map_err(|why| wrong(why.to_string()));
        lines.map(move |line| line.map_err(|why| wrong(why.to_string())).and_then(parse)).boxed()
    }
}

/// Checks what a batch's attempts are to be made from.
pub(super) fn check_creation(caller: Caller, name: &Name, creation: &Creation) -> Result<()> {
    if creation.tags.labels.get(batch::LABEL).is_some_and(|label| *label != name.name) {
        return Err(Error::Invalid(format!("the label {} is the batch's name; leave it out", batch::LABEL)));
    }
    if creation.spec.schedule.is_some() {
        return Err(Error::Invalid("spec.schedule: a batch runs once; leave it out".into()));
    }
    requests::check_creation(caller, name, creation)
}

/// Short enough to keep for a million cases while they are submitted.
type Key = [u8; 16];

fn key(text: &str) -> Key {
    let mut key = Key::default();
    blake3::Hasher::new().update(text.as_bytes()).finalize_xof().fill(&mut key);
    key
}

/// The cases that a batch had before.
struct Earlier {
    record: Record,
    attempts: u32,
    cases: Cases,
    /// Whether cases are matched by their ids, and not by their places.
    by_id: bool,
    /// The index and the digest of each case that no new one has matched yet.
    unmatched: HashMap<Key, (u64, Key)>,
    next_index: u64,
}

impl Earlier {
    async fn read(record: Record, batch: &Batch, mut cases: Cases, has_ids: bool) -> Result<Self> {
        let by_id = has_ids && cases.get(0).await?.is_some_and(|first| first.id.is_some());
        let mut earlier =
            Self { record, attempts: batch.attempts(), cases, by_id, unmatched: HashMap::new(), next_index: 0 };
        let mut position = 0;
        while let Some(case) = earlier.cases.get(position).await? {
            earlier.unmatched.insert(earlier.key_of(&case), (case.index, key(&case.digest())));
            (earlier.next_index, position) = (earlier.next_index.max(case.index.saturating_add(1)), position + 1);
        }
        Ok(earlier)
    }

    fn key_of(&self, case: &Case) -> Key {
        case.id.as_deref().filter(|_| self.by_id).map_or_else(|| key(&case.index.to_string()), key)
    }

    /// Gives `case` the index that it had before. Refuses it if work that counts was done for another record there.
    async fn place(&mut self, requests: &Requests, case: &mut Case) -> Result<()> {
        match self.unmatched.remove(&self.key_of(case)) {
            Some((index, digest)) => {
                case.index = index;
                if digest != key(&case.digest()) {
                    self.check_unused(requests, index).await?;
                }
            }
            None if self.by_id => (case.index, self.next_index) = (self.next_index, self.next_index + 1),
            None => {}
        }
        Ok(())
    }

    async fn check_unused(&self, requests: &Requests, index: u64) -> Result<()> {
        let case = &Case { index, ..Case::default() };
        for number in 1..=self.attempts {
            let name = Slot { batch: &self.record.name.name, case, number }.name();
            let task = find_task(&requests.runs, &self.record, name).await?;
            let is_void = |task: &Record| {
                task.summary.is_held() || matches!(task.summary.status.phase, Phase::Failed | Phase::Terminating)
            };
            if let Some(task) = task.filter(|task| !is_void(task)) {
                let place = if self.by_id {
                    "under its id;"
                } else {
                    "in its place; name cases with --id, add new ones at the end,"
                };
                return Err(Error::Conflict(format!(
                    "{} was started for another input than the list now has {place} delete that Task, or choose another \
                     name for the batch",
                    task.name
                )));
            }
        }
        Ok(())
    }
}

/// The caller keeps a hold on the file store until the plan is logged.
pub(super) struct Submission<'a> {
    requests: &'a Requests,
    caller: Caller,
    name: &'a Name,
    writer: CaseWriter,
    /// The snapshots that the cases name.
    snapshots: BTreeSet<SnapshotId>,
    /// The sandbox of the case before, which the next often shares.
    last_sandbox: Option<(Box<OwnSandbox>, Box<Creation>)>,
    pub(super) has_own_sandboxes: bool,
    /// Some case has what only the owner may give.
    pub(super) is_privileged: bool,
}

impl<'a> Submission<'a> {
    pub(super) fn new(requests: &'a Requests, caller: Caller, name: &'a Name) -> Self {
        let writer = CaseWriter::new(requests.files.space(&name.atespace));
        let (snapshots, last_sandbox, has_own_sandboxes, is_privileged) = Default::default();
        Self { requests, caller, name, writer, snapshots, last_sandbox, has_own_sandboxes, is_privileged }
    }

    /// Returns how many cases there are.
    pub(super) async fn add_all(
        &mut self,
        cases: NewCases,
        template: &Template,
        attempts: u32,
        is_graded: bool,
        mut before: Option<(Record, (Batch, Cases))>,
    ) -> Result<u64> {
        // A refused submission leaves pages that nothing names, and an accepted one leaves its upload.
        self.requests.files.marks.add(&self.name.atespace)?;
        let mut cases = cases.read(self.requests.files.space(&self.name.atespace));
        let (mut earlier, mut ids, mut highest) = (None, HashSet::new(), 0);
        while let Some(new) = cases.try_next().await? {
            batch::check_size(self.writer.count + 1, attempts).map_err(Error::Invalid)?;
            if let Some((record, (batch, cases))) = before.take() {
                earlier = Some(Earlier::read(record, &batch, cases, new.id.is_some()).await?);
            }
            let line = new.line;
            let mut case = self.check(new, template, &mut ids).await.map_err(|error| match error {
                Error::Invalid(why) => Error::Invalid(format!("line {line}: {why}")),
                other => other,
            })?;
            if let Some(earlier) = &mut earlier {
                earlier.place(self.requests, &mut case).await?;
            }
            highest = highest.max(case.index);
            self.store(&case).await?;
            let space = self.requests.files.space(&self.name.atespace);
            let agent = case.creation.as_deref().unwrap_or(&template.creation);
            let has_root = agent.spec.profile.has_own_root() || agent.files.contains_key(ax_core::spec::ROOT);
            verifier::check_copies(space, std::future::ready(Ok(has_root)), &case.hidden).await?;
        }
        let count = self.writer.count;
        batch::check_size(count, attempts).map_err(Error::Invalid)?;
        let last = Slot { batch: &self.name.name, case: &Case { index: highest, ..Case::default() }, number: attempts };
        Kind::Task.check_name(&if is_graded { last.verifier_name() } else { last.name() })?;
        if let Some(earlier) = earlier.filter(|earlier| !earlier.unmatched.is_empty()) {
            self.leave_out(earlier).await?;
        }
        Ok(count)
    }

    /// Deals with the earlier cases that the new file lacks.
    async fn leave_out(&mut self, mut earlier: Earlier) -> Result<()> {
        let mut position = 0;
        while let Some(case) = earlier.cases.get(position).await? {
            position += 1;
            if !earlier.unmatched.contains_key(&earlier.key_of(&case)) {
            } else if earlier.by_id {
                self.writer.push(&Case { creation: None, hidden: Vec::new(), ..(*case).clone() }).await?;
            } else {
                earlier.check_unused(self.requests, case.index).await?;
            }
        }
        Ok(())
    }

    async fn check(&mut self, new: NewCase, template: &Template, ids: &mut HashSet<Key>) -> Result<Case> {
        let NewCase { id, input, record, sandbox, hidden, .. } = new;
        let (index, wrong) = (self.writer.count, |why: String| Err(Error::Invalid(why)));
        if record.iter().chain([&input]).any(|text| text.len() > LONGEST_RECORD) {
            return wrong(format!("a record has at most {} MiB", LONGEST_RECORD >> 20));
        } else if index > 0 && (id.is_some() == ids.is_empty() || sandbox.is_some() != self.has_own_sandboxes) {
            return wrong(
                "either every case has an id or none has, and the same holds for a sandbox of its own".into(),
            );
        } else if let Some(id) = id.as_ref().filter(|id| id.len() > LONGEST_ID || !ids.insert(key(id))) {
            return wrong(format!(
                "the id {:?} is that of an earlier case, or is over {LONGEST_ID} bytes",
                format!("{id:.80}")
            ));
        }
        self.has_own_sandboxes = sandbox.is_some();
        let creation = match sandbox {
            Some(sandbox) => Some(self.creation(sandbox, &template.creation).await?),
            None => None,
        };
        Ok(Case { index, id, input, record, creation, hidden })
    }

    async fn creation(&mut self, sandbox: Box<OwnSandbox>, common: &Creation) -> Result<Box<Creation>> {
        if let Some((_, creation)) = self.last_sandbox.as_ref().filter(|(last, _)| *last == sandbox) {
            return Ok(creation.clone());
        }
        let OwnSandbox { spec, labels, snapshot, folder } = (*sandbox).clone();
        let (own, shared) = (&spec.profile, &common.spec.profile);
        if own.model != shared.model || own.budget.without_timeout() != shared.budget.without_timeout() {
            let why = "the model, and the budget of tokens, calls and cost, are one for the whole batch";
            return Err(Error::Invalid(format!("{why}; take no field for them")));
        }
        let new = NewRun { tags: Tags { labels, ..common.tags.clone() }, spec, snapshot, folder };
        let creation = Box::new(self.requests.creation(self.caller, self.name, new).await?.0);
        check_creation(self.caller, self.name, &creation)?;
        self.is_privileged |= creation.private_network || creation.spec.profile.host_key().is_some();
        Ok(self.last_sandbox.insert((sandbox, creation)).1.clone())
    }

    pub(super) async fn store(&mut self, case: &Case) -> Result<()> {
        case.hidden.iter().try_for_each(check_place)?;
        for snapshot in case.snapshots().collect::<Vec<_>>() {
            if self.snapshots.insert(snapshot) {
                self.requests.files.pin_uploaded(&self.name.atespace, snapshot).await?;
            }
        }
        self.writer.push(case).await
    }

    /// Returns the snapshot of the cases, and the events that keep the files which they name.
    pub(super) async fn finish(mut self, template: Option<&Template>) -> Result<(SnapshotId, Vec<Event>)> {
        self.snapshots.extend(template.iter().flat_map(|template| template.creation.files.values()));
        let snapshots = Vec::from_iter(self.snapshots);
        let keep = |chunk: &[SnapshotId]| Event::Batch(CaseFilesAdded { snapshots: chunk.into() });
        Ok((self.writer.finish(template).await?, snapshots.chunks(SNAPSHOTS_IN_EVENT).map(keep).collect()))
    }
}

fn check_place(HiddenCopy { to, .. }: &HiddenCopy) -> Result<()> {
    let path = Path::new(to);
    let is_plain =
        path.is_absolute() && !to.contains('\0') && path.components().all(|part| part != Component::ParentDir);
    let is_taken = ["/proc", "/dev", "/sys", batch::REWARD_FOLDER].iter().any(|own| path.starts_with(own));
    if is_plain && !is_taken && path.parent().is_some() {
        return Ok(());
    }
    let rule = "give an absolute path below /, with no \"..\", and outside /proc, /dev, /sys and";
    Err(Error::Invalid(format!("a verifier's copy cannot go to {to:?}; {rule} {}", batch::REWARD_FOLDER)))
}
