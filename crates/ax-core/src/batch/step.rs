//! What a batch does next for one attempt, given the Tasks that have its names.

use super::{REWARD_FILE, REWARD_FOLDER, Slot};
use crate::event::{Plan, Reason};
use crate::id::RunId;
use crate::summary::{Need, Phase, Summary};

/// How often a Task is made again after a fault that may pass.
const RETRIES: u32 = 2;
/// The same for an agent that gave up while its provider was failing or limiting it.
const RETRIES_WHEN_THROTTLED: u32 = 20;

/// What to do about an agent's Task, or about a verifier's.
#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Create the Task, which follows this many faults.
    Create {
        faults: u32,
    },
    /// Keep the Task under another name, and create a new one.
    Supersede {
        faults: u32,
    },
    /// Delete the Task, which has done nothing, and create a new one.
    Replace,
    Wait,
    /// The agent has ended, and its files are to be graded.
    Verify,
    Done(Grade),
}

/// The result of an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum Grade {
    /// In a batch with no verifier, the agent has ended.
    Ungraded {
        failed: bool,
    },
    Score(f64),
    /// The agent could not do its work, for this reason.
    AgentError(String),
    /// The verifier could not run, or gave no score.
    VerifierError(String),
}

impl Grade {
    pub fn score(&self) -> Option<f64> {
        if let Self::Score(score) = self { Some(*score) } else { None }
    }

    pub fn has_failed(&self) -> bool {
        !matches!(self, Self::Score(_) | Self::Ungraded { failed: false })
    }
}

/// What a batch's decisions depend on.
#[derive(Debug, Clone, Copy)]
pub struct Rules<'a> {
    pub batch: RunId,
    pub plan: Option<&'a Plan>,
}

impl Rules<'_> {
    /// Whether the batch made the Task under its present plan.
    pub fn is_current(&self, task: &Summary) -> bool {
        let round = task.attempt.as_ref().map(|attempt| attempt.round);
        task.draws_on == Some(self.batch) && round == self.plan.map(|plan| plan.round)
    }

    /// The result of an attempt whose Task somebody has deleted while it ran. It fails no batch that has no verifier.
    pub fn deleted(&self) -> Grade {
        match self.plan.is_some_and(|plan| plan.verifier.is_some()) {
            true => Grade::AgentError("its Task was deleted".into()),
            false => Grade::Ungraded { failed: false },
        }
    }

    /// `is_current` says that the Task is of this round, or has ended during it.
    pub fn for_agent(&self, slot: Slot<'_>, agent: Option<&Summary>, is_current: bool) -> Step {
        let may_run = self.plan.is_some_and(|plan| !plan.only_verifies);
        let is_graded = self.plan.is_some_and(|plan| plan.verifier.is_some());
        let not_run = || match is_graded {
            true => Step::Done(Grade::AgentError("it has not been run".into())),
            false => Step::Done(Grade::Ungraded { failed: self.plan.is_some() }),
        };
        let Some(agent) = agent else { return if may_run { Step::Create { faults: 0 } } else { not_run() } };
        let (status, is_ours) = (&agent.status, agent.draws_on == Some(self.batch));
        let has_done_nothing = status.phase == Phase::Terminating
            || agent.is_held()
            || (status.attempts == 0 && status.reason == Some(Reason::Cancelled) && !is_current);
        if has_done_nothing && may_run {
            return Step::Replace;
        } else if may_run && !is_current && agent.case_digest() != slot.case.digest() {
            return if agent.is_over() { Step::Supersede { faults: 0 } } else { Step::Replace };
        } else if !agent.is_over() {
            return match (is_ours, may_run) {
                (true, _) => Step::Wait,
                (false, true) => Step::Supersede { faults: 0 },
                (false, false) => not_run(),
            };
        }
        let fault = agent.fault();
        let retries = match agent.was_throttled_to_its_end() {
            true => RETRIES_WHEN_THROTTLED,
            false if is_graded && agent.may_pass() => RETRIES,
            false => 0,
        };
        match fault {
            None if is_graded => Step::Verify,
            _ if status.phase == Phase::Completed => Step::Done(Grade::Ungraded { failed: false }),
            _ if may_run && !is_current => Step::Supersede { faults: 0 },
            _ if may_run && agent.faults() < retries => Step::Supersede { faults: agent.faults() + 1 },
            Some(fault) if is_graded => Step::Done(Grade::AgentError(fault)),
            _ => Step::Done(Grade::Ungraded { failed: true }),
        }
    }

    /// `key` is the digest of all that the score depends on.
    pub fn for_verifier(&self, verifier: Option<&Summary>, key: &str, is_current: bool) -> Step {
        let Some(verifier) = verifier else { return Step::Create { faults: 0 } };
        let is_same = verifier.attempt.as_ref().and_then(|attempt| attempt.verifies.as_deref()) == Some(key);
        let is_ours = verifier.draws_on == Some(self.batch);
        match verifier.status.score {
            _ if verifier.status.phase == Phase::Terminating => Step::Replace,
            _ if !verifier.is_over() => {
                if is_same && is_ours {
                    Step::Wait
                } else {
                    Step::Replace
                }
            }
            Some(score) if is_same => Step::Done(Grade::Score(score)),
            _ if !is_same || !is_current => Step::Supersede { faults: 0 },
            _ if verifier.may_pass() && verifier.faults() < RETRIES => {
                Step::Supersede { faults: verifier.faults() + 1 }
            }
            _ => {
                let why = verifier.status.score_failure().map_or_else(|| verifier.cause(), String::from);
                Step::Done(Grade::VerifierError(why))
            }
        }
    }
}

