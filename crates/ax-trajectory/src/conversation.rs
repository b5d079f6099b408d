//! The trajectory of a conversation.

use std::collections::HashMap;

use ax_agents::{planner, skills};
use ax_core::event::ConversationEvent::{
    AgentOutput, AskedAgain, Compacted, ModelReplied, SkillsFound, ToolFinished, ToolImages, ToolsListed, TurnStarted,
};
use ax_core::event::{Agent, Entry, Event, ServerTool, Skill};
use ax_core::message::{Content, Media, Message};
use ax_core::summary::RunDocument;
use serde_json::json;

use crate::atif::{Metrics, Step, Trajectory, extra};
use crate::item::{Item, Part, Role};
use crate::request::function;

const BUILT_IN: &str = "The built-in instructions and tools are those of the version of ax that made this export. The \
    log has only the names of MCP servers' tools.";

struct Reader<'a> {
    run: &'a RunDocument,
    trajectory: Trajectory,
    /// The inputs of the latest turn. They wait for its system prompt, which depends on the skills that it finds.
    inputs: Option<(&'a Entry, &'a [Message])>,
    agent: Option<&'a Agent>,
    skills: &'a [Skill],
    system_prompt: String,
    images: HashMap<&'a str, &'a [Media]>,
}

/// `subagents` has the trajectories of sub-agents, by the id of the call that started each. Returns None if nobody has
/// said anything.
pub fn of_conversation(
    run: &RunDocument,
    log: &[Entry],
    mut subagents: HashMap<String, Trajectory>,
) -> Option<Trajectory> {
    let (inputs, agent, skills, system_prompt, images) = Default::default();
    let trajectory = Trajectory::new(run, &run.status.agent);
    let mut reader = Reader { run, trajectory, inputs, agent, skills, system_prompt, images };
    for entry in log {
        reader.read(entry, &mut subagents);
    }
    reader.begin_turn();
    let mut trajectory = reader.trajectory;
    let mut unfinished: Vec<_> = subagents.into_values().collect();
    unfinished.sort_by(|one, other| one.trajectory_id.cmp(&other.trajectory_id));
    trajectory.subagent_trajectories.extend(unfinished);
    trajectory.sum_steps();
    trajectory.describe(run);
    (!trajectory.steps.is_empty()).then_some(trajectory)
}

impl<'a> Reader<'a> {
    fn read(&mut self, entry: &'a Entry, subagents: &mut HashMap<String, Trajectory>) {
        let Event::Conversation(event) = &entry.event else { return };
        if !matches!(event, SkillsFound(_) | ToolsListed(_)) {
            self.begin_turn();
        }
        match event {
            TurnStarted(start) => (self.agent, self.inputs) = (Some(&start.agent), Some((entry, &start.inputs[..]))),
            SkillsFound(found) => self.skills = &found.skills,
            ToolsListed(listed) => {
                let named = |tool: &ServerTool| json!({"type": "function", "function": {"name": tool.name}});
                self.trajectory.offer(listed.tools.iter().map(named).collect());
            }
            AskedAgain { inputs, .. } => self.say(entry, inputs, &Role::User),
            AgentOutput { messages, .. } => self.say(entry, messages, &Role::Agent),
            ModelReplied { messages, usage, cost_usd, truncated, .. } => {
                let model = self.agent.and_then(Agent::settings).map(|it| it.model.to_string()).unwrap_or_default();
                let step = self.add(entry, items(messages, &Role::Agent).pop().unwrap_or_default());
                (step.model_name, step.metrics, step.llm_call_count) =
                    (model, Some(Metrics::new(*usage, *cost_usd)), 1);
                step.extra.extend(extra(json!({"stop_reason": truncated.then_some("length")})));
            }
            Compacted { summary, .. } => {
                let step = self.add(entry, Item::new(Role::System, vec![Part::Text(summary.clone())]));
                step.note("context_management", json!({"type": "compaction", "boundary": "replace"}));
            }
            ToolImages { call, images } => drop(self.images.insert(call, images)),
            ToolFinished { call, name, outcome, output, exit_code, .. } => {
                let images = self.images.remove(call.as_str()).unwrap_or_default().iter().map(media);
                let parts = [Part::Text(output.clone())].into_iter().chain(images).collect();
                let (role, subagent) = (Role::Result { id: call.clone(), name: name.clone() }, subagents.remove(call));
                if let Some(result) = self.add(entry, Item::new(role, parts)).last_result() {
                    result.extra = extra(json!({"seq": entry.seq, "outcome": outcome, "exit_code": exit_code}));
                    let references = subagent.iter().map(|subagent| json!({"trajectory_id": subagent.trajectory_id}));
                    result.subagent_trajectory_ref = references.collect();
                }
                self.trajectory.subagent_trajectories.extend(subagent);
            }
            _ => {}
        }
    }

