//! Plays seeded turns against a made-up world, and then takes each up again from every prefix of its log.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{Action, Effect, StepReply, StepRequest};
use crate::event::ConversationEvent::{SleepEnded, TurnEnded};
use crate::event::{Creation, Entry, Event, Outcome, Reason, TurnStart};
use crate::id::{RunId, Seq};
use crate::message::{Content, Message};
use crate::resource::Kind;
use crate::state::State;
use crate::{Timestamp, later};

struct World {
    state: State,
    /// As the store has it.
    log: Vec<Value>,
    now: Timestamp,
    /// Once they are used up, nothing goes wrong any more.
    dice: Vec<u8>,
}

fn planner() -> Value {
    let delegates = json!([{"id": "helper", "description": ""}]);
    json!({"kind": "planner", "model": "openai/m", "baseUrl": "", "keyed": false, "timeout": "1m", "maxSteps": 6, "delegates": delegates})
}

fn turn_of(agent: Value, approve_all: bool) -> TurnStart {
    let inputs = [Message::text("user", "go")];
    serde_json::from_value(json!({"agent": agent, "inputs": inputs, "approveAll": approve_all})).unwrap()
}

fn turns() -> impl Strategy<Value = TurnStart> {
    let agents = prop::sample::select(vec![planner(), planner(), json!({"kind": "remote", "id": "helper"})]);
    (agents, any::<bool>()).prop_map(|(agent, approve_all)| turn_of(agent, approve_all))
}

fn dice() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..24)
}

impl World {
    /// What a server has after a crash.
    fn recover(log: &[Value], dice: &[u8]) -> Self {
        let creation = Creation::new(Kind::Conversation, Default::default(), Default::default());
        let mut world = Self {
            state: State::new(&creation, Timestamp::UNIX_EPOCH),
            log: log.to_vec(),
            now: Timestamp::UNIX_EPOCH,
            dice: dice.to_vec(),
        };
        for entry in log {
            let entry: Entry = serde_json::from_value(entry.clone()).unwrap();
            world.state.apply(&entry);
            world.now = entry.time;
        }
        world
    }

    fn start(turn: TurnStart, dice: &[u8]) -> Self {
        let mut world = Self::recover(&[], dice);
        world.append(world.state.conversation().unwrap().start_turn(turn).unwrap());
        world
    }

    fn append(&mut self, events: Vec<Event>) {
        for event in events {
            let entry = Entry { by: None, seq: Seq(self.log.len() as u64 + 2), time: self.now, event };
            self.state.apply(&entry);
            self.log.push(serde_json::to_value(&entry).unwrap());
        }
    }

    fn log(&mut self, event: Value) {
        self.append(vec![serde_json::from_value(event).unwrap()]);
    }

    fn roll(&mut self, sides: u8) -> u8 {
        self.dice.pop().map_or(0, |die| die % sides)
    }

    fn logged(&self, kind: &str, key: &str, value: &str) -> Option<&Value> {
        self.log.iter().rfind(|event| event["type"] == kind && event[key] == value)
    }

    /// Does as the driver and the user would, until the turn ends.
    fn play(&mut self) {
        for _ in 0..500 {
            if self.state.conversation().unwrap().open_turn().is_none() {
                return self.check_history();
            }
            match self.state.conversation().unwrap().next(self.now, false) {
                Action::Log(events) => self.append(events),
                Action::End(outcome) => self.append(vec![Event::Conversation(TurnEnded(outcome))]),
                Action::Perform(Effect::Model) => self.call_model(),
                Action::Perform(Effect::Agent) => self.call_agent(),
                Action::Perform(Effect::Tool { call, .. }) => self.run_command(&call),
                Action::Delegate { call, agent, .. } => {
                    assert_eq!(self.logged("child_started", "call", &call), None);
                    let run = RunId(uuid::Uuid::nil());
                    self.log(
                        json!({"type": "child_started", "call": call, "agent": agent, "conversation": "c", "run": run}),
                    );
                }
                Action::Idle { until } => self.end_wait(until),
            }
        }
        panic!("the turn does not end: {:#?}", self.log);
    }

    fn fail_call(&mut self) {
        let failed = || Event::Conversation(TurnEnded(Outcome::failed(Reason::Error, "down")));
        self.append(vec![self.state.conversation().unwrap().retry("down", None, self.now).unwrap_or_else(failed)]);
    }

