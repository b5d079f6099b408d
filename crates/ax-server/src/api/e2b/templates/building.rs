//! Starts a template's build, and tells how it goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::Timestamp;
use ax_core::resource::Tags;
use ax_core::spec::{Limits, Profile, TaskSpec};
use ax_engine::actor;
use ax_engine::build::{Request, Stopped, Update};
use ax_engine::error::Error;
use ax_host::Pin;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::record::{self, HEARTBEAT, LONGEST_LOG, Reason, Record, Status};
use super::steps::{Base, Definition};
use super::{DEFAULT_TAGS, Made, Tagged, catalog, image_name, missing, split, uploads};
use crate::api::e2b::account::Account;
use crate::api::e2b::lifecycle::Size;
use crate::api::e2b::sandbox::write_annotation;
use crate::api::e2b::template::BASE;
use crate::api::e2b::{Adapter, E2b, OtherKeys, Result, parse, refuse};
use crate::api::query::{json_response, parameters};
use crate::error::invalid;

/// E2B's own image for its template `base`.
const BASE_IMAGE: &str = "e2bdev/base";
const LOG_INTERVAL: Duration = Duration::from_millis(500);
const LOG_PAGE: usize = 100;
const LONGEST_LINE: usize = 2000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    #[serde(flatten)]
    size: Size,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    others: OtherKeys,
}

pub(super) async fn request(State(e2b): Adapter, account: Account, body: Bytes) -> Result<(StatusCode, Response)> {
    let asked: NewBuild = parse(&body)?;
    refuse(&asked.others)?;
    let (template, tag) = split(&asked.name)?;
    let mut tags = Vec::from_iter(tag.map(String::from).into_iter().chain(asked.tags.unwrap_or_default()));
    if tags.is_empty() {
        tags.push(DEFAULT_TAGS.0.into());
    }
    tags.iter().try_for_each(|tag| image_name(&template, tag).map(drop))?;
    let disk =
        asked.min_free_disk_mb.filter(|count| *count > 0).map(|count| format!("{count}Mi").parse()).transpose()?;
    let mut limits = Limits { disk, ..Limits::default() };
    asked.size.set(&mut limits)?;
    let (id, now) = (Uuid::now_v7(), Timestamp::now());
    let mut record =
        Record { id, template, tags, limits, status: Status::Waiting, reason: None, created: now, updated: now };
    record.write(&e2b, &account, &[]).await?;
    let Record { template, tags, .. } = record;
    let answer = json!({
        "templateID": template, "buildID": id, "public": false, "names": [template], "aliases": [template], "tags": tags
    });
    Ok((StatusCode::ACCEPTED, json_response(&answer)))
}

fn no_such_build(template: &str, id: Uuid) -> Error {
    Error::NotFound(format!("the template {template:?} has no build {id}"))
}

pub(super) async fn start(
    State(e2b): Adapter,
    account: Account,
    Path((template, id)): Path<(String, Uuid)>,
    body: Bytes,
) -> Result<StatusCode> {
    let (mut record, _) = Record::find(&e2b, &account, id).await?.ok_or_else(|| no_such_build(&template, id))?;
    // The SDK sends a request again if its answer was lost.
    if record.status != Status::Waiting {
        return Ok(StatusCode::ACCEPTED);
    }
    let definition: Definition = parse(&body)?;
    let (request, context) = prepare(&e2b, &account, &record, &definition).await?;
    record.status = Status::Building;
    record.write(&e2b, &account, &[]).await?;
    let job = Job { e2b, account, record, base_line: definition.base_line(), log: Vec::new(), unfinished: Vec::new() };
    tokio::spawn(actor::inherit(async move {
        if let Err(failure) = job.run(request, context).await {
            tracing::error!("cannot record the build {id} of the template {template}: {}", failure.message);
        }
    }));
    Ok(StatusCode::ACCEPTED)
}

async fn prepare(e2b: &E2b, account: &Account, record: &Record, definition: &Definition) -> Result<(Request, Pin)> {
    refuse(&definition.others)?;
    if definition.from_image_registry.is_some() {
        let secret = ax_core::manifest::REGISTRY_SECRET;
        return Err(invalid(format!("ax takes no login with a template; put it in the Secret {secret}")).into());
    }
    let own_base = || e2b.settings.config().e2b.image.clone().unwrap_or_else(|| BASE_IMAGE.into());
    let base = match (&definition.from_template, &definition.from_image) {
        (Some(name), _) => match Tagged::find(e2b, account, name).await? {
            Some(template) => Base::Template(Box::new(template)),
            None if name == BASE => Base::Image(own_base()),
            None => return Err(missing(account, name).into()),
        },
        (None, image) => Base::Image(image.clone().filter(|image| image != BASE_IMAGE).unwrap_or_else(own_base)),
    };
    let mut folders = Vec::new();
    for (number, hash) in
        (1..).zip(&definition.steps).filter_map(|(number, step)| Some((number, step.files_hash.as_ref()?)))
    {
        let absent = || invalid(format!("the files of step {number} were not uploaded"));
        folders.push((format!("{number}"), uploads::find(e2b, account, hash).await?.ok_or_else(absent)?.0));
    }
    let (context, pin) = e2b.builder.context(&account.atespace, folders).await?;
    let mut tags = Tags::default();
    write_annotation(&mut tags, &Made { build: Some(record.id), limits: record.limits.clone() });
    let request = Request {
        atespace: account.atespace.clone(),
        name: image_name(&record.template, &record.id.to_string())?,
        tags,
        dockerfile: definition.dockerfile(&base)?,
        context: Some(context),
        arguments: Default::default(),
        target: String::new(),
        // As for a sandbox, the internet is every public address.
        spec: TaskSpec { profile: Profile { allow: vec!["*".into()], ..Profile::default() }, ..TaskSpec::default() },
        uncached_from: definition.uncached_from(),
        folder: Default::default(),
    };
    Ok((request, pin))
}

