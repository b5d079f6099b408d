//! Child Tasks: what one may be given, and the events that begin its log.

use std::time::Duration;

use serde_json::{Value, json};

use crate::Timestamp;
use crate::event::JobEvent::ModelChosen;
use crate::event::{Creation, Event, Files, Parent, Preparation, WorkspaceDefaults};
use crate::id::RunId;
use crate::manifest::SnapshotSettings;
use crate::quantity::{Quantity, Span};
use crate::resource::{Kind, Name, Tags};
use crate::spec::{Budget, Limits, TaskSpec};
use crate::state::State;
use crate::summary::{Phase, Summary};

/// The keys that a child's spec may set, because they grant nothing or are checked against the parent's. A key that is
/// in neither this list nor [`INHERITED`] is refused, so children cannot use a new key until it is added here.
const OWN: [&str; 14] = [
    "command",
    "env",
    "config",
    "goal",
    "retry",
    "recovery",
    "idle",
    "resources",
    "mounts",
    "gateway",
    "allow",
    "model",
    "budget",
    "debug",
];
/// The keys that a child takes from its parent. Another value would make the server fetch or run something that the
/// parent was not given.
const INHERITED: [&str; 5] = ["image", "user", "snapshot", "workspaces", "sandbox"];

/// A Task's request to create a child.
pub struct ChildRequest {
    /// The child's name, which is unique among the Task's children.
    pub name: String,
    pub spec: TaskSpec,
    /// Whether the child starts on a copy of the Task's files.
    pub copies_files: bool,
}

impl ChildRequest {
    /// Equal requests have equal digests, so a restarted Task finds the child that it created before.
    pub fn digest(&self) -> String {
        let mut request = json!([self.spec, self.copies_files]);
        request.sort_all_objects();
        blake3::hash(request.to_string().as_bytes()).to_string()
    }
}

/// The atespace-wide name of the child that a Task calls `name`. The hash keeps a Task from choosing another run's
/// name. Each occurrence of a scheduled Task has children of its own, and any other Task's `occurrence` is 0.
pub fn full_name(parent: &Name, id: RunId, occurrence: u64, name: &str) -> Name {
    let scope = if occurrence == 0 { id.to_string() } else { format!("{id}#{occurrence}") };
    let hash = blake3::hash(format!("{scope}/{name}").as_bytes()).to_hex();
    let readable = format!("{:.30}-{name}", parent.name);
    Name { name: format!("{readable:.52}-{}", &hash[..10]), ..parent.clone() }
}

impl Summary {
    /// The Task that this run is a child of.
    pub fn parent_task(&self) -> Option<&Parent> {
        self.parent.as_ref().filter(|parent| !parent.task.is_empty())
    }

    /// Whether this is a child of `parent`'s latest occurrence, or of a `parent` that has no schedule.
    pub fn is_current_child_of(&self, parent: &Self) -> bool {
        self.parent.as_ref().is_some_and(|own| own.occurrence == parent.occurrence_number())
    }
}

impl State {
    pub fn is_at_work(&self) -> bool {
        self.summary.status.phase == Phase::Running && !self.must_stop()
    }

    /// Checks that this Task may create a child with the spec `asked`. Network rules are checked elsewhere, because
    /// that needs the Gateways.
    pub fn check_child(&self, asked: &TaskSpec, max_depth: u32) -> Result<(), String> {
        if self.summary.parent.as_ref().map_or(0, |parent| parent.depth) >= max_depth {
            return Err(format!("Tasks may nest to a depth of {max_depth}, which registry.max_depth in ax.yaml sets"));
        }
        let own = TaskSpec { profile: self.summary.profile(), ..self.summary.spec.clone() };
        let (own_keys, asked_keys) = (json!(own), json!(asked));
        for (key, value) in asked_keys.as_object().into_iter().flatten() {
            if INHERITED.contains(&key.as_str()) && own_keys.get(key).unwrap_or(&Value::Null) != value {
                return Err(format!("spec.{key}: a child has that of its parent; leave it out"));
            } else if !INHERITED.contains(&key.as_str()) && !OWN.contains(&key.as_str()) {
                return Err(format!("spec.{key}: a child cannot have it; leave it out"));
            }
        }
        let (ours, theirs) = (&own.profile, &asked.profile);
        let is_shown = |path: &std::path::Path| ours.mounts.iter().any(|mount| mount.path == path);
        let beyond = [
            ("mounts", !theirs.mounts.iter().all(|mount| is_shown(&mount.path))),
            ("model", theirs.model.is_some() && theirs.model != ours.model),
            ("debug", asked.debug && !own.debug),
            ("budget", exceeds_budget(&theirs.budget, &ours.budget)),
            ("resources", exceeds_limits(&as_limits(asked), &ours.resources.limits)),
        ];
        if let Some((key, _)) = beyond.into_iter().find(|(_, is_beyond)| *is_beyond) {
            let has = own_keys.get(key).map_or("none".into(), Value::to_string);
            return Err(format!("spec.{key}: a child gets no more than its parent, which has {has}"));
        }
        if self.recording().is_some_and(|recording| recording.source().is_some()) && theirs.has_network() {
            return Err("its parent runs against a recording, so it gets no network".into());
        }
        Ok(())
    }

