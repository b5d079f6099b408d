//! Creates, pauses, resumes and kills sandboxes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ax_core::resource::{Name, Tags};
use ax_core::selector::check_pair;
use ax_core::spec::{Limits, OnExpiry, TaskSpec};
use ax_core::summary::BATCH_LABEL;
use ax_core::{Timestamp, later};
use ax_engine::error::Error;
use ax_engine::requests::{NewRun, NewTask};
use ax_engine::{control, sandboxes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;

use super::account::Account;
use super::network::Network;
use super::sandbox::{Options, Sandbox, generate_name, random_name, write_annotation};
use super::template::{self, Template};
use super::{Adapter, E2b, OtherKeys, Result, parse, refuse, startup};
use crate::api::query::json_response;
use crate::error::invalid;
use crate::wire::e2b::header;

pub(super) const DEFAULT_TIMEOUT: u32 = 300;
pub(super) const ID_VARIABLE: &str = "E2B_SANDBOX_ID";
const IDEMPOTENCY_HEADER: &str = "idempotency-key";
const LONGEST_LABEL: usize = 63;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    #[serde(flatten)]
    size: Size,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// A sandbox always needs its token, and the SDKs send it either way.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    others: OtherKeys,
}

#[derive(Deserialize)]
struct Switch {
    enabled: bool,
}

#[derive(Deserialize)]
pub(super) struct Size {
    #[serde(rename = "cpuCount")]
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

impl Size {
    pub(super) fn set(&self, limits: &mut Limits) -> Result<()> {
        let cpu = self.cpu_count.map(|count| count.to_string().parse()).transpose()?;
        let memory = self.memory_mb.map(|count| format!("{count}Mi").parse()).transpose()?;
        (limits.cpu, limits.memory) = (cpu.or(limits.cpu.take()), memory.or(limits.memory.take()));
        Ok(())
    }
}

pub(super) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// A request that is sent again with its idempotency key gets the same name, which still nobody can guess.
pub(super) async fn new_name(e2b: &E2b, account: &Account, headers: &HeaderMap) -> Result<Name> {
    let Some(key) = header(headers, IDEMPOTENCY_HEADER) else { return random_name(&account.atespace) };
    let secret = e2b.identities.tag("e2b name", format!("{}/{key}", account.atespace).as_bytes()).await?;
    generate_name(&account.atespace, &secret)
}

/// Makes a label's value of any text, such as `HumanEval/3`, by the rule of the Python SDK's adapters.
fn label_value(text: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || "-.".contains(letter) { letter } else { '_' };
    text.chars().skip(text.chars().count().saturating_sub(LONGEST_LABEL)).map(plain).collect()
}

impl NewSandbox {
    fn into_run(self, id: &str, Template { defaults, mut profile }: Template) -> Result<NewRun> {
        let mut network = self.network.unwrap_or_default();
        network.internet = self.internet;
        profile.allow = network.rules()?;
        let own = [("E2B_SANDBOX", "true"), (ID_VARIABLE, id), ("E2B_TEMPLATE_ID", &defaults.template)];
        profile.set_variables(own.map(|(name, value)| (name.into(), value.into())));
        profile.set_variables(self.env_vars.unwrap_or_default());
        self.size.set(&mut profile.resources.limits)?;
        let on_expiry = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnExpiry::Suspend,
            (Some(true), _) => OnExpiry::Pause,
            _ => OnExpiry::End,
        };
        profile.sandbox.files_only = on_expiry == OnExpiry::Suspend;
        let ttl = Some(seconds(self.timeout.unwrap_or(DEFAULT_TIMEOUT)).into());
        // With labels, `ax get sandboxes -l` finds a sandbox by its metadata. ax's own labels stay ax's.
        let metadata = self.metadata.unwrap_or_default();
        let labels = metadata.iter().map(|(key, value)| (key.clone(), label_value(value))).collect();
        let mut tags = Tags { labels, ..Tags::default() };
        tags.labels
            .retain(|key, value| check_pair(key, value).is_ok() && key != BATCH_LABEL && !key.starts_with("ax.io/"));
        let auto_resume = self.auto_resume.is_some_and(|switch| switch.enabled);
        write_annotation(&mut tags, &Options { defaults, metadata, network, auto_resume });
        let spec = TaskSpec { profile, ttl, on_expiry, ..TaskSpec::default() };
        Ok(NewRun { tags, spec, snapshot: None, folder: String::new() })
    }
}

