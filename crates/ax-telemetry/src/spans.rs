//! Folds a run's log into spans, in OpenTelemetry's conventions for generative AI.

use std::collections::HashMap;

use ax_core::budget::Spend;
use ax_core::egress::Verdict;
use ax_core::event::ConversationEvent::{
    AgentOutput, CallFailed, ContextExceeded, ContextReduced, ModelCalled, ModelReplied, SleepEnded, SleepStarted,
    StepFinished, StepStarted, ToolFinished, ToolStarted, TurnEnded, TurnStarted,
};
use ax_core::event::JobEvent::{Ended, ModelChosen};
use ax_core::event::TaskEvent::{Exited, ModelAnswered, ModelRequested, OccurrenceEnded, OccurrenceStarted};
use ax_core::event::{Agent, CallOutcome, Entry, Event, Outcome, TurnStart};
use ax_core::id::{RunId, Seq};
use ax_core::message::{Content, Message};
use ax_core::model::{ModelName, Provider};
use ax_core::resource::{Kind, Name};
use ax_core::trace::Context;
use serde_json::json;

use crate::label;
use crate::otlp::{Attribute, CLIENT, INTERNAL, Span, SpanEvent, Value, nanoseconds};

const MAX_SPAN_EVENTS: usize = 128;

/// Identifies an open span, so that a later event can end it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Key {
    /// The planner's model call. Only one runs at a time.
    Model,
    Request(Seq),
    Tool(String),
    Approval(String),
    Step(String),
    Sleep,
}

pub struct Tracer {
    run: RunId,
    name: Name,
    with_content: bool,
    /// The seq of the latest event. `now` is that event's time.
    seq: Seq,
    now: u64,
    /// The span of the run that started this one.
    parent_span: Option<Context>,
    model: Option<ModelName>,
    /// The span of the Task or the turn, and the seq from which its id is derived.
    root: Option<(Seq, Span)>,
    open: HashMap<Key, Span>,
    /// The arguments of each open tool call, by call id. They are kept only if content is captured.
    arguments: HashMap<String, String>,
    ended: Vec<Span>,
}

impl Tracer {
    pub fn new(run: RunId, name: Name, with_content: bool) -> Self {
        let (seq, now, parent_span, model, root, open, arguments, ended) = Default::default();
        Self { run, name, with_content, seq, now, parent_span, model, root, open, arguments, ended }
    }

    pub fn seq(&self) -> Seq {
        self.seq
    }

    /// Takes the next event, and returns the spans that end with it.
    pub fn apply(&mut self, entry: &Entry) -> Vec<Span> {
        (self.seq, self.now) = (entry.seq, nanoseconds(entry.time));
        self.follow_run(&entry.event);
        self.follow_calls(&entry.event);
        self.follow_waits(&entry.event);
        std::mem::take(&mut self.ended)
    }

    fn follow_run(&mut self, event: &Event) {
        match event {
            Event::Created(creation) => {
                self.parent_span = creation.parent.as_ref().and_then(|parent| parent.trace);
                self.begin_task();
            }
            Event::Forked(fork) => {
                self.parent_span = None;
                self.open.clear();
                self.model = fork.agent.as_ref().map_or(self.model.take(), model_of);
                // The rest of the turn is the fork's own span, in a trace of its own.
                if let Some((seq, span)) = self.root.take().filter(|_| fork.mid_turn) {
                    let agent = span.name.strip_prefix("invoke_agent ").unwrap_or_default();
                    self.begin_root(seq, fork.agent.as_ref().map_or(agent, Agent::id));
                }
                self.begin_task();
            }
            Event::Conversation(TurnStarted(start)) => self.begin_turn(start),
            // Each occurrence is a trace of its own, as a turn is.
            Event::Task(OccurrenceStarted { .. }) => _ = self.begin_root(self.seq, &self.name.name.clone()),
            Event::Task(OccurrenceEnded(outcome)) => self.end_root(outcome),
            Event::Job(ModelChosen(settings)) => self.model = Some(settings.model.clone()),
            Event::Task(Exited { exit_code }) => {
                self.describe_root("process.exit.code", Value::Int((*exit_code).into()))
            }
            Event::Conversation(AgentOutput { messages, .. }) => self.note_output(messages),
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => self.end_root(outcome),
            Event::Interrupted => {
                self.cut_off(|key| !matches!(key, Key::Approval(_) | Key::Sleep));
                self.add_span_event("ax.interrupted", Vec::new());
            }
            Event::Waiting { reason, .. } => {
                self.add_span_event("ax.waiting", vec![Attribute::new("ax.reason", reason.to_string().as_str())]);
            }
            Event::Egress { decision, .. } if decision.verdict == Verdict::Denied => {
                let port = Attribute::new("server.port", u64::from(decision.port));
                self.add_span_event(
                    "ax.egress.denied",
                    vec![Attribute::new("server.address", decision.host.as_str()), port],
                );
            }
            _ => {}
        }
    }

