//! Works out from a run's state what its host is started from.

use std::path::Path;

use ax_core::batch::{INPUT_FILE, input_file};
use ax_core::event::{Event, Files, Preparation, Reason};
use ax_core::resource::{Condition, Kind, Name};
use ax_core::spec::{HOME, Profile, ROOT, TMP, WORKSPACE};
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
    if state.summary.is_build_step() {
        return state.files.clone();
    }
    let tmp = has_own_tmp(state).then_some(TMP);
    let root = state.summary.profile().has_own_root().then_some(ROOT);
    // Users have their homes in `/`.
    let home = (!state.has_users()).then_some(HOME);
    let workspace = state.system.as_ref().is_none_or(|system| !system.has_own_workspace).then_some(WORKSPACE);
    let mut files = state.files.clone();
    for path in [workspace, home, tmp, root].into_iter().flatten() {
        files.entry(path.into()).or_insert_with(empty);
    }
    files
}

/// Whether `/tmp` is a volume even where the run's files do not have it yet.
fn has_own_tmp(state: &State) -> bool {
    let (summary, profile) = (&state.summary, state.summary.profile());
    // A Task sees the `/tmp` of its image, and its changes there are among those to the root. A volume would hide them
    // from a run that starts from its Snapshot.
    if !profile.image.is_empty() && (summary.kind == Kind::Task || state.snapshot.is_some()) {
        return false;
    }
    // Nobody gets the `/tmp` of a preparation's stage, and a clone may put a whole repository there.
    let is_stage = summary.kind == Kind::Task && summary.stage.is_some();
    let is_mounted = summary.kind.is_job() && profile.mounts.iter().any(|mount| mount.path == Path::new(TMP));
    !is_stage && !is_mounted
}

/// Where a run's commands start, unless its image says otherwise.
pub(crate) fn working_folder(state: &State) -> String {
    let inherited = state.snapshot.as_ref().map(|snapshot| snapshot.working_folder.clone()).filter(|it| !it.is_empty());
    let bound = state.summary.spec.workspaces.first().map(|binding| binding.effective_path());
    bound.or(inherited).unwrap_or_else(|| WORKSPACE.into())
}

fn starts_in_image(state: &State) -> bool {
    let has_no_files = || state.first_files.get(WORKSPACE).is_none_or(|it| *it == empty());
    let leaves_folder_to_image = match &state.snapshot {
        Some(snapshot) => snapshot.working_folder.is_empty(),
        None => state.summary.spec.workspaces.is_empty() && has_no_files(),
    };
    state.summary.kind.is_job() && leaves_folder_to_image
}

/// Where a run's commands start, also if its image decides that.
pub(crate) fn start_folder(state: &State) -> String {
    let of_image = state.system.as_ref().map(|system| system.working_dir.clone());
    of_image.filter(|folder| !folder.is_empty() && starts_in_image(state)).unwrap_or_else(|| working_folder(state))
}

impl Plan {
    pub(crate) fn of(name: &Name, state: &State) -> Self {
        let (summary, spec) = (&state.summary, &state.summary.spec);
        let host = HostSpec {
            hostname: name.name.clone(),
            atespace: name.atespace.clone(),
            profile: summary.profile(),
            files: volumes(state),
            starting_files: state.starting_files(),
            cwd: working_folder(state),
            starts_in_image: starts_in_image(state),
            image_digest: state.prepared.clone().filter(|digest| !digest.is_empty()),
            is_owners_image: match (&state.snapshot, &summary.defaults) {
                (Some(snapshot), _) => snapshot.owners_image,
                (_, Some(lent)) if spec.profile.image.is_empty() => lent.owners_image,
                _ => summary.private_network,
            },
            uses_image_user: state.uses_image_user,
            system: state.system.clone(),
            is_workspace_given: state.files.contains_key(WORKSPACE),
            is_home_a_workspace: working_folder(state) == HOME
                || spec.workspaces.iter().any(|binding| binding.effective_path() == HOME),
            has_runner: !spec.profile.sandbox.runner.is_empty(),
            program: spec.command.first().cloned(),
            folders: state.folders.clone(),
            texts: Vec::from_iter(
                input_file(&spec.profile, &state.long_input).map(|input| (INPUT_FILE.into(), input.into())),
            ),
            // What a step leaves in its trust stores would be in the image, and only a Gateway's rules end TLS.
            keeps_trust_stores: summary.is_build_step() && spec.profile.gateway.is_none(),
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
        host.files.extend(files.get(HOME).map(|copies| (HOME.into(), *copies)));
        // Memory is not kept for a replay, a stage of a preparation or a verifier, since those start over anyway.
        let starts_over = state.replays() || state.summary.stage.is_some() || state.summary.is_verifier();
        host.keeps_memory = !host.profile.sandbox.files_only && !starts_over;
        host.memory = state.summary.memory;
        // Earlier versions stored `/tmp` with a Task's memory, and not among its files.
        if let Some(memory) = host.memory.as_mut().filter(|memory| memory.tmp != empty()) {
            host.files.insert(TMP.into(), std::mem::replace(&mut memory.tmp, empty()));
        }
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
        host.is_workspace_given = true;
        host.starting_files.retain(|_, _| shares);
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
    let is_same_image = provision.image_digest() == state.prepared.as_deref().unwrap_or_default();
    (is_new || !is_same_image || provision.system != state.system).then(|| {
        let (image, conditions) = (provision.image_digest().into(), Vec::from_iter(is_new.then_some(condition)));
        let (entrypoint, cmd) = provision.image_command();
        Event::Prepared(Box::new(Preparation {
            files: state.files.clone(),
            image,
            entrypoint,
            cmd,
            system: provision.system.clone(),
            conditions,
            ..Preparation::default()
        }))
    })
}
