//! The stream on which an agent in another process records durable steps.

mod command;

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::{Conversation, StepReply, StepRequest};
use ax_core::event::{Agent, Event, Files, Outcome, Reason, TurnStart};
use ax_core::id::Seq;
use ax_core::message::{Message, USER};
use ax_core::refusal::Refusal;
use ax_core::resource::Kind;
use ax_proto::v1::step_reply::{self, Empty, Reply};
use ax_proto::v1::step_request::{Open, Request as Part};
use ax_proto::v1::{self};
use tonic::Streaming;

use super::{Api, first, parse_profile};
use crate::agents::Choice;
use crate::api::Outbox;
use crate::caller::Caller;
use crate::driver::{Call, end_turn, start_child};
use crate::error::{Error, Result};
use crate::requests;
use crate::run::{Change, Run, Session, Wait, commit, new_id, now};
use crate::sandbox::changed;
use crate::server::Server;

/// The role of an agent's plain text.
const ASSISTANT: &str = "assistant";

/// A sandbox is no `caller`, and needs a token.
pub(super) async fn serve(
    server: &'static Server,
    caller: Option<Caller>,
    mut requests: Streaming<v1::StepRequest>,
    outbox: Outbox<v1::StepReply>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(Error::Invalid("the first request of a stream of steps is `open`".into()));
    };
    let (skip, skip_emitted) = (open.skip, open.skip_emitted);
    let mut stream = if let Some(caller) = caller.filter(|_| open.token.is_empty()) {
        Stream::of_client(server, caller, open).await?
    } else {
        Stream::of_agent(server, &open.token).await?
    };
    let mut reply = Reply::Opened(stream.pass_over(skip, skip_emitted).await?);
    loop {
        outbox.send(v1::StepReply { reply: Some(reply) }).await?;
        let next = async {
            match requests.message().await? {
                Some(v1::StepRequest { request: Some(Part::Command(command)), .. }) => {
                    stream.command(command).await.map(Some)
                }
                Some(request) => stream.answer(request, None).await.map(Some),
                None => Ok(None),
            }
        };
        let Some(next) = server.stopping.run_until_cancelled(next).await.ok_or(Error::Stopping)?? else {
            return Ok(());
        };
        reply = next;
    }
}

struct Stream {
    run: Arc<Run>,
    number: u64,
    turn: Seq,
    attempt: u64,
    cursor: usize,
}

/// A client that goes away leaves its turn open for the next.
impl Drop for Stream {
    fn drop(&mut self) {
        let mut session = self.run.session.lock();
        if session.is_current(self.number) && std::mem::take(&mut session.attached) {
            drop(session);
            self.run.kick();
        }
    }
}

impl Stream {
    async fn of_agent(server: &Server, token: &str) -> Result<Self> {
        let expired = || Error::Denied("the token is not that of a call that is under way".into());
        let run = Session::run_of(token).and_then(|run| server.runs.in_memory(run)).ok_or_else(expired)?;
        let log = run.lock().await?;
        let mut session = run.session.lock();
        let turn = log.conversation.open_turn().filter(|_| session.accepts(token)).ok_or_else(expired)?;
        Ok(Self { run: run.clone(), number: session.open_stream(), turn: turn.seq, attempt: turn.attempt, cursor: 0 })
    }

