//! What clients ask of runs, whichever protocol they ask in.

mod batch;
pub mod copies;
mod fork;
mod fork_task;
mod turn;

use std::sync::Arc;

use ax_core::event::{Creation, Event};
use ax_core::id::Atespace;
use ax_core::manifest::Body;
use ax_core::refusal::Refusal;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::spec::{Budget, TaskSpec, WORKSPACE};
use ax_core::summary::Need;
use ax_host::{FileStore, Pin};
use ax_store::{Filter, Record};
use futures::TryStreamExt;

pub use self::batch::{NewBatch, NewCases, NewVerifier};
pub use self::fork::Fork;
pub use self::turn::NewTurn;
use crate::batches::Batches;
use crate::budget;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::models::Models;
use crate::run::{Change, Run, Runs};

pub struct Requests {
    pub runs: Arc<Runs>,
    pub(crate) models: Arc<Models>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) batches: Arc<Batches>,
}

/// What a client gives a new run.
#[derive(Clone)]
pub struct NewRun {
    pub tags: Tags,
    pub spec: TaskSpec,
    /// The uploaded files for its workspace.
    pub snapshot: Option<ax_core::id::SnapshotId>,
    /// The key of the user's folder that the files are from, or empty.
    pub folder: String,
}

/// The keys and base URLs in a client's environment.
pub struct SentKeys {
    pub variables: std::collections::HashMap<String, String>,
    /// The client has named the server's ax.yaml.
    pub config_confirmed: bool,
}

pub struct NewTask {
    pub name: Name,
    pub creation: Creation,
    pub credentials: Arc<Credentials>,
    /// The Task whose recording answers in place of a model.
    pub recorded: Option<Record>,
}

pub struct Decision {
    /// The approval's id, or empty for whichever is pending.
    pub id: String,
    /// When the question that the caller saw was asked. A remote agent may use one id for several questions.
    pub requested_at: Option<ax_core::Timestamp>,
    pub approved: bool,
    pub always: bool,
    pub comment: String,
}

impl Requests {
    /// The run of that name, if the caller may touch it.
    pub async fn find(&self, caller: Caller, name: &Name) -> Result<Option<Record>> {
        let record = self.runs.store.find(name).await?;
        record.iter().try_for_each(|record| caller.may_touch(record))?;
        Ok(record)
    }

    pub async fn get(&self, caller: Caller, name: &Name) -> Result<Record> {
        self.find(caller, name).await?.ok_or_else(|| Error::not_found(name))
    }

    /// Builds the first event of a new run. The caller keeps the pins on its files until the run is committed.
    pub async fn creation(&self, caller: Caller, name: &Name, new: NewRun) -> Result<(Creation, Vec<Pin>)> {
        let (mut creation, mut pins) =
            (Creation { folder: new.folder, ..Creation::new(name.kind, new.tags, new.spec) }, Vec::new());
        if let Some(snapshot) = new.snapshot {
            pins.push(self.files.pin_uploaded(&name.atespace, snapshot).await?);
            creation.files.insert(WORKSPACE.into(), snapshot);
        }
        pins.extend(self.start_from_snapshot(caller, name, &mut creation).await?);
        caller.sign(&mut creation);
        caller.may_ask_for(&creation.spec.profile)?;
        pins.extend(copies::seed(&self.files, name, &mut creation).await?);
        Ok((creation, pins))
    }

    /// Gives a new run the files and the image of the Snapshot that its spec names, if it names one. The pin keeps the
    /// files if the Snapshot is deleted before the run is committed.
    pub(crate) async fn start_from_snapshot(
        &self,
        caller: Caller,
        run: &Name,
        creation: &mut Creation,
    ) -> Result<Option<Pin>> {
        if creation.spec.profile.snapshot.is_empty() {
            return Ok(None);
        }
        let name = Name { kind: Kind::Snapshot, name: creation.spec.profile.snapshot.clone(), ..run.clone() };
        let _hold = self.files.hold();
        let Body::Snapshot(snapshot) = self.models.resources.get(caller, &name).await?.manifest.body else {
            return Err(Error::not_found(&name));
        };
        creation.start_from(&snapshot).map_err(|why| Error::Invalid(format!("{run}: {why}")))?;
        Ok(Some(self.files.space(&run.atespace).lease(snapshot.volumes.into_values())))
    }

    /// Commits a new run, or returns the one that an earlier try of the same request made.
    async fn create_once(&self, run: &Run, changes: Vec<Change>, idempotency_key: &str) -> Result<Record> {
        match self.runs.commit(changes).await {
            Err(Error::Exists(why)) => {
                let same =
                    |record: &Record| !idempotency_key.is_empty() && record.summary.idempotency_key == idempotency_key;
                self.runs
                    .store
                    .find(&run.name)
                    .await?
                    .filter(same)
                    .ok_or(Error::Exists(format!("{why}; choose another name, or delete it")))
            }
            other => Ok(other?.swap_remove(0)),
        }
    }

    pub async fn create_task(&self, caller: Caller, task: NewTask) -> Result<Record> {
        let NewTask { name, creation, credentials, recorded } = task;
        check_creation(caller, &name, &creation)?;
        let chosen =
            self.models.first_events(&self.runs, &name.atespace, &creation, credentials.clone(), recorded).await?;
        let (run, key) = (self.runs.open_new(&name), creation.idempotency_key.clone());
        run.set_credentials(Some(credentials));
        let events = [vec![Event::Created(Box::new(creation))], chosen].concat();
        self.create_once(&run, vec![Change::create(&run, events)], &key).await
    }

