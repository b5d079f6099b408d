//! The decisions of a Sandbox. It is queued, frozen and suspended as a Task without a command is, and a program outside
//! says what runs in it.

mod pause;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::pause::PausedTime;
use crate::Timestamp;
use crate::event::JobEvent::Ended;
use crate::event::SandboxEvent::{
    CommandFinished, CommandStarted, Extended, FilesEdited, MemorySaved, ProcessesLost, ProcessesStopped,
    RewindRequested, Rewound,
};
use crate::event::TaskEvent::{MemoryKept, MemoryLost};
use crate::event::{Command, CommandEnd, CommandResult, Entry, Event, Reason, Rewind};
use crate::id::Seq;
use crate::id_table::IdTable;
use crate::idle::AutoSuspend;
use crate::job::{self, Action, Interrupt};
use crate::refusal::Refusal;
use crate::summary::{Need, Phase, Summary};
use crate::task::{Stop, Task};

/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 137;
const LONGEST_ID: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sandbox {
    pub task: Task,
    /// The commands that have no result yet, oldest first, each with the time of its start.
    pub running: Vec<(Timestamp, Command)>,
    /// Every call in the log, by its id. A saved state has these beside its JSON.
    #[serde(skip)]
    pub(crate) calls: IdTable<{ Call::BYTES }>,
    /// The rewinds that wait for the processes to end.
    pub(crate) rewinds: VecDeque<Rewind>,
    /// A command has run in this host, and was not seen to leave it empty.
    may_have_processes: bool,
    paused_time: PausedTime,
}

/// Where a call is in the log.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Call {
    pub kind: CallKind,
    pub first: Seq,
    /// None while it is under way.
    pub last: Option<Seq>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Command,
    FileEdit,
    Rewind,
}

impl Call {
    /// Five bytes for each seq. The first shares its own with the kind, in the lowest two bits.
    pub(crate) const BYTES: usize = 10;
    const KINDS: [CallKind; 3] = [CallKind::Command, CallKind::FileEdit, CallKind::Rewind];

    fn pack(self) -> [u8; Self::BYTES] {
        let halves = [self.first.0 << 2 | self.kind as u64, self.last.map_or(0, |last| last.0)].map(u64::to_le_bytes);
        std::array::from_fn(|index| halves[index / 5][index % 5])
    }

    fn unpack(bytes: [u8; Self::BYTES]) -> Self {
        let [first, last] =
            [&bytes[..5], &bytes[5..]].map(|half| half.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)));
        Self {
            kind: Self::KINDS[usize::from(bytes[0] & 3)],
            first: Seq(first >> 2),
            last: (last > 0).then_some(Seq(last)),
        }
    }
}

/// Checks the id of a call, or the name of a session.
pub fn check_id(what: &str, id: &str) -> Result<(), Refusal> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    match (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(is_plain) {
        true => Ok(()),
        false => Err(Refusal::Invalid(format!("{what} has 1 to {LONGEST_ID} letters, digits, `-` and `_`"))),
    }
}

impl Sandbox {
    pub(crate) fn apply(&mut self, Entry { seq, time, event, .. }: &Entry) {
        self.task.apply(event);
        self.paused_time.apply(event, *time, &self.running);
        let mut note = |id: &str, kind, is_last: bool| {
            let call = self.calls.get(id).map_or(Call { kind, first: *seq, last: None }, Call::unpack);
            self.calls.insert(id, Call { last: is_last.then_some(*seq), ..call }.pack());
        };
        match event {
            Event::Sandbox(event) => match event {
                CommandStarted(command) => {
                    note(&command.id, CallKind::Command, false);
                    self.running.push((*time, (**command).clone()));
                    self.may_have_processes = true;
                }
                CommandFinished(result) => {
                    note(&result.id, CallKind::Command, true);
                    self.running.retain(|(_, command)| command.id != result.id);
                    self.may_have_processes = result.others_running || !self.running.is_empty();
                }
                FilesEdited(edit) => note(&edit.id, CallKind::FileEdit, true),
                RewindRequested(rewind) => {
                    note(&rewind.id, CallKind::Rewind, false);
                    self.rewinds.push_back((**rewind).clone());
                }
                Rewound(rewind) => {
                    note(&rewind.id, CallKind::Rewind, true);
                    self.rewinds.retain(|pending| pending.id != rewind.id);
                    self.may_have_processes = false;
                }
                ProcessesLost => self.may_have_processes = false,
                // The summary keeps what these say.
                Extended { .. } | MemorySaved(_) | ProcessesStopped => {}
            },
            Event::Task(MemoryKept(_)) => self.may_have_processes = true,
            Event::Waiting { reason: Reason::Idle, .. } => self.may_have_processes = false,
            // A rewind that was under way belongs to the source.
            Event::Forked(_) => {
                self.rewinds.drain(..).for_each(|rewind| self.calls.remove(&rewind.id));
                self.may_have_processes = false;
            }
            _ => {}
        }
    }

