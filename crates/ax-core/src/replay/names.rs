//! Handles names that differ in each attempt and that a model may refer to: the ids of sessions, background commands
//! and commits, and the files in which an agent keeps long outputs. Requests are compared with each name replaced by
//! its position. In a replayed answer, the tool calls get the current attempt's names.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::volatile::{any_of, is_tool_result};

const UUID: &str = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}";
/// Gemini CLI names a file by the time of the call and its number.
const STAMP: &str = "[0-9]{13}_[0-9]+(?:_[0-9a-z]+)?";
const SHORTEST_COMMIT: usize = 7;
/// Where the providers have a tool call's arguments, beside its `name`.
const ARGUMENTS: [&str; 3] = ["input", "arguments", "args"];
/// What Gemini takes as the signature of a call that it did not write itself.
const UNSIGNED: &str = "skip_thought_signature_validator";

static FULL_ID: LazyLock<Regex> = LazyLock::new(|| any_of(&["[0-9a-f]{40}"]));

/// In this pattern and the next two, each capture group is a name. These paths also appear in system prompts and
/// notifications.
static IN_PATHS: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        &format!(r"/({UUID})/(?:tasks/([0-9a-z]{{7,}})\.output|tool-results/(?:([0-9a-z]{{7,}})\.)?|scratchpad)"),
        &format!(r"/tool-outputs/session-({UUID})/(?:[0-9A-Za-z_-]*?_({STAMP})\.txt)?"),
    ])
});

/// Where a result is JSON inside a string, a line starts after a written `\n` or a quotation mark.
static IN_RESULTS: LazyLock<Regex> = LazyLock::new(|| {
    let commits = [
        r"\[[^ \]\n]+ (?:\(root-commit\) |HEAD )?ID\]|commit ([0-9a-f]{40})|Merge: ID ID|Updating ID\.\.ID",
        r#"(?m:^|\\n|"output":"|Output: )(?:[|/\\ ]*\*[|/\\ ]* )?([0-9a-f]{7,12}) "#,
        r"(?:WIP|index) on [^:\n]+: ID|stash@\{[0-9]+\} \(ID\)|\(was ID\)",
        r"(?:HEAD is now at|HEAD position was|HEAD detached at|HEAD detached from|ould not apply|ould not revert) ID",
    ];
    any_of(&[
        // Commands that outlast their calls, in Codex, Claude Code and Gemini CLI.
        r#"(?:session ID |session_id[\\"]*: ?)([0-9]{1,9})(?-u:\b)"#,
        r"(?:background with ID|agentId): ([0-9a-z]{7,})",
        r"background(?: \(|\. )PID: ([0-9]+)",
        &commits.join("|").replace("ID", "([0-9a-f]{7,40})"),
    ])
});

/// An id alone on its line could be any checksum, so it counts only after a call that asks git for one.
static ALONE: LazyLock<Regex> =
    LazyLock::new(|| any_of(&[r#"(?m)(?:^|\\n|"output":"|Output: )([0-9a-f]{40}|[0-9a-f]{7,12})(?:$|\\n)"#]));
static ASKS_FOR_ID: LazyLock<Regex> =
    LazyLock::new(|| any_of(&[r"git (?:rev-parse (?:--short )?HEAD|rev-list|merge-base|log [^;&|]*%[Hh])"]));

/// What may be a name. A short number is one only after the words in the first group.
static CANDIDATE: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        r#"(session ID |(?:session_id|pid)[\\"]*: ?|PID:? |kill (?:-[0-9A-Z]+ |-- )?-?|ps -p )[0-9]+(?-u:\b)"#,
        r"\\[nt]",
        UUID,
        STAMP,
        "[0-9A-Za-z]{7,}",
    ])
});

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Prompt,
    /// What the model said or thought. It is replayed as it was, since a provider signs thoughts.
    Prose,
    Call,
    Result,
}

/// Replaces each name by its place in the returned list, which is in the order of first appearance.
pub(super) fn mask(request: &mut Value) -> Vec<String> {
    let (mut names, mut asked_for_id) = (Vec::new(), false);
    // All are found first, since an agent may put a call before the result that it took a name from.
    visit(request, Part::Prompt, &mut |text, part| {
        asked_for_id |= part == Part::Call && ASKS_FOR_ID.is_match(text);
        find(text, part, asked_for_id, &mut names);
    });
    if !names.is_empty() {
        visit(request, Part::Prompt, &mut |text, part| {
            let counts = |word: &str| part != Part::Prompt || !is_commit(word);
            *text = replace(text, |word| place(&names, word).filter(|_| counts(word)).map(|place| format!("#{place}")));
        });
    }
    names
}

