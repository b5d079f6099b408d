//! Works out from a run's state what its host is started from.

use ax_core::event::{Event, Files, Preparation, Reason};
use ax_core::resource::{Condition, Kind, Name};
use ax_core::spec::{HOME, Profile, ROOT, WORKSPACE};
use ax_core::state::State;
use ax_host::{HostSpec, Provision};
use ax_snapshot::empty;

use crate::network::Grant;

const LIMITS_ENFORCED: &str = "LimitsEnforced";

pub(crate) struct Plan {
    pub(crate) host: HostSpec,
    pub(super) grant: Option<Grant>,
    /// Whether it is the run's own host, whose files are the run's and which has a metadata endpoint.
    pub(super) is_own: bool,
}

/// The volumes of a run's host, each with its latest snapshot.
pub(crate) fn volumes(state: &State) -> Files {
    // A conversation keeps `/tmp`, since its host can be replaced without notice. A Task restarts as after a reboot.
    let tmp = (state.summary.kind != Kind::Task).then_some("/tmp");
    let root = (!state.summary.profile().image.is_empty()).then_some(ROOT);
    let mut files = state.files.clone();
    for path in [WORKSPACE, HOME].into_iter().chain(tmp).chain(root) {
        files.entry(path.into()).or_insert_with(empty);
    }
    files
}

/// Where a run's commands start, unless its image says otherwise.
pub(crate) fn working_folder(state: &State) -> String {
    state.summary.spec.workspaces.first().map_or(WORKSPACE.into(), |binding| binding.effective_path())
}

impl Plan {
    pub(crate) fn of(name: &Name, state: &State) -> Self {
        let (summary, spec) = (&state.summary, &state.summary.spec);
        let has_no_files =
            spec.workspaces.is_empty() && state.first_files.get(WORKSPACE).is_none_or(|it| *it == empty());
        let host = HostSpec {
            hostname: name.name.clone(),
            atespace: name.atespace.clone(),
            profile: summary.profile(),
            files: volumes(state),
            lower_files: state.lower_files(),
            cwd: working_folder(state),
            starts_in_image: summary.kind.is_job() && has_no_files,
            image_digest: state.prepared.clone().filter(|digest| !digest.is_empty()),
            is_owners_image: match &summary.defaults {
                Some(lent) if spec.profile.image.is_empty() => lent.owners_image,
                _ => summary.private_network,
            },
            has_runner: !spec.profile.sandbox.runner.is_empty(),
            program: spec.command.first().cloned(),
            folders: state.folders.clone(),
            keeps_memory: false,
            memory: None,
        };
        Self { host, grant: Grant::of(summary), is_own: true }
    }

    /// Returns the plan for a Task's next attempt. Under replay, that starts from the files of the first attempt.
    pub(crate) fn of_attempt(name: &Name, state: &State) -> Self {
        let (mut plan, files) = (Self::of(name, state), state.files_to_start_on());
        let host = &mut plan.host;
        host.files.iter_mut().for_each(|(path, snapshot)| *snapshot = files.get(path).copied().unwrap_or_else(empty));
        // Memory is not kept for a replay or for a stage of a preparation, since both start over anyway.
        host.keeps_memory = name.kind == Kind::Task
            && !host.profile.sandbox.files_only
            && !state.replays()
            && state.summary.stage.is_none();
        host.memory = state.summary.memory;
        plan
    }

    /// Returns the plan for a copy of past files. Such a host has no network and no metadata endpoint.
    pub(crate) fn of_past(name: &Name, state: &State) -> Self {
        Self { host: HostSpec { has_runner: false, ..Self::of(name, state).host }, grant: None, is_own: false }
    }

    /// Returns the plan for a second host of the run. If `shares` is set, it gets a copy of the working folder's files.
    pub(crate) fn beside(self, mut profile: Profile, grant: Option<Grant>, shares: bool) -> Self {
        let mut host = self.host;
        profile.sandbox.runtime.clone_from(&host.profile.sandbox.runtime);
        let start = host.files.get(&host.cwd).copied().filter(|_| shares).unwrap_or_else(empty);
        host.lower_files.retain(|_, _| shares);
        Self { host: HostSpec { files: [(host.cwd.clone(), start)].into(), profile, ..host }, grant, is_own: false }
    }
}

/// Returns the event that logs a provision, or None if the log is up to date. The event pins the image's digest, so
/// that a moved tag cannot change a run that has started.
pub(crate) fn provision_event(provision: &Provision, state: &State) -> Option<Event> {
    let condition = match provision.unenforced.join("; ") {
        why if why.is_empty() => Condition::new(LIMITS_ENFORCED, true, "Enforced", ""),
        why => Condition::new(LIMITS_ENFORCED, false, Reason::LimitUnenforceable, why),
    };
    let logged = state.summary.status.conditions.iter().find(|logged| logged.kind == LIMITS_ENFORCED);
    let is_new = logged.map_or("", |logged| &logged.message) != condition.message;
    (is_new || provision.image_digest() != state.prepared.as_deref().unwrap_or_default()).then(|| {
        let (image, conditions) = (provision.image_digest().into(), Vec::from_iter(is_new.then_some(condition)));
        Event::Prepared(Box::new(Preparation {
            files: state.files.clone(),
            image,
            conditions,
            ..Preparation::default()
        }))
    })
}