    /// The earlier call with this id, if there is one. It must be of the same kind.
    pub fn call(&self, id: &str, kind: CallKind) -> Result<Option<Call>, Refusal> {
        check_id("the id of a call", id)?;
        match self.calls.get(id).map(Call::unpack) {
            Some(call) if call.kind != kind => {
                Err(Refusal::Invalid(format!("the id {id:?} is that of another kind of call")))
            }
            call => Ok(call),
        }
    }

    /// What to do while it has no host.
    pub fn next(&self, summary: &Summary, now: Timestamp) -> Action {
        let is_resting = matches!(summary.status.phase, Phase::Pending | Phase::Suspended);
        let is_kept = summary.memory.is_some();
        if is_resting && !is_kept && !self.running.is_empty() {
            Action::Log(self.cut_off("the Sandbox was copied while it ran"))
        } else if is_resting && !self.rewinds.is_empty() && !self.running.is_empty() {
            Action::Log(self.cut_off("the Sandbox was rewound while it ran"))
        } else if summary.status.phase.is_ended() && !self.running.is_empty() {
            Action::Log(self.cut_off("the Sandbox ended while it was suspended"))
        } else if is_resting && let Some(rewind) = self.rewinds.front() {
            Action::Log(vec![Event::Sandbox(Rewound(rewind.clone().into()))])
        } else if is_resting && let Some(events) = Self::pause_if_expired(summary, now) {
            Action::Log(events)
        } else if is_resting && summary.status.expires_at.is_some_and(|expiry| expiry <= now) {
            Action::Log(vec![Event::Job(Ended(job::deadline_exceeded(summary)))])
        } else {
            match self.task.job.next(summary, now, || self.interrupted(LOST)) {
                // A cancel that a crash came after.
                Action::Log(events) if !self.running.is_empty() && self.task.job.cancelled => {
                    Action::Log([self.cut_off(LOST), events].concat())
                }
                action => action,
            }
        }
    }

    pub(crate) fn is_rewinding(&self) -> bool {
        !self.rewinds.is_empty()
    }

    /// Whether the log asks for its host to stop.
    pub fn must_stop(&self, summary: &Summary) -> bool {
        self.is_rewinding() || self.task.must_stop(summary)
    }

    /// The events that get it a host for a call: none if it has one, or soon will.
    pub fn wake(summary: &Summary) -> Result<Vec<Event>, Refusal> {
        let status = &summary.status;
        let cause = status.reason.map(|reason| format!(", as {reason}")).unwrap_or_default();
        let detail = if status.message.is_empty() { cause } else { format!("{cause}: {}", status.message) };
        match (status.phase, status.reason) {
            (Phase::Running, _) if summary.spec.paused => job::resume(summary),
            (Phase::Running, _) | (Phase::Pending, Some(Reason::Preparing)) => Ok(Vec::new()),
            (Phase::Pending, _) if summary.need != Need::Resource => Ok(Vec::new()),
            (Phase::Suspended, reason)
                if !matches!(reason, Some(Reason::BudgetExceeded | Reason::CredentialMissing)) =>
            {
                job::resume(summary)
            }
            (Phase::Completed | Phase::Failed, _) => {
                Err(Refusal::Conflict(format!("it has ended{detail}; fork it to go on from its files")))
            }
            (Phase::Terminating, _) => Err(Refusal::Conflict("it is being deleted".into())),
            (phase, _) => Err(Refusal::Conflict(format!("it is {phase}{detail}"))),
        }
    }