/// Visits each text that is not the model's prose.
fn visit(value: &mut Value, part: Part, each: &mut impl FnMut(&mut String, Part)) {
    let part = match part {
        Part::Call | Part::Result => part,
        _ if is_tool_result(value) => Part::Result,
        _ if value["role"] == "assistant" || value["role"] == "model" || value["type"] == "reasoning" => Part::Prose,
        _ => part,
    };
    match value {
        Value::String(text) if part != Part::Prose => each(text, part),
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, part, each)),
        Value::Object(fields) => {
            let is_named = fields.contains_key("name");
            for (key, field) in fields {
                if is_named && ARGUMENTS.contains(&key.as_str()) && part != Part::Result {
                    // As text, so that a number comes after its key.
                    *field = field.as_str().map_or_else(|| field.to_string(), Into::into).into();
                    visit(field, Part::Call, each);
                } else {
                    visit(field, if key == "functionResponse" { Part::Result } else { part }, each);
                }
            }
        }
        _ => {}
    }
}

fn find(text: &str, part: Part, asked_for_id: bool, names: &mut Vec<String>) {
    let is_result = part == Part::Result;
    let patterns = [(&IN_PATHS, part != Part::Call), (&IN_RESULTS, is_result), (&ALONE, is_result && asked_for_id)];
    for found in patterns.iter().filter(|(_, applies)| *applies).flat_map(|(it, _)| it.captures_iter(text)) {
        for name in found.iter().skip(1).flatten().map(|name| name.as_str()) {
            if !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
    }
    for id in FULL_ID.find_iter(text).map(|id| id.as_str()).filter(|_| is_result) {
        if place(names, id).is_none() && names.iter().any(|name| is_commit(name) && id.starts_with(name.as_str())) {
            names.push(id.into());
        }
    }
}

fn is_commit(word: &str) -> bool {
    word.len() >= SHORTEST_COMMIT && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A commit's id may be cut short.
fn place(names: &[String], word: &str) -> Option<usize> {
    let shortens = |name: &String| is_commit(word) && is_commit(name) && name.starts_with(word);
    names.iter().position(|name| name == word).or_else(|| names.iter().position(shortens))
}

fn replace(text: &str, mut new: impl FnMut(&str) -> Option<String>) -> String {
    let replaced = CANDIDATE.replace_all(text, |found: &Captures<'_>| {
        let (before, word) = found[0].split_at(found.get(1).map_or(0, |before| before.len()));
        format!("{before}{}", new(word).as_deref().unwrap_or(word))
    });
    replaced.into_owned()
}

/// A recorded answer, in whose tool calls each of the `recorded` names is replaced by the one at its place in `live`.
pub(crate) fn rename(answer: &str, recorded: &[String], live: &[String]) -> String {
    let renamed = |text: &str| {
        replace(text, |word| {
            let place = place(recorded, word)?;
            let new = live.get(place)?;
            Some(new.get(..word.len()).filter(|_| recorded[place] != word).unwrap_or(new).into())
        })
    };
    if let Ok(mut whole) = serde_json::from_str::<Value>(answer) {
        rename_calls(&mut whole, &renamed);
        return whole.to_string();
    }
    let event = |line: &str| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok();
    let mut lines: Vec<_> = answer.split_inclusive('\n').map(|line| (line, event(line))).collect();
    let mut events: Vec<_> = lines.iter_mut().filter_map(|(_, event)| event.as_mut()).collect();
    rename_streamed_calls(&mut events, &renamed);
    events.into_iter().for_each(|event| rename_calls(event, &renamed));
    let write = |(line, event): (&str, Option<Value>)| match event {
        Some(event) => format!("data: {event}{}", &line[line.trim_end().len()..]),
        None => line.into(),
    };
    lines.into_iter().map(write).collect()
}

/// A stream cuts a call's arguments anywhere, also within a name. The first piece gets all of them.
fn rename_streamed_calls(events: &mut [&mut Value], renamed: &impl Fn(&str) -> String) {
    // Where Anthropic, Chat Completions and Responses have a call's number, and a piece.
    for (number, piece) in [
        ("/index", "/delta/partial_json"),
        ("/choices/0/delta/tool_calls/0/index", "/choices/0/delta/tool_calls/0/function/arguments"),
        ("/output_index", "/delta"),
    ] {
        let mut calls = std::collections::BTreeMap::<_, Vec<_>>::new();
        for event in events.iter_mut() {
            let kind = event["type"].as_str().unwrap_or_default();
            let is_call = piece != "/delta" || kind.ends_with("arguments.delta") || kind.ends_with("input.delta");
            let number = event.pointer(number).and_then(Value::as_u64);
            if is_call && let Some(Value::String(text)) = event.pointer_mut(piece) {
                calls.entry(number).or_default().push(text);
            }
        }
        for mut pieces in calls.into_values() {
            let whole: String = pieces.iter_mut().map(|piece| std::mem::take(&mut **piece)).collect();
            *pieces[0] = renamed(&whole);
        }
    }
}

fn rename_calls(value: &mut Value, renamed: &impl Fn(&str) -> String) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| rename_calls(item, renamed)),
        Value::Object(fields) => {
            let (is_call, signed) = (fields.contains_key("name"), fields.get("functionCall").cloned());
            // A delta holds pieces, which are renamed already.
            for (key, field) in fields.iter_mut().filter(|(key, _)| *key != "delta") {
                if !is_call || !ARGUMENTS.contains(&key.as_str()) {
                    rename_calls(field, renamed);
                } else if let Value::String(text) = field {
                    *text = renamed(text);
                } else if let Ok(new) = serde_json::from_str(&renamed(&field.to_string())) {
                    *field = new;
                }
            }
            if fields.get("functionCall") != signed.as_ref()
                && let Some(signature) = fields.get_mut("thoughtSignature")
            {
                *signature = UNSIGNED.into();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::replay::Request;

    const SESSIONS: [&str; 2] = ["46d8dbec-9b62-49b2-a97d-b865d5acc13f", "e7589461-1ffc-4e95-b2c2-414ea2868722"];
    const COMMITS: [&str; 2] = ["a6dce43029423fbb339c1116646b84352380299d", "20db50a8179b9a6df4a0a138ce1f63b7145087e1"];

    /// A history of commands and their results, in which the model once thought `thought`.
    fn request(thought: &str, steps: &[(&str, &str)]) -> Request {
        let messages = steps.iter().flat_map(|(command, result)| {
            let call = json!({"type": "tool_use", "name": "Bash", "input": {"command": command}});
            [
                json!({"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, call]}),
                json!({"role": "user", "content": [{"type": "tool_result", "content": result}]}),
            ]
        });
        let body = json!({"messages": Vec::from_iter(messages)}).to_string();
        Request::to_model("POST", "/v1/messages", "", "m", body.as_bytes())
    }

    #[test]
    fn a_replayed_call_gets_the_new_name_however_the_stream_cuts_it_and_a_thought_stays() {
        for (result, command, names) in [
            ("running in background with ID: @.", "stop @", ["b623up8yr", "belzjla82"]),
            ("written to: /tmp/claude-1000/-workspace/@/tasks/b623up8yr.output", "ls /tmp/@/", SESSIONS),
            ("see: /tmp/tool-outputs/session-@/ls__ls_1798702036474_0.txt", "ls session-@", SESSIONS),
            ("Command moved to background (PID: @).", "sleep 37; kill -9 @", ["37", "104"]),
            ("Process running with session ID @", "echo 12 session_id: @", ["12", "9"]),
            ("Saved working directory and index state WIP on main: @ fix", "echo\n@", ["e5d8050", "1234567"]),
            ("Dropped refs/stash@{0} (@)", "git stash apply @", COMMITS),
            ("@\n", "git show @", COMMITS),
        ] {
            let with = |text: &str, name: &str| text.replace('@', name).replace(&format!("{name}{{"), "@{");
            let [recorded, live] = names.map(|name| {
                request(names[0], &[("git rev-parse HEAD", &with(result, name)), (&with(command, name), "done")])
            });
            assert!(recorded.matches(&live), "{result}");

            let [old, new] = names.map(|name| json!({"command": with(command, name)}));
            let thought = format!("data: {}\n\n", json!({"index": 0, "delta": {"thinking": old.to_string()}}));
            let piece =
                |text: String| format!("data: {}\r\n\r\n", json!({"index": 1, "delta": {"partial_json": text}}));
            let stream: String = old.to_string().chars().map(|c| piece(c.into())).collect();
            let renamed = |answer: &str| rename(answer, &recorded.sessions, &live.sessions);
            let rest = piece(String::new()).repeat(old.to_string().len() - 1);
            assert_eq!(renamed(&(thought.clone() + &stream)), thought + &piece(new.to_string()) + &rest);
            let whole = |args: &Value| json!({"functionCall": {"name": "run", "args": args}}).to_string();
            assert_eq!(renamed(&whole(&old)), whole(&new));
        }
    }

    #[test]
    fn a_commit_that_the_model_cuts_short_is_renamed_and_names_may_trade_places() {
        let call = |text: &str| json!({"name": "exec", "input": text}).to_string();
        let names = |commit: &str, one: &str, other: &str| [commit, one, other].map(String::from);
        let answer = call("git show a6dce430; session_id: 12, session_id: 34, session_id: 123");
        let renamed = rename(&answer, &names(COMMITS[0], "12", "34"), &names(COMMITS[1], "34", "9"));
        assert_eq!(renamed, call("git show 20db50a8; session_id: 34, session_id: 9, session_id: 123"));
    }

    #[test]
    fn checksums_other_ids_and_another_of_the_known_commits_still_differ() {
        for (result, names) in [
            ("@\n", COMMITS),
            ("@  a.txt", COMMITS),
            ("created the order @", SESSIONS),
            ("index 0000000..@ 100644", ["e5d8050", "31ac002"]),
            ("e5d8050 Fix\n31ac002 Fix\nHEAD is now at @ Fix", ["e5d8050", "31ac002"]),
            ("kill @", ["5", "6"]),
        ] {
            let [one, other] = names.map(|name| request("", &[("run", &result.replace('@', name))]));
            assert!(!one.matches(&other), "{result}");
        }
    }
}
