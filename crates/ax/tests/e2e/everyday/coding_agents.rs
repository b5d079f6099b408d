//! Claude Code, Codex and Gemini CLI from npm, and LiteLLM, against scripted models. scripts/test-coding-agents installs
//! them and runs these tests.

mod obstacles;
mod worktree;

use std::fs;
use std::process::{Command, Stdio};

use ax_scripted::{Answer, Hold, KEY, ModelServer, Provider, Seen};
use serde_json::{Value, json};

use super::chat::Terminal;
use super::{read, repository_with, sh};
use crate::rig::{Rig, finish, repository, until};

const DONE: &str = "The work is done.";
const EDIT: &str = "sed -i \"s/hi/good day/\" greet.py; ls -l";
const COMMIT: &str = "git commit -am 'Greet politely'; git log";

#[derive(Clone, Copy)]
enum Agent {
    Claude,
    Codex,
    Gemini,
}

impl Agent {
    /// Its preset, its provider, and the argument that comes before a prompt.
    fn parts(self) -> (&'static str, Provider, &'static str) {
        match self {
            Self::Claude => ("claude", Provider::Anthropic, "-p"),
            Self::Codex => ("codex", Provider::OpenAi, "exec"),
            Self::Gemini => ("gemini", Provider::Google, "-p"),
        }
    }

    /// The answer that has it run a command.
    fn shell(self, command: &str) -> Answer {
        match self {
            Self::Claude => Answer::call("Bash", json!({"command": command})),
            Self::Codex => codex_script(&format!("text(await tools.exec_command({}))", json!({"cmd": command}))),
            Self::Gemini => Answer::call("run_shell_command", json!({"command": command})),
        }
    }

    /// Gives the user this agent, a git identity, and a model that makes `call(0)`, `call(1)` and so on. The model
    /// holds back its last answer until `hold` is released.
    fn install(
        self,
        rig: &mut Rig,
        hold: &Hold,
        call: impl Fn(usize, &Seen) -> Option<Answer> + Send + 'static,
    ) -> ModelServer {
        let hold = hold.clone();
        let model = ModelServer::start(move |seen: &Seen| {
            call(seen.tool_results.len(), seen).unwrap_or_else(|| Answer::hold(&hold).then(Answer::text(DONE)))
        });
        rig.env.extend(model.env(self.parts().1));
        let home = super::give_home(rig, &[]);
        fs::write(format!("{home}/.gitconfig"), "[user]\nname = Developer\nemail = developer@example.com").unwrap();
        let ax = std::path::Path::new(env!("CARGO_BIN_EXE_ax")).parent().unwrap().display();
        rig.env.push(("PATH", format!("{}:{ax}:/usr/local/bin:/usr/bin:/bin", installed(".npm-global/bin"))));
        model
    }

    fn with_commands(self, rig: &mut Rig, hold: &Hold, commands: &'static [&str]) -> ModelServer {
        self.install(rig, hold, move |step, _| commands.get(step).map(|command| self.shell(command)))
    }

    fn start_replayable(self, rig: &Rig) {
        let (preset, _, flag) = self.parts();
        rig.ax(&[
            "run",
            "-d",
            "--name",
            "a",
            "--dir",
            ".",
            "--recovery",
            "replay",
            "--preset",
            preset,
            "--",
            flag,
            "go",
        ]);
    }
}

/// With current models, Codex has one tool, which runs JavaScript.
fn codex_script(script: &str) -> Answer {
    let id = &blake3::hash(script.as_bytes()).to_hex()[..16];
    let (id, call_id) = (format!("ctc_{id}"), format!("call_{id}"));
    let item = json!({"type": "custom_tool_call", "id": id, "call_id": call_id, "name": "exec", "input": script});
    let usage = json!({"input_tokens": 9, "output_tokens": 3, "total_tokens": 12});
    let events = [
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": "resp_scripted", "usage": usage}}),
    ];
    Answer::raw(200, events.map(|event| format!("data: {event}\n\n")).concat())
}

fn installed(path: &str) -> String {
    repository(".cache/coding-agents").join(path).canonicalize().unwrap().display().to_string()
}

fn released() -> Hold {
    let hold = Hold::new();
    hold.release();
    hold
}

fn greeter() -> Rig {
    repository_with("echo \"print('hi')\" > greet.py")
}

/// Kills the server during the last model call, and checks that only that call is made again.
#[track_caller]
fn crash_and_finish(rig: &Rig, model: &ModelServer, hold: &Hold, meanwhile: impl FnOnce()) {
    hold.wait_until_reached();
    let calls = model.requests().len();
    rig.crash();
    meanwhile();
    hold.release();
    rig.ax(&["wait", "a"]);
    assert_eq!(rig.events("a", "replay_diverged"), Vec::<Value>::new());
    assert_eq!((rig.events("a", "replayed").len(), model.requests().len()), (calls - 1, calls + 1));
    assert!(rig.ax(&["logs", "a"]).contains(DONE));
}

