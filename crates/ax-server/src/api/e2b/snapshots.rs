//! Forks and snapshots. E2B's have the processes too, so those that would lose one are refused.

use ax_core::manifest::Body;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::spec::Profile;
use ax_engine::apply::NewSnapshot;
use ax_engine::error::Error;
use ax_engine::requests::Fork;
use ax_engine::{sandboxes, snapshots};
use ax_store::Resource;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::account::Account;
use super::lifecycle::{DEFAULT_TIMEOUT, ID_VARIABLE, seconds};
use super::sandbox::{Sandbox, random_name, read_annotation, write_annotation};
use super::template::{Defaults, Template, snapshot_name, with_tag, without_default_tag};
use super::{Adapter, E2b, Result, listing, parse, startup, templates};
use crate::api::query::{json_response, parameters};
use crate::error::invalid;

const MOST_FORKS: u32 = 100;

/// Whether a copy of the files alone would lack a process. Those of the template's start command are started again.
async fn has_own_processes(e2b: &E2b, sandbox: &Sandbox) -> Result<bool> {
    let run = sandbox.run(e2b);
    let log = run.lock().await?;
    let has_commands = sandboxes::state_of(&run, &log)?.running.iter().any(|(_, command)| !startup::is_start(command));
    let has_checkpoint = log.summary.memory.is_some();
    drop(log);
    Ok(match run.host() {
        _ if has_commands || !sandbox.options.defaults.start.is_empty() => has_commands,
        Some(host) => host.process_count().await? > 0,
        None => has_checkpoint,
    })
}

#[derive(Deserialize)]
struct Forks {
    timeout: Option<u32>,
    count: Option<u32>,
}

pub(super) async fn fork(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<(StatusCode, Response)> {
    let (source, asked) = (account.sandbox(&e2b, &id).await?, parse::<Forks>(&body)?);
    let (run, count) = (source.run(&e2b), asked.count.unwrap_or(1));
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(invalid(format!("the count of forks is from 1 to {MOST_FORKS}")).into());
    }
    let has_own_processes = has_own_processes(&e2b, &source).await?;
    let live = (has_own_processes || !source.options.defaults.start.is_empty())
        && !source.is_paused()
        && run.host().is_some_and(|host| host.can_run_on());
    let seq = match live {
        true => sandboxes::state_with_memory(&run).await?.0,
        false if has_own_processes => {
            return Err(Error::Conflict(format!(
                "processes are running in the sandbox {id}, and a fork can have those only under gVisor, from a sandbox \
                 that is not paused. End them first, or make a snapshot with the mode \"filesystem\" and start from that"
            ))
            .into());
        }
        false => snapshots::save(&run.runs, &source.record).await?.last_seq,
    };
    let (record, ttl) = (run.lock().await?.record(), seconds(asked.timeout.unwrap_or(DEFAULT_TIMEOUT)));
    let one = || async {
        let name = random_name(&account.atespace)?.name;
        let fork = Fork {
            seq,
            live,
            drop_pending: false,
            name: name.clone(),
            choice: Default::default(),
            credentials: e2b.requests.own_keys(),
            idempotency_key: String::new(),
            command: Vec::new(),
            env: [(ID_VARIABLE.into(), name)].into(),
            labels: Default::default(),
            copies: Vec::new(),
            budget: Default::default(),
            ttl: Some(ttl.into()),
        };
        Sandbox::from(e2b.requests.fork(account.caller, record.clone(), fork).await?).connection(&e2b, &account).await
    };
    let results = futures::future::join_all((0..count).map(|_| one())).await.into_iter().map(|result| match result {
        Ok(sandbox) => json!({"sandbox": sandbox}),
        Err(failure) => json!({"error": {"code": failure.status.as_u16(), "message": failure.message}}),
    });
    Ok((StatusCode::CREATED, json_response(&results.collect())))
}

#[derive(Deserialize)]
struct Request {
    name: Option<String>,
    memory: Option<bool>,
}

/// The name by which E2B's SDKs know a Snapshot.
fn name_of(snapshot: &Resource) -> String {
    let metadata = &snapshot.manifest.metadata;
    read_annotation::<Template>(&metadata.tags).map_or_else(|| metadata.name.clone(), |found| found.defaults.template)
}

fn describe(snapshot: &Resource) -> Value {
    let name = with_tag(&name_of(snapshot));
    // Older SDKs put an id into a URL's path as it is.
    let id = if name.contains('/') { with_tag(&snapshot.manifest.metadata.name) } else { name.clone() };
    json!({"snapshotID": id, "names": [name]})
}

pub(super) async fn create(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<(StatusCode, Response)> {
    let (source, asked) = (account.sandbox(&e2b, &id).await?, parse::<Request>(&body)?);
    if asked.memory != Some(false) && has_own_processes(&e2b, &source).await? {
        return Err(Error::Conflict(format!(
            "processes are running in the sandbox {id}, and a snapshot keeps only files. End them first, or ask for the \
             mode \"filesystem\""
        ))
        .into());
    }
    let random = || format!("e2b-{}", uuid::Uuid::new_v4().simple());
    let template = asked.name.map_or_else(random, |name| without_default_tag(&name).into());
    let Profile { user, env, resources, .. } = source.record.summary.profile();
    let (name, mut tags) = (snapshot_name(&template), Tags::default());
    let defaults = Defaults { template, setup: String::new(), ..source.options.defaults };
    write_annotation(
        &mut tags,
        &Template { defaults, profile: Profile { user, env, resources, ..Profile::default() } },
    );
    // The files are saved before an earlier snapshot of this name gives way.
    let record = snapshots::save(&e2b.requests.runs, &source.record).await?;
    let new = || NewSnapshot { name: name.clone(), tags: tags.clone(), at: record.last_seq };
    let snapshot = match e2b.applier.name_snapshot(account.caller, record.clone(), new()).await {
        Err(Error::Exists(_)) => {
            remove(&e2b, &account, name.clone()).await?;
            e2b.applier.name_snapshot(account.caller, record.clone(), new()).await?
        }
        named => named?,
    };
    Ok((StatusCode::CREATED, json_response(&describe(&snapshot))))
}

pub(super) async fn list(State(e2b): Adapter, account: Account, query: RawQuery) -> Result<Response> {
    let [source, name, limit, token] = parameters(&query, ["sandboxID", "name", "limit", "nextToken"])?;
    let is_wanted = |snapshot: &&Resource| {
        let Body::Snapshot(spec) = &snapshot.manifest.body else { return false };
        let own = name_of(snapshot);
        !templates::is_internal(snapshot)
            && source.iter().all(|id| spec.source == format!("sandbox/{id}"))
            && name.iter().all(|name| with_tag(&own) == *name || own.split(':').next() == Some(name))
    };
    let all = e2b.resources.all(account.caller, Kind::Snapshot, Some(&account.atespace)).await?;
    listing::page(all.iter().filter(is_wanted).map(|one| (one.id, describe(one))).collect(), true, &limit, &token)
}

async fn remove(e2b: &E2b, account: &Account, name: String) -> Result<()> {
    let name = Name { atespace: account.atespace.clone(), kind: Kind::Snapshot, name };
    Ok(e2b.applier.delete(account.caller, name, String::new()).await?)
}

pub(super) async fn delete(State(e2b): Adapter, account: Account, Path(id): Path<String>) -> Result<StatusCode> {
    let name = snapshot_name(&id);
    let is_snapshot = e2b.resources.find(&account.atespace, Kind::Snapshot, &name).await?.is_some();
    if is_snapshot || !templates::delete(&e2b, &account, &id).await? {
        remove(&e2b, &account, name).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
