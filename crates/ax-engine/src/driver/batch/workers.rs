//! Chooses the worker that is offered each of a batch's Tasks first.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ax_core::batch::{Candidate, choose_worker};
use ax_store::ServerId;
use hashlink::LruCache;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::batches::Batches;
use crate::placement::{Answer, Question};

const REMEMBERED_IMAGES: usize = 1024;
/// A worker that takes longer to say whether it has an image is taken not to have it.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Workers {
    batches: Arc<Batches>,
    parallel: u32,
    /// How many of the batch's Tasks each worker has now, and has had in all.
    counts: Mutex<HashMap<Uuid, (u64, u64)>>,
    /// The workers that have each image, or are about to.
    images: Mutex<LruCache<String, HashSet<Uuid>>>,
}

/// A Task that counts as one of a worker's until this is dropped. It has no worker where there is only one server.
pub(super) struct Placed {
    workers: Arc<Workers>,
    pub(super) worker: Option<Uuid>,
}

impl Workers {
    pub(super) fn new(batches: Arc<Batches>, parallel: u32) -> Self {
        Self { batches, parallel, counts: Mutex::default(), images: LruCache::new(REMEMBERED_IMAGES).into() }
    }

    pub(super) fn count(self: &Arc<Self>, worker: Option<Uuid>) -> Placed {
        self.count_in(&mut self.counts.lock(), worker)
    }

    fn count_in(self: &Arc<Self>, counts: &mut HashMap<Uuid, (u64, u64)>, worker: Option<Uuid>) -> Placed {
        if let Some((running, placed)) = worker.map(|worker| counts.entry(worker).or_default()) {
            (*running, *placed) = (*running + 1, *placed + 1);
        }
        Placed { workers: self.clone(), worker }
    }

    /// Places an agent that needs `image`, or else a verifier, whose files are on the worker `of_agent`.
    pub(super) async fn place(self: &Arc<Self>, image: &str, of_agent: Option<Uuid>) -> Placed {
        let workers = self.batches.runs.placement.takers();
        if workers.iter().any(|(id, worker)| Some(id.0) == of_agent && !worker.is_full()) {
            return self.count(of_agent);
        }
        let has_choice = workers.len() > 1 && !image.is_empty();
        if has_choice && !self.images.lock().contains_key(image) {
            let asking = workers.iter().map(|(id, _)| self.if_it_has(*id, image));
            let found = futures::future::join_all(asking).await;
            let mut images = self.images.lock();
            let earlier = images.remove(image).unwrap_or_default();
            images.insert(image.into(), found.into_iter().flatten().chain(earlier).collect());
        }
        let (mut counts, mut images) = (self.counts.lock(), self.images.lock());
        let mut warm = images.get_mut(image);
        let candidates = Vec::from_iter(workers.iter().map(|(id, worker)| {
            let (running, placed) = counts.get(&id.0).copied().unwrap_or_default();
            let is_warm = warm.as_ref().is_some_and(|warm| warm.contains(&id.0));
            Candidate { slots: worker.capacity.tasks, is_full: worker.is_full(), running, placed, is_warm }
        }));
        let worker = choose_worker(&candidates, self.parallel).map(|index| workers[index].0.0);
        warm.iter_mut().for_each(|warm| warm.extend(worker));
        self.count_in(&mut counts, worker)
    }

    async fn if_it_has(&self, worker: ServerId, image: &str) -> Option<Uuid> {
        let question = Question::HasImage { image: image.into() };
        let placement = &self.batches.runs.placement;
        let answer = match placement.is_me(worker) {
            true => self.batches.answer(question).await,
            false => tokio::time::timeout(PATIENCE, placement.ask(worker, &question)).await.ok()?,
        };
        matches!(answer, Ok(Answer::HasImage(true))).then_some(worker.0)
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        if let Some(worker) = self.worker {
            self.workers.counts.lock().entry(worker).and_modify(|(running, _)| *running -= 1);
        }
    }
}
