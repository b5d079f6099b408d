//! Workspaces that are cloned, set up by commands, or given a goal.

mod git;
mod goal;
mod setup;

use std::process::Command;

use serde_json::{Value, json};

use crate::egress::web::Web;
use crate::manifests::{apply, manifest};
use crate::rig::{Done, Rig, until};

/// Runs a script on the host, in the rig's folder, in which `commit TEXT` commits that as the file `a`.
#[track_caller]
pub(crate) fn host(rig: &Rig, script: &str) -> String {
    let commit = r#"commit() { echo "$1" > a; git add .; git -c user.name=a -c user.email=a@b.test commit -qm "$1"; }"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{commit}\n{script}")]).current_dir(rig.work()).env_clear().envs(rig.env.clone());
    let done = shell.output().unwrap();
    assert!(done.status.success(), "{done:?}");
    String::from_utf8(done.stdout).unwrap().trim().into()
}

/// Makes the repository `app`, with the commits `one` and `two` on `trunk`, serves it and returns its URL.
pub(crate) fn serve_app(web: &Web, authorization: &str) -> String {
    host(&web.rig, "git init -qb trunk app; cd app; commit one; commit two");
    web.site.serve_git(web.rig.work(), authorization);
    format!("https://{}/git/app", web.a)
}

/// How often the site has sent a repository's objects.
pub(crate) fn clones(web: &Web) -> usize {
    web.site.visits().iter().filter(|visit| String::from_utf8_lossy(&visit.body).contains("command=fetch")).count()
}

#[track_caller]
pub(crate) fn workspace(rig: &Rig, spec: Value) {
    apply(rig, &[], &[manifest("Workspace", "w", spec)]);
}

fn bound() -> Value {
    json!({"workspaces": [{"name": "w"}]})
}

fn run(rig: &Rig, flags: &[&str], script: &str) -> Done {
    rig.run(&[&["run", "-w", "w"], flags, &["--", "sh", "-c", script]].concat())
}

#[track_caller]
fn printed(rig: &Rig, script: &str) -> String {
    let done = run(rig, &[], script);
    assert_eq!(done.code, 0, "{done:?}");
    done.out
}

/// The Tasks that are steps of this stage.
fn steps(rig: &Rig, stage: &str) -> Vec<String> {
    let all = rig.ax(&["get", "tasks", "-l", "ax.io/workspace=w", "-o", "name"]);
    all.lines().filter(|name| name.contains(&format!(".{stage}"))).map(Into::into).collect()
}

fn until_no_snapshots(rig: &Rig) {
    until(|| (!rig.has_snapshots()).then_some(()));
}