struct Job {
    e2b: Arc<E2b>,
    account: Account,
    record: Record,
    base_line: u32,
    log: Vec<u8>,
    /// The start of a line of output.
    unfinished: Vec<u8>,
}

impl Job {
    async fn run(mut self, request: Request, _context: Pin) -> Result<()> {
        let (builder, caller, (updates, unread)) = (self.e2b.builder.clone(), self.account.caller, mpsc::channel(64));
        let building = async { Ok(builder.build(caller, &request, updates).await) };
        let reason = match tokio::try_join!(building, self.keep_log(unread))?.0 {
            Ok(_) => self.tag(&request.name).await.err().map(|failure| Reason { message: failure.message, step: None }),
            Err(Stopped::Error(error)) => Some(Reason { message: error.to_string(), step: None }),
            Err(Stopped::Failed { line, mut message, task }) => {
                if !task.is_empty() {
                    message += &format!("\n  `ax ssh task/{task}` opens the files that it left");
                }
                Some(Reason {
                    message,
                    step: Some(if line == self.base_line { BASE.into() } else { line.to_string() }),
                })
            }
        };
        self.record.status = if reason.is_some() { Status::Error } else { Status::Ready };
        self.record.reason = reason;
        self.record.write(&self.e2b, &self.account, &self.log).await?;
        catalog::prune(&self.e2b, &self.account, &self.record.template).await
    }

    async fn tag(&self, image: &str) -> Result<()> {
        let built =
            Tagged::find(&self.e2b, &self.account, image).await?.ok_or_else(|| missing(&self.account, image))?;
        catalog::add_tags(&self.e2b, &self.account, &built, &self.record.tags).await
    }

    /// Writes the record whenever its log has grown or a heartbeat is due, until the updates end.
    async fn keep_log(&mut self, mut updates: mpsc::Receiver<Update>) -> Result<()> {
        let (mut ticks, mut written) = (tokio::time::interval(LOG_INTERVAL), (0, Instant::now()));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                update = updates.recv() => match update {
                    Some(update) => self.note(update),
                    None => break,
                },
                _ = ticks.tick() => if written.0 != self.log.len() || written.1.elapsed() > HEARTBEAT {
                    self.record.write(&self.e2b, &self.account, &self.log).await?;
                    written = (self.log.len(), Instant::now());
                }
            }
        }
        self.end_line();
        Ok(())
    }

    fn note(&mut self, update: Update) {
        match update {
            Update::Output(bytes) => {
                for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
                    self.unfinished.extend(piece);
                    if piece.ends_with(b"\n") || self.unfinished.len() > LONGEST_LINE {
                        self.end_line();
                    }
                }
            }
            Update::Note(line) if self.log.len() < LONGEST_LOG => self.add(&line),
            Update::Step(step) if !step.instruction.is_empty() => {
                self.end_line();
                let place = if step.line == self.base_line {
                    BASE.into()
                } else {
                    format!("{}/{}", step.line, self.base_line - 1)
                };
                self.add(&format!("{}[{place}] {}", if step.is_cached { "CACHED " } else { "" }, step.instruction));
            }
            _ => {}
        }
    }

    fn end_line(&mut self) {
        let bytes = std::mem::take(&mut self.unfinished);
        if !bytes.is_empty() && self.log.len() < LONGEST_LOG {
            self.add(String::from_utf8_lossy(&bytes).trim_end());
            if self.log.len() >= LONGEST_LOG {
                self.add(
                    "The log is full. `ax get tasks -l ax.io/build` lists the steps, which have all of their output.",
                );
            }
        }
    }

    fn add(&mut self, message: &str) {
        let message: String = message.chars().take(LONGEST_LINE).collect();
        self.log.extend(
            format!("{}\n", json!({"timestamp": Timestamp::now(), "level": "info", "message": message})).bytes(),
        );
    }
}

pub(super) async fn status(
    State(e2b): Adapter,
    account: Account,
    Path((template, id)): Path<(String, Uuid)>,
    query: RawQuery,
) -> Result<Response> {
    let [offset, limit, level] = parameters(&query, ["logsOffset", "limit", "level"])?;
    let number = |given: &[String], otherwise| {
        given.last().map_or(Ok(otherwise), |text| text.parse().map_err(|_| invalid(format!("{text:?} is not a count"))))
    };
    let hold = e2b.file_store.hold();
    let (status, reason, log) = match Record::find(&e2b, &account, id).await? {
        Some((record, snapshot)) => (record.status, record.reason, record::read_log(&e2b, &snapshot).await?),
        None if Tagged::find(&e2b, &account, &format!("{template}:{id}")).await?.is_some() => {
            (Status::Ready, None, Vec::new())
        }
        None => return Err(no_such_build(&template, id).into()),
    };
    drop(hold);
    // Every entry has the level `info`.
    let is_shown = level.iter().all(|level| ["debug", "info"].contains(&level.as_str()));
    let lines =
        log.split(|byte| *byte == b'\n').filter(|_| is_shown).skip(number(&offset, 0)?).take(number(&limit, LOG_PAGE)?);
    let entries: Vec<Value> = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
    let logs = Vec::from_iter(entries.iter().map(|entry| &entry["message"]));
    let mut answer =
        json!({"templateID": template, "buildID": id, "status": status, "logs": logs, "logEntries": entries});
    if let Some(reason) = reason {
        answer["reason"] = json!(reason);
    }
    Ok(json_response(&answer))
}