    fn call_model(&mut self) {
        let mut turn = self.log.iter().rev().take_while(|event| event["type"] != "turn_started");
        let replied = turn.find(|event| event["type"] == "model_replied");
        assert!(replied.is_none_or(|reply| reply["messages"][0]["type"] == "tool_call"), "the answer was logged");
        self.check_history();
        self.log(json!({"type": "model_called"}));
        let messages = match self.roll(6) {
            0 => vec![Message::text("model", "done")],
            1 => return self.fail_call(),
            count => Vec::from_iter((1..count).map(|_| {
                let name = ["bash", "bash", "helper", "no_such_tool"][usize::from(self.roll(4))];
                let arguments = json!({"command": "true", "prompt": "help"});
                let call =
                    json!({"role": "model", "type": "tool_call", "id": "call", "name": name, "arguments": arguments});
                serde_json::from_value(call).unwrap()
            })),
        };
        self.append(vec![self.state.conversation().unwrap().model_replied(
            messages,
            Default::default(),
            None,
            false,
            false,
        )]);
    }

    fn call_agent(&mut self) {
        let last = self.state.conversation().unwrap().history.seen_by("helper").pop().unwrap();
        assert_eq!(super::question_in(&last), None, "the agent is called before it has its answer");
        self.log(json!({"type": "agent_called"}));
        self.log(json!({"type": "agent_output", "messages": [Message::text("agent", "working")]}));
        match self.roll(3) {
            0 => self.append(vec![Event::Conversation(TurnEnded(Outcome::default()))]),
            1 => self.fail_call(),
            _ => {
                let question = json!({"role": "agent", "type": "confirmation", "id": "q", "question": "May I?"});
                self.log(json!({"type": "agent_output", "messages": [question]}));
                self.log(json!({"type": "agent_returned"}));
            }
        }
    }

    fn run_command(&mut self, call: &str) {
        assert_eq!(self.logged("tool_finished", "call", call), None, "a logged result is computed again");
        let approved = self.logged("approval_decided", "id", call).map(|decided| decided["approved"] == true);
        assert!(approved.unwrap_or(self.state.conversation().unwrap().open_turn().unwrap().approve_all));
        assert!(self.logged("tool_started", "call", call).is_none_or(|started| started["repeatable"] == true));
        let repeatable = self.roll(2) == 0;
        self.log(json!({"type": "tool_started", "call": call, "repeatable": repeatable}));
        self.log(json!({"type": "tool_finished", "call": call, "name": "bash", "outcome": "succeeded", "output": ""}));
    }

    fn end_wait(&mut self, until: Option<Timestamp>) {
        let (turn, status) = (self.state.conversation().unwrap().open_turn().unwrap(), &self.state.summary.status);
        let child = turn.open_children().last().map(|child| child.call.clone());
        if self.state.conversation().unwrap().pending().is_some() {
            assert_eq!(status.reason, Some(Reason::AwaitingApproval));
            let approved = self.roll(3) < 2;
            self.append(self.state.decide("", approved, "").unwrap().1);
        } else if let Some(call) = child {
            let ended = Entry {
                by: None,
                seq: Seq(3),
                time: self.now,
                event: Event::Conversation(TurnEnded(Outcome::default())),
            };
            self.append(turn.observe(&call, &[ended], None).events);
        } else if let Some(until) = until {
            self.now = until;
        } else {
            assert_eq!(status.reason, Some(Reason::Forked), "the turn waits for nothing: {:#?}", self.log);
            self.append(self.state.resume().unwrap());
        }
    }

    /// Providers refuse a history unless each call has one result, in the order of the calls.
    fn check_history(&self) {
        let (mut calls, mut results) = (Vec::new(), Vec::new());
        for message in self.state.conversation().unwrap().history.seen_by("") {
            match message.content {
                Content::ToolCall(call) => calls.push(call.id),
                Content::ToolResult(result) => results.push(result.call_id),
                _ => {}
            }
        }
        assert_eq!(calls, results);
    }

    /// Runs a program of durable steps from its start, and returns the steps whose work it did.
    fn run_program(&mut self, program: &[u8]) -> Vec<String> {
        let mut worked = Vec::new();
        self.log(json!({"type": "agent_called"}));
        for (cursor, kind) in program.iter().enumerate() {
            let name = cursor.to_string();
            let mut request = match kind % 4 {
                0 | 1 => StepRequest::Begin { name: name.clone(), idempotent: kind % 4 == 0 },
                2 => StepRequest::Sleep { name: name.clone(), duration: Duration::from_secs(9) },
                _ => StepRequest::Approve { name: name.clone(), question: "May I?".into() },
            };
            loop {
                let turn = self.state.conversation().unwrap().open_turn().unwrap();
                let (events, reply) = turn.step(cursor, &request, self.now).unwrap();
                self.append(events);
                match reply {
                    StepReply::Run | StepReply::Unknown => {
                        worked.extend((reply == StepReply::Run).then(|| name.clone()));
                        request = StepRequest::Record { name: name.clone(), result: name.clone().into_bytes().into() };
                    }
                    StepReply::Waiting if kind % 4 == 2 => {
                        self.now = later(self.now, Duration::from_secs(9));
                        assert_eq!(
                            self.state.conversation().unwrap().next(self.now, true),
                            Action::Log(vec![Event::Conversation(SleepEnded)])
                        );
                        self.append(vec![Event::Conversation(SleepEnded)]);
                    }
                    StepReply::Waiting => self.end_wait(None),
                    StepReply::Again => {}
                    StepReply::Result(result) => break assert_eq!(result.bytes(), name.as_bytes()),
                    reply => break assert!(reply.advances(), "{reply:?}"),
                }
            }
        }
        worked
    }
}

