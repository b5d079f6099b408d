//! The whole state of a run. Recovery is [`State::apply`] over the log.

mod approval;
mod budget;
mod full_disk;
mod next;
mod open_calls;
mod saved;
mod saving;
mod subagent;
mod tmp;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use self::approval::Approvals;
pub use self::approval::Hold;
pub use self::next::{Activity, Next};
use self::open_calls::OpenCalls;
pub use self::saved::FOLD_VERSION;
pub use self::saving::Saving;
pub use self::subagent::SubAgent;
use crate::Timestamp;
use crate::batch::Batch;
use crate::conversation::{Conversation, SKILLS, Turn};
use crate::event::BatchEvent::BatchPlanned;
use crate::event::ConversationEvent::{SkillsFound, TurnEnded};
use crate::event::JobEvent::{ModelChosen, Started};
use crate::event::{Creation, Entry, Event, Files, ModelSettings, Outcome, Reason};
use crate::folders::Folders;
use crate::id::{RunId, Seq, SnapshotId};
use crate::job::{self, Job};
use crate::manifest::SnapshotSettings;
use crate::output::Stored;
use crate::owner::System;
use crate::refusal::Refusal;
use crate::resource::Kind;
use crate::sandbox::Sandbox;
use crate::spec::{HOME, Recovery, TMP};
use crate::summary::{Phase, Summary};
use crate::task::{Recording, Task};
use crate::trace::Context;

/// The part of a run's state that only its kind has.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum KindState {
    Task(Box<Task>),
    Sandbox(Box<Sandbox>),
    Batch(Box<Batch>),
    Conversation(Box<Conversation>),
}

/// What every kind of run has, and its [`KindState`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    pub summary: Summary,
    pub kind: KindState,
    /// The latest files.
    pub files: Files,
    pub saving: Saving,
    /// The first snapshot of each volume.
    pub first_files: Files,
    /// For each volume that began empty, its snapshot at the latest fork. Sibling forks share it as their overlay's
    /// lower layer.
    forked_files: Files,
    /// The digest of the image, once the run is prepared. Empty for the host's /usr.
    pub prepared: Option<String>,
    /// Set once a run that has users is prepared.
    pub system: Option<System>,
    /// As in the run's [`Creation`].
    pub uses_image_user: bool,
    /// The bound Workspaces, as they were when the run was prepared.
    pub workspaces: Vec<crate::manifest::Manifest>,
    /// Whether a Task's Workspaces and Gateway are resolved.
    pub bound: bool,
    /// While the run waits for its Workspaces to be prepared, the event with which that wait began.
    pub preparing: Option<Seq>,
    /// The files that the run was created with.
    pub(crate) given_files: Files,
    /// The input of a batch's Task, if it is too long for a variable.
    pub long_input: String,
    /// What `/tmp` held when a Task's command first started.
    first_tmp: Option<SnapshotId>,
    /// Set if the run has its first files and its image from a Snapshot.
    pub snapshot: Option<SnapshotSettings>,
    /// Where a Task's model calls go, once that is chosen.
    pub model: Option<ModelSettings>,
    /// The names of the models that a fork's source runs used, and that `model` replaces.
    pub replaced_models: Vec<String>,
    pub folders: Folders,
    pub output: Stored,
    approvals: Approvals,
    open_calls: OpenCalls,
    /// The forks that were made to share this run's budget. Some may have been deleted since, or been given their own.
    pub budget_forks: Vec<RunId>,
}

fn pinned_image(snapshot: Option<&SnapshotSettings>) -> Option<String> {
    snapshot.map(|snapshot| snapshot.image_digest.clone())
}