    /// The keys in the server's own environment.
    pub fn own_keys(&self) -> Arc<Credentials> {
        self.models.keys.own.clone()
    }

    /// Returns the keys to serve a request with. The client's come first. If it has none, only a server started with
    /// `ax serve` falls back on its own.
    pub async fn credentials(&self, caller: Caller, sent: Option<SentKeys>) -> Result<Arc<Credentials>> {
        let Some(sent) = sent else { return Ok(self.models.keys.own.clone()) };
        caller.require_owner("send keys or base URLs")?;
        let (credentials, new) = self.models.keys.remember(sent.variables, sent.config_confirmed);
        if new {
            self.resume_with_keys().await?;
        }
        let lent = !self.models.settings.on_demand && credentials.providers().next().is_none();
        Ok(if lent { self.models.keys.own.clone() } else { credentials })
    }

    /// Resumes the runs that waited for a key which the server now has.
    pub(crate) async fn resume_with_keys(&self) -> Result<()> {
        let mut waiting = self.runs.records(Filter::Needing(Need::Key, None));
        while let Some(record) = waiting.try_next().await? {
            if let Err(error) = self.resume_with_key(&record).await
                && !matches!(error, Error::Held(_))
            {
                tracing::warn!("cannot resume {}: {error}", record.name);
            }
        }
        Ok(())
    }

    async fn resume_with_key(&self, record: &Record) -> Result<()> {
        if record.name.kind.is_job() {
            return self.models.resume_with_key(&self.runs.open(record)).await;
        }
        let log = self.runs.open(record).lock().await?;
        let Some(turn) = log.open_turn().filter(|turn| turn.lacks_key()) else { return Ok(()) };
        let found = match turn.agent.settings() {
            Some(settings) => self.models.access_for(&record.name.atespace, settings, None).await?.is_some(),
            None => {
                let config = self.models.settings.config();
                let agents = config.agents.iter().filter(|agent| agent.id == turn.agent.id());
                self.models
                    .keys
                    .secrets(&Vec::from_iter(agents.flat_map(|agent| agent.access.variables())), None)
                    .is_ok()
            }
        };
        if found {
            let events = log.resume().map_err(|refusal| Error::refused(&record.name, refusal))?;
            log.append(events).await?;
        }
        Ok(())
    }

    /// Resumes a run. The limits that `change` sets replace the run's own.
    pub async fn resume(
        &self,
        caller: Caller,
        record: &Record,
        credentials: Arc<Credentials>,
        change: &Budget,
    ) -> Result<Record> {
        let run = self.runs.open(record);
        run.offer_credentials(credentials);
        budget::resume(&run, caller, change).await
    }

    /// Answers a pending approval. Returns the run and the question that was answered.
    pub async fn decide(
        &self,
        record: &Record,
        decision: Decision,
        credentials: Arc<Credentials>,
    ) -> Result<(Record, String)> {
        let run = self.runs.open(record);
        run.offer_credentials(credentials);
        let mut asked = String::new();
        let record = run.decide(|state| {
            state.check_alive()?;
            if let (Some(seen), Some(pending)) = (decision.requested_at, &state.summary.status.pending_approval)
                && (pending.id == decision.id && pending.requested_at != seen)
            {
                let why = "that question has been answered, and another waits under its id; read it first";
                return Err(Refusal::Conflict(why.into()));
            }
            let (question, mut events) = state.decide(&decision.id, decision.approved, &decision.comment)?;
            if decision.always && decision.approved && !events.is_empty() {
                let no_turn =
                    || Refusal::Invalid("only the tool calls of a conversation can be approved for good".into());
                events.push(state.conversation().ok_or_else(no_turn)?.approve_always()?);
            }
            asked = question;
            Ok(events)
        });
        Ok((record.await?, asked))
    }
}

/// Returns the name for a new run. A generated name is derived from the idempotency key, so a retry finds the same run.
pub fn new_name(atespace: Atespace, kind: Kind, given: String, idempotency_key: &str) -> Result<Name> {
    let mut bytes = uuid::Uuid::new_v4().into_bytes();
    if !idempotency_key.is_empty() {
        blake3::Hasher::new().update(idempotency_key.as_bytes()).finalize_xof().fill(&mut bytes);
    }
    let random = uuid::Builder::from_random_bytes(bytes).into_uuid();
    let name = match kind {
        _ if !given.is_empty() => given,
        Kind::Task => format!("run-{}", &random.simple().to_string()[..10]),
        Kind::Sandbox => format!("box-{}", &random.simple().to_string()[..10]),
        _ => random.to_string(),
    };
    kind.check_name(&name)?;
    Ok(Name { atespace, kind, name })
}

/// Checks a new run against the rules for a Task's manifest.
pub(crate) fn check_creation(caller: Caller, name: &Name, creation: &Creation) -> Result<()> {
    let problems = [creation.spec.validate(&creation.tags), creation.spec.foreign_keys(creation.kind)].concat();
    let problems: Vec<_> = problems.iter().map(|problem| format!("{name}: {problem}")).collect();
    if !problems.is_empty() {
        return Err(Error::Invalid(problems.join("\n")));
    }

    if let Some(key) = creation.spec.local_repository_key() {
        caller.require_owner(&format!("name a path of the host, as {key} does"))?;
    }
    if creation.private_network {
        caller.require_owner("give a run private networks")?;
    }
    caller.may_ask_for(&creation.spec.profile)
}
