//! A batch runs no command. It holds the budget of its cases, which are Tasks, and lets a few of them run at a time.
//! Clients see it as a Task, and so its log begins as one, until `BatchPlanned`.

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::event::BatchEvent::BatchPlanned;
use crate::event::JobEvent::Ended;
use crate::event::{Creation, Event, Outcome, Reason};
use crate::job::{self, Action, Interrupt, Job};
use crate::resource::Tags;
use crate::spec::{Budget, Recovery, TaskSpec, Variable};
pub use crate::summary::BATCH_LABEL as LABEL;
use crate::summary::{Phase, Summary};

pub const MOST_CASES: usize = 10_000;
/// Linux takes 128 KiB for a variable and its name.
pub const LONGEST_INPUT: usize = 120 << 10;

const INPUT: &str = "AX_INPUT";
const INDEX: &str = "AX_INDEX";

/// What a batch's log says beyond its [`Summary`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Batch {
    pub job: Job,
    /// How many of its cases run at once.
    pub parallel: u32,
}

/// Why a batch is no longer letting cases run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Every case has ended.
    Finished {
        cases: usize,
        failed: usize,
    },
    Interrupted(Interrupt),
}

impl Batch {
    pub(crate) fn apply(&mut self, event: &Event) {
        self.job.apply(event);
        let Event::Batch(event) = event else { return };
        match event {
            BatchPlanned { parallel, .. } => {
                self.parallel = *parallel;
                (self.job.has_children, self.job.cancelled, self.job.posts) = (true, false, 0);
            }
        }
    }

    /// What to do while it lets no case run. Its cases recover by themselves, so after a crash it simply starts again.
    pub fn next(&self, summary: &Summary, now: Timestamp) -> Action {
        self.job.next(summary, now, || vec![Event::Interrupted])
    }

    /// The event that follows `stop`. There is none if the batch has been planned anew meanwhile.
    pub fn stopped(&self, summary: &Summary, stop: Stop) -> Option<Event> {
        (summary.status.phase == Phase::Running).then(|| match stop {
            Stop::Finished { failed: 0, .. } => Event::Job(Ended(Outcome::default())),
            Stop::Finished { cases, failed } => {
                Event::Job(Ended(Outcome::failed(Reason::Error, format!("{failed} of {cases} cases failed"))))
            }
            Stop::Interrupted(Interrupt::DeadlineExceeded) => Event::Job(Ended(job::deadline_exceeded(summary))),
            Stop::Interrupted(Interrupt::Drained | Interrupt::Lost) if !self.job.cancelled => Event::Interrupted,
            Stop::Interrupted(_) => self.job.stopped_as_asked(summary),
        })
    }
}

pub fn check_inputs(inputs: &[String]) -> Result<(), String> {
    if !(1..=MOST_CASES).contains(&inputs.len()) {
        return Err(format!("a batch has from 1 to {MOST_CASES} cases, and this has {}", inputs.len()));
    }
    match inputs.iter().position(|input| input.len() > LONGEST_INPUT || input.contains('\0')) {
        Some(index) => Err(format!(
            "case {index} is over {} KiB or has a NUL, so {INPUT} cannot hold it; put it in a file, and give its path",
            LONGEST_INPUT >> 10
        )),
        None => Ok(()),
    }
}

pub fn case_name(batch: &str, index: usize) -> String {
    format!("{batch}-{index}")
}

/// The name under which a failed case is kept when it is run again. Only the batch's name is cut to fit a label's length.
pub fn superseded_name(case: &str, attempt: usize) -> String {
    let (batch, index) = case.rsplit_once('-').unwrap_or((case, ""));
    let suffix = format!("-{index}-try{attempt}");
    format!("{batch:.*}{suffix}", 63_usize.saturating_sub(suffix.len()))
}

/// The batch itself has no labels, so that a selector finds only cases. Time limits and retries are for each case.
pub fn head(template: &Creation) -> Creation {
    let mut spec = TaskSpec { debug: false, recovery: Recovery::default(), retry: None, ..template.spec.clone() };
    spec.profile.budget.timeout = None;
    Creation { tags: Tags::default(), spec, ..template.clone() }
}

pub fn case(template: &Creation, batch: &str, index: usize, input: &str) -> Creation {
    let mut case = template.clone();
    case.tags.labels.insert(LABEL.into(), batch.into());
    case.spec.notify = None;
    let profile = &mut case.spec.profile;
    profile.budget = Budget { timeout: profile.budget.timeout.take(), ..Budget::default() };
    profile.env.retain(|variable| ![INPUT, INDEX].contains(&variable.name.as_str()));
    let variables = [(INPUT, input.to_owned()), (INDEX, index.to_string())];
    profile.env.extend(variables.map(|(name, value)| Variable { name: name.into(), value }));
    case
}

pub fn hold(batch: &str) -> Event {
    Event::waiting(Reason::Batched, format!("waiting for its turn in task/{batch}"))
}

/// What happens to an existing case when its batch is submitted again.
#[derive(Debug, PartialEq, Eq)]
pub enum CaseAction {
    Keep,
    /// The case has no results worth keeping, so it is deleted and created again.
    Replace,
    /// The case failed. It is kept under another name, and a new attempt replaces it.
    Supersede,
    /// The case has done work for a different input, so the submission is refused.
    Conflict,
}

impl Summary {
    pub fn is_case(&self) -> bool {
        self.draws_on.is_some() && self.parent.is_none() && self.stage.is_none()
    }

    pub fn is_held(&self) -> bool {
        self.status.reason == Some(Reason::Batched)
    }

    /// `input` is the input at this case's index in the new list, and `key` is the digest of the new template.
    pub fn case_action(&self, input: Option<&str>, key: &str) -> CaseAction {
        let own = self.spec.profile.env.iter().find(|variable| variable.name == INPUT);
        let is_same = own.map(|variable| variable.value.as_str()) == input;
        match self.status.phase {
            Phase::Failed if self.status.attempts > 0 || self.status.reason != Some(Reason::Cancelled) => {
                CaseAction::Supersede
            }
            Phase::Failed | Phase::Terminating => CaseAction::Replace,
            _ if self.is_held() && !(is_same && self.idempotency_key == key) => CaseAction::Replace,
            _ if is_same => CaseAction::Keep,
            _ => CaseAction::Conflict,
        }
    }
}
