//! A batch's cases, and the Tasks that are made from them.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::LABEL;
use crate::event::{Attempt, Creation, Event, HiddenCopy, Verifier};
use crate::id::{RunId, SnapshotId};
use crate::message::is_default;
use crate::resource::Tags;
use crate::selector::Labels;
use crate::spec::{Budget, Profile, Recovery, TaskSpec};
use crate::summary::{Summary, VERIFIER_LABEL};

/// The limit on cases times attempts.
pub const MOST_ATTEMPTS: u64 = 1_000_000;
/// The longest input that `AX_INPUT` holds. Linux takes 128 KiB for a variable and its name.
pub const LONGEST_INPUT: usize = 120 << 10;
pub const LONGEST_RECORD: usize = 4 << 20;
/// Where a sandbox has its input, however long that is.
pub const INPUT_FILE: &str = "/etc/ax/input";
/// A volume that each verifier gets empty.
pub const REWARD_FOLDER: &str = "/logs/verifier";
pub const REWARD_FILE: &str = "reward.txt";

const INPUT: &str = "AX_INPUT";
const INPUT_FILE_VARIABLE: &str = "AX_INPUT_FILE";

/// A case as a client submits it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewCase {
    /// Its line in the user's file, for errors.
    #[serde(skip_serializing_if = "is_default")]
    pub line: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<String>,
    /// What the agent gets.
    pub input: String,
    /// What the verifier gets, if that is more.
    #[serde(skip_serializing_if = "is_default")]
    pub record: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: Option<Box<OwnSandbox>>,
    #[serde(skip_serializing_if = "is_default")]
    pub hidden: Vec<HiddenCopy>,
}

/// What a case has in place of the batch's own spec, labels and files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OwnSandbox {
    pub spec: TaskSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: Option<SnapshotId>,
    #[serde(skip_serializing_if = "is_default")]
    pub folder: String,
}

/// A case as its batch keeps it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Case {
    /// Its place when it was first submitted. A case that has an id keeps its index when the file is reordered.
    pub index: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<String>,
    pub input: String,
    #[serde(skip_serializing_if = "is_default")]
    pub record: Option<String>,
    /// Takes the place of the template's.
    #[serde(skip_serializing_if = "is_default")]
    pub creation: Option<Box<Creation>>,
    #[serde(skip_serializing_if = "is_default")]
    pub hidden: Vec<HiddenCopy>,
}

/// What a batch's attempts are made from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub creation: Creation,
    /// The events that choose the model or the recording.
    pub chosen: Vec<Event>,
}

/// One attempt at one case.
#[derive(Debug, Clone, Copy)]
pub struct Slot<'a> {
    pub batch: &'a str,
    pub case: &'a Case,
    /// From 1.
    pub number: u32,
}

pub fn check_size(cases: u64, attempts: u32) -> Result<(), String> {
    match cases.saturating_mul(attempts.into()) {
        0 => Err("there are no cases".into()),
        1..=MOST_ATTEMPTS => Ok(()),
        _ => Err(format!("a batch has at most {MOST_ATTEMPTS} attempts, over all its cases; split it")),
    }
}

/// Checks a case that is a line of text.
pub fn check_line(line: &str) -> Result<(), String> {
    if line.len() <= LONGEST_INPUT && !line.contains('\0') {
        return Ok(());
    }
    let most = LONGEST_INPUT >> 10;
    Err(format!("it is over {most} KiB or has a NUL, so {INPUT} cannot hold it; make it a field in a .jsonl file"))
}

/// The name under which a Task is kept when another takes its place. Only the start is cut to fit a label's length.
pub fn superseded_name(task: &str, count: usize) -> String {
    let (start, end) = task.rsplit_once('-').unwrap_or((task, ""));
    let suffix = format!("-{end}-try{count}");
    format!("{start:.*}{suffix}", 63_usize.saturating_sub(suffix.len()))
}

/// The batch itself has no labels, so that a selector finds only attempts. Time limits and retries are for each attempt.
pub fn head(template: &Creation) -> Creation {
    let mut spec = TaskSpec { debug: false, recovery: Recovery::default(), retry: None, ..template.spec.clone() };
    spec.profile.budget.timeout = None;
    Creation { tags: Tags::default(), spec, ..template.clone() }
}

/// What a sandbox has at [`INPUT_FILE`], if anything. `long_input` is that of its run's creation.
pub fn input_file<'a>(profile: &'a Profile, long_input: &'a str) -> Option<&'a str> {
    (variable(profile, INPUT_FILE_VARIABLE) == Some(INPUT_FILE)).then(|| variable(profile, INPUT).unwrap_or(long_input))
}