/// Runs the guide's own commands for the agent.
fn edits_and_commits(agent: Agent) {
    let (mut rig, name) = (greeter(), agent.parts().0);
    let model = agent.with_commands(&mut rig, &released(), &[EDIT, COMMIT]);
    let guide = fs::read_to_string(repository("docs/reference/own-tools.md")).unwrap();
    let line = guide.lines().find(|line| line.starts_with(&format!("ax run --dir . --preset {name} -- "))).unwrap();
    let script = line.replace("ax run", "ax run --name a --budget costUSD=1000") + "\nax pull a";
    let mut shell = Command::new("bash");
    shell.args(["-ec", &script]).current_dir(rig.work()).env_clear().envs(rig.env.clone());
    let done = finish(shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let requests = model.requests();
    let last = requests.last().map(|seen| (&seen.rejection, &seen.tool_results));
    assert!(done.code == 0 && done.out.contains(DONE), "{}\n{}\n{last:?}", done.out, done.err);

    assert_eq!(read(&rig, "greet.py"), "print('good day')\n");
    let commit = sh(&rig.work(), "git log -1 --format='%an <%ae>: %s' ax/a; git status --short");
    assert_eq!(commit, "Developer <developer@example.com>: Greet politely\n M greet.py");
    assert!(requests.iter().all(|seen| seen.key.as_deref() == Some(KEY)));
    assert_eq!(rig.status("a")["modelCalls"], requests.len());
    assert!(rig.events("a", "model_answered").iter().all(|answer| answer["costUSD"].as_f64() > Some(0.0)));
    assert_eq!(rig.events("a", "egress"), Vec::<Value>::new(), "it tried to reach more than its model");
}

fn goes_on_after_a_crash(agent: Agent) {
    let (mut rig, hold) = (greeter(), Hold::new());
    // The second attempt's commit has another time, and so another id.
    let model = agent.with_commands(&mut rig, &hold, &[EDIT, COMMIT, "sleep 1; git log --oneline; exit 3"]);
    agent.start_replayable(&rig);
    crash_and_finish(&rig, &model, &hold, || {});
    rig.ax(&["pull", "a"]);
    assert_eq!(sh(&rig.work(), "git log --format=%s ax/a; cat greet.py"), "Greet politely\nfirst\nprint('good day')");
}

/// `ready` is on the screen once the agent takes a prompt, which it would not while it asks anything else.
fn is_interactive(agent: Agent, ready: &str) {
    let mut rig = greeter();
    let _model = agent.with_commands(&mut rig, &released(), &[EDIT]);
    let terminal = Terminal::run(&rig, &format!("run --name a --dir . --preset {}", agent.parts().0));
    let shows = |text: &str| terminal.tmux(&["capture-pane", "-p"]).contains(text).then_some(());
    until(|| shows(ready));
    terminal.tmux(&["send-keys", "Be polite"]);
    until(|| shows("Be polite"));
    // An Enter that follows the text closely is taken for part of a paste.
    until(|| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        terminal.tmux(&["send-keys", "Enter"]);
        shows(DONE)
    });
    assert!(rig.ax(&["diff", "a"]).contains("+print('good day')"));
    // Codex has no setting against its one fetch of announcements.
    let denied = rig.events("a", "egress");
    assert!(denied.len() <= usize::from(matches!(agent, Agent::Codex)), "{denied:?}");
}

macro_rules! tests_of {
    ($module:ident, $agent:expr, $ready:literal) => {
        mod $module {
            use super::*;

            #[test]
            #[ignore = "run scripts/test-coding-agents"]
            fn edits_and_commits_at_a_known_price_and_the_change_is_pulled_home() {
                edits_and_commits($agent);
            }

            #[test]
            #[ignore = "run scripts/test-coding-agents"]
            fn goes_on_after_a_crash_without_paying_again() {
                goes_on_after_a_crash($agent);
            }

            #[test]
            #[ignore = "run scripts/test-coding-agents"]
            fn is_interactive_without_arguments_and_asks_nothing() {
                is_interactive($agent, $ready);
            }
        }
    };
}

tests_of!(claude, Agent::Claude, "bypass permissions on");
tests_of!(codex, Agent::Codex, "Ask Codex to do anything");
tests_of!(gemini, Agent::Gemini, "Type your message");

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn codex_replays_its_wait_for_a_command_that_outlasts_a_call() {
    let (mut rig, hold) = (greeter(), Hold::new());
    let model = Agent::Codex.install(&mut rig, &hold, |step, seen| {
        let call = match step {
            0 => "exec_command({cmd: 'read line; echo $line > answer', tty: true, yield_time_ms: 250})".into(),
            1 => {
                let (_, after) = seen.tool_results[0].text.split_once("\"session_id\":")?;
                let session: String = after.chars().take_while(char::is_ascii_digit).collect();
                format!("write_stdin({{session_id: {session}, chars: 'yes\\n', yield_time_ms: 20000}})")
            }
            _ => return None,
        };
        Some(codex_script(&format!("text(await tools.{call})")))
    });
    Agent::Codex.start_replayable(&rig);
    crash_and_finish(&rig, &model, &hold, || {});
    assert!(rig.ax(&["diff", "a"]).contains("+yes"));
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn litellm_reaches_each_provider_with_only_the_variables_that_ax_sets() {
    // The variable only spares it a download of its price list, which the gateway would deny.
    let code = "import os, sys; os.environ['LITELLM_LOCAL_MODEL_COST_MAP'] = 'True'; import litellm
call = dict(model=sys.argv[1] + '/' + os.environ['AX_MODEL'], messages=[{'role': 'user', 'content': 'hi'}])
print(litellm.completion(**call).choices[0].message.content)
print(''.join(chunk.choices[0].delta.content or '' for chunk in litellm.completion(**call, stream=True)))";
    for (provider, prefix) in
        [(Provider::Anthropic, "anthropic"), (Provider::OpenAi, "openai"), (Provider::Google, "gemini")]
    {
        let (mut rig, model) = (Rig::new(), ModelServer::start(|_| Answer::text("hello")));
        rig.env.extend(model.env(provider));
        let (name, venv) = (format!("{provider}/{}", provider.default_model()), installed("litellm"));
        let run = ["run", "--name", "a", "--model", &name, "--mount", &venv, "--", "python", "-c", code, prefix];
        assert_eq!(rig.ax(&run), "hello\nhello", "{provider}");
        assert_eq!(rig.status("a")["modelCalls"], 2);
        assert!(model.requests().iter().all(|seen| seen.key.as_deref() == Some(KEY)));
    }
}
