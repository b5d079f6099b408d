//! Counts over many runs, and the families that forks make.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ax_core::access::Principal;
use ax_core::budget::Spend;
use ax_core::id::RunId;
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_core::summary::VERIFIER_LABEL;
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

/// Matches the runs whose name holds `text`, in any case. The text may start with a kind, as in `task/eval`.
fn name_filter(text: &str) -> impl Fn(&Row) -> bool + use<> {
    let text = text.trim().to_lowercase();
    let reference = text.split_once('/').and_then(|(kind, name)| Some((kind.parse::<Kind>().ok()?, name.to_owned())));
    move |row: &Row| {
        text.is_empty() || {
            let name = row.name.to_lowercase();
            name.contains(&text)
                || reference.as_ref().is_some_and(|(kind, part)| *kind == row.kind && name.contains(part))
        }
    }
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
    let has_name = name_filter(&request.name_contains);
    // A verifier that gives a low score has not failed, and its attempt leads to it.
    let lists_verifiers = selector.names(VERIFIER_LABEL) || request.name_contains.to_lowercase().contains("verif");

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
                || !has_name(row)
                || !selector.matches(&row.labels)
                || (!lists_verifiers && row.labels.contains_key(VERIFIER_LABEL))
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
        let peers = rows.iter().filter(|(_, row)| row.kind == run.name.kind && row.atespace == run.name.atespace);
        let members = relate(peers.filter(|(_, row)| may_see(caller, row)));
        let root = members.get(&run.id).map(|member| member.root);
        let family = members.iter().filter(|(_, member)| Some(member.root) == root);
        let shown = family.clone().enumerate().filter(|(index, (id, _))| *index < LARGEST_FAMILY || **id == run.id);
        (Vec::from_iter(shown.map(|(_, (id, member))| (*id, member.source))), family.count() as u64)
    };
    let (shown, total) = census.read(find).await?;
    let sources = shown.iter().filter_map(|(id, source)| Some((id.to_string(), (*source)?.to_string()))).collect();
    let items = documents(census, caller, shown.into_iter().map(|(id, _)| id).collect()).await?;
    Ok(ForksResponse { items, total, sources })
}

struct Member {
    /// The same for all runs of a family. That run may have been deleted.
    root: RunId,
    /// The nearest ancestor that still exists.
    source: Option<RunId>,
}

/// Puts each run in its family. The runs come in the order of their creation.
fn relate<'a>(runs: impl Iterator<Item = (&'a RunId, &'a Row)>) -> BTreeMap<RunId, Member> {
    let mut members = BTreeMap::<RunId, Member>::new();
    // A fork that an earlier version made has only its source's name. A source is older than its fork, so a later run
    // that took the name is not mistaken for it.
    let (mut named, mut first_forks) = (HashMap::<&str, RunId>::new(), HashMap::<&str, RunId>::new());
    for (id, row) in runs {
        let (source, own_root) = match (row.lineage.first(), row.forked_from.as_deref()) {
            (Some(root), _) => (row.lineage.iter().copied().rfind(|run| members.contains_key(run)), *root),
            (None, Some(name)) => (named.get(name).copied(), *first_forks.entry(name).or_insert(*id)),
            (None, None) => (None, *id),
        };
        let root = source.and_then(|source| members.get(&source)).map_or(own_root, |source| source.root);
        members.insert(*id, Member { root, source });
        named.insert(&row.name, *id);
    }
    members
}

async fn documents(census: &Census, caller: Caller, runs: Vec<RunId>) -> Result<Vec<Resource>> {
    let records = futures::future::try_join_all(runs.into_iter().map(|run| census.runs.store.get(run))).await?;
    records.iter().flatten().filter(|record| caller.may_touch(record).is_ok()).map(resource).collect()
}