/// Every state that a turn went through, as a server finds it after a crash.
fn crashes(turn: TurnStart, first: &[u8], then: &[u8]) -> Vec<World> {
    let mut world = World::start(turn, first);
    world.play();
    (1..world.log.len()).map(|length| World::recover(&world.log[..length], then)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_turn_ends_after_a_crash_at_any_event_and_computes_no_logged_result_again(turn in turns(), first in dice(), then in dice()) {
        for mut world in crashes(turn, &first, &then) {
            world.play();
            prop_assert!(world.state.summary.status.phase.is_ended());
        }
    }

    #[test]
    fn a_state_that_was_saved_at_any_event_decides_as_the_whole_one(turn in turns(), next in turns(), first in dice(), then in dice()) {
        let mut whole = World::start(turn, &first);
        whole.play();
        whole.dice = then;
        whole.append(whole.state.conversation().unwrap().start_turn(next).unwrap());
        whole.play();
        for saved_at in 0..whole.log.len() {
            let mut world = World::recover(&whole.log[..saved_at], &[]);
            let mut saved = State::from_saved(world.state.clone().save(Seq(1000)).unwrap()).unwrap();
            for entry in &whole.log[saved_at..] {
                let entry: Entry = serde_json::from_value(entry.clone()).unwrap();
                [&mut world.state, &mut saved].into_iter().for_each(|state| state.apply(&entry));
                if saved.needs_whole() {
                    saved = world.state.clone();
                }
                let [expected, found] = [&world.state, &saved].map(|state| {
                    let conversation = state.conversation().unwrap();
                    let calls_model = conversation.open_turn().is_some_and(|turn| turn.agent.settings().is_some());
                    let shown = calls_model.then(|| Vec::from_iter(conversation.window.shown(&conversation.history)));
                    (&state.summary, conversation.next(entry.time, false), shown)
                });
                prop_assert_eq!(found, expected);
            }
        }
    }

    #[test]
    fn every_state_can_be_cancelled_and_leaves_the_conversation_usable(turn in turns(), first in dice()) {
        for mut world in crashes(turn, &first, &[]) {
            let before = world.log.len();
            world.append(world.state.cancel());
            world.play();
            prop_assert_eq!(world.log.len(), before + 2);
            prop_assert_eq!(world.state.summary.status.reason, Some(Reason::Cancelled));
            prop_assert!(world.state.conversation().unwrap().start_turn(turn_of(planner(), false)).is_ok());
        }
    }

    #[test]
    fn a_fork_at_any_event_waits_and_then_starts_nothing_that_its_source_had_started(turn in turns(), first in dice(), then in dice()) {
        for mut world in crashes(turn, &first, &then) {
            let shared = world.log.clone();
            world.log(json!({"type": "forked", "source": "s", "midTurn": true}));
            prop_assert_eq!(world.state.conversation().unwrap().next(world.now, false), Action::Idle { until: None });
            world.play();
            for started in world.log[shared.len()..].iter().filter(|event| event["type"] == "tool_started") {
                prop_assert!(!shared.iter().any(|event| event["type"] == "tool_started" && event["call"] == started["call"]));
            }
        }
    }

    #[test]
    fn a_program_that_crashes_at_any_event_repeats_only_an_idempotent_step_with_no_result(program in dice()) {
        let mut whole = World::start(turn_of(json!({"kind": "client"}), false), &[]);
        whole.run_program(&program);
        for length in 1..=whole.log.len() {
            let mut world = World::recover(&whole.log[..length], &[]);
            let is_new = |name: &String| ["step_started", "step_finished"].iter().all(|kind| world.logged(kind, "name", name).is_none());
            let steps = program.iter().enumerate().filter(|(_, kind)| *kind % 4 < 2);
            let left: Vec<String> = steps.map(|(cursor, _)| cursor.to_string()).filter(is_new).collect();
            prop_assert_eq!(world.run_program(&program), left);
            prop_assert_eq!(world.state.conversation().unwrap().open_turn().unwrap().recorded_steps(), program.len());
        }
    }
}
