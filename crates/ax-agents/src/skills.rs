//! The planner's prompt and tools for skills. The model sees names and descriptions, and asks for the rest.

use ax_core::conversation::{ACTIVATE_SKILL, RUN_SKILL_SCRIPT};
use ax_core::event::Skill;
use serde_json::json;

use crate::model::Tool;

/// Returns the list of skills that ends the system prompt.
pub fn prompt(skills: &[Skill]) -> String {
    if skills.is_empty() {
        return String::new();
    }
    let entry = |Skill { name, description, .. }: &Skill| {
        let description = description.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        format!("<skill><name>{name}</name><description>{description}</description></skill>\n")
    };
    format!(
        "\n\nWhen one of these skills suits the request, call {ACTIVATE_SKILL} first, and follow what it says.\n\
        <available_skills>\n{}</available_skills>",
        skills.iter().map(entry).collect::<String>()
    )
}

pub fn tools(skills: &[Skill]) -> Vec<Tool> {
    if skills.is_empty() {
        return Vec::new();
    }
    let name = json!({"type": "string", "enum": skills.iter().map(|skill| &skill.name).collect::<Vec<_>>()});
    let activate = Tool {
        name: ACTIVATE_SKILL.into(),
        description: "Returns a skill's instructions, and lists its files.".into(),
        parameters: json!({"type": "object", "properties": {"name": name}, "required": ["name"]}),
    };
    let args = json!({"type": "array", "items": {"type": "string"}});
    let run = Tool {
        name: RUN_SKILL_SCRIPT.into(),
        description:
            "Runs a file in a skill's scripts folder. It starts in the skill's folder, so give it absolute paths."
                .into(),
        parameters: json!({
            "type": "object",
            "properties": {"skill": name, "script": {"type": "string"}, "args": args},
            "required": ["skill", "script"],
        }),
    };
    vec![activate, run]
}
