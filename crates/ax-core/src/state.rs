//! The whole state of a run. Recovery is [`State::apply`] over the log.

mod saving;

pub use self::saving::Saving;
use crate::Timestamp;
use crate::budget::OpenCalls;
use crate::conversation::{Conversation, SKILLS};
use crate::egress::Approvals;
use crate::event::{Creation, Entry, Event, Files, ModelSettings, Preparation, Reason};
use crate::folders::Folders;
use crate::id::{RunId, Seq};
use crate::output::Stored;
use crate::refusal::Refusal;
use crate::resource::Kind;
use crate::spec::{Binding, HOME, ROOT, Recovery};
use crate::summary::{Phase, Summary};
use crate::task::Task;

#[derive(Debug, Clone)]
pub struct State {
    pub summary: Summary,
    /// The latest files.
    pub files: Files,
    pub saving: Saving,
    /// The first snapshot of each volume.
    pub first_files: Files,
    /// For a volume that began empty, its snapshot at the latest fork, so that forks share that.
    forked_files: Files,
    /// The digest of the image, once the run is prepared. Empty for the host's /usr.
    pub prepared: Option<String>,
    /// As in [`Preparation`](crate::event::Preparation).
    pub workspaces: Vec<crate::manifest::Manifest>,
    /// Whether a Task's Workspaces and Gateway are resolved.
    pub bound: bool,
    /// While it waits for steps to prepare them, the event with which it began to.
    pub preparing: Option<Seq>,
    /// The files that the run was created with.
    given_files: Files,
    /// Where a Task's model calls go, once that is chosen.
    pub model: Option<ModelSettings>,
    /// The models of a fork's sources, whose place `model` takes.
    pub replaced_models: Vec<String>,
    /// Empty for a conversation.
    pub task: Task,
    /// Empty for a Task.
    pub conversation: Conversation,
    pub folders: Folders,
    pub output: Stored,
    pub(crate) approvals: Approvals,
    pub(crate) open_calls: OpenCalls,
    /// The forks that were put on its budget. Some may be gone, or have their own by now.
    pub budget_forks: Vec<RunId>,
}

