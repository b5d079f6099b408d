//! The tools' descriptions for the model, and the parsing of its calls.

use std::fmt::Write;

use ax_core::output::SHOWN_BYTES;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::profile::SandboxFlags;

/// The name of the first sandbox, which is not a fork.
pub(super) const MAIN: &str = "main";
pub(super) const DEFAULT_TIMEOUT: u64 = 120;

pub(super) struct Call {
    pub(super) sandbox: String,
    pub(super) action: Action,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Action {
    Run { command: String, timeout_seconds: Option<u64> },
    ReadFile { path: String, first_line: Option<usize> },
    WriteFile { path: String, content: String },
    Diff { against: Option<String>, first_line: Option<usize> },
    Fork { name: String, step: Option<usize> },
    Rewind { step: usize },
}

pub(super) struct Answer {
    pub(super) text: String,
    pub(super) is_error: bool,
}

impl Answer {
    pub(super) fn success(text: String) -> Self {
        Self { text, is_error: false }
    }

    pub(super) fn failure(text: String) -> Self {
        Self { text, is_error: true }
    }
}

impl Call {
    pub(super) fn parse(tool: &str, mut arguments: Map<String, Value>) -> serde_json::Result<Self> {
        let sandbox: Option<String> = serde_json::from_value(arguments.remove("sandbox").unwrap_or_default())?;
        Ok(Self { sandbox: sandbox.unwrap_or(MAIN.into()), action: serde_json::from_value(json!({tool: arguments}))? })
    }
}

pub(super) fn instructions(flags: &SandboxFlags, main: &str) -> String {
    let profile = flags.profile();
    let files = match &flags.dir {
        Some(dir) => format!(
            "/workspace is a copy of {}, which changes only when the user runs `ax pull sandbox/{main}`",
            dir.display()
        ),
        None if flags.snapshot.is_some() => "/workspace starts with the files of a snapshot".into(),
        None => "/workspace starts empty".into(),
    };
    let mut hosts = profile.allow;
    hosts.extend(profile.gateway.map(|gateway| format!("what the Gateway {} allows", gateway.name)));
    let network = if hosts.is_empty() { "no network".into() } else { format!("a way only to {}", hosts.join(", ")) };
    format!("Linux sandboxes, for running code safely and for trying alternatives. {files}. They have {network}.")
}

pub(super) fn list() -> serde_json::Result<Vec<rmcp::model::Tool>> {
    let text = |description: &str| json!({"type": "string", "description": description});
    let number = |description: &str| json!({"type": "integer", "minimum": 0, "description": description});
    let tool = |name: &str, description: &str, mut properties: Value, required: &[&str]| {
        properties["sandbox"] = text(&format!("The name of a fork. By default, {MAIN}."));
        let schema =
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        let hints = json!({"readOnlyHint": matches!(name, "read_file" | "diff"), "destructiveHint": false});
        serde_json::from_value(
            json!({"name": name, "description": description, "inputSchema": schema, "annotations": hints}),
        )
    };
    let (path, first_line) = (text("Absolute, or relative to /workspace."), number("Where to start, counted from 1."));
    [
        tool(
            "run",
            "Runs a shell command in a sandbox, in /workspace, and returns its output and the number of this step. Files \
             last from call to call; the working folder and shell variables do not. Edits of the user's folder are \
             first brought into main, though not into a fork.",
            json!({"command": text("For bash, or for sh where there is none."), "timeout_seconds": number(&format!("By default, {DEFAULT_TIMEOUT}."))}),
            &["command"],
        ),
        tool(
            "read_file",
            "Reads a text file of a sandbox, or lists a folder.",
            json!({"path": path, "first_line": first_line}),
            &["path"],
        ),
        tool(
            "write_file",
            "Creates or replaces a file in a sandbox, with the folders above it.",
            json!({"path": path, "content": {"type": "string"}}),
            &["path", "content"],
        ),
        tool(
            "diff",
            "What a sandbox has changed in /workspace, as a patch that `git apply` takes.",
            json!({"against": text("Another sandbox, as the old side."), "first_line": first_line}),
            &[],
        ),
        tool(
            "fork",
            "Makes a new sandbox with another's files, as they are or as they were after an earlier step. It copies \
             nothing, so use it to try alternatives. Processes are not forked.",
            json!({"name": text("The new sandbox's name."), "step": number("By default, the latest. 0 is the start.")}),
            &["name"],
        ),
        tool(
            "rewind",
            "Undoes: puts back a sandbox's files as they were after an earlier step, and ends its processes. This is a \
             step too, so the later steps are kept, and another rewind can return to them.",
            json!({"step": number("0 is the start.")}),
            &["step"],
        ),
    ]
    .into_iter()
    .collect()
}

/// Returns as much of `text` from `first_line` on as a model is shown at once, and says how to get the rest.
pub(super) fn page(text: &str, first_line: Option<usize>) -> String {
    let (first, count) = (first_line.unwrap_or(1).max(1), text.lines().count());
    if first > count.max(1) {
        return format!("[There are only {count} lines.]");
    }
    let mut shown = String::new();
    for (line, number) in text.split_inclusive('\n').zip(1..).skip(first - 1) {
        if shown.is_empty() && line.len() > SHOWN_BYTES {
            shown = format!("{}\n[Line {number} is cut short.]\n", &line[..line.floor_char_boundary(SHOWN_BYTES)]);
        } else if shown.len() + line.len() > SHOWN_BYTES {
            let _ = write!(shown, "[There are {count} lines. Go on with first_line {number}.]");
            break;
        } else {
            shown += line;
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_ends_at_a_line_and_says_where_the_next_begins() {
        let text = format!("a\n{}\nb", "€".repeat(SHOWN_BYTES));
        assert_eq!(page(&text, None), "a\n[There are 3 lines. Go on with first_line 2.]");
        assert!(
            page(&text, Some(2)).ends_with("€\n[Line 2 is cut short.]\n[There are 3 lines. Go on with first_line 3.]")
        );
        assert_eq!(
            [page(&text, Some(3)), page(&text, Some(4)), page("", Some(0))],
            ["b", "[There are only 3 lines.]", ""]
        );
    }
}
