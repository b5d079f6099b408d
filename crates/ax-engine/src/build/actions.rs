//! The instructions that change a stage's files: WORKDIR, COPY, ADD and RUN.

use std::path::PathBuf;

use ax_build::{Copy, Input, MountKind, Mounted, Origin, Run};
use ax_core::event::Files;
use ax_core::prepare::BuildStep;
use ax_core::resource::Tags;
use ax_core::spec::{Profile, ROOT};
use ax_snapshot::empty;

use super::stage::{Built, key_of};
use super::steps::cache_annotation;
use super::{Build, Step, Stopped, Update};
use crate::caller::Caller;

impl Build<'_> {
    pub(super) async fn make_folder(&self, built: &mut Built, path: PathBuf, owner: String) -> Result<(), Stopped> {
        let (root, key) = (built.root(), key_of(&[&built.key, &path.to_string_lossy(), &owner]));
        let changes = self.edit(move |editor| editor.make_folder(&root, &path, &owner)).await?;
        if changes != built.changes {
            (built.changes, built.key) = (changes, key);
        }
        Ok(())
    }

    pub(super) async fn copy(&mut self, built: &mut Built, copy: Copy, step: Step) -> Result<(), Stopped> {
        let source = self.source(&copy.from).await?;
        self.tell(Update::Step(step)).await;
        let mut inputs = Vec::new();
        for origin in copy.sources.clone() {
            inputs.push(match origin {
                Origin::Path(pattern) => Input::Path { root: source.clone(), pattern },
                Origin::Text { name, text } => Input::Text { name, text },
                Origin::Url { url, sha256 } => self.download(&url, sha256).await?,
                Origin::Git(repository) => self.clone_repository(repository).await?,
            });
        }
        let root = built.root();
        let (changes, digest) = self.edit(move |editor| editor.copy(&root, &copy, inputs)).await?;
        (built.changes, built.key) = (changes, key_of(&[&built.key, &digest]));
        Ok(())
    }

    pub(super) async fn run(&mut self, built: &mut Built, run: Run, step: Step) -> Result<(), Stopped> {
        // The base image or an earlier step may have removed the folder.
        self.make_folder(built, run.folder.clone(), String::new()).await?;
        let (mut files, mut tags) = (Files::new(), Tags::default());
        let mut key =
            key_of(&[&built.key, &serde_json::json!([run.argv, run.env, run.user, run.has_network]).to_string()]);
        let (mut start, mut borrowed) = (built.clone(), Vec::new());
        for mount in run.mounts {
            let (root, target) = (start.root(), mount.target.clone());
            let (input, from) = match mount.kind {
                MountKind::Bind { from, source } => {
                    (Input::Path { root: self.source(&from).await?, pattern: source }, from)
                }
                MountKind::Program(text) => (Input::Text { name: String::new(), text }, String::new()),
                kind => {
                    let path: String =
                        self.edit(move |editor| Ok(editor.0.resolve(&root, &target)?)).await?.to_string_lossy().into();
                    let mut first = empty();
                    if let MountKind::Cache { id, mode, owner } = kind {
                        let space = self.all.files.space(&self.request.atespace);
                        first = self.edit(move |_| Ok(space.empty_folder(mode, owner)?)).await?;
                        // As in Docker, mounts that differ in their mode or their owner share no cache.
                        tags.annotations.insert(cache_annotation(&format!("{id} {first}")), path.clone());
                    }
                    key = key_of(&[&key, &path, &first.to_string()]);
                    files.insert(path, first);
                    continue;
                }
            };
            let (path, mounted, digest) = self.edit(move |editor| editor.mount(&root, &target, input, &from)).await?;
            key = key_of(&[&key, &path.to_string_lossy(), &digest]);
            match mounted {
                Mounted::Volume(snapshot) => drop(files.insert(path.to_string_lossy().into(), snapshot)),
                Mounted::InRoot(changes) => {
                    start.changes = changes;
                    borrowed.push(path);
                }
            }
        }
        files.insert(ROOT.into(), start.changes);
        let mut profile =
            Profile { image: built.reference.clone(), user: run.user, ..self.request.spec.profile.clone() };
        profile.set_variables(run.env);
        if !run.has_network {
            (profile.allow, profile.gateway) = Default::default();
        }
        let folder: String = run.folder.to_string_lossy().into();
        let (key, pin, by_owner) = (key_of(&[&key, &folder]), built.base.digest.clone(), self.caller == Caller::Owner);
        let task = BuildStep { key, command: run.argv, profile, files, folder, pin, by_owner, tags };
        let report = self.perform(task, Some(step), !self.uses_cache).await?;

        let of_root = |files: &Files| files.get(ROOT).copied().unwrap_or_else(empty);
        let (before, at_start, at_end) = (
            built.root(),
            of_root(report.files_at_start.as_ref().unwrap_or(&report.given_files)),
            of_root(&report.files),
        );
        let given = of_root(&report.given_files);
        built.changes =
            self.edit(move |editor| editor.work_of_step(&before, [given, at_start, at_end], &borrowed)).await?;
        built.key = key_of(&[&built.base.digest, &at_end.to_string()]);
        built.milestones.push(built.changes);
        Ok(())
    }
}
