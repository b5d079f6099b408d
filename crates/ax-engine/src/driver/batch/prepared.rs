//! Gives attempts one prepared state. The first resolves its Workspaces and its image, and the others copy the events
//! that say so. A branch or a tag that moves meanwhile, or a setup that differs from run to run, then changes nothing.

use std::sync::Arc;

use ax_core::event::JobEvent::Started;
use ax_core::event::{Creation, Event};
use ax_core::id::Seq;
use ax_host::{FileStore, Pin};
use ax_store::Record;
use futures::TryStreamExt;
use hashlink::LruCache;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::paging;
use crate::run::Runs;

/// How a Task that has started was made.
pub(super) struct Prototype {
    pub(super) creation: Creation,
    pub(super) prepared: Vec<Event>,
    _pin: Pin,
}

/// Locked by the attempt that prepares itself for the others.
pub(super) type Shared = Arc<Mutex<Option<Prototype>>>;

/// The prototypes of the cases under way, by their index, or under None for all cases that have the batch's sandbox.
pub(super) struct Prototypes(parking_lot::Mutex<LruCache<Option<u64>, Shared>>);

impl Prototypes {
    pub(super) fn new(parallel: u32) -> Self {
        Self(LruCache::new(parallel as usize + 1).into())
    }

    pub(super) fn of(&self, case: Option<u64>) -> Shared {
        let mut all = self.0.lock();
        let shared = all.get(&case).cloned().unwrap_or_default();
        all.insert(case, shared.clone());
        shared
    }
}

impl Prototype {
    pub(super) async fn read(runs: &Runs, files: &FileStore, task: &Record) -> Result<Self> {
        let (mut entries, mut creation, mut prepared) =
            (paging::entries(&runs.store, task.id, Seq(0), task.last_seq), None, Vec::new());
        while let Some(entry) = entries.try_next().await? {
            match entry.event {
                Event::Created(first) => creation = Some(*first),
                event @ Event::Prepared(_) => prepared.push(event),
                Event::Job(Started) => break,
                _ => {}
            }
        }
        let creation = creation.ok_or_else(|| Error::Internal(format!("the log of {} has no creation", task.name)))?;
        let _pin = files.space(&task.name.atespace).lease(prepared.iter().flat_map(Event::snapshots));
        Ok(Self { creation, prepared, _pin })
    }
}
