//! Listing and watching runs.

use std::sync::Arc;

use ax_core::id::{Atespace, RunId};
use ax_core::prepare::{BUILD_LABEL, LABEL};
use ax_core::resource::{Kind, Name, Tags};
use ax_core::selector::Selector;
use ax_proto::v1::change::Action;
use ax_proto::v1::{Change, ListRequest, ListResponse, Resource};
use ax_store::{Filter, Record};
use futures::TryStreamExt;

use super::{optional, resource, scope};
use crate::error::{Result, invalid};
use crate::replies::{Outbox, Replies, next_change, stream};
use ax_engine::caller::Caller;
use ax_engine::run::{Notice, Runs};

/// A page ends early once it is this large, to fit the default limit of gRPC clients.
const PAGE_BYTES: usize = 2 << 20;

pub(super) struct Query {
    pub(super) caller: Caller,
    pub(super) kind: Kind,
    pub(super) atespace: Option<Atespace>,
    pub(super) parent: Option<RunId>,
    selector: Selector,
}

impl Query {
    pub(super) fn new(caller: Caller, request: &ListRequest) -> Result<Self> {
        Ok(Self {
            caller,
            kind: request.kind.parse()?,
            atespace: scope(&request.atespace)?,
            parent: optional(&request.parent_uid)?,
            selector: request.selector.parse()?,
        })
    }

    fn filter(&self) -> Filter {
        self.parent.map_or_else(|| Filter::Kind(self.kind, self.atespace.clone()), Filter::ChildrenOf)
    }

    pub(super) fn covers(&self, name: &Name, tags: &Tags) -> bool {
        name.kind == self.kind
            && self.atespace.as_ref().is_none_or(|atespace| *atespace == name.atespace)
            && self.selector.matches(&tags.labels)
    }

    fn matches(&self, record: &Record) -> bool {
        self.covers(&record.name, &record.summary.tags)
            && self.parent.is_none_or(|run| record.summary.belongs_to() == Some(run))
            && (record.summary.stage.is_none() || [LABEL, BUILD_LABEL].iter().any(|label| self.selector.names(label)))
            && self.caller.may_touch(record).is_ok()
    }
}

pub(super) struct ListApi {
    pub(super) runs: Arc<Runs>,
}

impl ListApi {
    pub(super) async fn list(&self, caller: Caller, request: ListRequest) -> Result<ListResponse> {
        let (query, (after, size)) = (Query::new(caller, &request)?, bounds(&request)?);
        let records = self.runs.store.list(query.filter(), after, size + 1).await?;
        page(&records, size, |record| record.id, |record| query.matches(record).then(|| resource(record)).transpose())
    }

    pub(super) async fn watch(&self, caller: Caller, request: ListRequest) -> Result<Replies<Change>> {
        let query = Query::new(caller, &request)?;
        Ok(stream(|outbox| watch(self.runs.clone(), query, outbox)))
    }
}

/// Returns a page's start and its size.
pub(super) fn bounds(request: &ListRequest) -> Result<(Option<RunId>, usize)> {
    let size = if request.page_size == 0 { 500 } else { request.page_size.min(1000) as usize };
    let after = optional(&request.page_token);
    Ok((after.map_err(|_| invalid("page_token is not one that List returned"))?, size))
}

/// Builds one page. `found` has `size + 1` items if there is a next page. `show` returns None for an item to skip.
pub(super) fn page<T>(
    found: &[T],
    size: usize,
    id: impl Fn(&T) -> RunId,
    show: impl Fn(&T) -> Result<Option<Resource>>,
) -> Result<ListResponse> {
    let (mut response, mut bytes) = (ListResponse::default(), 0);
    for (index, one) in found.iter().enumerate() {
        if index == size || bytes > PAGE_BYTES {
            response.next_page_token = id(&found[index - 1]).to_string();
            break;
        }
        if let Some(item) = show(one)? {
            bytes += item.json.len();
            response.items.push(item);
        }
    }
    Ok(response)
}

async fn watch(runs: Arc<Runs>, query: Query, outbox: Outbox<Change>) -> Result<()> {
    let change = |action: Action, record: &Record| {
        resource(record).map(|resource| Change { action: action.into(), resource: Some(resource) })
    };
    let (mut notices, mut records) = (runs.feeds.notices(), runs.records(query.filter()));
    // A change that happens while the list is sent may already be in the list, and must not follow it in an older form.
    let mut listed = std::collections::HashMap::new();
    while let Some(record) = records.try_next().await? {
        if query.matches(&record) {
            outbox.send(change(Action::Initial, &record)?).await?;
            listed.insert(record.id, record.last_seq);
        }
    }
    outbox.send(Change { action: Action::Synced.into(), resource: None }).await?;
    loop {
        let Notice { record, deleted } = next_change(&runs.node, &mut notices).await?;
        let known = listed.get(&record.id).is_some_and(|seq| *seq >= record.last_seq);
        if query.matches(&record) && (deleted || !known) {
            listed.remove(&record.id);
            outbox.send(change(if deleted { Action::Deleted } else { Action::Modified }, &record)?).await?;
        }
    }
}
