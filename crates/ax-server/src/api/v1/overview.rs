//! Counts over many runs, and the families that forks make.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ax_core::access::Principal;
use ax_core::budget::Spend;
use ax_core::id::RunId;
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_proto::v1::overview_response::Group;
use ax_proto::v1::{ForksResponse, OverviewRequest, OverviewResponse, Ref, Resource};

use serde::de::{DeserializeOwned, IntoDeserializer};

use super::census::{Census, Row, Rows};
use super::{optional, resource, run_of, scope};
use crate::error::{Result, invalid};
use ax_engine::caller::Caller;
use ax_engine::requests::Requests;

const LARGEST_FAMILY: usize = 500;

fn may_see(caller: Caller, row: &Row) -> bool {
    !row.owners_only || caller == Caller::Owner
}

/// A phase or a reason, by the name that it has in JSON.
fn named<T: DeserializeOwned>(what: &str, name: &str) -> Result<Option<T>> {
    let parsed = (!name.is_empty()).then(|| T::deserialize(name.into_deserializer())).transpose();
    parsed.map_err(|error: serde::de::value::Error| invalid(format!("{what}: {error}")))
}

pub(super) async fn overview(
    census: &Census,
    caller: Caller,
    principal: Option<Arc<Principal>>,
    request: OverviewRequest,
) -> Result<OverviewResponse> {
    let atespace = scope(&request.atespace)?;
    let kind: Option<Kind> = optional(&request.kind)?;
    let selector: Selector = request.selector.parse()?;
    let (phase, reason) = (named("phase", &request.phase)?, named("reason", &request.reason)?);
    let before: Option<RunId> = optional(&request.page_token)?;
    let size = request.page_size.min(200) as usize;

    let count = move |rows: &Rows| {
        let relaying = relaying(rows);
        let (mut response, mut page) = (OverviewResponse::default(), Vec::<RunId>::new());
        let (mut atespaces, mut groups, mut spend) = (BTreeSet::new(), BTreeMap::new(), Spend::default());
        let has_role = |row: &Row| principal.as_ref().is_none_or(|principal| principal.may_read(&row.atespace));
        for (id, row) in rows.iter().rev().filter(|(_, row)| may_see(caller, row) && has_role(row)) {
            atespaces.insert(&row.atespace);
            let asks = row.asks.is_some() && !relaying.contains(id);
            response.approvals += u64::from(asks);
            if atespace.as_ref().is_some_and(|atespace| *atespace != row.atespace)
                || kind.is_some_and(|kind| kind != row.kind)
                || !row.name.contains(&request.name_contains)
                || !selector.matches(&row.labels)
            {
                continue;
            }
            *groups.entry((row.phase, row.reason)).or_default() += 1;
            spend += row.spend;
            let listed = phase.is_none_or(|phase| row.phase == phase)
                && (reason.is_none() || row.reason == reason)
                && (asks || !request.only_approvals);
            response.listed += u64::from(listed);
            if listed && page.len() <= size && before.is_none_or(|before| *id < before) {
                page.push(*id);
            }
        }
        if page.len() > size {
            page.pop();
            response.next_page_token = page.last().map(ToString::to_string).unwrap_or_default();
        }
        response.atespaces = atespaces.into_iter().map(ToString::to_string).collect();
        response.groups = Vec::from_iter(groups.into_iter().map(|((phase, reason), runs)| Group {
            phase: phase.to_string(),
            reason: reason.map(|reason| reason.to_string()).unwrap_or_default(),
            runs,
        }));
        (response.prompt_tokens, response.completion_tokens) =
            (spend.usage.prompt_tokens, spend.usage.completion_tokens);
        (response.model_calls, response.cost_usd) = (spend.model_calls, spend.cost_usd);
        (response, page)
    };
    let (response, page) = census.read(count).await?;
    Ok(OverviewResponse { items: documents(census, caller, page).await?, ..response })
}

/// Returns the runs whose pending approval only relays a sub-agent's. The id of such an approval ends with the
/// sub-agent's.
fn relaying(rows: &Rows) -> HashSet<RunId> {
    let repeated = |row: &Row| {
        let (asked, parent) = (row.asks.as_deref()?, row.parent?);
        rows.get(&parent)?.asks.as_deref()?.strip_suffix(asked)?.ends_with('/').then_some(parent)
    };
    rows.values().filter_map(repeated).collect()
}

pub(super) async fn forks(requests: &Requests, census: &Census, caller: Caller, run: Ref) -> Result<ForksResponse> {
    let run = run_of(requests, caller, Some(&run)).await?;
    let find = move |rows: &Rows| {
        // A source is older than its fork, so a later run that took its name is not mistaken for it.
        let (mut roots, mut members) = (HashMap::<&str, RunId>::new(), Vec::new());
        let peers = rows.iter().filter(|(_, row)| row.kind == run.name.kind && row.atespace == run.name.atespace);
        for (id, row) in peers.filter(|(_, row)| may_see(caller, row)) {
            // The forks of a source that was deleted stay together, under the first of them.
            let root = row.forked_from.as_deref().map_or(*id, |source| *roots.entry(source).or_insert(*id));
            roots.insert(&row.name, root);
            members.push((root, *id));
        }
        let root = roots.get(run.name.name.as_str());
        let family = members.iter().filter(|(of, _)| Some(of) == root).map(|(_, id)| *id);
        let shown = family.clone().enumerate().filter(|(index, id)| *index < LARGEST_FAMILY || *id == run.id);
        (shown.map(|(_, id)| id).collect(), family.count() as u64)
    };
    let (shown, total) = census.read(find).await?;
    Ok(ForksResponse { items: documents(census, caller, shown).await?, total })
}

async fn documents(census: &Census, caller: Caller, runs: Vec<RunId>) -> Result<Vec<Resource>> {
    let records = futures::future::try_join_all(runs.into_iter().map(|run| census.runs.store.get(run))).await?;
    records.iter().flatten().filter(|record| caller.may_touch(record).is_ok()).map(resource).collect()
}