impl State {
    pub fn new(creation: &Creation, time: Timestamp) -> Self {
        Self {
            summary: Summary::new(creation, time),
            files: creation.files.clone(),
            saving: Saving::new(),
            first_files: creation.files.clone(),
            forked_files: Files::new(),
            replaced_models: Vec::new(),
            prepared: None,
            folders: Folders::new(creation),
            output: Stored::default(),
            workspaces: Vec::new(),
            bound: false,
            preparing: None,
            given_files: creation.files.clone(),
            model: None,
            approvals: Approvals::default(),
            open_calls: OpenCalls::default(),
            budget_forks: Vec::new(),
            task: Task::new(creation.console),
            conversation: Conversation::new(creation.spec.profile.budget.timeout.as_ref().map(|span| span.duration())),
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        if matches!(&entry.event, Event::Updated { spec, .. } if self.summary.is_redefined_by(spec)) {
            self.model = None;
            (self.files, self.first_files) = (self.given_files.clone(), self.given_files.clone());
            (self.prepared, self.bound, self.workspaces) = (None, false, Vec::new());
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
        if let Event::ModelChosen(settings) = &entry.event {
            let replaced = self.model.replace((**settings).clone());
            self.replaced_models.extend(replaced.map(|replaced| replaced.model.name));
            self.replaced_models.retain(|name| *name != settings.model.name);
        }
        let replays = self.replays();
        self.task.recording.apply(entry, replays, &mut self.files);
        if let Some(files) = entry.event.files() {
            self.files.clone_from(files);
        }
        if matches!(entry.event, Event::Forked(_)) {
            // A fork runs a durable step's command again, and so starts on the files from before it.
            let repeats_step = self.conversation.open_turn().is_some_and(|turn| turn.agent.settings().is_none());
            if let Some(files) = self.saving.provisional.take().filter(|_| !repeats_step) {
                self.files = files;
            }
            self.forked_files = self.files_to_start_on().clone();
        }
        if let Event::Prepared(preparation) = &entry.event {
            if preparation.bound {
                (self.bound, self.workspaces) = (true, preparation.workspaces.clone());
            } else {
                self.prepared = Some(preparation.image.clone());
            }
            for (path, snapshot) in &preparation.files {
                self.first_files.entry(path.clone()).or_insert(*snapshot);
            }
        }
        if let (Event::SkillsFound(_), Some(skills)) = (&entry.event, self.files.get(SKILLS)) {
            self.first_files.insert(SKILLS.into(), *skills);
        }
        self.saving.apply(entry);
        match self.summary.kind {
            Kind::Task => self.task.apply(&entry.event),
            _ => self.conversation.apply(entry),
        }
    }

    /// Whether a new attempt of a Task goes over the earlier ones.
    pub fn replays(&self) -> bool {
        self.summary.spec.recovery == Recovery::Replay || self.task.recording.source().is_some()
    }

    /// The snapshots that the overlays of its sandboxes lie on.
    pub fn lower_files(&self) -> Files {
        self.forked_files.iter().chain(&self.first_files).map(|(path, snapshot)| (path.clone(), *snapshot)).collect()
    }

    /// The files of the next sandbox.
    pub fn files_to_start_on(&self) -> &Files {
        // Setup never runs over what an interrupted attempt left.
        if self.summary.step.is_some() && self.summary.kind == Kind::Task {
            return &self.given_files;
        }
        self.task.recording.first_files().filter(|_| self.replays()).unwrap_or(&self.files)
    }

    /// Gives a sub-agent this conversation's Workspaces as they are now. The events follow its creation.
    pub fn bind_child(&self, child: &mut Creation) -> Vec<Event> {
        let summary = &self.summary;
        if summary.spec.workspaces.is_empty() {
            return Vec::new();
        }
        let paths: Vec<_> = summary.spec.workspaces.iter().map(Binding::effective_path).collect();
        let set_up = self.first_files.iter().filter(|(path, _)| [HOME, ROOT].contains(&path.as_str()));
        let bound = self.files.iter().filter(|(path, _)| paths.contains(path));
        child.files.extend(set_up.chain(bound).map(|(path, files)| (path.clone(), *files)));
        child.by_owner = summary.by_owner;
        let preparation = Preparation {
            files: child.files.clone(),
            lent: summary.lent.clone(),
            reach: summary.reach.clone(),
            names_host: summary.granted,
            workspaces: self.workspaces.clone(),
            ..Preparation::default()
        };
        preparation.events(self.prepared.as_deref().unwrap_or_default())
    }

    pub fn is_terminating(&self) -> bool {
        self.summary.status.phase == Phase::Terminating
    }

    pub fn cancel(&self) -> Vec<Event> {
        let open = match self.summary.kind {
            Kind::Task => !self.summary.status.phase.is_ended() && !self.task.cancelled,
            _ => self.conversation.open_turn().is_some_and(|turn| !turn.cancelled),
        };
        open.then_some(Event::CancelRequested).into_iter().collect()
    }

    pub fn delete(&self) -> Vec<Event> {
        (!self.is_terminating()).then_some(Event::DeleteRequested).into_iter().collect()
    }

    pub fn resume(&self) -> Result<Vec<Event>, Refusal> {
        self.check_alive()?;
        match self.summary.kind {
            Kind::Task => Task::resume(&self.summary),
            _ => Ok(self.conversation.resume()),
        }
    }

    /// The question that is answered, and the events that answer it: none if that answer is already logged.
    pub fn decide(&self, id: &str, approved: bool, comment: &str) -> Result<(String, Vec<Event>), Refusal> {
        match self.summary.kind {
            Kind::Task => self.approvals.decide(id, approved, comment),
            _ => self.conversation.decide(id, approved, comment),
        }
    }

    pub fn check_alive(&self) -> Result<(), Refusal> {
        if self.is_terminating() { Err(Refusal::Conflict("it is being deleted".into())) } else { Ok(()) }
    }
}
