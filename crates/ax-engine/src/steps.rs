//! Durable steps, which an agent in another process records in a conversation.

mod command;

use std::sync::Arc;

use ax_core::conversation::{Conversation, StepReply, StepRequest, ToldToWait};
use ax_core::event::ConversationEvent::AgentCalled;
use ax_core::event::{Agent, Event, Files, Outcome, Reason, TurnStart};
use ax_core::id::Seq;
use ax_core::message::Message;
use ax_core::refusal::Refusal;
use ax_core::resource::Name;

pub use self::command::StepCommand;
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::hosts::Hosts;
use crate::models::Choice;
use crate::requests::{self, NewRun, Requests};
use crate::run::{Change, Log, Run, Session, changed};
use crate::subagents::{Call, SubAgents, end_turn};

pub struct Steps {
    pub(crate) requests: Arc<Requests>,
    pub(crate) subagents: Arc<SubAgents>,
    pub(crate) hosts: Arc<Hosts>,
}

/// How a client that is itself the agent joins a conversation.
pub struct Open {
    pub name: Name,
    pub idempotency_key: String,
    /// What the conversation is made from, if it does not exist.
    pub new: NewRun,
    /// The turn and the attempt that a client had before it lost its connection, or zero.
    pub turn: u64,
    pub attempt: u64,
}

/// Where a stream begins.
pub struct Opened {
    pub conversation: String,
    pub turn: Seq,
    pub attempt: u64,
    /// How many steps the turn has, and how many of them the stream has passed over.
    pub recorded: usize,
    pub skipped: usize,
    /// How many of the agent's messages are the turn's inputs, and how many it has said in the turn.
    pub inputs: usize,
    pub said: usize,
}

/// One request of an agent.
pub struct Step {
    pub request: StepRequest,
    /// For a call of a sub-agent: who that is, and its inputs.
    pub child: Option<(Choice, Vec<Message>)>,
    /// For a finish: why the agent has failed, or empty.
    pub error: String,
    /// Whether to wait for what the step waits for. Otherwise the agent is told that it may exit.
    pub block: bool,
}

impl From<StepRequest> for Step {
    fn from(request: StepRequest) -> Self {
        Self { request, child: None, error: String::new(), block: false }
    }
}

/// One agent's connection to a turn. Only the latest one of a conversation may record steps.
pub struct StepStream {
    steps: Arc<Steps>,
    run: Arc<Run>,
    number: u64,
    turn: Seq,
    attempt: u64,
    cursor: usize,
}

/// A client that disconnects leaves its turn open for the next client.
impl Drop for StepStream {
    fn drop(&mut self) {
        let mut session = self.run.session.lock();
        if session.is_current(self.number) && std::mem::take(&mut session.attached) {
            drop(session);
            self.run.kick();
        }
    }
}

impl Steps {
    /// Joins the turn for an agent that ax has called, and given `token`.
    pub async fn open_for_agent(self: &Arc<Self>, token: &str) -> Result<StepStream> {
        let expired = || Error::Denied("the token is not that of a call that is under way".into());
        let run = Session::run_of(token).and_then(|run| self.requests.runs.in_memory(run)).ok_or_else(expired)?;
        let log = run.lock().await?;
        let mut session = run.session.lock();
        let turn = log.open_turn().filter(|_| session.accepts(token)).ok_or_else(expired)?;
        Ok(StepStream {
            steps: self.clone(),
            run: run.clone(),
            number: session.open_stream(),
            turn: turn.seq,
            attempt: turn.attempt,
            cursor: 0,
        })
    }

    pub async fn open_for_client(self: &Arc<Self>, caller: Caller, open: Open) -> Result<StepStream> {
        let (name, runs) = (open.name, &self.requests.runs);
        let start = TurnStart {
            agent: Agent::Client,
            inputs: Vec::new(),
            approve_all: false,
            idempotency_key: open.idempotency_key,
        };
        let starting = |conversation: &Conversation| {
            conversation.start_turn(start.clone()).map_err(|refusal| Error::refused(&name, refusal))
        };
        let attach = |run: &Arc<Run>, turn, attempt| {
            let mut session = run.session.lock();
            session.attached = true;
            StepStream {
                steps: self.clone(),
                run: run.clone(),
                number: session.open_stream(),
                turn,
                attempt,
                cursor: 0,
            }
        };
        let reconnected = open.attempt != 0;
        if reconnected && open.turn == 0 {
            return Err(Error::Invalid("`attempt` needs the `turn` that it belongs to".into()));
        }
        let arrived = || vec![Event::Conversation(AgentCalled { reconnected })];
        loop {
            let Some(record) = self.requests.find(caller, &name).await? else {
                if open.turn != 0 {
                    return Err(Error::not_found(&name));
                }
                if !open.new.spec.workspaces.is_empty() {
                    let why = "spec.workspaces is for Tasks and for agents that ax calls; send the files as a snapshot";
                    return Err(Error::Invalid(why.into()));
                }
                let (creation, _pins) = self.requests.creation(caller, &name, open.new.clone()).await?;
                requests::check_creation(caller, &name, &creation)?;
                let created = Event::Created(Box::new(creation));
                let events = [vec![created], starting(&Conversation::default())?, arrived()].concat();
                let stream = attach(&runs.open_new(&name), Seq(2), 1);
                match runs.commit(vec![Change::create(&stream.run, events)]).await {
                    Err(Error::Exists(_)) => continue,
                    created => return created.map(|_| stream),
                }
            };
            let run = runs.open(&record);
            let log = run.lock().await?;
            log.check_alive().map_err(|refusal| Error::refused(&name, refusal))?;
            let conversation = log.conversation().ok_or_else(|| Error::not_found(&name))?;
            let keyed = conversation.turn_with_key(&start.idempotency_key);
            let keyed = Some(Seq(open.turn)).filter(|_| open.turn != 0).or(keyed);
            let joinable = conversation.open_turn().filter(|turn| turn.agent == Agent::Client).map(|turn| turn.seq);
            let latest = conversation.latest_turn().map_or(0, |turn| turn.attempt);
            let (turn, attempt, events) = match (keyed, joinable) {
                (Some(turn), _)
                    if conversation
                        .latest_turn()
                        .is_none_or(|latest| latest.seq != turn || latest.agent != Agent::Client) =>
                {
                    return Err(Error::Conflict(format!(
                        "{name}: the turn with that idempotency key is not its latest"
                    )));
                }
                _ if reconnected && open.attempt != latest => return Err(taken_over(&run)),
                (_, Some(turn)) => (turn, latest + u64::from(!reconnected), arrived()),
                (Some(turn), None) => (turn, latest, Vec::new()),
                (None, None) => {
                    let events = starting(conversation)?;
                    (Seq(log.record().last_seq.0 + events.len() as u64), 1, [events, arrived()].concat())
                }
            };
            let stream = attach(&run, turn, attempt);
            return log.append(events).await.map(|_| stream);
        }
    }
}