    /// The event that asks for a rewind, or that performs it if there are no processes to end first.
    pub fn rewind(&self, summary: &Summary, rewind: Rewind) -> Result<Event, Refusal> {
        Self::check_not_ended(summary)?;
        let must_wait = summary.status.phase == Phase::Running || !self.rewinds.is_empty() || !self.running.is_empty();
        Ok(Event::Sandbox(if must_wait { RewindRequested(rewind.into()) } else { Rewound(rewind.into()) }))
    }

    pub fn extend(summary: &Summary, until: Timestamp) -> Result<Event, Refusal> {
        Self::check_not_ended(summary).map(|()| Event::Sandbox(Extended { until }))
    }

    /// The event that lets a fork live as long as its source, where that was extended past the fork's own `ttl`.
    pub fn extend_fork(source: &Summary, now: Timestamp) -> Option<Event> {
        let own = crate::later(now, source.spec.ttl.as_ref()?.duration());
        source.status.expires_at.filter(|until| *until > own).map(|until| Event::Sandbox(Extended { until }))
    }

    fn check_not_ended(summary: &Summary) -> Result<(), Refusal> {
        let is_over = summary.status.phase.is_ended() || summary.status.phase == Phase::Terminating;
        if is_over { Self::wake(summary).map(drop) } else { Ok(()) }
    }

    /// The events that follow once its host has stopped, and its files are saved.
    pub fn stopped(&self, summary: &Summary, stop: Stop, now: Timestamp) -> Vec<Event> {
        let is_rewinding = !self.rewinds.is_empty() && !self.task.job.cancelled;
        let (why, stop) = match stop {
            // A rewind is the way out of files that cannot be saved.
            Stop::Failed(_) | Stop::Interrupted(Interrupt::Asked) if is_rewinding => {
                ("the Sandbox was rewound while it ran", Stop::Interrupted(Interrupt::Asked))
            }
            Stop::Interrupted(Interrupt::Drained | Interrupt::Lost) if !self.task.job.cancelled => {
                return self.interrupted(LOST);
            }
            stop if summary.status.expires_at.is_some_and(|expiry| expiry <= now) => {
                ("the Sandbox's time to live ran out", stop)
            }
            stop => ("the Sandbox was stopped while it ran", stop),
        };
        let is_expected = is_rewinding || matches!(stop, Stop::AutoSuspend(cause) if cause != AutoSuspend::Paused);
        let last = self.task.stopped(summary, stop, None, now);
        let has_ended = matches!(last.last(), Some(Event::Job(Ended(_))));
        let lost = (self.may_have_processes && !is_expected && !has_ended).then_some(Event::Sandbox(ProcessesLost));
        lost.into_iter().chain(self.cut_off(why)).chain(last).collect()
    }

    /// The events for a checkpoint that could not be restored.
    pub fn not_restored(&self, cause: &str) -> Vec<Event> {
        let message = format!("only its files were kept: {cause}");
        let cut_off = self.cut_off(&message);
        [Event::Task(MemoryLost { message }), Event::Sandbox(ProcessesLost)].into_iter().chain(cut_off).collect()
    }

    fn interrupted(&self, why: &str) -> Vec<Event> {
        let lost = self.may_have_processes.then_some(Event::Sandbox(ProcessesLost));
        let waiting =
            Event::waiting(Reason::Interrupted, "its processes are gone; the next call starts it on its saved files");
        lost.into_iter().chain(self.cut_off(why)).chain([Event::Interrupted, waiting]).collect()
    }

    /// The results of the commands that have none, for a Sandbox in which they no longer run.
    pub fn cut_off(&self, why: &str) -> Vec<Event> {
        let result = |id| CommandResult::new(id, CommandEnd::Interrupted, KILLED, why);
        self.running.iter().map(|(_, command)| Event::Sandbox(CommandFinished(result(&command.id).into()))).collect()
    }
}

const LOST: &str = "the server or the sandbox stopped while it ran, so its outcome is unknown";

#[cfg(test)]
mod tests;