    async fn of_client(server: &'static Server, caller: Caller, open: Open) -> Result<Self> {
        let name =
            requests::new_name(open.atespace.parse()?, Kind::Conversation, open.conversation, &open.idempotency_key)?;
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
            Self { run: run.clone(), number: session.open_stream(), turn, attempt, cursor: 0 }
        };
        let (new, reconnected) = (open.create.unwrap_or_default(), open.attempt != 0);
        if reconnected && open.turn == 0 {
            return Err(Error::Invalid("`attempt` needs the `turn` that it belongs to".into()));
        }
        let arrived = || vec![Event::AgentCalled { reconnected }];
        loop {
            let Some(record) = requests::find(server, caller, &name).await? else {
                if open.turn != 0 {
                    return Err(Error::not_found(&name));
                }
                let spec = parse_profile(&new.spec_json)?;
                if !spec.workspaces.is_empty() {
                    let why = "spec.workspaces is for Tasks and for agents that ax calls; send the files as a snapshot";
                    return Err(Error::Invalid(why.into()));
                }
                let (mut creation, _pin) =
                    Api(server).creation(caller, &name, new.labels.clone(), spec, &new.snapshot).await?;
                creation.folder = super::changes::origin(new.folder.clone())?;
                requests::check_creation(caller, &name, &creation)?;
                let created = Event::Created(Box::new(creation));
                let events = [vec![created], starting(&Conversation::default())?, arrived()].concat();
                let stream = attach(&server.runs.open(server, new_id(), &name), Seq(2), 1);
                match commit(server, vec![Change::create(&stream.run, events)]).await {
                    Err(Error::Exists(_)) => continue,
                    created => return created.map(|_| stream),
                }
            };
            let run = requests::open(server, &record);
            let log = run.lock().await?;
            log.check_alive().map_err(|refusal| Error::refused(&name, refusal))?;
            let (conversation, keyed) = (&log.conversation, log.conversation.turn_with_key(&start.idempotency_key));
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

    async fn pass_over(&mut self, skip: u64, skip_emitted: bool) -> Result<step_reply::Opened> {
        let (name, log) = (&self.run.name, self.run.lock().await?);
        let turn = log.conversation.latest_turn().ok_or_else(|| Error::not_found(name))?;
        let recorded = turn.recorded_steps();
        let skip = usize::try_from(skip).ok().filter(|skip| *skip <= recorded).ok_or_else(|| {
            Error::OutOfRange(format!("{name}: cannot pass over {skip} steps, as the turn has {recorded}"))
        })?;
        self.cursor = if skip_emitted { skip.max(turn.emitted_steps()) } else { skip };
        let (inputs, said) = log.conversation.history.latest_turn(turn.agent.id());
        Ok(step_reply::Opened {
            conversation: name.name.clone(),
            recorded: recorded as u64,
            turn: self.turn.0,
            attempt: self.attempt,
            skipped: self.cursor as u64,
            inputs: inputs as u64,
            said: said as u64,
        })
    }

    /// `files` are logged in one commit with the step's events.
    async fn answer(&mut self, request: v1::StepRequest, mut files: Option<Files>) -> Result<Reply> {
        let (block, Parsed { step, child, error }) = (request.block, parse(request)?);
        let (run, mut changes) = (&self.run, self.run.changes());
        loop {
            changes.mark_unchanged();
            let log = run.lock().await?;
            let turn =
                log.conversation.latest_turn().filter(|turn| (turn.seq, turn.attempt) == (self.turn, self.attempt));
            let current = run.session.lock().is_current(self.number) || log.conversation.open_turn().is_none();
            let Some(turn) = turn.filter(|_| current) else {
                return Err(taken_over(run));
            };
            // An agent that fails need not have got as far as it did before.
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
            run.session.lock().told_to_wait = (reply == StepReply::Waiting && !block).then_some(Wait { joining });
            if let (StepReply::StartChild(id), Some((name, choice, inputs))) = (&reply, &child) {
                start_child(
                    run,
                    log,
                    Call { id: id.clone(), step: Some(name.clone()), choice: choice.clone(), inputs: inputs.clone() },
                )
                .await?;
                continue;
            }
            let files = files.take().and_then(|files| changed(&log, files)).map(|files| Event::FilesChanged { files });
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
                    Reply::Done(Empty {})
                }
                StepReply::Result(result) => Reply::Result(result.bytes().into()),
                StepReply::Run => Reply::Run(Empty {}),
                StepReply::Unknown => Reply::Unknown(Empty {}),
                StepReply::Done => Reply::Done(Empty {}),
                StepReply::Waiting => Reply::Waiting(Empty {}),
                StepReply::Decision { approved, comment } => {
                    Reply::Decision(step_reply::Decision { approved, comment })
                }
                StepReply::Child { call, conversation } => Reply::Child(step_reply::Child { call, conversation }),
                StepReply::Joined { succeeded, output } => Reply::Joined(step_reply::Joined { succeeded, output }),
            });
        }
    }
}

fn taken_over(run: &Run) -> Error {
    Error::Aborted(format!("{}: another attempt has taken over", run.name))
}

struct Parsed {
    step: StepRequest,
    /// The step's name, the agent and its inputs, for a call.
    child: Option<(String, Choice, Vec<Message>)>,
    /// For a finish.
    error: String,
}

fn parse(request: v1::StepRequest) -> Result<Parsed> {
    let messages = |sent: Vec<v1::Message>, role| {
        sent.into_iter().map(|message| message.parse(role)).collect::<Result<Vec<_>, _>>()
    };
    let (mut child, mut error) = (None, String::new());
    let step = match request.request {
        Some(Part::Begin(begin)) => StepRequest::Begin { name: begin.name, idempotent: begin.idempotent },
        Some(Part::Record(record)) => StepRequest::Record { name: record.name, result: record.result.into() },
        Some(Part::Sleep(sleep)) => {
            StepRequest::Sleep { name: sleep.name, duration: Duration::from_millis(sleep.milliseconds) }
        }
        Some(Part::Approve(approve)) => StepRequest::Approve { name: approve.name, question: approve.question },
        Some(Part::Join(join)) => StepRequest::Join { call: join.call },
        Some(Part::Emit(emit)) => StepRequest::Emit { name: emit.name, messages: messages(emit.messages, ASSISTANT)? },
        Some(Part::Call(call)) => {
            let choice = Choice { agent: call.agent, config: call.agent_config, model: String::new() };
            child = Some((call.name.clone(), choice, messages(call.inputs, USER)?));
            StepRequest::Call { name: call.name }
        }
        Some(Part::Finish(finish)) => {
            error = finish.error;
            StepRequest::Finish
        }
        Some(Part::Open(_) | Part::Command(_)) | None => {
            return Err(Error::Invalid("after `open`, each request is one step".into()));
        }
    };
    Ok(Parsed { step, child, error })
}
