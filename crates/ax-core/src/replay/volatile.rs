//! Masks what differs between two runs of the same agent on the same files: ids that it makes up, today's date, and
//! times and process ids in what its tools return.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::names;

const MASK: &str = "*";

static IN_ANY_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        // How Claude Code, Gemini CLI and Codex tell the model the date.
        r"Today's date is [^.(\n]{1,60}|<current_date>[0-9-]+<",
        // Codex's reminder of the session numbers that its tools' results have given.
        "<command_sessions>[^<]*<",
    ])
});

static IN_RESULTS: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        // Codex's framing of a command's output, as text and as JSON. The token count follows from the output's length.
        r"Chunk ID: [0-9a-f]+|Wall time:? [0-9.]+|Original token count: [0-9]+",
        r#""chunk_id":"[0-9a-f]+"|"(wall_time|duration)_seconds":[0-9.e-]+|"original_token_count":[0-9]+"#,
        // Gemini CLI's.
        r"Process Group PGID: [0-9]+",
        // Times as `git log`, `date`, `ls -l` and logs print them.
        r"((Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +[0-9]+ [0-9]{2}:[0-9:]{2,5}",
        r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?",
        // How long a build or a test took.
        r"( in | took |Time: +|Duration:? +|\()[0-9]+(\.[0-9]+ ?(s|seconds)|(\.[0-9]+)? ?ms)(?-u:\b)",
    ])
});

pub(super) fn any_of(patterns: &[&str]) -> Regex {
    Regex::new(&patterns.join("|")).expect("the patterns are valid")
}

/// A model request without its volatile parts.
pub(super) struct Masked {
    pub(super) body: Vec<u8>,
    /// The [names] in it, in the order in which they first appear. The body has their places in this list.
    pub(super) sessions: Vec<String>,
}

/// None if the body has no volatile parts or is not JSON.
pub(super) fn mask(body: &[u8]) -> Option<Masked> {
    let mut request: Value = serde_json::from_slice(body).ok()?;
    // The items of the Responses API. One without content refers to a stored item, and its id says which.
    let items = request.get_mut("input").and_then(Value::as_array_mut).into_iter().flatten();
    let items = items.filter(|item| item.as_object().is_some_and(|fields| fields.len() > 2));
    let has_ids = items.fold(false, |masked, item| mask_id(item) | masked);
    let has_masks = mask_below(&mut request, false) | has_ids;
    let sessions = names::mask(&mut request);
    (has_masks || !sessions.is_empty()).then(|| Masked { body: request.to_string().into_bytes(), sessions })
}

fn mask_id(item: &mut Value) -> bool {
    item.get_mut("id").map(|id| *id = MASK.into()).is_some()
}

/// Returns whether it masked anything.
fn mask_below(value: &mut Value, in_result: bool) -> bool {
    let in_result = in_result || is_tool_result(value);
    match value {
        Value::String(text) => {
            replace(text, &IN_ANY_TEXT) | sort_skills(text) | (in_result && replace(text, &IN_RESULTS))
        }
        // Gemini CLI's declaration of this tool repeats the list of skills.
        Value::Object(tool) if tool.get("name").is_some_and(|name| name == "activate_skill") => {
            ["description", "parametersJsonSchema"].iter().filter_map(|key| tool.shift_remove(*key)).count() > 0
        }
        Value::Array(items) => items.iter_mut().fold(false, |masked, item| mask_below(item, in_result) | masked),
        Value::Object(fields) => fields.iter_mut().fold(false, |masked, (key, field)| {
            let has_id = matches!(key.as_str(), "functionCall" | "functionResponse") && mask_id(field);
            // A replayed call that got new names has lost its signature.
            let is_signature = key == "thoughtSignature";
            if is_signature {
                *field = MASK.into();
            }
            mask_below(field, in_result || key == "functionResponse") | has_id | is_signature | masked
        }),
        _ => false,
    }
}

/// Gemini CLI lists its skills in the order in which its concurrent reads of them ended.
fn sort_skills(text: &mut String) -> bool {
    let Some((before, rest)) = text.split_once("<available_skills>") else { return false };
    let Some((list, after)) = rest.split_once("</available_skills>") else { return false };
    let mut skills: Vec<_> = list.split("<skill>").map(str::trim).collect();
    skills.sort_unstable();
    *text = [before, &skills.concat(), after].concat();
    true
}

pub(super) fn is_tool_result(value: &Value) -> bool {
    let kind = value["type"].as_str().unwrap_or_default();
    value["role"] == "tool" || matches!(kind, "tool_result" | "function_result") || kind.ends_with("_call_output")
}