    fn follow_calls(&mut self, event: &Event) {
        let with_content = self.with_content;
        match event {
            Event::Conversation(ModelCalled) => self.begin_chat(Key::Model, None),
            Event::Task(ModelRequested { request, .. }) if !request.model.is_empty() => {
                self.begin_chat(Key::Request(self.seq), Some(&request.model));
            }
            Event::Conversation(ModelReplied { messages, .. }) => {
                self.note_output(messages);
                self.end(&Key::Model, |span| {
                    charge(span, event);
                    if with_content {
                        span.set("gen_ai.output.messages", to_json(messages, true).as_str());
                    }
                });
            }
            Event::Task(ModelAnswered(answer)) => self.end(&Key::Request(answer.request), |span| {
                charge(span, event);
                match answer.reply.as_ref().map(|reply| reply.status) {
                    Some(status @ 400..) => span.fail(&status.to_string(), ""),
                    _ if !answer.error.is_empty() => span.fail("ModelFailed", if_captured(with_content, &answer.error)),
                    _ => {}
                }
            }),
            Event::Conversation(
                CallFailed { error, .. } | ContextExceeded { error } | ContextReduced { error, .. },
            ) => {
                self.end(&Key::Model, |span| span.fail("ModelFailed", if_captured(with_content, error)));
            }
            Event::Conversation(ToolStarted { call, .. }) => {
                self.begin(Key::Tool(call.clone()), "execute_tool".into())
                    .set("gen_ai.operation.name", "execute_tool")
                    .set("gen_ai.tool.call.id", call.as_str());
            }
            Event::Conversation(ToolFinished { call, name, outcome, output, .. }) => {
                let arguments = self.arguments.remove(call);
                self.end(&Key::Tool(call.clone()), |span| {
                    span.set("gen_ai.tool.name", name.as_str()).name = format!("execute_tool {name}");
                    if let Some(arguments) = arguments {
                        span.set("gen_ai.tool.call.arguments", arguments.as_str());
                        span.set("gen_ai.tool.call.result", output.as_str());
                    }
                    if *outcome != CallOutcome::Succeeded {
                        span.fail(&label(serde_json::to_value(outcome)), "");
                    }
                });
            }
            // Any other event that charges for the planner's call, such as a summary of its history, ends the call too.
            _ if Spend::of(event).is_some_and(|spend| spend.model_calls == 0) => {
                self.end(&Key::Model, |span| charge(span, event));
            }
            _ => {}
        }
    }

    fn follow_waits(&mut self, event: &Event) {
        match event {
            Event::ApprovalRequested(question) => _ = self.begin(Key::Approval(question.id.clone()), "approval".into()),
            Event::ApprovalDecided { id, approved, .. } => {
                self.end(&Key::Approval(id.clone()), |span| _ = span.set("ax.approved", Value::Bool(*approved)));
            }
            Event::Conversation(StepStarted { name }) => {
                _ = self.begin(Key::Step(name.clone()), "step".into()).set("ax.step", name.as_str())
            }
            Event::Conversation(StepFinished { name, .. }) => self.end(&Key::Step(name.clone()), |_| {}),
            Event::Conversation(SleepStarted { .. }) => _ = self.begin(Key::Sleep, "sleep".into()),
            Event::Conversation(SleepEnded) => self.end(&Key::Sleep, |_| {}),
            _ => {}
        }
    }

    fn span(&self, seq: Seq, parent_span: Option<Context>, name: String) -> Span {
        let Context { trace, span } = Context::new(self.run, seq, parent_span);
        let parent_span_id = parent_span.map(|parent_span| parent_span.span.into()).unwrap_or_default();
        let (trace_id, span_id) = (trace.into(), span.into());
        let mut span =
            Span { trace_id, span_id, parent_span_id, name, kind: INTERNAL, start: self.now, ..Span::default() };
        span.set("ax.atespace", self.name.atespace.as_str())
            .set("ax.run", self.name.to_string().as_str())
            .set("ax.run.uid", self.run.to_string().as_str())
            .set("ax.seq", self.seq.0);
        if self.name.kind == Kind::Conversation {
            span.set("gen_ai.conversation.id", self.name.name.as_str());
        }
        span
    }

    fn begin_root(&mut self, seq: Seq, agent: &str) -> &mut Span {
        let mut span = self.span(seq, self.parent_span, format!("invoke_agent {agent}"));
        span.set("gen_ai.operation.name", "invoke_agent").set("gen_ai.agent.name", agent);
        &mut self.root.insert((seq, span)).1
    }

    fn begin_task(&mut self) {
        if self.name.kind.is_job() {
            self.begin_root(Seq(0), &self.name.name.clone());
        }
    }

    fn begin_turn(&mut self, start: &TurnStart) {
        self.end_root(&Outcome::default());
        self.model = model_of(&start.agent);
        let inputs = self.with_content.then(|| to_json(&start.inputs, false));
        let span = self.begin_root(self.seq, start.agent.id());
        span.kind = if matches!(start.agent, Agent::Remote { .. }) { CLIENT } else { INTERNAL };
        span.attributes.extend(inputs.map(|inputs| Attribute::new("gen_ai.input.messages", inputs.as_str())));
    }

