//! Describes sandboxes, and what they consume.

use ax_core::Timestamp;
use ax_core::id::{RunId, Seq};
use ax_core::quantity::Quantity;
use ax_core::resource::Kind;
use ax_core::spec::OnExpiry;
use ax_store::Filter;
use axum::extract::{Path, RawQuery, State};
use axum::response::Response;
use futures::TryStreamExt;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::account::Account;
use super::sandbox::Sandbox;
use super::template::without_default_tag;
use super::{Adapter, Result};
use crate::api::query::{json_response, parameters};
use crate::error::invalid;

const PAGE: usize = 100;

fn state(sandbox: &Sandbox) -> &'static str {
    if sandbox.is_paused() { "paused" } else { "running" }
}

fn details(sandbox: &Sandbox, account: &Account) -> Value {
    let (summary, options) = (&sandbox.record.summary, &sandbox.options);
    let on_timeout = if summary.spec.on_expiry == OnExpiry::End { "kill" } else { "pause" };
    let more = json!({
        "state": state(sandbox),
        "startedAt": summary.created,
        "endAt": summary.status.expires_at.unwrap_or_else(Timestamp::now),
        "diskSizeMB": summary.resources().limits.disk.as_ref().map_or(0, Quantity::whole) >> 20,
        "metadata": options.metadata,
        "network": options.network,
        "allowInternetAccess": options.network.internet,
        "lifecycle": {"onTimeout": on_timeout, "autoResume": options.auto_resume},
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    });
    let objects = [sandbox.identity(account), more];
    objects.iter().filter_map(Value::as_object).flatten().map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub(super) async fn describe(State(e2b): Adapter, account: Account, Path(id): Path<String>) -> Result<Response> {
    Ok(json_response(&details(&account.sandbox(&e2b, &id).await?, &account)))
}

/// Parses a parameter that may be missing.
pub(super) fn optional<T: std::str::FromStr>(name: &str, values: &[String]) -> Result<Option<T>> {
    let parse = |text: &String| text.parse().map_err(|_| invalid(format!("{text:?} is not a value of {name}")).into());
    values.first().map(parse).transpose()
}

/// Answers with one page of `all`, which is in the order of its ids.
pub(super) fn page(
    mut all: Vec<(RunId, Value)>,
    newest_first: bool,
    limit: &[String],
    token: &[String],
) -> Result<Response> {
    let limit = optional::<std::num::NonZero<usize>>("limit", limit)?.map_or(PAGE, usize::from);
    let after: Option<RunId> = optional("nextToken", token)?;
    if newest_first {
        all.reverse();
    }
    all.retain(|(id, _)| after.is_none_or(|after| if newest_first { *id < after } else { *id > after }));
    let next = all.get(limit).and_then(|_| all[limit - 1].0.to_string().parse().ok());
    let mut response = json_response(&all.into_iter().take(limit).map(|(_, item)| item).collect());
    response.headers_mut().extend(next.map(|next| (axum::http::HeaderName::from_static("x-next-token"), next)));
    Ok(response)
}

pub(super) async fn list(State(e2b): Adapter, account: Account, query: RawQuery) -> Result<Response> {
    let [metadata, states, order, started_after, template, token, limit] =
        parameters(&query, ["metadata", "state", "order", "startedAfter", "template", "nextToken", "limit"])?;
    // The SDKs escape each key and value, and then make a query of them.
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = metadata.iter().flat_map(|query| url::form_urlencoded::parse(query.as_bytes()));
    let pairs = Vec::from_iter(pairs.map(|(key, value)| (unescape(&key), unescape(&value))));
    let states = Vec::from_iter(states.iter().flat_map(|list| list.split(',')));
    let started_after: Option<Timestamp> = optional("startedAfter", &started_after)?;
    let is_wanted = |sandbox: &Sandbox| {
        sandbox.is_made_by_adapter()
            && account.name(sandbox.id()).is_ok()
            && (states.is_empty() || states.contains(&state(sandbox)))
            && pairs.iter().all(|(key, value)| sandbox.options.metadata.get(key) == Some(value))
            && started_after.is_none_or(|time| sandbox.record.summary.created >= time)
            && template.iter().all(|name| without_default_tag(name) == sandbox.options.defaults.template)
    };
    let mut records = e2b.requests.runs.records(Filter::Kind(Kind::Sandbox, Some(account.atespace.clone())));
    let mut found = Vec::new();
    while let Some(record) = records.try_next().await? {
        let sandbox = Sandbox::from(record);
        if sandbox.is_alive() && account.caller.may_touch(&sandbox.record).is_ok() && is_wanted(&sandbox) {
            found.push((sandbox.record.id, details(&sandbox, &account)));
        }
    }
    page(found, order != ["asc"], &limit, &token)
}

pub(super) async fn metrics(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    query: RawQuery,
) -> Result<Response> {
    let (sandbox, [start, end]) = (account.sandbox(&e2b, &id).await?, parameters(&query, ["start", "end"])?);
    let range = optional("start", &start)?.unwrap_or(i64::MIN)..=optional("end", &end)?.unwrap_or(i64::MAX);
    // The samples are the host's. One that was given up for idleness starts again, if the caller may start it.
    let may_wake = !sandbox.is_paused() && account.require(ax_core::access::Role::User).is_ok();
    let _awake = if may_wake { Some(e2b.ingress.visit(&sandbox.record, Seq(0)).await?) } else { None };
    let Some(host) = sandbox.run(&e2b).host() else { return Ok(json_response(&json!([]))) };
    let (cpu_count, memory) = (sandbox.cpu_count(), sandbox.memory_bytes());
    let samples = host.samples().await?.into_iter().filter(|sample| range.contains(&sample.time.as_second()));
    let described = samples.map(|sample| {
        json!({
            "timestamp": sample.time,
            "timestampUnix": sample.time.as_second(),
            "cpuCount": cpu_count,
            "cpuUsedPct": (100.0 * sample.cores / cpu_count as f64).min(100.0),
            "memUsed": sample.memory,
            "memTotal": memory,
            "memCache": 0,
            "diskUsed": sample.disk,
            "diskTotal": host.disk_limit(),
        })
    });
    Ok(json_response(&described.collect()))
}
