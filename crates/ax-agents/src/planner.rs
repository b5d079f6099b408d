//! What the built-in planner tells its model.

use ax_core::conversation::BASH;
use ax_core::event::Delegate;
use serde_json::json;

use crate::model::Tool;

pub const SYSTEM_PROMPT: &str = "You are a capable assistant with a Linux sandbox. Use the bash tool to look at and \
    change the files in /workspace, which are a copy of the user's. Check facts with a command rather than guess them. \
    When one of the other tools is an agent that suits the request, hand the work to it. When you are done, answer briefly.";

pub fn tools(delegates: &[Delegate]) -> Vec<Tool> {
    let bash = Tool {
        name: BASH.into(),
        description:
            "Runs a shell command in the sandbox, in /workspace, and returns its output. Files last from call to \
            call; the working folder and shell variables do not."
                .into(),
        parameters: json!({
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout_seconds": {"type": "integer", "description": "120 unless set, and at most 3600."},
            },
            "required": ["command"],
        }),
    };
    let delegate = |delegate: &Delegate| Tool {
        name: delegate.tool_name(),
        description: delegate.description.clone(),
        parameters: json!({
            "type": "object",
            "properties": {"prompt": {"type": "string", "description": "What the agent should do."}},
            "required": ["prompt"],
        }),
    };
    [bash].into_iter().chain(delegates.iter().map(delegate)).collect()
}
