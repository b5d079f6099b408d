//! The documents of ATIF 1.8, and how messages become their steps.

use ax_core::Timestamp;
use ax_core::batch::Row;
use ax_core::message::{ToolCall, is_default};
use ax_core::model::Usage;
use ax_core::summary::RunDocument;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::item::{Item, Part, Role};

const IMAGES: [&str; 4] = ["image/jpeg", "image/png", "image/gif", "image/webp"];
const AUDIO: [&str; 9] = ["wav", "mpeg", "mp3", "mp4", "aac", "ogg", "flac", "webm", "aiff"];

/// ATIF refuses keys that it does not know, except within `extra`.
pub(crate) type Extra = Map<String, Value>;

#[derive(Serialize)]
pub struct Trajectory {
    schema_version: &'static str,
    session_id: String,
    pub(crate) trajectory_id: String,
    pub(crate) agent: Agent,
    pub(crate) steps: Vec<Step>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) notes: String,
    final_metrics: FinalMetrics,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) extra: Extra,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) subagent_trajectories: Vec<Trajectory>,
}

#[derive(Serialize)]
pub(crate) struct Agent {
    name: String,
    pub(crate) version: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) model_name: String,
    #[serde(skip_serializing_if = "is_default")]
    tool_definitions: Vec<Value>,
}

#[derive(Serialize)]
pub(crate) struct Step {
    step_id: usize,
    timestamp: Timestamp,
    pub(crate) source: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) model_name: String,
    message: Value,
    #[serde(skip_serializing_if = "is_default")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    observation: Option<Observation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) metrics: Option<Metrics>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_copied_context: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) llm_call_count: u32,
    pub(crate) extra: Extra,
}

#[derive(Serialize)]
struct Call {
    tool_call_id: String,
    function_name: String,
    arguments: Value,
}

#[derive(Default, Serialize)]
struct Observation {
    results: Vec<Outcome>,
}

#[derive(Serialize)]
pub(crate) struct Outcome {
    #[serde(skip_serializing_if = "is_default")]
    source_call_id: Option<String>,
    content: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) subagent_trajectory_ref: Vec<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) extra: Extra,
}

#[derive(Default, Serialize)]
pub(crate) struct Metrics {
    prompt_tokens: u64,
    completion_tokens: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cached_tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) prompt_token_ids: Vec<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) completion_token_ids: Vec<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) logprobs: Vec<f64>,
}

impl Metrics {
    pub(crate) fn new(Usage { prompt_tokens, completion_tokens }: Usage, cost_usd: Option<f64>) -> Self {
        Self { prompt_tokens, completion_tokens, cost_usd, ..Self::default() }
    }
}

#[derive(Default, Serialize)]
struct FinalMetrics {
    total_prompt_tokens: u64,
    total_completion_tokens: u64,
    #[serde(skip_serializing_if = "is_default")]
    total_cached_tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    total_cost_usd: Option<f64>,
    total_steps: usize,
    #[serde(skip_serializing_if = "is_default")]
    extra: Extra,
}

impl Trajectory {
    pub(crate) fn new(run: &RunDocument, agent: &str) -> Self {
        let id = run.metadata.uid.map_or_else(|| run.metadata.name.clone(), |uid| uid.to_string());
        Self {
            schema_version: "ATIF-v1.8",
            session_id: id.clone(),
            trajectory_id: id,
            agent: Agent {
                name: agent.into(),
                version: "unknown",
                model_name: String::new(),
                tool_definitions: vec![],
            },
            steps: Vec::new(),
            notes: String::new(),
            final_metrics: FinalMetrics::default(),
            extra: Extra::new(),
            subagent_trajectories: Vec::new(),
        }
    }

    /// Says which attempt of a batch this is, and how it scored.
    pub fn set_attempt(&mut self, Row { index, attempt, id, score, .. }: &Row) {
        self.extra.extend(extra(json!({"index": index, "attempt": attempt, "id": id, "score": score})));
        self.final_metrics.extra.extend(extra(json!({"score": score})));
    }

    /// Adds a message as a step or, if it is a tool's result, to the step of its call. Returns that step.
    pub(crate) fn add(&mut self, item: Item, seq: u64, timestamp: Timestamp) -> &mut Step {
        let step_id = self.steps.len() + 1;
        let source = match &item.role {
            Role::Result { id, name } => {
                let at = self.observe(id, name, item.parts, seq, timestamp);
                return &mut self.steps[at];
            }
            Role::System => "system",
            Role::User => "user",
            Role::Agent => "agent",
        };
        let call = |(at, ToolCall { id, name, arguments })| Call {
            tool_call_id: if id.is_empty() { format!("call-{step_id}-{at}") } else { id },
            function_name: name,
            // ATIF takes only an object, while a model may write anything.
            arguments: if arguments.is_object() { arguments } else { json!({"input": arguments}) },
        };
        let blocks = Some(item.other_blocks).filter(|blocks| !blocks.is_empty());
        self.steps.push(Step {
            step_id,
            timestamp,
            source,
            model_name: String::new(),
            message: content(item.parts),
            reasoning_content: item.reasoning,
            tool_calls: item.calls.into_iter().enumerate().map(call).collect(),
            observation: None,
            metrics: None,
            is_copied_context: false,
            llm_call_count: 0,
            extra: extra(json!({"seq": seq, "other_blocks": blocks})),
        });
        &mut self.steps[step_id - 1]
    }