    /// The first events of a child that passed [`Self::check_child`]. The child reuses this Task's preparation, and
    /// resolves nothing again. `files` are this Task's current files.
    pub fn child_events(
        &self,
        own: &Name,
        id: RunId,
        request: &ChildRequest,
        files: Files,
        now: Timestamp,
    ) -> Vec<Event> {
        let summary = &self.summary;
        let mut spec = request.spec.clone();
        let (files, has_files) = match (request.copies_files, spec.profile.snapshot.is_empty()) {
            // The child's command starts anew, and must not meet the temporary files of its parent's.
            (true, _) => (self.with_first_tmp(files), true),
            (false, false) => (self.given_files.clone(), true),
            (false, true) => (files, false),
        };
        let snapshot = self.snapshot.clone().map(|snapshot| SnapshotSettings {
            working_folder: if has_files { snapshot.working_folder } else { String::new() },
            ..snapshot
        });
        (spec.profile.image, spec.profile.sandbox) =
            (summary.spec.profile.image.clone(), summary.spec.profile.sandbox.clone());
        spec.profile.user.clone_from(&summary.spec.profile.user);
        spec.workspaces = if request.copies_files { summary.spec.workspaces.clone() } else { Vec::new() };
        let (limits, ours) = (&mut spec.profile.resources.limits, summary.resources().limits.clone());
        *limits = Limits {
            cpu: limits.cpu.take().or(ours.cpu),
            memory: limits.memory.take().or(ours.memory),
            pids: limits.pids.take().or(ours.pids),
            disk: limits.disk.take().or(ours.disk),
        };
        // A parent that is suspended does not end at its deadline, so the child keeps to it by itself.
        let left = summary.deadline().map(|deadline| deadline.duration_since(now).as_secs().max(0).unsigned_abs());
        let timeouts = [spec.profile.budget.timeout.take(), left.map(|left| Duration::from_secs(left + 1).into())];
        spec.profile.budget.timeout = timeouts.into_iter().flatten().min_by_key(Span::duration);

        let mut lineage = summary.parent_task().map_or_else(|| vec![own.name.clone()], |parent| parent.lineage.clone());
        lineage.push(request.name.clone());
        let depth = summary.parent.as_ref().map_or(0, |parent| parent.depth) + 1;
        let (task, conversation) = (own.name.clone(), String::new());
        let bound = Preparation {
            files: files.clone(),
            bound: true,
            defaults: summary
                .defaults
                .clone()
                .map(|defaults| WorkspaceDefaults { resources: spec.profile.resources.clone(), ..defaults }),
            names_host: summary.granted || summary.spec.profile.host_key().is_some(),
            workspaces: if request.copies_files { self.workspaces.clone() } else { Vec::new() },
            ..Preparation::default()
        };
        let image = self.prepared.clone().filter(|digest| !digest.is_empty());
        let pinned = image.map(|image| Preparation { files: files.clone(), image, ..Preparation::default() });
        let model = self.model.clone().filter(|_| spec.profile.model.is_some());
        let creation = Creation {
            // The child's overlays use the same lower layers as its parent's, so nothing has to be unpacked for it.
            files: self.first_files.clone().into_iter().filter(|(path, _)| files.contains_key(path)).collect(),
            folder: if request.copies_files { self.folders.given().into() } else { String::new() },
            by_owner: summary.by_owner,
            private_network: summary.private_network,
            parent: Some(Parent {
                run: id,
                conversation,
                task,
                lineage,
                depth,
                delegated: false,
                occurrence: summary.occurrence_number(),
                trace: Some(self.trace_context(id)),
            }),
            draws_on: Some(id),
            snapshot,
            uses_image_user: self.uses_image_user,
            idempotency_key: request.digest(),
            ..Creation::new(Kind::Task, Tags::default(), spec)
        };
        let mut events = vec![Event::Created(Box::new(creation))];
        events.extend([bound].into_iter().chain(pinned).map(|preparation| Event::Prepared(Box::new(preparation))));
        events.extend(model.map(|settings| Event::Job(ModelChosen(Box::new(settings)))));
        events
    }
}

fn exceeds<T: PartialOrd>(theirs: Option<T>, ours: Option<T>) -> bool {
    theirs.zip(ours).is_some_and(|(theirs, ours)| theirs > ours)
}

