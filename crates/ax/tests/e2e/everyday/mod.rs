//! A day's work: diffs and pulls, the chat, and the user's own tools.

mod chat;
mod coding_agents;
mod compaction;
mod diff;
mod dir;
mod exactly_once;
mod harmless;
mod live;
mod moved;
mod own_tools;
mod pull;
mod repositories;
mod uncommitted;
mod withheld;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use ax_scripted::{Answer, ModelServer, Provider};

use crate::rig::{Rig, finish};

const CONVERSATION: &str = "conversation/c";
/// Makes `git commit` work for a user who has no configuration.
const GIT: &str = "git() { command git -c user.name=n -c user.email=n@example.com \"$@\"; }; set -e";

/// The output of a script that must succeed on the host.
#[track_caller]
fn sh(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{GIT}\n{script}")]).current_dir(folder).env_clear();
    command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("LANG", "C.UTF-8");
    let done = finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    assert_eq!(done.code, 0, "{script}: {done:?}");
    done.out
}

/// Like [`sh`] in `work`, for a script that calls `ax`.
#[track_caller]
fn sh_with_ax(rig: &Rig, script: &str) -> String {
    let flags: String = rig.command(&[]).get_args().map(|flag| format!(" '{}'", flag.display())).collect();
    let variables: String = rig.env.iter().map(|(name, value)| format!("export {name}='{value}'; ")).collect();
    sh(&rig.work(), &format!("{variables}ax() {{ '{}'{flags} \"$@\"; }}; {script}", env!("CARGO_BIN_EXE_ax")))
}

/// A rig whose `work` is a repository with one commit, of what `script` makes.
fn repository_with(script: &str) -> Rig {
    let rig = Rig::new();
    sh(&rig.work(), &format!("git init -qb main; {script}; git add -A; git commit -qm first"));
    rig
}

/// Runs `script` as a Task, on a copy of `work`.
#[track_caller]
fn task(rig: &Rig, name: &str, script: &str) {
    rig.ax(&["run", "--name", name, "--dir", ".", "--", "sh", "-c", &format!("{GIT}\n{script}")]);
}

#[track_caller]
fn read(rig: &Rig, path: &str) -> String {
    fs::read_to_string(rig.work().join(path)).unwrap()
}

/// Gives the user a home folder, and puts these folders in it first in their `PATH`.
fn give_home(rig: &mut Rig, searched: &[&str]) -> String {
    let home = rig.folder.path().join("user").display().to_string();
    fs::create_dir(&home).unwrap();
    let first: String = searched.iter().map(|folder| format!("{home}/{folder}:")).collect();
    rig.env.extend([("PATH", format!("{first}/usr/local/bin:/usr/bin:/bin")), ("HOME", home.clone())]);
    home
}

fn give_model(rig: &mut Rig, answers: Vec<Answer>) -> ModelServer {
    let model = ModelServer::script(answers);
    rig.env.extend(model.env(Provider::Anthropic));
    model
}

fn exec(input: &str) -> [&str; 6] {
    ["exec", "--conversation", "c", "--input", input, "--yes"]
}

/// The paths in `ax diff`.
#[track_caller]
fn changed(rig: &Rig, arguments: &[&str]) -> Vec<String> {
    let list = rig.json(&[&["diff"], arguments].concat());
    list["items"].as_array().unwrap().iter().map(|item| item["path"].as_str().unwrap().into()).collect()
}