    /// Gives a result to the latest reply, and returns the position of that step.
    fn observe(&mut self, id: &str, name: &str, parts: Vec<Part>, seq: u64, time: Timestamp) -> usize {
        let at = self.steps.iter().rposition(|step| step.source == "agent").unwrap_or_else(|| {
            self.add(Item::new(Role::System, Vec::new()), seq, time);
            self.steps.len() - 1
        });
        let step = &mut self.steps[at];
        let results = &mut step.observation.get_or_insert_default().results;
        let is_open = |call: &&Call| results.iter().all(|it| it.source_call_id.as_ref() != Some(&call.tool_call_id));
        let open = || step.tool_calls.iter().filter(is_open);
        let call = open().find(|call| call.tool_call_id == id).or_else(|| open().find(|it| it.function_name == name));
        let source_call_id = call.map(|call| call.tool_call_id.clone());
        results.push(Outcome {
            source_call_id,
            content: content(parts),
            subagent_trajectory_ref: vec![],
            extra: Extra::new(),
        });
        at
    }

    pub(crate) fn offer(&mut self, tools: Vec<Value>) {
        let known = &mut self.agent.tool_definitions;
        for tool in tools {
            if !known.contains(&tool) {
                known.push(tool);
            }
        }
    }

    /// Sums up the steps, with those of the trajectories within.
    pub(crate) fn sum_steps(&mut self) {
        let own = self.steps.iter().filter_map(|step| step.metrics.as_ref());
        let own = own.map(|it| (it.prompt_tokens, it.completion_tokens, it.cached_tokens, it.cost_usd));
        let others = self.subagent_trajectories.iter().map(|other| &other.final_metrics);
        let others = others
            .map(|it| (it.total_prompt_tokens, it.total_completion_tokens, it.total_cached_tokens, it.total_cost_usd));
        let mut sum = FinalMetrics { total_steps: self.steps.len(), ..FinalMetrics::default() };
        for (prompt, completion, cached, cost) in own.chain(others) {
            sum.total_prompt_tokens = sum.total_prompt_tokens.saturating_add(prompt);
            sum.total_completion_tokens = sum.total_completion_tokens.saturating_add(completion);
            sum.total_cached_tokens = sum.total_cached_tokens.into_iter().chain(cached).reduce(u64::saturating_add);
            sum.total_cost_usd = sum.total_cost_usd.into_iter().chain(cost).reduce(|one, other| one + other);
        }
        self.final_metrics = sum;
    }

    /// Says which run this is, and how it stands.
    pub(crate) fn describe(&mut self, run: &RunDocument) {
        let (name, status) = (format!("{}/{}", run.kind, run.metadata.name), &run.status);
        let labels = Some(&run.metadata.tags.labels).filter(|labels| !labels.is_empty());
        self.extra.extend(extra(json!({
            "run": name,
            "labels": labels,
            "phase": status.phase,
            "reason": status.reason,
            "exit_code": status.exit_code,
        })));
    }
}

impl Step {
    pub(crate) fn last_result(&mut self) -> Option<&mut Outcome> {
        self.observation.as_mut()?.results.last_mut()
    }

    pub(crate) fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.extra.insert(key.into(), value.into());
    }
}

/// The fields of an object that have a value.
pub(crate) fn extra(object: Value) -> Extra {
    let Value::Object(mut fields) = object else { return Extra::new() };
    fields.retain(|_, value| !value.is_null() && *value != "");
    fields
}

/// A text where that is enough, and otherwise a list of parts. Media that ATIF has no type for is only named.
fn content(parts: Vec<Part>) -> Value {
    let media_kind = |mime_type: &str| match mime_type.strip_prefix("audio/") {
        Some(format) => AUDIO.contains(&format).then_some("audio"),
        None => IMAGES.contains(&mime_type).then_some("image"),
    };
    let part = |part: Part| match &part {
        Part::Media { mime_type, url } if let Some(kind) = media_kind(mime_type) => {
            json!({"type": kind, "source": {"media_type": mime_type, "path": url}})
        }
        _ => json!({"type": "text", "text": part.describe()}),
    };
    match &parts[..] {
        [] => "".into(),
        [Part::Text(text)] => text.as_str().into(),
        _ => parts.into_iter().map(part).collect(),
    }
}
