//! MCP, skills and A2A, against peers that the official Python SDKs run.

mod a2a;
mod mcp;
mod skills;
mod workspaces;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use ax_scripted::{Answer, ModelServer};

use crate::rig::repository;

const CONVERSATION: &str = "conversation/c";
const TOKEN: &str = "token-5d1c9e";

fn exec(input: &str) -> [&str; 5] {
    ["exec", "--conversation", "c", "--input", input]
}

/// A model that goes by how many replies the history has, so a call that is made again gets the same answer.
fn in_turn(answers: Vec<Answer>) -> ModelServer {
    ModelServer::start(move |seen| answers[seen.replies].clone())
}

/// Of all tool calls, as the model last saw them.
fn results(model: &ModelServer) -> Vec<String> {
    model.requests().pop().unwrap().tool_results.iter().map(|result| result.text.trim_end().into()).collect()
}

fn script(name: &str) -> PathBuf {
    repository("crates/ax/tests/e2e/tools").join(name)
}

/// What a sandbox needs in order to run the tests' Python: the virtualenv first, and its interpreter.
fn python_mounts() -> Vec<PathBuf> {
    let venv = repository(".cache/python").canonicalize().unwrap();
    let python = venv.join("bin/python").canonicalize().unwrap();
    let interpreter = python.ancestors().nth(2).filter(|prefix| prefix.as_os_str() != "/usr").map(PathBuf::from);
    [venv].into_iter().chain(interpreter).collect()
}

/// A Python server that prints its loopback port once it listens.
struct Peer {
    process: Child,
    port: u16,
}

impl Peer {
    fn start(name: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut command = Command::new(repository(".cache/python/bin/python"));
        let mut process = command.arg(script(name)).arg(argument).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { process, port: line.parse().unwrap() }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
