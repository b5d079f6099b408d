//! Makes one call of an A2A agent: sends a message or rejoins the task that the log names, and follows that task.

mod card;
mod marker;
mod parts;
mod progress;

use std::time::Duration;

use a2a::{
    A2AError, CancelTaskRequest, GetTaskRequest, ListTasksRequest, Role, SendMessageConfiguration, SendMessageRequest,
    SendMessageResponse, StreamResponse, SubscribeToTaskRequest, Task, TaskState, error_code,
};
use a2a_client::BoxStream;
use ax_config::RemoteAgent;
use ax_core::message::Message;
use futures::StreamExt;
use futures::future::BoxFuture;

use self::card::Peer;
pub use self::card::describe;
use self::marker::LoggedState;
use self::progress::Progress;
use crate::remote::{Code, Failure};
use crate::secrets::Secrets;

const FIRST_POLL: Duration = Duration::from_millis(250);
const MAX_POLL: Duration = Duration::from_secs(10);
/// The time limit of a request that the agent can answer at once.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct Call {
    pub agent: RemoteAgent,
    pub secrets: Secrets,
    pub conversation: String,
    /// Identifies the turn. It is the same in every attempt at that turn.
    pub exec_id: String,
    /// The conversation so far, including the private markers of earlier calls, which record the task's state.
    pub history: Vec<Message>,
}

/// A callback that appends messages to the run's log.
pub type Log<'a> = &'a (dyn Fn(Vec<Message>) -> BoxFuture<'static, Result<(), Failure>> + Sync);

/// Runs the call. Returns once the task has completed, or has asked a question, which is then the last logged message.
pub async fn converse(call: &Call, log: Log<'_>) -> Result<(), Failure> {
    let logged_state = LoggedState::of(call);
    let attempt = async {
        if let Some(end) = &logged_state.end {
            return end.outcome();
        }
        let peer = Peer::connect(&call.agent, &call.secrets).await?;
        Exchange { call, log, peer, progress: Progress::new(call, &logged_state) }.run(&logged_state).await
    };
    attempt.await.map_err(|failure| {
        let failure = failure.of(&call.agent);
        Failure { message: call.secrets.redact(&failure.message), ..failure }
    })
}

/// Asks the agent to stop the turn's task, if it has one.
pub async fn cancel(call: &Call) -> Result<(), Failure> {
    let logged_state = LoggedState::of(call);
    let Some(id) = logged_state.task.filter(|_| logged_state.end.is_none()) else { return Ok(()) };
    let peer = Peer::connect(&call.agent, &call.secrets).await?;
    let request = CancelTaskRequest { id, metadata: None, tenant: peer.tenant.clone() };
    peer.ask(peer.transport.cancel_task(&peer.headers, &request)).await.map(drop)
}

struct Exchange<'a> {
    call: &'a Call,
    log: Log<'a>,
    peer: Peer,
    progress: Progress<'a>,
}

