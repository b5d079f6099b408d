//! What clients ask of runs, whichever protocol they ask in.

mod batch;
mod fork;
mod fork_task;
mod turn;

use std::sync::Arc;

use ax_core::event::{Creation, Event};
use ax_core::id::{Atespace, RunId, Seq};
use ax_core::manifest::{Body, Manifest};
use ax_core::resource::{API_VERSION, Kind, Metadata, Name, RunDocument};
use ax_core::spec::Budget;
use ax_core::summary::{Need, Phase};
use ax_core::task::Task;
use ax_proto::v1;
use ax_store::{Filter, Record};
pub(crate) use batch::start_batch;
pub(crate) use fork::{Fork, fork};
use futures::TryStreamExt;
pub(crate) use turn::{NewTurn, start_turn};

use crate::caller::Caller;
use crate::cluster::Errand;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::resources::models;
use crate::run::{Change, Follower, Run, commit, new_id};
use crate::server::Server;
use crate::{budget, task_model};

/// The run of that name, if the caller may touch it.
pub(crate) async fn find(server: &Server, caller: Caller, name: &Name) -> Result<Option<Record>> {
    let record = server.store.find(name).await?;
    record.iter().try_for_each(|record| caller.may_touch(record))?;
    Ok(record)
}

pub(crate) async fn get(server: &Server, caller: Caller, name: &Name) -> Result<Record> {
    find(server, caller, name).await?.ok_or_else(|| Error::not_found(name))
}

pub(crate) fn open(server: &'static Server, record: &Record) -> Arc<Run> {
    server.runs.open(server, record.id, &record.name)
}

/// `seq` if the log is that long, and its last for zero.
pub(crate) fn seq_in(record: &Record, seq: Seq) -> Result<Seq> {
    let Record { name, last_seq, .. } = record;
    match seq {
        Seq(0) => Ok(*last_seq),
        _ if seq <= *last_seq => Ok(seq),
        _ => Err(Error::OutOfRange(format!("seq {seq} not found: the log of {name} ends at {last_seq}"))),
    }
}

pub(crate) fn document(record: &Record) -> RunDocument {
    let (Name { atespace, kind, name }, summary) = (record.name.clone(), &record.summary);
    let metadata = Metadata {
        name,
        atespace,
        creation_timestamp: Some(summary.created),
        uid: Some(record.id),
        tags: summary.tags.clone(),
    };
    RunDocument {
        api_version: API_VERSION.into(),
        kind,
        metadata,
        spec: summary.spec.clone(),
        status: summary.status.clone(),
    }
}

/// The name for a new run. One that the server chooses follows from the idempotency key, so a retry meets its first try.
pub(crate) fn new_name(atespace: Atespace, kind: Kind, given: String, idempotency_key: &str) -> Result<Name> {
    let mut bytes = uuid::Uuid::new_v4().into_bytes();
    if !idempotency_key.is_empty() {
        blake3::Hasher::new().update(idempotency_key.as_bytes()).finalize_xof().fill(&mut bytes);
    }
    let random = uuid::Builder::from_random_bytes(bytes).into_uuid();
    let name = match kind {
        _ if !given.is_empty() => given,
        Kind::Task => format!("run-{}", &random.simple().to_string()[..10]),
        _ => random.to_string(),
    };
    kind.check_name(&name)?;
    Ok(Name { atespace, kind, name })
}

/// Commits a new run, or returns the one that an earlier try of the same request made.
async fn create_once(
    server: &'static Server,
    run: &Run,
    changes: Vec<Change>,
    idempotency_key: &str,
) -> Result<Record> {
    match commit(server, changes).await {
        Err(Error::Exists(why)) => {
            let same =
                |record: &Record| !idempotency_key.is_empty() && record.summary.idempotency_key == idempotency_key;
            server
                .store
                .find(&run.name)
                .await?
                .filter(same)
                .ok_or(Error::Exists(format!("{why}; choose another name, or delete it")))
        }
        other => Ok(other?.swap_remove(0)),
    }
}

pub(crate) struct NewTask {
    pub(crate) name: Name,
    pub(crate) creation: Creation,
    pub(crate) credentials: Arc<Credentials>,
    /// The Task whose recording answers in place of a model.
    pub(crate) recorded: Option<Record>,
}