impl Summary {
    /// Whether a Task has ended, and its children too.
    pub fn is_over(&self) -> bool {
        self.status.phase.is_ended() && (self.status.children == 0 || self.need != Need::Driver)
    }

    fn faults(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |attempt| attempt.faults)
    }

    fn cause(&self) -> String {
        let reason = self.status.reason.unwrap_or(Reason::Error);
        if self.status.message.is_empty() { reason.to_string() } else { format!("{reason}: {}", self.status.message) }
    }

    /// Whether a Task failed for a fault of the machines or the network.
    fn may_pass(&self) -> bool {
        use Reason::{ImagePullFailed, InternalError, SandboxFailed, SnapshotFailed, WorkspaceFailed};
        matches!(
            self.status.reason,
            Some(ImagePullFailed | InternalError | SandboxFailed | SnapshotFailed | WorkspaceFailed)
        )
    }

    /// Whether an agent gave up, or ran out of time, while its provider was failing or limiting it.
    fn was_throttled_to_its_end(&self) -> bool {
        matches!(self.status.reason, Some(Reason::Error | Reason::DeadlineExceeded))
            && self.status.throttled_until.is_some()
    }

    /// Why the files of an agent that has ended say nothing about the agent, if that is so.
    fn fault(&self) -> Option<String> {
        match self.status.reason? {
            _ if self.was_throttled_to_its_end() => {
                Some("its provider failed or refused its last model call; `ax logs` has the cause".into())
            }
            // A command that was started has only an exit code.
            Reason::Error if self.status.message.is_empty() => None,
            Reason::DeadlineExceeded | Reason::OomKilled | Reason::DiskLimitExceeded => None,
            _ => Some(self.cause()),
        }
    }
}

/// The score of a verifier that exited with `exit_code`, and left `reward` in its file. The error says why it has none.
pub fn score(reward: Option<&[u8]>, exit_code: i32) -> Result<f64, String> {
    let Some(reward) = reward.map(String::from_utf8_lossy) else {
        return match exit_code {
            126 | 127 => Err(format!("exit code {exit_code}: the shell could not find or run a command")),
            code => Ok(f64::from(code == 0)),
        };
    };
    let text = reward.trim_start_matches('\u{feff}').trim();
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or_else(|| {
        format!("{REWARD_FOLDER}/{REWARD_FILE} holds {:?}, which is not a number", format!("{text:.40}"))
    })
}
