//! Reads the body of a request to a model.

use serde_json::{Value, json};

use crate::item::{Item, Role};
use crate::wire::{Messages, first, list, text};

#[derive(Default)]
pub(crate) struct Request {
    pub(crate) items: Vec<Item>,
    /// In the form of Chat Completions.
    pub(crate) tools: Vec<Value>,
    /// The id of the answer that the provider has stored with its history, and that `items` follow.
    pub(crate) previous: String,
}

impl Request {
    pub(crate) fn read(body: &Value) -> Self {
        let mut messages = Messages::default();
        let system = first(body, &["system", "instructions", "systemInstruction", "system_instruction"]);
        messages.read(&json!({"role": "system", "content": system.get("parts").unwrap_or(system)}), &Role::System);
        for message in list(first(body, &["messages", "input", "contents", "prompt"])) {
            messages.read(message, &Role::User);
        }
        Self {
            items: messages.items,
            tools: list(&body["tools"]).iter().flat_map(definitions).collect(),
            previous: text(first(body, &["previous_response_id", "previous_interaction_id"])).into(),
        }
    }
}

pub(crate) fn function(name: &str, description: &str, parameters: &Value) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

/// A tool that is not a function, such as a provider's own search, stays as it is.
fn definitions(tool: &Value) -> Vec<Value> {
    let declared = list(first(tool, &["functionDeclarations", "function_declarations"]));
    let tools = if declared.is_empty() { std::slice::from_ref(tool) } else { declared };
    let schemas = ["parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema"];
    let definition = |tool: &Value| match first(tool, &schemas) {
        Value::Null => tool.clone(),
        schema => function(text(&tool["name"]), text(&tool["description"]), schema),
    };
    tools.iter().filter(|tool| tool.is_object()).map(definition).collect()
}
