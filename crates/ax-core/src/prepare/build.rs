//! The steps of a build that need a sandbox. Each is a stage, so the log is the build's cache.

use super::StagePlan;
use crate::event::{Creation, Event, Files, Preparation, Stage, StageId};
use crate::id::{Atespace, RunId};
use crate::manifest::SnapshotSettings;
use crate::resource::{Kind, Tags};
use crate::spec::{Profile, TaskSpec};

/// Each step's Task has this label. A list shows these Tasks only if its selector names the label.
pub const BUILD_LABEL: &str = "ax.io/build";

#[derive(Debug, Clone)]
pub struct BuildStep {
    /// The hash of all that determines the step's result. The network's rules and the limits are not part of that.
    pub key: String,
    pub command: Vec<String>,
    pub profile: Profile,
    /// The only volumes that the step has.
    pub files: Files,
    pub folder: String,
    /// What the profile's image is pinned to.
    pub pin: String,
    pub by_owner: bool,
    pub tags: Tags,
}

/// The id that all build steps of an atespace belong to.
pub fn build_steps_of(atespace: &Atespace) -> RunId {
    let mut bytes = [0; 16];
    blake3::Hasher::new_derive_key(BUILD_LABEL).update(atespace.as_str().as_bytes()).finalize_xof().fill(&mut bytes);
    RunId(uuid::Uuid::from_bytes(bytes))
}

impl BuildStep {
    pub fn plan(self, atespace: &Atespace) -> StagePlan {
        let Self { key, command, mut profile, files, folder, pin, by_owner, mut tags } = self;
        // What the owner's step made may have come from a private network, so nobody else shares it.
        let key = blake3::hash(format!("{key} {by_owner}").as_bytes()).to_string();
        let name = format!("build.{}", &key[..16]);
        let id = StageId { workspace: build_steps_of(atespace), stage: Stage::Build, key };
        profile.budget.timeout.get_or_insert_with(|| Stage::Build.timeout().into());
        tags.labels.insert(BUILD_LABEL.into(), "step".into());
        let image_digest = pin.clone();
        let settings =
            SnapshotSettings { image_digest, owners_image: by_owner, working_folder: folder, ..Default::default() };
        let creation = Creation {
            files: files.clone(),
            by_owner,
            private_network: by_owner,
            stage: Some(id.clone()),
            snapshot: Some(settings),
            ..Creation::new(Kind::Task, tags, TaskSpec { command, profile, ..TaskSpec::default() })
        };
        let bound = Preparation { files, ..Preparation::default() };
        let events = [vec![Event::Created(Box::new(creation))], bound.events(&pin)].concat();
        let (activity, prompt) = ("the step".into(), String::new());
        StagePlan { kind: Kind::Task, name, id, activity, events, prompt, is_privileged: by_owner }
    }
}