    fn describe_root(&mut self, key: &str, value: Value) {
        if let Some((_, root)) = &mut self.root {
            root.set(key, value);
        }
    }

    fn note_output(&mut self, messages: &[Message]) {
        if !self.with_content || messages.iter().all(|message| message.internal_only) {
            return;
        }
        self.describe_root("gen_ai.output.messages", to_json(messages, true).as_str().into());
        for message in messages {
            if let Content::ToolCall(call) = &message.content {
                self.arguments.insert(call.id.clone(), call.arguments.to_string());
            }
        }
    }

    fn end_root(&mut self, outcome: &Outcome) {
        self.cut_off(|_| true);
        self.arguments.clear();
        let Some((_, mut span)) = self.root.take() else { return };
        span.set("gen_ai.provider.name", self.model.as_ref().map_or("ax", provider_of)).end = self.now;
        if let Some(model) = &self.model {
            span.set("gen_ai.request.model", model.name.as_str());
        }
        if let Some(reason) = outcome.reason {
            span.fail(&reason.to_string(), if_captured(self.with_content, &outcome.message));
        }
        self.ended.push(span);
    }

    fn add_span_event(&mut self, name: &str, attributes: Vec<Attribute>) {
        match &mut self.root {
            Some((_, root)) if root.events.len() >= MAX_SPAN_EVENTS => root.dropped_events += 1,
            Some((_, root)) => root.events.push(SpanEvent { time: self.now, name: name.into(), attributes }),
            None => {}
        }
    }

    fn begin(&mut self, key: Key, name: String) -> &mut Span {
        self.cut_off(|open| *open == key);
        let parent_span = self.root.as_ref().map(|(seq, _)| Context::new(self.run, *seq, self.parent_span));
        let span = self.span(self.seq, parent_span, name);
        self.open.entry(key).or_insert(span)
    }

    fn begin_chat(&mut self, key: Key, named: Option<&str>) {
        let Some(model) = self.model.clone() else { return };
        let name = named.unwrap_or(&model.name);
        self.begin(key, format!("chat {name}"))
            .set("gen_ai.operation.name", "chat")
            .set("gen_ai.provider.name", provider_of(&model))
            .set("gen_ai.request.model", name)
            .kind = CLIENT;
    }

    fn end(&mut self, key: &Key, finish: impl FnOnce(&mut Span)) {
        if let Some(mut span) = self.open.remove(key) {
            finish(&mut span);
            self.ended.push(Span { end: self.now, ..span });
        }
    }

    /// Ends the spans whose own end will never be logged.
    fn cut_off(&mut self, chosen: impl Fn(&Key) -> bool) {
        for (_, mut span) in self.open.extract_if(|key, _| chosen(key)) {
            span.fail("Interrupted", "");
            self.ended.push(Span { end: self.now, ..span });
        }
    }
}

fn model_of(agent: &Agent) -> Option<ModelName> {
    agent.settings().map(|settings| settings.model.clone())
}

fn provider_of(model: &ModelName) -> &'static str {
    if model.provider == Provider::Google { "gcp.gemini" } else { model.provider.name() }
}

/// Returns `message` only if content is captured, because an error may quote a prompt or an output.
fn if_captured(with_content: bool, message: &str) -> &str {
    if with_content { message } else { "" }
}

fn charge(span: &mut Span, event: &Event) {
    let Spend { usage, cost_usd, .. } = Spend::of(event).unwrap_or_default();
    span.set("gen_ai.usage.input_tokens", usage.prompt_tokens)
        .set("gen_ai.usage.output_tokens", usage.completion_tokens);
    span.attributes.extend(cost_usd.map(|cost| Attribute::new("ax.cost_usd", Value::Double(cost))));
}

/// Returns `messages` as one JSON message in OpenTelemetry's format. Private messages and media are left out.
fn to_json(messages: &[Message], is_output: bool) -> String {
    let part = |message: &Message| match &message.content {
        _ if message.internal_only => None,
        Content::Text { text } => Some(json!({"type": "text", "content": text})),
        Content::Thought { summary, .. } => Some(json!({"type": "reasoning", "content": summary.join("\n")})),
        Content::ToolCall(call) => {
            Some(json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}))
        }
        Content::ToolResult(result) => {
            Some(json!({"type": "tool_call_response", "id": result.call_id, "response": result.response}))
        }
        _ => None,
    };
    let parts: Vec<_> = messages.iter().filter_map(part).collect();
    let reason = if parts.iter().any(|part| part["type"] == "tool_call") { "tool_call" } else { "stop" };
    let message = match is_output {
        true => json!({"role": "assistant", "parts": parts, "finish_reason": reason}),
        false => json!({"role": "user", "parts": parts}),
    };
    json!([message]).to_string()
}
