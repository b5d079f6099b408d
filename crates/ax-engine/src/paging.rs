//! Reads what the store returns a page at a time, as one stream.

use std::sync::Arc;

use ax_core::event::Entry;
use ax_core::id::{RunId, Seq};
use ax_store::{Filter, Record, Store};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::error::{Error, Result};

const PAGE: usize = 256;

/// Every run that `filter` lets through.
pub fn records(store: &Arc<dyn Store>, filter: Filter) -> BoxStream<'static, Result<Record>> {
    let pages = stream::try_unfold((store.clone(), filter, Some(None)), async |(store, filter, after)| {
        let Some(after) = after else { return Ok::<_, Error>(None) };
        let page = store.list(filter.clone(), after, PAGE).await?;
        let next = page.get(PAGE - 1).map(|last| Some(last.id));
        Ok(Some((stream::iter(page).map(Ok), (store, filter, next))))
    });
    pages.try_flatten().boxed()
}

/// The events of a run after `after`, up to and including `until`, which the log must reach.
pub fn entries(store: &Arc<dyn Store>, run: RunId, after: Seq, until: Seq) -> BoxStream<'static, Result<Entry>> {
    let pages = stream::try_unfold((store.clone(), after), move |(store, after)| async move {
        if after >= until {
            return Ok(None);
        }
        let mut page = store.read(run, after).await?;
        page.retain(|entry| entry.seq <= until);
        match page.last().map(|last| last.seq) {
            Some(last) => Ok(Some((stream::iter(page).map(Ok), (store, last)))),
            None if store.get(run).await?.is_none() => Err(ax_store::Error::NotFound.into()),
            None => Err(Error::Internal(format!("the log of run {run} ends early, at {after}"))),
        }
    });
    pages.try_flatten().boxed()
}