pub(crate) async fn create_task(server: &'static Server, caller: Caller, task: NewTask) -> Result<Record> {
    let NewTask { name, creation, credentials, recorded } = task;
    check_creation(caller, &name, &creation)?;
    let chosen = task_model::first_events(server, &name.atespace, &creation, credentials.clone(), recorded).await?;
    let (run, key) = (server.runs.open(server, new_id(), &name), creation.idempotency_key.clone());
    *run.credentials.lock() = Some(credentials);
    let events = [vec![Event::Created(Box::new(creation))], chosen].concat();
    create_once(server, &run, vec![Change::create(&run, events)], &key).await
}

/// Holds a new run to the rules of a Task's manifest.
pub(crate) fn check_creation(caller: Caller, name: &Name, creation: &Creation) -> Result<()> {
    // A conversation's id need not be a valid name.
    let metadata = Metadata { name: "run".into(), tags: creation.tags.clone(), ..Metadata::default() };
    let manifest = Manifest { metadata, body: Body::Task(creation.spec.clone()) };
    let problems: Vec<_> = manifest.validate().iter().map(|problem| format!("{name}: {problem}")).collect();
    if !problems.is_empty() {
        return Err(Error::Invalid(problems.join("\n")));
    }
    if creation.kind != Kind::Task && !creation.spec.profile.sandbox.runner.is_empty() {
        return Err(Error::Invalid(format!("{name}: only a Task can have sandbox.runner; leave it out")));
    }
    if creation.private_network {
        caller.require_owner("give a run private networks")?;
    }
    caller.may_ask_for(&creation.spec.profile)
}

/// The keys that a request is served with. A client's own come first, and only `ax serve` lends its environment.
pub(crate) async fn credentials(
    server: &'static Server,
    caller: Caller,
    sent: Option<v1::Credentials>,
) -> Result<Arc<Credentials>> {
    let Some(sent) = sent else { return Ok(server.keys.own.clone()) };
    caller.require_owner("send keys or base URLs")?;
    let (credentials, new) = server.keys.remember(&sent);
    if new {
        resume_with_keys(server).await?;
    }
    let lent = !server.on_demand && credentials.providers().next().is_none();
    Ok(if lent { server.keys.own.clone() } else { credentials })
}

/// Lets the turns go on that waited for a key which the server now has.
pub(crate) async fn resume_with_keys(server: &'static Server) -> Result<()> {
    let mut waiting = server.records(Filter::Needing(Need::Key, None));
    while let Some(record) = waiting.try_next().await? {
        if let Err(error) = resume_with_key(server, &record).await
            && !matches!(error, Error::Held(_))
        {
            tracing::warn!("cannot resume {}: {error}", record.name);
        }
    }
    Ok(())
}

async fn resume_with_key(server: &'static Server, record: &Record) -> Result<()> {
    if record.name.kind == Kind::Task {
        return task_model::resume_with_key(&open(server, record)).await;
    }
    let log = open(server, record).lock().await?;
    let Some(turn) = log.conversation.open_turn().filter(|turn| turn.lacks_key()) else { return Ok(()) };
    let found = match turn.agent.settings() {
        Some(settings) => models::access_for(server, &record.name.atespace, settings, None).await?.is_some(),
        None => {
            let config = server.config();
            let agents = config.agents.iter().filter(|agent| agent.id == turn.agent.id());
            server.keys.secrets(&Vec::from_iter(agents.flat_map(|agent| agent.access.variables())), None).is_ok()
        }
    };
    if found {
        let events = log.resume().map_err(|refusal| Error::refused(&record.name, refusal))?;
        log.append(events).await?;
    }
    Ok(())
}

/// Does nothing to a Task that has ended.
pub(crate) async fn ask_to_suspend(server: &'static Server, record: &Record) -> Result<Record> {
    if record.name.kind != Kind::Task {
        return Err(Error::Invalid(format!("{} holds nothing between turns; to stop a turn, cancel it", record.name)));
    }
    let run = open(server, record);
    let asked = run.decide(|state| match state.summary.status.phase.is_ended() {
        true => Ok(Vec::new()),
        false => state.check_alive().and_then(|()| Task::set_suspend(&state.summary, true)),
    });
    asked.await
}

/// Returns once the Task's command has stopped.
pub(crate) async fn suspend(server: &'static Server, record: &Record) -> Result<Record> {
    let asked = ask_to_suspend(server, record).await?;
    let has_stopped = |now: &Record| now.summary.status.phase != Phase::Running || !now.summary.spec.suspend;
    let now = if has_stopped(&asked) { asked } else { wait(server, asked.id, asked.last_seq, has_stopped).await? };
    match now.summary.status.suspend_failure().filter(|_| now.summary.status.phase == Phase::Running) {
        Some(why) => Err(Error::Conflict(format!("{} was not suspended: {why}", now.name))),
        None => Ok(now),
    }
}