impl Exchange<'_> {
    async fn run(mut self, logged_state: &LoggedState) -> Result<(), Failure> {
        let id = logged_state.message_id(self.call);
        let known = match &logged_state.task {
            Some(task) => Some(self.get(task).await?),
            None if logged_state.sent => self.search(&id).await?,
            None => None,
        };
        match known {
            Some(task) if !self.progress.waits_on_logged_question(&task) || has_message(&task, &id) => {
                self.apply_event(StreamResponse::Task(task), true).await?;
                self.subscribe().await?;
            }
            task => {
                (self.log)(vec![self.progress.sending()]).await?;
                let parts =
                    if task.is_some() { parts::answer(self.call) } else { parts::request(self.call, logged_state) };
                let (context_id, task_id) = match task {
                    Some(task) => (Some(task.context_id), Some(task.id)),
                    None => (Some(self.call.conversation.clone()), None),
                };
                self.send(a2a::Message { message_id: id, context_id, task_id, ..a2a::Message::new(Role::User, parts) })
                    .await?;
            }
        }
        let mut pause = FIRST_POLL;
        loop {
            if let Some(outcome) = self.progress.outcome() {
                return outcome;
            }
            let Some(task) = self.progress.task() else {
                return Err(Failure::fatal(Code::INTERNAL, "broke the protocol: it sent neither a task nor a message"));
            };
            tokio::time::sleep(pause).await;
            let task = self.get(&task).await?;
            let has_progress = self.apply_event(StreamResponse::Task(task), true).await?;
            pause = if has_progress { FIRST_POLL } else { MAX_POLL.min(pause * 2) };
        }
    }

    async fn get(&self, task: &str) -> Result<Task, Failure> {
        let request = GetTaskRequest { id: task.into(), history_length: None, tenant: self.peer.tenant.clone() };
        self.peer.ask(self.peer.transport.get_task(&self.peer.headers, &request)).await
    }

    /// Finds the task of a message that was sent just before a crash, when the task's id had not reached the log.
    async fn search(&self, message: &str) -> Result<Option<Task>, Failure> {
        let mut page_token = None;
        loop {
            let request = ListTasksRequest {
                context_id: Some(self.call.conversation.clone()),
                status: None,
                page_size: None,
                page_token: page_token.clone(),
                history_length: None,
                status_timestamp_after: None,
                include_artifacts: None,
                tenant: self.peer.tenant.clone(),
            };
            let page = match self.peer.ask(self.peer.transport.list_tasks(&self.peer.headers, &request)).await {
                Ok(page) => page,
                Err(failure) if failure.retryable => return Err(failure),
                // Not every agent can list its tasks. The message is then sent again, and the agent can recognise it by
                // its id.
                Err(_) => return Ok(None),
            };
            if let Some(task) = page.tasks.iter().find(|task| has_message(task, message)) {
                return self.get(&task.id).await.map(Some);
            }
            page_token = Some(page.next_page_token).filter(|token| !token.is_empty());
            if page_token.is_none() || page_token == request.page_token {
                return Ok(None);
            }
        }
    }

    async fn send(&mut self, message: a2a::Message) -> Result<(), Failure> {
        // The id of a new task must reach the log before ax waits for the task's work.
        let at_once = !self.peer.streams && message.task_id.is_none();
        let configuration = at_once.then_some(SendMessageConfiguration {
            accepted_output_modes: None,
            task_push_notification_config: None,
            history_length: None,
            return_immediately: Some(true),
        });
        let peer = &self.peer;
        let request = SendMessageRequest { message, configuration, metadata: None, tenant: peer.tenant.clone() };
        if peer.streams {
            let events = peer.to_failure(peer.transport.send_streaming_message(&peer.headers, &request).await).await?;
            let rejection = self.follow(events).await?;
            return self.peer.to_failure(rejection.map_or(Ok(()), Err)).await;
        }
        let event = match peer.to_failure(peer.transport.send_message(&peer.headers, &request).await).await? {
            SendMessageResponse::Task(task) => StreamResponse::Task(task),
            SendMessageResponse::Message(message) => StreamResponse::Message(message),
        };
        self.apply_event(event, true).await.map(drop)
    }

    /// Follows the task's event stream, if the agent has one. A failed subscription is ignored, because polling takes
    /// over.
    async fn subscribe(&mut self) -> Result<(), Failure> {
        let Some(id) = self.progress.task().filter(|_| self.peer.streams && self.progress.outcome().is_none()) else {
            return Ok(());
        };
        let request = SubscribeToTaskRequest { id, tenant: self.peer.tenant.clone() };
        match self.peer.transport.subscribe_to_task(&self.peer.headers, &request).await {
            Ok(events) => self.follow(events).await.map(drop),
            Err(_) => Ok(()),
        }
    }

    /// Logs `events` until the task settles or the stream ends. Returns the agent's error, if it sent one. A broken
    /// stream is not an error once the task's id is known, because the task can then be polled.
    async fn follow(
        &mut self,
        mut events: BoxStream<'static, Result<StreamResponse, A2AError>>,
    ) -> Result<Option<A2AError>, Failure> {
        while self.progress.outcome().is_none() {
            match events.next().await {
                Some(Ok(event)) => drop(self.apply_event(event, false).await?),
                Some(Err(error)) if error.code != error_code::INTERNAL_ERROR || self.progress.task().is_none() => {
                    return Ok(Some(error));
                }
                _ => break,
            }
        }
        Ok(None)
    }

    /// Logs what is new in `event`, and returns whether there was anything.
    async fn apply_event(&mut self, event: StreamResponse, polled: bool) -> Result<bool, Failure> {
        let messages = self.progress.apply_event(event, polled)?;
        if messages.is_empty() {
            return Ok(false);
        }
        (self.log)(messages).await.map(|()| true)
    }
}

fn has_message(task: &Task, id: &str) -> bool {
    task.history.iter().flatten().any(|message| message.message_id == id)
}

fn is_settled(state: &TaskState) -> bool {
    state.is_terminal() || matches!(state, TaskState::InputRequired | TaskState::AuthRequired)
}