fn variable<'a>(profile: &'a Profile, name: &str) -> Option<&'a str> {
    profile.env.iter().rfind(|variable| variable.name == name).map(|variable| variable.value.as_str())
}

fn set_input(creation: &mut Creation, input: &str) {
    let (profile, fits) = (&mut creation.spec.profile, check_line(input).is_ok());
    profile.env.retain(|variable| variable.name != INPUT);
    profile.set_variables(fits.then(|| (INPUT.into(), input.into())));
    profile.set_variables([(INPUT_FILE_VARIABLE.into(), INPUT_FILE.into())]);
    creation.long_input = if fits { String::new() } else { input.into() };
}

/// A digest that does not depend on the spacing of a JSON object, or on the order of its keys.
fn digest(record: &str) -> String {
    let canonical = serde_json::from_str::<Value>(record).ok().filter(Value::is_object).map(|mut object| {
        object.sort_all_objects();
        object.to_string()
    });
    blake3::hash(canonical.as_deref().unwrap_or(record).as_bytes()).to_hex()[..32].into()
}

impl Case {
    pub fn record(&self) -> &str {
        self.record.as_deref().unwrap_or(&self.input)
    }

    pub fn digest(&self) -> String {
        digest(self.record())
    }

    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        let own = self.creation.iter().flat_map(|creation| creation.files.values().copied());
        own.chain(self.hidden.iter().map(|copy| copy.snapshot))
    }
}

impl Summary {
    /// The value of `AX_INPUT`, which is all that an earlier version kept of a case.
    pub fn input(&self) -> &str {
        variable(&self.spec.profile, INPUT).unwrap_or_default()
    }

    /// The digest of the record that an attempt was made for.
    pub fn case_digest(&self) -> String {
        self.attempt.as_ref().map_or_else(|| digest(self.input()), |attempt| attempt.digest.clone())
    }
}

impl Slot<'_> {
    pub fn name(&self) -> String {
        match self.number {
            ..=1 => format!("{}-{}", self.batch, self.case.index),
            number => format!("{}-{}-{number}", self.batch, self.case.index),
        }
    }

    pub fn verifier_name(&self) -> String {
        format!("{}-verify", self.name())
    }

    pub fn attempt(&self, round: u32, faults: u32) -> Attempt {
        let (index, id, digest) = (self.case.index, self.case.id.clone(), self.case.digest());
        Attempt { index, number: self.number, id, digest, round, faults, ..Attempt::default() }
    }

    /// The first event of the agent's Task. It holds nothing of the record but the case's input.
    pub fn agent(&self, template: &Template, batch: RunId, attempt: Attempt) -> Creation {
        let mut creation = self.case.creation.as_deref().unwrap_or(&template.creation).clone();
        creation.tags.labels.insert(LABEL.into(), self.batch.into());
        (creation.draws_on, creation.attempt, creation.spec.notify) = (Some(batch), Some(attempt.into()), None);
        // The batch is suspended in their place.
        creation.spec.suspend = false;
        let profile = &mut creation.spec.profile;
        profile.budget = Budget { timeout: profile.budget.timeout.take(), ..Budget::default() };
        let numbers = [("AX_INDEX", self.case.index), ("AX_ATTEMPT", self.number.into())];
        profile.set_variables(numbers.map(|(name, number)| (name.into(), number.to_string())));
        set_input(&mut creation, &self.case.input);
        creation
    }

    /// The first event of the verifier's Task, from that of the `agent`, whose spec is now `spec`. It has the agent's
    /// sandbox and variables, the whole record, and no model.
    pub fn verifier(&self, agent: Creation, spec: &TaskSpec, verifier: &Verifier) -> Creation {
        let mut profile = spec.profile.clone();
        profile.budget = Budget { timeout: Some(verifier.timeout.clone()), ..Budget::default() };
        (profile.model, profile.sandbox.runner) = (None, String::new());
        let command = ["sh", "-c", &verifier.command].map(String::from).into();
        let spec = TaskSpec { command, profile, workspaces: spec.workspaces.clone(), ..TaskSpec::default() };
        let tags = Tags { labels: [(VERIFIER_LABEL.into(), self.batch.into())].into(), ..Tags::default() };
        let mut creation = Creation { tags, spec, ..agent };
        set_input(&mut creation, self.case.record());
        creation
    }

    /// The digest of all that a score depends on. The agent's Task is known by its time, which an import keeps.
    pub fn verifier_key(&self, verifier: &Verifier, agent: &Summary) -> String {
        digest(&json!([verifier, self.case.hidden, self.case.digest(), agent.created]).to_string())
    }
}
