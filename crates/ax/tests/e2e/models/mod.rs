//! Unmodified agents and their model: the proxy, budgets and replay.

mod budgets;
mod endpoints;
mod other_models;
mod parameters;
mod prices;
mod proxy;
mod refusals;
mod replay;
mod shared_budgets;
mod unfinished;

use std::fs;
use std::path::Path;

use ax_scripted::{Answer, ModelServer, Provider, Seen};
use serde_json::{Value, json};

use crate::rig::Rig;

const CONVERSATION: &str = "conversation/c";

/// Defines `ask`, which sends a history to the Chat Completions API and returns the streamed text.
const ASK: &str = r#"
import http.client, json, os, sys, threading
from urllib.parse import urlsplit

def send(*texts, **more):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    body = {"model": os.environ["OPENAI_MODEL"], "stream": True, "messages": [{"role": "user", "content": t} for t in texts]}
    connection = http.client.HTTPConnection(url.netloc)
    connection.request("POST", url.path + "/chat/completions", json.dumps(body | more))
    return connection.getresponse()

def ask(*texts, **more):
    response = send(*texts, **more)
    body = response.read().decode()
    if response.status != 200:
        return f"{response.status} {body}"
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

def together(texts, **more):
    threads = [threading.Thread(target=ask, args=[text], kwargs=more) for text in texts]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
"#;

/// `ax run` of Python `code` as the Task `name`.
pub(crate) fn agent(name: &str, flags: &str, code: &str) -> Vec<String> {
    let program = format!("{ASK}\n{code}");
    let words = ["run", "--name", name].into_iter().chain(flags.split_whitespace());
    words.chain(["--", "python3", "-u", "-c", &program]).map(Into::into).collect()
}

pub(crate) fn words(arguments: &[String]) -> Vec<&str> {
    arguments.iter().map(String::as_str).collect()
}

fn last_text(seen: &Seen) -> String {
    seen.user_texts.last().cloned().unwrap_or_default()
}

pub(crate) fn echo(seen: &Seen) -> Answer {
    Answer::text(format!("re {}", last_text(seen)))
}

pub(crate) fn rig_for(model: &ModelServer) -> Rig {
    rig_with(model, Provider::OpenAi)
}

fn rig_with(model: &ModelServer, provider: Provider) -> Rig {
    let mut rig = Rig::new();
    rig.env.extend(model.env(provider));
    rig
}

fn exec(input: &str) -> [&str; 6] {
    ["exec", "--conversation", "c", "--input", input, "--yes"]
}

fn apply(rig: &Rig, kind: &str, name: &str, spec: Value) {
    let manifest = json!({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    rig.write("manifest.json", manifest.to_string());
    rig.ax(&["apply", "-f", "manifest.json"]);
}

/// The Model `priced`, on which each scripted call costs 2 cents.
fn apply_priced(rig: &Rig, pinned: bool) {
    let prices = json!({"inputPerMillion": 1000, "outputPerMillion": 2000});
    apply(rig, "Model", "priced", json!({"provider": "openai", "model": "m", "prices": prices, "pinned": pinned}));
}

fn usage_of_calls(count: u64) -> Value {
    json!({"promptTokens": 10 * count, "completionTokens": 5 * count})
}

fn holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), text)),
        Err(_) => path.is_file() && fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text)),
    }
}
