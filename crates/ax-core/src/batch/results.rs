//! A row for each attempt of a batch, and the statistics over all rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Grade, Slot};
use crate::budget::Spend;
use crate::event::Reason;
use crate::model::ModelName;
use crate::summary::{Phase, Summary};

/// The key in [`Totals::failures`] for attempts whose verifier gave no score.
const VERIFIER_ERROR: &str = "VerifierError";
/// The same for attempts that have no score for another cause than their agent or their verifier.
const NOT_GRADED: &str = "NotGraded";

/// One attempt. Every key is always there in JSON, and is null where it has no value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Row {
    pub index: u64,
    /// From 1.
    pub attempt: u32,
    pub id: Option<String>,
    /// The digest of the case's record.
    pub digest: String,
    /// The name of the agent's Task, once there is one.
    pub task: Option<String>,
    pub verifier: Option<String>,
    /// The agent's phase, except that it is `Running` until the verifier has ended too.
    pub phase: Phase,
    pub reason: Option<Reason>,
    pub message: String,
    pub exit_code: Option<i32>,
    pub score: Option<f64>,
    /// Why an attempt that was to be graded has ended with no score.
    pub error: Option<String>,
    /// How long the agent ran.
    pub seconds: Option<f64>,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub model_calls: u64,
    #[serde(rename = "costUSD")]
    pub cost_usd: Option<f64>,
    pub model: Option<ModelName>,
}

impl Row {
    /// The row of an attempt that has no Task.
    pub fn pending(slot: Slot<'_>) -> Self {
        let (index, id, digest) = (slot.case.index, slot.case.id.clone(), slot.case.digest());
        Self { index, attempt: slot.number, id, digest, ..Self::default() }
    }

    /// `grade` is None while the attempt has no result.
    pub fn new(slot: Slot<'_>, agent: &Summary, has_verifier: bool, grade: Option<Grade>) -> Self {
        let (status, spend) = (&agent.status, agent.status.spend());
        let time = status.started_at.zip(status.finished_at).map(|(start, end)| end.duration_since(start));
        Self {
            digest: agent.case_digest(),
            task: Some(slot.name()),
            verifier: has_verifier.then(|| slot.verifier_name()),
            phase: if grade.is_none() && status.phase.is_ended() { Phase::Running } else { status.phase },
            reason: status.reason,
            message: status.message.clone(),
            exit_code: status.exit_code,
            score: grade.as_ref().and_then(Grade::score),
            error: match grade {
                Some(Grade::AgentError(why) | Grade::VerifierError(why)) => Some(why),
                _ => None,
            },
            seconds: time.map(|time| time.as_millis() as f64 / 1000.0),
            prompt_tokens: spend.usage.prompt_tokens,
            completion_tokens: spend.usage.completion_tokens,
            model_calls: spend.model_calls,
            cost_usd: spend.cost_usd,
            model: status.model.clone(),
            ..Self::pending(slot)
        }
    }

    /// What went wrong, if anything did. An agent that failed may still have a score.
    pub fn failure(&self) -> Option<String> {
        match self.phase {
            _ if self.error.is_some() && self.verifier.is_some() => Some(VERIFIER_ERROR.into()),
            Phase::Failed => Some(self.reason.unwrap_or(Reason::Error).to_string()),
            _ => self.error.as_ref().map(|_| NOT_GRADED.into()),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Totals {
    pub cases: u64,
    pub attempts: u64,
    pub completed: u64,
    pub failed: u64,
    pub unfinished: u64,
    pub scored: u64,
    /// The attempts that were to be graded, and have ended with no score.
    pub errors: u64,
    /// The mean, over the cases that have a score, of each one's mean score.
    pub mean: Option<f64>,
    /// Attempts at one case are not independent, so this counts each case once. It needs two cases.
    pub standard_error: Option<f64>,
    /// For each k, the chance that one of k attempts scores 1 or more, over the cases that have k scores.
    pub pass_at: BTreeMap<u32, f64>,
    /// How many attempts failed for each reason.
    pub failures: BTreeMap<String, u64>,
    pub seconds: f64,
    #[serde(flatten)]
    pub spend: Spend,
}

/// Adds up rows, which come case by case. Its memory does not grow with the number of cases.
#[derive(Debug, Default)]
pub struct Tally {
    totals: Totals,
    index: Option<u64>,
    /// The scores of the case that is being read.
    scores: Vec<f64>,
    means: Moments,
    /// For each k from 1, the sum of the cases' estimates and their number.
    passes: Vec<(f64, u64)>,
}

/// A running mean and variance, by Welford's method.
#[derive(Debug, Default)]
struct Moments {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, value: f64) {
        let before = self.mean().unwrap_or(value);
        (self.count, self.sum) = (self.count + 1.0, self.sum + value);
        self.squares += (value - before) * (value - self.sum / self.count);
    }

    fn mean(&self) -> Option<f64> {
        (self.count > 0.0).then(|| self.sum / self.count)
    }

    fn error(&self) -> Option<f64> {
        (self.count > 1.0).then(|| (self.squares.max(0.0) / (self.count - 1.0) / self.count).sqrt())
    }
}

/// The mean of independent values, and its standard error.
pub fn mean_and_error(values: impl IntoIterator<Item = f64>) -> (Option<f64>, Option<f64>) {
    let mut moments = Moments::default();
    values.into_iter().for_each(|value| moments.add(value));
    (moments.mean(), moments.error())
}

impl Tally {
    pub fn add(&mut self, row: &Row) {
        if self.index.replace(row.index) != Some(row.index) {
            self.end_case();
            self.totals.cases += 1;
        }
        let totals = &mut self.totals;
        totals.attempts += 1;
        match row.phase {
            Phase::Completed => totals.completed += 1,
            Phase::Failed => totals.failed += 1,
            _ => totals.unfinished += 1,
        }
        totals.scored += u64::from(row.score.is_some());
        totals.errors += u64::from(row.error.is_some());
        row.failure().into_iter().for_each(|reason| *totals.failures.entry(reason).or_default() += 1);
        totals.seconds += row.seconds.unwrap_or_default();
        let mut spend = Spend { model_calls: row.model_calls, cost_usd: row.cost_usd, ..Spend::default() };
        (spend.usage.prompt_tokens, spend.usage.completion_tokens) = (row.prompt_tokens, row.completion_tokens);
        totals.spend += spend;
        self.scores.extend(row.score);
    }

    /// A case with c passes in n scores has the unbiased estimate 1 - C(n - c, k) / C(n, k).
    fn end_case(&mut self) {
        let scores = std::mem::take(&mut self.scores);
        let (all, failures) = (scores.len() as f64, scores.iter().filter(|score| **score < 1.0).count() as f64);
        if !scores.is_empty() {
            self.means.add(scores.iter().sum::<f64>() / all);
        }
        self.passes.resize(self.passes.len().max(scores.len()), (0.0, 0));
        let mut none_passes = 1.0;
        for (drawn, (sum, cases)) in self.passes.iter_mut().take(scores.len()).enumerate() {
            none_passes *= (failures - drawn as f64).max(0.0) / (all - drawn as f64);
            (*sum, *cases) = (*sum + 1.0 - none_passes, *cases + 1);
        }
    }

    pub fn finish(mut self) -> Totals {
        self.end_case();
        Totals {
            mean: self.means.mean(),
            standard_error: self.means.error(),
            pass_at: (1..).zip(self.passes).map(|(k, (sum, cases))| (k, sum / cases as f64)).collect(),
            seconds: (self.totals.seconds * 1000.0).round() / 1000.0,
            ..self.totals
        }
    }
}