    /// Adds the latest turn's system prompt if that is new, and its inputs.
    fn begin_turn(&mut self) {
        let Some((entry, inputs)) = self.inputs.take() else { return };
        if let Some(settings) = self.agent.and_then(Agent::settings) {
            let (mut built_in, mut additions) = ("", String::new());
            if let Some(Agent::Planner { coding, delegates, .. }) = self.agent {
                let paths: Vec<_> = self.run.spec.workspaces.iter().map(|binding| binding.effective_path()).collect();
                built_in = planner::system_prompt(*coding);
                additions = planner::workspaces(&paths) + &skills::prompt(self.skills);
                let tools = planner::tools(delegates).into_iter().chain(skills::tools(self.skills));
                self.trajectory.offer(tools.map(|it| function(&it.name, &it.description, &it.parameters)).collect());
                self.trajectory.notes = BUILT_IN.into();
            }
            let agent = &mut self.trajectory.agent;
            (agent.model_name, agent.version) = (settings.model.to_string(), env!("CARGO_PKG_VERSION"));
            let prompt = settings.system_prompt.as_deref().unwrap_or(built_in).to_owned() + &additions;
            if prompt != self.system_prompt {
                self.add(entry, Item::new(Role::System, vec![Part::Text(prompt.clone())]));
                self.system_prompt = prompt;
            }
        }
        self.say(entry, inputs, &Role::User);
    }

    fn say(&mut self, entry: &Entry, messages: &[Message], role: &Role) {
        for item in items(messages, role) {
            self.add(entry, item);
        }
    }

    fn add(&mut self, entry: &Entry, item: Item) -> &mut Step {
        self.trajectory.add(item, entry.seq.0, entry.time)
    }
}

/// Joins the pieces that one event has, up to each tool's result. An agent's private state is left out.
fn items(messages: &[Message], role: &Role) -> Vec<Item> {
    let mut items = Vec::<Item>::new();
    for message in messages.iter().filter(|message| !message.internal_only) {
        let role = match &message.content {
            Content::ToolResult(result) => Role::Result { id: result.call_id.clone(), name: result.name.clone() },
            Content::ToolCall(_) | Content::Thought { .. } => Role::Agent,
            _ => role.clone(),
        };
        let mut item = items.pop_if(|last| last.role == role).unwrap_or_else(|| Item::new(role, Vec::new()));
        match &message.content {
            Content::Text { text } => item.add(Part::Text(text.clone())),
            Content::Thought { summary, .. } => item.reasoning.push_str(&summary.concat()),
            Content::ToolCall(call) => item.calls.push(call.clone()),
            Content::ToolResult(result) => item.add(Part::Text(result.response.to_string())),
            Content::Confirmation { approved: Some(true), .. } => item.add(Part::Text("[approved]".into())),
            Content::Confirmation { approved: Some(false), .. } => item.add(Part::Text("[denied]".into())),
            Content::Confirmation { question, .. } => item.add(Part::Text(question.clone())),
            Content::Media(attached) => item.add(media(attached)),
        }
        items.push(item);
    }
    items
}

fn media(Media { mime_type, data, uri, .. }: &Media) -> Part {
    match data {
        Some(data) => Part::inline(mime_type, &data.to_string()),
        None => Part::Media { mime_type: mime_type.clone(), url: uri.clone().unwrap_or_default() },
    }
}