fn replace(text: &mut String, pattern: &Regex) -> bool {
    let Cow::Owned(masked) = pattern.replace_all(text, MASK) else { return false };
    *text = masked;
    true
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::replay::Request;

    fn is_same(one: &Value, other: &Value) -> bool {
        let request = |body: &Value| Request::to_model("POST", "/responses", "", "m", body.to_string().as_bytes());
        request(one).matches(&request(other))
    }

    /// A tool's result in each API, and in Codex's JSON.
    fn results(text: &str) -> [Value; 5] {
        let nested = json!({"output": text}).to_string();
        [
            json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": text}]}]}),
            json!({"messages": [{"role": "tool", "content": text}]}),
            json!({"input": [{"type": "function_call_output", "output": text}]}),
            json!({"input": [{"type": "custom_tool_call_output", "output": [{"text": nested}]}]}),
            json!({"contents": [{"parts": [{"functionResponse": {"response": {"output": text}}}]}]}),
        ]
    }

    #[test]
    fn times_and_commit_ids_are_ignored_in_a_tools_result_and_count_in_a_prompt() {
        for (one, other) in [
            ("Chunk ID: 0a1b2c\nWall time: 0.0512 seconds", "Chunk ID: ffffff\nWall time: 1.2 seconds"),
            ("ok\nProcess Group PGID: 31", "ok\nProcess Group PGID: 340"),
            ("[main 10f955a] Fix", "[main 31ac002] Fix"),
            ("10f955a Fix\n1234567 Begin", "31ac002 Fix\nabcdef0 Begin"),
            ("Date:   Thu Dec 31 23:59:10 2026 +0000", "Date:   Wed Dec 30 06:22:13 2026 +0000"),
            ("agent 3 Dec 31 06:22 a", "agent 3 Jan  1 00:01 a"),
            ("2026-12-31 06:22:10,123 started", "2027-01-01 00:00:00,5 started"),
            ("Ran 3 tests in 0.012s", "Ran 3 tests in 10.4s"),
            ("adds (3 ms)", "adds (12 ms)"),
        ] {
            assert!(results(one).iter().zip(&results(other)).all(|(one, other)| is_same(one, other)), "{one}");
            let prompt = |text| json!({"messages": [{"role": "user", "content": text}]});
            assert!(!is_same(&prompt(one), &prompt(other)), "{one}");
        }
    }

    #[test]
    fn a_result_that_says_something_else_does_not_match() {
        for (one, other) in [
            ("3 passed in 0.12s", "2 passed in 0.12s"),
            ("Wall time: 1 seconds\nProcess exited with code 0", "Wall time: 1 seconds\nProcess exited with code 1"),
            ("[main 10f955a] Fix", "[main 10f955a] Break"),
            ("timeout = 0.5s", "timeout = 0.7s"),
            ("a.py:12:34: unused", "a.py:13:34: unused"),
            ("Wall time 1\nsession ID 5, session ID 5", "Wall time 1\nsession ID 5, session ID 6"),
        ] {
            assert!(results(one).iter().zip(&results(other)).all(|(one, other)| !is_same(one, other)), "{one}");
        }
    }

    #[test]
    fn skills_match_in_any_order() {
        let offering = |names: [&str; 2]| {
            let list = names.map(|name| format!("\n  <skill>{name}</skill>")).concat();
            let tool = json!({"name": "activate_skill", "description": names.concat(), "parametersJsonSchema": names});
            json!({"system": format!("<available_skills>{list}\n</available_skills>"), "tools": [tool]})
        };
        assert!(is_same(&offering(["a", "b"]), &offering(["b", "a"])));
        assert!(!is_same(&offering(["a", "b"]), &offering(["a", "c"])));
    }

    #[test]
    fn made_up_ids_and_the_date_are_ignored_and_a_reference_to_a_stored_item_is_not() {
        let codex = |id, date| {
            let text = format!("<current_date>{date}</current_date>");
            json!({"input": [{"type": "message", "id": id, "role": "user", "content": text}]})
        };
        assert!(is_same(&codex("msg_1", "2026-12-31"), &codex("msg_2", "2027-01-01")));
        let gemini = |id, date| {
            let parts = json!([{"text": format!("Today's date is {date} (local)")}, {"functionCall": {"id": id}}]);
            json!({"contents": [{"parts": parts}]})
        };
        assert!(is_same(&gemini("ls_17", "Thursday, December 31, 2026"), &gemini("ls_18", "Friday, January 1, 2027")));
        let stored = |id| json!({"input": [{"type": "item_reference", "id": id}]});
        assert!(!is_same(&stored("msg_1"), &stored("msg_2")));
    }
}
