//! What a run's driver does next. What all kinds have in common is decided here, and the rest by the run's kind.

use super::{KindState, State};
use crate::{Timestamp, conversation, job};

/// What is going on in the server's memory, which the log cannot tell.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    /// A model call of the run is under way.
    pub is_calling_model: bool,
    /// A conversation's effect is under way, or the client that is its agent is connected.
    pub is_busy: bool,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// Log [`State::lost_call`], for a model call that a crash cut off.
    ChargeLostCall,
    /// Stop all work, and remove the run with its children.
    Delete,
    /// Resolve the Workspaces, the Gateway and the Model that the run names.
    Prepare,
    Job(job::Action),
    Turn(conversation::Action),
}

impl State {
    pub fn next(&self, now: Timestamp, activity: Activity) -> Next {
        if self.has_open_calls() && !activity.is_calling_model && !activity.is_busy {
            return Next::ChargeLostCall;
        } else if self.is_terminating() {
            return Next::Delete;
        }
        let next = match &self.kind {
            KindState::Task(task) => Next::Job(task.next(&self.summary, now)),
            KindState::Sandbox(sandbox) => Next::Job(sandbox.next(&self.summary, now)),
            KindState::Batch(batch) => Next::Job(batch.next(&self.summary, now)),
            KindState::Conversation(conversation) => Next::Turn(conversation.next(now, activity.is_busy)),
        };
        match next {
            Next::Job(job::Action::Start) | Next::Turn(conversation::Action::Perform(_))
                if self.needs_preparation() =>
            {
                Next::Prepare
            }
            next => next,
        }
    }

    /// Whether the run names a Workspace, a Gateway or a Model that has yet to be resolved.
    pub fn needs_preparation(&self) -> bool {
        let spec = &self.summary.spec;
        let names_more = self.job().is_some() && (spec.profile.gateway.is_some() || spec.model_resource().is_some());
        !self.bound && (!spec.workspaces.is_empty() || names_more)
    }
}