pub(super) async fn create(
    State(e2b): Adapter,
    account: Account,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, Response)> {
    let (asked, began) = (parse::<NewSandbox>(&body)?, Instant::now());
    refuse(&asked.others)?;
    let (name, ttl) = (new_name(&e2b, &account, &headers).await?, seconds(asked.timeout.unwrap_or(DEFAULT_TIMEOUT)));
    let template = template::find(&e2b, &account, &asked.template).await?;
    let (mut creation, pins) =
        e2b.requests.creation(account.caller, &name, asked.into_run(&name.name, template)?).await?;
    // The same key with another request finds its name taken.
    creation.idempotency_key = blake3::hash(&body).to_string();
    let new = NewTask { name, creation, credentials: e2b.requests.own_keys(), recorded: None };
    let sandbox = match e2b.requests.create_task(account.caller, new).await {
        Err(Error::Exists(_)) => Err(Error::Exists("this idempotency key came with another request before".into()))?,
        created => Sandbox::from(created?),
    };
    drop(pins);
    account.caller.may_touch(&sandbox.record)?;
    let run = sandbox.run(&e2b);
    sandboxes::until_started(&run).await?;
    if let Err(failure) = startup::ensure(&e2b, &sandbox).await {
        control::cancel(&run.runs, &sandbox.record).await?;
        return Err(failure);
    }
    // The time in the queue, for a pull and for the template's commands is not taken from the program.
    if began.elapsed() > Duration::from_secs(1) {
        sandboxes::extend(&run, ttl).await?;
    }
    Ok((StatusCode::CREATED, json_response(&sandbox.connection(&e2b, &account).await?)))
}

#[derive(Deserialize)]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: OtherKeys,
}

/// Resumes a sandbox if it is paused, and lets it live for at least the timeout.
pub(super) async fn connect(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<Response> {
    let (sandbox, asked) = (account.sandbox(&e2b, &id).await?, parse::<Connect>(&body)?);
    refuse(&asked.others)?;
    let (run, ttl) = (sandbox.run(&e2b), seconds(asked.timeout.unwrap_or(DEFAULT_TIMEOUT)));
    if sandbox.is_paused() {
        if asked.memory == Some(false) {
            sandboxes::end_processes(&run).await?;
        }
        run.decide(ax_core::state::State::resume).await?;
    }
    let ends_sooner = |expiry| sandbox.is_paused() || expiry < later(Timestamp::now(), ttl);
    if run.lock().await?.summary.status.expires_at.is_some_and(ends_sooner) {
        sandboxes::extend(&run, ttl).await?;
    }
    sandboxes::until_started(&run).await?;
    startup::ensure(&e2b, &sandbox).await?;
    Ok(json_response(&sandbox.connection(&e2b, &account).await?))
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

pub(super) async fn set_timeout(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<StatusCode> {
    let sandbox = account.sandbox(&e2b, &id).await?;
    if sandbox.is_paused() {
        return Err(invalid(format!("the sandbox {id} is paused, and so has no timeout; connect to it first")).into());
    }
    sandboxes::extend(&sandbox.run(&e2b), seconds(parse::<Timeout>(&body)?.timeout)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Pause {
    memory: Option<bool>,
}

pub(super) async fn pause(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<StatusCode> {
    let (sandbox, asked) = (account.sandbox(&e2b, &id).await?, parse::<Pause>(&body)?);
    if sandbox.is_paused() {
        return Err(Error::Conflict(format!("the sandbox {id} is paused already")).into());
    }
    let run = sandbox.run(&e2b);
    let pausing = async {
        sandboxes::pause(&run).await?;
        if asked.memory == Some(false) { sandboxes::end_processes(&run).await } else { Ok(()) }
    };
    match pausing.await {
        // The SDKs would take the status of a conflict for a sandbox that is paused.
        Err(Error::Conflict(why)) => Err(Error::Internal(why).into()),
        paused => Ok(paused.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// The Sandbox ends. Its log and its files stay until they are deleted.
pub(super) async fn kill(State(e2b): Adapter, account: Account, Path(id): Path<String>) -> Result<StatusCode> {
    control::cancel(&e2b.requests.runs, &account.sandbox(&e2b, &id).await?.record).await?;
    Ok(StatusCode::NO_CONTENT)
}
