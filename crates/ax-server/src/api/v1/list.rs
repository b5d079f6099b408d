//! Listing and watching runs.

use ax_api::v1::change::Action;
use ax_api::v1::{Change, ListRequest, ListResponse};
use ax_core::id::{Atespace, RunId};
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_store::{Filter, Record};
use futures::TryStreamExt;

use super::resource;
use crate::api::Outbox;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::run::Notice;
use crate::server::Server;

/// A page ends early once it is this large, to fit the default limit of gRPC clients.
const PAGE_BYTES: usize = 2 << 20;

pub(super) struct Query {
    caller: Caller,
    kind: Kind,
    atespace: Option<Atespace>,
    parent: Option<RunId>,
    selector: Selector,
}

impl Query {
    pub(super) fn new(caller: Caller, request: &ListRequest) -> Result<Self> {
        Ok(Self {
            caller,
            kind: request.kind.parse()?,
            atespace: (request.atespace != "*").then(|| request.atespace.parse()).transpose()?,
            parent: (!request.parent_uid.is_empty()).then(|| request.parent_uid.parse()).transpose()?,
            selector: request.selector.parse()?,
        })
    }

    fn filter(&self) -> Filter {
        self.parent.map_or_else(|| Filter::Kind(self.kind, self.atespace.clone()), Filter::ChildrenOf)
    }

    fn matches(&self, record: &Record) -> bool {
        record.name.kind == self.kind
            && self.atespace.as_ref().is_none_or(|atespace| *atespace == record.name.atespace)
            && self.parent.is_none_or(|run| record.summary.parent.as_ref().is_some_and(|parent| parent.run == run))
            && self.selector.matches(&record.summary.tags.labels)
            && self.caller.may_touch(record).is_ok()
    }
}

pub(super) async fn list(server: &Server, caller: Caller, request: &ListRequest) -> Result<ListResponse> {
    let query = Query::new(caller, request)?;
    let size = if request.page_size == 0 { 500 } else { request.page_size.min(1000) as usize };
    let after = (!request.page_token.is_empty()).then(|| request.page_token.parse()).transpose();
    let after = after.map_err(|_| Error::Invalid("page_token is not one that List returned".into()))?;
    let records = server.store.list(query.filter(), after, size + 1).await?;
    let (mut response, mut bytes) = (ListResponse::default(), 0);
    for (index, record) in records.iter().enumerate() {
        if index == size || bytes > PAGE_BYTES {
            response.next_page_token = records[index - 1].id.to_string();
            break;
        }
        if query.matches(record) {
            let item = resource(record)?;
            bytes += item.json.len();
            response.items.push(item);
        }
    }
    Ok(response)
}

pub(super) async fn watch(server: &'static Server, query: Query, outbox: Outbox<Change>) -> Result<()> {
    let change = |action: Action, record: &Record| {
        resource(record).map(|resource| Change { action: action.into(), resource: Some(resource) })
    };
    let (mut notices, mut records) = (server.feeds.notices(), server.records(query.filter()));
    // What changes while the list is sent may be in it already, and must not be sent again in an older form.
    let mut listed = std::collections::HashMap::new();
    while let Some(record) = records.try_next().await? {
        if query.matches(&record) {
            outbox.send(change(Action::Initial, &record)?).await?;
            listed.insert(record.id, record.last_seq);
        }
    }
    outbox.send(Change { action: Action::Synced.into(), resource: None }).await?;
    loop {
        let notice = tokio::select! {
            biased;
            notice = notices.recv() => notice,
            () = server.stopping.cancelled() => return Err(Error::Stopping),
        };
        let Notice { record, deleted } =
            notice.map_err(|_| Error::Aborted("the watch fell behind; start it again".into()))?;
        let known = listed.get(&record.id).is_some_and(|seq| *seq >= record.last_seq);
        if query.matches(&record) && (deleted || !known) {
            listed.remove(&record.id);
            outbox.send(change(if deleted { Action::Deleted } else { Action::Modified }, &record)?).await?;
        }
    }
}