/// Returns once the Task or the turn has ended, and its children too.
pub(crate) async fn cancel(server: &'static Server, record: &Record) -> Result<Record> {
    let ended = match (cancel_alone(server, record).await, server.peers()) {
        (Err(Error::Held(holder)), Some(cluster)) => {
            cluster.ask(holder, &Errand::own()).await?.cancel(reference(record)).await.map_err(Error::relayed)?;
            return server.store.get(record.id).await?.ok_or_else(|| Error::not_found(&record.name));
        }
        (ended, _) => ended?,
    };
    if ended.summary.status.children > 0 {
        open(server, &ended).until(|state| !state.task.has_children).await?;
    }
    Ok(ended)
}

async fn cancel_alone(server: &'static Server, record: &Record) -> Result<Record> {
    let asked = open(server, record).decide(|state| Ok(state.cancel())).await?;
    let (id, status) = (asked.id, &asked.summary.status);
    if status.phase.is_ended() || (status.phase == Phase::Pending && asked.name.kind == Kind::Conversation) {
        return Ok(asked);
    }
    let next_turn = |now: &Record| {
        now.name.kind == Kind::Conversation
            && now.summary.status.started_at > status.started_at.max(Some(now.summary.created))
    };
    wait(server, id, asked.last_seq, |now| now.summary.status.phase.is_ended() || next_turn(now)).await
}

/// Returns once the run is gone.
pub(crate) async fn delete(server: &'static Server, record: &Record) -> Result<()> {
    let gone = async {
        let asked = open(server, record).decide(|state| Ok(state.delete())).await;
        match (asked, server.peers()) {
            (Err(Error::Held(holder)), Some(cluster)) => {
                let mut holder = cluster.ask(holder, &Errand::own()).await?;
                holder.delete(reference(record)).await.map(drop).map_err(Error::relayed)
            }
            (asked, _) => wait(server, record.id, asked?.last_seq, |_| false).await.map(drop),
        }
    };
    match gone.await {
        Err(Error::NotFound(_)) => Ok(()),
        other => other,
    }
}

/// For this run, and no later one of its name.
pub(crate) fn reference(record: &Record) -> v1::Ref {
    v1::Ref { uid: record.id.to_string(), ..(&record.name).into() }
}

async fn wait(server: &'static Server, run: RunId, after: Seq, holds: impl Fn(&Record) -> bool) -> Result<Record> {
    Follower::new(server, run, after).await?.until(holds).await
}

pub(crate) async fn resume(server: &'static Server, record: &Record, credentials: Arc<Credentials>) -> Result<Record> {
    resume_with(server, Caller::User, record, credentials, &Budget::default()).await
}

/// The limits that `change` sets take the place of the run's own.
pub(crate) async fn resume_with(
    server: &'static Server,
    caller: Caller,
    record: &Record,
    credentials: Arc<Credentials>,
    change: &Budget,
) -> Result<Record> {
    let run = open(server, record);
    run.credentials.lock().get_or_insert(credentials);
    budget::resume(&run, caller, change).await
}

pub(crate) struct Decision {
    /// Empty for whichever is pending.
    pub(crate) id: String,
    /// When the question was put that the caller saw. A remote agent may use one id for several.
    pub(crate) requested_at: Option<ax_core::Timestamp>,
    pub(crate) approved: bool,
    pub(crate) always: bool,
    pub(crate) comment: String,
}

/// Also returns the question that was answered.
pub(crate) async fn decide(
    server: &'static Server,
    record: &Record,
    decision: Decision,
    credentials: Arc<Credentials>,
) -> Result<(Record, String)> {
    let run = open(server, record);
    run.credentials.lock().get_or_insert(credentials);
    let mut asked = String::new();
    let record = run.decide(|state| {
        state.check_alive()?;
        if let (Some(seen), Some(pending)) = (decision.requested_at, &state.summary.status.pending_approval)
            && (pending.id == decision.id && pending.requested_at != seen)
        {
            let why = "that question has been answered, and another waits under its id; read it first";
            return Err(ax_core::refusal::Refusal::Conflict(why.into()));
        }
        let (question, mut events) = state.decide(&decision.id, decision.approved, &decision.comment)?;
        if decision.always && decision.approved && !events.is_empty() {
            events.push(state.conversation.approve_always()?);
        }
        asked = question;
        Ok(events)
    });
    Ok((record.await?, asked))
}