impl State {
    pub fn new(creation: &Creation, time: Timestamp) -> Self {
        let timeout = creation.spec.profile.budget.timeout.as_ref().map(|span| span.duration());
        let kind = match creation.kind {
            Kind::Task => KindState::Task(Task::new(creation.console).into()),
            Kind::Sandbox => KindState::Sandbox(Box::default()),
            _ => KindState::Conversation(Conversation::new(timeout).into()),
        };
        Self {
            summary: Summary::new(creation, time),
            files: creation.files.clone(),
            saving: Saving::new(),
            first_files: creation.files.clone(),
            forked_files: Files::new(),
            replaced_models: Vec::new(),
            prepared: pinned_image(creation.snapshot.as_ref()),
            system: None,
            uses_image_user: creation.uses_image_user,
            folders: Folders::new(creation),
            output: Stored::default(),
            workspaces: Vec::new(),
            bound: false,
            preparing: None,
            given_files: creation.files.clone(),
            long_input: creation.long_input.clone(),
            first_tmp: None,
            snapshot: creation.snapshot.clone(),
            model: None,
            approvals: Approvals::default(),
            open_calls: OpenCalls::default(),
            budget_forks: Vec::new(),
            kind,
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        if matches!(&entry.event, Event::Updated { spec, .. } if self.summary.is_redefined_by(spec)) {
            (self.model, self.system) = (None, None);
            (self.files, self.first_files) = (self.given_files.clone(), self.given_files.clone());
            (self.prepared, self.bound, self.workspaces) = (pinned_image(self.snapshot.as_ref()), false, Vec::new());
        }
        let is_start = matches!(entry.event, Event::Job(Started));
        if is_start && self.summary.is_verifier() {
            self.files = self.files_to_start_on();
            self.given_files = self.files.clone();
        } else if is_start && self.starts_over() {
            self.files = self.with_first_tmp(self.files.clone());
        }
        self.summary.apply(entry);
        self.preparing = match entry.event {
            Event::Waiting { reason: Reason::Preparing, .. } => Some(entry.seq),
            _ => self.preparing.filter(|_| self.summary.status.reason == Some(Reason::Preparing)),
        };
        self.approvals.apply(&entry.event);
        self.open_calls.apply(entry);
        match entry.event {
            Event::BudgetLent { run } => self.budget_forks.push(run),
            Event::Forked(_) => self.budget_forks.clear(),
            _ => {}
        }
        self.folders.apply(&entry.event);
        self.output.apply(entry);
        if let Event::Job(ModelChosen(settings)) = &entry.event {
            let replaced = self.model.replace((**settings).clone());
            self.replaced_models.extend(replaced.map(|replaced| replaced.model.name));
            self.replaced_models.retain(|name| *name != settings.model.name);
        }
        let replays = self.replays();
        if let KindState::Task(task) = &mut self.kind {
            task.recording.apply(entry, replays, &mut self.files);
        }
        if let Some(files) = entry.event.files() {
            self.files.clone_from(files);
        }
        if is_start && self.summary.status.attempts == 1 {
            self.first_tmp = self.files.get(TMP).copied();
        }
        if let Event::Forked(fork) = &entry.event {
            // A fork runs a durable step's command again, and so starts on the files from before it.
            let repeats_step = self.open_turn().is_some_and(|turn| turn.agent.settings().is_none());
            if let Some(files) = self.saving.provisional.take().filter(|_| !repeats_step) {
                self.files = files;
            }
            self.files.extend(fork.home.map(|home| (HOME.into(), home)));
            self.forked_files = self.files_to_start_on();
        }
        if let Event::Prepared(preparation) = &entry.event {
            if preparation.bound {
                (self.bound, self.workspaces) = (true, preparation.workspaces.clone());
            } else {
                (self.prepared, self.system) = (Some(preparation.image.clone()), preparation.system.clone());
            }
            for (path, snapshot) in &preparation.files {
                self.first_files.entry(path.clone()).or_insert(*snapshot);
            }
        }
        if let (Event::Conversation(SkillsFound(_)), Some(skills)) = (&entry.event, self.files.get(SKILLS)) {
            self.first_files.insert(SKILLS.into(), *skills);
        }
        self.saving.apply(entry);
        if let (KindState::Task(_), Event::Batch(BatchPlanned { .. })) = (&self.kind, &entry.event) {
            self.kind = KindState::Batch(Box::default());
        }
        match &mut self.kind {
            KindState::Task(task) => task.apply(&entry.event),
            KindState::Sandbox(sandbox) => sandbox.apply(entry),
            KindState::Batch(batch) => batch.apply(&entry.event),
            KindState::Conversation(conversation) => conversation.apply(entry),
        }
    }

    /// Whether the run's sandbox has root and other users, and not only `agent`.
    pub fn has_users(&self) -> bool {
        self.summary.profile().has_users(self.uses_image_user)
    }

    /// What `~` stands for among the latest files. Copies stay in [`HOME`] until a sandbox has started on them.
    pub fn home(&self) -> &str {
        self.system.as_ref().filter(|_| !self.files.contains_key(HOME)).map_or(HOME, |system| &system.account.home)
    }

    /// A Task, or the part of a Sandbox that is like one.
    pub fn task(&self) -> Option<&Task> {
        if let KindState::Task(task) = &self.kind { Some(task) } else { self.sandbox().map(|sandbox| &sandbox.task) }
    }

    pub fn sandbox(&self) -> Option<&Sandbox> {
        if let KindState::Sandbox(sandbox) = &self.kind { Some(sandbox) } else { None }
    }

    pub fn batch(&self) -> Option<&Batch> {
        if let KindState::Batch(batch) = &self.kind { Some(batch) } else { None }
    }

    pub fn conversation(&self) -> Option<&Conversation> {
        if let KindState::Conversation(conversation) = &self.kind { Some(conversation) } else { None }
    }

    /// What a Task and a batch both have.
    pub fn job(&self) -> Option<&Job> {
        self.task().map(|task| &task.job).or(self.batch().map(|batch| &batch.job))
    }

    pub fn open_turn(&self) -> Option<&Turn> {
        self.conversation()?.open_turn()
    }

    /// What a Task has recorded of its requests.
    pub fn recording(&self) -> Option<&Recording> {
        self.task().map(|task| &task.recording)
    }

    /// Whether it has child Tasks or cases that may still run.
    pub fn has_children(&self) -> bool {
        self.job().is_some_and(|job| job.has_children)
    }

    /// Whether the log asks for a Task's command or a batch to stop.
    pub fn must_stop(&self) -> bool {
        match &self.kind {
            KindState::Task(task) => task.must_stop(&self.summary),
            KindState::Sandbox(sandbox) => sandbox.must_stop(&self.summary),
            KindState::Batch(batch) => batch.must_stop(&self.summary),
            KindState::Conversation(_) => false,
        }
    }

    /// Whether a new attempt of a Task replays recorded requests.
    pub fn replays(&self) -> bool {
        self.summary.spec.recovery == Recovery::Replay || self.recording().and_then(Recording::source).is_some()
    }

    /// The files that the run started with, and so did not write itself.
    pub fn starting_files(&self) -> Files {
        self.forked_files.iter().chain(&self.first_files).map(|(path, snapshot)| (path.clone(), *snapshot)).collect()
    }

    /// The snapshots of files that a reader, a fork or the run itself may use from this state on.
    pub fn needed_snapshots(&self) -> BTreeSet<SnapshotId> {
        let replayed = self.recording().and_then(Recording::first_files).filter(|_| self.replays());
        let rewinds = self.sandbox().into_iter().flat_map(|sandbox| &sandbox.rewinds).map(|rewind| &rewind.files);
        let all = [&self.files, &self.first_files, &self.forked_files, &self.given_files].into_iter();
        let all = all.chain(&self.saving.provisional).chain(replayed).chain(rewinds);
        all.flat_map(Files::values).copied().chain(self.first_tmp).collect()
    }

    /// The files of the next sandbox.
    pub fn files_to_start_on(&self) -> Files {
        // Neither a verifier nor setup runs over what an interrupted attempt left.
        if self.summary.is_verifier() && self.summary.status.attempts > 0 {
            return self.given_files.clone();
        }
        if self.summary.stage.is_some() && self.summary.kind == Kind::Task {
            return self.given_files.clone();
        }
        match self.recording().and_then(Recording::first_files).filter(|_| self.replays()) {
            Some(first) => first.clone(),
            None if self.starts_over() => self.with_first_tmp(self.files.clone()),
            None => self.files.clone(),
        }
    }

    /// The span of the Task or of its occurrence, or of the conversation's open turn. `run` is this run's id.
    pub fn trace_context(&self, run: RunId) -> Context {
        let seq =
            self.open_turn().map(|turn| turn.seq).or(self.summary.occurrence().map(|it| it.seq)).unwrap_or_default();
        Context::new(run, seq, self.summary.parent.as_ref().and_then(|parent| parent.trace))
    }

    pub fn is_terminating(&self) -> bool {
        self.summary.status.phase == Phase::Terminating
    }

    pub fn cancel(&self) -> Vec<Event> {
        let open = match self.job() {
            Some(job) => !self.summary.status.phase.is_ended() && !job.cancelled,
            None => self.open_turn().is_some_and(|turn| !turn.cancelled),
        };
        open.then_some(Event::CancelRequested).into_iter().collect()
    }

    /// The event that ends a Task, a batch or a conversation's open turn. There is none where nothing is open.
    pub fn end(&self, outcome: Outcome) -> Option<Event> {
        match self.conversation() {
            _ if self.is_terminating() => None,
            Some(conversation) => conversation.open_turn().map(|_| Event::Conversation(TurnEnded(outcome))),
            None => (!self.summary.status.phase.is_ended()).then(|| self.summary.ending(outcome)),
        }
    }

    pub fn delete(&self) -> Vec<Event> {
        (!self.is_terminating()).then_some(Event::DeleteRequested).into_iter().collect()
    }

    pub fn resume(&self) -> Result<Vec<Event>, Refusal> {
        self.check_alive()?;
        match self.conversation() {
            Some(conversation) => Ok(conversation.resume()),
            None => job::resume(&self.summary),
        }
    }

    /// Returns the question and the events that answer it. There are no events if that answer is already logged.
    pub fn decide(&self, id: &str, approved: bool, comment: &str) -> Result<(String, Vec<Event>), Refusal> {
        match self.conversation() {
            Some(conversation) => conversation.decide(id, approved, comment),
            None => self.approvals.decide(id, approved, comment),
        }
    }

    pub fn check_alive(&self) -> Result<(), Refusal> {
        if self.is_terminating() { Err(Refusal::Conflict("it is being deleted".into())) } else { Ok(()) }
    }
}