impl StepStream {
    /// A client may replay a turn that has ended, whose steps a saved state leaves out.
    async fn lock(&self) -> Result<Log> {
        let log = self.run.lock().await?;
        if log.open_turn().is_some() { Ok(log) } else { log.whole().await }
    }

    /// Skips the first `skip` steps and, with `skip_emitted`, all those that only emitted messages.
    pub async fn pass_over(&mut self, skip: u64, skip_emitted: bool) -> Result<Opened> {
        let (name, log) = (&self.run.name, self.lock().await?);
        let conversation = log.conversation().ok_or_else(|| Error::not_found(name))?;
        let turn = conversation.latest_turn().ok_or_else(|| Error::not_found(name))?;
        let recorded = turn.recorded_steps();
        let skip = usize::try_from(skip).ok().filter(|skip| *skip <= recorded).ok_or_else(|| {
            Error::OutOfRange(format!("{name}: cannot pass over {skip} steps, as the turn has {recorded}"))
        })?;
        self.cursor = if skip_emitted { skip.max(turn.emitted_steps()) } else { skip };
        let (inputs, said) = conversation.history.latest_turn(turn.agent.id());
        let conversation = name.name.clone();
        Ok(Opened {
            conversation,
            turn: self.turn,
            attempt: self.attempt,
            recorded,
            skipped: self.cursor,
            inputs,
            said,
        })
    }

    /// Records or replays a step. The reply is never `Again` or `StartChild`, and `End` comes back as `Done`.
    pub async fn answer(&mut self, step: Step) -> Result<StepReply> {
        self.answer_with(step, None).await
    }

    /// `files` are logged in one commit with the step's events.
    async fn answer_with(&mut self, step: Step, mut files: Option<Files>) -> Result<StepReply> {
        let Step { request: step, child, error, block } = step;
        let (run, mut changes) = (&self.run, self.run.changes());
        loop {
            changes.mark_unchanged();
            let log = self.lock().await?;
            let turn = log
                .conversation()
                .and_then(Conversation::latest_turn)
                .filter(|turn| (turn.seq, turn.attempt) == (self.turn, self.attempt));
            let current = run.session.lock().is_current(self.number) || log.open_turn().is_none();
            let Some(turn) = turn.filter(|_| current) else {
                return Err(taken_over(run));
            };
            // An agent that fails may not have replayed all its earlier steps, so the failure is not checked against
            // them.
            let decided =
                if error.is_empty() { turn.step(self.cursor, &step, now()) } else { Ok((Vec::new(), StepReply::End)) };
            let (events, reply) = match decided {
                Ok(decided) => decided,
                Err(refusal) => {
                    drop(log);
                    if let Refusal::Diverged(why) = &refusal {
                        end_turn(run, self.turn, Outcome::failed(Reason::ReplayDiverged, why)).await?;
                    }
                    return Err(Error::refused(&run.name, refusal));
                }
            };
            let joining = if let StepRequest::Join { call } = &step { Some(call.clone()) } else { None };
            run.session.lock().told_to_wait = (reply == StepReply::Waiting && !block).then_some(ToldToWait { joining });
            if let (StepReply::StartChild(id), StepRequest::Call { name }, Some((choice, inputs))) =
                (&reply, &step, &child)
            {
                let call =
                    Call { id: id.clone(), step: Some(name.clone()), choice: choice.clone(), inputs: inputs.clone() };
                self.steps.subagents.start(run, log, call).await?;
                continue;
            }
            let files = files.take().and_then(|files| changed(&log, files)).map(Event::files_changed);
            log.append(files.into_iter().chain(events).collect()).await?;
            self.cursor += usize::from(reply.advances());
            return Ok(match reply {
                StepReply::Again | StepReply::StartChild(_) => continue,
                StepReply::Waiting if block => {
                    let _ = changes.changed().await;
                    continue;
                }
                StepReply::End => {
                    let outcome =
                        if error.is_empty() { Outcome::default() } else { Outcome::failed(Reason::AgentFailed, error) };
                    end_turn(run, self.turn, outcome).await?;
                    StepReply::Done
                }
                reply => reply,
            });
        }
    }
}

fn taken_over(run: &Run) -> Error {
    Error::Aborted(format!("{}: another attempt has taken over", run.name))
}
