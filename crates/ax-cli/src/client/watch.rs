//! Watches lists of runs and resources. A reconnection repeats no change and misses no deletion.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use ax_proto::v1::change::Action;
use ax_proto::v1::{self, ListRequest, Ref};
use futures::{Stream, StreamExt, stream};
use tonic::{Code, Streaming};

use super::{Client, Document, Reconnector};
use crate::status::cut_short;

pub(crate) enum Change {
    /// The document is new, or has changed since it was last seen.
    Seen(Document),
    Deleted(Document),
}

/// Watches `lists`. A document in `known` that is no longer in any list is reported as deleted.
pub(crate) fn watch<'a>(
    client: &'a Client,
    lists: Vec<ListRequest>,
    known: &[Document],
) -> impl Stream<Item = Result<Change>> + use<'a> {
    stream::select_all(lists.into_iter().map(|request| {
        let known = known.iter().filter(|document| document.kind.name() == request.kind);
        let watcher = Watcher {
            reconnector: Reconnector::new(client),
            known: known.map(|document| (document.pinned(), document.clone())).collect(),
            request,
            stream: None,
            unconfirmed: HashMap::new(),
            ready: VecDeque::new(),
        };
        stream::unfold(watcher, async |mut watcher| Some((watcher.next().await, watcher))).boxed_local()
    }))
}

struct Watcher<'a> {
    reconnector: Reconnector<'a>,
    request: ListRequest,
    stream: Option<Streaming<v1::Change>>,
    known: HashMap<Ref, Document>,
    /// The documents that were known before this stream began, and that it has not sent yet.
    unconfirmed: HashMap<Ref, Document>,
    ready: VecDeque<Change>,
}

impl Watcher<'_> {
    async fn next(&mut self) -> Result<Change> {
        loop {
            if let Some(change) = self.ready.pop_front() {
                return Ok(change);
            }
            let message = match &mut self.stream {
                Some(stream) => stream.message().await,
                None => {
                    self.unconfirmed.extend(self.known.drain());
                    match self.reconnector.stub().await?.watch(self.request.clone()).await {
                        Ok(response) => self.stream.insert(response.into_inner()).message().await,
                        Err(status) => Err(status),
                    }
                }
            };
            match message.and_then(|change| change.ok_or_else(cut_short)) {
                Ok(change) => self.take(change)?,
                Err(status) => {
                    self.stream = None;
                    if status.code() != Code::Aborted {
                        self.reconnector.recover(status).await?;
                    }
                }
            }
        }
    }

    fn take(&mut self, change: v1::Change) -> Result<()> {
        let action = change.action();
        let Some(resource) = change.resource.filter(|_| action != Action::Synced) else {
            self.ready.extend(self.unconfirmed.drain().map(|(_, gone)| Change::Deleted(gone)));
            return Ok(());
        };
        let document = Document::try_from(resource)?;
        let key = document.pinned();
        let before = self.known.remove(&key).or_else(|| self.unconfirmed.remove(&key));
        if action == Action::Deleted {
            self.ready.push_back(Change::Deleted(document));
            return Ok(());
        }
        if before.map(|before| before.value()).transpose()? != Some(document.value()?) {
            self.ready.push_back(Change::Seen(document.clone()));
        }
        self.known.insert(key, document);
        Ok(())
    }
}
