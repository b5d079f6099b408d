//! What the driver of a batch and the requests about one both need: its cases, its Tasks and its results.

mod cases;
mod results;
pub(crate) mod verifier;

use std::sync::Arc;

use ax_core::batch;
use ax_core::event::Reason;
use ax_core::resource::Name;
use ax_core::summary::VERIFIER_LABEL;
use ax_host::FileStore;
use ax_store::Record;

pub(crate) use self::cases::CaseWriter;
pub use self::cases::Cases;
use crate::budget::Budgets;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::images::Catalog;
use crate::placement::{Answer, Question};
use crate::run::Runs;

pub struct Batches {
    pub(crate) runs: Arc<Runs>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) images: Arc<Catalog>,
}

impl Batches {
    /// Answers another server of the cluster.
    pub async fn answer(&self, question: Question) -> Result<Answer> {
        Ok(match question {
            Question::HasImage { image } => {
                Answer::HasImage(self.images.cache.references().contains(&ax_image::familiar(&image)))
            }
            Question::Draw { batch, draw } => match self.budgets.answer_draw(&self.runs, batch, &draw).await {
                Err(Error::Held(_)) => return Err(Error::Unavailable("the batch has moved".into())),
                admission => Answer::Drawn(admission?),
            },
        })
    }
}

/// Finds the Task of `batch` that has this name. One that was imported belongs to no run, and is known by its label.
/// Fails with [`Error::Exists`] if any other Task has the name.
pub(crate) async fn find_task(runs: &Runs, batch: &Record, name: String) -> Result<Option<Record>> {
    let Some(task) = runs.store.find(&Name { name, ..batch.name.clone() }).await? else { return Ok(None) };
    let (summary, status) = (&task.summary, &task.summary.status);
    let is_labelled =
        [batch::LABEL, VERIFIER_LABEL].iter().any(|key| summary.tags.labels.get(*key) == Some(&batch.name.name));
    let is_imported = is_labelled
        && summary.draws_on.is_none()
        && (status.phase.is_ended() || status.reason == Some(Reason::Imported));
    if !is_imported && summary.draws_on != Some(batch.id) {
        return Err(Error::Exists(format!("{} exists and is no part of the batch; delete it", task.name)));
    }
    let may_touch = Caller::owner_if(batch.summary.by_owner).may_touch(&task);
    may_touch.map_err(|why| Error::Exists(format!("{}: {why}", task.name))).map(|()| Some(task))
}