fn exceeds_budget(theirs: &Budget, ours: &Budget) -> bool {
    let time = |budget: &Budget| budget.timeout.as_ref().map(Span::duration);
    exceeds(theirs.tokens, ours.tokens)
        || exceeds(theirs.model_calls, ours.model_calls)
        || exceeds(theirs.cost_usd, ours.cost_usd)
        || exceeds(time(theirs), time(ours))
}

/// A resource request counts as the limit where none is set, because it must fit under the inherited limit.
fn as_limits(spec: &TaskSpec) -> Limits {
    let (requests, limits) = (spec.profile.resources.requests.clone(), spec.profile.resources.limits.clone());
    Limits { cpu: limits.cpu.or(requests.cpu), memory: limits.memory.or(requests.memory), ..limits }
}

fn exceeds_limits(theirs: &Limits, ours: &Limits) -> bool {
    let amounts = |limits: &Limits| {
        [&limits.cpu, &limits.memory, &limits.pids, &limits.disk].map(|limit| limit.as_ref().map(Quantity::millis))
    };
    amounts(theirs).into_iter().zip(amounts(ours)).any(|(theirs, ours)| exceeds(theirs, ours))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::JobEvent::{ChildrenEnded, Ended, Started};
    use crate::event::TaskEvent::ChildCreated;
    use crate::event::{Entry, Outcome};
    use crate::id::{Seq, check_label};
    use crate::job::Action;

    const ID: RunId = RunId(uuid::Uuid::nil());
    const START: Timestamp = Timestamp::UNIX_EPOCH;

    fn name(name: &str) -> Name {
        Name { atespace: Default::default(), kind: Kind::Task, name: name.into() }
    }

    fn log(state: &mut State, event: Event) {
        state.apply(&Entry { seq: Seq(2), time: START, by: None, event });
    }

    fn running(spec: Value) -> State {
        let creation = Creation::new(Kind::Task, Tags::default(), serde_json::from_value(spec).unwrap());
        let mut state = State::new(&creation, START);
        log(&mut state, Event::Job(Started));
        state
    }

    #[test]
    fn what_the_parent_lacks_is_refused_by_its_key() {
        let parent = running(json!({
            "image": "a", "mounts": [{"path": "/opt"}], "model": {"name": "m"}, "budget": {"tokens": 10},
            "resources": {"limits": {"memory": "1Gi"}},
        }));
        let check = |spec: &Value| parent.check_child(&serde_json::from_value(spec.clone()).unwrap(), 8);
        assert_eq!(check(&json!(parent.summary.spec)), Ok(()));
        for (key, value) in [
            ("image", json!("b")),
            ("snapshot", json!("s")),
            ("workspaces", json!([{"name": "w"}])),
            ("mounts", json!([{"path": "/opt/link"}])),
            ("copies", json!([{"path": "/opt", "to": "/opt"}])),
            ("model", json!({"name": "other"})),
            ("budget", json!({"tokens": 11})),
            ("resources", json!({"limits": {"memory": "2Gi"}})),
            ("resources", json!({"requests": {"memory": "2Gi"}})),
            ("notify", json!({"url": "https://a.test"})),
            ("debug", json!(true)),
            ("suspend", json!(true)),
        ] {
            assert!(check(&json!({key: value})).unwrap_err().starts_with(&format!("spec.{key}:")), "{key}");
        }
    }

    #[test]
    fn a_child_has_its_parents_image_limits_and_remaining_time() {
        let parent =
            running(json!({"image": "a", "budget": {"timeout": "1m"}, "resources": {"limits": {"pids": "9"}}}));
        let request = ChildRequest { name: "c".into(), spec: TaskSpec::default(), copies_files: true };
        let events = parent.child_events(&name("p"), ID, &request, Files::new(), START + Duration::from_millis(50_500));
        let Event::Created(creation) = &events[0] else { panic!("{events:?}") };
        let expected = json!({"image": "a", "resources": {"limits": {"pids": "9"}}, "budget": {"timeout": "10s"}});
        assert_eq!(json!(creation.spec), expected);
    }

    #[test]
    fn a_task_that_ends_is_not_at_rest_until_its_children_are() {
        let mut parent = running(json!({}));
        log(&mut parent, Event::Task(ChildCreated { name: "c".into(), task: "p-c".into(), run: ID }));
        log(&mut parent, Event::Job(Ended(Outcome::default())));
        assert_eq!(parent.summary.need, crate::summary::Need::Driver);
        assert_eq!(parent.task().unwrap().next(&parent.summary, START), Action::EndChildren);
        log(&mut parent, Event::Job(ChildrenEnded));
        assert_eq!(parent.task().unwrap().next(&parent.summary, START), Action::Idle);
    }

    #[test]
    fn long_names_stay_valid_and_apart() {
        let [one, other] = ["a", "b"].map(|end| full_name(&name(&"p".repeat(63)), ID, 0, &("c".repeat(62) + end)).name);
        assert!(one != other && check_label("name", &one).is_ok(), "{one}");
    }
}
