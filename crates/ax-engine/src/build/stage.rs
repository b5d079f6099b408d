//! Builds a stage, and first the stages that it reads. The others are not built.

use ax_build::{Action, Line, Settings};
use ax_core::id::SnapshotId;
use ax_core::spec::anchor_image;
use ax_image::Image;
use ax_snapshot::Root;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Build, Step, Stopped, Update};
use crate::caller::Caller;
use crate::error::Error;

/// A stage, as far as it is built.
#[derive(Clone)]
pub(super) struct Built {
    pub(super) reference: String,
    pub(super) base: Image,
    pub(super) settings: Settings,
    /// All that the stage has changed in its base.
    pub(super) changes: SnapshotId,
    /// The changes as they were after each RUN, which is where the image's layers end.
    pub(super) milestones: Vec<SnapshotId>,
    /// Stands for the files in the keys of steps. Unlike `changes`, it ignores the times of files that were copied.
    pub(super) key: String,
}

impl Built {
    pub(super) fn root(&self) -> Root {
        Root { layers: self.base.layers.clone(), changes: self.changes }
    }
}

pub(super) fn key_of(parts: &[&str]) -> String {
    blake3::hash(serde_json::json!(parts).to_string().as_bytes()).to_string()
}

impl Build<'_> {
    pub(super) fn stage(&mut self, index: usize) -> BoxFuture<'_, Result<Built, Stopped>> {
        async move {
            if let Some(begun) = self.stages.get(&index) {
                return begun.clone().ok_or_else(|| Stopped::because("its stages depend on each other in a circle"));
            }
            self.stages.insert(index, None);
            let built = self.build_stage(index).await?;
            self.stages.insert(index, Some(built.clone()));
            Ok(built)
        }
        .boxed()
    }

    async fn build_stage(&mut self, index: usize) -> Result<Built, Stopped> {
        let (file, stage) = (self.file, &self.file.stages[index]);
        let (from, mut step) = (&stage.from, Step { number: 1, count: stage.lines.len() + 1, ..Step::default() });
        if file.stages.len() > 1 {
            step.stage = if stage.name.is_empty() { format!("stage-{index}") } else { stage.name.clone() };
        }
        let reference = self.arguments.base(&from.instruction).map_err(|error| error.at(from.number))?;
        let earlier = match file.stage(&reference).filter(|earlier| *earlier < index) {
            Some(earlier) => Some(self.stage(earlier).await.map_err(|stopped| stopped.at(from.number))?),
            None => None,
        };
        self.tell(Update::Step(Step { line: from.number, instruction: from.text.clone(), ..step.clone() })).await;
        let mut built = match earlier {
            Some(earlier) => earlier,
            None => self.pull(&reference).await.map_err(|stopped| stopped.at(from.number))?,
        };
        let triggers = built.settings.begin(from.number)?;
        step.count += triggers.len();
        for line in triggers.iter().chain(&stage.lines) {
            step.number += 1;
            self.uses_cache &= self.request.uncached_from != Some(line.number);
            let step = Step { line: line.number, instruction: line.text.clone(), ..step.clone() };
            self.follow(&mut built, line, step).await.map_err(|stopped| stopped.at(line.number))?;
        }
        Ok(built)
    }

    async fn follow(&mut self, built: &mut Built, line: &Line, step: Step) -> Result<(), Stopped> {
        match built.settings.apply(&line.instruction, &self.arguments)? {
            None => self.tell(Update::Step(step)).await,
            Some(Action::MakeFolder { path, owner }) => {
                self.tell(Update::Step(step)).await;
                self.make_folder(built, path, owner).await?;
            }
            Some(Action::Copy(copy)) => self.copy(built, copy, step).await?,
            Some(Action::Run(run)) => self.run(built, run, step).await?,
        }
        Ok(())
    }

    /// Returns the files that a `from` names: a stage's, an image's or, if it is empty, the context's.
    pub(super) async fn source(&mut self, from: &str) -> Result<Root, Stopped> {
        let built = match from.parse::<usize>().ok().or_else(|| self.file.stage(from)) {
            _ if from.is_empty() => return Ok(Root::of_files(self.request.context.unwrap_or_else(ax_snapshot::empty))),
            Some(index) if index < self.file.stages.len() => self.stage(index).await?,
            Some(index) => return Err(Stopped::because(format!("there is no stage {index}; the first is 0"))),
            None => self.pull(from).await?,
        };
        Ok(built.root())
    }

    async fn pull(&mut self, reference: &str) -> Result<Built, Stopped> {
        let reference = anchor_image(reference, &self.request.folder);
        if let Some(known) = self.pulled.get(&reference) {
            return Ok(known.clone());
        }
        let updates = self.updates.clone();
        let tell = move |line| drop(updates.try_send(Update::Note(line)));
        let pulling =
            self.all.images.pull(&self.request.atespace, &reference, None, self.caller == Caller::Owner, tell);
        let base = pulling.await.map_err(|error| match error {
            Error::Stopping | Error::Io(_) | Error::DiskFull(_) => Stopped::Error(error),
            error => Stopped::because(error),
        })?;
        let (settings, key) = (Settings::of_image(&base.config), base.digest.clone());
        let changes = ax_snapshot::empty();
        let built = Built { reference: reference.clone(), base, settings, changes, milestones: Vec::new(), key };
        self.pulled.insert(reference, built.clone());
        Ok(built)
    }
}
